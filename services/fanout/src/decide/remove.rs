//! Which works go: those of clusters that have left, and duplicates.

use std::sync::Arc;

use windrose_api::work::rollout_reason::{PAUSED, WAITING};
use windrose_fleet::{Soundness, Work};
use windrose_rollout::{Departures, Removals};

use super::deliver::Turns;
use super::{Action, Decision, Pass, QUIET_PERIOD, Write};
use crate::serving::Serving;
use crate::snapshot::{Site, Snapshot};
use crate::verdict::Findings;

impl Pass<'_> {
    /// It also corrects the placement labels of the works that stay.
    pub(super) fn tidy(&self, turns: &Turns, findings: &mut Findings, decision: &mut Decision) {
        let Snapshot { set, targets, .. } = self.snapshot;
        let Removals { now: mut leaving, record, replaced, held, recheck } = removals(self);
        (decision.status.removal, decision.status.replaced) = (record, replaced);
        decision.recheck_by(recheck);
        findings.extend(held.map(|why| (WAITING, why)));

        let unproven = targets.0.iter().filter(|selection| selection.soundness == Soundness::Plausible);
        let trusted_from = unproven.map(|it| it.changed + QUIET_PERIOD).max().filter(|&at| at > self.now);
        if !leaving.is_empty() && (set.paused || trusted_from.is_some()) {
            findings.extend(set.paused.then(|| (PAUSED, "the rollout is paused".to_owned())));
            decision.recheck_by(trusted_from);
            leaving.clear();
        }
        for (site, turn) in self.sites.iter().zip(turns) {
            for (key, work) in site.works.iter().filter(|(_, work)| !work.terminating) {
                let is_kept = site.kept.is_some_and(|(_, kept)| Arc::ptr_eq(kept, work));
                let change = match site.pacer.map(|(position, _)| &set.placements[position].label) {
                    None if leaving.contains(site.name) => Write::Delete { old: work.clone() },
                    Some(label) if is_kept && turn.is_none() && *label != work.placement => {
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

/// What `spec.failover` makes of the clusters that have left.
pub(crate) fn removals<'a>(pass: &Pass<'a>) -> Removals<'a> {
    let Snapshot { set, targets, .. } = pass.snapshot;
    let holders = pass.sites.iter().filter(|site| site.kept.is_some());
    let leaving = holders.clone().filter(|site| site.pacer.is_none());
    let leaving: Vec<_> = leaving.map(|site| (site.name, site.is_healthy())).collect();
    if leaving.is_empty() && set.status.removal.is_none() && set.status.replaced.is_empty() {
        return Removals::default();
    }
    let selected = || pass.sites.iter().filter(|site| site.pacer.is_some());
    // Split replicas are replaced only when every cluster runs its new share.
    let lags = |site: &Site<'_>| site.wanted.is_ok() && !(site.current.is_some() && site.is_healthy());
    let is_unreplaced =
        selected().next().is_none() || (pass.serving.revision.split.is_some() && selected().any(lags));
    let fleet = Departures {
        leaving,
        holders: holders.count(),
        lacking: if is_unreplaced {
            usize::MAX
        } else {
            selected().filter(|site| !site.is_healthy()).count()
        },
        replaced: &set.status.replaced,
        is_selected: &|cluster| targets.pacer_of(cluster).is_some(),
        is_approved: &|gate| set.approver(gate).is_some(),
    };
    pass.failover.plan(&fleet, set.status.removal.as_ref(), pass.now)
}
