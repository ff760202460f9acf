//! The events for one agent, of one data type.
//!
//! A feed is pulled. Each time, it compares what is on offer with what the agent has, so a reader that
//! falls behind skips the versions in between.

mod check;
mod plan;
mod span;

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

use self::check::checked;
use self::plan::{Doubt, Form, Ledger, Plan, Step};
use crate::lines::{Line, Plug};
use crate::source::{Content, Source};

pub(crate) struct Feed {
    /// `None` where there are only answers.
    source: Option<Arc<dyn Source>>,
    source_id: Arc<str>,
    plug: Plug,
    ledger: Ledger,
    steps: std::vec::IntoIter<Step>,
    /// A task, so that it outlasts each heartbeat, and a reader that stalls keeps no turn at the store.
    check: Option<AbortOnDropHandle<Plan>>,
}

impl Feed {
    pub(crate) fn new(source: Option<Arc<dyn Source>>, source_id: &str, plug: Plug) -> Self {
        let mut known = source.as_ref().map(|source| source.offers(&plug.line.cluster)).unwrap_or_default();
        // Open Cluster Management's agent may subscribe after its request was signed, and its resync then fails.
        if plug.line.data == DataType::SigningRequests {
            known.clear();
            plug.line.news.notify_one();
        }
        let ledger = Ledger::assuming(&known);
        let steps = Vec::new().into_iter();
        Self { source, source_id: source_id.into(), plug, ledger, steps, check: None }
    }

    pub(crate) fn line(&self) -> &Arc<Line> {
        &self.plug.line
    }

    /// Cancelling it loses nothing.
    pub(crate) async fn next(&mut self) -> Event {
        loop {
            if let Some(answer) = self.plug.line.mail.lock().answers.pop_front() {
                return answer;
            }
            while let Some(step) = self.steps.next() {
                if let Some(event) = self.event(step) {
                    return event;
                }
            }
            self.steps = Vec::new().into_iter();
            if let Some(check) = &mut self.check {
                let plan = check.await;
                self.check = None;
                match plan.map_err(JoinError::try_into_panic) {
                    Ok(plan) => self.follow(plan),
                    // The stream ends, so that the agent asks again.
                    Err(Ok(panic)) => resume_unwind(panic),
                    Err(Err(_shutting_down)) => {}
                }
                // Whatever woke the check has not been looked at.
                self.plug.line.news.notify_one();
            } else {
                self.plug.line.news.notified().await;
                self.plan();
            }
        }
    }

    fn plan(&mut self) {
        let (Some(source), line) = (&self.source, &self.plug.line) else { return };
        let resync = line.mail.lock().resync.take();
        let misses_status = std::mem::take(&mut line.mail.lock().misses_status);
        let plan = self.ledger.plan(&source.offers(&line.cluster), resync.as_ref(), misses_status);
        if plan.doubt == Doubt::None {
            return self.follow(plan);
        }
        let ledger = self.ledger.clone();
        let plan_for = move |offers: &[_]| ledger.plan(offers, resync.as_ref(), misses_status);
        let check = tokio::spawn(checked(plan.doubt, source.clone(), line.clone(), plan_for));
        self.check = Some(AbortOnDropHandle::new(check));
    }

    fn follow(&mut self, plan: Plan) {
        if let Some(source) = &self.source {
            plan.unclaimed.iter().for_each(|offer| source.claim(&self.plug.line.cluster, offer));
        }
        (self.ledger, self.steps) = (plan.ledger, plan.steps.into_iter());
    }

    fn event(&self, step: Step) -> Option<Event> {
        let source = &self.source_id;
        let Line { cluster, data, .. } = &*self.plug.line;
        Some(match step {
            Step::Send { offer, action, form, is_new } => {
                let work = match &offer.content {
                    Content::Object(json) => return Some(self.object_event(json, action)),
                    Content::Work(work) => Ok(Delivery::clone(work)),
                    Content::Planned(render) => render(),
                };
                let unrendered = |error: &String| {
                    tracing::error!(%cluster, work = %offer.name, error, "cannot render a work");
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
            // No status has an empty hash.
            Step::AskStatus { uids } => {
                StatusResync::new(uids.iter().map(|it| (it.to_string(), String::new())))
                    .event(source, cluster)
            }
            Step::End { ticket } => resync::end(*data, source, cluster, &ticket),
        })
    }

    fn object_event(&self, json: &RawValue, action: Action) -> Event {
        let Line { cluster, data, .. } = &*self.plug.line;
        let mut object: Value = serde_json::from_str(json.get()).unwrap_or_default();
        if *data == DataType::BetaAddons {
            // It fails only for another kind or version than the ones that are fixed here.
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
