//! Where one placement's clusters stand together, and whose turn it is.

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};
use windrose_api::work::{FailedCluster, RolloutStep};

use crate::stages::Stages;
use crate::standing::{Assessed, Standing};
use crate::strategy::Pace;
use crate::{Cluster, Gate, Group, Role, Strategy, Verdict};

const MAX_CAUSE_BYTES: usize = 300;
/// A cluster that takes longer is named in the verdict, even where no deadline makes it a failure.
const PATIENCE: SignedDuration = SignedDuration::from_secs(60);

pub(super) struct Fleet<'a, 's> {
    strategy: &'s Strategy,
    /// In the order of their names.
    clusters: Vec<Assessed<'a>>,
}

/// The stage that the rollout is in.
pub(super) struct Due<'a, 's> {
    /// Those of its clusters that have not had their turn.
    pub clusters: Vec<&'a str>,
    /// How many of them the pace lets start.
    pub slots: usize,
    pub gates: Vec<(String, &'s Gate)>,
}

impl<'a, 's> Fleet<'a, 's> {
    pub(super) fn assess(
        strategy: &'s Strategy,
        clusters: impl IntoIterator<Item = Cluster<'a>>,
        step: &'a RolloutStep,
        now: Timestamp,
    ) -> Self {
        let mut admitted = HashMap::new();
        let mut failed = HashMap::new();
        if strategy.pace != Pace::All {
            admitted.extend(step.in_flight.iter().map(|it| (it.cluster.as_str(), it.since.0)));
            failed.extend(step.failed.iter().map(|it| (it.cluster.as_str(), it)));
        }
        let assess = |cluster: Cluster<'a>| {
            let admitted = admitted.get(cluster.name).copied();
            let failure = failed.get(cluster.name).copied();
            Assessed::new(cluster, admitted, failure, strategy, now)
        };
        let matters = |it: &Assessed<'_>| match it.cluster.role {
            Role::Own(_) => true,
            Role::Shared(group) => strategy.is_mandatory(group),
            Role::Left => it.standing == Standing::Failed && strategy.pace != Pace::All,
        };
        let mut clusters: Vec<_> = clusters.into_iter().map(assess).filter(matters).collect();
        clusters.sort_by_key(|it| it.cluster.name);
        Self { strategy, clusters }
    }

    pub(super) fn own(&self) -> impl Iterator<Item = &Assessed<'a>> {
        self.clusters.iter().filter(|it| matches!(it.cluster.role, Role::Own(_)))
    }

    pub(super) fn failures(&self) -> impl Iterator<Item = &Assessed<'a>> {
        self.clusters.iter().filter(|it| it.standing == Standing::Failed)
    }

    /// The selected clusters by group, in the order of the groups' indexes.
    fn groups(&self) -> BTreeMap<&'a Group, Vec<&Assessed<'a>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for it in &self.clusters {
            if let Role::Own(group) | Role::Shared(group) = it.cluster.role {
                groups.entry(group).or_default().push(it);
            }
        }
        groups
    }

    /// An error says why no cluster may start.
    pub(super) fn due(&self) -> Result<Due<'a, 's>, Verdict> {
        if self.strategy.pace == Pace::All {
            // With no slot to take, a cluster that is offline may as well find its work when it returns.
            let clusters = self.own().filter(|own| own.cluster.report.is_none()).map(|own| own.cluster.name);
            return Ok(Due { clusters: clusters.collect(), slots: usize::MAX, gates: Vec::new() });
        }
        self.breach().map_or(Ok(()), |why| Err(Verdict::Failed(why)))?;
        let groups = self.groups();
        let stages = Stages::new(self.strategy, &Vec::from_iter(groups.keys().copied()));
        let stages = stages.map_err(Verdict::Blocked)?;
        for (position, members) in stages.groups.iter().filter_map(|group| groups.get(group)).enumerate() {
            if members.iter().any(|member| !member.standing.is_finished()) {
                let clusters = waiting(members.iter().copied());
                return Ok(Due { clusters, slots: usize::MAX, gates: stages.gates_before(position) });
            }
        }
        let slots = self.strategy.slots(self.own().filter(|it| !self.is_mandatory(it)).count());
        let slots = slots.saturating_sub(self.own().filter(|it| it.standing.holds_turn()).count());
        Ok(Due { clusters: waiting(self.own()), slots, gates: stages.gates_before(stages.groups.len()) })
    }

    /// The failures that the strategy does not tolerate.
    pub(super) fn breach(&self) -> Option<String> {
        self.failures().next()?;
        let mandatory: Vec<_> = self.failures().filter(|it| self.is_mandatory(it)).collect();
        if !mandatory.is_empty() {
            return Some(format!("a mandatory decision group has failed: {}", describe(&mandatory)));
        }
        // Progressive has one budget for all clusters. ProgressivePerGroup has one for each group.
        let selected = self.clusters.iter().filter(|it| it.cluster.role != Role::Left);
        let last = selected.map(group_index).fold(0, i32::max);
        let budget_of =
            |it| if self.strategy.pace == Pace::PerGroup { group_index(it).clamp(0, last) } else { 0 };
        let mut budgets = BTreeMap::<_, (usize, Vec<_>)>::new();
        for it in &self.clusters {
            let (size, failures) = budgets.entry(budget_of(it)).or_default();
            *size += 1;
            failures.extend((it.standing == Standing::Failed).then_some(it));
        }
        let (_, failures) =
            budgets.values().find(|(size, failed)| !self.strategy.tolerates(failed.len(), *size))?;
        Some(format!("more clusters have failed than maxFailures allows: {}", describe(failures)))
    }

    /// Every cluster that is online has had its turn, and not all in vain.
    pub(super) fn has_finished(&self) -> bool {
        let any_is = |standing| self.own().any(|own| own.standing == standing);
        self.own().all(|own| own.standing.is_finished())
            && (any_is(Standing::Done) || !any_is(Standing::Failed))
    }

    /// When time alone will change a standing or the verdict.
    pub(super) fn changes_at(&self, now: Timestamp) -> Option<Timestamp> {
        let slow_from = self.slowest().map(|(at, _)| at).filter(|&at| at > now);
        self.clusters.iter().filter_map(|it| it.standing.changes_at()).chain(slow_from).min()
    }

    /// Leaving a mandatory group does not undo a failure in it. Where a cluster left before its
    /// failure was seen, its group is unknown and the stricter reading holds.
    fn is_mandatory(&self, it: &Assessed<'_>) -> bool {
        let remembered = it.failure.map(|failure| failure.mandatory);
        !self.strategy.mandatory.is_empty()
            && match it.cluster.role {
                Role::Own(group) | Role::Shared(group) => {
                    self.strategy.is_mandatory(group) || remembered == Some(true)
                }
                Role::Left => remembered.unwrap_or(true),
            }
    }

    pub(super) fn record(&self, it: &Assessed<'_>, placement: &str) -> FailedCluster {
        if let Some(failure) = it.failure {
            return FailedCluster { placement: placement.to_owned(), ..failure.clone() };
        }
        let mut cause = it.cause();
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        FailedCluster {
            cluster: it.cluster.name.to_owned(),
            placement: placement.to_owned(),
            group_index: group_index(it),
            mandatory: self.is_mandatory(it),
            work_version: it.cluster.report.map(|report| report.version.to_owned()).unwrap_or_default(),
            cause,
        }
    }

    pub(super) fn verdict(&self, hold_up: Option<Verdict>, now: Timestamp) -> Verdict {
        if self.own().all(|own| own.standing.has_succeeded() || own.standing == Standing::Offline) {
            // A placement that has lost all its clusters must not pass for one that has finished.
            return hold_up.filter(|_| self.groups().is_empty()).unwrap_or(Verdict::Complete);
        }
        let failures: Vec<_> = self.failures().collect();
        let under_way =
            self.own().any(|it| matches!(it.standing, Standing::Waiting | Standing::Running { .. }));
        match hold_up {
            Some(verdict) => verdict,
            None if !under_way => Verdict::Failed(describe(&failures)),
            None if !failures.is_empty() => Verdict::Progressing(Some(describe(&failures))),
            None => Verdict::Progressing(self.slowest().filter(|&(at, _)| at <= now).map(|(_, it)| {
                let cause = it.cluster.report.map(|report| report.cause).filter(|cause| !cause.is_empty());
                format!("waiting for {}: {}", it.cluster.name, cause.unwrap_or("it has not reported"))
            })),
        }
    }

    /// The cluster that has been under way longest, and from when it counts as slow.
    fn slowest(&self) -> Option<(Timestamp, &Assessed<'a>)> {
        let running = self.own().filter_map(|it| match it.standing {
            Standing::Running { since, .. } => Some((since.checked_add(PATIENCE).ok()?, it)),
            _ => None,
        });
        running.min_by_key(|&(at, _)| at)
    }
}

fn waiting<'f, 'a: 'f>(clusters: impl Iterator<Item = &'f Assessed<'a>>) -> Vec<&'a str> {
    let own = clusters.filter(|it| matches!(it.cluster.role, Role::Own(_)));
    own.filter(|it| it.standing == Standing::Waiting).map(|it| it.cluster.name).collect()
}

fn group_index(it: &Assessed<'_>) -> i32 {
    match it.cluster.role {
        Role::Own(group) | Role::Shared(group) => group.index,
        Role::Left => it.failure.map_or(0, |failure| failure.group_index),
    }
}

/// Names the first failure only, so that the text does not change with each further one.
fn describe(failures: &[&Assessed<'_>]) -> String {
    let Some(first) = failures.first() else { return String::new() };
    let left = if first.cluster.role == Role::Left { " (no longer selected)" } else { "" };
    let others = if failures.len() > 1 { "; other clusters have failed too" } else { "" };
    format!("{}{left}: {}{others}", first.cluster.name, first.cause())
}
