//! What should be written for one replica set. No I/O.

pub(crate) mod conditions;
mod deliver;
mod remove;
#[cfg(test)]
mod simulation;
pub(crate) mod snapshot;
#[cfg(test)]
mod tests;
mod workload;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::{PLACEMENT_ROLLED_OUT, ReplicaSetStatus, RolloutPhase};
use windrose_controller::{Expectations, Key};
use windrose_hub_cache::{DecisionConsistency, ParsedPlacementRef};
use windrose_render::RenderedRevision;
use windrose_rollout::{FailoverPolicy, Strategy, history};
use windrose_rollout_driver::{RolloutDriver, rewrite_deadline};
use windrose_work_store::{WorkChange, WorkStore, WorkWrite};

use self::conditions::{ReconcileOutcome, RolloutFindings};
pub(crate) use self::remove::removals;
use self::snapshot::{Snapshot, TargetCluster};

/// What one reconcile should write: the replica set's status, and the changes to its works.
#[derive(Debug)]
pub(crate) struct ReconcileDecision {
    /// The status to record. Must be written by compare-and-swap before any action. That write fails if a later
    /// generation has written a work, so there is no need to trust the generation on a work, which its cluster can
    /// edit.
    pub status: ReplicaSetStatus,
    pub writes: Vec<WorkWrite>,
    /// The message of a warning Event, which is emitted if the condition has changed.
    pub warning: Option<String>,
    /// A cluster cannot start until one of its cluster sets is bound to the namespace.
    pub awaits_binding: bool,
    /// When time alone may change the decision.
    pub recheck: Option<Timestamp>,
}

impl ReconcileDecision {
    /// The clusters on which this decision deletes a work.
    pub(crate) fn removals(&self) -> Vec<&str> {
        let deletions = self.writes.iter().filter(|write| matches!(write.change, WorkChange::Delete { .. }));
        deletions.map(|write| &*write.work.namespace).collect()
    }

    /// Whether this decision deletes a work, or changes `status.removal` from what is `recorded`.
    pub(crate) fn concerns_removals(&self, recorded: &ReplicaSetStatus) -> bool {
        self.status.removal != recorded.removal || !self.removals().is_empty()
    }

    fn recheck_by(&mut self, time: Option<Timestamp>) {
        self.recheck = self.recheck.into_iter().chain(time).min();
    }
}

/// Decides what one reconcile of a replica set writes.
/// `is_bound` says whether a cluster is in a cluster set that is bound to the replica set's namespace.
pub(crate) fn decide(
    snapshot: &Snapshot,
    expectations: &Expectations<Key>,
    is_bound: impl Fn(&str) -> bool,
    now: Timestamp,
) -> ReconcileDecision {
    let replica_set = &*snapshot.replica_set;
    let mut decision = ReconcileDecision {
        status: replica_set.status.clone(),
        writes: Vec::new(),
        warning: None,
        awaits_binding: false,
        recheck: None,
    };
    let planner = match Planner::new(snapshot, now) {
        Err(CannotPlan::Until(time)) => return ReconcileDecision { recheck: Some(time), ..decision },
        Err(CannotPlan::Because(outcome)) => Err(outcome),
        Ok(planner) => Ok(planner),
    };
    decision.status.delivery = Some(snapshot.delivery);
    replica_set.desired_revision().begin(&mut decision.status, now);
    history::add_and_prune(&mut decision.status, snapshot.archived.as_ref(), replica_set.history_limit);
    let outcome =
        planner.map_or_else(|outcome| outcome, |planner| planner.run(expectations, &is_bound, &mut decision));
    // Once more, since the last good revision may have moved on.
    history::add_and_prune(&mut decision.status, None, replica_set.history_limit);
    decision.warning = outcome.set_conditions(&mut decision.status.conditions, replica_set.generation, now);
    let is_complete = decision.status.conditions.is_true(PLACEMENT_ROLLED_OUT);
    decision.status.completed_time = replica_set.completed_time().filter(|_| !is_complete).map(Time);
    decision
}

/// Why no work may be changed now.
pub(crate) enum CannotPlan {
    /// The PlacementDecisions are being rewritten. Wait until this time before reporting that.
    Until(Timestamp),
    /// The replica set or a placement has a problem, which the conditions report.
    Because(ReconcileOutcome),
}

/// Plans one reconcile of a replica set whose spec and placements are valid.
pub(crate) struct Planner<'a> {
    pub snapshot: &'a Snapshot,
    pub desired: &'a RenderedRevision,
    pub strategies: Vec<&'a Strategy>,
    pub target_clusters: Vec<TargetCluster<'a>>,
    driver: RolloutDriver<'a>,
    failover: FailoverPolicy,
    is_aborted: bool,
    work_name: Arc<str>,
    now: Timestamp,
}

impl<'a> Planner<'a> {
    /// Fails on any problem with the replica set or one of its placements, so that every work stays as it is.
    pub(crate) fn new(snapshot: &'a Snapshot, now: Timestamp) -> Result<Self, CannotPlan> {
        let replica_set = &*snapshot.replica_set;
        let invalid = |why: String| CannotPlan::Because(ReconcileOutcome::Invalid(why));
        let is_aborted = replica_set.desired_revision().is_aborted(&replica_set.status);
        let desired = &**snapshot.desired.as_ref().map_err(|why| invalid(why.clone()))?;
        if replica_set.placements.is_empty() {
            return Err(invalid("placementRefs is empty".to_owned()));
        }
        if let Some(cycle) = snapshot.cycle.as_ref().filter(|_| !is_aborted) {
            return Err(invalid(format!("dependsOn has a cycle: {cycle}")));
        }
        let failover =
            replica_set.failover.clone().map_err(|why| invalid(format!("failover.maxRemovals: {why}")))?;
        let mut strategies = Vec::new();
        for (ParsedPlacementRef { name, strategy, .. }, selection) in
            replica_set.placements.iter().zip(&snapshot.targets.0)
        {
            let outcome = match (strategy, &selection.consistency) {
                (Err(why), _) => {
                    ReconcileOutcome::Invalid(format!("the rolloutStrategy for placement {name}: {why}"))
                }
                (Ok(strategy), DecisionConsistency::Verified(_) | DecisionConsistency::Unverified) => {
                    strategies.push(strategy);
                    continue;
                }
                (_, DecisionConsistency::Pending) => match rewrite_deadline(selection, now) {
                    Some(deadline) => return Err(CannotPlan::Until(deadline)),
                    None => ReconcileOutcome::PlacementUnsettled(name.clone()),
                },
                (_, DecisionConsistency::Missing) => ReconcileOutcome::PlacementMissing(name.clone()),
                (_, DecisionConsistency::Misconfigured(why)) => {
                    ReconcileOutcome::PlacementMisconfigured(name.clone(), why.clone())
                }
            };
            return Err(CannotPlan::Because(outcome));
        }
        let work_name = WorkStore::work_name(&snapshot.key, snapshot.delivery).into();
        let target_clusters = snapshot.target_clusters(desired);
        let driver = RolloutDriver {
            targets: &snapshot.targets,
            paused: replica_set.paused,
            approvals: &replica_set.approvals,
            now,
        };
        Ok(Self {
            snapshot,
            desired,
            strategies,
            target_clusters,
            driver,
            failover,
            is_aborted,
            work_name,
            now,
        })
    }

    fn run(
        &self,
        expectations: &Expectations<Key>,
        is_bound: &dyn Fn(&str) -> bool,
        decision: &mut ReconcileDecision,
    ) -> ReconcileOutcome {
        let replica_set = &*self.snapshot.replica_set;
        let mut findings = RolloutFindings::default();
        let (starts, progress) = self.plan(&mut findings, decision);
        if !self.is_aborted {
            let recheck =
                replica_set.desired_revision().record_progress(&mut decision.status, progress, self.now);
            decision.recheck_by(recheck);
        }
        // A new abort is only recorded. The next reconcile has the last good revision in its snapshot.
        if self.is_aborted == decision.status.aborted_time.is_some() {
            self.deliver(&starts, is_bound, &mut findings, decision);
            self.remove_and_relabel(&starts, &mut findings, decision);
        }
        if let Some(refusal) = decision.writes.iter().find_map(|WorkWrite { work, .. }| {
            Some(format!("{}: its work cannot be written: {}", work.namespace, expectations.refusal(work)?))
        }) {
            findings.blocker = Some(refusal);
        }
        self.note_offline(&mut findings);
        if decision.status.aborted_time.is_some() {
            findings.mark_aborted(&decision.status, self.is_aborted);
        }
        match self.snapshot.targets.0.iter().all(|selection| selection.members.is_empty()) {
            true => ReconcileOutcome::NothingSelected(findings),
            false => ReconcileOutcome::Planned(findings),
        }
    }

    fn note_offline(&self, findings: &mut RolloutFindings) {
        let selected = || self.target_clusters.iter().filter(|target| target.selected_by.is_some());
        let mut offline = selected().filter(|target| target.is_offline());
        let Some(first) = offline.next() else { return };
        if selected().all(TargetCluster::is_offline) {
            findings
                .add_phase(Some((RolloutPhase::Progressing, "every selected cluster is offline".to_owned())));
        } else if offline.next().is_some() {
            findings.offline = Some(format!("{} and other clusters are offline", first.name));
        } else {
            findings.offline = Some(format!("{} is offline", first.name));
        }
    }
}
