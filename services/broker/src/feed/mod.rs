//! The events for one agent, of one data type.
//!
//! A feed is pulled. Each time, it compares what is on offer with what the agent has, so a reader that
//! falls behind skips the versions in between.

mod plan;
mod span;

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};
use windrose_api::addon::{BETA, convert};
use windrose_cloudevents::resync::{self, SpecResync, StatusResync};
use windrose_cloudevents::work::{Delivery, Presence};
use windrose_cloudevents::{Action, DataType, Event, object};
use windrose_controller::Backoff;

use self::plan::{Doubt, Form, Ledger, Step, has_caught_up};
use crate::lines::{Line, Plug};
use crate::source::{Content, Offer, Source};

/// How long memory gets to catch up with one read of the store.
const CATCHING_UP: Backoff = Backoff { first: Duration::from_millis(500), limit: Duration::from_secs(8) };

pub(crate) struct Feed {
    /// `None` where there are only answers.
    source: Option<Arc<dyn Source>>,
    source_id: Arc<str>,
    plug: Plug,
    ledger: Ledger,
    steps: std::vec::IntoIter<Step>,
    resync: Option<SpecResync>,
    misses_status: bool,
    is_due: bool,
}

impl Feed {
    pub(crate) fn new(source: Option<Arc<dyn Source>>, source_id: &str, plug: Plug) -> Self {
        let offers = source.as_ref().map(|it| it.offers(&plug.line.cluster)).unwrap_or_default();
        let (ledger, steps) = (Ledger::assuming(&offers), Vec::new().into_iter());
        Self {
            source,
            source_id: source_id.into(),
            plug,
            ledger,
            steps,
            resync: None,
            misses_status: false,
            is_due: false,
        }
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
            if self.is_due {
                // Boxed, so that the many feeds that only wait do not carry the room for it.
                Box::pin(self.plan()).await;
                self.is_due = false;
            } else {
                self.steps = Vec::new().into_iter();
                self.plug.line.news.notified().await;
                self.is_due = true;
            }
        }
    }

    async fn plan(&mut self) {
        let (Some(source), line) = (&self.source, &self.plug.line) else { return };
        self.resync = line.mail.lock().resync.take().or(self.resync.take());
        self.misses_status |= std::mem::take(&mut line.mail.lock().misses_status);
        let plan_for = |offers: &[_]| self.ledger.plan(offers, self.resync.as_ref(), self.misses_status);
        let mut plan = plan_for(&source.offers(&line.cluster));
        if plan.doubt != Doubt::None {
            // The planned works of a whole fleet take few reads, and its ManifestWorks one for each cluster.
            let part = source.planned().filter(|_| plan.doubt == Doubt::Planned);
            if let Some(part) = part {
                let planned = proven(part, line).await;
                let others = source.offers(&line.cluster).into_iter().filter(|it| !it.is_planned());
                plan = plan_for(&others.chain(planned).collect::<Vec<_>>());
            }
            if part.is_none() || plan.doubt == Doubt::All {
                plan = plan_for(&proven(&**source, line).await);
            }
            // Whatever woke that wait has not been looked at.
            line.news.notify_one();
        }
        plan.unclaimed.iter().for_each(|offer| source.claim(&line.cluster, offer));
        (self.ledger, self.steps, self.resync) = (plan.ledger, plan.steps.into_iter(), None);
        self.misses_status = false;
    }

    fn event(&self, step: Step) -> Option<Event> {
        let (source, Line { cluster, data, .. }) = (&self.source_id, &*self.plug.line);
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

/// The offers, once they are known to be no older than this call. A replica that is cut off from its
/// store, or whose watch lags, waits here.
async fn proven(source: &dyn Source, line: &Line) -> Vec<Arc<Offer>> {
    let (cluster, mut attempts) = (&*line.cluster, 0);
    loop {
        attempts += 1;
        let before = source.offers(cluster);
        let stored = match source.stored(cluster).await {
            Ok(stored) => stored,
            Err(error) => {
                tracing::warn!(
                    cluster,
                    error = format!("{error:#}"),
                    "holding back events: cannot check them"
                );
                sleep(CATCHING_UP.after(attempts)).await;
                continue;
            }
        };
        let deadline = Instant::now() + CATCHING_UP.after(attempts);
        loop {
            let now = source.offers(cluster);
            if has_caught_up(&before, &stored, &now) {
                return now;
            }
            if timeout_at(deadline, line.news.notified()).await.is_err() {
                break;
            }
        }
        if attempts > 1 {
            tracing::warn!(cluster, "holding back events: this replica is behind the API server");
        }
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
