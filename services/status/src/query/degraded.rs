//! Decides whether a rollout has become unhealthy after it completed, or cannot be deleted.

use jiff::Timestamp;
use windrose_controller::Key;
use windrose_hub_cache::{CachedReplicaSet, CachedWork, Targets};
use windrose_proto::v1::WorkState;
use windrose_rollout::Progress;

use super::row::{StatusRow, is_deletion_stuck};
use crate::cache::Cache;

/// The reason and the message of the condition `Degraded`.
pub(crate) struct Degradation {
    pub reason: &'static str,
    pub message: String,
}

/// Why the rollout is degraded, if it is. The message names the first cluster only, so that it does not change with
/// each further cluster.
pub(crate) fn degradation(
    cache: &Cache,
    key: &Key,
    replica_set: &CachedReplicaSet,
    targets: &Targets,
    now: Timestamp,
) -> Option<Degradation> {
    let works = cache.works.of_replica_set(key).map(|(name, entry)| (name, &entry.report.work));
    let mut works = works.filter(|(_, work)| {
        replica_set.terminating || work.terminating || !matches!(work.progress, Progress::Succeeded { .. })
    });
    works.find_map(|(name, work)| {
        let connectivity = cache.connectivity(&name.namespace);
        let row = StatusRow::of(name, work, Some(replica_set), connectivity, now);
        let (reason, what) = match row.state {
            // A cluster that a failover has left must not keep the rollout degraded until it returns.
            _ if connectivity.is_offline() && !replica_set.terminating => return None,
            WorkState::Deleting if is_deletion_stuck(work, now) => {
                ("DeletionStuck", "cannot delete its copy")
            }
            // The work is not deleted until the cluster's agent has seen the replica set's `on-delete` setting.
            WorkState::Offline => ("DeletionStuck", "cannot delete its copy"),
            _ if targets.placement_of(row.cluster).is_none() => return None,
            WorkState::Degraded => ("Unhealthy", "is not healthy"),
            WorkState::Failed if was_rolled_out(work, replica_set) => ("Unhealthy", "has failed"),
            _ => return None,
        };
        let cause = work.cause.as_ref().map(|cause| cause.text()).or(row.cause.map(|cause| cause.message));
        Some(Degradation {
            reason,
            message: format!("{} {what}: {}", row.cluster, cause.unwrap_or_default()),
        })
    })
}

fn was_rolled_out(work: &CachedWork, replica_set: &CachedReplicaSet) -> bool {
    if work.revision == replica_set.revision_id {
        replica_set.completed_time().is_some()
    } else {
        replica_set.status.current_revision.as_deref() == Some(&work.revision)
    }
}
