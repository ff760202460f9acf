//! What the agent remembers about one object of one work.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::diagnose::RelatedWatches;
use super::keep::Settled;
use super::order::{Order, digest};
use super::pace::{Alarm, Contest};
use super::setback::{Setback, Trouble};
use super::{Agent, evaluate};
use crate::cluster::{Error, Live, Tracked};
use crate::content::Unusable;
use crate::executor::{PERMISSION_LIFETIME, Usage, Verdict};
use crate::record::Record;
use crate::status::{Applied, Observation, Presence};

/// A write that lost a race is decided anew at once, up to this many times in all.
const ATTEMPTS: usize = 3;

pub(super) struct Slot {
    pub(super) tracked: Tracked,
    pub(super) observation: Observation,
    pub(super) contest: Contest,
    pub(super) settled: Option<Settled>,
    /// When the agent last created or changed the object.
    pub(super) written: Option<Instant>,
    /// Held while the object is not healthy.
    pub(super) related: Option<Box<RelatedWatches>>,
    /// The work's generation and the object's version that the observation is of.
    observed: Option<(i64, String)>,
    /// With the work's generation and the executors' epoch. A change of either ends the wait.
    setback: Option<((i64, u64), Setback)>,
    /// A digest of what the executor was allowed, and when.
    permission: Option<(u64, Instant)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    None,
    Created,
    Updated,
}

impl Slot {
    pub(super) fn new(tracked: Tracked, observation: Observation) -> Self {
        let contest = Contest::default();
        Self {
            tracked,
            observation,
            contest,
            settled: None,
            written: None,
            related: None,
            observed: None,
            setback: None,
            permission: None,
        }
    }

    /// Carries out the order. It is neither applied nor failed while there is trouble that may pass.
    pub(super) async fn converge(
        &mut self,
        agent: &Agent,
        order: &Order<'_>,
        record: &mut Arc<Record>,
        alarm: &mut Alarm,
    ) -> (Option<Applied>, Effect) {
        let circumstances = (order.work.generation, order.executor.map_or(0, |_| agent.executors.epoch()));
        let setback = match self.setback.take().filter(|(under, _)| *under == circumstances) {
            Some((_, waiting)) if !waiting.is_due(Instant::now()) => waiting,
            earlier => match self.attempt(agent, order, record, alarm).await {
                Ok(effect) => {
                    if effect != Effect::None {
                        self.written = Some(Instant::now());
                    }
                    return (Some(Applied::Yes), effect);
                }
                Err(trouble) => {
                    if earlier.is_none() {
                        tracing::warn!(object = %self.tracked.target, %trouble, "cannot apply");
                    }
                    Setback::new(trouble, earlier.as_ref().map(|(_, it)| it), Instant::now())
                }
            },
        };
        let now = Instant::now();
        if let Some(time) = setback.next_look(now) {
            alarm.at(time);
        }
        let was_applied = self.settled.as_ref().map_or(order.reported, |it| it.content == order.content());
        let verdict = setback.verdict(was_applied, now);
        self.setback = Some((circumstances, setback));
        (verdict, Effect::None)
    }

    /// Whether another work has the object, with a different manifest.
    pub(super) fn is_in_conflict(&self) -> bool {
        self.setback.as_ref().is_some_and(|(_, setback)| setback.is_conflict())
    }

    /// Whether the work may be told about the object. Feedback would otherwise read past the executor.
    pub(super) fn is_permitted(&self, order: &Order<'_>) -> bool {
        order.executor.is_none() || self.permission.is_some()
    }

    /// Makes sure that the executor was allowed this order no longer ago than `max_age`.
    pub(super) async fn permit(
        &mut self,
        agent: &Agent,
        order: &Order<'_>,
        max_age: Duration,
    ) -> Result<(), Trouble> {
        let Some(executor) = order.executor else { return Ok(()) };
        let usage = Usage { only_reads: order.is_read_only(), deletes: order.may_delete };
        let asked =
            digest((executor.account(), &executor.grant, order.content(), usage, agent.executors.epoch()));
        if self.permission.is_some_and(|(allowed, at)| allowed == asked && at.elapsed() <= max_age) {
            return Ok(());
        }
        self.permission = None;
        let body = order.manifest.parse().ok().filter(|_| !order.is_read_only());
        match agent.executors.check(executor, &self.tracked.target, usage, body).await? {
            Verdict::Allowed => self.permission = Some((asked, Instant::now())),
            Verdict::Denied(cause) => return Err(Trouble::Denied(cause)),
        }
        Ok(())
    }

    /// Brings the observation up to date. Returns the object's uid too, if it exists.
    pub(super) async fn observe(&mut self, agent: &Agent, order: &Order<'_>) -> (Presence, Option<String>) {
        // A Job that is deleted as it finishes is gone by the time it is read.
        let last_seen = self.tracked.last_seen();
        let (presence, live) = match self.tracked.read().await {
            Ok(Some(live)) => (Presence::Present, Some(live)),
            Ok(None) => (Presence::Absent, None),
            Err(error) => {
                agent.discovery.learn_from(&error, &self.tracked.target.kind);
                (Presence::Unreadable(error.to_string()), None)
            }
        };
        self.observation.limit_to(order.settings.rules.map(Arc::as_ref));
        if let Some(latest) = live.clone().or(last_seen)
            && let Err(error) = self.take_in(agent, order, latest).await
        {
            return (Presence::Unreadable(error.to_string()), None);
        }
        (presence, live.map(|live| live.uid.clone()))
    }

    /// Whether the object exists. Nothing else of it is looked at.
    pub(super) async fn presence(&mut self) -> Presence {
        self.end_diagnosis();
        match self.tracked.read().await {
            Ok(Some(_)) => Presence::Present,
            Ok(None) => Presence::Absent,
            Err(error) => Presence::Unreadable(error.to_string()),
        }
    }

    async fn take_in(&mut self, agent: &Agent, order: &Order<'_>, live: Arc<Live>) -> Result<(), Error> {
        let observed = Some((order.work.generation, live.version.clone()));
        let now = Timestamp::now();
        let expires = self.observation.assessment.as_ref().and_then(|assessment| assessment.expires);
        if self.observed != observed || expires.is_some_and(|time| time <= now) {
            let kind = self.tracked.target.kind.clone();
            let raw_limit = agent.raw_feedback_limit;
            let feedback = order.settings.feedback.cloned();
            let rules = order.settings.rules.cloned();
            let has_expressions = feedback.as_ref().is_some_and(|it| it.has_expressions())
                || rules.as_ref().is_some_and(|it| it.has_expressions());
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
        agent: &Agent,
        order: &Order<'_>,
        record: &mut Arc<Record>,
        alarm: &mut Alarm,
    ) -> Result<Effect, Trouble> {
        let started = Instant::now();
        self.permit(agent, order, PERMISSION_LIFETIME).await?;
        if let Some(defect) = order.settings.rules.and_then(|rules| rules.defect()) {
            return Err(Unusable::Manifest(defect).into());
        }
        for _ in 0..ATTEMPTS {
            let outcome = match &order.run {
                _ if order.frozen || order.is_read_only() => {
                    self.keep_marks(agent, order, record).await.map(|()| Effect::None).map_err(Trouble::from)
                }
                Some(run) => self.keep_run(agent, order, run, record, alarm, started).await,
                None => self.keep_content(agent, order, false, record, alarm, started).await,
            };
            match outcome {
                Err(Trouble::Cluster(error)) if error.is_stale() => {}
                Err(Trouble::Cluster(error)) if error.is_webhook_failure() && order.awaits_webhooks => {
                    return Err(Trouble::WebhookStarting(error));
                }
                Err(Trouble::Cluster(error)) => {
                    agent.discovery.learn_from(&error, &self.tracked.target.kind);
                    return Err(error.into());
                }
                outcome => return outcome,
            }
        }
        Err(Error::Changed.into())
    }
}
