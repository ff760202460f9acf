//! The plan for the clusters of one placement.

mod placement;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::{FailedCluster, GateStatus, RolloutPhase, RolloutStep, StartedCluster};

use self::placement::PlacementRollout;
use crate::cluster::ClusterPhase;
use crate::gate::{self, GateEvaluation};
use crate::strategy::StrategyKind;
use crate::{ClusterInput, ClusterRolloutRole, GateInputs, Strategy, whole_seconds};

/// How many failed clusters keep their cause in the status. This keeps the replica set within etcd's size limit when
/// thousands of clusters fail.
const MAX_CAUSES: usize = 100;

/// What one placement's rollout does next, and the state that it is in.
#[derive(Debug, PartialEq)]
pub struct RolloutPlan<'a> {
    /// The clusters to give the revision to, each with its start time.
    pub clusters_to_deliver: Vec<(&'a str, Timestamp)>,
    /// `in_flight` and `failed` are this placement's share of the `RolloutStep` that the caller must record in the
    /// status.
    pub in_flight: Vec<StartedCluster>,
    pub failed: Vec<FailedCluster>,
    /// The gates that open now, and the one that stays closed. They are recorded with the step.
    pub gates: Vec<GateStatus>,
    /// If clusters start now, the recorded gates that stand between them and the later stages.
    pub later_gates: Vec<String>,
    pub state: PlacementRolloutState,
    pub wait_reason: Option<WaitReason<'a>>,
    /// Describes the failures, if there are more than the strategy tolerates.
    pub excess_failures: Option<String>,
    /// Every cluster has finished, soak time included, and the failures are within the limit.
    pub is_finished: bool,
    /// When a deadline, a soak or a wait ends, and the plan may change with no new report.
    pub recheck: Option<Timestamp>,
}

/// The state of one placement's rollout. Each text is a message for a condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PlacementRolloutState {
    /// Every cluster that is online has succeeded, or the placement has no cluster and nothing blocks it.
    Complete,
    /// The message names a tolerated failure or a slow cluster, if there is one.
    Progressing(Option<String>),
    Blocked(String),
    Failed(String),
}

impl PlacementRolloutState {
    /// The phase that this state puts the rollout in, with its explanation if it needs one.
    pub fn into_phase(self) -> (RolloutPhase, Option<String>) {
        match self {
            Self::Complete => (RolloutPhase::Complete, None),
            Self::Progressing(why) => (RolloutPhase::Progressing, why),
            Self::Blocked(why) => (RolloutPhase::Blocked, Some(why)),
            Self::Failed(why) => (RolloutPhase::Failed, Some(why)),
        }
    }
}

/// Why a healthy rollout starts no further cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WaitReason<'a> {
    Paused,
    Gate(String),
    /// No cluster is in progress, and this is the first of those that could start but are not ready.
    Unready(&'a str),
}

/// What delays clusters' starts, apart from the strategy. None of it affects a cluster that has started.
#[derive(Clone, Copy)]
pub struct Constraints<'a> {
    pub paused: bool,
    /// A cluster that is not ready takes no concurrency slot and has no deadline, but its group waits for it.
    pub is_ready: &'a dyn Fn(&str) -> bool,
    /// With `None`, rollout gates are ignored.
    pub gate_inputs: Option<GateInputs<'a>>,
}

#[cfg(test)]
impl Constraints<'_> {
    const NONE: Self = Self { paused: false, is_ready: &|_| true, gate_inputs: None };
}

/// Plans the next step for `clusters`, which must include those that have left with a failure
/// recorded in `step` or with a report. `step` must be of the revision being rolled out.
pub fn plan<'a>(
    constraints: Constraints<'_>,
    placement: &str,
    strategy: &Strategy,
    clusters: impl IntoIterator<Item = ClusterInput<'a>>,
    step: &'a RolloutStep,
    now: Timestamp,
) -> RolloutPlan<'a> {
    let rollout = PlacementRollout::new(strategy, clusters, step, now);
    let StartDecision { clusters: starting, stop, wait_reason, gates, later_gates } =
        StartDecision::decide(&rollout, strategy, constraints, now);
    let now = whole_seconds(now);
    let starting = starting.iter().map(|&name| (name, now));
    // A crash or a refused write may have come between recording a start and delivering it.
    let has_started = |phase| !matches!(phase, ClusterPhase::Waiting | ClusterPhase::Offline);
    let undelivered = rollout.own().filter(|own| has_started(own.phase) && own.cluster.report.is_none());
    let undelivered = undelivered.map(|own| (own.cluster.name, own.start_time.unwrap_or(now)));
    let deliver: Vec<_> = undelivered.chain(starting.clone()).collect();

    let mut in_flight = Vec::new();
    let mut failed = Vec::new();
    if strategy.kind != StrategyKind::All {
        let in_slots = rollout.own().filter(|own| own.phase.occupies_slot());
        let in_slots = in_slots.filter_map(|own| Some((own.cluster.name, own.start_time?))).chain(starting);
        in_flight.extend(
            in_slots.map(|(name, since)| StartedCluster { cluster: name.to_owned(), since: Time(since) }),
        );
        in_flight.sort_by(|a, b| a.cluster.cmp(&b.cluster));
        let ours = rollout
            .failures()
            .filter(|tracked| !matches!(tracked.cluster.role, ClusterRolloutRole::Shared(_)));
        failed.extend(ours.map(|tracked| rollout.failed_cluster(tracked, placement)));
        failed.iter_mut().skip(MAX_CAUSES).for_each(|failure| failure.cause.clear());
    }
    let recheck = rollout.changes_at(now).into_iter().chain(gates.closed.and_then(|gate| gate.recheck)).min();
    let state = rollout.state(stop.clone(), now);
    let excess_failures = match stop {
        _ if state == PlacementRolloutState::Complete => None,
        Some(PlacementRolloutState::Failed(why)) => Some(why),
        // The strategy `All` does not stop for failures, but `maxFailures` still applies to it.
        _ if strategy.kind == StrategyKind::All => rollout.excess_failures(),
        _ => None,
    };
    let is_finished = excess_failures.is_none()
        && !matches!(state, PlacementRolloutState::Blocked(_))
        && rollout.has_finished();
    RolloutPlan {
        clusters_to_deliver: deliver,
        in_flight,
        failed,
        gates: gates.statuses,
        later_gates,
        state,
        wait_reason,
        excess_failures,
        is_finished,
        recheck,
    }
}

/// The clusters to start now, or why none is.
#[derive(Default)]
struct StartDecision<'a> {
    clusters: Vec<&'a str>,
    stop: Option<PlacementRolloutState>,
    wait_reason: Option<WaitReason<'a>>,
    gates: GateEvaluation,
    later_gates: Vec<String>,
}

impl<'a> StartDecision<'a> {
    fn decide(
        rollout: &PlacementRollout<'a, '_>,
        strategy: &Strategy,
        constraints: Constraints<'_>,
        now: Timestamp,
    ) -> Self {
        let stage = match rollout.current_stage() {
            Err(stop) => return Self { stop: Some(stop), ..Self::default() },
            Ok(stage) if stage.waiting.is_empty() => return Self::default(),
            Ok(_) if constraints.paused => {
                return Self { wait_reason: Some(WaitReason::Paused), ..Self::default() };
            }
            Ok(stage) => stage,
        };
        let is_later = |name: &&String| {
            strategy.gates.iter().any(|gate| gate.is_named(name))
                && stage.gates.iter().all(|(earlier, _)| earlier != *name)
        };
        let recorded = constraints.gate_inputs.iter().flat_map(|inputs| inputs.recorded);
        let later_gates = recorded.map(|status| &status.name).filter(is_later).cloned().collect();
        let gates = constraints
            .gate_inputs
            .map(|inputs| gate::evaluate_gates(stage.gates, inputs, now))
            .unwrap_or_default();
        if let Some(closed) = &gates.closed {
            let stop = closed.has_timed_out.then(|| PlacementRolloutState::Failed(closed.message.clone()));
            return Self {
                stop,
                wait_reason: Some(WaitReason::Gate(closed.message.clone())),
                gates,
                ..Self::default()
            };
        }
        let ready = stage.waiting.iter().copied().filter(|name| (constraints.is_ready)(name));
        let clusters: Vec<_> = ready.take(stage.slots).collect();
        let is_idle = clusters.is_empty() && rollout.own().all(|own| !own.phase.occupies_slot());
        let wait_reason = stage.waiting.first().filter(|_| is_idle).map(|&name| WaitReason::Unready(name));
        Self { clusters, stop: None, wait_reason, gates, later_gates }
    }
}
