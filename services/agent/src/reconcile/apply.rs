//! One reconcile of a work that is not being deleted: apply each manifest, prune, and report.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::Instrument;
use windrose_api::work::{APPLIED, ManifestWorkStatus, Retention};

use super::backoff::Alarm;
use super::completion::Completion;
use super::object_state::{Effect, Slot};
use super::remove::Leaving;
use super::resolve::Placed;
use super::span::{ApplySpan, Tally};
use super::task::Order;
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
    /// `None` for a manifest that has neither been applied nor definitely failed. No status is reported then.
    pub(super) findings: BTreeMap<usize, Option<Finding>>,
    /// Each object that was read, with its uid, or `None` if it does not exist.
    pub(super) found: Vec<(&'a Target, Option<String>)>,
    pub(super) tally: Tally,
    has_webhooks: bool,
}

impl Agent {
    pub(super) async fn apply(
        &self,
        work: &Work,
        spec: &Spec,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> Result<()> {
        let previous = self.hub.last_report(work);
        let span = ApplySpan::start(&self.cluster_name, work, spec, &previous);
        let result = self.pass(work, spec, &previous, work_state, requeue).instrument(span.inner()).await;
        let (status, counts) = result.inspect_err(|error| span.fail(error))?;
        if let Some(status) = span.finish(status, &counts) {
            // Saved before the report, so that what the hub shows as complete is never run again.
            let saved = self.records.note(work, &status).await;
            self.hub.report(work, if status == *previous { previous } else { Arc::new(status) });
            saved?;
        }
        Ok(())
    }

    /// Returns no status while some manifest has neither been applied nor definitely failed.
    async fn pass(
        &self,
        work: &Work,
        spec: &Spec,
        previous: &ManifestWorkStatus,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> Result<(Option<ManifestWorkStatus>, Tally)> {
        let previous = Previous::new(previous);
        let resolved = self.place(spec, work.generation, work_state, requeue).await;
        // A hook enters the inventory only when it runs.
        let is_hook = |manifest: &Manifest| manifest.hook().is_some() && work.runs_hooks(spec);
        let objects = spec.manifests.iter().zip(&resolved).filter(|(manifest, _)| !is_hook(manifest));
        let targets = objects.filter_map(|(_, resolved)| resolved.target.as_ref().ok());
        let is_new =
            |target: &&Target| !work_state.slots.contains_key(&target.id()) && !spec.only_reads(&target.id());
        let planned: Vec<_> = targets.filter(is_new).filter(|_| !previous.is_complete()).collect();
        let applied_work = self.records.open(work, &planned).await.inspect_err(|error| {
            if matches!(error, Error::Refused { .. } | Error::Unserved) {
                self.report_failure(work, &format!("cannot write the AppliedManifestWork: {error}"));
            }
        })?;
        Pass::new(self, (work, spec), previous, &resolved, applied_work, work_state, requeue).run().await
    }
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        reconciler: &'a Agent,
        (work, spec): (&'a Work, &'a Spec),
        previous: Previous<'a>,
        resolved: &'a [Placed],
        applied_work: Arc<Record>,
        work_state: &'a mut Memory,
        requeue: &'a mut Alarm,
    ) -> Self {
        Self {
            agent: reconciler,
            work,
            spec,
            previous,
            placed: resolved,
            memory: work_state,
            alarm: requeue,
            record: applied_work,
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
                    let result = match awaits_last_part {
                        true => self.converge_or_defer(position).await,
                        false => self.converge(position, self.job_run(position)).await,
                    };
                    self.findings.insert(position, result);
                }
                self.finish_part().await?;
            }
        }
        let applied_manifests = self.can_complete.then(|| self.settle_given());
        let mut inventory = self.entries();
        let prune_pending = if self.completion.is_complete { None } else { self.prune(&mut inventory).await };

        runs.extend((0..self.placed.len()).filter_map(|position| Some(self.job_run(position)?.id)));
        let mut finished_runs = self.record.finished_runs.clone();
        finished_runs.retain(|id, _| runs.contains(id));
        let applied_works = &self.agent.records;
        let mut applied_work = applied_works.save_applied(self.record, &inventory, self.work).await?;
        applied_works.note_given(&mut applied_work, applied_manifests).await?;
        applied_works.note_finished_runs(&mut applied_work, &finished_runs).await?;

        // What comes from `spec.lifecycle` is reported only while it needs attention.
        self.findings.retain(|position, result| {
            *position < self.spec.workload_len || !result.as_ref().is_some_and(Finding::is_ready)
        });
        let report = |results| {
            status::report(&self.previous, self.work.generation, results, prune_pending, Timestamp::now())
        };
        Ok((self.findings.into_values().collect::<Option<Vec<_>>>().map(report), self.tally))
    }

    /// Tracks the objects of the manifests that are `wanted`. The other tracked objects become pending removals.
    pub(super) async fn assign_slots(&mut self, wanted: impl Fn(&Manifest) -> bool) {
        let mut old = std::mem::take(&mut self.memory.slots);
        let key = Subject::Work(self.work.name.clone());
        self.memory.slots = HashMap::with_capacity(self.placed.len());
        let manifests = self.spec.manifests.iter().zip(self.placed);
        for (_, Placed { meta, target }) in manifests.filter(|(manifest, _)| wanted(manifest)) {
            let Ok(target) = target else { continue };
            let id = target.id();
            let by_name = self.spec.only_reads(&id);
            let object_state = match old.remove(&id) {
                Some(object_state)
                    if object_state.tracked.target == *target
                        && object_state.tracked.is_by_name() == by_name =>
                {
                    object_state
                }
                _outdated => {
                    let tracked = self.agent.tracker.track(target, by_name, &key).await;
                    Slot::new(tracked, Observation::recall(self.previous.of(meta)))
                }
            };
            self.memory.leaving.remove(&id);
            self.memory.slots.insert(id, object_state);
        }
        self.memory
            .leaving
            .extend(old.into_iter().map(|(id, object_state)| (id, Leaving::new(object_state.tracked))));
    }

    /// The run of a Job's manifest, unless a `Complete` rule says when it has ended.
    pub(super) fn job_run(&self, position: usize) -> Option<Run> {
        let manifest = &self.spec.manifests[position];
        let is_job = (&*manifest.identity.group, &*manifest.identity.kind) == ("batch", "Job");
        let task = self.placed[position]
            .target
            .as_ref()
            .ok()
            .filter(|_| is_job)
            .map(|target| self.order(position, target));
        let is_exempt = task.is_some_and(|task| task.can_complete() || task.is_read_only());
        (is_job && !is_exempt).then(|| Run::of_job(manifest, self.retry))
    }

    /// Applies one manifest, and observes its object. `None` while an error may still be transient.
    pub(super) async fn converge(&mut self, position: usize, run: Option<Run>) -> Option<Finding> {
        // While earlier manifests were written, a Job may have finished and been cleaned up.
        let has_finished =
            self.completion.finished.contains(&position) || self.has_finished(position).await == Some(true);
        let is_complete = self.completion.is_complete;
        let Placed { meta, target } = &self.placed[position];
        let recalled = || Observation::recall(self.previous.of(meta));
        let target = match target {
            Ok(target) => target,
            Err(unresolved) if unresolved.pending => return None,
            Err(unresolved) => {
                let result =
                    Finding::new(meta, Applied::Failed(unresolved.cause.clone()), Presence::Unplaced);
                return Some(Finding { observation: recalled(), ..result });
            }
        };
        let mut task = Order { frozen: has_finished || is_complete, run, ..self.order(position, target) };
        // What was reported of a hook is about an earlier stage.
        task.reported &= !task.run.as_ref().is_some_and(|run| run.is_hook);
        let object_state = self.memory.slots.get_mut(&target.id())?;
        let (applied, effect) = object_state.converge(self.agent, &task, &mut self.record, self.alarm).await;
        self.tally.created += i64::from(effect == Effect::Created);
        self.tally.updated += i64::from(effect == Effect::Updated);

        let (presence, observation) = if object_state.is_permitted(&task) {
            let run_result = task.run.as_ref().and_then(|run| run.result(&self.record.finished_runs));
            let (mut presence, uid) = object_state.observe(self.agent, &task).await;
            // An object that is yet to be written stays in the inventory without a uid, and so does one that another
            // work has.
            let is_written = task.frozen || task.is_read_only() || run_result.is_some();
            if !object_state.is_in_conflict()
                && (uid.is_some() || (presence == Presence::Absent && is_written))
            {
                self.found.push((target, uid));
            }
            if !object_state.tracked.is_watched() || matches!(presence, Presence::Unreadable(_)) {
                self.alarm.within(self.agent.sync_interval);
            }
            let mut observation = object_state.observation.clone();
            let assessment = match run_result.map(|finished| finished.failure()) {
                Some(None) => Some(Health::Healthy.into()),
                Some(Some(cause)) => Some(Health::Degraded(format!("it failed: {cause}")).into()),
                // The health of an object that has yet to be replaced is that of the version before.
                None if matches!(applied, Some(Applied::Waiting(_))) => None,
                None => observation.assessment.take(),
            };
            observation.assessment = match assessment {
                Some(assessment) if presence == Presence::Present => {
                    Some(object_state.diagnose(self.agent, assessment, self.alarm).await.into())
                }
                assessment => {
                    object_state.end_diagnosis();
                    assessment
                }
            };
            if run_result.is_some() && presence == Presence::Absent {
                presence = Presence::NotNeeded;
            }
            (presence, observation)
        } else {
            (Presence::Unreadable("the executor is not authorized for the object".to_owned()), recalled())
        };
        let repeated_drift = object_state.contest.complaint(Instant::now()).map(|(drift, expires)| {
            self.alarm.at(expires);
            drift
        });
        let applied = match applied {
            _ if is_complete && self.previous.is_applied(self.work.generation) => Applied::Yes,
            Some(Applied::Yes) if task.frozen && !task.is_read_only() => {
                let is_synced = object_state
                    .settled
                    .as_ref()
                    .is_some_and(|last_sync| last_sync.content == task.content());
                self.frozen_verdict(&task, is_synced, has_finished)
            }
            applied => applied?,
        };
        let has_completion_rule = task.can_complete() && !is_complete;
        Some(Finding {
            observation,
            completes: has_completion_rule,
            contest: repeated_drift,
            ..Finding::new(meta, applied, presence)
        })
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

    /// Whether every manifest has a result, and each passes the test.
    pub(super) fn all_findings(&self, test: impl Fn(&Finding) -> bool) -> bool {
        self.findings.values().all(|result| result.as_ref().is_some_and(&test))
    }

    /// The inventory, updated with the objects that this reconcile has read.
    pub(super) fn entries(&self) -> Entries {
        let mut inventory = self.record.inventory.clone();
        for (target, uid) in &self.found {
            match uid {
                Some(uid) => inventory.insert(target.id(), target.entry(uid)),
                None => inventory.remove(&target.id()),
            };
        }
        inventory
    }
}
