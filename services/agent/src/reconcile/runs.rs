//! Runs a Job or a hook once, and records its result before its object can be deleted.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;
use windrose_api::work::{Directives, Hook, UpdateStrategyType};

use super::Reconciler;
use super::backoff::RequeueTimer;
use super::failure::ApplyError;
use super::object_state::{ApplyEffect, ObjectState};
use super::span::traced;
use super::task::ApplyTask;
use crate::applied_work::AppliedWork;
use crate::cluster::{LiveObject, Result, TrackedObject};
use crate::content::{Owner, holds_data};
use crate::json;
use crate::lifecycle::{RESULT_FINALIZER, Run, RunAction, RunState, has_result_finalizer, is_runnable};
use crate::status::{self, ObjectHealth};

impl ObjectState {
    pub(super) async fn sync_run(
        &mut self,
        reconciler: &Reconciler,
        task: &ApplyTask<'_>,
        run: &Run,
        applied_work: &mut Arc<AppliedWork>,
        requeue: &mut RequeueTimer,
        started: Instant,
    ) -> std::result::Result<ApplyEffect, ApplyError> {
        let kind = self.tracked.target.kind.clone();
        let object = self.record_result(reconciler, run, |id| id == Some(&run.id), applied_work).await?;
        let belongs_to_app = |object: &Value| {
            task.marks(applied_work.owner.marks_on(object).owned).owned
                || Directives::of_manifest(object).hook.is_some()
        };
        let may_delete = object.as_ref().is_some_and(belongs_to_app) && !holds_data(&kind);
        let live = object.as_ref().map(|object| (object, RunState::of(&kind, object)));
        let creates_only = task.settings.strategy() == UpdateStrategyType::CreateOnly;
        let action = match run.action(live, &applied_work.finished_runs, may_delete) {
            RunAction::Recreate if creates_only && !run.is_hook => RunAction::Keep,
            action => action,
        };
        if action == RunAction::Keep {
            self.sync_marks(reconciler, task, applied_work).await?;
            return Ok(ApplyEffect::None);
        }
        let recreate = action == RunAction::Recreate;
        let effect = self.sync_content(reconciler, task, recreate, applied_work, requeue, started).await?;
        // An adopted Job may have ended long ago, and under some strategies it never gets the run's id.
        self.record_result(reconciler, run, |id| id.is_none_or(|id| id == run.id), applied_work).await?;
        Ok(effect)
    }

    /// Deletes the object of a hook that is not due, if its delete policy says so or it will never finish.
    /// Returns the object's uid if it stays.
    pub(super) async fn clean_up_hook(
        &mut self,
        reconciler: &Reconciler,
        owner: &Owner,
        hook: &Hook,
        may_be_in_use: bool,
    ) -> Result<Option<String>> {
        self.end_diagnosis();
        let Some(live) = release_job(reconciler, &self.tracked).await? else { return Ok(None) };
        let target = &self.tracked.target;
        let object = live.parse(&target.kind)?;
        let should_delete = match RunState::of(&target.kind, &object) {
            _ if Run::id_of(&object).is_none() || !object["metadata"]["deletionTimestamp"].is_null() => false,
            // The object existed before the hook of the same name.
            _ if !owner.marks_on(&object).owned => false,
            // A later operation has superseded the hook.
            RunState::Pending if is_runnable(&target.kind.group, &target.kind.name) => true,
            RunState::Pending => hook.delete_on_success && !may_be_in_use && !holds_data(&target.kind),
            RunState::Running => false,
            RunState::Succeeded => hook.delete_on_success && !may_be_in_use,
            RunState::Failed => hook.delete_on_failure,
        };
        if !should_delete {
            return Ok(Some(live.uid.clone()));
        }
        let deleted = traced("delete", target, reconciler.api.delete(target, live.preconditions())).await;
        self.tracked.invalidate();
        deleted?;
        Ok(self.tracked.read().await?.map(|live| live.uid.clone()))
    }

    /// Whether a pod of the object was running when the object was last seen.
    pub(super) fn is_running(&self) -> bool {
        let kind = &self.tracked.target.kind;
        let object = self.tracked.last_seen().and_then(|live| live.parse(kind).ok());
        object.is_some_and(|object| RunState::of(kind, &object) == RunState::Running)
    }

    /// If the run's object has ended, records the result and then removes the result finalizer. Returns the object as
    /// it is now.
    async fn record_result(
        &mut self,
        reconciler: &Reconciler,
        run: &Run,
        matches_run_id: impl Fn(Option<&str>) -> bool,
        applied_work: &mut Arc<AppliedWork>,
    ) -> Result<Option<Value>> {
        let kind = self.tracked.target.kind.clone();
        // Someone may have deleted the object as it finished.
        let last_seen = self.tracked.last_seen();
        let live = self.tracked.read().await?;
        let exists = live.is_some();
        let Some(object) = live.or(last_seen).map(|live| live.parse(&kind)).transpose()? else {
            return Ok(None);
        };
        let state = RunState::of(&kind, &object);
        if state.has_ended()
            && matches_run_id(Run::id_of(&object))
            && !run.has_recorded(&object, &applied_work.finished_runs)
        {
            let cause = if state == RunState::Failed {
                Some(self.failure_cause(reconciler, &object).await)
            } else {
                None
            };
            let mut finished = applied_work.finished_runs.clone();
            run.record(&mut finished, &object, cause);
            reconciler.applied_works.save_finished_runs(applied_work, &finished).await?;
        }
        let is_over = state.has_ended() || !object["metadata"]["deletionTimestamp"].is_null();
        if exists && is_over && has_result_finalizer(&object) {
            remove_result_finalizer(reconciler, &self.tracked, &object).await?;
            return self.tracked.read().await?.map(|live| live.parse(&kind)).transpose();
        }
        Ok(exists.then_some(object))
    }

    /// Why the object has failed. Call it while its pods still exist.
    async fn failure_cause(&mut self, reconciler: &Reconciler, object: &Value) -> String {
        let assessment = status::assess(&self.tracked.target.kind, object, true, Timestamp::now());
        let health = match assessment {
            Some(assessment) => self.diagnose(reconciler, assessment, &mut RequeueTimer::default()).await,
            None => ObjectHealth::Healthy,
        };
        match health {
            ObjectHealth::Degraded(text) => {
                text.trim_start_matches("it failed").trim_start_matches(": ").to_owned()
            }
            _ => json::text(&object["status"]["message"]).to_owned(),
        }
    }
}

/// Removes a Job's result finalizer without recording a result. Returns the object as it is afterwards.
pub(super) async fn release_job(
    reconciler: &Reconciler,
    tracked: &TrackedObject,
) -> Result<Option<Arc<LiveObject>>> {
    let live = tracked.read().await?;
    if let Some(live) = live.as_ref().filter(|_| tracked.target.kind.group_kind() == ("batch", "Job")) {
        let object = live.parse(&tracked.target.kind)?;
        if has_result_finalizer(&object) {
            remove_result_finalizer(reconciler, tracked, &object).await?;
            return tracked.read().await;
        }
    }
    Ok(live)
}

/// The write is conditional on the resource version of `object`, so no result is missed.
async fn remove_result_finalizer(
    reconciler: &Reconciler,
    tracked: &TrackedObject,
    object: &Value,
) -> Result<()> {
    let metadata = &object["metadata"];
    let others: Vec<_> =
        json::items(&metadata["finalizers"]).iter().filter(|name| *name != RESULT_FINALIZER).collect();
    let preconditions = (json::text(&metadata["uid"]), json::text(&metadata["resourceVersion"]));
    let written = reconciler
        .api
        .merge(&tracked.target, preconditions, json!({"metadata": {"finalizers": others}}))
        .await;
    // The response has the object even if removing the finalizer has completed its deletion.
    tracked.invalidate();
    written.map(drop)
}
