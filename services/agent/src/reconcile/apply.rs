//! One pass over a work: apply each manifest, remove what has left, and report.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::Instrument;
use windrose_api::work::{APPLIED, ManifestWorkStatus, ResourceMeta};

use super::order::Order;
use super::pace::Alarm;
use super::place::Placed;
use super::remove::{Fate, Leaving, Removal};
use super::slot::{Effect, Slot};
use super::span::{ApplySpan, Tally};
use super::{Agent, Memory, Subject};
use crate::cluster::{Error, Result, Target};
use crate::given::Given;
use crate::record::{Entries, Record};
use crate::status::{self, Applied, Finding, Observation, Presence, Previous};
use crate::work::{Spec, Work};

const WITHHELD: &str =
    "the work is Complete, so this is not applied until its finished manifests are replaced";
const FINISHED: &str = "it has finished, so this change is not applied; give it a new name to run it again";
const NOT_REMOVED: &str = "it has finished, so nothing leaves the work until it is replaced";

struct Pass<'a> {
    agent: &'a Agent,
    work: &'a Work,
    spec: &'a Spec,
    previous: Previous<'a>,
    placed: &'a [Placed],
    memory: &'a mut Memory,
    alarm: &'a mut Alarm,
    record: Arc<Record>,
    /// The uid of each object that was looked for, or that there is none.
    found: Vec<(&'a Target, Option<String>)>,
    tally: Tally,
}

impl Agent {
    pub(super) async fn apply(
        &self,
        work: &Work,
        spec: &Spec,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Result<()> {
        let previous = self.hub.last_report(work);
        let span = ApplySpan::start(&self.cluster_name, work, spec, &previous);
        let passed = self.pass(work, spec, &previous, memory, alarm).instrument(span.inner()).await;
        let (status, tally) = passed.inspect_err(|error| span.fail(error))?;
        if let Some(status) = span.finish(status, &tally) {
            // First, so that what the hub shows as complete is never run again.
            let noted = self.records.note(work, &status).await;
            self.hub.report(work, if status == *previous { previous } else { Arc::new(status) });
            noted?;
        }
        Ok(())
    }

    /// Gives no status while some manifest has neither been applied nor failed for good.
    async fn pass(
        &self,
        work: &Work,
        spec: &Spec,
        previous: &ManifestWorkStatus,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Result<(Option<ManifestWorkStatus>, Tally)> {
        let (previous, placed) =
            (Previous::new(previous), self.place(spec, work.generation, memory, alarm).await);
        let targets = placed.iter().filter_map(|it| it.target.as_ref().ok());
        let is_new = |it: &&Target| !memory.slots.contains_key(&it.id()) && !spec.only_reads(&it.id());
        let planned: Vec<_> = targets.filter(is_new).filter(|_| !previous.is_complete()).collect();
        let record = self.records.open(work, &planned).await.inspect_err(|error| {
            if matches!(error, Error::Refused { .. } | Error::Unserved) {
                self.report_failure(work, &format!("cannot write the AppliedManifestWork: {error}"));
            }
        })?;
        let (placed, found, tally) = (&placed[..], Vec::new(), Tally::default());
        Pass { agent: self, work, spec, previous, placed, memory, alarm, record, found, tally }.run().await
    }
}

impl<'a> Pass<'a> {
    async fn run(mut self) -> Result<(Option<ManifestWorkStatus>, Tally)> {
        self.assign_slots().await;
        let (finished, complete) = self.completion().await;
        let mut findings = Vec::with_capacity(self.placed.len());
        for position in self.spec.apply_order() {
            let finding = self.converge(position, finished.contains(&position), complete).await;
            findings.push((position, finding));
        }
        let given = self.spec.can_complete().then(|| self.given(&findings, complete));
        if given.as_ref().is_some_and(|it| it.exceeds(&self.spec.manifests))
            && !self.previous.is_applied(self.work.generation)
            && findings.iter().all(|(_, it)| is_applied(it))
        {
            // A manifest that has left has no status of its own, so those that keep it say so.
            let ended = findings.iter_mut().filter(|(position, _)| finished.contains(position));
            for finding in ended.filter_map(|(_, it)| it.as_mut()) {
                finding.applied = Applied::Failed(NOT_REMOVED.to_owned());
            }
        }
        let mut entries = self.entries();
        if !complete {
            self.prune(&mut entries).await;
        }
        let record = self.agent.records.save(self.record, &entries, None).await?;
        self.agent.records.note_given(&record, given).await?;
        let status =
            findings.into_iter().map(|(_, it)| it).collect::<Option<Vec<_>>>().map(|mut findings| {
                findings.sort_by_key(|finding| finding.meta.ordinal);
                status::report(&self.previous, self.work.generation, findings, Timestamp::now())
            });
        Ok((status, self.tally))
    }

    async fn assign_slots(&mut self) {
        let (mut old, subject) =
            (std::mem::take(&mut self.memory.slots), Subject::Work(self.work.name.clone()));
        self.memory.slots = HashMap::with_capacity(self.placed.len());
        for Placed { meta, target } in self.placed {
            let Ok(target) = target else { continue };
            let id = target.id();
            let by_name = self.spec.only_reads(&id);
            let slot = match old.remove(&id) {
                Some(slot) if slot.tracked.target == *target && slot.tracked.is_by_name() == by_name => slot,
                _outdated => {
                    let tracked = self.agent.tracker.track(target, by_name, &subject).await;
                    Slot::new(tracked, Observation::recall(self.previous.of(meta)))
                }
            };
            self.memory.leaving.remove(&id);
            self.memory.slots.insert(id, slot);
        }
        self.memory.leaving.extend(old.into_iter().map(|(id, slot)| (id, Leaving::new(slot.tracked))));
    }

    /// The positions of the manifests that have run to their end, and whether the work has.
    async fn completion(&mut self) -> (HashSet<usize>, bool) {
        let (mut finished, mut unfinished) = (HashSet::new(), false);
        for position in (0..self.placed.len()).filter(|_| self.spec.can_complete()) {
            match self.has_finished(position).await {
                Some(true) => drop(finished.insert(position)),
                Some(false) => unfinished = true,
                None => {}
            }
        }
        let complete = self.previous.is_complete() && !finished.is_empty() && !unfinished;
        (finished, complete)
    }

    /// Whether the manifest has run to its end. `None` if no rule says.
    async fn has_finished(&mut self, position: usize) -> Option<bool> {
        let target = self.placed[position].target.as_ref().ok()?;
        let (order, id) = (self.order(position, target), target.id());
        let slot = self.memory.slots.get_mut(&id).filter(|_| order.can_complete())?;
        let recorded = self.record.entries.get(&id).map(|it| &it.uid).filter(|uid| !uid.is_empty());
        // An object that this work has never applied has not completed for it.
        if recorded.is_none() && slot.observation.is_complete() != Some(true) {
            return None;
        }
        slot.observe(self.agent, &order).await;
        slot.observation.is_complete()
    }

    async fn converge(&mut self, position: usize, finished: bool, complete: bool) -> Option<Finding> {
        // While earlier manifests were written, a Job may have finished and been cleaned up.
        let finished =
            finished || (self.spec.can_complete() && self.has_finished(position).await == Some(true));
        let Placed { meta, target } = &self.placed[position];
        let recalled = || Observation::recall(self.previous.of(meta));
        let target = match target {
            Ok(target) => target,
            Err(unplaced) if unplaced.pending => return None,
            Err(unplaced) => return Some(unplaced_finding(meta, &unplaced.cause, recalled())),
        };
        let order = Order { frozen: finished || complete, ..self.order(position, target) };
        let slot = self.memory.slots.get_mut(&target.id())?;
        let (applied, effect) = slot.converge(self.agent, &order, &mut self.record, self.alarm).await;
        self.tally.created += i64::from(effect == Effect::Created);
        self.tally.updated += i64::from(effect == Effect::Updated);

        let (presence, observation) = if slot.is_permitted(&order) {
            let (presence, uid) = slot.observe(self.agent, &order).await;
            // An object that is yet to be written stays announced.
            if uid.is_some() || (presence == Presence::Absent && (order.frozen || order.is_read_only())) {
                self.found.push((target, uid));
            }
            if !slot.tracked.is_watched() || matches!(presence, Presence::Unreadable(_)) {
                self.alarm.within(self.agent.sync_interval);
            }
            (presence, slot.observation.clone())
        } else {
            (Presence::Unreadable("the executor has not been allowed the object".to_owned()), recalled())
        };
        let contest = slot.contest.complaint(Instant::now()).map(|(complaint, lapses)| {
            self.alarm.at(lapses);
            complaint
        });
        let applied = match applied {
            _ if complete && self.previous.is_applied(order.generation) => Applied::Yes,
            Some(Applied::Yes) if order.frozen && !order.is_read_only() => {
                let given = self.record.given.as_ref();
                let was_given = order.reported
                    || slot.settled.as_ref().is_some_and(|it| it.content == order.content())
                    || given.map_or(!complete, |it| it.has(order.manifest));
                match (was_given, finished) {
                    (false, false) => Applied::Failed(WITHHELD.to_owned()),
                    (false, true) => Applied::Failed(FINISHED.to_owned()),
                    (true, _) => Applied::Yes,
                }
            }
            applied => applied?,
        };
        Some(Finding {
            meta: meta.clone(),
            applied,
            presence,
            observation,
            completes: order.can_complete() && !complete,
            contest,
        })
    }

    fn order(&self, position: usize, target: &Target) -> Order<'a> {
        let (id, generation) = (target.id(), self.work.generation);
        let reported = self.previous.of(&self.placed[position].meta);
        Order {
            generation,
            manifest: &self.spec.manifests[position],
            settings: self.spec.settings(&id),
            executor: self.spec.executor.as_ref(),
            owned: !self.spec.orphans(&id),
            reported: reported
                .and_then(|it| it.conditions.current(APPLIED, generation))
                .is_some_and(|it| it.is_true()),
            frozen: false,
        }
    }

    /// What the objects have been given after this pass. A complete work lets go of none.
    fn given(&self, findings: &[(usize, Option<Finding>)], complete: bool) -> Given {
        let mut given = self.record.given.clone().unwrap_or_default();
        if !complete {
            given.keep_only(&self.spec.manifests);
        }
        for (position, _) in findings.iter().filter(|(_, it)| is_applied(it)) {
            given.add(&self.spec.manifests[*position]);
        }
        given
    }

    fn entries(&self) -> Entries {
        let mut entries = self.record.entries.clone();
        for (target, uid) in &self.found {
            match uid {
                Some(uid) => entries.insert(target.id(), target.entry(uid)),
                None => entries.remove(&target.id()),
            };
        }
        entries
    }

    async fn prune(&mut self, entries: &mut Entries) {
        let left: Vec<_> = entries.keys().filter(|id| !self.memory.slots.contains_key(id)).cloned().collect();
        let (spec, placed) = (self.spec, self.placed);
        let current: HashSet<_> = self.found.iter().filter_map(|(_, uid)| uid.as_deref()).collect();
        let unplaced: Vec<_> =
            spec.manifests.iter().zip(placed).filter(|(_, it)| it.target.is_err()).collect();
        let fate = |target: &Target, uid: &str| {
            let id = target.id();
            if current.contains(uid) {
                // Some kinds are served in two groups, and this is one object under its other name.
                Fate::Forget
            } else if unplaced.iter().any(|(manifest, _)| manifest.identity.may_mean(&id, &target.kind.name))
            {
                Fate::Keep
            } else {
                Fate::under(spec, &id)
            }
        };
        let subject = Subject::Work(self.work.name.clone());
        let removal = Removal { subject: &subject, owner: &self.record.owner, fate, is_last: false };
        self.tally.removed =
            self.agent.remove(&removal, left, entries, self.memory, self.alarm).await.removed;
    }
}

fn is_applied(finding: &Option<Finding>) -> bool {
    finding.as_ref().is_some_and(|it| it.applied == Applied::Yes)
}

fn unplaced_finding(meta: &ResourceMeta, cause: &str, observation: Observation) -> Finding {
    let applied = Applied::Failed(cause.to_owned());
    Finding {
        meta: meta.clone(),
        applied,
        presence: Presence::Unplaced,
        observation,
        completes: false,
        contest: None,
    }
}
