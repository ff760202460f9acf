//! What the agent remembers about one object of one work.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::backoff::{Alarm, Contest};
use super::diagnose::RelatedWatches;
use super::failure::{Setback, Trouble};
use super::sync::Settled;
use super::task::{Order, digest};
use super::{Agent, evaluate};
use crate::cluster::{Error, Live, Tracked};
use crate::content::Unusable;
use crate::executor::{PERMISSION_LIFETIME, Usage, Verdict};
use crate::record::Record;
use crate::status::{Applied, Observation, Presence};

/// A write that fails with a conflict is recomputed and retried at once, up to this many attempts in all.
const ATTEMPTS: usize = 3;

/// The in-memory state of one object of a work, kept between reconciles.
pub(super) struct Slot {
    pub(super) tracked: Tracked,
    pub(super) observation: Observation,
    pub(super) contest: Contest,
    pub(super) settled: Option<Settled>,
    /// When the agent last created or changed the object.
    pub(super) written: Option<Instant>,
    /// Kept while the object is not healthy.
    pub(super) related: Option<Box<RelatedWatches>>,
    /// The work's generation and the object's version that the observation is of.
    observed: Option<(i64, String)>,
    /// The last failure, with the work's generation and the authorizer's epoch. A change of either resets the backoff.
    setback: Option<((i64, u64), Setback)>,
    /// A hash of what the executor was allowed, and when.
    permission: Option<(u64, Instant)>,
}

/// What applying a manifest did to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    None,
    Created,
    Updated,
}

impl Slot {
    pub(super) fn new(tracked: Tracked, observation: Observation) -> Self {
        let repair_backoff = Contest::default();
        Self {
            tracked,
            observation,
            contest: repair_backoff,
            settled: None,
            written: None,
            related: None,
            observed: None,
            setback: None,
            permission: None,
        }
    }

    /// Applies the task, unless it is backing off. The result is `None` while an error may still be transient.
    pub(super) async fn converge(
        &mut self,
        reconciler: &Agent,
        task: &Order<'_>,
        applied_work: &mut Arc<Record>,
        requeue: &mut Alarm,
    ) -> (Option<Applied>, Effect) {
        let versions = (task.work.generation, task.executor.map_or(0, |_| reconciler.executors.epoch()));
        let last_failure = match self
            .setback
            .take()
            .filter(|(failed_versions, _)| *failed_versions == versions)
        {
            Some((_, waiting)) if !waiting.is_due(Instant::now()) => waiting,
            earlier => match self.attempt(reconciler, task, applied_work, requeue).await {
                Ok(effect) => {
                    if effect != Effect::None {
                        self.written = Some(Instant::now());
                    }
                    return (Some(Applied::Yes), effect);
                }
                Err(error) => {
                    if earlier.is_none() {
                        tracing::warn!(object = %self.tracked.target, trouble = %error, "cannot apply the manifest");
                    }
                    Setback::new(error, earlier.as_ref().map(|(_, failure)| failure), Instant::now())
                }
            },
        };
        let now = Instant::now();
        if let Some(time) = last_failure.next_look(now) {
            requeue.at(time);
        }
        let was_applied =
            self.settled.as_ref().map_or(task.reported, |last_sync| last_sync.content == task.content());
        let applied = last_failure.verdict(was_applied, now);
        self.setback = Some((versions, last_failure));
        (applied, Effect::None)
    }

    /// Whether another work has the object, with a different manifest.
    pub(super) fn is_in_conflict(&self) -> bool {
        self.setback.as_ref().is_some_and(|(_, failure)| failure.is_conflict())
    }

    /// Whether the object's state may be reported. Status feedback would otherwise reveal what the executor may not
    /// read.
    pub(super) fn is_permitted(&self, task: &Order<'_>) -> bool {
        task.executor.is_none() || self.permission.is_some()
    }

    /// Makes sure that the executor was authorized for this task no longer ago than `max_age`.
    pub(super) async fn permit(
        &mut self,
        reconciler: &Agent,
        task: &Order<'_>,
        max_age: Duration,
    ) -> Result<(), Trouble> {
        let Some(executor) = task.executor else { return Ok(()) };
        let access = Usage { only_reads: task.is_read_only(), deletes: task.may_delete };
        let request_hash = digest((
            executor.account(),
            &executor.grant,
            task.content(),
            access,
            reconciler.executors.epoch(),
        ));
        if self.permission.is_some_and(|(allowed_hash, allowed_at)| {
            allowed_hash == request_hash && allowed_at.elapsed() <= max_age
        }) {
            return Ok(());
        }
        self.permission = None;
        let body = task.manifest.parse().ok().filter(|_| !task.is_read_only());
        match reconciler.executors.check(executor, &self.tracked.target, access, body).await? {
            Verdict::Allowed => self.permission = Some((request_hash, Instant::now())),
            Verdict::Denied(cause) => return Err(Trouble::Denied(cause)),
        }
        Ok(())
    }

    /// Brings the observation up to date. Returns the object's uid too, if it exists.
    pub(super) async fn observe(
        &mut self,
        reconciler: &Agent,
        task: &Order<'_>,
    ) -> (Presence, Option<String>) {
        // A Job that is deleted as it finishes is gone by the time it is read.
        let last_seen = self.tracked.last_seen();
        let (presence, live) = match self.tracked.read().await {
            Ok(Some(live)) => (Presence::Present, Some(live)),
            Ok(None) => (Presence::Absent, None),
            Err(error) => {
                reconciler.discovery.learn_from(&error, &self.tracked.target.kind);
                (Presence::Unreadable(error.to_string()), None)
            }
        };
        self.observation.limit_to(task.settings.rules.map(Arc::as_ref));
        if let Some(latest) = live.clone().or(last_seen)
            && let Err(error) = self.take_in(reconciler, task, latest).await
        {
            return (Presence::Unreadable(error.to_string()), None);
        }
        (presence, live.map(|live| live.uid.clone()))
    }

    /// Whether the object exists. Its status is not evaluated.
    pub(super) async fn presence(&mut self) -> Presence {
        self.end_diagnosis();
        match self.tracked.read().await {
            Ok(Some(_)) => Presence::Present,
            Ok(None) => Presence::Absent,
            Err(error) => Presence::Unreadable(error.to_string()),
        }
    }

    async fn take_in(&mut self, reconciler: &Agent, task: &Order<'_>, live: Arc<Live>) -> Result<(), Error> {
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
            (self.observation, self.observed) = (evaluate(has_expressions, observe).await??, observed);
        }
        Ok(())
    }

    async fn attempt(
        &mut self,
        reconciler: &Agent,
        task: &Order<'_>,
        applied_work: &mut Arc<Record>,
        requeue: &mut Alarm,
    ) -> Result<Effect, Trouble> {
        let started = Instant::now();
        self.permit(reconciler, task, PERMISSION_LIFETIME).await?;
        if let Some(cause) = task.settings.rules.and_then(|rules| rules.defect()) {
            return Err(Unusable::Manifest(cause).into());
        }
        for _ in 0..ATTEMPTS {
            let outcome = match &task.run {
                _ if task.frozen || task.is_read_only() => self
                    .keep_marks(reconciler, task, applied_work)
                    .await
                    .map(|()| Effect::None)
                    .map_err(Trouble::from),
                Some(run) => self.keep_run(reconciler, task, run, applied_work, requeue, started).await,
                None => self.keep_content(reconciler, task, false, applied_work, requeue, started).await,
            };
            match outcome {
                Err(Trouble::Cluster(error)) if error.is_stale() => {}
                Err(Trouble::Cluster(error)) if error.is_webhook_failure() && task.awaits_webhooks => {
                    return Err(Trouble::WebhookStarting(error));
                }
                Err(Trouble::Cluster(error)) => {
                    reconciler.discovery.learn_from(&error, &self.tracked.target.kind);
                    return Err(error.into());
                }
                outcome => return outcome,
            }
        }
        Err(Error::Changed.into())
    }
}
