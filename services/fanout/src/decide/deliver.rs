//! Which clusters get the revision now.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windrose_api::cluster::Connectivity;
use windrose_api::work::rollout_reason::{FAILED, PAUSED, WAITING};
use windrose_api::work::{RolloutStep, UnrenderedCluster};
use windrose_controller::Key;
use windrose_hub_cache::Cause;
use windrose_rollout::history::Course;
use windrose_rollout::{
    Cluster, Evidence, Hold, Report, Restraints, Role, Verdict, plan_within, whole_seconds,
};

use super::{Action, Decision, Pass, Write};
use crate::snapshot::{Prerequisite, Site, Snapshot, locate};
use crate::verdict::Findings;

/// These two bound the status when thousands of clusters lack a value.
const MAX_UNRENDERED: usize = 100;
const MAX_CAUSE_BYTES: usize = 300;

/// For this long after a replica set was restored, a cluster with no work may still get its own back.
const RESTORE_TIME: SignedDuration = SignedDuration::from_mins(10);

/// For each site, what it is to get now.
pub(super) type Turns = Vec<Option<Turn>>;

#[derive(Clone, Copy)]
pub(super) enum Turn {
    /// The revision that is being rolled out, with the cluster's start time.
    Started(Timestamp),
    /// It has no work and cannot start, so it gets the last good revision meanwhile.
    LastGood,
}

impl<'a> Pass<'a> {
    /// Plans each placement, and puts the step and the gates into the status.
    pub(super) fn plan(&self, findings: &mut Findings, decision: &mut Decision) -> (Turns, Course) {
        let set = &*self.snapshot.set;
        let mut step = RolloutStep { revision: self.serving.id.to_string(), ..RolloutStep::default() };
        let recorded = decision.status.rollout.take().filter(|it| it.revision == step.revision);
        let recorded = recorded.unwrap_or_default();
        let gates = std::mem::take(&mut decision.status.gates);
        decision.status.gates.extend(gates.iter().filter(|it| it.passed_time.is_some()).cloned());
        let recorded = self.renew_turns(recorded);
        self.note_unrendered(findings, decision);
        let mut turns = vec![None; self.sites.len()];
        let mut breach = None;
        let mut is_settled =
            self.sites.iter().any(|site| site.pacer.is_some() && site.current.is_some() && site.is_healthy());

        for (position, (placement, strategy)) in set.placements.iter().zip(&self.strategies).enumerate() {
            let evidence = Evidence {
                recorded: &gates,
                approver: &|gate| set.approver(gate).map(str::to_owned),
                clusters: &|| self.feedback(position),
            };
            let restraints = Restraints {
                paused: set.paused,
                is_ready: &|cluster| {
                    self.serving.content(cluster).is_ok() && self.snapshot.unmet_on(cluster).is_none()
                },
                evidence: Some(evidence).filter(|_| !self.is_aborted),
            };
            let clusters = self.clusters(position, &recorded);
            let plan = plan_within(restraints, &placement.name, strategy, clusters, &recorded, self.now);
            for (at, started) in plan.deliver.iter().filter_map(|it| Some((locate(&self.sites, it.0)?, it.1)))
            {
                turns[at] = self.sites[at].wanted.is_ok().then_some(Turn::Started(started));
            }
            let is_stopped = matches!(plan.verdict, Verdict::Failed(_) | Verdict::Blocked(_));
            if is_stopped || set.paused || matches!(plan.hold, Some(Hold::Gate(_))) {
                self.give_last_good(position, &mut turns, decision);
            }
            step.in_flight.extend(plan.in_flight);
            step.failed.extend(plan.failed);
            decision.status.gates.extend(plan.gates);
            decision.recheck_by(plan.recheck);
            findings.judge(plan.verdict);
            findings.extend(plan.hold.map(|hold| self.explain(hold)));
            breach = breach.or(plan.breach.filter(|_| strategy.aborts));
            is_settled &= plan.is_settled;
        }
        decision.status.rollout = Some(step);
        if self.is_aborted {
            self.turn_back(&mut turns);
        }
        (turns, breach.map_or(if is_settled { Course::Settled } else { Course::Open }, Course::Failing))
    }

    /// Finds the clusters of the placement at `position` that would otherwise run nothing.
    fn give_last_good(&self, position: usize, turns: &mut Turns, decision: &mut Decision) {
        let Snapshot { set, last_good, .. } = self.snapshot;
        let is_served = set.status.current_revision.as_deref() == Some(&self.serving.id);
        let Some(last_good) = last_good.as_deref().or(is_served.then_some(self.serving)) else { return };
        let is_restored = set
            .status
            .history
            .iter()
            .any(|record| record.stored_under.as_ref().is_some_and(|uid| *uid != set.uid));
        let restored_by = set.created.checked_add(RESTORE_TIME).ok().filter(|&time| time > self.now);
        if set.paused && is_restored && !is_served && restored_by.is_some() {
            // A canary would be taken for a new cluster, and go back a revision.
            return decision.recheck_by(restored_by);
        }
        for (site, turn) in self.sites.iter().zip(turns) {
            let is_due = site.pacer.is_some_and(|(pacer, _)| pacer == position)
                && site.kept.is_none()
                && last_good.content(site.name).is_ok()
                && self.snapshot.unmet_on(site.name).is_none();
            *turn = turn.or(is_due.then_some(Turn::LastGood));
        }
    }

    /// Builds a write for each cluster that may start.
    pub(super) fn deliver(
        &self,
        turns: &Turns,
        is_bound: &dyn Fn(&str) -> bool,
        findings: &mut Findings,
        decision: &mut Decision,
    ) {
        for (site, &turn) in self.sites.iter().zip(turns) {
            let (Some(turn), Some((position, _))) = (turn, site.pacer) else { continue };
            let (started, is_last_good) = match turn {
                Turn::Started(time) => (time, false),
                Turn::LastGood => (whole_seconds(self.now), true),
            };
            let cluster = site.name;
            let placement = self.snapshot.set.placements[position].label.clone();
            let mut obstructed =
                |why| _ = findings.obstacle.get_or_insert_with(|| format!("{cluster} {why}"));
            match site.kept {
                _ if !is_bound(cluster) => {
                    decision.awaits_binding = true;
                    obstructed("is in no cluster set bound to this namespace");
                }
                Some((_, old)) if old.is_released => obstructed("is leaving the fleet with its workloads"),
                Some((key, old)) => {
                    let change = Write::Update { placement, started, old: old.clone() };
                    decision.actions.push(Action { work: key.clone(), change });
                }
                None if site.works.iter().any(|(key, _)| key.name == self.work_name) => {
                    obstructed("is still removing its previous work");
                }
                None => {
                    let work = Key::new(cluster, self.work_name.clone());
                    decision
                        .actions
                        .push(Action { work, change: Write::Create { placement, started, is_last_good } });
                }
            }
        }
    }

    /// A cluster whose values change during its turn keeps the turn, and its deadline counts anew.
    fn renew_turns(&self, mut step: RolloutStep) -> RolloutStep {
        for turn in step.in_flight.iter_mut().filter(|_| !self.serving.revision.is_uniform()) {
            let site = locate(&self.sites, &turn.cluster).map(|at| &self.sites[at]);
            let outdated = site.filter(|it| it.wanted.is_ok() && it.current.is_none()).and_then(|it| it.kept);
            if outdated
                .is_some_and(|(_, work)| work.revision == self.serving.id && work.started >= turn.since.0)
            {
                turn.since.0 = whole_seconds(self.now);
            }
        }
        step
    }

    /// After an abort no cluster waits for the last good revision. Only changes of values are still paced.
    fn turn_back(&self, turns: &mut Turns) {
        for (site, turn) in self.sites.iter().zip(turns).filter(|(site, _)| site.wanted.is_ok()) {
            let is_due = match site.kept {
                Some((_, work)) => work.revision != self.serving.id,
                None => self.snapshot.unmet_on(site.name).is_none(),
            };
            *turn =
                turn.or((is_due && site.pacer.is_some()).then_some(Turn::Started(whole_seconds(self.now))));
        }
    }

    /// The clusters that the placement at `position` selects, and those that have left it. One for which
    /// no work can be made holds up no other, unless a failure is recorded against it or its whole stage
    /// is like it: a canary must not vanish, and take its gates along.
    fn clusters<'s>(&'s self, position: usize, step: &'s RolloutStep) -> Vec<Cluster<'s>> {
        let placement = &self.snapshot.set.placements[position];
        let selection = &self.snapshot.targets.0[position];
        let failed = step.failed.iter().filter(|it| it.placement == placement.name);
        let mut failed: BTreeSet<_> = failed.map(|it| it.cluster.as_str()).collect();
        let mut vacant = BTreeSet::new();
        if self.sites.iter().any(|site| site.pacer.is_some() && site.wanted.is_err()) {
            vacant
                .extend(selection.members.values().filter(|group| self.strategies[position].is_stage(group)));
            for (_, group) in selection.members.iter().filter(|(name, _)| self.serving.content(name).is_ok())
            {
                vacant.remove(group);
            }
        }
        let mut clusters = Vec::with_capacity(selection.members.len());
        for site in &self.sites {
            let has_failed = failed.remove(site.name);
            let counts =
                site.wanted.is_ok() || selection.members.get(site.name).is_some_and(|it| vacant.contains(it));
            let role = match site.pacer.filter(|_| counts) {
                Some((pacer, group)) if pacer == position => Some(Role::Own(group)),
                Some(_) => selection.members.get(site.name).map(Role::Shared),
                None => {
                    let was_here = site.kept.is_some_and(|(_, work)| work.placement == placement.label);
                    (has_failed || was_here).then_some(Role::Left)
                }
            };
            let connectivity = site.state.connectivity;
            clusters.extend(role.map(|role| Cluster {
                name: site.name,
                role,
                connectivity,
                report: report(site),
            }));
        }
        clusters.extend(failed.into_iter().map(|name| Cluster {
            name,
            role: Role::Left,
            connectivity: Connectivity::default(),
            report: None,
        }));
        clusters
    }

    fn note_unrendered(&self, findings: &mut Findings, decision: &mut Decision) {
        let all = self.sites.iter().filter_map(|site| Some((site.name, site.pacer.and(site.wanted.err())?)));
        let record = |(cluster, cause): (&str, &str)| UnrenderedCluster {
            cluster: cluster.to_owned(),
            cause: cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)].to_owned(),
        };
        decision.status.unrendered = all.take(MAX_UNRENDERED).map(record).collect();
        let Some(first) = decision.status.unrendered.first() else { return };
        findings.unrendered = Some(format!("{} can get no work: {}", first.cluster, first.cause));
    }

    /// The value of `clusters` in a gate's check.
    fn feedback(&self, position: usize) -> Value {
        let describe = |site: &Site<'a>| {
            let work = site.current?;
            let group = self.snapshot.targets.0[position].members.get(site.name)?;
            if site.is_offline() && !self.strategies[position].is_mandatory(group) {
                return None;
            }
            let objects = work.feedback.as_deref().and_then(|text| serde_json::from_str(text).ok());
            let objects: Vec<Value> = objects.unwrap_or_default();
            let values = objects.iter().rev().filter_map(|it| it["feedback"].as_object()).flatten();
            let feedback: Value = values.map(|(name, value)| (name.clone(), value.clone())).collect();
            Some(json!({"name": site.name, "groupName": group.name, "groupIndex": group.index,
                        "healthy": site.is_healthy(), "feedback": feedback, "objects": objects}))
        };
        self.sites.iter().filter_map(describe).collect()
    }

    fn explain(&self, hold: Hold<'_>) -> (&'static str, String) {
        match hold {
            Hold::Paused => (PAUSED, "the rollout is paused".to_owned()),
            Hold::Gate(why) => (WAITING, why),
            Hold::Unready(cluster) if self.serving.content(cluster).is_err() => {
                (FAILED, format!("no cluster in the decision group of {cluster} can get a work"))
            }
            Hold::Unready(cluster) => match self.snapshot.unmet_on(cluster) {
                Some(Prerequisite { name, met_on: None }) => {
                    (WAITING, format!("it depends on {name}, which does not exist"))
                }
                unmet => {
                    let name = unmet.map_or("", |it| &it.name);
                    (WAITING, format!("{cluster} waits until it runs {name} successfully"))
                }
            },
        }
    }
}

fn report<'a>(site: &Site<'a>) -> Option<Report<'a>> {
    site.current.map(|work| Report {
        progress: work.progress,
        started: work.started,
        version: &work.resource_version,
        cause: work.cause.as_deref().map_or("", Cause::text),
    })
}
