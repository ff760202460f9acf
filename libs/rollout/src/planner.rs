//! The plan for the clusters of one placement.

mod placement;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::{FailedCluster, GateStatus, RolloutStep, StartedCluster};

use self::placement::Fleet;
use crate::cluster::Standing;
use crate::gate::{self, Passage};
use crate::strategy::Pace;
use crate::{Cluster, Evidence, Role, Strategy, whole_seconds};

/// This keeps the recorded step within etcd's limit when thousands of clusters fail.
const MAX_CAUSES: usize = 100;

/// What one placement's rollout does next, and the state that it is in.
#[derive(Debug, PartialEq)]
pub struct Plan<'a> {
    /// The clusters to give the revision to, each with its start time.
    pub deliver: Vec<(&'a str, Timestamp)>,
    /// `in_flight` and `failed` are this placement's share of the step to record.
    pub in_flight: Vec<StartedCluster>,
    pub failed: Vec<FailedCluster>,
    /// The gates that open now, and the one that stays closed. They are recorded with the step.
    pub gates: Vec<GateStatus>,
    pub verdict: Verdict,
    pub hold: Option<Hold<'a>>,
    /// Describes the failures, if there are more than the strategy tolerates.
    pub breach: Option<String>,
    /// Every cluster has finished, soak time included, and the failures are within the limit.
    pub is_settled: bool,
    /// When a deadline, a soak or a wait ends, and the plan may change with no new report.
    pub recheck: Option<Timestamp>,
}

/// The state of one placement's rollout. Each text is a message for a condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Every cluster that is online has succeeded, or the placement has no cluster and nothing blocks it.
    Complete,
    /// The message names a tolerated failure or a slow cluster, if there is one.
    Progressing(Option<String>),
    Blocked(String),
    Failed(String),
}

/// Why a healthy rollout starts no further cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold<'a> {
    Paused,
    Gate(String),
    /// No cluster is in progress, and this is the first of those that could start but are not ready.
    Unready(&'a str),
}

/// What delays clusters' starts, apart from the strategy. None of it affects a cluster that has started.
#[derive(Clone, Copy)]
pub struct Restraints<'a> {
    pub paused: bool,
    /// A cluster that is not ready takes no concurrency slot and has no deadline, but its group waits for it.
    pub is_ready: &'a dyn Fn(&str) -> bool,
    /// With `None`, rollout gates are ignored.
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

/// As [`plan`], with [`Constraints`].
pub fn plan_within<'a>(
    constraints: Restraints<'_>,
    placement: &str,
    strategy: &Strategy,
    clusters: impl IntoIterator<Item = Cluster<'a>>,
    step: &'a RolloutStep,
    now: Timestamp,
) -> Plan<'a> {
    let rollout = Fleet::assess(strategy, clusters, step, now);
    let Start { clusters: starting, stop, hold: wait_reason, passage: gates } =
        Start::decide(&rollout, constraints, now);
    let now = whole_seconds(now);
    let starting = starting.iter().map(|&name| (name, now));
    // A crash or a refused write may have come between recording a start and delivering it.
    let has_started = |phase| !matches!(phase, Standing::Waiting | Standing::Offline);
    let undelivered = rollout.own().filter(|own| has_started(own.standing) && own.cluster.report.is_none());
    let undelivered = undelivered.map(|own| (own.cluster.name, own.admitted.unwrap_or(now)));
    let deliver: Vec<_> = undelivered.chain(starting.clone()).collect();

    let mut in_flight = Vec::new();
    let mut failed = Vec::new();
    if strategy.pace != Pace::All {
        let in_slots = rollout.own().filter(|own| own.standing.holds_turn());
        let in_slots = in_slots.filter_map(|own| Some((own.cluster.name, own.admitted?))).chain(starting);
        in_flight.extend(
            in_slots.map(|(name, since)| StartedCluster { cluster: name.to_owned(), since: Time(since) }),
        );
        in_flight.sort_by(|a, b| a.cluster.cmp(&b.cluster));
        let ours = rollout.failures().filter(|tracked| !matches!(tracked.cluster.role, Role::Shared(_)));
        failed.extend(ours.map(|tracked| rollout.record(tracked, placement)));
        failed.iter_mut().skip(MAX_CAUSES).for_each(|failure| failure.cause.clear());
    }
    let recheck = rollout.changes_at(now).into_iter().chain(gates.shut.and_then(|gate| gate.recheck)).min();
    let state = rollout.verdict(stop.clone(), now);
    let excess_failures = match stop {
        _ if state == Verdict::Complete => None,
        Some(Verdict::Failed(why)) => Some(why),
        // The strategy `All` does not stop for failures, but `maxFailures` still applies to it.
        _ if strategy.pace == Pace::All => rollout.breach(),
        _ => None,
    };
    let is_finished =
        excess_failures.is_none() && !matches!(state, Verdict::Blocked(_)) && rollout.has_finished();
    Plan {
        deliver,
        in_flight,
        failed,
        gates: gates.statuses,
        verdict: state,
        hold: wait_reason,
        breach: excess_failures,
        is_settled: is_finished,
        recheck,
    }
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
    fn decide(rollout: &Fleet<'a, '_>, constraints: Restraints<'_>, now: Timestamp) -> Self {
        let stage = match rollout.due() {
            Err(stop) => return Self { stop: Some(stop), ..Self::default() },
            Ok(stage) if stage.clusters.is_empty() => return Self::default(),
            Ok(_) if constraints.paused => return Self { hold: Some(Hold::Paused), ..Self::default() },
            Ok(stage) => stage,
        };
        let gates =
            constraints.evidence.map(|inputs| gate::pass(stage.gates, inputs, now)).unwrap_or_default();
        if let Some(closed) = &gates.shut {
            let stop = closed.has_timed_out.then(|| Verdict::Failed(closed.why.clone()));
            return Self {
                clusters: Vec::new(),
                stop,
                hold: Some(Hold::Gate(closed.why.clone())),
                passage: gates,
            };
        }
        let ready = stage.clusters.iter().copied().filter(|name| (constraints.is_ready)(name));
        let clusters: Vec<_> = ready.take(stage.slots).collect();
        let is_idle = clusters.is_empty() && rollout.own().all(|own| !own.standing.holds_turn());
        let wait_reason = stage.clusters.first().filter(|_| is_idle).map(|&name| Hold::Unready(name));
        Self { clusters, stop: None, hold: wait_reason, passage: gates }
    }
}
