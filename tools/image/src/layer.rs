//! Files as a tar stream that depends on nothing but their paths, modes and contents.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

/// The files of one tar stream. They are sorted by path, which puts each folder before what it holds.
#[derive(Default)]
pub(crate) struct Layer(BTreeMap<PathBuf, Entry>);

enum Entry {
    Folder,
    File { content: Vec<u8>, mode: u32 },
}

impl Layer {
    /// Adds a file that root owns, and the folders above it.
    pub(crate) fn add(&mut self, path: impl AsRef<Path>, content: Vec<u8>, mode: u32) {
        let path = path.as_ref();
        let path = path.strip_prefix("/").unwrap_or(path);
        for folder in path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
            self.0.insert(folder.to_owned(), Entry::Folder);
        }
        self.0.insert(path.to_owned(), Entry::File { content, mode });
    }

    pub(crate) fn into_tar(self) -> io::Result<Vec<u8>> {
        self.write(Vec::new())
    }

    pub(crate) fn write<W: Write>(self, output: W) -> io::Result<W> {
        let mut tar = Builder::new(output);
        for (path, entry) in self.0 {
            let (kind, content, mode) = match entry {
                Entry::Folder => (EntryType::Directory, Vec::new(), 0o755),
                Entry::File { content, mode } => (EntryType::Regular, content, mode),
            };
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(content.len() as u64);
            header.set_mode(mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            tar.append_data(&mut header, path, content.as_slice())?;
        }
        tar.into_inner()
    }
}
