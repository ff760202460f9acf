//! What the agent remembers about one object of one work.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::backoff::{RepairBackoff, RequeueTimer};
use super::diagnose::RelatedWatches;
use super::failure::{ApplyError, ApplyFailure};
use super::sync::LastSync;
use super::task::{ApplyTask, hash_of};
use super::{Reconciler, evaluate};
use crate::applied_work::AppliedWork;
use crate::cluster::{Error, LiveObject, TrackedObject};
use crate::content::InvalidManifest;
use crate::executor::{AccessDecision, ObjectAccess, PERMISSION_TTL};
use crate::status::{ApplyState, ObjectPresence, Observation};

/// A write that fails with a conflict is recomputed and retried at once, up to this many attempts in all.
const ATTEMPTS: usize = 3;

/// The in-memory state of one object of a work, kept between reconciles.
pub(super) struct ObjectState {
    pub(super) tracked: TrackedObject,
    pub(super) observation: Observation,
    pub(super) repair_backoff: RepairBackoff,
    pub(super) last_sync: Option<LastSync>,
    /// When the agent last created or changed the object.
    pub(super) written_at: Option<Instant>,
    /// Kept while the object is not healthy.
    pub(super) related: Option<Box<RelatedWatches>>,
    /// The work's generation and the object's version that the observation is of.
    observed: Option<(i64, String)>,
    /// The last failure, with the work's generation and the authorizer's epoch. A change of either resets the backoff.
    failure: Option<((i64, u64), ApplyFailure)>,
    /// A hash of what the executor was allowed, and when.
    permission: Option<(u64, Instant)>,
}

/// What applying a manifest did to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ApplyEffect {
    None,
    Created,
    Updated,
}

impl ObjectState {
    pub(super) fn new(tracked: TrackedObject, observation: Observation) -> Self {
        let repair_backoff = RepairBackoff::default();
        Self {
            tracked,
            observation,
            repair_backoff,
            last_sync: None,
            written_at: None,
            related: None,
            observed: None,
            failure: None,
            permission: None,
        }
    }

    /// Applies the task, unless it is backing off. The result is `None` while an error may still be transient.
    pub(super) async fn apply(
        &mut self,
        reconciler: &Reconciler,
        task: &ApplyTask<'_>,
        applied_work: &mut Arc<AppliedWork>,
        requeue: &mut RequeueTimer,
    ) -> (Option<ApplyState>, ApplyEffect) {
        let versions = (task.work.generation, task.executor.map_or(0, |_| reconciler.authorizer.epoch()));
        let last_failure = match self
            .failure
            .take()
            .filter(|(failed_versions, _)| *failed_versions == versions)
        {
            Some((_, waiting)) if !waiting.is_due(Instant::now()) => waiting,
            earlier => match self.try_apply(reconciler, task, applied_work, requeue).await {
                Ok(effect) => {
                    if effect != ApplyEffect::None {
                        self.written_at = Some(Instant::now());
                    }
                    return (Some(ApplyState::Yes), effect);
                }
                Err(error) => {
                    if earlier.is_none() {
                        tracing::warn!(object = %self.tracked.target, %error, "cannot apply the manifest");
                    }
                    ApplyFailure::new(error, earlier.as_ref().map(|(_, failure)| failure), Instant::now())
                }
            },
        };
        let now = Instant::now();
        if let Some(time) = last_failure.requeue_at(now) {
            requeue.at(time);
        }
        let was_applied = self
            .last_sync
            .as_ref()
            .map_or(task.is_reported_applied, |last_sync| last_sync.content_hash == task.content_hash());
        let applied = last_failure.applied(was_applied, now);
        self.failure = Some((versions, last_failure));
        (applied, ApplyEffect::None)
    }

    /// Whether the object is left to another work, or to whoever has set its password.
    pub(super) fn is_in_conflict(&self) -> bool {
        self.failure.as_ref().is_some_and(|(_, failure)| failure.is_conflict())
    }

    /// Whether the object's state may be reported. Status feedback would otherwise reveal what the executor may not
    /// read.
    pub(super) fn is_authorized(&self, task: &ApplyTask<'_>) -> bool {
        task.executor.is_none() || self.permission.is_some()
    }

    /// Makes sure that the executor was authorized for this task no longer ago than `max_age`.
    pub(super) async fn authorize(
        &mut self,
        reconciler: &Reconciler,
        task: &ApplyTask<'_>,
        max_age: Duration,
    ) -> Result<(), ApplyError> {
        let Some(executor) = task.executor else { return Ok(()) };
        let access = ObjectAccess { only_reads: task.is_read_only(), deletes: task.may_delete };
        let request_hash = hash_of((
            executor.account(),
            &executor.grant,
            task.content_hash(),
            access,
            reconciler.authorizer.epoch(),
        ));
        if self.permission.is_some_and(|(allowed_hash, allowed_at)| {
            allowed_hash == request_hash && allowed_at.elapsed() <= max_age
        }) {
            return Ok(());
        }
        self.permission = None;
        let body = task.manifest.parse().ok().filter(|_| !task.is_read_only());
        match reconciler
            .authorizer
            .check(&reconciler.discovery, executor, &self.tracked.target, access, body)
            .await?
        {
            AccessDecision::Allowed => self.permission = Some((request_hash, Instant::now())),
            AccessDecision::Denied(cause) => return Err(ApplyError::Denied(cause)),
        }
        Ok(())
    }

    /// Brings the observation up to date. Returns the object's uid too, if it exists.
    pub(super) async fn observe(
        &mut self,
        reconciler: &Reconciler,
        task: &ApplyTask<'_>,
    ) -> (ObjectPresence, Option<String>) {
        // A Job that is deleted as it finishes is gone by the time it is read.
        let last_seen = self.tracked.last_seen();
        let (presence, live) = match self.tracked.read().await {
            Ok(Some(live)) => (ObjectPresence::Present, Some(live)),
            Ok(None) => (ObjectPresence::Absent, None),
            Err(error) => {
                reconciler.discovery.invalidate_on(&error, &self.tracked.target.kind);
                (ObjectPresence::Unreadable(error.to_string()), None)
            }
        };
        self.observation.limit_to(task.settings.rules.map(Arc::as_ref));
        if let Some(latest) = live.clone().or(last_seen)
            && let Err(error) = self.update_observation(reconciler, task, latest).await
        {
            return (ObjectPresence::Unreadable(error.to_string()), None);
        }
        (presence, live.map(|live| live.uid.clone()))
    }

    /// Whether the object exists. Its status is not evaluated.
    pub(super) async fn presence(&mut self) -> ObjectPresence {
        self.end_diagnosis();
        match self.tracked.read().await {
            Ok(Some(_)) => ObjectPresence::Present,
            Ok(None) => ObjectPresence::Absent,
            Err(error) => ObjectPresence::Unreadable(error.to_string()),
        }
    }

    async fn update_observation(
        &mut self,
        reconciler: &Reconciler,
        task: &ApplyTask<'_>,
        live: Arc<LiveObject>,
    ) -> Result<(), Error> {
        let observed = Some((task.work.generation, live.version.clone()));
        let now = Timestamp::now();
        let expires = self.observation.assessment.as_ref().and_then(|assessment| assessment.expires);
        if self.observed != observed || expires.is_some_and(|time| time <= now) {
            let kind = self.tracked.target.kind.clone();
            let raw_limit = reconciler.raw_feedback_limit;
            let feedback = task.settings.feedback.cloned();
            let rules = task.settings.rules.cloned();
            let has_expressions = feedback.as_ref().is_some_and(|feedback| feedback.has_expressions())
                || rules.as_ref().is_some_and(|rules| rules.has_expressions());
            let observe = move || {
                let feedback = (feedback.as_deref(), raw_limit);
                live.parse(&kind)
                    .map(|object| Observation::new(&kind, &object, feedback, rules.as_deref(), now))
            };
            self.observation = evaluate(has_expressions, observe).await??;
            self.observed = observed;
        }
        Ok(())
    }

    async fn try_apply(
        &mut self,
        reconciler: &Reconciler,
        task: &ApplyTask<'_>,
        applied_work: &mut Arc<AppliedWork>,
        requeue: &mut RequeueTimer,
    ) -> Result<ApplyEffect, ApplyError> {
        let started = Instant::now();
        self.authorize(reconciler, task, PERMISSION_TTL).await?;
        if let Some(cause) = task.settings.rules.and_then(|rules| rules.validation_error()) {
            return Err(InvalidManifest::Manifest(cause).into());
        }
        for _ in 0..ATTEMPTS {
            let outcome = match &task.run {
                _ if task.is_finished || task.is_read_only() => self
                    .sync_marks(reconciler, task, applied_work)
                    .await
                    .map(|()| ApplyEffect::None)
                    .map_err(ApplyError::from),
                Some(run) => self.sync_run(reconciler, task, run, applied_work, requeue, started).await,
                None => self.sync_content(reconciler, task, false, applied_work, requeue, started).await,
            };
            match outcome {
                Err(ApplyError::Cluster(error)) if error.is_stale() => {}
                Err(ApplyError::Cluster(error)) if error.is_webhook_failure() && task.awaits_webhooks => {
                    return Err(ApplyError::WebhookStarting(error));
                }
                Err(ApplyError::Cluster(error)) => {
                    reconciler.discovery.invalidate_on(&error, &self.tracked.target.kind);
                    return Err(error.into());
                }
                outcome => return outcome,
            }
        }
        Err(Error::Conflict.into())
    }
}
