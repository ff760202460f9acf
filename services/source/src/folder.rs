//! Temporary folders, and archives from outside that are unpacked into them.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use flate2::read::MultiGzDecoder;
use tar::EntryType;
use tempfile::TempDir;

pub(crate) const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Limits what a chart or an artifact comes to, with all the archives inside it.
#[derive(Default)]
pub(crate) struct FileBudget {
    files: usize,
    bytes: u64,
}

impl FileBudget {
    pub(crate) const MAX_BYTES: u64 = 64 << 20;
    const MAX_FILES: usize = 20_000;

    /// Counts one file or folder.
    pub(crate) fn spend(&mut self, bytes: u64) -> Result<(), String> {
        self.files += 1;
        self.bytes = self.bytes.saturating_add(bytes);
        (self.files <= Self::MAX_FILES && self.bytes <= Self::MAX_BYTES).then_some(()).ok_or_else(|| {
            format!("it has more than {} files or {} MiB", Self::MAX_FILES, Self::MAX_BYTES >> 20)
        })
    }
}

/// The files of a gzipped tar archive. Without `keeps_top`, their paths lose the first folder, as in a packaged chart.
pub(crate) fn read_archive(
    archive: impl Read,
    keeps_top: bool,
    budget: &mut FileBudget,
) -> Result<Vec<(PathBuf, Vec<u8>)>, String> {
    let damaged = |_| "it is no gzipped tar archive, or is too large".to_owned();
    // The budget does not see long names and extended headers.
    let mut archive = tar::Archive::new(MultiGzDecoder::new(archive).take(FileBudget::MAX_BYTES * 3 / 2));
    let mut files = Vec::new();
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        budget.spend(entry.size())?;
        let path = inner_path(&entry.path().map_err(damaged)?)?;
        match entry.header().entry_type() {
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            EntryType::Regular => {}
            _ => return Err(format!("{} is a link or a special file", path.display())),
        }
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).map_err(damaged)?;
        let path: PathBuf = path.iter().skip(usize::from(!keeps_top)).collect();
        files.extend((path != Path::new("")).then_some((path, bytes)));
    }
    Ok(files)
}

/// The path, unless it could leave the folder that it is joined to.
pub(crate) fn inner_path(path: &Path) -> Result<PathBuf, String> {
    if path.as_os_str().len() > 4096 {
        return Err("a path is longer than 4096 bytes".to_owned());
    }
    let parts = path.components().filter(|part| *part != Component::CurDir);
    let inner: Option<_> = parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect();
    inner.ok_or_else(|| format!("the path {} leaves its folder", path.display()))
}

/// `path` is an [`inner_path`], and the folder has no links.
pub(crate) fn write_file(folder: &Path, path: &Path, bytes: &[u8]) -> Result<(), String> {
    let file = folder.join(path);
    let written = fs::create_dir_all(file.parent().unwrap_or(folder)).and_then(|()| fs::write(&file, bytes));
    written.map_err(|error| format!("cannot write {}: {error}", path.display()))
}

/// Follows the links and the `..` in `path`, and refuses an outcome that is outside `root`.
pub(crate) fn resolve_within(root: &Path, path: &Path) -> Result<PathBuf, String> {
    let resolved = path.canonicalize().ok().filter(|resolved| resolved.starts_with(root));
    // One message for both, so that it tells nothing about the files outside.
    resolved.ok_or_else(|| {
        format!("{} is missing, or is outside the source", without_folder(&path.to_string_lossy(), root))
    })
}

/// A message with its paths as they are inside a temporary folder. It then stays the same from one attempt to the next.
pub(crate) fn without_folder(message: &str, folder: &Path) -> String {
    match folder.to_string_lossy().trim_end_matches('/') {
        "" => message.to_owned(),
        folder => message.replace(&format!("{folder}/"), "").replace(folder, "."),
    }
}

/// Its path has no links.
pub(crate) fn private_folder() -> Result<TempDir, String> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("windrose-source-").permissions(fs::Permissions::from_mode(0o700));
    let created = std::env::temp_dir().canonicalize().and_then(|parent| builder.tempdir_in(parent));
    created.map_err(|error| format!("cannot create a temporary folder: {error}"))
}

/// Runs work on files or on large texts away from the thread of the watches and the Lease.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}

#[cfg(test)]
mod tests {
    use flate2::write::GzEncoder;

    use super::*;

    #[test]
    fn an_archive_gives_only_files_inside_its_folder_and_within_the_limit() {
        for (path, kind, size, expected) in [
            ("./shop/templates/a.yaml", EntryType::Regular, 0, "templates/a.yaml"),
            ("shop/../../a.yaml", EntryType::Regular, 0, "leaves its folder"),
            ("/etc/a.yaml", EntryType::Regular, 0, "leaves its folder"),
            ("shop/a.yaml", EntryType::Symlink, 0, "is a link"),
            ("shop/a.yaml", EntryType::Link, 0, "is a link"),
            ("shop/a.yaml", EntryType::Regular, 1 << 30, "more than 20000 files or 64 MiB"),
        ] {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_entry_type(kind);
            header.set_size(size);
            header.set_cksum();
            let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), flate2::Compression::fast()));
            builder.append(&header, std::io::empty()).unwrap();
            let archive = builder.into_inner().unwrap().finish().unwrap();
            let read = read_archive(&archive[..], false, &mut FileBudget::default());
            let outcome = read.map_or_else(|why| why, |files| files[0].0.display().to_string());
            assert!(outcome.contains(expected), "{outcome}");
        }
    }
}
