//! The plan for the clusters of one placement.

mod fleet;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::{FailedCluster, GateStatus, RolloutStep, StartedCluster};

use self::fleet::Fleet;
use crate::gate::{self, Passage};
use crate::standing::Standing;
use crate::strategy::Pace;
use crate::{Cluster, Evidence, Role, Strategy, whole_seconds};

/// This keeps the recorded step within etcd's limit when thousands of clusters fail.
const MAX_CAUSES: usize = 100;

#[derive(Debug, PartialEq)]
pub struct Plan<'a> {
    /// The clusters to give the revision to, each with the time that its turn began.
    pub deliver: Vec<(&'a str, Timestamp)>,
    /// This placement's part of the step to record.
    pub in_flight: Vec<StartedCluster>,
    pub failed: Vec<FailedCluster>,
    /// The gates that open now, and the one that stays shut. They are recorded with the step.
    pub gates: Vec<GateStatus>,
    pub verdict: Verdict,
    pub hold: Option<Hold<'a>>,
    /// The failures that go beyond what the strategy tolerates.
    pub breach: Option<String>,
    /// Every cluster has had its turn, soak included, and there is no breach.
    pub is_settled: bool,
    /// When a deadline, a soak or a wait ends, and the plan may change with no new report.
    pub recheck: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every cluster that is online has succeeded, or there is none and nothing holds the placement up.
    Complete,
    /// With a failure that does not stop it or a slow cluster, if there is one.
    Progressing(Option<String>),
    Blocked(String),
    Failed(String),
}

/// What keeps a healthy rollout from going on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold<'a> {
    Paused,
    Gate(String),
    /// Nothing is under way, and this is the first of the clusters that are due but not ready.
    Unready(&'a str),
}

/// What holds clusters back beside the pace. None of it affects a cluster that has had its turn.
#[derive(Clone, Copy)]
pub struct Restraints<'a> {
    pub paused: bool,
    /// A cluster that is not ready takes no turn and has no deadline, but its group waits for it.
    pub is_ready: &'a dyn Fn(&str) -> bool,
    /// `None` sets the gates aside.
    pub evidence: Option<Evidence<'a>>,
}

impl Restraints<'_> {
    pub const NONE: Self = Self { paused: false, is_ready: &|_| true, evidence: None };
}

/// Plans the next step for `clusters`, which must include those that have left with a failure
/// recorded in `step` or with a report. `step` must be of the revision being rolled out.
pub fn plan<'a>(
    placement: &str,
    strategy: &Strategy,
    clusters: impl IntoIterator<Item = Cluster<'a>>,
    step: &'a RolloutStep,
    now: Timestamp,
) -> Plan<'a> {
    plan_within(Restraints::NONE, placement, strategy, clusters, step, now)
}

/// As [`plan`], with restraints.
pub fn plan_within<'a>(
    restraints: Restraints<'_>,
    placement: &str,
    strategy: &Strategy,
    clusters: impl IntoIterator<Item = Cluster<'a>>,
    step: &'a RolloutStep,
    now: Timestamp,
) -> Plan<'a> {
    let fleet = Fleet::assess(strategy, clusters, step, now);
    let Start { clusters: starting, stop, hold, passage } = Start::decide(&fleet, restraints, now);
    let now = whole_seconds(now);
    let starting = starting.iter().map(|&name| (name, now));
    // A crash or a refused write may have come between recording a start and delivering it.
    let has_started = |standing| !matches!(standing, Standing::Waiting | Standing::Offline);
    let undelivered = fleet.own().filter(|own| has_started(own.standing) && own.cluster.report.is_none());
    let undelivered = undelivered.map(|it| (it.cluster.name, it.admitted.unwrap_or(now)));
    let deliver: Vec<_> = undelivered.chain(starting.clone()).collect();

    let mut in_flight = Vec::new();
    let mut failed = Vec::new();
    if strategy.pace != Pace::All {
        let holding = fleet.own().filter(|it| it.standing.holds_turn());
        let holding = holding.filter_map(|it| Some((it.cluster.name, it.admitted?))).chain(starting);
        in_flight.extend(
            holding.map(|(name, since)| StartedCluster { cluster: name.to_owned(), since: Time(since) }),
        );
        in_flight.sort_by(|a, b| a.cluster.cmp(&b.cluster));
        let ours = fleet.failures().filter(|it| !matches!(it.cluster.role, Role::Shared(_)));
        failed.extend(ours.map(|it| fleet.record(it, placement)));
        failed.iter_mut().skip(MAX_CAUSES).for_each(|it| it.cause.clear());
    }
    let recheck = fleet.changes_at(now).into_iter().chain(passage.shut.and_then(|it| it.recheck)).min();
    let verdict = fleet.verdict(stop.clone(), now);
    let breach = match stop {
        _ if verdict == Verdict::Complete => None,
        Some(Verdict::Failed(why)) => Some(why),
        // All goes on whatever fails, but has its limit too.
        _ if strategy.pace == Pace::All => fleet.breach(),
        _ => None,
    };
    let is_settled = breach.is_none() && !matches!(verdict, Verdict::Blocked(_)) && fleet.has_finished();
    Plan { deliver, in_flight, failed, gates: passage.statuses, verdict, hold, breach, is_settled, recheck }
}

/// The clusters to start now, or why none is.
#[derive(Default)]
struct Start<'a> {
    clusters: Vec<&'a str>,
    stop: Option<Verdict>,
    hold: Option<Hold<'a>>,
    passage: Passage,
}

impl<'a> Start<'a> {
    fn decide(fleet: &Fleet<'a, '_>, restraints: Restraints<'_>, now: Timestamp) -> Self {
        let due = match fleet.due() {
            Err(stop) => return Self { stop: Some(stop), ..Self::default() },
            Ok(due) if due.clusters.is_empty() => return Self::default(),
            Ok(_) if restraints.paused => return Self { hold: Some(Hold::Paused), ..Self::default() },
            Ok(due) => due,
        };
        let passage = restraints.evidence.map(|it| gate::pass(due.gates, it, now)).unwrap_or_default();
        if let Some(shut) = &passage.shut {
            let stop = shut.has_timed_out.then(|| Verdict::Failed(shut.why.clone()));
            return Self { clusters: Vec::new(), stop, hold: Some(Hold::Gate(shut.why.clone())), passage };
        }
        let ready = due.clusters.iter().copied().filter(|name| (restraints.is_ready)(name));
        let clusters: Vec<_> = ready.take(due.slots).collect();
        let is_idle = clusters.is_empty() && fleet.own().all(|it| !it.standing.holds_turn());
        let hold = due.clusters.first().filter(|_| is_idle).map(|&name| Hold::Unready(name));
        Self { clusters, stop: None, hold, passage }
    }
}
