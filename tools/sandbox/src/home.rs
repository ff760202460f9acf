//! The folder that a sandbox shows its user: kubeconfigs, `env` and logs.
//!
//! The lock file there does two jobs. Its lock says that a sandbox is running, which a pid could not say
//! reliably. Its lines are the inventory of what the sandbox created, so that nothing else is ever removed.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tokio::time::sleep;

use crate::wait::{POLL_INTERVAL, until};

const LOCK_FILE: &str = "windrose-sandbox.lock";
/// Created by [`down`] to ask the owner to stop.
const STOP_FILE: &str = "stop";
const LOGS: &str = "logs";
/// Listed in the lock file if the sandbox created the folder itself.
const FOLDER: &str = ".";

/// A sandbox's folder, locked for as long as this lives.
pub(crate) struct HomeDir {
    dir: PathBuf,
    lock_file: File,
}

impl HomeDir {
    /// Takes a folder that is missing, empty, or holds only what a stopped sandbox left.
    pub(crate) fn claim(dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        let shown = dir.display();
        let created = !dir.exists();
        create_private_dir(&dir)?;
        if !dir.join(LOCK_FILE).exists() {
            refuse_foreign_files(&dir)?;
        }
        let lock_file = open_lock_file(&dir, true).with_context(|| format!("cannot write in {shown}"))?;
        ensure!(
            try_lock(&lock_file)?,
            "a sandbox is already running in {shown}; stop it with `windrose dev down --dir {shown}`"
        );
        refuse_foreign_files(&dir)?;
        let folder_is_ours = created || read_inventory(&dir)?.contains(FOLDER);
        remove_owned(&dir, |_| true)?;
        lock_file.set_len(0)?;

        let home = Self { dir, lock_file };
        if folder_is_ours {
            home.file(FOLDER)?;
        }
        home.file(STOP_FILE)?;
        create_private_dir(&home.file(LOGS)?)?;
        Ok(home)
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn lock(&self) -> &File {
        &self.lock_file
    }

    /// Records `name` as ours, before it is created, and returns its path.
    pub(crate) fn file(&self, name: &str) -> Result<PathBuf> {
        (&self.lock_file).write_all(format!("{name}\n").as_bytes()).context("cannot write the lock file")?;
        Ok(self.dir.join(name))
    }

    pub(crate) fn log_file(&self, process: &str) -> Result<PathBuf> {
        self.file(&format!("{LOGS}/{process}.log"))
    }

    /// Also returns when the folder is deleted, because [`down`] could no longer reach this sandbox.
    pub(crate) async fn stop_requested(&self) {
        while !self.dir.join(STOP_FILE).exists() && self.dir.join(LOCK_FILE).exists() {
            sleep(POLL_INTERVAL * 4).await;
        }
    }
}

impl Drop for HomeDir {
    /// The credentials are worthless now. The logs stay, to explain what happened.
    fn drop(&mut self) {
        // If the folder was deleted, what stands at its path now belongs to someone else.
        if self.lock_file.metadata().is_ok_and(|lock_file| lock_file.nlink() > 0) {
            let _ = remove_owned(&self.dir, |name| !name.starts_with(LOGS));
        }
    }
}

/// What [`down`] found.
#[derive(Debug, PartialEq, Eq)]
pub enum DownOutcome {
    /// A sandbox was running. Its processes and files are gone.
    Stopped,
    /// A sandbox had stopped earlier. Its files are gone.
    Cleaned,
    /// No sandbox has used the folder. Nothing was touched.
    Absent,
}

/// Stops the sandbox in `dir`, whichever process owns it, and removes the files that it created.
pub async fn down(dir: &Path) -> Result<DownOutcome> {
    let lock_file = match open_lock_file(dir, false) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(DownOutcome::Absent),
        opened => opened.with_context(|| format!("cannot open {}", dir.join(LOCK_FILE).display()))?,
    };
    let running = !try_lock(&lock_file)?;
    until("the sandbox to stop", || async {
        if try_lock(&lock_file)? {
            return Ok(());
        }
        File::create(dir.join(STOP_FILE))?;
        bail!("the sandbox's process still holds the lock on {}", dir.join(LOCK_FILE).display())
    })
    .await?;

    let folder_is_ours = read_inventory(dir)?.contains(FOLDER);
    remove_owned(dir, |_| true)?;
    fs::remove_file(dir.join(LOCK_FILE)).or_else(ignore_not_found)?;
    if folder_is_ours {
        // Fails, as it should, if the user put files there.
        let _ = fs::remove_dir(dir);
    }
    Ok(if running { DownOutcome::Stopped } else { DownOutcome::Cleaned })
}

/// Whether a sandbox holds the folder.
pub(crate) fn is_running(dir: &Path) -> Result<bool> {
    match open_lock_file(dir, false) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        opened => {
            Ok(!try_lock(&opened.with_context(|| format!("cannot open {}", dir.join(LOCK_FILE).display()))?)?)
        }
    }
}

pub(crate) fn create_private_dir(dir: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    created.with_context(|| format!("cannot create the folder {}", dir.display()))
}

fn open_lock_file(dir: &Path, create: bool) -> io::Result<File> {
    let no_links = rustix::fs::OFlags::NOFOLLOW.bits().cast_signed();
    OpenOptions::new()
        .append(true)
        .create(create)
        .mode(0o600)
        .custom_flags(no_links)
        .open(dir.join(LOCK_FILE))
}

fn try_lock(lock_file: &File) -> Result<bool> {
    match lock_file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error).context("cannot lock the sandbox's folder"),
    }
}

fn ignore_not_found(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

fn read_inventory(dir: &Path) -> Result<BTreeSet<String>> {
    match fs::read_to_string(dir.join(LOCK_FILE)) {
        Ok(text) => Ok(text.lines().map(str::to_owned).collect()),
        Err(error) => Ok(ignore_not_found(error).map(|()| BTreeSet::new())?),
    }
}

/// What the folder holds besides the lock file, logs before their folder. Links are not followed.
fn list_files(dir: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir).with_context(|| format!("cannot read {}", dir.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name == LOGS && entry.file_type()?.is_dir() {
            for log in fs::read_dir(entry.path())? {
                names.push(format!("{LOGS}/{}", log?.file_name().to_string_lossy()));
            }
        }
        if name != LOCK_FILE {
            names.push(name);
        }
    }
    Ok(names)
}

fn refuse_foreign_files(dir: &Path) -> Result<()> {
    let ours = read_inventory(dir)?;
    match list_files(dir)?.into_iter().filter(|name| !ours.contains(name)).min() {
        None => Ok(()),
        Some(name) => bail!(
            "{} holds files that no sandbox created, such as {name:?}; choose an empty folder with --dir",
            dir.display()
        ),
    }
}

fn remove_owned(dir: &Path, chosen: impl Fn(&str) -> bool) -> Result<()> {
    let ours = read_inventory(dir)?;
    for name in list_files(dir)?.iter().filter(|name| ours.contains(*name) && chosen(name)) {
        let path = dir.join(name);
        if path.is_dir() {
            let _ = fs::remove_dir(&path);
        } else {
            let removed = fs::remove_file(&path).or_else(ignore_not_found);
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
