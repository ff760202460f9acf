//! Works out the writes that store a ranking. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use windrose_api::cluster::{DecisionGroupStatus, PlacementStatus, SortBy, membership_hash};
use windrose_grpc_server::convert::count;

use crate::cache::Cache;
use crate::checkpoint::SelectionCheckpoint;
use crate::cluster::ClusterName;
use crate::conditions;
use crate::decisions::{DecisionEntry, DecisionWrite, GroupEntries, StoredDecisions, lay_out, plan};
use crate::filter::{FilterResult, SchedulingSnapshot};
use crate::policy::{Misconfiguration, SchedulingPolicy};
use crate::rank::{RankedCluster, Ranking};

/// The longest note of a ScoreUpdate Event.
const MAX_NOTE_BYTES: usize = 1000;
/// How often a placement is rescheduled, so that the Balance prioritizer sees other placements' decisions. Changes to
/// those do not enqueue it, since placements could trigger each other for ever. A resync makes no request unless
/// something changes.
const RESYNC_INTERVAL: SignedDuration = SignedDuration::from_mins(10);

/// The result of scheduling one placement: the writes to make, and when to reconcile again.
#[derive(Debug)]
pub(crate) struct SchedulePlan {
    /// The writes to the PlacementDecisions, in batches: each must succeed before the next starts.
    pub write_batches: Vec<Vec<DecisionWrite>>,
    /// To be written after the PlacementDecisions, since its `decisionDigest` tells readers that they are complete.
    pub status: PlacementStatus,
    /// What the placement's checkpoint annotation should hold. `None` if it should have none.
    pub checkpoint: Option<SelectionCheckpoint>,
    /// The note for a ScoreUpdate Event: the best clusters with their scores. `None` unless the selection or the
    /// recorded scores change.
    pub score_update_note: Option<String>,
    /// When time alone calls for another reconcile.
    pub recheck: Timestamp,
}

pub(crate) fn decide(
    cache: &Mutex<Cache>,
    snapshot: &SchedulingSnapshot,
    filtered: &Result<FilterResult, Misconfiguration>,
    decisions: &StoredDecisions,
) -> SchedulePlan {
    match (&snapshot.placement.spec.policy, filtered) {
        (Ok(policy), Ok(filtered)) => {
            let ranking = cache.lock().rank_and_assume(policy, snapshot, filtered);
            SchedulePlan::new(policy, snapshot, &ranking, decisions)
        }
        (Err(invalid), _) | (_, Err(invalid)) => SchedulePlan::misconfigured(snapshot, invalid, decisions),
    }
}

impl SchedulePlan {
    /// When to reconcile again if nothing that the placement reads changes.
    pub(crate) fn next_reconcile(&self, now: Timestamp) -> Timestamp {
        self.recheck.min(now.checked_add(RESYNC_INTERVAL).unwrap_or(Timestamp::MAX))
    }

    /// Leaves the PlacementDecisions, and what the status says of them, as they are. A placement that has never been
    /// scheduled gets an empty one. One that has lost its decisions does not: other readers would remove its workloads.
    fn misconfigured(
        snapshot: &SchedulingSnapshot,
        invalid: &Misconfiguration,
        stored: &StoredDecisions,
    ) -> Self {
        let SchedulingSnapshot { placement, decided, .. } = snapshot;
        let mut status = status_after(snapshot, Err(invalid));
        let selected = *status.number_of_selected_clusters.get_or_insert(count(decided.clusters().len()));
        let checkpoint = placement.checkpoint.clone();
        let mut write_batches = Vec::new();
        if stored.is_empty() && selected == 0 && checkpoint.is_none() {
            let groups = [GroupEntries { name: "", entries: Vec::new() }];
            (write_batches, status.decision_groups) = store_groups(snapshot, &groups, stored);
        }
        Self { write_batches, status, checkpoint, score_update_note: None, recheck: Timestamp::MAX }
    }

    fn new(
        policy: &SchedulingPolicy,
        snapshot: &SchedulingSnapshot,
        ranking: &Ranking<'_>,
        stored: &StoredDecisions,
    ) -> Self {
        let SchedulingSnapshot { placement, now, .. } = snapshot;
        let selected: Vec<_> = ranking.selected().collect();
        let mut status = status_after(snapshot, Ok(selected.len()));
        status.number_of_selected_clusters = Some(count(selected.len()));
        let members = policy.grouping.divide(selected, |ranked_cluster| ranked_cluster.cluster);
        status.decision_digest =
            Some(membership_hash(members.iter().zip(0..).flat_map(|((name, members), index)| {
                members.iter().map(move |member| (&*member.cluster.name, index, *name))
            })));

        // Argo CD up to 3.2 panics on a decision with a number in it, so scores are recorded only to sort by.
        let has_scores = !policy.prioritizers.is_empty();
        let records_scores = has_scores && policy.sort_by == SortBy::Score;
        let present =
            |ranked_cluster: &RankedCluster<'_>| records_scores.then_some(ranked_cluster.settled_total);
        let recorded =
            |ranked_cluster: &RankedCluster<'_>| ranked_cluster.decided.and_then(|decided| decided.score);
        let scores_differ =
            ranking.selected().any(|ranked_cluster| present(ranked_cluster) != recorded(ranked_cluster));
        let scores_due = scores_due(policy, snapshot, &status);
        let defers_scores = records_scores && scores_differ && *now < scores_due;
        let rescores = records_scores && scores_differ && !defers_scores;
        let reselects = has_scores
            && !ranking.clusters.is_empty()
            && status.decision_digest != placement.status.decision_digest;
        if rescores {
            status.last_score_update_time = Timestamp::from_second(now.as_second()).ok().map(Time);
        }

        let groups = members.into_iter().map(|(name, members)| {
            let entry = |ranked_cluster: &RankedCluster<'_>| DecisionEntry {
                cluster_name: ranked_cluster.cluster.name.clone(),
                score: if defers_scores { recorded(ranked_cluster) } else { present(ranked_cluster) },
            };
            let mut entries: Vec<_> = members.into_iter().map(entry).collect();
            if policy.sort_by == SortBy::Score {
                entries.sort_by_key(|entry| Reverse(entry.score));
            }
            GroupEntries { name, entries }
        });
        let groups: Vec<_> = groups.collect();
        let write_batches;
        (write_batches, status.decision_groups) = store_groups(snapshot, &groups, stored);
        Self {
            write_batches,
            status,
            checkpoint: policy.wanted.and_then(|wanted| checkpoint(snapshot, ranking, wanted)),
            score_update_note: (rescores || reselects).then(|| best_scores(ranking)),
            recheck: if defers_scores { ranking.recheck.min(scores_due) } else { ranking.recheck },
        }
    }
}

/// The writes that store the groups in PlacementDecisions, and what the status says of them.
fn store_groups(
    SchedulingSnapshot { placement, decided, .. }: &SchedulingSnapshot,
    groups: &[GroupEntries<'_>],
    stored: &StoredDecisions,
) -> (Vec<Vec<DecisionWrite>>, Vec<DecisionGroupStatus>) {
    let decisions = lay_out(placement, groups, decided);
    let statuses = (groups.iter().zip(&decisions).zip(0..))
        .map(|((group, decisions), index)| DecisionGroupStatus {
            decision_group_index: Some(index),
            decision_group_name: Some(group.name.to_owned()),
            decisions: decisions.iter().map(|(name, _)| name.to_string()).collect(),
            cluster_count: count(group.entries.len()),
        })
        .collect();
    (plan(&placement.key.name, stored, &decisions.into_iter().flatten().collect()), statuses)
}

/// The checkpoint to store after this ranking. A cluster stays in it until another takes its place. A restored
/// checkpoint is kept until all its clusters are selected again.
fn checkpoint(
    snapshot: &SchedulingSnapshot,
    ranking: &Ranking<'_>,
    wanted: usize,
) -> Option<SelectionCheckpoint> {
    let SchedulingSnapshot { placement, decided, now, .. } = snapshot;
    let mut clusters: Vec<_> =
        ranking.selected().map(|ranked_cluster| ranked_cluster.cluster.name.clone()).collect();
    let is_unselected = |name: &ClusterName| clusters.binary_search(name).is_err();
    if let Some(restored) =
        placement.restoring(*now).filter(|restored| restored.clusters.iter().any(is_unselected))
    {
        return Some(restored.clone());
    }
    let left: BTreeSet<_> = decided.clusters().filter(|name| is_unselected(name)).cloned().collect();
    clusters.extend(left.into_iter().take(wanted.saturating_sub(clusters.len())));
    clusters.sort_unstable();
    SelectionCheckpoint::new(&placement.uid, clusters)
}

fn status_after(snapshot: &SchedulingSnapshot, outcome: Result<usize, &Misconfiguration>) -> PlacementStatus {
    let mut status = snapshot.placement.status.clone();
    for condition in conditions::for_outcome(snapshot, outcome) {
        status.conditions.set(condition, snapshot.now);
    }
    status
}

/// The earliest time at which new scores may be recorded: at once if the spec or the selection has changed as well.
fn scores_due(
    policy: &SchedulingPolicy,
    SchedulingSnapshot { placement, .. }: &SchedulingSnapshot,
    new: &PlacementStatus,
) -> Timestamp {
    match &placement.status.last_score_update_time {
        Some(last)
            if !placement.has_unobserved_generation()
                && new.decision_digest == placement.status.decision_digest =>
        {
            last.0.checked_add(policy.score_interval).unwrap_or(Timestamp::MAX)
        }
        _ => Timestamp::MIN,
    }
}

fn best_scores(ranking: &Ranking<'_>) -> String {
    let mut best: Vec<_> =
        ranking.clusters.iter().filter(|ranked_cluster| ranked_cluster.rank < MAX_NOTE_BYTES / 4).collect();
    best.sort_unstable_by_key(|ranked_cluster| ranked_cluster.rank);
    let mut note = String::new();
    for RankedCluster { cluster, total, settled_total, selected, .. } in best {
        let pair = format!("{}:{} ", cluster.name, if *selected { settled_total } else { total });
        if note.len() + pair.len() > MAX_NOTE_BYTES {
            break;
        }
        note += &pair;
    }
    note.trim_end().to_owned()
}
