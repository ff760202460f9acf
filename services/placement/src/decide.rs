//! Turns a ranking into the writes that record it. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use windrose_api::cluster::{DecisionGroupStatus, PlacementStatus, SortBy, membership_digest};
use windrose_grpc_server::convert::count;

use crate::cache::Cache;
use crate::checkpoint::Checkpoint;
use crate::cluster::ClusterName;
use crate::pages::{Entry, Group, Pages, Step, lay_out, plan};
use crate::policy::{Invalid, Policy};
use crate::rank::{Contender, Ranking};
use crate::screen::{Screening, Snapshot};
use crate::verdict;

/// Of the note of a ScoreUpdate event.
const MAX_NOTE_BYTES: usize = 1000;
/// A placement is not woken by the decisions of others, which could chase each other for ever.
/// Balance catches up with them this often. It takes no request unless something changes.
const RESYNC: SignedDuration = SignedDuration::from_mins(10);

#[derive(Debug)]
pub(crate) struct Decision {
    pub waves: Vec<Vec<Step>>,
    /// To be written after the pages, since its digest vouches for them.
    pub status: PlacementStatus,
    pub checkpoint: Option<Checkpoint>,
    /// The best clusters with their scores, if recorded scores change.
    pub new_scores: Option<String>,
    /// When time alone calls for another pass.
    pub recheck: Timestamp,
}

pub(crate) fn decide(
    cache: &Mutex<Cache>,
    snapshot: &Snapshot,
    screening: &Result<Screening, Invalid>,
    pages: &Pages,
) -> Decision {
    match (&snapshot.subject.spec.policy, screening) {
        (Ok(policy), Ok(screening)) => {
            let ranking = cache.lock().choose(policy, snapshot, screening);
            Decision::new(policy, snapshot, &ranking, pages)
        }
        (Err(invalid), _) | (_, Err(invalid)) => Decision::misconfigured(snapshot, invalid),
    }
}

impl Decision {
    /// When to look again if nothing that the placement reads changes.
    pub(crate) fn next_pass(&self, now: Timestamp) -> Timestamp {
        self.recheck.min(now.checked_add(RESYNC).unwrap_or(Timestamp::MAX))
    }

    /// Leaves the pages, and what the status says of them, as they are.
    fn misconfigured(snapshot: &Snapshot, invalid: &Invalid) -> Self {
        let mut status = status_after(snapshot, Err(invalid));
        status.number_of_selected_clusters.get_or_insert(count(snapshot.decided.clusters().len()));
        let checkpoint = snapshot.subject.checkpoint.clone();
        Self { waves: Vec::new(), status, checkpoint, new_scores: None, recheck: Timestamp::MAX }
    }

    fn new(policy: &Policy, snapshot: &Snapshot, ranking: &Ranking<'_>, stored: &Pages) -> Self {
        let Snapshot { subject, now, .. } = snapshot;
        let selected: Vec<_> = ranking.selected().collect();
        let mut status = status_after(snapshot, Ok(selected.len()));
        status.number_of_selected_clusters = Some(count(selected.len()));
        let members = policy.grouping.divide(selected, |contender| contender.cluster);
        status.decision_digest =
            Some(membership_digest(members.iter().zip(0..).flat_map(|((name, members), index)| {
                members.iter().map(move |member| (&*member.cluster.name, index, *name))
            })));

        let present = |it: &Contender<'_>| (!policy.prioritizers.is_empty()).then_some(it.settled_total);
        let recorded = |it: &Contender<'_>| it.held.and_then(|held| held.score);
        let scores_differ = ranking.selected().any(|it| present(it) != recorded(it));
        let scores_due = scores_due(policy, snapshot, &status);
        let defers_scores = scores_differ && *now < scores_due;
        let rescores = scores_differ && !defers_scores;
        if rescores {
            status.last_score_update_time = Timestamp::from_second(now.as_second()).ok().map(Time);
        }

        let groups = members.into_iter().map(|(name, members)| {
            let entry = |it: &Contender<'_>| Entry {
                cluster_name: it.cluster.name.clone(),
                score: if defers_scores { recorded(it) } else { present(it) },
            };
            let mut entries: Vec<_> = members.into_iter().map(entry).collect();
            if policy.sort_by == SortBy::Score {
                entries.sort_by_key(|entry| Reverse(entry.score));
            }
            Group { name, entries }
        });
        let groups: Vec<_> = groups.collect();
        let pages = lay_out(subject, &groups, &snapshot.decided);
        status.decision_groups = (groups.iter().zip(&pages).zip(0..))
            .map(|((group, pages), index)| DecisionGroupStatus {
                decision_group_index: Some(index),
                decision_group_name: Some(group.name.to_owned()),
                decisions: pages.iter().map(|(name, _)| name.to_string()).collect(),
                cluster_count: count(group.entries.len()),
            })
            .collect();
        Self {
            waves: plan(&subject.key.name, stored, &pages.into_iter().flatten().collect()),
            status,
            checkpoint: policy.wanted.and_then(|wanted| checkpoint(snapshot, ranking, wanted)),
            new_scores: rescores.then(|| best_scores(ranking)),
            recheck: if defers_scores { ranking.recheck.min(scores_due) } else { ranking.recheck },
        }
    }
}

/// A cluster stays in it until another takes its place. A restored one stands until all its clusters are selected again.
fn checkpoint(snapshot: &Snapshot, ranking: &Ranking<'_>, wanted: usize) -> Option<Checkpoint> {
    let Snapshot { subject, decided, now, .. } = snapshot;
    let mut clusters: Vec<_> = ranking.selected().map(|contender| contender.cluster.name.clone()).collect();
    let is_unselected = |name: &ClusterName| clusters.binary_search(name).is_err();
    if let Some(restored) =
        subject.restoring(*now).filter(|restored| restored.clusters.iter().any(is_unselected))
    {
        return Some(restored.clone());
    }
    let left: BTreeSet<_> = decided.clusters().filter(|name| is_unselected(name)).cloned().collect();
    clusters.extend(left.into_iter().take(wanted.saturating_sub(clusters.len())));
    clusters.sort_unstable();
    Checkpoint::new(&subject.uid, clusters)
}

fn status_after(snapshot: &Snapshot, outcome: Result<usize, &Invalid>) -> PlacementStatus {
    let mut status = snapshot.subject.status.clone();
    for condition in verdict::conditions(snapshot, outcome) {
        status.conditions.set(condition, snapshot.now);
    }
    status
}

/// From when new scores may be recorded: at once if the spec or the selection has changed as well.
fn scores_due(policy: &Policy, Snapshot { subject, .. }: &Snapshot, new: &PlacementStatus) -> Timestamp {
    match &subject.status.last_score_update_time {
        Some(last) if !subject.is_new() && new.decision_digest == subject.status.decision_digest => {
            last.0.checked_add(policy.score_interval).unwrap_or(Timestamp::MAX)
        }
        _ => Timestamp::MIN,
    }
}

fn best_scores(ranking: &Ranking<'_>) -> String {
    let mut best: Vec<_> = ranking.contenders.iter().filter(|it| it.rank < MAX_NOTE_BYTES / 4).collect();
    best.sort_unstable_by_key(|contender| contender.rank);
    let mut note = String::new();
    for Contender { cluster, total, settled_total, selected, .. } in best {
        let pair = format!("{}:{} ", cluster.name, if *selected { settled_total } else { total });
        if note.len() + pair.len() > MAX_NOTE_BYTES {
            break;
        }
        note += &pair;
    }
    note.trim_end().to_owned()
}
