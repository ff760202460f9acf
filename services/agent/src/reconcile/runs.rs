//! Runs a Job or a hook once, and records how it ended before its object can go.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;
use windrose_api::work::{Directives, Hook, UpdateStrategyType};

use super::Agent;
use super::order::Order;
use super::pace::Alarm;
use super::setback::Trouble;
use super::slot::{Effect, Slot};
use super::span::traced;
use crate::cluster::{Live, Result, Tracked};
use crate::content::{Owner, holds_data};
use crate::json;
use crate::lifecycle::{RESULT_FINALIZER, Run, RunAction, RunState, has_result_finalizer, is_runnable};
use crate::record::Record;
use crate::status::{self, Health};

impl Slot {
    pub(super) async fn keep_run(
        &mut self,
        agent: &Agent,
        order: &Order<'_>,
        run: &Run,
        record: &mut Arc<Record>,
        alarm: &mut Alarm,
        started: Instant,
    ) -> std::result::Result<Effect, Trouble> {
        let kind = self.tracked.target.kind.clone();
        let object = self.conclude(agent, run, |id| id == Some(&run.id), record).await?;
        let is_the_apps = |object: &Value| {
            order.marks(record.owner.marks_on(object).owned).owned
                || Directives::of_manifest(object).hook.is_some()
        };
        let may_delete = object.as_ref().is_some_and(is_the_apps) && !holds_data(&kind);
        let live = object.as_ref().map(|object| (object, RunState::of(&kind, object)));
        let creates_only = order.settings.strategy() == UpdateStrategyType::CreateOnly;
        let action = match run.action(live, &record.finished_runs, may_delete) {
            RunAction::Recreate if creates_only && !run.is_hook => RunAction::Keep,
            action => action,
        };
        if action == RunAction::Keep {
            self.keep_marks(agent, order, record).await?;
            return Ok(Effect::None);
        }
        let recreate = action == RunAction::Recreate;
        let effect = self.keep_content(agent, order, recreate, record, alarm, started).await?;
        // An adopted Job may have ended long ago, and under some strategies it never gets the run's id.
        self.conclude(agent, run, |id| id.is_none_or(|id| id == run.id), record).await?;
        Ok(effect)
    }

    /// Deletes the object of a hook that is not due, if its delete policy says so or it will never finish.
    /// Returns the object's uid if it stays.
    pub(super) async fn clean_up_hook(
        &mut self,
        agent: &Agent,
        owner: &Owner,
        hook: &Hook,
        may_be_in_use: bool,
    ) -> Result<Option<String>> {
        self.end_diagnosis();
        let Some(live) = release_result(agent, &self.tracked).await? else { return Ok(None) };
        let target = &self.tracked.target;
        let object = live.parse(&target.kind)?;
        let is_spent = match RunState::of(&target.kind, &object) {
            _ if Run::id_of(&object).is_none() || !object["metadata"]["deletionTimestamp"].is_null() => false,
            // It was there before the hook of its name.
            _ if !owner.marks_on(&object).owned => false,
            // A later operation has overtaken it.
            RunState::Pending if is_runnable(&target.kind.group, &target.kind.name) => true,
            RunState::Pending => hook.delete_on_success && !may_be_in_use && !holds_data(&target.kind),
            RunState::Running => false,
            RunState::Succeeded => hook.delete_on_success && !may_be_in_use,
            RunState::Failed => hook.delete_on_failure,
        };
        if !is_spent {
            return Ok(Some(live.uid.clone()));
        }
        let deleted = traced("delete", target, agent.api.delete(target, live.guard())).await;
        self.tracked.doubt();
        deleted?;
        Ok(self.tracked.read().await?.map(|live| live.uid.clone()))
    }

    /// Whether a pod of its object was running when it was last seen.
    pub(super) fn is_running(&self) -> bool {
        let kind = &self.tracked.target.kind;
        let object = self.tracked.last_seen().and_then(|live| live.parse(kind).ok());
        object.is_some_and(|object| RunState::of(kind, &object) == RunState::Running)
    }

    /// Records the run's result, if its object has ended, and then lets that go. Returns the object as it is now.
    async fn conclude(
        &mut self,
        agent: &Agent,
        run: &Run,
        is_its_id: impl Fn(Option<&str>) -> bool,
        record: &mut Arc<Record>,
    ) -> Result<Option<Value>> {
        let kind = self.tracked.target.kind.clone();
        // Someone may have deleted it as it finished.
        let last_seen = self.tracked.last_seen();
        let live = self.tracked.read().await?;
        let exists = live.is_some();
        let Some(object) = live.or(last_seen).map(|live| live.parse(&kind)).transpose()? else {
            return Ok(None);
        };
        let state = RunState::of(&kind, &object);
        if state.has_ended()
            && is_its_id(Run::id_of(&object))
            && !run.has_recorded(&object, &record.finished_runs)
        {
            let cause =
                if state == RunState::Failed { Some(self.failure(agent, &object).await) } else { None };
            let mut finished = record.finished_runs.clone();
            run.record(&mut finished, &object, cause);
            agent.records.note_finished_runs(record, &finished).await?;
        }
        let is_over = state.has_ended() || !object["metadata"]["deletionTimestamp"].is_null();
        if exists && is_over && has_result_finalizer(&object) {
            remove_result_finalizer(agent, &self.tracked, &object).await?;
            return self.tracked.read().await?.map(|live| live.parse(&kind)).transpose();
        }
        Ok(exists.then_some(object))
    }

    /// Why the object has failed, while its pods can still say.
    async fn failure(&mut self, agent: &Agent, object: &Value) -> String {
        let assessment = status::assess(&self.tracked.target.kind, object, true, Timestamp::now());
        let health = match assessment {
            Some(assessment) => self.diagnose(agent, assessment, &mut Alarm::default()).await,
            None => Health::Healthy,
        };
        match health {
            Health::Degraded(text) => {
                text.trim_start_matches("it failed").trim_start_matches(": ").to_owned()
            }
            _ => json::text(&object["status"]["message"]).to_owned(),
        }
    }
}

/// Stops waiting for the result of a Job. Returns the object as it is afterwards.
pub(super) async fn release_result(agent: &Agent, tracked: &Tracked) -> Result<Option<Arc<Live>>> {
    let live = tracked.read().await?;
    if let Some(live) = live.as_ref().filter(|_| tracked.target.kind.pair() == ("batch", "Job")) {
        let object = live.parse(&tracked.target.kind)?;
        if has_result_finalizer(&object) {
            remove_result_finalizer(agent, tracked, &object).await?;
            return tracked.read().await;
        }
    }
    Ok(live)
}

/// The write is conditional on the version of `object`, so no result slips past.
async fn remove_result_finalizer(agent: &Agent, tracked: &Tracked, object: &Value) -> Result<()> {
    let metadata = &object["metadata"];
    let others: Vec<_> =
        json::items(&metadata["finalizers"]).iter().filter(|name| *name != RESULT_FINALIZER).collect();
    let guard = (json::text(&metadata["uid"]), json::text(&metadata["resourceVersion"]));
    let written = agent.api.merge(&tracked.target, guard, json!({"metadata": {"finalizers": others}})).await;
    // The answer shows the object even if this has let it go.
    tracked.doubt();
    written.map(drop)
}
