//! The events for one agent, of one data type.
//!
//! A feed is pulled by its subscriber. Each time, it compares the desired objects with what the agent has, so a
//! subscriber that falls behind skips the versions in between.

mod plan;
mod span;
mod verify;

use std::panic::resume_unwind;
use std::sync::Arc;

use serde_json::Value;
use serde_json::value::RawValue;
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;
use windrose_api::addon::{BETA, convert};
use windrose_cloudevents::resync::{self, StatusResync};
use windrose_cloudevents::work::{Delivery, WorkPresence};
use windrose_cloudevents::{Action, DataType, Event, object};

use self::plan::{AgentInventory, SendPlan, SendStep, VerifyScope, WorkForm};
use self::verify::verified_plan;
use crate::source::{Payload, Source};
use crate::subscriptions::{Subscription, SubscriptionGuard};

/// Produces the events that bring one agent up to date with a [`Source`].
pub(crate) struct Feed {
    /// `None` for a stream that carries only responses to the agent's requests.
    source: Option<Arc<dyn Source>>,
    source_id: Arc<str>,
    guard: SubscriptionGuard,
    agent: AgentInventory,
    steps: std::vec::IntoIter<SendStep>,
    /// The running check of a plan against the API server. It is a task so that it outlasts each heartbeat, and so
    /// that a subscriber that stalls occupies no concurrency slot for live reads.
    verification: Option<AbortOnDropHandle<SendPlan>>,
}

impl Feed {
    pub(crate) fn new(source: Option<Arc<dyn Source>>, source_id: &str, guard: SubscriptionGuard) -> Self {
        let mut known =
            source.as_ref().map(|source| source.list_cached(&guard.subscription.cluster)).unwrap_or_default();
        // Open Cluster Management's agent may subscribe after its request was signed, and its resync then fails.
        if guard.subscription.data == DataType::SigningRequests {
            known.clear();
            guard.subscription.changed.notify_one();
        }
        let agent = AgentInventory::assuming(&known);
        let steps = Vec::new().into_iter();
        Self { source, source_id: source_id.into(), guard, agent, steps, verification: None }
    }

    pub(crate) fn subscription(&self) -> &Arc<Subscription> {
        &self.guard.subscription
    }

    /// Whether the agent is known to be Windrose's.
    pub(crate) fn is_for_windrose(&self) -> bool {
        self.agent.is_windrose
    }

    /// Waits for the next event. Cancel safe.
    pub(crate) async fn next(&mut self) -> Event {
        loop {
            if let Some(response) = self.guard.subscription.mailbox.lock().responses.pop_front() {
                return response;
            }
            while let Some(step) = self.steps.next() {
                if let Some(event) = self.event(step) {
                    return event;
                }
            }
            self.steps = Vec::new().into_iter();
            if let Some(verification) = &mut self.verification {
                let plan = verification.await;
                self.verification = None;
                match plan.map_err(JoinError::try_into_panic) {
                    Ok(plan) => self.adopt_plan(plan),
                    // The stream ends, so that the agent asks again.
                    Err(Ok(panic)) => resume_unwind(panic),
                    Err(Err(_shutting_down)) => {}
                }
                // The verification may have consumed a notification, so plan again.
                self.guard.subscription.changed.notify_one();
            } else {
                self.guard.subscription.changed.notified().await;
                self.replan();
            }
        }
    }

    fn replan(&mut self) {
        let (Some(source), subscription) = (&self.source, &self.guard.subscription) else { return };
        let resync = subscription.mailbox.lock().resync.take();
        let status_lost = std::mem::take(&mut subscription.mailbox.lock().status_lost);
        let plan = self.agent.plan(&source.list_cached(&subscription.cluster), resync.as_ref(), status_lost);
        if plan.verify == VerifyScope::None {
            return self.adopt_plan(plan);
        }
        let agent = self.agent.clone();
        let plan_for = move |objects: &[_]| agent.plan(objects, resync.as_ref(), status_lost);
        let verification =
            tokio::spawn(verified_plan(plan.verify, source.clone(), subscription.clone(), plan_for));
        self.verification = Some(AbortOnDropHandle::new(verification));
    }

    fn adopt_plan(&mut self, plan: SendPlan) {
        if let Some(source) = &self.source {
            plan.withheld
                .iter()
                .for_each(|desired| source.prepare(&self.guard.subscription.cluster, desired));
        }
        self.agent = plan.agent;
        self.steps = plan.steps.into_iter();
    }

    fn event(&self, step: SendStep) -> Option<Event> {
        let source = &self.source_id;
        let Subscription { cluster, data, .. } = &*self.guard.subscription;
        Some(match step {
            SendStep::Send { desired, action, form, is_new } => {
                let work = match &desired.payload {
                    Payload::Object(json) => return Some(self.object_event(json, action)),
                    Payload::Work(work) => Ok(Delivery::clone(work)),
                    Payload::Planned(render) => render(),
                };
                let unrendered = |error: &String| {
                    tracing::error!(%cluster, work = %desired.name, error, "cannot render a work");
                };
                let mut work = in_form(work.inspect_err(unrendered).ok()?, form);
                if is_new {
                    span::record_send(&mut work, cluster, source);
                }
                resync::with_change_hash(work.event(action, source, cluster), desired.change_hash)
            }
            SendStep::Remove { uid, name, version, action } if *data == DataType::Works => {
                Delivery::vanished(&uid, name.as_deref(), version).event(action, source, cluster)
            }
            SendStep::Remove { uid, action, .. } => object::removal(data.spec(action), source, cluster, &uid),
            SendStep::RequestStatus { uids } => {
                StatusResync::for_works(uids.iter().map(ToString::to_string)).event(source, cluster)
            }
            SendStep::End { request_id } => resync::end(*data, source, cluster, &request_id),
        })
    }

    fn object_event(&self, json: &RawValue, action: Action) -> Event {
        let Subscription { cluster, data, .. } = &*self.guard.subscription;
        let mut object: Value = serde_json::from_str(json.get()).unwrap_or_default();
        if *data == DataType::BetaAddons {
            // Conversion fails only for other kinds or versions than the fixed ones here.
            object = convert(object, BETA).unwrap_or_default();
        }
        object::event(data.spec(action), &self.source_id, cluster, &object)
    }
}

fn in_form(mut work: Delivery, form: WorkForm) -> Delivery {
    work.status = work.status.filter(|_| form == WorkForm::WithStatus);
    if form == WorkForm::BeforeDeletion {
        work.presence = WorkPresence::Live;
        work.generation -= 1;
        work.metadata.deletion_timestamp = None;
        work.metadata.deletion_grace_period_seconds = None;
    }
    work
}

#[cfg(test)]
mod tests;
