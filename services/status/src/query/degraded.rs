//! Whether a rollout has broken after it was rolled out.

use jiff::Timestamp;
use windrose_controller::Key;
use windrose_hub_cache::{ReplicaSet, Targets, Work};
use windrose_proto::v1::WorkState;
use windrose_rollout::Progress;

use super::row::{Row, is_deletion_stuck};
use crate::cache::Cache;

/// The reason and the message of the condition `Degraded`.
pub(crate) struct Degradation {
    pub reason: &'static str,
    pub message: String,
}

/// It names the first cluster only, so that the text does not change with each further one.
pub(crate) fn degradation(
    cache: &Cache,
    key: &Key,
    set: &ReplicaSet,
    targets: &Targets,
    now: Timestamp,
) -> Option<Degradation> {
    let works = cache.works.of_set(key).map(|(name, entry)| (name, &entry.report.work));
    let mut works = works.filter(|(_, work)| {
        set.terminating || work.terminating || !matches!(work.progress, Progress::Succeeded { .. })
    });
    works.find_map(|(name, work)| {
        let connectivity = cache.connectivity(&name.namespace);
        let row = Row::of(name, work, Some(set), connectivity, now);
        let (reason, what) = match row.state {
            // A cluster that a failover has left must not keep the rollout degraded until it returns.
            _ if connectivity.is_offline() && !set.terminating => return None,
            WorkState::Deleting if is_deletion_stuck(work, now) => {
                ("DeletionStuck", "cannot delete its copy")
            }
            // Its work is not deleted before its agent has taken up the set's `on-delete`.
            WorkState::Offline => ("DeletionStuck", "cannot delete its copy"),
            _ if targets.pacer_of(row.cluster).is_none() => return None,
            WorkState::Degraded => ("Unhealthy", "is not healthy"),
            WorkState::Failed if was_rolled_out(work, set) => ("Unhealthy", "has failed"),
            _ => return None,
        };
        let cause = work.cause.as_ref().map(|cause| cause.text()).or(row.cause.map(|cause| cause.message));
        Some(Degradation {
            reason,
            message: format!("{} {what}: {}", row.cluster, cause.unwrap_or_default()),
        })
    })
}

fn was_rolled_out(work: &Work, set: &ReplicaSet) -> bool {
    if work.revision == set.revision {
        set.completed_time().is_some()
    } else {
        set.status.current_revision.as_deref() == Some(&work.revision)
    }
}
