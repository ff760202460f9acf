//! A copy of a process group's etcd, in which only the hub's API server stores anything.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use windrose_sandbox::{ControlPlane, ProcessGroup};

pub(crate) struct Snapshot<'a> {
    process_group: &'a ProcessGroup,
    hub: &'a ControlPlane,
    folder: PathBuf,
}

impl<'a> Snapshot<'a> {
    pub(crate) async fn take(process_group: &'a ProcessGroup, hub: &'a ControlPlane) -> Self {
        let snapshot = Self { process_group, hub, folder: process_group.scratch().join("snapshot") };
        snapshot.with_hub_stopped(|data| copy_folder(data, &snapshot.folder)).await;
        snapshot
    }

    pub(crate) async fn restore(&self) {
        self.with_hub_stopped(|data| copy_folder(&self.folder, data)).await;
    }

    async fn with_hub_stopped(&self, change: impl FnOnce(&Path) -> Result<()>) {
        self.hub.api_server().kill();
        self.process_group.with_etcd_stopped(change).await.unwrap();
        self.hub.api_server().restart().await.unwrap();
    }
}

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    if to.exists() {
        std::fs::remove_dir_all(to)?;
    }
    ensure!(Command::new("cp").arg("-a").args([from, to]).status()?.success(), "cp failed");
    Ok(())
}
