//! The grpc and mqtt drivers: works arrive as events, and live in memory only.
//!
//! Silence proves nothing here. A work counts as missing only once its source has said that it lacks it,
//! or has marked the end of a listing.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use windrose_api::work::ManifestWorkStatus;
use windrose_cloudevents::resync::{self, Held as Listed, SpecResync, StatusResync};
use windrose_cloudevents::work::{Delivery, Presence, status_hash};
use windrose_cloudevents::{
    Action, DataType, Driver, Event, HUB_SOURCE, Malformed, Part, Publisher, RECONNECT, Role,
};
use windrose_controller::{Next, Queue, Runner};
use windrose_telemetry::{Gate, Readiness};

use super::inventory::{Inventory, Standing, name_of};
use super::{Lookup, READ_DEADLINE};
use crate::reconcile::Subject;
use crate::record::Records;
use crate::work::Work;

/// A connection that has lasted this long starts the backoff afresh.
const STEADY: Duration = Duration::from_secs(5);

pub(crate) struct EventHub {
    driver: Driver,
    cluster: String,
    client_id: String,
    /// Begins each of our tickets. Another agent of the cluster may hear the same answers.
    nonce: String,
    records: Arc<Records>,
    state: Mutex<State>,
    /// Marks each event that has been taken in.
    heard: watch::Sender<()>,
    resync_is_due: Notify,
    outgoing: Queue<Arc<str>>,
    agent: Queue<Subject>,
}

/// Requests for a resync are numbered from 1.
#[derive(Default)]
struct State {
    works: Inventory,
    publisher: Option<Arc<Publisher>>,
    /// The works that their source lacks, each with the latest request when it said so.
    vanished: HashMap<Arc<str>, u64>,
    asked: u64,
    /// From this request on, the source is asked to check with its store, until it has answered one.
    doubted: u64,
    /// The latest request whose answer has ended.
    answered: u64,
}

impl EventHub {
    pub(super) fn new(
        driver: Driver,
        (cluster, client_id): (&str, String),
        records: Arc<Records>,
        outgoing: Queue<Arc<str>>,
        agent: Queue<Subject>,
    ) -> Self {
        let cluster = cluster.to_owned();
        let nonce = format!("{}/", uuid::Uuid::new_v4());
        let (state, heard, resync_is_due) = Default::default();
        Self { driver, cluster, client_id, nonce, records, state, heard, resync_is_due, outgoing, agent }
    }

    pub(super) async fn run(
        &self,
        runner: Runner<Arc<str>>,
        workers: usize,
        synced: Gate,
        recorded: &Readiness,
    ) -> ((), ()) {
        let following = async {
            recorded.ready().await;
            let mut failures = 0;
            loop {
                let began = Instant::now();
                let Err(error) = self.converse(&synced).await;
                let was_steady = self.state.lock().publisher.take().is_some() && began.elapsed() > STEADY;
                failures = if was_steady { 1 } else { failures + 1 };
                let pause = RECONNECT.after(failures);
                tracing::warn!(
                    "cannot follow {}: {error:#}; trying again in {pause:.2?}",
                    self.driver.address()
                );
                sleep(pause).await;
            }
        };
        tokio::join!(following, runner.run(workers, |name| self.send(name)))
    }

    pub(super) fn work(&self, name: &str) -> Lookup {
        let state = self.state.lock();
        match state.works.0.get(name) {
            Some(held) => Lookup::Found(held.work.clone()),
            None if state.answered > 0 || state.vanished.contains_key(name) => Lookup::Missing,
            None => Lookup::Unknown,
        }
    }

    pub(super) fn works(&self) -> Vec<Arc<Work>> {
        self.state.lock().works.0.values().map(|held| held.work.clone()).collect()
    }

    pub(super) async fn has(&self, name: &str) -> Result<bool> {
        let mut heard = self.heard.subscribe();
        let request = {
            let mut state = self.state.lock();
            state.doubted = state.asked + 1;
            state.doubted
        };
        self.resync_is_due.notify_one();
        // Several sources may share the topics, so one that we can name must be denied by name.
        let is_listed = self.records.memo(name).is_some();
        let answer = async {
            loop {
                {
                    let state = self.state.lock();
                    let is_denied = state.vanished.get(name).is_some_and(|&since| since >= request);
                    if state.works.0.contains_key(name)
                        || is_denied
                        || (!is_listed && state.answered >= request)
                    {
                        return state.works.0.contains_key(name);
                    }
                }
                let _ = heard.changed().await;
            }
        };
        timeout(READ_DEADLINE, answer).await.context("the hub does not say whether it has the work")
    }

    pub(super) fn last_report(&self, work: &Work) -> Arc<ManifestWorkStatus> {
        self.state.lock().works.of(work).map(|held| held.status.clone()).unwrap_or_default()
    }

    pub(super) fn report(&self, work: &Work, status: Arc<ManifestWorkStatus>) {
        if let Some(held) = self.state.lock().works.of(work)
            && (held.standing == Standing::Recalled || held.status != status)
        {
            (held.status, held.standing) = (status, Standing::Unsent);
            self.outgoing.add(work.name.clone());
        }
    }

    pub(super) fn release(&self, work: &Work) {
        if let Some(held) = self.state.lock().works.of(work) {
            (held.is_released, held.standing) = (true, Standing::Unsent);
            self.outgoing.add(work.name.clone());
        }
    }

    /// One connection, from its beginning to its failure.
    async fn converse(&self, synced: &Gate) -> Result<Infallible> {
        let role = Role::Agent { cluster: self.cluster.clone(), id: self.client_id.clone() };
        let (publisher, mut inbox) = self.driver.connect(&role).await?;
        let publisher = Arc::new(publisher);
        self.state.lock().publisher = Some(publisher.clone());
        // A server between us and the source takes a report and promises nothing.
        self.repeat_reports(|_, _| !inbox.is_direct());
        self.resync_is_due.notify_one();
        let asking = async {
            loop {
                self.resync_is_due.notified().await;
                let request = self.request().event(DataType::Works, &self.client_id, &self.cluster);
                publisher.publish(request).await.context("asking for the works")?;
                synced.open();
            }
        };
        let listening = async {
            loop {
                let event = inbox.next().await?;
                if let Err(error) = self.receive(&event) {
                    tracing::warn!(?event, %error, "ignoring an event");
                }
                self.heard.send_replace(());
            }
        };
        tokio::select! {
            failure = asking => failure,
            failure = listening => failure,
        }
    }

    /// A work that only its record recalls is listed at version 0, to be sent again or denied.
    fn request(&self) -> SpecResync {
        let recorded = self.records.memos();
        let mut state = self.state.lock();
        state.asked += 1;
        let held =
            state.works.0.values().map(|it| Listed { id: it.work.uid.clone(), version: it.work.generation });
        let recorded = recorded.into_iter().filter(|(name, _)| !state.works.0.contains_key(name));
        SpecResync {
            held: held.chain(recorded.map(|(_, memo)| Listed { id: memo.uid.clone(), version: 0 })).collect(),
            ticket: Some(format!("{}{}", self.nonce, state.asked)),
            confirm: state.answered < state.doubted,
        }
    }

    fn receive(&self, event: &Event) -> Result<(), Malformed> {
        match (event.kind.data, event.kind.part, event.kind.action) {
            (DataType::Works, Part::Status, Action::Resync) => {
                let request: StatusResync = event.data()?;
                self.repeat_reports(|work, status| {
                    work.source.as_deref() == Some(&event.source)
                        && request.asks_for(&work.uid, || status_hash(status))
                });
                // The source has been away, and may not know of us.
                self.resync_is_due.notify_one();
            }
            _ if event.cluster() != self.cluster => return Err(Malformed::new("it is for another cluster")),
            (DataType::Works, Part::Spec, Action::ResyncEnd) => self.note_end(resync::ticket(event)?),
            (DataType::Works, Part::Spec, _) => match Delivery::of(event)? {
                Delivery { presence: Presence::Vanished, uid, .. } => self.note_vanished(&uid, &event.source),
                delivery => {
                    let name = name_of(&delivery);
                    let memo = self.records.memo(&name);
                    let mut state = self.state.lock();
                    if state.works.take(delivery, &event.source, memo.as_deref()) {
                        state.vanished.remove(&name);
                        self.agent.add(Subject::Work(name));
                    }
                }
            },
            _ => return Err(Malformed::new("it is not the spec of a work")),
        }
        Ok(())
    }

    fn note_end(&self, ticket: &str) {
        let Some(request) = ticket.strip_prefix(&self.nonce).and_then(|it| it.parse().ok()) else { return };
        let recorded = self.records.names();
        let mut state = self.state.lock();
        if state.answered == 0 {
            recorded.iter().for_each(|name| self.agent.add(Subject::Work(name.clone())));
        }
        state.answered = state.answered.max(request);
        state.vanished.retain(|name, _| recorded.contains(name));
    }

    fn note_vanished(&self, uid: &str, sender: &str) {
        // Each source hears the whole list, and denies the works of the others too. A hub's own server
        // is the only source, but Open Cluster Management's does not sign its denials with its id.
        let is_its = |source: Option<&str>| {
            source == Some(sender) || (source == Some(HUB_SOURCE) && sender == "source")
        };
        let recorded = self.records.memos();
        let mut state = self.state.lock();
        let held = state.works.0.values().map(|it| &it.work).find(|it| it.uid == uid);
        let name = match held {
            // A deletion that has begun is finished.
            Some(work) => (!work.deleting && is_its(work.source.as_deref())).then(|| work.name.clone()),
            None => (recorded.into_iter().find(|(_, memo)| memo.uid == uid && is_its(Some(&memo.source))))
                .map(|(name, _)| name)
                .filter(|name| !state.works.0.contains_key(name)),
        };
        if let Some(name) = name {
            let request = state.asked;
            state.works.0.remove(&name);
            // Only the first time, as looking at the work asks again.
            if state.vanished.insert(name.clone(), request).is_none() {
                self.agent.add(Subject::Work(name));
            }
        }
    }

    /// Sends what is unsent, and again what has been sent and is `wanted`.
    fn repeat_reports(&self, wanted: impl Fn(&Work, &ManifestWorkStatus) -> bool) {
        for (name, held) in &mut self.state.lock().works.0 {
            if held.standing == Standing::Sent && wanted(&held.work, &held.status) {
                held.standing = Standing::Unsent;
            }
            if held.standing == Standing::Unsent {
                self.outgoing.add(name.clone());
            }
        }
    }

    async fn send(&self, name: Arc<str>) -> Result<Next> {
        let (publisher, work, report) = {
            let mut state = self.state.lock();
            let publisher = state.publisher.clone();
            let held = state.works.0.get_mut(&name).filter(|held| held.standing == Standing::Unsent);
            // The next connection sends it.
            let Some((publisher, held)) = publisher.zip(held) else { return Ok(Next::Idle) };
            // Marked now, so that whatever happens to it meanwhile is not overwritten afterwards.
            held.standing = Standing::Sent;
            (publisher, held.work.clone(), held.report())
        };
        let outcome = publisher.publish(report.event(Action::Update, &self.client_id, &self.cluster)).await;
        let mut state = self.state.lock();
        match state.works.of(&work) {
            Some(held) if outcome.is_err() => held.standing = Standing::Unsent,
            Some(held) if held.is_released && report.is_deleted() => drop(state.works.0.remove(&name)),
            _ => {}
        }
        outcome.context("sending the status").map(|()| Next::Idle)
    }
}
