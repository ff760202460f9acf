//! The works that run on the cluster although the hub no longer has them. The work agent labels their
//! AppliedManifestWorks. The registration agent reports them, and acts on the hub's request to remove one.

use kube::{Client, ResourceExt};
use serde::Deserialize;
use windrose_api::cluster::{ManagedCluster, OrphanedWork};
use windrose_api::hash;
use windrose_api::work::AppliedManifestWork;
use windrose_controller::{Key, Objects};

use crate::applied_work::ORPHANED_SINCE_ANNOTATION;

pub(super) const MAX_REPORTED: usize = 100;

/// The AppliedManifestWork of an orphaned work.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "AppliedManifestWork")]
pub(super) struct Orphan {
    pub(super) report: OrphanedWork,
    key: Key,
    uid: String,
    resource_version: String,
    is_terminating: bool,
}

impl From<AppliedManifestWork> for Orphan {
    fn from(applied: AppliedManifestWork) -> Self {
        let uid = applied.uid().unwrap_or_default();
        let since = applied.annotations().get(ORPHANED_SINCE_ANNOTATION).cloned().unwrap_or_default();
        let objects = applied
            .status
            .as_ref()
            .map_or(0, |status| crate::applied_work::overflow::all_entries(status).len());
        Self {
            key: Key::of(&applied.metadata),
            resource_version: applied.resource_version().unwrap_or_default(),
            is_terminating: applied.metadata.deletion_timestamp.is_some(),
            report: OrphanedWork {
                name: applied.spec.manifest_work_name,
                // The id includes the time, so an old request does not remove a work that was orphaned again later.
                id: hash::of_bytes(format!("{uid} {since}")).chars().take(12).collect(),
                since,
                objects: objects.try_into().unwrap_or(i64::MAX),
            },
            uid,
        }
    }
}

/// Deletes the AppliedManifestWorks that the cluster's annotation names. The work agent then removes their objects.
pub(super) async fn remove_requested(
    client: &Client,
    cluster: &ManagedCluster,
    orphans: &[Orphan],
) -> kube::Result<()> {
    let is_requested = |orphan: &&Orphan| orphan.report.is_to_be_removed(cluster);
    for orphan in orphans.iter().filter(is_requested).filter(|orphan| !orphan.is_terminating) {
        tracing::info!(work = orphan.report.name, "removing an orphaned work, as the hub asks");
        let applied_works = Objects::of::<AppliedManifestWork>(client);
        applied_works.delete(&orphan.key, &orphan.uid, Some(&orphan.resource_version)).await?;
    }
    Ok(())
}
