//! The requests that change an object. The object is listed in the inventory before each.

use std::sync::Arc;

use serde_json::Value;

use super::Reconciler;
use super::failure::{ApplyError, RecreateBlocker};
use super::runs::release_job;
use super::span::traced;
use super::task::ApplyTask;
use crate::applied_work::AppliedWork;
use crate::cluster::{Error, LiveObject, Result, TargetObject, TrackedObject, WriteMode};
use crate::content::{DesiredObject, ManifestChange, OwnershipMarks, holds_data, is_recreatable};
use crate::executor::{AccessDecision, ObjectAccess};
use crate::lifecycle::RunState;

type WriteResult = std::result::Result<Arc<LiveObject>, ApplyError>;

/// Sends the writes for one object.
pub(super) struct ObjectWriter<'a> {
    pub(super) reconciler: &'a Reconciler,
    pub(super) task: &'a ApplyTask<'a>,
    pub(super) applied_work: &'a mut Arc<AppliedWork>,
    pub(super) tracked: &'a TrackedObject,
    pub(super) marks: OwnershipMarks<'a>,
}

impl ObjectWriter<'_> {
    pub(super) async fn create(&mut self, desired: &DesiredObject) -> Result<Arc<LiveObject>> {
        let api = &self.reconciler.api;
        let target = &self.tracked.target;
        let body = desired.create_body(self.marks);
        match desired.server_side() {
            Some(settings) => {
                self.send("create", "", api.apply(target, &body, settings, WriteMode::Write)).await
            }
            None => self.send("create", "", api.create(target, &body, WriteMode::Write)).await,
        }
    }

    pub(super) async fn mark(&mut self, live: &LiveObject, object: &Value) -> Result<Arc<LiveObject>> {
        let api = &self.reconciler.api;
        let target = &self.tracked.target;
        self.send("mark", &live.uid, api.merge(target, live.preconditions(), self.marks.patch(object))).await
    }

    /// Restores the declared fields and leaves the others.
    pub(super) async fn repair(
        &mut self,
        desired: &DesiredObject,
        live: &LiveObject,
        object: &Value,
    ) -> WriteResult {
        let request =
            repair(self.reconciler, &self.tracked.target, desired, object, self.marks, WriteMode::Write);
        match self.send("repair", &live.uid, request).await {
            Err(refusal) => self.recover(refusal, desired, live, object).await,
            Ok(repaired) => Ok(repaired),
        }
    }

    /// Whether a repair would change a declared field, by a dry run. The server may only have normalized a value.
    pub(super) async fn would_repair(&self, desired: &DesiredObject, object: &Value) -> bool {
        let target = &self.tracked.target;
        let dry_run = repair(self.reconciler, target, desired, object, self.marks, WriteMode::DryRun).await;
        let dry_run = dry_run.and_then(|live| live.parse(&target.kind));
        !dry_run.is_ok_and(|stored| desired.fingerprint(&stored) == desired.fingerprint(object))
    }

    pub(super) async fn update(
        &mut self,
        desired: &DesiredObject,
        change: ManifestChange,
        live: &LiveObject,
        object: &Value,
    ) -> WriteResult {
        let api = &self.reconciler.api;
        let target = &self.tracked.target;
        let updated = match desired.server_side() {
            Some(settings) => {
                let body = desired.apply_body(object, self.marks);
                self.send("update", &live.uid, api.apply(target, &body, settings, WriteMode::Write)).await
            }
            None => {
                let body = desired.update_body(object, change, self.marks);
                self.send("update", &live.uid, api.replace(target, &body, WriteMode::Write)).await
            }
        };
        match updated {
            Err(refusal) => self.recover(refusal, desired, live, object).await,
            Ok(updated) => Ok(updated),
        }
    }

    /// Deletes the object and creates it again, if the server would accept the new one.
    pub(super) async fn recreate(&mut self, desired: &DesiredObject, object: &Value) -> WriteResult {
        let api = &self.reconciler.api;
        let target = &self.tracked.target;
        let is_deleting =
            || ApplyError::Waiting("waits for the deletion of the object that it replaces".to_owned());
        if !object["metadata"]["deletionTimestamp"].is_null() {
            return Err(is_deleting());
        }
        let is_run = self.task.run.is_some();
        if is_run
            && RunState::of(&target.kind, object) == RunState::Running
            && !self.task.manifest.directives.allow_replace
        {
            return Err(ApplyError::Waiting("waits for its earlier run to end".to_owned()));
        }
        if let Some(executor) = self.task.executor.filter(|_| !self.task.may_delete)
            && let AccessDecision::Denied(cause) = self
                .reconciler
                .authorizer
                .check(
                    &self.reconciler.discovery,
                    executor,
                    target,
                    ObjectAccess { only_reads: false, deletes: true },
                    None,
                )
                .await?
        {
            return Err(ApplyError::Denied(cause));
        }
        let keeps_content = !is_run && desired.server_side().is_none() && is_recreatable(&target.kind);
        let body = if keeps_content {
            desired.recreate_body(object, self.marks)
        } else {
            desired.create_body(self.marks)
        };
        // The server validates the object before it checks whether the name is taken.
        match api.create(target, &body, WriteMode::DryRun).await {
            Ok(_) | Err(Error::AlreadyExists) => {}
            Err(error) => return Err(error.into()),
        }
        let live = release_job(self.reconciler, self.tracked).await?;
        let live = live.filter(|live| object["metadata"]["uid"] == live.uid).ok_or(Error::Conflict)?;
        self.reconciler.detach_claims(self.tracked, &live, object).await?;
        tracing::info!(object = %target, "deleting and creating again");
        let request = async {
            api.delete(target, live.preconditions()).await?;
            match desired.server_side() {
                // A server-side apply would patch the old object, if a finalizer still keeps it.
                Some(_) => Err(Error::NotFound),
                None => api.create(target, &body, WriteMode::Write).await,
            }
        };
        match self.send("recreate", "", request).await {
            Err(Error::AlreadyExists) => Err(is_deleting()),
            created => Ok(created?),
        }
    }

    /// Recreates or overwrites the object, where that can help, after the server has refused a change in place.
    async fn recover(
        &mut self,
        refusal: Error,
        desired: &DesiredObject,
        live: &LiveObject,
        object: &Value,
    ) -> WriteResult {
        let api = &self.reconciler.api;
        let target = &self.tracked.target;
        match &refusal {
            Error::Refused { immutable: Some(field), .. } => match self.recreate_blocker(desired) {
                None => self.recreate(desired, object).await,
                Some(reason) => Err(ApplyError::Immutable(desired.immutable_fields(field, object), reason)),
            },
            Error::Refused { code: 422, .. } if desired.server_side().is_none() => {
                let body = desired.overwrite_body(object, self.marks);
                match self.send("update", &live.uid, api.replace(target, &body, WriteMode::Write)).await {
                    Err(Error::Refused { .. }) => Err(refusal.into()),
                    overwritten => Ok(overwritten?),
                }
            }
            _ => Err(refusal.into()),
        }
    }

    fn recreate_blocker(&self, desired: &DesiredObject) -> Option<RecreateBlocker> {
        let kind = &self.tracked.target.kind;
        // A server-side apply could not carry over the keys that others have added.
        let would_lose_keys = desired.server_side().is_some() && kind.group.is_empty();
        let loses_nothing =
            (self.task.run.is_some() && kind.name == "Job") || (is_recreatable(kind) && !would_lose_keys);
        if holds_data(kind) && !self.task.is_deleted_with_work {
            Some(RecreateBlocker::HoldsData)
        } else if !self.marks.state.owned {
            Some(RecreateBlocker::NotOwned)
        } else {
            (!loses_nothing && !self.task.manifest.directives.allow_replace)
                .then_some(RecreateBlocker::NotAllowed)
        }
    }

    async fn send(
        &mut self,
        verb: &str,
        uid: &str,
        request: impl Future<Output = Result<Arc<LiveObject>>>,
    ) -> Result<Arc<LiveObject>> {
        self.reconciler.applied_works.ensure_listed(self.applied_work, &self.tracked.target, uid).await?;
        traced(verb, &self.tracked.target, self.tracked.write(request)).await
    }
}

async fn repair(
    reconciler: &Reconciler,
    target: &TargetObject,
    desired: &DesiredObject,
    object: &Value,
    marks: OwnershipMarks<'_>,
    mode: WriteMode,
) -> Result<Arc<LiveObject>> {
    match desired.server_side() {
        Some(settings) => {
            reconciler.api.apply(target, &desired.apply_body(object, marks), settings, mode).await
        }
        None => reconciler.api.replace(target, &desired.repair_body(object, marks), mode).await,
    }
}
