//! One pass over a work: apply each manifest, remove what has left, and report.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::Instrument;
use windrose_api::work::{APPLIED, ManifestWorkStatus, Retention};

use super::completion::Completion;
use super::order::Order;
use super::pace::Alarm;
use super::place::Placed;
use super::remove::Leaving;
use super::slot::{Effect, Slot};
use super::span::{ApplySpan, Tally};
use super::{Agent, Memory, Subject};
use crate::cluster::{Error, Result, Target};
use crate::lifecycle::Run;
use crate::record::{Entries, Record};
use crate::status::{self, Applied, Finding, Health, Observation, Presence, Previous};
use crate::work::{Manifest, Spec, Work};

/// The state of one reconcile of a work. Manifests are named by their positions in its spec.
pub(super) struct Pass<'a> {
    pub(super) agent: &'a Agent,
    pub(super) work: &'a Work,
    pub(super) spec: &'a Spec,
    pub(super) previous: Previous<'a>,
    pub(super) placed: &'a [Placed],
    pub(super) memory: &'a mut Memory,
    pub(super) alarm: &'a mut Alarm,
    pub(super) record: Arc<Record>,
    /// A Job or a hook that failed under another value runs again.
    pub(super) retry: i64,
    pub(super) can_complete: bool,
    pub(super) completion: Completion,
    /// `None` for a manifest that has neither been applied nor failed for good. No status is reported then.
    pub(super) findings: BTreeMap<usize, Option<Finding>>,
    /// The uid of each object that was looked for, or that there is none.
    pub(super) found: Vec<(&'a Target, Option<String>)>,
    pub(super) tally: Tally,
    has_webhooks: bool,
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
        let previous = Previous::new(previous);
        let placed = self.place(spec, work.generation, memory, alarm).await;
        // A hook is listed when it runs.
        let is_hook = |manifest: &Manifest| manifest.hook().is_some() && work.runs_hooks(spec);
        let objects = spec.manifests.iter().zip(&placed).filter(|(manifest, _)| !is_hook(manifest));
        let targets = objects.filter_map(|(_, placed)| placed.target.as_ref().ok());
        let is_new = |it: &&Target| !memory.slots.contains_key(&it.id()) && !spec.only_reads(&it.id());
        let planned: Vec<_> = targets.filter(is_new).filter(|_| !previous.is_complete()).collect();
        let record = self.records.open(work, &planned).await.inspect_err(|error| {
            if matches!(error, Error::Refused { .. } | Error::Unserved) {
                self.report_failure(work, &format!("cannot write the AppliedManifestWork: {error}"));
            }
        })?;
        Pass::new(self, (work, spec), previous, &placed, record, memory, alarm).run().await
    }
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        agent: &'a Agent,
        (work, spec): (&'a Work, &'a Spec),
        previous: Previous<'a>,
        placed: &'a [Placed],
        record: Arc<Record>,
        memory: &'a mut Memory,
        alarm: &'a mut Alarm,
    ) -> Self {
        Self {
            agent,
            work,
            spec,
            previous,
            placed,
            memory,
            alarm,
            record,
            retry: spec.retry,
            can_complete: spec.can_complete(),
            completion: Completion::default(),
            findings: BTreeMap::new(),
            found: Vec::new(),
            tally: Tally::default(),
            has_webhooks: spec.has_webhooks(),
        }
    }

    async fn run(mut self) -> Result<(Option<ManifestWorkStatus>, Tally)> {
        self.assign_slots(|_| true).await;
        self.completion = self.find_completion().await;
        let mut runs = HashSet::new();
        match self.operation().await? {
            Some(operation) => runs.extend(self.run_stages(operation).await?),
            None => {
                let awaits_last_part = self.awaits_last_part();
                for position in self.spec.apply_order() {
                    let finding = match awaits_last_part {
                        true => self.converge_or_defer(position).await,
                        false => self.converge(position, self.job_run(position)).await,
                    };
                    self.findings.insert(position, finding);
                }
                self.finish_part().await?;
            }
        }
        let given = self.can_complete.then(|| self.settle_given());
        let mut entries = self.entries();
        let unpruned = if self.completion.is_complete { None } else { self.prune(&mut entries).await };

        runs.extend((0..self.placed.len()).filter_map(|position| Some(self.job_run(position)?.id)));
        let mut finished_runs = self.record.finished_runs.clone();
        finished_runs.retain(|id, _| runs.contains(id));
        let records = &self.agent.records;
        let mut record = records.save_applied(self.record, &entries, self.work).await?;
        records.note_given(&mut record, given).await?;
        records.note_finished_runs(&mut record, &finished_runs).await?;

        // What comes from `spec.lifecycle` is reported only while it needs attention.
        self.findings.retain(|position, finding| {
            *position < self.spec.workload_len || !finding.as_ref().is_some_and(Finding::is_ready)
        });
        let report = |findings| {
            status::report(&self.previous, self.work.generation, findings, unpruned, Timestamp::now())
        };
        Ok((self.findings.into_values().collect::<Option<Vec<_>>>().map(report), self.tally))
    }

    /// Tracks the objects of the manifests that are `wanted`. The others are leaving.
    pub(super) async fn assign_slots(&mut self, wanted: impl Fn(&Manifest) -> bool) {
        let mut old = std::mem::take(&mut self.memory.slots);
        let subject = Subject::Work(self.work.name.clone());
        self.memory.slots = HashMap::with_capacity(self.placed.len());
        let manifests = self.spec.manifests.iter().zip(self.placed);
        for (_, Placed { meta, target }) in manifests.filter(|(manifest, _)| wanted(manifest)) {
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

    /// The run of a Job's manifest, unless a `Complete` rule says when it has ended.
    pub(super) fn job_run(&self, position: usize) -> Option<Run> {
        let manifest = &self.spec.manifests[position];
        let is_job = (&*manifest.identity.group, &*manifest.identity.kind) == ("batch", "Job");
        let order = self.placed[position]
            .target
            .as_ref()
            .ok()
            .filter(|_| is_job)
            .map(|target| self.order(position, target));
        let is_ruled = order.is_some_and(|order| order.can_complete() || order.is_read_only());
        (is_job && !is_ruled).then(|| Run::of_job(manifest, self.retry))
    }

    /// Brings one object in line with its manifest, and looks at it.
    pub(super) async fn converge(&mut self, position: usize, run: Option<Run>) -> Option<Finding> {
        // While earlier manifests were written, a Job may have finished and been cleaned up.
        let has_finished =
            self.completion.finished.contains(&position) || self.has_finished(position).await == Some(true);
        let is_complete = self.completion.is_complete;
        let Placed { meta, target } = &self.placed[position];
        let recalled = || Observation::recall(self.previous.of(meta));
        let target = match target {
            Ok(target) => target,
            Err(unplaced) if unplaced.pending => return None,
            Err(unplaced) => {
                let finding = Finding::new(meta, Applied::Failed(unplaced.cause.clone()), Presence::Unplaced);
                return Some(Finding { observation: recalled(), ..finding });
            }
        };
        let mut order = Order { frozen: has_finished || is_complete, run, ..self.order(position, target) };
        // What was reported of a hook is about an earlier stage.
        order.reported &= !order.run.as_ref().is_some_and(|run| run.is_hook);
        let slot = self.memory.slots.get_mut(&target.id())?;
        let (applied, effect) = slot.converge(self.agent, &order, &mut self.record, self.alarm).await;
        self.tally.created += i64::from(effect == Effect::Created);
        self.tally.updated += i64::from(effect == Effect::Updated);

        let (presence, observation) = if slot.is_permitted(&order) {
            let result = order.run.as_ref().and_then(|run| run.result(&self.record.finished_runs));
            let (mut presence, uid) = slot.observe(self.agent, &order).await;
            // An object that is yet to be written stays announced, and so does one that another work has.
            let is_written = order.frozen || order.is_read_only() || result.is_some();
            if !slot.is_in_conflict() && (uid.is_some() || (presence == Presence::Absent && is_written)) {
                self.found.push((target, uid));
            }
            if !slot.tracked.is_watched() || matches!(presence, Presence::Unreadable(_)) {
                self.alarm.within(self.agent.sync_interval);
            }
            let mut observation = slot.observation.clone();
            let assessment = match result.map(|result| result.failure()) {
                Some(None) => Some(Health::Healthy.into()),
                Some(Some(cause)) => Some(Health::Degraded(format!("it failed: {cause}")).into()),
                // The health of an object that has yet to be replaced is that of the version before.
                None if matches!(applied, Some(Applied::Waiting(_))) => None,
                None => observation.assessment.take(),
            };
            observation.assessment = match assessment {
                Some(assessment) if presence == Presence::Present => {
                    Some(slot.diagnose(self.agent, assessment, self.alarm).await.into())
                }
                assessment => {
                    slot.end_diagnosis();
                    assessment
                }
            };
            if result.is_some() && presence == Presence::Absent {
                presence = Presence::NotNeeded;
            }
            (presence, observation)
        } else {
            (Presence::Unreadable("the executor has not been allowed the object".to_owned()), recalled())
        };
        let contest = slot.contest.complaint(Instant::now()).map(|(complaint, lapses)| {
            self.alarm.at(lapses);
            complaint
        });
        let applied = match applied {
            _ if is_complete && self.previous.is_applied(self.work.generation) => Applied::Yes,
            Some(Applied::Yes) if order.frozen && !order.is_read_only() => {
                let is_settled =
                    slot.settled.as_ref().is_some_and(|settled| settled.content == order.content());
                self.frozen_verdict(&order, is_settled, has_finished)
            }
            applied => applied?,
        };
        let completes = order.can_complete() && !is_complete;
        Some(Finding { observation, completes, contest, ..Finding::new(meta, applied, presence) })
    }

    pub(super) fn order(&self, position: usize, target: &Target) -> Order<'a> {
        let id = target.id();
        let manifest = &self.spec.manifests[position];
        let reported = self.previous.of(&self.placed[position].meta);
        let may_delete = !self.spec.orphans(&id);
        let retention = Retention::of(&target.kind.group, &target.kind.name, &manifest.directives);
        Order {
            work: self.work,
            manifest,
            settings: self.spec.settings(&id),
            executor: self.spec.executor.as_ref(),
            may_delete,
            goes_with_work: may_delete && (retention == Retention::Delete || self.spec.deletes_data()),
            takes_ownership: self.spec.take_ownership && may_delete,
            reported: reported
                .and_then(|status| status.conditions.current(APPLIED, self.work.generation))
                .is_some_and(|applied| applied.is_true() && applied.reason != status::DEFERRED),
            frozen: false,
            run: None,
            awaits_webhooks: self.has_webhooks,
        }
    }

    /// Whether every manifest has a finding, and each passes the test.
    pub(super) fn all_findings(&self, test: impl Fn(&Finding) -> bool) -> bool {
        self.findings.values().all(|finding| finding.as_ref().is_some_and(&test))
    }

    /// The record's entries, with what this reconcile has found.
    pub(super) fn entries(&self) -> Entries {
        let mut entries = self.record.entries.clone();
        for (target, uid) in &self.found {
            match uid {
                Some(uid) => entries.insert(target.id(), target.entry(uid)),
                None => entries.remove(&target.id()),
            };
        }
        entries
    }
}
