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
use windrose_cloudevents::work::{Delivery, Presence};
use windrose_cloudevents::{Action, DataType, Event, object};

use self::plan::{Doubt, Form, Ledger, Plan, Step};
use self::verify::checked;
use crate::source::{Content, Source};
use crate::subscriptions::{Line, Plug};

/// Produces the events that bring one agent up to date with a [`Source`].
pub(crate) struct Feed {
    /// `None` for a stream that carries only responses to the agent's requests.
    source: Option<Arc<dyn Source>>,
    source_id: Arc<str>,
    plug: Plug,
    ledger: Ledger,
    steps: std::vec::IntoIter<Step>,
    /// The running check of a plan against the API server. It is a task so that it outlasts each heartbeat, and so
    /// that a subscriber that stalls occupies no concurrency slot for live reads.
    check: Option<AbortOnDropHandle<Plan>>,
}

impl Feed {
    pub(crate) fn new(source: Option<Arc<dyn Source>>, source_id: &str, guard: Plug) -> Self {
        let mut known =
            source.as_ref().map(|source| source.list_cached(&guard.line.cluster)).unwrap_or_default();
        // Open Cluster Management's agent may subscribe after its request was signed, and its resync then fails.
        if guard.line.data == DataType::SigningRequests {
            known.clear();
            guard.line.news.notify_one();
        }
        let agent = Ledger::assuming(&known);
        let steps = Vec::new().into_iter();
        Self { source, source_id: source_id.into(), plug: guard, ledger: agent, steps, check: None }
    }

    pub(crate) fn line(&self) -> &Arc<Line> {
        &self.plug.line
    }

    /// Waits for the next event. Cancel safe.
    pub(crate) async fn next(&mut self) -> Event {
        loop {
            if let Some(response) = self.plug.line.mail.lock().answers.pop_front() {
                return response;
            }
            while let Some(step) = self.steps.next() {
                if let Some(event) = self.event(step) {
                    return event;
                }
            }
            self.steps = Vec::new().into_iter();
            if let Some(verification) = &mut self.check {
                let plan = verification.await;
                self.check = None;
                match plan.map_err(JoinError::try_into_panic) {
                    Ok(plan) => self.follow(plan),
                    // The stream ends, so that the agent asks again.
                    Err(Ok(panic)) => resume_unwind(panic),
                    Err(Err(_shutting_down)) => {}
                }
                // The verification may have consumed a notification, so plan again.
                self.plug.line.news.notify_one();
            } else {
                self.plug.line.news.notified().await;
                self.plan();
            }
        }
    }

    fn plan(&mut self) {
        let (Some(source), subscription) = (&self.source, &self.plug.line) else { return };
        let resync = subscription.mail.lock().resync.take();
        let status_lost = std::mem::take(&mut subscription.mail.lock().misses_status);
        let plan = self.ledger.plan(&source.list_cached(&subscription.cluster), resync.as_ref(), status_lost);
        if plan.doubt == Doubt::None {
            return self.follow(plan);
        }
        let agent = self.ledger.clone();
        let plan_for = move |objects: &[_]| agent.plan(objects, resync.as_ref(), status_lost);
        let verification = tokio::spawn(checked(plan.doubt, source.clone(), subscription.clone(), plan_for));
        self.check = Some(AbortOnDropHandle::new(verification));
    }

    fn follow(&mut self, plan: Plan) {
        if let Some(source) = &self.source {
            plan.unclaimed.iter().for_each(|desired| source.prepare(&self.plug.line.cluster, desired));
        }
        (self.ledger, self.steps) = (plan.ledger, plan.steps.into_iter());
    }

    fn event(&self, step: Step) -> Option<Event> {
        let source = &self.source_id;
        let Line { cluster, data, .. } = &*self.plug.line;
        Some(match step {
            Step::Send { offer: desired, action, form, is_new } => {
                let work = match &desired.content {
                    Content::Object(json) => return Some(self.object_event(json, action)),
                    Content::Work(work) => Ok(Delivery::clone(work)),
                    Content::Planned(render) => render(),
                };
                let unrendered = |error: &String| {
                    tracing::error!(%cluster, work = %desired.name, error, "cannot render a work");
                };
                let mut work = shaped(work.inspect_err(unrendered).ok()?, form);
                if is_new {
                    span::mark(&mut work, cluster, source);
                }
                work.event(action, source, cluster)
            }
            Step::Remove { uid, name, version, action } if *data == DataType::Works => {
                Delivery::vanished(&uid, name.as_deref(), version).event(action, source, cluster)
            }
            Step::Remove { uid, action, .. } => object::removal(data.spec(action), source, cluster, &uid),
            // No status has an empty hash, so the agent sends each of these again.
            Step::AskStatus { uids } => {
                StatusResync::new(uids.iter().map(|uid| (uid.to_string(), String::new())))
                    .event(source, cluster)
            }
            Step::End { ticket } => resync::end(*data, source, cluster, &ticket),
        })
    }

    fn object_event(&self, json: &RawValue, action: Action) -> Event {
        let Line { cluster, data, .. } = &*self.plug.line;
        let mut object: Value = serde_json::from_str(json.get()).unwrap_or_default();
        if *data == DataType::BetaAddons {
            // Conversion fails only for other kinds or versions than the fixed ones here.
            object = convert(object, BETA).unwrap_or_default();
        }
        object::event(data.spec(action), &self.source_id, cluster, &object)
    }
}

fn shaped(mut work: Delivery, form: Form) -> Delivery {
    work.status = work.status.filter(|_| form == Form::WithStatus);
    if form == Form::BeforeDeletion {
        (work.presence, work.generation) = (Presence::Live, work.generation - 1);
        (work.metadata.deletion_timestamp, work.metadata.deletion_grace_period_seconds) = (None, None);
    }
    work
}

#[cfg(test)]
mod tests;
