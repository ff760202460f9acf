//! Which clusters get the revision now.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windrose_api::cluster::Connectivity;
use windrose_api::work::rollout_reason::{FAILED, PAUSED, WAITING};
use windrose_api::work::{RolloutStep, UnrenderedCluster};
use windrose_controller::Key;
use windrose_hub_cache::Cause;
use windrose_rollout::history::RevisionProgress;
use windrose_rollout::{
    ClusterRolloutRole, ClusterState, Constraints, GateInputs, ProgressReport, RolloutState, WaitReason,
    plan_with_constraints, whole_seconds,
};
use windrose_work_store::{WorkChange, WorkWrite};

use super::conditions::RolloutFindings;
use super::snapshot::{DependencyStatus, Snapshot, TargetCluster, position_of};
use super::{Planner, ReconcileDecision};

/// These two limits bound the size of the status when thousands of clusters lack a value.
const MAX_UNRENDERED: usize = 100;
const MAX_CAUSE_BYTES: usize = 300;

/// For this long after a replica set was restored, a cluster with no work may still get its own back.
const RESTORE_WINDOW: SignedDuration = SignedDuration::from_mins(10);

/// What each cluster may start in this reconcile. One element for each of the planner's target clusters. `None` for a
/// cluster that gets no revision now.
pub(super) type ClusterStarts = Vec<Option<ClusterStart>>;

/// The revision that a cluster may start in this reconcile.
#[derive(Clone, Copy)]
pub(super) enum ClusterStart {
    /// The revision that is being rolled out, with the cluster's start time.
    Desired(Timestamp),
    /// The cluster has no work and cannot start the rollout, so it gets the last good revision meanwhile.
    LastGood,
}

impl<'a> Planner<'a> {
    /// Plans each placement, and puts the step and the rollout gates into the status.
    pub(super) fn plan(
        &self,
        findings: &mut RolloutFindings,
        decision: &mut ReconcileDecision,
    ) -> (ClusterStarts, RevisionProgress) {
        let replica_set = &*self.snapshot.replica_set;
        let mut step = RolloutStep { revision: self.desired.id.to_string(), ..RolloutStep::default() };
        let recorded = decision.status.rollout.take().filter(|recorded| recorded.revision == step.revision);
        let recorded = recorded.unwrap_or_default();
        let gates = std::mem::take(&mut decision.status.gates);
        decision.status.gates.extend(gates.iter().filter(|gate| gate.passed_time.is_some()).cloned());
        let recorded = self.reset_start_times(recorded);
        self.note_unrendered(findings, decision);
        let mut starts = vec![None; self.target_clusters.len()];
        let mut breach = None;
        let mut is_settled = self
            .target_clusters
            .iter()
            .any(|target| target.selected_by.is_some() && target.up_to_date.is_some() && target.is_healthy());

        for (position, (placement, strategy)) in
            replica_set.placements.iter().zip(&self.strategies).enumerate()
        {
            let gate_inputs = GateInputs {
                recorded: &gates,
                approver: &|gate| replica_set.approver(gate).map(str::to_owned),
                clusters: &|| self.feedback(position),
            };
            let constraints = Constraints {
                paused: replica_set.paused,
                is_ready: &|cluster| {
                    self.desired.content_hash(cluster).is_ok()
                        && self.snapshot.unmet_dependency_on(cluster).is_none()
                },
                gate_inputs: Some(gate_inputs).filter(|_| !self.is_aborted),
            };
            let clusters = self.cluster_states(position, &recorded);
            let plan =
                plan_with_constraints(constraints, &placement.name, strategy, clusters, &recorded, self.now);
            for (index, started) in plan
                .clusters_to_deliver
                .iter()
                .filter_map(|start| Some((position_of(&self.target_clusters, start.0)?, start.1)))
            {
                starts[index] = self.target_clusters[index]
                    .desired_hash
                    .is_ok()
                    .then_some(ClusterStart::Desired(started));
            }
            let is_stopped = matches!(plan.state, RolloutState::Failed(_) | RolloutState::Blocked(_));
            if is_stopped || replica_set.paused || matches!(plan.wait_reason, Some(WaitReason::Gate(_))) {
                self.assign_last_good(position, &mut starts, decision);
            }
            step.in_flight.extend(plan.in_flight);
            step.failed.extend(plan.failed);
            decision.status.gates.extend(plan.gates);
            decision.recheck_by(plan.recheck);
            findings.add_state(plan.state);
            findings.add_reason(plan.wait_reason.map(|reason| self.explain_wait(reason)));
            breach = breach.or(plan.excess_failures.filter(|_| strategy.aborts_on_failure));
            is_settled &= plan.is_finished;
        }
        decision.status.rollout = Some(step);
        if self.is_aborted {
            self.start_rollback(&mut starts);
        }
        (
            starts,
            breach.map_or(
                if is_settled { RevisionProgress::Completed } else { RevisionProgress::InProgress },
                RevisionProgress::Failing,
            ),
        )
    }

    /// Gives the last good revision to the clusters of the placement at `position` that would otherwise run nothing.
    fn assign_last_good(
        &self,
        position: usize,
        starts: &mut ClusterStarts,
        decision: &mut ReconcileDecision,
    ) {
        let Snapshot { replica_set, last_good, .. } = self.snapshot;
        let is_desired = replica_set.status.current_revision.as_deref() == Some(&self.desired.id);
        let Some(last_good) = last_good.as_deref().or(is_desired.then_some(self.desired)) else { return };
        let is_restored = replica_set
            .status
            .history
            .iter()
            .any(|record| record.stored_under.as_ref().is_some_and(|uid| *uid != replica_set.uid));
        let restored_by =
            replica_set.created.checked_add(RESTORE_WINDOW).ok().filter(|&time| time > self.now);
        if replica_set.paused && is_restored && !is_desired && restored_by.is_some() {
            // A canary would be taken for a new cluster, and go back a revision.
            return decision.recheck_by(restored_by);
        }
        for (target, start) in self.target_clusters.iter().zip(starts) {
            let is_due = target.selected_by.is_some_and(|(selected_by, _)| selected_by == position)
                && target.kept.is_none()
                && last_good.content_hash(target.name).is_ok()
                && self.snapshot.unmet_dependency_on(target.name).is_none();
            *start = start.or(is_due.then_some(ClusterStart::LastGood));
        }
    }

    /// Builds a write for each cluster that may start.
    pub(super) fn deliver(
        &self,
        starts: &ClusterStarts,
        is_bound: &dyn Fn(&str) -> bool,
        findings: &mut RolloutFindings,
        decision: &mut ReconcileDecision,
    ) {
        for (target, &start) in self.target_clusters.iter().zip(starts) {
            let (Some(start), Some((position, _))) = (start, target.selected_by) else { continue };
            let (started, is_last_good) = match start {
                ClusterStart::Desired(time) => (time, false),
                ClusterStart::LastGood => (whole_seconds(self.now), true),
            };
            let cluster = target.name;
            let placement = self.snapshot.replica_set.placements[position].label.clone();
            let mut block = |why| _ = findings.blocker.get_or_insert_with(|| format!("{cluster} {why}"));
            match target.kept {
                _ if !is_bound(cluster) => {
                    decision.awaits_binding = true;
                    block("is in no cluster set bound to this namespace");
                }
                Some((_, old)) if old.is_released => block("is leaving the fleet with its workloads"),
                Some((key, old)) => {
                    let change = WorkChange::Update { placement, started, old: old.clone() };
                    decision.actions.push(WorkWrite { work: key.clone(), change });
                }
                None if target.works.iter().any(|(key, _)| key.name == self.work_name) => {
                    block("is still removing its previous work");
                }
                None => {
                    let work = Key::new(cluster, self.work_name.clone());
                    decision.actions.push(WorkWrite {
                        work,
                        change: WorkChange::Create { placement, started, is_last_good },
                    });
                }
            }
        }
    }

    /// A cluster whose values change while it is in flight keeps its concurrency slot, and its deadline starts again.
    fn reset_start_times(&self, mut step: RolloutStep) -> RolloutStep {
        for started in step.in_flight.iter_mut().filter(|_| !self.desired.revision.is_uniform()) {
            let target = position_of(&self.target_clusters, &started.cluster)
                .map(|index| &self.target_clusters[index]);
            let outdated = target
                .filter(|target| target.desired_hash.is_ok() && target.up_to_date.is_none())
                .and_then(|target| target.kept);
            if outdated
                .is_some_and(|(_, work)| work.revision == self.desired.id && work.started >= started.since.0)
            {
                started.since.0 = whole_seconds(self.now);
            }
        }
        step
    }

    /// After an abort, every cluster gets the last good revision at once. Only changes of values still follow the
    /// strategy.
    fn start_rollback(&self, starts: &mut ClusterStarts) {
        for (target, start) in
            self.target_clusters.iter().zip(starts).filter(|(target, _)| target.desired_hash.is_ok())
        {
            let is_due = match target.kept {
                Some((_, work)) => work.revision != self.desired.id,
                None => self.snapshot.unmet_dependency_on(target.name).is_none(),
            };
            *start = start.or((is_due && target.selected_by.is_some())
                .then_some(ClusterStart::Desired(whole_seconds(self.now))));
        }
    }

    /// The rollout planner's input: the clusters that the placement at `position` selects, and the clusters that have
    /// left it.
    ///
    /// A cluster whose work cannot be rendered blocks no other, unless it has a recorded failure or no work in its
    /// whole stage can be rendered. Otherwise a canary would be skipped, along with its rollout gates.
    fn cluster_states<'s>(&'s self, position: usize, step: &'s RolloutStep) -> Vec<ClusterState<'s>> {
        let placement = &self.snapshot.replica_set.placements[position];
        let selection = &self.snapshot.targets.0[position];
        let failed = step.failed.iter().filter(|failure| failure.placement == placement.name);
        let mut failed: BTreeSet<_> = failed.map(|failure| failure.cluster.as_str()).collect();
        let mut unrenderable_groups = BTreeSet::new();
        if self
            .target_clusters
            .iter()
            .any(|target| target.selected_by.is_some() && target.desired_hash.is_err())
        {
            unrenderable_groups
                .extend(selection.members.values().filter(|group| self.strategies[position].is_stage(group)));
            for (_, group) in
                selection.members.iter().filter(|(name, _)| self.desired.content_hash(name).is_ok())
            {
                unrenderable_groups.remove(group);
            }
        }
        let mut clusters = Vec::with_capacity(selection.members.len());
        for target in &self.target_clusters {
            let has_failed = failed.remove(target.name);
            let counts = target.desired_hash.is_ok()
                || selection
                    .members
                    .get(target.name)
                    .is_some_and(|group| unrenderable_groups.contains(group));
            let role = match target.selected_by.filter(|_| counts) {
                Some((selected_by, group)) if selected_by == position => Some(ClusterRolloutRole::Own(group)),
                Some(_) => selection.members.get(target.name).map(ClusterRolloutRole::Shared),
                None => {
                    let was_here = target.kept.is_some_and(|(_, work)| work.placement == placement.label);
                    (has_failed || was_here).then_some(ClusterRolloutRole::Deselected)
                }
            };
            let connectivity = target.availability.connectivity;
            clusters.extend(role.map(|role| ClusterState {
                name: target.name,
                role,
                connectivity,
                report: report(target),
            }));
        }
        clusters.extend(failed.into_iter().map(|name| ClusterState {
            name,
            role: ClusterRolloutRole::Deselected,
            connectivity: Connectivity::default(),
            report: None,
        }));
        clusters
    }

    fn note_unrendered(&self, findings: &mut RolloutFindings, decision: &mut ReconcileDecision) {
        let all = self
            .target_clusters
            .iter()
            .filter_map(|target| Some((target.name, target.selected_by.and(target.desired_hash.err())?)));
        let to_status = |(cluster, cause): (&str, &str)| UnrenderedCluster {
            cluster: cluster.to_owned(),
            cause: cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)].to_owned(),
        };
        decision.status.unrendered = all.take(MAX_UNRENDERED).map(to_status).collect();
        let Some(first) = decision.status.unrendered.first() else { return };
        findings.unrendered = Some(format!("{} can get no work: {}", first.cluster, first.cause));
    }

    /// The value of the variable `clusters` in a rollout gate's check.
    fn feedback(&self, position: usize) -> Value {
        let describe = |target: &TargetCluster<'a>| {
            let work = target.up_to_date?;
            let group = self.snapshot.targets.0[position].members.get(target.name)?;
            if target.is_offline() && !self.strategies[position].is_mandatory(group) {
                return None;
            }
            let objects = work.feedback.as_deref().and_then(|text| serde_json::from_str(text).ok());
            let objects: Vec<Value> = objects.unwrap_or_default();
            let values = objects.iter().rev().filter_map(|object| object["feedback"].as_object()).flatten();
            let feedback: Value = values.map(|(name, value)| (name.clone(), value.clone())).collect();
            Some(json!({"name": target.name, "groupName": group.name, "groupIndex": group.index,
                        "healthy": target.is_healthy(), "feedback": feedback, "objects": objects}))
        };
        self.target_clusters.iter().filter_map(describe).collect()
    }

    fn explain_wait(&self, reason: WaitReason<'_>) -> (&'static str, String) {
        match reason {
            WaitReason::Paused => (PAUSED, "the rollout is paused".to_owned()),
            WaitReason::Gate(why) => (WAITING, why),
            WaitReason::Unready(cluster) if self.desired.content_hash(cluster).is_err() => {
                (FAILED, format!("no cluster in the decision group of {cluster} can get a work"))
            }
            WaitReason::Unready(cluster) => match self.snapshot.unmet_dependency_on(cluster) {
                Some(DependencyStatus { name, succeeded_on: None }) => {
                    (WAITING, format!("it depends on {name}, which does not exist"))
                }
                unmet => {
                    let name = unmet.map_or("", |dependency| &dependency.name);
                    (WAITING, format!("{cluster} waits until it runs {name} successfully"))
                }
            },
        }
    }
}

fn report<'a>(target: &TargetCluster<'a>) -> Option<ProgressReport<'a>> {
    target.up_to_date.map(|work| ProgressReport {
        progress: work.progress,
        started: work.started,
        version: &work.resource_version,
        cause: work.cause.as_deref().map_or("", Cause::text),
    })
}
