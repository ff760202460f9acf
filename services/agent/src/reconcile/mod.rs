//! The work controller: each reconcile applies, prunes or deletes the objects of one work.

mod action;
mod apply;
mod backoff;
mod claims;
mod completion;
mod diagnose;
mod evict;
mod failure;
mod finalize;
mod hooks;
mod object_state;
mod parts;
mod prune;
mod removal_policy;
mod remove;
mod resolve;
mod runs;
mod sharing;
mod span;
mod stages;
mod sync;
mod task;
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

use self::backoff::Alarm;
use self::diagnose::RelatedInformers;
use self::object_state::Slot;
use self::remove::Leaving;
use crate::cluster::{Api, Discovery, Error, Tracker};
use crate::executor::Executors;
use crate::hub::{Hub, Lookup, Route};
use crate::options::{Feature, WorkOptions};
use crate::record::Records;
use crate::status;
use crate::work::Work;

/// Debounces changes to roles and bindings, and gives the API server's authorizer time to see them.
const RBAC_SETTLING: Duration = Duration::from_millis(500);

/// The key of the work queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    /// The name of a work. The work or its AppliedManifestWork may be missing.
    Work(Arc<str>),
    /// The name of an AppliedManifestWork whose work came from another hub.
    OtherHub(Arc<str>),
}

/// The settings, clients and caches that the reconciles of all works share.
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

/// The in-memory state of one work between reconciles. Losing it only costs requests.
#[derive(Default)]
struct Memory {
    /// Another work of the same name starts with a new state.
    work: String,
    /// When the deletion was first seen. A work that comes back under the same uid starts with a new state too.
    deleting_since: Option<Instant>,
    /// Since when the hub has lacked the work.
    missing_since: Option<Instant>,
    slots: HashMap<ResourceIdentifier, Slot>,
    /// Objects that have left the work and are not removed yet.
    leaving: HashMap<ResourceIdentifier, Leaving>,
    /// The generation that has a kind which the cluster does not serve, and since when.
    unplaced: Option<(i64, Instant)>,
    /// Since when the present operation has waited for nothing but the health of its last sync wave.
    last_wave_applied: Option<Instant>,
}

/// Runs the controller until the future is dropped. Calls `synced` once the works and the AppliedManifestWorks are
/// listed.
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
    let applied_works = Arc::new(Records::new(api.clone(), route.hash.clone(), options.agent_id.as_deref()));
    let (hub, reports) = Hub::new(route, cluster_name, &applied_works, queue.clone());
    let reconciler = Agent {
        cluster_name: cluster_name.to_owned(),
        sync_interval: options.status_sync_interval,
        eviction_grace: options.eviction_grace(),
        raw_feedback_limit: options.raw_feedback_limit(),
        queue: queue.clone(),
        hub,
        records: applied_works,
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
    let works_synced = Readiness::default();
    let applied_works_synced = Readiness::default();
    let applied_works = reconciler.records.run(queue.clone(), &applied_works_synced);
    let works = reconciler.hub.run(reports, workers, &works_synced, &applied_works_synced);
    let permissions = reconciler.executors.run(|| {
        for work in reconciler
            .hub
            .works()
            .iter()
            .filter(|work| work.spec.as_ref().is_ok_and(|spec| spec.executor.is_some()))
        {
            queue.add_within(Subject::Work(work.name.clone()), RBAC_SETTLING);
        }
    });
    let reconciling = async {
        // Before both are synced, a work that is not listed yet would look as if it had vanished.
        tokio::join!(works_synced.ready(), applied_works_synced.ready());
        tracing::info!(
            cluster = reconciler.cluster_name,
            works = reconciler.hub.works().len(),
            "following the hub"
        );
        synced();
        runner.run(workers, |key| reconciler.reconcile(key)).await;
    };
    tokio::join!(works, applied_works, permissions, reconciling);
}

impl Agent {
    async fn reconcile(&self, key: Subject) -> anyhow::Result<Next> {
        let mut work_state = self.memories.lock().remove(&key).unwrap_or_default();
        let mut requeue = Alarm::default();
        let outcome = self.advance(&key, &mut work_state, &mut requeue).await;
        if !work_state.is_empty() {
            self.memories.lock().insert(key, work_state);
        }
        match outcome {
            // The cached AppliedManifestWork is stale, and its watch is about to update it.
            Err(error) if error.downcast_ref().is_some_and(Error::is_stale) => {
                requeue.within(self.sync_interval);
            }
            outcome => outcome?,
        }
        Ok(requeue.next())
    }

    async fn advance(
        &self,
        key: &Subject,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> anyhow::Result<()> {
        let lookup = match key {
            Subject::Work(name) => self.hub.work(name),
            Subject::OtherHub(_) => Lookup::Missing,
        };
        let work = match lookup {
            Lookup::Found(work) => work,
            Lookup::Unknown => return Ok(()),
            Lookup::Missing => return self.evict(key, work_state, requeue).await,
        };
        if work_state.work != work.uid || (work_state.deleting_since.is_some() && !work.deleting) {
            *work_state = Memory { work: work.uid.clone(), ..Memory::default() };
        }
        work_state.missing_since = None;
        if work.deleting && self.release_if_deleted_in_bulk(&work, work_state).await? {
            return Ok(());
        }
        match (&work.spec, self.records.get(key)) {
            // Not even deletion goes ahead, as the spec may ask to keep the objects.
            (Err(cause), _) => self.report_failure(&work, cause),
            (Ok(spec), _) if work.deleting => self.finalize(&work, spec, work_state, requeue).await?,
            _ if !work.held => {}
            (Ok(spec), Some(applied_work)) if applied_work.deleting => {
                self.hand_over(applied_work, spec, work_state, requeue).await?;
            }
            (Ok(spec), _) => self.apply(&work, spec, work_state, requeue).await?,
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

/// Runs `evaluation`, on a blocking thread if it has users' expressions. Their cost is bounded, but they could still
/// delay the watches.
async fn evaluate<T: Send + 'static>(
    has_expressions: bool,
    evaluation: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    if !has_expressions {
        return Ok(evaluation());
    }
    let joined = tokio::task::spawn_blocking(evaluation).await;
    joined.map_err(|_| {
        Error::Unavailable("the evaluation of an expression panicked or was cancelled".to_owned())
    })
}
