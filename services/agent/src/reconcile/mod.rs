//! Brings the cluster in line with one work at a time.

mod apply;
mod claims;
mod completion;
mod diagnose;
mod disposal;
mod evict;
mod finalize;
mod hooks;
mod keep;
mod order;
mod pace;
mod parts;
mod place;
mod prune;
mod remove;
mod runs;
mod setback;
mod sharing;
mod slot;
mod span;
mod stages;
mod step;
mod uninstall;
mod write;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tokio::time::Instant;
use windrose_api::work::ResourceIdentifier;
use windrose_controller::{Next, Queue};
use windrose_telemetry::Readiness;

use self::diagnose::RelatedInformers;
use self::pace::Alarm;
use self::remove::Leaving;
use self::slot::Slot;
use crate::cluster::{Api, Discovery, Error, Tracker};
use crate::executor::Executors;
use crate::hub::{Hub, Lookup, Route};
use crate::options::{Feature, WorkOptions};
use crate::record::Records;
use crate::status;
use crate::work::Work;

/// Gathers a burst of changes to roles, and lets the server's authorizer see them too.
const RBAC_SETTLING: Duration = Duration::from_millis(500);

/// What a reconcile is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    /// A work and its record, either of which may be missing.
    Work(Arc<str>),
    /// The record, by its own name, of a work from another hub.
    OtherHub(Arc<str>),
}

struct Agent {
    cluster_name: String,
    sync_interval: Duration,
    eviction_grace: Option<Duration>,
    raw_feedback_limit: Option<usize>,
    queue: Queue<Subject>,
    hub: Hub,
    api: Api,
    records: Arc<Records>,
    discovery: Discovery,
    tracker: Tracker,
    informers: RelatedInformers,
    executors: Executors,
    memories: Mutex<HashMap<Subject, Memory>>,
}

/// What one reconcile of a subject leaves for the next. Losing it costs requests and nothing else.
#[derive(Default)]
struct Memory {
    /// The uid of the work. Another of the same name starts afresh.
    work: String,
    /// So does one that comes back under the same uid.
    deleting_since: Option<Instant>,
    /// Since when the hub has lacked the work.
    missing_since: Option<Instant>,
    slots: HashMap<ResourceIdentifier, Slot>,
    /// Objects that have left the work and are not gone yet.
    leaving: HashMap<ResourceIdentifier, Leaving>,
    /// The generation that has a kind which the cluster lacks, and since when.
    unplaced: Option<(i64, Instant)>,
    /// Since when the present operation has waited for nothing but the health of its last sync wave.
    last_wave_applied: Option<Instant>,
}

/// Works for as long as it is polled. Calls `synced` once it knows every work and every record.
pub(crate) async fn run(
    options: &WorkOptions,
    cluster_name: &str,
    route: Route,
    cluster: Client,
    synced: impl Fn(),
) {
    let api = Api::new(cluster);
    let workers = options.workload_agent_workers.get();
    let (queue, runner) = Queue::new("works");
    let records = Arc::new(Records::new(api.clone(), route.hash.clone(), options.agent_id.as_deref()));
    let (hub, reports) = Hub::new(route, cluster_name, &records, queue.clone());
    let agent = Agent {
        cluster_name: cluster_name.to_owned(),
        sync_interval: options.status_sync_interval,
        eviction_grace: options.eviction_grace(),
        raw_feedback_limit: options.raw_feedback_limit(),
        queue: queue.clone(),
        hub,
        records,
        discovery: Discovery::new(api.clone()),
        tracker: Tracker::new(
            api.clone(),
            queue.clone(),
            options.status_sync_interval,
            options.max_feedback_watch,
        ),
        informers: RelatedInformers::new(api.client(), &queue),
        executors: Executors::new(api.clone(), options.has(Feature::ExecutorValidatingCaches)),
        api,
        memories: Mutex::default(),
    };
    let listed = Readiness::default();
    let recorded = Readiness::default();
    let records = agent.records.run(queue.clone(), &recorded);
    let works = agent.hub.run(reports, workers, &listed, &recorded);
    let rights = agent.executors.run(|| {
        for work in
            agent.hub.works().iter().filter(|it| it.spec.as_ref().is_ok_and(|it| it.executor.is_some()))
        {
            queue.add_within(Subject::Work(work.name.clone()), RBAC_SETTLING);
        }
    });
    let reconciling = async {
        // Until then, a work that is not listed yet would look as if it had vanished.
        tokio::join!(listed.ready(), recorded.ready());
        tracing::info!(cluster = agent.cluster_name, works = agent.hub.works().len(), "following the hub");
        synced();
        runner.run(workers, |subject| agent.reconcile(subject)).await;
    };
    tokio::join!(works, records, rights, reconciling);
}

impl Agent {
    async fn reconcile(&self, subject: Subject) -> anyhow::Result<Next> {
        let mut memory = self.memories.lock().remove(&subject).unwrap_or_default();
        let mut alarm = Alarm::default();
        let outcome = self.advance(&subject, &mut memory, &mut alarm).await;
        if !memory.is_empty() {
            self.memories.lock().insert(subject, memory);
        }
        match outcome {
            // Our view of the record lags, which its watch is about to put right.
            Err(error) if error.downcast_ref().is_some_and(Error::is_stale) => {
                alarm.within(self.sync_interval);
            }
            outcome => outcome?,
        }
        Ok(alarm.next())
    }

    async fn advance(&self, subject: &Subject, memory: &mut Memory, alarm: &mut Alarm) -> anyhow::Result<()> {
        let lookup = match subject {
            Subject::Work(name) => self.hub.work(name),
            Subject::OtherHub(_) => Lookup::Missing,
        };
        let work = match lookup {
            Lookup::Found(work) => work,
            Lookup::Unknown => return Ok(()),
            Lookup::Missing => return self.evict(subject, memory, alarm).await,
        };
        if memory.work != work.uid || (memory.deleting_since.is_some() && !work.deleting) {
            *memory = Memory { work: work.uid.clone(), ..Memory::default() };
        }
        memory.missing_since = None;
        if work.deleting && self.release_if_deleted_in_bulk(&work, memory).await? {
            return Ok(());
        }
        match (&work.spec, self.records.get(subject)) {
            // Not even deletion goes ahead, as the spec may ask to keep the objects.
            (Err(cause), _) => self.report_failure(&work, cause),
            (Ok(spec), _) if work.deleting => self.finalize(&work, spec, memory, alarm).await?,
            _ if !work.held => {}
            (Ok(spec), Some(record)) if record.deleting => {
                self.hand_over(record, spec, memory, alarm).await?;
            }
            (Ok(spec), _) => self.apply(&work, spec, memory, alarm).await?,
        }
        Ok(())
    }

    fn report_failure(&self, work: &Work, cause: &str) {
        let status = status::failed(&self.hub.last_report(work), work.generation, cause, Timestamp::now());
        self.hub.report(work, Arc::new(status));
    }
}

impl Memory {
    fn is_empty(&self) -> bool {
        self.slots.is_empty()
            && self.leaving.is_empty()
            && self.unplaced.is_none()
            && self.deleting_since.is_none()
            && self.missing_since.is_none()
    }
}

impl Subject {
    fn name(&self) -> &Arc<str> {
        let (Self::Work(name) | Self::OtherHub(name)) = self;
        name
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Users' expressions are bounded, but may still take long enough to hold up the watches.
async fn evaluate<T: Send + 'static>(
    has_expressions: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    if !has_expressions {
        return Ok(work());
    }
    let ended = tokio::task::spawn_blocking(work).await;
    ended.map_err(|_| Error::Unavailable("evaluating an expression was cut short".to_owned()))
}
