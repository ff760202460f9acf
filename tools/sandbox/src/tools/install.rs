//! The cache of installed programs.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;

use super::package::{Package, Platform};
use super::release::{self, Hosts};
use super::{check, run_new_program};
use crate::guard::CleanupGuard;
use crate::process::tail;

/// Installs packages into the cache, from conda-forge, Debian or upstream releases.
pub(super) struct Installer {
    pub(super) cache: PathBuf,
    /// micromamba, mamba or conda.
    pub(super) conda: Option<PathBuf>,
    pub(super) hosts: Hosts,
    pub(super) platform: Platform,
}

impl Installer {
    /// The cached folder with `package`'s programs, which are installed first if need be.
    ///
    /// An install is built aside, checked, and renamed into place, so the cache never holds half of one.
    pub(super) fn ensure_installed(&self, package: Package) -> Result<PathBuf> {
        let installed = self.cache.join(package.conda_spec().replace('=', "-"));
        let bin = installed.join(package.folder());
        if check(package, &bin).is_ok() {
            return Ok(bin);
        }
        // One lock for all packages: they share conda's own cache and the terminal's last line.
        let lock = self.lock().with_context(|| format!("cannot write in {}", self.cache.display()))?;
        if check(package, &bin).is_ok() {
            return Ok(bin);
        }

        let staging = self.cache.join("partial");
        remove_if_present(&staging)?;
        fs::create_dir(&staging)?;
        let guard = CleanupGuard::start(&staging, Some(&lock))?;
        let built = self.build(package, &staging, &guard)?;
        remove_if_present(&installed)?;
        fs::rename(built, &installed).with_context(|| format!("cannot create {}", installed.display()))?;
        Ok(bin)
    }

    fn lock(&self) -> io::Result<File> {
        fs::create_dir_all(&self.cache)?;
        let lock = File::create(self.cache.join("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    /// Tries each source in turn, and returns a folder under `staging` whose programs passed the check.
    fn build(&self, package: Package, staging: &Path, guard: &CleanupGuard) -> Result<PathBuf> {
        let checked = |prefix: PathBuf| check(package, &prefix.join(package.folder())).map(|()| prefix);

        let (source, packaged) = match package.debian_name() {
            Some(name) => ("Debian", unpack_from_debian(name, staging, guard)),
            None => ("conda-forge", self.install_by_conda(package, staging, guard)),
        };
        let no_package = match packaged.and_then(checked) {
            Ok(prefix) => return Ok(prefix),
            Err(error) => error,
        };
        let prefix = staging.join("release");
        let downloaded = release::install(package, self.platform, &self.hosts, &prefix);
        downloaded.and_then(|()| checked(prefix)).map_err(|no_release| {
            anyhow!(
                "the sandbox needs {package}. Install that on PATH, or in a folder named by \
                 KUBEBUILDER_ASSETS.\n  From {source}: {no_package:#}\n  From its makers: {no_release:#}"
            )
        })
    }

    fn install_by_conda(&self, package: Package, staging: &Path, guard: &CleanupGuard) -> Result<PathBuf> {
        let conda = self.conda.as_ref().context("none of micromamba, mamba and conda is on PATH")?;
        let _progress = progress(format!("Installing {} from conda-forge", package.conda_spec()));
        let mut command = Command::new(conda);
        command.args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge", "--prefix"]);
        let prefix = staging.join("conda");
        run(command.arg(&prefix).arg(package.conda_spec()), guard)?;
        Ok(prefix)
    }
}

/// Installing the package would need root, and would start its server.
fn unpack_from_debian(name: &str, staging: &Path, guard: &CleanupGuard) -> Result<PathBuf> {
    let _progress = progress(format!("Downloading Debian's {name}"));
    let folder = staging.join("debian");
    fs::create_dir(&folder)?;
    run(Command::new("apt-get").args(["download", name]).current_dir(&folder), guard)?;
    let archive = fs::read_dir(&folder)?.next().context("apt-get downloaded nothing")??.path();
    run(Command::new("dpkg-deb").arg("--extract").arg(archive).arg(&folder), guard)?;
    Ok(folder.join("usr"))
}

fn run(command: &mut Command, guard: &CleanupGuard) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    guard.adopt(command)?;
    let output = run_new_program(command).with_context(|| format!("cannot run {program}"))?;
    let printed = tail(&String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    ensure!(output.status.success(), "{program} failed:\n{printed}");
    Ok(())
}

/// A spinner that clears itself when dropped, or one plain line where there is no terminal.
pub(super) fn progress(message: String) -> ProgressBar {
    if !io::stderr().is_terminal() {
        eprintln!("{message}");
    }
    let spinner = ProgressBar::new_spinner().with_message(message);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

fn remove_if_present(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", dir.display())),
    }
}
