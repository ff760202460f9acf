//! The work controller: each reconcile applies, prunes or deletes the objects of one work.

mod action;
mod apply;
mod backoff;
mod batch;
mod bundle;
mod claims;
mod completion;
mod diagnose;
mod evict;
mod failure;
mod finalize;
mod hooks;
mod object_state;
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
use windrose_controller::{Queue, Requeue};
use windrose_telemetry::Readiness;

use self::backoff::RequeueTimer;
use self::diagnose::RelatedInformers;
use self::object_state::ObjectState;
use self::remove::PendingRemoval;
use crate::applied_work::AppliedWorkStore;
use crate::bundles::BundleCache;
use crate::cluster::{ClusterApi, Discovery, Error, ObjectTracker};
use crate::executor::ExecutorAuthorizer;
use crate::hub::{HubClient, HubConnection, WorkLookup};
use crate::options::{Feature, WorkOptions};
use crate::status;
use crate::work::Work;

/// Debounces changes to roles and bindings, and gives the API server's authorizer time to see them.
const RBAC_DEBOUNCE: Duration = Duration::from_millis(500);

/// The key of the work queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WorkKey {
    /// The name of a work. The work or its AppliedManifestWork may be missing.
    Work(Arc<str>),
    /// The name of an AppliedManifestWork whose work came from another hub.
    OtherHub(Arc<str>),
}

/// The settings, clients and caches that the reconciles of all works share.
struct Reconciler {
    cluster_name: String,
    sync_interval: Duration,
    eviction_grace: Option<Duration>,
    raw_feedback_limit: Option<usize>,
    hub: HubClient,
    bundles: BundleCache,
    api: ClusterApi,
    applied_works: Arc<AppliedWorkStore>,
    discovery: Discovery,
    tracker: ObjectTracker,
    informers: RelatedInformers,
    authorizer: ExecutorAuthorizer,
    work_states: Mutex<HashMap<WorkKey, WorkState>>,
}

/// The in-memory state of one work between reconciles. Losing it only costs requests.
#[derive(Default)]
struct WorkState {
    /// Another work of the same name starts with a new state.
    work_uid: String,
    /// When the deletion was first seen. A work that comes back under the same uid starts with a new state too.
    deleting_since: Option<Instant>,
    /// Since when the hub has lacked the work.
    missing_since: Option<Instant>,
    bundle_failing_since: Option<Instant>,
    objects: HashMap<ResourceIdentifier, ObjectState>,
    /// Objects that have left the work and are not removed yet.
    pending_removals: HashMap<ResourceIdentifier, PendingRemoval>,
    /// The generation that has a kind which the cluster does not serve, and since when.
    unresolved: Option<(i64, Instant)>,
    /// Since when the present operation has waited for nothing but the health of its last sync wave.
    last_wave_applied: Option<Instant>,
}

/// Runs the controller until the future is dropped. Calls `synced` once the works and the AppliedManifestWorks are
/// listed.
pub(crate) async fn run(
    options: &WorkOptions,
    cluster_name: &str,
    route: HubConnection,
    bundles: BundleCache,
    cluster: Client,
    synced: impl Fn(),
) {
    let api = ClusterApi::new(cluster);
    let workers = options.workload_agent_workers.get();
    let (queue, runner) = Queue::new("works");
    let applied_works =
        Arc::new(AppliedWorkStore::new(api.clone(), route.hash.clone(), options.agent_id.as_deref()));
    let (hub, reports) = HubClient::new(route, cluster_name, &applied_works, queue.clone());
    let reconciler = Reconciler {
        cluster_name: cluster_name.to_owned(),
        sync_interval: options.status_sync_interval,
        eviction_grace: options.eviction_grace(),
        raw_feedback_limit: options.raw_feedback_limit(),
        hub,
        bundles,
        applied_works,
        discovery: Discovery::new(api.clone()),
        tracker: ObjectTracker::new(
            api.clone(),
            queue.clone(),
            options.status_sync_interval,
            options.max_feedback_watch,
        ),
        informers: RelatedInformers::new(api.client(), &queue),
        authorizer: ExecutorAuthorizer::new(
            api.clone(),
            options.is_enabled(Feature::ExecutorValidatingCaches),
        ),
        api,
        work_states: Mutex::default(),
    };
    let works_synced = Readiness::default();
    let applied_works_synced = Readiness::default();
    let applied_works = reconciler.applied_works.run(queue.clone(), &applied_works_synced);
    let works = reconciler.hub.run(reports, workers, &works_synced, &applied_works_synced);
    let permissions = reconciler.authorizer.run(|| {
        for work in reconciler
            .hub
            .works()
            .iter()
            .filter(|work| work.spec.as_ref().is_ok_and(|spec| spec.executor.is_some()))
        {
            queue.add_within(WorkKey::Work(work.name.clone()), RBAC_DEBOUNCE);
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

impl Reconciler {
    async fn reconcile(&self, key: WorkKey) -> anyhow::Result<Requeue> {
        let mut work_state = self.work_states.lock().remove(&key).unwrap_or_default();
        let mut requeue = RequeueTimer::default();
        let outcome = self.reconcile_work(&key, &mut work_state, &mut requeue).await;
        if !work_state.is_empty() {
            self.work_states.lock().insert(key, work_state);
        }
        match outcome {
            // The cached AppliedManifestWork is stale, and its watch is about to update it.
            Err(error) if error.downcast_ref().is_some_and(Error::is_stale) => {
                requeue.within(self.sync_interval);
            }
            outcome => outcome?,
        }
        Ok(requeue.into_requeue())
    }

    async fn reconcile_work(
        &self,
        key: &WorkKey,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> anyhow::Result<()> {
        let lookup = match key {
            WorkKey::Work(name) => self.hub.work(name),
            WorkKey::OtherHub(_) => WorkLookup::Missing,
        };
        let work = match lookup {
            WorkLookup::Found(work) => work,
            WorkLookup::Unknown => return Ok(()),
            WorkLookup::Missing => {
                self.bundles.forget(key.name());
                return self.evict(key, work_state, requeue).await;
            }
        };
        if work_state.work_uid != work.uid || (work_state.deleting_since.is_some() && !work.deleting) {
            *work_state = WorkState { work_uid: work.uid.clone(), ..WorkState::default() };
        }
        work_state.missing_since = None;
        if work.deleting && self.release_if_deleted_in_bulk(&work, work_state).await? {
            return Ok(());
        }
        let Some(work) = self.with_bundle(work, work_state, requeue).await else { return Ok(()) };
        match (&work.spec, self.applied_works.get(key)) {
            // Not even deletion goes ahead, as the spec may ask to keep the objects.
            (Err(cause), _) => self.report_failure(&work, cause),
            (Ok(spec), _) if work.deleting => self.finalize(&work, spec, work_state, requeue).await?,
            _ if !work.has_finalizer => {}
            (Ok(spec), Some(applied_work)) if applied_work.deleting => {
                self.release_for_adoption(applied_work, spec, work_state, requeue).await?;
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

impl WorkState {
    fn is_empty(&self) -> bool {
        self.objects.is_empty()
            && self.pending_removals.is_empty()
            && self.unresolved.is_none()
            && self.deleting_since.is_none()
            && self.missing_since.is_none()
            && self.bundle_failing_since.is_none()
    }
}

impl WorkKey {
    fn name(&self) -> &Arc<str> {
        let (Self::Work(name) | Self::OtherHub(name)) = self;
        name
    }
}

impl fmt::Display for WorkKey {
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
