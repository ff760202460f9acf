//! Which clusters get the revision now.

use jiff::{SignedDuration, Timestamp};
use windrose_api::work::{RolloutPhase, RolloutStep, SourcePhase, UnrenderedCluster};
use windrose_controller::Key;
use windrose_render::VariantChooser;
use windrose_rollout::history::RevisionProgress;
use windrose_rollout::{PlacementRolloutState, WaitReason, whole_seconds};
use windrose_rollout_driver::{PlacementInput, RolloutRecord};
use windrose_work_store::{WorkChange, WorkWrite};

use super::conditions::RolloutFindings;
use super::snapshot::{DependencyStatus, Snapshot, TargetCluster, position_of};
use super::workload::PlacementWorks;
use super::{Planner, ReconcileDecision};

/// The most clusters in `status.unrendered`. With [`MAX_CAUSE_BYTES`], it bounds the size of the status when thousands
/// of clusters lack a value.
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

impl Planner<'_> {
    /// Plans each placement, and puts the step and the rollout gates into the status.
    pub(super) fn plan(
        &self,
        findings: &mut RolloutFindings,
        decision: &mut ReconcileDecision,
    ) -> (ClusterStarts, RevisionProgress) {
        let replica_set = &*self.snapshot.replica_set;
        let gates = std::mem::take(&mut decision.status.gates);
        let mut recorded = RolloutRecord::load(&self.desired.id, decision.status.rollout.take(), gates);
        self.reset_start_times(&mut recorded.step);
        let mut record = recorded.next();
        self.note_unrendered(findings, decision);
        let mut starts = vec![None; self.target_clusters.len()];
        let mut abort_cause = None;
        let is_at_revision = |target: &&TargetCluster<'_>| {
            target.selected_by.is_some()
                && target.current_work.is_some_and(|(_, work)| work.revision == self.desired.id)
        };
        findings.has_new_secrets = self
            .target_clusters
            .iter()
            .filter(is_at_revision)
            .any(|target| self.has_outdated_secrets(target));
        findings.is_at_revision = findings.has_new_secrets
            && self
                .target_clusters
                .iter()
                .all(|target| target.selected_by.is_none() || is_at_revision(&target));
        let mut is_settled = self
            .target_clusters
            .iter()
            .any(|target| target.selected_by.is_some() && target.up_to_date.is_some() && target.is_healthy());

        for (position, (placement, strategy)) in
            replica_set.placements.iter().zip(&self.strategies).enumerate()
        {
            let input = PlacementInput {
                position,
                name: &placement.name,
                strategy,
                recorded: &recorded,
                // `start_rollback` passes every gate. New Secrets must not come along to the other clusters.
                is_rollback: self.is_aborted && !findings.has_new_secrets,
            };
            let works = PlacementWorks::new(self, position);
            let mut plan = self.driver.plan(input, &works).plan;
            for (index, started) in plan
                .clusters_to_deliver
                .iter()
                .filter_map(|start| Some((position_of(&self.target_clusters, start.0)?, start.1)))
            {
                starts[index] = self.target_clusters[index]
                    .desired_hash
                    .is_ok()
                    .then_some(ClusterStart::Desired(started));
                // New Secrets are no new revision, and must still pass the gates after this cluster's stage.
                if !plan.later_gates.is_empty() && self.has_outdated_secrets(&self.target_clusters[index]) {
                    record.gates.retain(|gate| !plan.later_gates.contains(&gate.name));
                }
            }
            let is_stopped =
                matches!(plan.state, PlacementRolloutState::Failed(_) | PlacementRolloutState::Blocked(_));
            if is_stopped || replica_set.paused || matches!(plan.wait_reason, Some(WaitReason::Gate(_))) {
                self.assign_last_good(position, &mut starts, decision);
            }
            record.add_plan(&mut plan);
            decision.recheck_by(plan.recheck);
            findings.add_state(plan.state);
            findings.add_phase(plan.wait_reason.map(|reason| self.explain_wait(reason)));
            abort_cause = abort_cause.or(plan.excess_failures.filter(|_| strategy.aborts_on_failure));
            is_settled &= plan.is_finished;
        }
        decision.status.rollout = Some(record.step);
        decision.status.gates = record.gates;
        if self.is_aborted {
            self.start_rollback(&mut starts);
        }
        (
            starts,
            abort_cause.map_or(
                if is_settled { RevisionProgress::Completed } else { RevisionProgress::InProgress },
                RevisionProgress::Failing,
            ),
        )
    }

    fn has_outdated_secrets(&self, target: &TargetCluster<'_>) -> bool {
        let current = target.current_work.and_then(|(_, work)| work.secrets.as_ref());
        current
            .zip(self.desired.secrets(target.name))
            .is_some_and(|(current, (desired, _))| *current.name != *desired.name)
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
            .any(|entry| entry.stored_under.as_ref().is_some_and(|uid| *uid != replica_set.uid));
        let restore_window_end =
            replica_set.created.checked_add(RESTORE_WINDOW).ok().filter(|&time| time > self.now);
        if replica_set.paused && is_restored && !is_desired && restore_window_end.is_some() {
            // A canary would be taken for a new cluster, and go back a revision.
            return decision.recheck_by(restore_window_end);
        }
        for (target, start) in self.target_clusters.iter().zip(starts) {
            let is_due = target.selected_by.is_some_and(|(selected_by, _)| selected_by == position)
                && target.current_work.is_none()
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
            match target.current_work {
                _ if !is_bound(cluster) => {
                    decision.awaits_binding = true;
                    block("is in no cluster set bound to this namespace");
                }
                Some((_, old)) if old.is_released => block("is leaving the fleet with its workloads"),
                Some((key, old)) => {
                    let change = WorkChange::Update { placement, started, old: old.clone() };
                    decision.writes.push(WorkWrite { work: key.clone(), change });
                }
                None if target.works.iter().any(|(key, _)| key.name == self.work_name) => {
                    block("is still removing its previous work");
                }
                None => {
                    let work = Key::new(cluster, self.work_name.clone());
                    decision.writes.push(WorkWrite {
                        work,
                        change: WorkChange::Create { placement, started, is_last_good },
                    });
                }
            }
        }
    }

    /// A cluster whose values change while it is in flight keeps its concurrency slot, and its deadline starts again.
    fn reset_start_times(&self, step: &mut RolloutStep) {
        for started in step.in_flight.iter_mut().filter(|_| self.desired.depends_on_facts()) {
            let target = position_of(&self.target_clusters, &started.cluster)
                .map(|index| &self.target_clusters[index]);
            let outdated = target
                .filter(|target| target.desired_hash.is_ok() && target.up_to_date.is_none())
                .and_then(|target| target.current_work);
            if outdated
                .is_some_and(|(_, work)| work.revision == self.desired.id && work.started >= started.since.0)
            {
                started.since.0 = whole_seconds(self.now);
            }
        }
    }

    /// After an abort, every cluster gets the last good revision at once. Changes of values and Secrets still follow the
    /// strategy.
    fn start_rollback(&self, starts: &mut ClusterStarts) {
        for (target, start) in
            self.target_clusters.iter().zip(starts).filter(|(target, _)| target.desired_hash.is_ok())
        {
            let is_due = match target.current_work {
                Some((_, work)) => work.revision != self.desired.id,
                None => self.snapshot.unmet_dependency_on(target.name).is_none(),
            };
            *start = start.or((is_due && target.selected_by.is_some())
                .then_some(ClusterStart::Desired(whole_seconds(self.now))));
        }
    }

    /// Lists in the status the selected clusters whose work cannot be rendered.
    fn note_unrendered(&self, findings: &mut RolloutFindings, decision: &mut ReconcileDecision) {
        let all = self
            .target_clusters
            .iter()
            .filter_map(|target| Some((target.name, target.selected_by.and(target.desired_hash.err())?)));
        let (awaited, failed): (Vec<_>, Vec<_>) = all.partition(|(_, cause)| self.is_about_to_render(cause));
        findings.add_phase(awaited.first().map(|(cluster, _)| awaits_chart(cluster)));
        let to_status = |(cluster, cause): (&str, &str)| UnrenderedCluster {
            cluster: cluster.to_owned(),
            cause: match cause {
                VariantChooser::NOT_RENDERED => {
                    format!("{cause}; deploy the version and the values that it should run")
                }
                _ => cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)].to_owned(),
            },
        };
        decision.status.unrendered = failed.into_iter().take(MAX_UNRENDERED).map(to_status).collect();
        let Some(first) = decision.status.unrendered.first() else { return };
        findings.unrendered = Some(format!("{} can get no work: {}", first.cluster, first.cause));
    }

    /// A source that is ready renders its chart for each new input by itself.
    fn is_about_to_render(&self, cause: &str) -> bool {
        let source = self.snapshot.replica_set.status.source.as_ref();
        cause == VariantChooser::NOT_RENDERED
            && !self.is_aborted
            && source.is_some_and(|source| source.phase == SourcePhase::Ready)
    }

    fn explain_wait(&self, reason: WaitReason<'_>) -> (RolloutPhase, String) {
        match reason {
            WaitReason::Paused => (RolloutPhase::Paused, "the rollout is paused".to_owned()),
            WaitReason::Gate(why) => (RolloutPhase::Waiting, why),
            WaitReason::Unready(cluster)
                if self.desired.content_hash(cluster).is_err_and(|cause| self.is_about_to_render(cause)) =>
            {
                awaits_chart(cluster)
            }
            WaitReason::Unready(cluster) if self.desired.content_hash(cluster).is_err() => (
                RolloutPhase::Failed,
                format!("no cluster in the decision group of {cluster} can get a work"),
            ),
            WaitReason::Unready(cluster) => match self.snapshot.unmet_dependency_on(cluster) {
                Some(DependencyStatus { name, succeeded_on: None }) => {
                    (RolloutPhase::Waiting, format!("it depends on {name}, which does not exist"))
                }
                unmet => {
                    let name = unmet.map_or("", |dependency| &dependency.name);
                    (RolloutPhase::Waiting, format!("{cluster} waits until it runs {name} successfully"))
                }
            },
        }
    }
}

fn awaits_chart(cluster: &str) -> (RolloutPhase, String) {
    (RolloutPhase::Waiting, format!("{cluster} waits until the chart is rendered for it"))
}
