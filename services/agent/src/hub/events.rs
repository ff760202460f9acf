//! The grpc and mqtt drivers: works arrive as events, and live in memory only.
//!
//! Receiving no event does not prove that a work is gone. A work counts as missing only once its source has said that
//! it lacks the work, or has marked the end of a resync.

mod publish;
mod slices;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use windrose_api::work::{BundleRef, ManifestWorkStatus};
use windrose_bundle::BundleSlice;
use windrose_cloudevents::resync::{self, KnownVersion, ResyncSchedule, SpecResync, StatusResync};
use windrose_cloudevents::work::{Delivery, SliceRequest, WorkPresence, status_hash};
use windrose_cloudevents::{
    Action, DataType, DriverConfig, Event, HUB_SOURCE, MalformedEvent, PeerRole, Publisher, RECONNECT,
    Subresource,
};
use windrose_controller::{Queue, QueueRunner, Requeue};
use windrose_telemetry::{Readiness, ReadinessCheck};

use self::slices::PendingSlices;
use super::work_cache::{ReceivedWorks, SendState, name_of};
use super::{READ_DEADLINE, WorkLookup};
use crate::applied_work::AppliedWorkStore;
use crate::reconcile::WorkKey;
use crate::work::Work;

/// A connection that has lasted this long resets the backoff.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(5);

/// The hub client of the `grpc` and `mqtt` drivers.
pub(crate) struct EventHub {
    driver: DriverConfig,
    cluster: String,
    client_id: String,
    /// The prefix of our resync ids. Another agent of the cluster may receive the same responses.
    nonce: String,
    applied_works: Arc<AppliedWorkStore>,
    state: Mutex<EventHubState>,
    pending_slices: PendingSlices,
    /// Notifies after each event has been handled.
    event_handled: watch::Sender<()>,
    resync_is_due: Notify,
    schedule_changed: Notify,
    report_queue: Queue<Arc<str>>,
    work_queue: Queue<WorkKey>,
}

/// The works, and the progress of resyncs. Resync requests are numbered from 1.
#[derive(Default)]
struct EventHubState {
    works: ReceivedWorks,
    publisher: Option<Arc<Publisher>>,
    /// The works that their source lacks, each with the number of the latest request at the time that it said so.
    vanished: HashMap<Arc<str>, u64>,
    last_request: u64,
    /// From this request on, the source is asked to check with its store, until it has answered such a request.
    confirm_from: u64,
    /// The latest request whose response is complete.
    last_answered: u64,
    /// Each new version of a work leads to a report, so sending one is the activity that this follows.
    schedule: ResyncSchedule,
}

impl EventHub {
    pub(super) fn new(
        driver: DriverConfig,
        (cluster, client_id): (&str, String),
        applied_works: Arc<AppliedWorkStore>,
        report_queue: Queue<Arc<str>>,
        work_queue: Queue<WorkKey>,
    ) -> Self {
        let cluster = cluster.to_owned();
        let nonce = format!("{}/", uuid::Uuid::new_v4());
        let (state, event_handled, resync_is_due, schedule_changed) = Default::default();
        Self {
            driver,
            cluster,
            client_id,
            nonce,
            applied_works,
            state,
            pending_slices: PendingSlices::default(),
            event_handled,
            resync_is_due,
            schedule_changed,
            report_queue,
            work_queue,
        }
    }

    pub(super) async fn run(
        &self,
        runner: QueueRunner<Arc<str>>,
        workers: usize,
        synced: ReadinessCheck,
        applied_works_synced: &Readiness,
    ) -> ((), ()) {
        let receiving = async {
            applied_works_synced.ready().await;
            let mut failures = 0;
            loop {
                let began = Instant::now();
                let Err(error) = self.run_connection(&synced).await;
                let was_steady =
                    self.state.lock().publisher.take().is_some() && began.elapsed() > BACKOFF_RESET_AFTER;
                failures = if was_steady { 1 } else { failures + 1 };
                let delay = RECONNECT.after(failures);
                tracing::warn!(
                    "cannot receive works from {}: {error:#}; trying again in {delay:.2?}",
                    self.driver.address()
                );
                sleep(delay).await;
            }
        };
        tokio::join!(receiving, runner.run(workers, |name| self.send(name)))
    }

    pub(super) fn work(&self, name: &str) -> WorkLookup {
        let state = self.state.lock();
        match state.works.0.get(name) {
            Some(received) => WorkLookup::Found(received.work.clone()),
            None if state.last_answered > 0 || state.vanished.contains_key(name) => WorkLookup::Missing,
            None => WorkLookup::Unknown,
        }
    }

    pub(super) fn works(&self) -> Vec<Arc<Work>> {
        self.state.lock().works.0.values().map(|received| received.work.clone()).collect()
    }

    pub(super) async fn has(&self, name: &str) -> Result<bool> {
        let mut event_handled = self.event_handled.subscribe();
        let request = {
            let mut state = self.state.lock();
            state.confirm_from = state.last_request + 1;
            state.confirm_from
        };
        self.resync_is_due.notify_one();
        // Several sources may share the topics, so the end of one response proves nothing about a work whose uid we
        // listed. Its own source must say that the work has vanished.
        let is_listed = self.applied_works.delivered_work(name).is_some();
        let answer = async {
            loop {
                {
                    let state = self.state.lock();
                    let has_vanished = state.vanished.get(name).is_some_and(|&since| since >= request);
                    if state.works.0.contains_key(name)
                        || has_vanished
                        || (!is_listed && state.last_answered >= request)
                    {
                        return state.works.0.contains_key(name);
                    }
                }
                let _ = event_handled.changed().await;
            }
        };
        timeout(READ_DEADLINE, answer).await.context("the hub does not say whether it has the work")
    }

    pub(super) async fn bundle_slice(
        &self,
        work: &Work,
        bundle: &BundleRef,
        offset: usize,
    ) -> Result<Option<BundleSlice>> {
        let publisher =
            self.state.lock().publisher.clone().context("the agent is not connected to the hub")?;
        let request = SliceRequest { bundle: bundle.name.clone(), offset };
        let event = request.event(&self.client_id, &self.cluster, work.source.as_deref().unwrap_or_default());
        let response = self.pending_slices.expect(request);
        publisher.publish(event).await?;
        response.await
    }

    pub(super) fn last_report(&self, work: &Work) -> Arc<ManifestWorkStatus> {
        self.state.lock().works.get_mut(work).map(|received| received.status.clone()).unwrap_or_default()
    }

    pub(super) fn report(&self, work: &Work, status: Arc<ManifestWorkStatus>) {
        if let Some(received) = self.state.lock().works.get_mut(work)
            && (received.send_state == SendState::Restored || received.status != status)
        {
            (received.status, received.send_state) = (status, SendState::Unsent);
            self.report_queue.add(work.name.clone());
        }
    }

    pub(super) fn release(&self, work: &Work) {
        if let Some(received) = self.state.lock().works.get_mut(work) {
            (received.is_released, received.send_state) = (true, SendState::Unsent);
            self.report_queue.add(work.name.clone());
        }
    }

    /// Connects, and handles events until the connection fails.
    async fn run_connection(&self, synced: &ReadinessCheck) -> Result<Infallible> {
        let role = PeerRole::Agent { cluster: self.cluster.clone(), id: self.client_id.clone() };
        let (publisher, mut inbox) = self.driver.connect(&role).await?;
        let publisher = Arc::new(publisher);
        self.state.lock().publisher = Some(publisher.clone());
        // A third-party server acknowledges an event without storing it, and may drop it.
        let is_lossy = !inbox.is_windrose_broker();
        self.resend_reports(|_, _| is_lossy);
        self.state.lock().schedule = ResyncSchedule::default();
        self.resync_is_due.notify_one();
        let asking = async {
            loop {
                // A request for status leads to a resync. If that listed reports too, the two could loop.
                let lists_reports = tokio::select! {
                    () = self.resync_is_due.notified() => false,
                    () = self.next_scheduled_resync(), if is_lossy => true,
                };
                let request = self.next_resync_request(lists_reports);
                let published =
                    publish::request(&publisher, &request, is_lossy, &self.client_id, &self.cluster);
                published.await.context("asking for the works")?;
                synced.set_ready();
            }
        };
        let listening = async {
            loop {
                let event = inbox.next().await?;
                if let Err(error) = self.receive(&event) {
                    tracing::warn!(?event, %error, "ignoring an event");
                }
                self.event_handled.send_replace(());
            }
        };
        tokio::select! {
            failure = asking => failure,
            failure = listening => failure,
        }
    }

    async fn next_scheduled_resync(&self) {
        loop {
            let due = self.state.lock().schedule.due();
            tokio::select! {
                () = sleep_until(due) => return self.state.lock().schedule.record_resync(),
                () = self.schedule_changed.notified() => {}
            }
        }
    }

    /// A work that is known only from its AppliedManifestWork is listed at version 0, so that the source sends it again
    /// or says that it has vanished.
    fn next_resync_request(&self, lists_reports: bool) -> SpecResync {
        let applied = self.applied_works.delivered_works();
        let mut state = self.state.lock();
        state.last_request += 1;
        let known = state.works.0.values().map(|received| received.known_version(lists_reports));
        let applied = applied.into_iter().filter(|(name, _)| !state.works.0.contains_key(name));
        SpecResync {
            known: known.chain(applied.map(|(_, delivered)| KnownVersion::new(&delivered.uid, 0))).collect(),
            request_id: Some(format!("{}{}", self.nonce, state.last_request)),
            confirm: state.last_answered < state.confirm_from,
        }
    }

    fn receive(&self, event: &Event) -> Result<(), MalformedEvent> {
        match (event.kind.data, event.kind.part, event.kind.action) {
            (DataType::Works, Subresource::Status, Action::Resync) => {
                let request: StatusResync = event.data()?;
                self.resend_reports(|work, status| {
                    work.source.as_deref() == Some(&event.source)
                        && request.asks_for(&work.uid, || status_hash(status))
                });
                // The source has reconnected, and may not know of this agent.
                self.resync_is_due.notify_one();
            }
            _ if event.cluster() != self.cluster => {
                return Err(MalformedEvent::new("the event is for another cluster"));
            }
            (DataType::Works, Subresource::Spec, Action::ResyncEnd) => {
                self.on_resync_end(resync::request_id(event)?);
            }
            (DataType::Works, Subresource::Spec, Action::BundleResponse) => {
                self.pending_slices.receive(&event.data()?);
            }
            (DataType::Works, Subresource::Spec, _) => match Delivery::of(event)? {
                Delivery { presence: WorkPresence::Vanished, uid, .. } => {
                    self.on_vanished(&uid, &event.source);
                }
                delivery => {
                    let name = name_of(&delivery);
                    let delivered = self.applied_works.delivered_work(&name);
                    let mut state = self.state.lock();
                    if state.works.insert(delivery, &event.source, delivered.as_deref()) {
                        if let Some(received) = state.works.0.get_mut(&name) {
                            received.change_hash = resync::change_hash(event);
                        }
                        state.vanished.remove(&name);
                        self.work_queue.add(WorkKey::Work(name));
                    }
                }
            },
            _ => return Err(MalformedEvent::new("the event is not the spec of a work")),
        }
        Ok(())
    }

    fn on_resync_end(&self, request_id: &str) {
        let Some(request) = request_id.strip_prefix(&self.nonce).and_then(|number| number.parse().ok())
        else {
            return;
        };
        let applied = self.applied_works.work_names();
        let mut state = self.state.lock();
        if state.last_answered == 0 {
            applied.iter().for_each(|name| self.work_queue.add(WorkKey::Work(name.clone())));
        }
        state.last_answered = state.last_answered.max(request);
        state.vanished.retain(|name, _| applied.contains(name));
    }

    fn on_vanished(&self, uid: &str, sender: &str) {
        // Each source receives the whole list, and reports other sources' works as vanished too. A hub's own server is
        // the only source, but Open Cluster Management's sends these events as "source" and not under its id.
        let is_from_its_source = |source: Option<&str>| {
            source == Some(sender) || (source == Some(HUB_SOURCE) && sender == "source")
        };
        let applied = self.applied_works.delivered_works();
        let mut state = self.state.lock();
        let cached = state.works.0.values().map(|received| &received.work).find(|work| work.uid == uid);
        let name = match cached {
            // A deletion that has begun must run to its end.
            Some(work) => {
                (!work.deleting && is_from_its_source(work.source.as_deref())).then(|| work.name.clone())
            }
            None => (applied
                .into_iter()
                .find(|(_, delivered)| delivered.uid == uid && is_from_its_source(Some(&delivered.source))))
            .map(|(name, _)| name)
            .filter(|name| !state.works.0.contains_key(name)),
        };
        if let Some(name) = name {
            let request = state.last_request;
            state.works.0.remove(&name);
            // Enqueue only the first time, as the reconcile asks for another resync.
            if state.vanished.insert(name.clone(), request).is_none() {
                self.work_queue.add(WorkKey::Work(name));
            }
        }
    }

    /// Enqueues the unsent reports, and the sent ones that are `wanted` again.
    fn resend_reports(&self, wanted: impl Fn(&Work, &ManifestWorkStatus) -> bool) {
        for (name, received) in &mut self.state.lock().works.0 {
            if received.send_state == SendState::Sent && wanted(&received.work, &received.status) {
                received.send_state = SendState::Unsent;
            }
            if received.send_state == SendState::Unsent {
                self.report_queue.add(name.clone());
            }
        }
    }

    async fn send(&self, name: Arc<str>) -> Result<Requeue> {
        let (publisher, work, report) = {
            let mut state = self.state.lock();
            let publisher = state.publisher.clone();
            let received =
                state.works.0.get_mut(&name).filter(|received| received.send_state == SendState::Unsent);
            // With no connection now, the next one sends the report.
            let Some((publisher, received)) = publisher.zip(received) else { return Ok(Requeue::OnChange) };
            // Marked before publishing, so that a status which changes meanwhile stays `Unsent`.
            received.send_state = SendState::Sent;
            received.published = None;
            (publisher, received.work.clone(), received.report())
        };
        let outcome = publish::report(&publisher, &report, &self.client_id, &self.cluster).await;
        let mut state = self.state.lock();
        if outcome.is_ok() {
            state.schedule.record_activity();
            self.schedule_changed.notify_one();
        }
        match state.works.get_mut(&work) {
            Some(received) if outcome.is_err() => received.send_state = SendState::Unsent,
            Some(received) if received.is_released && report.is_deleted() => {
                drop(state.works.0.remove(&name));
            }
            Some(received) => received.published = Some(report.sequence),
            None => {}
        }
        outcome.context("sending the status").map(|()| Requeue::OnChange)
    }
}
