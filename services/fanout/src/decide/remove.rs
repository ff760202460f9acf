//! Which works to delete: duplicates, and the works on clusters that are no longer selected.

use std::sync::Arc;

use windrose_api::work::RolloutPhase;
use windrose_hub_cache::CachedWork;
use windrose_render::RenderedRevision;
use windrose_rollout::{CopyHealth, Progress, RemovalInput, Removals, WorkloadCluster, WorkloadCopy};
use windrose_work_store::{WorkChange, WorkWrite};

use super::conditions::RolloutFindings;
use super::deliver::ClusterStarts;
use super::snapshot::TargetCluster;
use super::{Planner, ReconcileDecision};
use crate::cache::availability::ClusterPresence;

impl Planner<'_> {
    /// Adds the deletions to the decision, and corrects the placement labels of the works that stay.
    pub(super) fn remove_and_relabel(
        &self,
        starts: &ClusterStarts,
        findings: &mut RolloutFindings,
        decision: &mut ReconcileDecision,
    ) {
        let replica_set = &*self.snapshot.replica_set;
        let removals = removals(self);
        removals.set_condition(&mut decision.status.conditions, replica_set.generation, self.now);
        let Removals {
            remove_now: leaving,
            suspended,
            awaiting,
            block,
            status: removal_status,
            replaced,
            recheck,
        } = removals;
        decision.status.removal = removal_status;
        decision.status.replaced = replaced;
        decision.recheck_by(recheck);
        findings.add_phase(block.map(|block| (RolloutPhase::Waiting, block.message)));
        let keeps_copy = |cluster| format!("{cluster} keeps its copy until a replacement is healthy");
        findings.add_phase(awaiting.first().map(|cluster| (RolloutPhase::Progressing, keeps_copy(cluster))));
        if !suspended.is_empty() {
            findings.add_phase(
                replica_set.paused.then(|| (RolloutPhase::Paused, "the rollout is paused".to_owned())),
            );
            decision.recheck_by(self.driver.quiet_period_end());
        }
        for (target, start) in self.target_clusters.iter().zip(starts) {
            for (key, work) in target.works.iter().filter(|(_, work)| !work.terminating) {
                let is_kept = target.current_work.is_some_and(|(_, kept)| Arc::ptr_eq(kept, work));
                let change =
                    match target.selected_by.map(|(position, _)| &replica_set.placements[position].label) {
                        None if leaving.contains(target.name)
                            || target.availability.presence == ClusterPresence::RemovedWithWorkloads =>
                        {
                            WorkChange::Delete { old: work.clone() }
                        }
                        Some(label)
                            if is_kept
                                && start.is_none()
                                && (*label != work.placement || work.is_restored(&replica_set.uid)) =>
                        {
                            WorkChange::Relabel { placement: label.clone(), old: work.clone() }
                        }
                        Some(label) if !is_kept => {
                            let Some(change) = retire_duplicate(work, target, label, self.desired) else {
                                continue;
                            };
                            change
                        }
                        _ => continue,
                    };
                decision.writes.push(WorkWrite { work: key.clone(), change });
            }
        }
    }
}

/// The next step towards deleting a duplicate without its objects.
///
/// The kept work must have been applied, so that it owns the objects too. But it owns none that the template orphans,
/// so the duplicate must also have received the template, or deleting it would delete those objects.
fn retire_duplicate(
    duplicate: &Arc<CachedWork>,
    target: &TargetCluster<'_>,
    placement: &Arc<str>,
    desired: &RenderedRevision,
) -> Option<WorkChange> {
    let kept = target.up_to_date.filter(|kept| kept.flags.applied && !duplicate.is_released)?;
    let old = duplicate.clone();
    if old.content_hash != kept.content_hash {
        // The update could run a Job again that has finished and gone. A false match only keeps the duplicate.
        let mentions = |word| desired.revision.template.get().contains(word);
        if mentions(r#""Complete""#) {
            return (!mentions("Orphan") && !mentions("ReadOnly")).then_some(WorkChange::Delete { old });
        }
        return Some(WorkChange::Update { placement: placement.clone(), started: kept.started, old });
    }
    (old.generation == 1 || old.flags.applied).then_some(WorkChange::Delete { old })
}

/// Plans the removals from clusters that are no longer selected. Clusters that are being deleted are left out.
pub(crate) fn removals<'a>(planner: &Planner<'a>) -> Removals<'a> {
    let replica_set = &*planner.snapshot.replica_set;
    let is_leaving = |target: &TargetCluster<'_>| {
        target.selected_by.is_none()
            && target.current_work.is_some()
            && target.availability.presence == ClusterPresence::Present
    };
    if !planner.target_clusters.iter().any(is_leaving)
        && replica_set.status.removal.is_none()
        && replica_set.status.replaced.is_empty()
    {
        return Removals::default();
    }
    let copy_on = |target: &TargetCluster<'_>| {
        let (_, work) = target.current_work?;
        let health = match work.progress {
            _ if target.is_healthy() => CopyHealth::Healthy,
            Progress::Failed
                if replica_set.status.current_revision.is_none() && !work.is_restored(&replica_set.uid) =>
            {
                CopyHealth::NeverRan
            }
            _ => CopyHealth::Unhealthy,
        };
        Some(WorkloadCopy { health, started: work.started, is_restored: work.is_restored(&replica_set.uid) })
    };
    let member = |target: &TargetCluster<'a>| WorkloadCluster {
        name: target.name,
        is_selected: target.selected_by.is_some(),
        copy: copy_on(target),
    };
    let lags = |target: &TargetCluster<'_>| {
        target.selected_by.is_some()
            && target.desired_hash.is_ok()
            && !(target.up_to_date.is_some() && target.is_healthy())
    };
    let input = RemovalInput {
        clusters: planner
            .target_clusters
            .iter()
            .filter(|target| target.selected_by.is_some() || is_leaving(target))
            .map(member)
            .collect(),
        recorded: replica_set.status.removal.as_ref(),
        replaced: &replica_set.status.replaced,
        confirmation: replica_set.confirm_removal.as_ref(),
        is_approved: Some(&|gate| replica_set.approver(gate).is_some()),
        awaits_shares: planner.desired.revision.split.is_some() && planner.target_clusters.iter().any(lags),
        is_suspended: planner.driver.suspends_removals(),
    };
    planner.failover.plan(&input, planner.now)
}
