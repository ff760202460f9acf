//! The status of one rollout, cluster by cluster.

use std::collections::BTreeMap;

use jiff::Timestamp;
use windrose_api::work::{REMOVAL_BLOCKED, SourcePhase};
use windrose_controller::Key;
use windrose_grpc_server::convert;
use windrose_hub_cache::{CachedReplicaSet, Targets};
use windrose_proto::v1::{BlockedRemoval, GroupProgress, RolloutState, RolloutStatus, WorkState};
use windrose_rollout::DecisionGroupId;

use super::degradation;
use super::row::StatusRow;
use super::state::rollout_state;
use crate::cache::Cache;

const MAX_GROUPS: usize = 1000;
const MAX_BLOCKED_CLUSTERS: usize = 1000;

/// The state of the rollout, and a row for each cluster that is selected or still has a work, by name.
///
/// `targets` are the clusters that the replica set's placements select.
pub(crate) fn rollout<'a>(
    cache: &'a Cache,
    key: &'a Key,
    replica_set: &'a CachedReplicaSet,
    targets: &'a Targets,
    now: Timestamp,
) -> (RolloutStatus, Vec<StatusRow<'a>>) {
    let rows = rows(cache, key, replica_set, targets, now);
    let mut groups = groups(replica_set, targets, &rows);
    let sum = |count: fn(&GroupProgress) -> i32| groups.iter().map(count).sum::<i32>();
    let mut status = RolloutStatus {
        generation: replica_set.generation,
        trace_id: replica_set.trace.trace_id(),
        cluster_count: sum(|group| group.cluster_count),
        waiting_count: sum(|group| {
            group.cluster_count
                - group.progressing_count
                - group.succeeded_count
                - group.failed_count
                - group.offline_count
        }),
        progressing_count: sum(|group| group.progressing_count),
        succeeded_count: sum(|group| group.succeeded_count),
        failed_count: sum(|group| group.failed_count),
        offline_count: sum(|group| group.offline_count),
        blocked_removal: blocked_removal(replica_set),
        revision: replica_set.revision_id.to_string(),
        reads_secrets: replica_set.content.as_ref().is_some_and(|revision| revision.reads_secrets()),
        source_problem: (replica_set.status.source.as_ref())
            .filter(|_| !replica_set.awaits_fetch)
            .filter(|source| matches!(source.phase, SourcePhase::Failed | SourcePhase::NeedsConfirmation))
            .map(|source| source.message.clone())
            .unwrap_or_default(),
        revision_is_good: replica_set.status.current_revision.as_deref() == Some(&replica_set.revision_id)
            && are_failures_tolerated(replica_set, &groups),
        ..RolloutStatus::default()
    };
    groups.truncate(MAX_GROUPS);
    status.groups = groups;
    let (state, message) = rollout_state(replica_set, targets, &status);
    // Before it has completed, a revision may be the very fix for what is degraded.
    let degradation =
        replica_set.completed_time().and_then(|_| degradation(cache, key, replica_set, targets, now));
    let (state, message) = match (state, degradation) {
        // What has become of the last version says nothing about the one that is asked for.
        _ if replica_set.awaits_fetch && !replica_set.terminating => {
            (RolloutState::Progressing, "waits for the source service to fetch its source".to_owned())
        }
        (RolloutState::Complete | RolloutState::Progressing | RolloutState::Failed, Some(degradation)) => {
            (RolloutState::Degraded, degradation.message)
        }
        (_, Some(degradation)) => (state, format!("{message}; {}", degradation.message)),
        (_, None) => (state, message.to_owned()),
    };
    (RolloutStatus { state: state.into(), message, ..status }, rows)
}

/// A revision that became good earlier may since have failed on clusters that joined.
fn are_failures_tolerated(replica_set: &CachedReplicaSet, groups: &[GroupProgress]) -> bool {
    let size = |count: i32| usize::try_from(count).unwrap_or(0);
    let counts = |group: &GroupProgress| {
        (
            DecisionGroupId { index: group.index, name: group.name.as_str().into() },
            size(group.cluster_count),
            size(group.failed_count),
        )
    };
    replica_set.placements.iter().all(|placement| {
        let own: Vec<_> =
            groups.iter().filter(|group| group.placement == placement.name).map(counts).collect();
        placement.strategy.as_ref().is_ok_and(|strategy| strategy.tolerates_in(&own))
    })
}

fn blocked_removal(replica_set: &CachedReplicaSet) -> Option<BlockedRemoval> {
    let condition = replica_set.status.conditions.current(REMOVAL_BLOCKED, replica_set.generation)?;
    let removal = replica_set.status.removal.as_ref()?;
    Some(BlockedRemoval {
        reason: condition.reason.clone(),
        message: condition.message.clone(),
        cluster_count: convert::count(removal.blocked.len()),
        clusters: removal.blocked.iter().take(MAX_BLOCKED_CLUSTERS).cloned().collect(),
        gate: removal.gate.clone().unwrap_or_default(),
    })
}

/// The progress of each decision group. `rows` are sorted by cluster name, as each placement's clusters are, so one
/// walk matches them up.
fn groups(replica_set: &CachedReplicaSet, targets: &Targets, rows: &[StatusRow<'_>]) -> Vec<GroupProgress> {
    let mut groups = BTreeMap::new();
    for (position, (placement, selection)) in replica_set.placements.iter().zip(&targets.0).enumerate() {
        let mut rows = rows.iter();
        let members = selection
            .members
            .iter()
            .filter(|(name, _)| position == 0 || targets.placement_of(name) == Some(position));
        for (name, group) in members {
            let progress = groups.entry((position, group)).or_insert_with(|| GroupProgress {
                placement: placement.name.clone(),
                index: group.index,
                name: group.name.to_string(),
                ..GroupProgress::default()
            });
            progress.cluster_count += 1;
            match rows.find(|row| *row.cluster == **name).map(|row| row.state) {
                Some(WorkState::Succeeded) => progress.succeeded_count += 1,
                Some(WorkState::Failed | WorkState::Degraded) => progress.failed_count += 1,
                Some(WorkState::Offline) => progress.offline_count += 1,
                Some(WorkState::Progressing) => progress.progressing_count += 1,
                _ => {}
            }
        }
    }
    groups.into_values().collect()
}

fn rows<'a>(
    cache: &'a Cache,
    key: &'a Key,
    replica_set: &'a CachedReplicaSet,
    targets: &'a Targets,
    now: Timestamp,
) -> Vec<StatusRow<'a>> {
    let served = replica_set.abort_target_revision().unwrap_or(&replica_set.revision_id);
    let is_consistent = targets.is_consistent();
    let mut rows = BTreeMap::<&str, StatusRow<'_>>::new();
    for (name, entry) in cache.works.of_replica_set(key) {
        let work = &entry.report.work;
        let mut row = StatusRow::of(name, work, Some(replica_set), cache.connectivity(&name.namespace), now);
        match row.state {
            // The work belongs to an earlier rollout of the same name. Its cluster catches up like any other offline
            // cluster.
            WorkState::Deleting
                if cache.connectivity(row.cluster).is_offline()
                    && !replica_set.terminating
                    && targets.placement_of(row.cluster).is_some() =>
            {
                row.state = WorkState::Offline;
            }
            WorkState::Deleting => {}
            _ if is_consistent && targets.placement_of(row.cluster).is_none() => row.state = WorkState::Kept,
            WorkState::Offline => {}
            _ if *work.revision != *served => (row.state, row.cause) = (WorkState::Waiting, None),
            _ => {}
        }
        // Of several works on one cluster, fanout keeps the first that is not being deleted.
        if rows.get(row.cluster).is_none_or(|earlier| earlier.state == WorkState::Deleting) {
            rows.insert(row.cluster, row);
        }
    }
    let waiting = |cluster| StatusRow::without_work(cluster, key, cache.connectivity(cluster));
    for cluster in targets.0.iter().flat_map(|selection| selection.members.keys()) {
        rows.entry(cluster).or_insert_with(|| waiting(cluster));
    }
    // A failure in the replica set's status still counts while its cluster is silent, and after the cluster is
    // deselected.
    let step = replica_set.status.rollout.as_ref().filter(|step| step.revision == served);
    for failure in step.into_iter().flat_map(|step| &step.failed) {
        let row = rows.entry(&failure.cluster).or_insert_with(|| waiting(&failure.cluster));
        if !matches!(row.state, WorkState::Succeeded | WorkState::Failed) {
            let cause = (!failure.cause.is_empty()).then_some(failure.cause.as_str().into());
            row.state = WorkState::Failed;
            row.cause = cause;
        }
    }
    for unrendered in replica_set.unrendered_clusters() {
        if let Some(row) = rows.get_mut(unrendered.cluster.as_str()) {
            row.state = WorkState::Failed;
            row.cause = Some(unrendered.cause.as_str().into());
        }
    }
    rows.into_values().collect()
}
