//! A simulated agent: it receives works from its source, and reports their status.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use windrose_cloudevents::resync::{SpecResync, StatusResync};
use windrose_cloudevents::work::{Delivery, status_hash};
use windrose_cloudevents::{
    Action, DataType, DriverConfig, Event, Inbox, PeerRole, Publisher, RECONNECT, Subresource,
};

use crate::AgentEvent;
use crate::inventory::WorkInventory;

/// As in the real agent, a connection that has lasted this long starts the backoff afresh.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(5);

/// Called with the cluster's name and each event, before the source can learn of the event.
pub type Observer = Arc<dyn Fn(&str, AgentEvent) + Send + Sync>;

/// A simulated work agent. It runs on the runtime that started it, until it is dropped.
pub struct Agent {
    cluster: Arc<SimulatedCluster>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

/// The state that outlasts a restart of the agent.
struct SimulatedCluster {
    name: String,
    client_id: String,
    driver: DriverConfig,
    time_to_healthy: Duration,
    observer: Observer,
    inventory: Mutex<WorkInventory>,
    is_stalled: watch::Sender<bool>,
    is_synced: AtomicBool,
    is_health_blocked: AtomicBool,
    status_changed: Notify,
    resync_is_due: Notify,
}

impl Agent {
    /// Starts an agent for `cluster`. It reports each generation as progressing, and then as healthy after 50% to 100%
    /// of `time_to_healthy`. If that is zero, it reports only healthy.
    pub fn start(cluster: &str, driver: DriverConfig, time_to_healthy: Duration, observer: Observer) -> Self {
        let name = cluster.to_owned();
        let client_id = format!("{cluster}-work-agent");
        let cluster = SimulatedCluster {
            name,
            client_id,
            driver,
            time_to_healthy,
            observer,
            inventory: Mutex::default(),
            is_stalled: watch::Sender::default(),
            is_synced: AtomicBool::default(),
            is_health_blocked: AtomicBool::default(),
            status_changed: Notify::default(),
            resync_is_due: Notify::default(),
        };
        let agent = Self { cluster: cluster.into(), task: Mutex::default() };
        agent.restart();
        agent
    }

    pub fn cluster(&self) -> &str {
        &self.cluster.name
    }

    /// Whether the agent is connected, and has had the whole answer to its request for a resync.
    pub fn is_synced(&self) -> bool {
        self.cluster.is_synced.load(Ordering::Relaxed)
    }

    /// Ends the agent and its connection. Its cluster keeps what was applied.
    pub fn kill(&self) {
        self.task.lock().take();
        self.cluster.is_synced.store(false, Ordering::Relaxed);
    }

    /// Starts the agent again, knowing only which works its cluster has.
    pub fn restart(&self) {
        self.kill();
        let cluster = self.cluster.clone();
        *self.task.lock() = Some(AbortOnDropHandle::new(tokio::spawn(async move { cluster.run().await })));
    }

    /// While health is blocked, the works that the agent applies stay progressing.
    pub fn set_health_blocked(&self, is_health_blocked: bool) {
        self.cluster.is_health_blocked.store(is_health_blocked, Ordering::Relaxed);
        self.cluster.status_changed.notify_one();
    }

    /// A stalled agent keeps its connection, and stops at the next event that it receives.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.cluster.is_stalled.send_replace(is_stalled);
    }
}

impl SimulatedCluster {
    async fn run(&self) {
        self.inventory.lock().reset_for_restart();
        let role = PeerRole::Agent { cluster: self.name.clone(), id: self.client_id.clone() };
        let mut failures = 0;
        loop {
            let began = Instant::now();
            failures += 1;
            if let Ok((publisher, inbox)) = self.driver.connect(&role).await {
                self.resync_is_due.notify_one();
                tokio::select! {
                    _ = self.request_resyncs(&publisher) => {}
                    _ = self.listen(inbox) => {}
                    () = self.report(&publisher) => {}
                }
                if began.elapsed() > BACKOFF_RESET_AFTER {
                    failures = 1;
                }
            }
            self.is_synced.store(false, Ordering::Relaxed);
            let pause = RECONNECT.after(failures);
            self.emit(AgentEvent::Lost(pause));
            sleep(pause).await;
        }
    }

    async fn request_resyncs(&self, publisher: &Publisher) -> Result<Infallible> {
        loop {
            self.resync_is_due.notified().await;
            let request = SpecResync::new(self.inventory.lock().known_versions(), false);
            publisher.publish(request.event(DataType::Works, &self.client_id, &self.name)).await?;
        }
    }

    async fn listen(&self, mut inbox: Inbox) -> Result<Infallible> {
        let mut is_stalled = self.is_stalled.subscribe();
        loop {
            let event = inbox.next().await?;
            if event.resource_id().is_ok() {
                self.emit(AgentEvent::Received);
            }
            is_stalled.wait_for(|is_stalled| !is_stalled).await?;
            self.receive(&event)?;
            self.status_changed.notify_one();
        }
    }

    fn receive(&self, event: &Event) -> Result<()> {
        if (event.kind.part, event.kind.action) == (Subresource::Status, Action::Resync) {
            let request: StatusResync = event.data()?;
            self.inventory
                .lock()
                .resend(|report| request.asks_for(&report.uid, || status_hash(&report.status)));
            self.resync_is_due.notify_one();
            return Ok(());
        }
        ensure!(event.cluster() == self.name, "the agent of {} got an event for another cluster", self.name);
        if event.kind.action == Action::ResyncEnd {
            self.is_synced.store(true, Ordering::Relaxed);
            self.emit(AgentEvent::Synced);
            return Ok(());
        }
        let now = Timestamp::now();
        let healthy_at = now.checked_add(self.time_to_healthy.mul_f64(0.5 + fastrand::f64() / 2.0))?;
        let agent_event = self.inventory.lock().apply(Delivery::of(event)?, &event.source, now, healthy_at);
        agent_event.into_iter().for_each(|agent_event| self.emit(agent_event));
        Ok(())
    }

    /// A report that is refused is sent again later, and does not end the connection.
    async fn report(&self, publisher: &Publisher) {
        let mut failures = 0;
        loop {
            let is_health_blocked = self.is_health_blocked.load(Ordering::Relaxed);
            let settled = if is_health_blocked {
                Vec::new()
            } else {
                self.inventory.lock().mark_healthy(Timestamp::now())
            };
            settled.into_iter().for_each(|agent_event| self.emit(agent_event));
            let unsent = self.inventory.lock().unsent();
            let mut has_failed = false;
            for (report, phase) in unsent {
                if publisher.publish(report.event(Action::Update, &self.client_id, &self.name)).await.is_ok()
                {
                    self.inventory.lock().acknowledge(&report, phase);
                    self.emit(AgentEvent::Reported);
                } else {
                    has_failed = true;
                }
            }
            failures = if has_failed { failures + 1 } else { 0 };
            let change = self.inventory.lock().next_change().filter(|_| !is_health_blocked);
            let change =
                change.map(|time| time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
            let retry = has_failed.then(|| RECONNECT.after(failures));
            let pause = change.into_iter().chain(retry).min().unwrap_or(Duration::MAX);
            let _ = timeout(pause, self.status_changed.notified()).await;
        }
    }

    fn emit(&self, agent_event: AgentEvent) {
        (self.observer)(&self.name, agent_event);
    }
}
