//! Finds the programs that a sandbox runs, and installs those that are missing.

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, io, thread};

use anyhow::{Context, Result};
use tokio::sync::OnceCell;

use self::install::Installer;
use self::package::{Package, Platform, Version};
use self::release::Hosts;
use crate::background::run_blocking;
use crate::etcd::ETCD_ON_ARM;
use crate::wait::POLL_INTERVAL;

mod install;
mod package;
mod release;

pub(crate) const JAEGER_2_PROGRAM: &str = "jaeger";

/// A program that the sandbox or the tests run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Etcd,
    ApiServer,
    ControllerManager,
    Kubectl,
    Jaeger,
    Grpcurl,
    Cosign,
    Registry,
    Helm,
    Kustomize,
    Mosquitto,
    Sshd,
    Prometheus,
    Promtool,
}

impl Tool {
    /// The path of a suitable version: from `KUBEBUILDER_ASSETS`, `PATH` or the cache, or else installed
    /// into the cache from conda-forge, Debian or its makers' releases. The answer is remembered.
    pub async fn find(self) -> Result<PathBuf> {
        static FOLDERS: [OnceCell<PathBuf>; Package::COUNT] = [const { OnceCell::const_new() }; _];
        static JAEGER_2: OnceCell<Option<PathBuf>> = OnceCell::const_new();
        if self == Self::Jaeger {
            let search = || run_blocking(|| Ok(find_jaeger_2(&search_path())));
            if let Some(program) = JAEGER_2.get_or_try_init(search).await? {
                return Ok(program.clone());
            }
        }
        let (package, program) = self.origin();
        let folder = FOLDERS[package as usize]
            .get_or_try_init(|| run_blocking(move || find_or_install(package)))
            .await?;
        Ok(folder.join(program))
    }

    fn origin(self) -> (Package, &'static str) {
        match self {
            Self::Etcd => (Package::Etcd, "etcd"),
            Self::ApiServer => (Package::KubernetesServer, "kube-apiserver"),
            Self::ControllerManager => (Package::KubernetesServer, "kube-controller-manager"),
            Self::Kubectl => (Package::Kubectl, "kubectl"),
            Self::Jaeger => (Package::Jaeger, "jaeger-all-in-one"),
            Self::Grpcurl => (Package::Grpcurl, "grpcurl"),
            Self::Cosign => (Package::Cosign, "cosign"),
            Self::Registry => (Package::Registry, "docker-registry"),
            Self::Helm => (Package::Helm, "helm"),
            Self::Kustomize => (Package::Kustomize, "kustomize"),
            Self::Mosquitto => (Package::Mosquitto, "mosquitto"),
            Self::Sshd => (Package::Sshd, "sshd"),
            Self::Prometheus => (Package::Prometheus, "prometheus"),
            Self::Promtool => (Package::Promtool, "promtool"),
        }
    }
}

/// The folder that holds `package`'s programs.
fn find_or_install(package: Package) -> Result<PathBuf> {
    if let Some(folder) = search_path().into_iter().find(|folder| check(package, folder).is_ok()) {
        return Ok(folder);
    }
    let path = folders("PATH");
    let conda = ["micromamba", "mamba", "conda"]
        .iter()
        .find_map(|name| path.iter().map(|folder| folder.join(name)).find(|program| program.is_file()));
    Installer { cache: cache()?, conda, hosts: Hosts::official(), platform: Platform::CURRENT }
        .ensure_installed(package)
}

/// Jaeger 2 is preferred where the user has it. It is never installed, since conda-forge has only Jaeger 1.
fn find_jaeger_2(folders: &[PathBuf]) -> Option<PathBuf> {
    folders.iter().map(|folder| folder.join(JAEGER_2_PROGRAM)).find(|program| {
        let output = run_new_program(Command::new(program).arg("version").stdin(Stdio::null()));
        let version = output.ok().and_then(|output| Version::find(&String::from_utf8_lossy(&output.stdout)));
        matches!(version, Some(Version(2, _)))
    })
}

fn search_path() -> Vec<PathBuf> {
    [folders("KUBEBUILDER_ASSETS"), folders("PATH")].concat()
}

fn folders(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    // Absolute, because the programs run in another folder.
    env::split_paths(&value).filter_map(|folder| std::path::absolute(folder).ok()).collect()
}

fn cache() -> Result<PathBuf> {
    let under_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let cache = chosen.or_else(|| Some(env::home_dir()?.join(under_home)));
    Ok(cache.context("there is no cache folder: set HOME or XDG_CACHE_HOME")?.join("windrose/tools"))
}

/// Succeeds if `folder` holds every program of `package`, and each runs and has a suitable version.
fn check(package: Package, folder: &Path) -> Result<()> {
    for name in package.programs() {
        let mut command = Command::new(folder.join(name));
        command.args(package.version_args()).envs(ETCD_ON_ARM).stdin(Stdio::null());
        let output = run_new_program(&mut command).with_context(|| format!("cannot run {name}"))?;
        let printed = [output.stdout, output.stderr].concat();
        // conda-forge's build leaves its own version blank, and tells only that of Go.
        if printed.starts_with(b"prometheus, version  (") {
            continue;
        }
        let version = Version::find(&String::from_utf8_lossy(&printed));
        let version = version.with_context(|| format!("{name} does not tell its version"))?;
        anyhow::ensure!(package.supported_versions().contains(&version), "{name} is version {version}");
    }
    Ok(())
}

/// A file that was just written cannot be run while a child, which another thread is starting, still holds
/// a copy of its descriptor.
fn run_new_program(command: &mut Command) -> io::Result<Output> {
    for _ in 0..20 {
        match command.output() {
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => thread::sleep(POLL_INTERVAL),
            result => return result,
        }
    }
    command.output()
}

#[cfg(test)]
mod tests;
