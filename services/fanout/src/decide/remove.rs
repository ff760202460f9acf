//! Which works to delete: duplicates, and the works on clusters that are no longer selected.

use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::work::rollout_reason::{PAUSED, PROGRESSING, WAITING};
use windrose_hub_cache::{Soundness, Work};
use windrose_rollout::{Health, Member, Progress, RemovalInput, Removals, WorkloadCopy};

use super::deliver::Turns;
use super::{Action, Decision, Pass, QUIET_PERIOD, Write};
use crate::clusters::Presence;
use crate::rendered::Serving;
use crate::snapshot::Site;
use crate::conditions::Findings;

impl Pass<'_> {
    /// Adds the deletions to the decision, and corrects the placement labels of the works that stay.
    pub(super) fn tidy(&self, starts: &Turns, findings: &mut Findings, decision: &mut Decision) {
        let replica_set = &*self.snapshot.set;
        let removals = removals(self);
        removals.record_condition(&mut decision.status.conditions, replica_set.generation, self.now);
        let Removals { now: leaving, suspended, awaiting, block, record, replaced, recheck } = removals;
        decision.status.removal = record;
        decision.status.replaced = replaced;
        decision.recheck_by(recheck);
        findings.extend(block.map(|block| (WAITING, block.message)));
        let keeps_copy = |cluster| format!("{cluster} keeps its copy until a replacement is healthy");
        findings.extend(awaiting.first().map(|cluster| (PROGRESSING, keeps_copy(cluster))));
        if !suspended.is_empty() {
            findings.extend(replica_set.paused.then(|| (PAUSED, "the rollout is paused".to_owned())));
            decision.recheck_by(self.trusted_from());
        }
        for (target, start) in self.sites.iter().zip(starts) {
            for (key, work) in target.works.iter().filter(|(_, work)| !work.terminating) {
                let is_kept = target.kept.is_some_and(|(_, kept)| Arc::ptr_eq(kept, work));
                let change = match target.pacer.map(|(position, _)| &replica_set.placements[position].label) {
                    None if leaving.contains(target.name)
                        || target.state.presence == Presence::RemovedWithWorkloads =>
                    {
                        Write::Delete { old: work.clone() }
                    }
                    Some(label)
                        if is_kept
                            && start.is_none()
                            && (*label != work.placement || work.is_restored(&replica_set.uid)) =>
                    {
                        Write::Relabel { placement: label.clone(), old: work.clone() }
                    }
                    Some(label) if !is_kept => {
                        let Some(change) = retire(work, target, label, self.serving) else { continue };
                        change
                    }
                    _ => continue,
                };
                decision.actions.push(Action { work: key.clone(), change });
            }
        }
    }

    /// When the quiet period ends for PlacementDecisions that no hash verifies. `None` if it has ended.
    fn trusted_from(&self) -> Option<Timestamp> {
        let selections = self.snapshot.targets.0.iter();
        let unverified = selections.filter(|selection| selection.soundness == Soundness::Plausible);
        unverified.map(|selection| selection.changed + QUIET_PERIOD).max().filter(|&time| time > self.now)
    }
}

/// The next step towards deleting a duplicate without its objects.
///
/// The kept work must have been applied, so that it owns the objects too. But it owns none that the template orphans,
/// so the duplicate must also have received the template, or deleting it would delete those objects.
fn retire(duplicate: &Arc<Work>, target: &Site<'_>, placement: &Arc<str>, desired: &Serving) -> Option<Write> {
    let kept = target.current.filter(|kept| kept.flags.applied && !duplicate.is_released)?;
    let old = duplicate.clone();
    if old.content != kept.content {
        // The update could run a Job again that has finished and gone. A false match only keeps the duplicate.
        let mentions = |word| desired.revision.template.get().contains(word);
        if mentions(r#""Complete""#) {
            return (!mentions("Orphan") && !mentions("ReadOnly")).then_some(Write::Delete { old });
        }
        return Some(Write::Update { placement: placement.clone(), started: kept.started, old });
    }
    (old.generation == 1 || old.flags.applied).then_some(Write::Delete { old })
}

/// Plans the removals from clusters that are no longer selected. Clusters that are being deleted are left out.
pub(crate) fn removals<'a>(planner: &Pass<'a>) -> Removals<'a> {
    let replica_set = &*planner.snapshot.set;
    let is_leaving = |target: &Site<'_>| {
        target.pacer.is_none() && target.kept.is_some() && target.state.presence == Presence::Present
    };
    if !planner.sites.iter().any(is_leaving) && replica_set.status.removal.is_none() && replica_set.status.replaced.is_empty() {
        return Removals::default();
    }
    let copy_on = |target: &Site<'_>| {
        let (_, work) = target.kept?;
        let health = match work.progress {
            _ if target.is_healthy() => Health::Healthy,
            Progress::Failed if replica_set.status.current_revision.is_none() && !work.is_restored(&replica_set.uid) => {
                Health::NeverRan
            }
            _ => Health::Unhealthy,
        };
        Some(WorkloadCopy { health, started: work.started, is_restored: work.is_restored(&replica_set.uid) })
    };
    let member =
        |target: &Site<'a>| Member { name: target.name, is_selected: target.pacer.is_some(), copy: copy_on(target) };
    let lags = |target: &Site<'_>| {
        target.pacer.is_some() && target.wanted.is_ok() && !(target.current.is_some() && target.is_healthy())
    };
    let input = RemovalInput {
        members: planner
            .sites
            .iter()
            .filter(|target| target.pacer.is_some() || is_leaving(target))
            .map(member)
            .collect(),
        recorded: replica_set.status.removal.as_ref(),
        replaced: &replica_set.status.replaced,
        confirmation: replica_set.confirm_removal.as_ref(),
        is_approved: Some(&|gate| replica_set.approver(gate).is_some()),
        awaits_shares: planner.serving.revision.split.is_some() && planner.sites.iter().any(lags),
        is_suspended: replica_set.paused || planner.trusted_from().is_some(),
    };
    planner.failover.plan(&input, planner.now)
}
