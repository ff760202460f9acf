//! Recovers the status of a replica set that has been restored from a backup, or created again from Git.

use anyhow::{Context, Result};
use parking_lot::Mutex;
use windrose_api::work::ReplicaSetStatus;
use windrose_controller::Key;
use windrose_hub_cache::{CachedReplicaSet, CachedWork, RevisionArchive};

use crate::cache::Cache;

/// The status that the replica set had before it was recreated, if it lacks that. It comes from the checkpoint
/// annotation, or from the archive if the works show that the replica set had another uid.
pub(super) async fn lost_status(
    cache: &Mutex<Cache>,
    archive: &RevisionArchive,
    key: &Key,
    replica_set: &CachedReplicaSet,
) -> Result<Option<ReplicaSetStatus>> {
    if replica_set.checkpoint.is_some() || replica_set.status.update_revision.is_some() {
        return Ok(replica_set
            .checkpoint
            .as_ref()
            .and_then(|checkpoint| checkpoint.restore(key, &replica_set.status)));
    }
    let is_restored = |work: &CachedWork| work.is_restored(&replica_set.uid) && !work.terminating;
    let writer = cache
        .lock()
        .works
        .of_replica_set(key)
        .find(|(_, work)| is_restored(work))
        .and_then(|(_, work)| work.written_by.clone());
    let Some((uid, _)) = writer else { return Ok(None) };
    let checkpoint = archive.load_checkpoint((key, &uid)).await.context("reading the checkpoint")?;
    Ok(checkpoint.and_then(|checkpoint| checkpoint.restore(key, &replica_set.status)))
}
