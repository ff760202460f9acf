//! The files of one version of a source.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use tempfile::TempDir;
use walkdir::WalkDir;

use super::git::GitRepository;
use crate::folder::{FileBudget, blocking, private_folder, read_archive, write_file};

#[derive(Clone)]
pub(crate) enum Files {
    /// A folder of manifests is read from the clone, so the rest of the repository may be of any size.
    Commit(Arc<GitRepository>, String),
    /// From an archive, and so with no links.
    Unpacked(Arc<TempDir>),
}

/// One of the [`Files`].
pub(crate) struct TreeEntry {
    /// From the top of the source.
    pub path: String,
    pub kind: EntryKind,
    pub bytes: usize,
    /// Empty unless it is in a commit.
    pub(super) hash: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EntryKind {
    File,
    Link,
    Submodule,
}

impl Files {
    /// Unpacks what `helm package` has written.
    pub(crate) async fn of_packaged_chart(archive: impl Read + Send + 'static) -> Result<Self, String> {
        blocking(move || {
            let folder = private_folder()?;
            let files = read_archive(archive, false, &mut FileBudget::default());
            for (path, bytes) in files.map_err(|why| format!("the chart cannot be unpacked: {why}"))? {
                write_file(folder.path(), &path, &bytes)?;
            }
            Ok(Self::Unpacked(Arc::new(folder)))
        })
        .await
    }

    /// The files at or below `path`. An empty one is the top of the source.
    pub(crate) async fn entries(&self, path: &str) -> Result<Vec<TreeEntry>, String> {
        match self.clone() {
            Self::Commit(repository, commit) => repository.entries(&commit, path).await,
            Self::Unpacked(folder) => {
                let start = folder.path().join(path);
                blocking(move || Ok(entries_below(folder.path(), &start))).await
            }
        }
    }

    /// The contents of these files, in their order.
    pub(crate) async fn read(&self, entries: &[&TreeEntry]) -> Result<Vec<Vec<u8>>, String> {
        match self {
            Self::Commit(repository, _) => repository.read(entries).await,
            Self::Unpacked(folder) => {
                let paths: Vec<_> = entries.iter().map(|entry| folder.path().join(&entry.path)).collect();
                blocking(move || {
                    paths.iter().map(|path| std::fs::read(path).map_err(|error| error.to_string())).collect()
                })
                .await
            }
        }
    }

    /// A folder that has all the files and nothing else.
    pub(crate) async fn folder(&self) -> Result<Arc<TempDir>, String> {
        match self {
            Self::Commit(repository, commit) => repository.check_out(commit).await,
            Self::Unpacked(folder) => Ok(folder.clone()),
        }
    }

    /// For the history: the first line of a commit's message.
    pub(crate) async fn subject(&self) -> Result<String, String> {
        match self {
            Self::Commit(repository, commit) => repository.subject(commit).await,
            Self::Unpacked(_) => Ok(String::new()),
        }
    }
}

fn entries_below(root: &Path, start: &Path) -> Vec<TreeEntry> {
    let files = WalkDir::new(start)
        .sort_by_file_name()
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file());
    let to_entry = |file: walkdir::DirEntry| {
        Some(TreeEntry {
            path: file.path().strip_prefix(root).ok()?.to_string_lossy().into_owned(),
            kind: EntryKind::File,
            bytes: file.metadata().ok()?.len().try_into().ok()?,
            hash: String::new(),
        })
    };
    files.filter_map(to_entry).collect()
}
