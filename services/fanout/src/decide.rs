//! What should be written for one replica set. No I/O.

mod deliver;
mod remove;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::rollout_reason::PROGRESSING;
use windrose_api::work::{DeliveryMode, PLACEMENT_ROLLED_OUT, ReplicaSetStatus};
use windrose_controller::Key;
use windrose_hub_cache::{PlacementUse, Soundness, Work, ownership};
use windrose_rollout::{Failover, Strategy, history};

pub(crate) use self::remove::removals;
use crate::ledger::Ledger;
use crate::serving::Serving;
use crate::snapshot::{Site, Snapshot};
use crate::verdict::{Finding, Findings};

/// How long decisions must have stood still before we rely on ones that have no digest, or
/// complain of ones that do not match it.
const QUIET_PERIOD: SignedDuration = SignedDuration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Decision {
    /// To be recorded by compare-and-swap before any action. That fails if a later generation has
    /// written a work, so a work's own word on this, which its cluster can edit, is not needed.
    pub status: ReplicaSetStatus,
    pub actions: Vec<Action>,
    /// What users should be told in an Event, if the status is new.
    pub trouble: Option<String>,
    pub awaits_binding: bool,
    /// When time alone may change the decision.
    pub recheck: Option<Timestamp>,
}

impl Decision {
    /// The clusters on which it deletes a work.
    pub(crate) fn removals(&self) -> Vec<&str> {
        let deletions = self.actions.iter().filter(|action| matches!(action.change, Write::Delete { .. }));
        deletions.map(|action| &*action.work.namespace).collect()
    }

    /// Whether it deletes a work, or changes the record of removals that is in `recorded`.
    pub(crate) fn concerns_removals(&self, recorded: &ReplicaSetStatus) -> bool {
        self.status.removal != recorded.removal || !self.removals().is_empty()
    }

    fn recheck_by(&mut self, time: Option<Timestamp>) {
        self.recheck = self.recheck.into_iter().chain(time).min();
    }
}

/// A write to one work.
#[derive(Debug)]
pub(crate) struct Action {
    pub work: Key,
    pub change: Write,
}

#[derive(Debug)]
pub(crate) enum Write {
    Create {
        placement: Arc<str>,
        started: Timestamp,
        /// It gets the last good revision, and not the one that is being rolled out.
        is_last_good: bool,
    },
    Update {
        placement: Arc<str>,
        started: Timestamp,
        old: Arc<Work>,
    },
    /// The work stays as it is, but another placement paces its cluster now, or its replica set has a new uid.
    Relabel {
        placement: Arc<str>,
        old: Arc<Work>,
    },
    Delete {
        old: Arc<Work>,
    },
}

impl Write {
    pub(crate) fn old(&self) -> Option<&Work> {
        match self {
            Self::Create { .. } => None,
            Self::Update { old, .. } | Self::Relabel { old, .. } | Self::Delete { old } => Some(old),
        }
    }

    /// Whether it goes to the plan. A work is changed wherever it is.
    pub(crate) fn is_planned(&self, delivery: DeliveryMode) -> bool {
        self.old().map_or(delivery == DeliveryMode::Direct, |old| old.is_planned)
    }
}

/// `is_bound` says whether a cluster is in a set bound to the replica set's namespace.
pub(crate) fn decide(
    snapshot: &Snapshot,
    ledger: &Ledger,
    is_bound: impl Fn(&str) -> bool,
    now: Timestamp,
) -> Decision {
    let set = &*snapshot.set;
    let mut decision = Decision {
        status: set.status.clone(),
        actions: Vec::new(),
        trouble: None,
        awaits_binding: false,
        recheck: None,
    };
    let pass = match Pass::new(snapshot, now) {
        Err(Doubt::Until(time)) => return Decision { recheck: Some(time), ..decision },
        Err(Doubt::Because(finding)) => Err(finding),
        Ok(pass) => Ok(pass),
    };
    decision.status.delivery = Some(snapshot.delivery);
    set.intent().begin(&mut decision.status, now);
    history::remember(&mut decision.status, snapshot.archived.as_ref(), set.history_limit);
    let finding = pass.map_or_else(|finding| finding, |pass| pass.run(ledger, &is_bound, &mut decision));
    // Once more, since the last good revision may have moved on.
    history::remember(&mut decision.status, None, set.history_limit);
    decision.trouble = finding.record(&mut decision.status.conditions, set.generation, now);
    let is_complete = decision.status.conditions.is_true(PLACEMENT_ROLLED_OUT);
    decision.status.completed_time = set.completed_time().filter(|_| !is_complete).map(Time);
    decision
}

pub(crate) enum Doubt {
    Until(Timestamp),
    Because(Finding),
}

/// A decision whose preconditions hold.
pub(crate) struct Pass<'a> {
    pub snapshot: &'a Snapshot,
    pub serving: &'a Serving,
    pub strategies: Vec<&'a Strategy>,
    pub sites: Vec<Site<'a>>,
    failover: Failover,
    is_aborted: bool,
    work_name: Arc<str>,
    now: Timestamp,
}

impl<'a> Pass<'a> {
    /// Any doubt about the set or about one of its placements leaves every work as it is.
    pub(crate) fn new(snapshot: &'a Snapshot, now: Timestamp) -> Result<Self, Doubt> {
        let set = &*snapshot.set;
        let invalid = |why: String| Doubt::Because(Finding::Invalid(why));
        let is_aborted = set.intent().is_aborted(&set.status);
        let serving = &**snapshot.serving.as_ref().map_err(|why| invalid(why.clone()))?;
        if set.placements.is_empty() {
            return Err(invalid("placementRefs is empty".to_owned()));
        }
        if let Some(cycle) = snapshot.cycle.as_ref().filter(|_| !is_aborted) {
            return Err(invalid(format!("dependsOn has a cycle: {cycle}")));
        }
        let failover = set.failover.clone().map_err(|why| invalid(format!("failover.maxRemovals: {why}")))?;
        let mut strategies = Vec::new();
        for (PlacementUse { name, strategy, .. }, selection) in set.placements.iter().zip(&snapshot.targets.0)
        {
            let quiet_from = selection.changed + QUIET_PERIOD;
            let finding = match (strategy, &selection.soundness) {
                (Err(why), _) => Finding::Invalid(format!("the rolloutStrategy for placement {name}: {why}")),
                (Ok(strategy), Soundness::Verified(_) | Soundness::Plausible) => {
                    strategies.push(strategy);
                    continue;
                }
                (_, Soundness::Unsettled) if now < quiet_from => return Err(Doubt::Until(quiet_from)),
                (_, Soundness::Unsettled) => Finding::PlacementUnsettled(name.clone()),
                (_, Soundness::Missing) => Finding::PlacementMissing(name.clone()),
                (_, Soundness::Misconfigured(why)) => {
                    Finding::PlacementMisconfigured(name.clone(), why.clone())
                }
            };
            return Err(Doubt::Because(finding));
        }
        let work_name = match snapshot.delivery {
            DeliveryMode::ManifestWorks => ownership::work_name(&snapshot.key).into(),
            DeliveryMode::Direct => windrose_shards::work_name(&snapshot.key).into(),
        };
        let sites = snapshot.sites(serving);
        Ok(Self { snapshot, serving, strategies, sites, failover, is_aborted, work_name, now })
    }

    fn run(&self, ledger: &Ledger, is_bound: &dyn Fn(&str) -> bool, decision: &mut Decision) -> Finding {
        let set = &*self.snapshot.set;
        let mut findings = Findings::default();
        let (turns, course) = self.plan(&mut findings, decision);
        if !self.is_aborted {
            let recheck = set.intent().conclude(&mut decision.status, course, self.now);
            decision.recheck_by(recheck);
        }
        // An abort that is new is only recorded. The next pass has the last good revision at hand.
        if self.is_aborted == decision.status.aborted_time.is_some() {
            self.deliver(&turns, is_bound, &mut findings, decision);
            self.tidy(&turns, &mut findings, decision);
        }
        if let Some(refusal) = decision.actions.iter().find_map(|Action { work, .. }| {
            Some(format!("{}: its work cannot be written: {}", work.namespace, ledger.refusal(work)?))
        }) {
            findings.obstacle = Some(refusal);
        }
        self.note_offline(&mut findings);
        if decision.status.aborted_time.is_some() {
            findings.abort(&decision.status, self.is_aborted);
        }
        match self.snapshot.targets.0.iter().all(|selection| selection.members.is_empty()) {
            true => Finding::NothingSelected(findings),
            false => Finding::Planned(findings),
        }
    }

    fn note_offline(&self, findings: &mut Findings) {
        let selected = || self.sites.iter().filter(|site| site.pacer.is_some());
        let mut offline = selected().filter(|site| site.is_offline());
        let Some(first) = offline.next() else { return };
        if selected().all(Site::is_offline) {
            findings.extend(Some((PROGRESSING, "every selected cluster is offline".to_owned())));
        } else if offline.next().is_some() {
            findings.offline = Some(format!("{} and other clusters are offline", first.name));
        } else {
            findings.offline = Some(format!("{} is offline", first.name));
        }
    }
}
