//! The state of one placement's clusters as a whole, and which of them may start.

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};
use windrose_api::work::{FailedCluster, RolloutStep};

use crate::cluster::{ClusterPhase, TrackedCluster};
use crate::stages::Stages;
use crate::strategy::StrategyKind;
use crate::{
    ClusterInput, ClusterRolloutRole, DecisionGroupId, PlacementRolloutState, RolloutGate, Strategy,
};

const MAX_CAUSE_BYTES: usize = 300;
/// A cluster that takes longer is named in the rollout's message, even where no deadline makes it a failure.
const SLOW_THRESHOLD: SignedDuration = SignedDuration::from_secs(60);

/// The clusters that matter to one placement's rollout, each with its phase.
pub(super) struct PlacementRollout<'a, 's> {
    strategy: &'s Strategy,
    /// In the order of their names.
    clusters: Vec<TrackedCluster<'a>>,
}

/// The stage that the rollout is in.
pub(super) struct CurrentStage<'a, 's> {
    /// The stage's clusters that have not started.
    pub waiting: Vec<&'a str>,
    /// How many of them the strategy lets start now.
    pub slots: usize,
    pub gates: Vec<(String, &'s RolloutGate)>,
}

impl<'a, 's> PlacementRollout<'a, 's> {
    pub(super) fn new(
        strategy: &'s Strategy,
        clusters: impl IntoIterator<Item = ClusterInput<'a>>,
        step: &'a RolloutStep,
        now: Timestamp,
    ) -> Self {
        let mut start_times = HashMap::new();
        let mut failed = HashMap::new();
        if strategy.kind != StrategyKind::All {
            start_times
                .extend(step.in_flight.iter().map(|started| (started.cluster.as_str(), started.since.0)));
            failed.extend(step.failed.iter().map(|failure| (failure.cluster.as_str(), failure)));
        }
        let assess = |cluster: ClusterInput<'a>| {
            let start_time = start_times.get(cluster.name).copied();
            let failure = failed.get(cluster.name).copied();
            TrackedCluster::new(cluster, start_time, failure, strategy, now)
        };
        let matters = |tracked: &TrackedCluster<'_>| match tracked.cluster.role {
            ClusterRolloutRole::Own(_) => true,
            ClusterRolloutRole::Shared(group) => strategy.is_mandatory(group),
            ClusterRolloutRole::Deselected => {
                tracked.phase == ClusterPhase::Failed && strategy.kind != StrategyKind::All
            }
        };
        let mut clusters: Vec<_> = clusters.into_iter().map(assess).filter(matters).collect();
        clusters.sort_by_key(|tracked| tracked.cluster.name);
        Self { strategy, clusters }
    }

    /// The clusters that follow this placement's strategy.
    pub(super) fn own(&self) -> impl Iterator<Item = &TrackedCluster<'a>> {
        self.clusters.iter().filter(|tracked| matches!(tracked.cluster.role, ClusterRolloutRole::Own(_)))
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = &TrackedCluster<'a>> {
        self.clusters.iter().filter(|tracked| tracked.phase == ClusterPhase::Failed)
    }

    /// The selected clusters by group, in the order of the groups' indexes.
    fn groups(&self) -> BTreeMap<&'a DecisionGroupId, Vec<&TrackedCluster<'a>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for tracked in &self.clusters {
            if let ClusterRolloutRole::Own(group) | ClusterRolloutRole::Shared(group) = tracked.cluster.role {
                groups.entry(group).or_default().push(tracked);
            }
        }
        groups
    }

    /// The first stage that is not finished. An error says why no cluster may start.
    pub(super) fn current_stage(&self) -> Result<CurrentStage<'a, 's>, PlacementRolloutState> {
        if self.strategy.kind == StrategyKind::All {
            // `All` has no concurrency slots, so an offline cluster gets its work now and finds it when it returns.
            let clusters = self.own().filter(|own| own.cluster.report.is_none()).map(|own| own.cluster.name);
            return Ok(CurrentStage { waiting: clusters.collect(), slots: usize::MAX, gates: Vec::new() });
        }
        self.excess_failures().map_or(Ok(()), |why| Err(PlacementRolloutState::Failed(why)))?;
        let groups = self.groups();
        let stages = Stages::new(self.strategy, &Vec::from_iter(groups.keys().copied()));
        let stages = stages.map_err(PlacementRolloutState::Blocked)?;
        for (position, members) in stages.groups.iter().filter_map(|group| groups.get(group)).enumerate() {
            if members.iter().any(|member| !member.phase.is_finished()) {
                let clusters = waiting(members.iter().copied());
                return Ok(CurrentStage {
                    waiting: clusters,
                    slots: usize::MAX,
                    gates: stages.gates_before(position),
                });
            }
        }
        let slots = self.strategy.slots(self.own().filter(|own| !self.is_mandatory(own)).count());
        let slots = slots.saturating_sub(self.own().filter(|own| own.phase.occupies_slot()).count());
        Ok(CurrentStage {
            waiting: waiting(self.own()),
            slots,
            gates: stages.gates_before(stages.groups.len()),
        })
    }

    /// Describes the failures, if the strategy does not tolerate them.
    pub(super) fn excess_failures(&self) -> Option<String> {
        self.failures().next()?;
        let mandatory: Vec<_> = self.failures().filter(|tracked| self.is_mandatory(tracked)).collect();
        if !mandatory.is_empty() {
            return Some(format!("a mandatory decision group has failed: {}", describe(&mandatory)));
        }
        // Progressive has one budget for all clusters. ProgressivePerGroup has one for each group.
        let selected =
            self.clusters.iter().filter(|tracked| tracked.cluster.role != ClusterRolloutRole::Deselected);
        let last = selected.map(group_index).fold(0, i32::max);
        let budget_of = |tracked| {
            if self.strategy.kind == StrategyKind::PerGroup { group_index(tracked).clamp(0, last) } else { 0 }
        };
        let mut budgets = BTreeMap::<_, (usize, Vec<_>)>::new();
        for tracked in &self.clusters {
            let (size, failures) = budgets.entry(budget_of(tracked)).or_default();
            *size += 1;
            failures.extend((tracked.phase == ClusterPhase::Failed).then_some(tracked));
        }
        let (_, failures) =
            budgets.values().find(|(size, failed)| !self.strategy.tolerates(failed.len(), *size))?;
        Some(format!("more clusters have failed than maxFailures allows: {}", describe(failures)))
    }

    /// Whether every cluster that is online has finished, and not all of them have failed.
    pub(super) fn has_finished(&self) -> bool {
        let any_is = |phase| self.own().any(|own| own.phase == phase);
        self.own().all(|own| own.phase.is_finished())
            && (any_is(ClusterPhase::Done) || !any_is(ClusterPhase::Failed))
    }

    /// When a cluster's phase or the rollout's state will change with no new report.
    pub(super) fn changes_at(&self, now: Timestamp) -> Option<Timestamp> {
        let slow_from = self.slowest().map(|(at, _)| at).filter(|&at| at > now);
        self.clusters.iter().filter_map(|tracked| tracked.phase.changes_at()).chain(slow_from).min()
    }

    /// Leaving a mandatory group does not undo a failure in it. If a cluster left before its failure was seen, its
    /// group is unknown and is assumed to be mandatory.
    fn is_mandatory(&self, tracked: &TrackedCluster<'_>) -> bool {
        let remembered = tracked.failure.map(|failure| failure.mandatory);
        !self.strategy.mandatory.is_empty()
            && match tracked.cluster.role {
                ClusterRolloutRole::Own(group) | ClusterRolloutRole::Shared(group) => {
                    self.strategy.is_mandatory(group) || remembered == Some(true)
                }
                ClusterRolloutRole::Deselected => remembered.unwrap_or(true),
            }
    }

    /// The entry for a failed cluster in the step.
    pub(super) fn failed_cluster(&self, tracked: &TrackedCluster<'_>, placement: &str) -> FailedCluster {
        if let Some(failure) = tracked.failure {
            return FailedCluster { placement: placement.to_owned(), ..failure.clone() };
        }
        let mut cause = tracked.cause();
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        FailedCluster {
            cluster: tracked.cluster.name.to_owned(),
            placement: placement.to_owned(),
            group_index: group_index(tracked),
            mandatory: self.is_mandatory(tracked),
            work_version: tracked.cluster.report.map(|report| report.version.to_owned()).unwrap_or_default(),
            cause,
        }
    }

    /// The state to report. `stop` is the failed or blocked state, if no further cluster may start.
    pub(super) fn state(&self, stop: Option<PlacementRolloutState>, now: Timestamp) -> PlacementRolloutState {
        if self.own().all(|own| own.phase.has_succeeded() || own.phase == ClusterPhase::Offline) {
            // A placement that has lost all its clusters must not be reported as complete.
            return stop.filter(|_| self.groups().is_empty()).unwrap_or(PlacementRolloutState::Complete);
        }
        let failures: Vec<_> = self.failures().collect();
        let under_way =
            self.own().any(|own| matches!(own.phase, ClusterPhase::Waiting | ClusterPhase::Running { .. }));
        match stop {
            Some(state) => state,
            None if !under_way => PlacementRolloutState::Failed(describe(&failures)),
            None if !failures.is_empty() => PlacementRolloutState::Progressing(Some(describe(&failures))),
            None => PlacementRolloutState::Progressing(self.slowest().filter(|&(at, _)| at <= now).map(
                |(_, slowest)| {
                    let cause =
                        slowest.cluster.report.map(|report| report.cause).filter(|cause| !cause.is_empty());
                    format!(
                        "waiting for {}: {}",
                        slowest.cluster.name,
                        cause.unwrap_or("it has not reported")
                    )
                },
            )),
        }
    }

    /// The cluster that has been in progress longest, and from when it counts as slow.
    fn slowest(&self) -> Option<(Timestamp, &TrackedCluster<'a>)> {
        let running = self.own().filter_map(|own| match own.phase {
            ClusterPhase::Running { since, .. } => Some((since.checked_add(SLOW_THRESHOLD).ok()?, own)),
            _ => None,
        });
        running.min_by_key(|&(at, _)| at)
    }
}

fn waiting<'f, 'a: 'f>(clusters: impl Iterator<Item = &'f TrackedCluster<'a>>) -> Vec<&'a str> {
    let own = clusters.filter(|tracked| matches!(tracked.cluster.role, ClusterRolloutRole::Own(_)));
    own.filter(|own| own.phase == ClusterPhase::Waiting).map(|own| own.cluster.name).collect()
}

fn group_index(tracked: &TrackedCluster<'_>) -> i32 {
    match tracked.cluster.role {
        ClusterRolloutRole::Own(group) | ClusterRolloutRole::Shared(group) => group.index,
        ClusterRolloutRole::Deselected => tracked.failure.map_or(0, |failure| failure.group_index),
    }
}

/// Describes the failures for a message. It names only the first, so that further ones do not change the text.
fn describe(failures: &[&TrackedCluster<'_>]) -> String {
    let Some(first) = failures.first() else { return String::new() };
    let left =
        if first.cluster.role == ClusterRolloutRole::Deselected { " (no longer selected)" } else { "" };
    let others = if failures.len() > 1 { "; other clusters have failed too" } else { "" };
    format!("{}{left}: {}{others}", first.cluster.name, first.cause())
}
