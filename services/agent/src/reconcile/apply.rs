//! One reconcile of a work that is not being deleted: apply each manifest, prune, and report.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::Instrument;
use windrose_api::condition::Condition;
use windrose_api::work::{APPLIED, ManifestWorkStatus, Retention};

use super::backoff::RequeueTimer;
use super::completion::Completion;
use super::object_state::ObjectState;
use super::remove::PendingRemoval;
use super::resolve::ResolvedManifest;
use super::span::{ApplySpan, ChangeCounts};
use super::task::ApplyTask;
use super::{Reconciler, WorkKey, WorkState};
use crate::applied_work::{AppliedWork, Inventory};
use crate::cluster::{Error, Result, TargetObject};
use crate::lifecycle::Run;
use crate::status::{
    self, ApplyState, ManifestResult, ObjectHealth, ObjectPresence, Observation, PreviousStatus,
};
use crate::work::{Manifest, Work, WorkSpec};

/// The state of one reconcile of a work. Manifests are named by their positions in its spec.
pub(super) struct ApplyContext<'a> {
    pub(super) reconciler: &'a Reconciler,
    pub(super) work: &'a Work,
    pub(super) spec: &'a WorkSpec,
    pub(super) previous: PreviousStatus<'a>,
    pub(super) resolved: &'a [ResolvedManifest],
    pub(super) work_state: &'a mut WorkState,
    pub(super) requeue: &'a mut RequeueTimer,
    pub(super) applied_work: Arc<AppliedWork>,
    /// The work's retry counter. A Job or a hook that failed at another count runs again.
    pub(super) retry: i64,
    pub(super) can_complete: bool,
    pub(super) completion: Completion,
    /// `None` for a manifest that has neither been applied nor definitely failed. No status is reported then.
    pub(super) results: BTreeMap<usize, Option<ManifestResult>>,
    /// Each object that was read, with its uid, or `None` if it does not exist.
    pub(super) observed_uids: Vec<(&'a TargetObject, Option<String>)>,
    pub(super) counts: ChangeCounts,
    has_webhooks: bool,
}

impl Reconciler {
    pub(super) async fn apply(
        &self,
        work: &Work,
        spec: &WorkSpec,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Result<()> {
        let previous = self.hub.last_report(work);
        let span = ApplySpan::start(&self.cluster_name, work, spec, &previous);
        let result =
            self.apply_manifests(work, spec, &previous, work_state, requeue).instrument(span.inner()).await;
        let (status, counts) = result.inspect_err(|error| span.fail(error))?;
        if let Some(status) = span.finish(status, &counts) {
            // Saved before the report, so that what the hub shows as complete is never run again.
            let saved = self.applied_works.save_delivered_work(work, &status).await;
            self.hub.report(work, if status == *previous { previous } else { Arc::new(status) });
            saved?;
        }
        Ok(())
    }

    /// Returns no status while some manifest has neither been applied nor definitely failed.
    async fn apply_manifests(
        &self,
        work: &Work,
        spec: &WorkSpec,
        previous: &ManifestWorkStatus,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Result<(Option<ManifestWorkStatus>, ChangeCounts)> {
        let previous = PreviousStatus::new(previous);
        let resolved = self.resolve_manifests(spec, work.generation, work_state, requeue).await;
        // A hook enters the inventory only when it runs.
        let is_hook = |manifest: &Manifest| manifest.hook().is_some() && work.runs_hooks(spec);
        let objects = spec.manifests.iter().zip(&resolved).filter(|(manifest, _)| !is_hook(manifest));
        let targets = objects.filter_map(|(_, resolved)| resolved.target.as_ref().ok());
        let is_new = |target: &&TargetObject| {
            !work_state.objects.contains_key(&target.id()) && !spec.only_reads(&target.id())
        };
        let planned: Vec<_> = targets.filter(is_new).filter(|_| !previous.is_complete()).collect();
        let applied_work = self.applied_works.ensure(work, &planned).await.inspect_err(|error| {
            if matches!(error, Error::Refused { .. } | Error::KindNotServed) {
                self.report_failure(work, &format!("cannot write the AppliedManifestWork: {error}"));
            }
        })?;
        ApplyContext::new(self, (work, spec), previous, &resolved, applied_work, work_state, requeue)
            .run()
            .await
    }
}

impl<'a> ApplyContext<'a> {
    pub(super) fn new(
        reconciler: &'a Reconciler,
        (work, spec): (&'a Work, &'a WorkSpec),
        previous: PreviousStatus<'a>,
        resolved: &'a [ResolvedManifest],
        applied_work: Arc<AppliedWork>,
        work_state: &'a mut WorkState,
        requeue: &'a mut RequeueTimer,
    ) -> Self {
        Self {
            reconciler,
            work,
            spec,
            previous,
            resolved,
            work_state,
            requeue,
            applied_work,
            retry: spec.retry,
            can_complete: spec.can_complete(),
            completion: Completion::default(),
            results: BTreeMap::new(),
            observed_uids: Vec::new(),
            counts: ChangeCounts::default(),
            has_webhooks: spec.has_webhooks(),
        }
    }

    async fn run(mut self) -> Result<(Option<ManifestWorkStatus>, ChangeCounts)> {
        self.track_objects(|_| true).await;
        self.completion = self.find_completion().await;
        let mut runs = HashSet::new();
        match self.operation().await? {
            Some(operation) => runs.extend(self.run_stages(operation).await?),
            None => self.apply_in_order(&self.spec.apply_order()).await,
        }
        let applied_manifests = self.can_complete.then(|| self.update_applied_manifests());
        let mut inventory = self.inventory();
        let prune_pending = if self.completion.is_complete { None } else { self.prune(&mut inventory).await };

        runs.extend((0..self.resolved.len()).filter_map(|position| Some(self.job_run(position)?.id)));
        let mut finished_runs = self.applied_work.finished_runs.clone();
        finished_runs.retain(|id, _| runs.contains(id));
        let applied_works = &self.reconciler.applied_works;
        let mut applied_work =
            applied_works.save_inventory_after_apply(self.applied_work, &inventory, self.work).await?;
        applied_works.save_applied_manifests(&mut applied_work, applied_manifests).await?;
        applied_works.save_finished_runs(&mut applied_work, &finished_runs).await?;

        // What comes from `spec.lifecycle` is reported only while it needs attention.
        self.results.retain(|position, result| {
            *position < self.spec.workload_len || !result.as_ref().is_some_and(ManifestResult::is_ready)
        });
        let report = |results| {
            status::report(&self.previous, self.work.generation, results, prune_pending, Timestamp::now())
        };
        Ok((self.results.into_values().collect::<Option<Vec<_>>>().map(report), self.counts))
    }

    /// Tracks the objects of the manifests that are `wanted`. The other tracked objects become pending removals.
    pub(super) async fn track_objects(&mut self, wanted: impl Fn(&Manifest) -> bool) {
        let mut old = std::mem::take(&mut self.work_state.objects);
        let key = WorkKey::Work(self.work.name.clone());
        self.work_state.objects = HashMap::with_capacity(self.resolved.len());
        let manifests = self.spec.manifests.iter().zip(self.resolved);
        for (_, ResolvedManifest { meta, target }) in manifests.filter(|(manifest, _)| wanted(manifest)) {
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
                    let tracked = self.reconciler.tracker.track(target, by_name, &key).await;
                    ObjectState::new(tracked, Observation::from_status(self.previous.of(meta)))
                }
            };
            self.work_state.pending_removals.remove(&id);
            self.work_state.objects.insert(id, object_state);
        }
        self.work_state.pending_removals.extend(
            old.into_iter().map(|(id, object_state)| (id, PendingRemoval::new(object_state.tracked))),
        );
    }

    /// The run of a Job's manifest, unless a `Complete` rule says when it has ended.
    pub(super) fn job_run(&self, position: usize) -> Option<Run> {
        let manifest = &self.spec.manifests[position];
        let is_job = (&*manifest.identity.group, &*manifest.identity.kind) == ("batch", "Job");
        let task = self.resolved[position]
            .target
            .as_ref()
            .ok()
            .filter(|_| is_job)
            .map(|target| self.task(position, target));
        let is_exempt = task.is_some_and(|task| task.can_complete() || task.is_read_only());
        (is_job && !is_exempt).then(|| Run::of_job(manifest, self.retry))
    }

    /// Applies one manifest, and observes its object. `None` while an error may still be transient.
    pub(super) async fn apply_manifest(
        &mut self,
        position: usize,
        run: Option<Run>,
    ) -> Option<ManifestResult> {
        // While earlier manifests were written, a Job may have finished and been cleaned up.
        let has_finished =
            self.completion.finished.contains(&position) || self.has_finished(position).await == Some(true);
        let is_complete = self.completion.is_complete;
        let ResolvedManifest { meta, target } = &self.resolved[position];
        let recalled = || Observation::from_status(self.previous.of(meta));
        let target = match target {
            Ok(target) => target,
            Err(unresolved) if unresolved.pending => return None,
            Err(unresolved) => {
                let result = ManifestResult::new(
                    meta,
                    ApplyState::Failed(unresolved.cause.clone()),
                    ObjectPresence::Unresolved,
                );
                return Some(ManifestResult { observation: recalled(), ..result });
            }
        };
        let mut task =
            ApplyTask { is_finished: has_finished || is_complete, run, ..self.task(position, target) };
        // What was reported of a hook is about an earlier stage.
        task.is_reported_applied &= !task.run.as_ref().is_some_and(|run| run.is_hook);
        let object_state = self.work_state.objects.get_mut(&target.id())?;
        let (applied, effect) =
            object_state.apply(self.reconciler, &task, &mut self.applied_work, self.requeue).await;
        self.counts.add(effect);

        let (presence, observation) = if object_state.is_authorized(&task) {
            let run_result = task.run.as_ref().and_then(|run| run.result(&self.applied_work.finished_runs));
            let (mut presence, uid) = object_state.observe(self.reconciler, &task).await;
            // An object that is yet to be written stays in the inventory without a uid, and so does one that another
            // work has.
            let is_written = task.is_finished || task.is_read_only() || run_result.is_some();
            if !object_state.is_in_conflict()
                && (uid.is_some() || (presence == ObjectPresence::Absent && is_written))
            {
                self.observed_uids.push((target, uid));
            }
            if !object_state.tracked.is_watched() || matches!(presence, ObjectPresence::Unreadable(_)) {
                self.requeue.within(self.reconciler.sync_interval);
            }
            let mut observation = object_state.observation.clone();
            let assessment = match run_result.map(|finished| finished.failure()) {
                Some(None) => Some(ObjectHealth::Healthy.into()),
                Some(Some(cause)) => Some(ObjectHealth::Degraded(format!("it failed: {cause}")).into()),
                // The health of an object that has yet to be replaced is that of the version before.
                None if matches!(applied, Some(ApplyState::Waiting(_))) => None,
                None => observation.assessment.take(),
            };
            observation.assessment = match assessment {
                Some(assessment) if presence == ObjectPresence::Present => {
                    Some(object_state.diagnose(self.reconciler, assessment, self.requeue).await.into())
                }
                assessment => {
                    object_state.end_diagnosis();
                    assessment
                }
            };
            if run_result.is_some() && presence == ObjectPresence::Absent {
                presence = ObjectPresence::NotNeeded;
            }
            (presence, observation)
        } else {
            (
                ObjectPresence::Unreadable("the executor is not authorized for the object".to_owned()),
                recalled(),
            )
        };
        let repeated_drift =
            object_state.repair_backoff.repeated_drift(Instant::now()).map(|(drift, expires)| {
                self.requeue.at(expires);
                drift
            });
        let applied = match applied {
            _ if is_complete && self.previous.is_applied(self.work.generation) => ApplyState::Yes,
            Some(ApplyState::Yes) if task.is_finished && !task.is_read_only() => {
                let is_synced = object_state
                    .last_sync
                    .as_ref()
                    .is_some_and(|last_sync| last_sync.content_hash == task.content_hash());
                self.applied_when_finished(&task, is_synced, has_finished)
            }
            applied => applied?,
        };
        let has_completion_rule = task.can_complete() && !is_complete;
        Some(ManifestResult {
            observation,
            has_completion_rule,
            repeated_drift,
            ..ManifestResult::new(meta, applied, presence)
        })
    }

    pub(super) fn task(&self, position: usize, target: &TargetObject) -> ApplyTask<'a> {
        let id = target.id();
        let manifest = &self.spec.manifests[position];
        let reported = self.previous.of(&self.resolved[position].meta);
        let may_delete = !self.spec.orphans(&id);
        let retention = Retention::of(&target.kind.group, &target.kind.name, &manifest.directives);
        ApplyTask {
            work: self.work,
            manifest,
            settings: self.spec.settings(&id),
            executor: self.spec.executor.as_ref(),
            may_delete,
            is_deleted_with_work: may_delete && (retention == Retention::Delete || self.spec.deletes_data()),
            takes_ownership: self.spec.take_ownership && may_delete,
            is_reported_applied: reported
                .and_then(|status| status.conditions.current(APPLIED, self.work.generation))
                .is_some_and(Condition::is_true),
            is_finished: false,
            run: None,
            awaits_webhooks: self.has_webhooks,
        }
    }

    /// Whether every manifest has a result, and each passes the test.
    pub(super) fn all_results(&self, test: impl Fn(&ManifestResult) -> bool) -> bool {
        self.results.values().all(|result| result.as_ref().is_some_and(&test))
    }

    /// The inventory, updated with the objects that this reconcile has read.
    pub(super) fn inventory(&self) -> Inventory {
        let mut inventory = self.applied_work.inventory.clone();
        for (target, uid) in &self.observed_uids {
            match uid {
                Some(uid) => inventory.insert(target.id(), target.inventory_entry(uid)),
                None => inventory.remove(&target.id()),
            };
        }
        inventory
    }
}
