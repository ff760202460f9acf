//! Which works go: those of clusters that have left, and duplicates.

use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::work::rollout_reason::{PAUSED, PROGRESSING, WAITING};
use windrose_hub_cache::{Soundness, Work};
use windrose_rollout::{Health, Member, Progress, RemovalInput, Removals, WorkloadCopy};

use super::deliver::Turns;
use super::{Action, Decision, Pass, QUIET_PERIOD, Write};
use crate::clusters::Presence;
use crate::serving::Serving;
use crate::snapshot::Site;
use crate::verdict::Findings;

impl Pass<'_> {
    /// It also corrects the placement labels of the works that stay.
    pub(super) fn tidy(&self, turns: &Turns, findings: &mut Findings, decision: &mut Decision) {
        let set = &*self.snapshot.set;
        let removals = removals(self);
        removals.record_condition(&mut decision.status.conditions, set.generation, self.now);
        let Removals { now: leaving, suspended, awaiting, block, record, replaced, recheck } = removals;
        decision.status.removal = record;
        decision.status.replaced = replaced;
        decision.recheck_by(recheck);
        findings.extend(block.map(|block| (WAITING, block.message)));
        let keeps_copy = |cluster| format!("{cluster} keeps its copy until a replacement is healthy");
        findings.extend(awaiting.first().map(|cluster| (PROGRESSING, keeps_copy(cluster))));
        if !suspended.is_empty() {
            findings.extend(set.paused.then(|| (PAUSED, "the rollout is paused".to_owned())));
            decision.recheck_by(self.trusted_from());
        }
        for (site, turn) in self.sites.iter().zip(turns) {
            for (key, work) in site.works.iter().filter(|(_, work)| !work.terminating) {
                let is_kept = site.kept.is_some_and(|(_, kept)| Arc::ptr_eq(kept, work));
                let change = match site.pacer.map(|(position, _)| &set.placements[position].label) {
                    None if leaving.contains(site.name)
                        || site.state.presence == Presence::RemovedWithWorkloads =>
                    {
                        Write::Delete { old: work.clone() }
                    }
                    Some(label)
                        if is_kept
                            && turn.is_none()
                            && (*label != work.placement || work.is_restored(&set.uid)) =>
                    {
                        Write::Relabel { placement: label.clone(), old: work.clone() }
                    }
                    Some(label) if !is_kept => {
                        let Some(change) = retire(work, site, label, self.serving) else { continue };
                        change
                    }
                    _ => continue,
                };
                decision.actions.push(Action { work: key.clone(), change });
            }
        }
    }

    /// When decisions that have no digest will have stood still for long enough, if they have not yet.
    fn trusted_from(&self) -> Option<Timestamp> {
        let selections = self.snapshot.targets.0.iter();
        let unproven = selections.filter(|selection| selection.soundness == Soundness::Plausible);
        unproven.map(|selection| selection.changed + QUIET_PERIOD).max().filter(|&time| time > self.now)
    }
}

/// The next step towards deleting a duplicate without its objects.
///
/// The kept work must have been applied, so that it owns them too. But it owns none that the template
/// orphans, so the duplicate must also have been told of the template, or it would take those along.
fn retire(duplicate: &Arc<Work>, site: &Site<'_>, placement: &Arc<str>, serving: &Serving) -> Option<Write> {
    let kept = site.current.filter(|kept| kept.flags.applied && !duplicate.is_released)?;
    let old = duplicate.clone();
    if old.content != kept.content {
        // The update could run a Job again that has finished and gone. A false match only keeps the duplicate.
        let mentions = |word| serving.revision.template.get().contains(word);
        if mentions(r#""Complete""#) {
            return (!mentions("Orphan") && !mentions("ReadOnly")).then_some(Write::Delete { old });
        }
        return Some(Write::Update { placement: placement.clone(), started: kept.started, old });
    }
    (old.generation == 1 || old.flags.applied).then_some(Write::Delete { old })
}

/// What becomes of the clusters that are no longer selected, but for those that are being deleted.
pub(crate) fn removals<'a>(pass: &Pass<'a>) -> Removals<'a> {
    let set = &*pass.snapshot.set;
    let is_leaving = |site: &Site<'_>| {
        site.pacer.is_none() && site.kept.is_some() && site.state.presence == Presence::Present
    };
    if !pass.sites.iter().any(is_leaving) && set.status.removal.is_none() && set.status.replaced.is_empty() {
        return Removals::default();
    }
    let copy_on = |site: &Site<'_>| {
        let (_, work) = site.kept?;
        let health = match work.progress {
            _ if site.is_healthy() => Health::Healthy,
            Progress::Failed if set.status.current_revision.is_none() && !work.is_restored(&set.uid) => {
                Health::NeverRan
            }
            _ => Health::Unhealthy,
        };
        Some(WorkloadCopy { health, started: work.started, is_restored: work.is_restored(&set.uid) })
    };
    let member =
        |site: &Site<'a>| Member { name: site.name, is_selected: site.pacer.is_some(), copy: copy_on(site) };
    let lags = |site: &Site<'_>| {
        site.pacer.is_some() && site.wanted.is_ok() && !(site.current.is_some() && site.is_healthy())
    };
    let input = RemovalInput {
        members: pass
            .sites
            .iter()
            .filter(|site| site.pacer.is_some() || is_leaving(site))
            .map(member)
            .collect(),
        recorded: set.status.removal.as_ref(),
        replaced: &set.status.replaced,
        confirmation: set.confirm_removal.as_ref(),
        is_approved: Some(&|gate| set.approver(gate).is_some()),
        awaits_shares: pass.serving.revision.split.is_some() && pass.sites.iter().any(lags),
        is_suspended: set.paused || pass.trusted_from().is_some(),
    };
    pass.failover.plan(&input, pass.now)
}
