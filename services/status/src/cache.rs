//! The status service's cache of the hub. Each change enqueues the replica sets and notifies the watch RPCs that it
//! affects.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tracing::Span;
use windrose_api::cluster::{Connectivity, ManagedCluster, Placement, PlacementDecision};
use windrose_api::work::{DeliveryMode, ManifestWorkReplicaSet};
use windrose_controller::{Key, Peers, Queue, Watch, WatchEvent};
use windrose_hub_cache::{CachedReplicaSet, CachedWork, ReplicaSetCache, Selections, WorkIndex, WorkReport};
use windrose_rollout::Progress;
use windrose_telemetry::Readiness;
use windrose_work_store::{WorkEvent, WorkStore};

use crate::counts::WorkCounts;
use crate::notifier::{Notifier, Topic};
use crate::spans;

/// A larger replica set is debounced for longer, so a burst of reports costs a few writes at any size.
const DEBOUNCE_PER_CLUSTER: Duration = Duration::from_micros(500);
const MIN_DEBOUNCE: Duration = Duration::from_millis(25);
const MAX_DEBOUNCE: Duration = Duration::from_secs(1);

/// Everything that the summaries and the RPCs are computed from.
pub(crate) struct Cache {
    pub replica_sets: ReplicaSetCache,
    pub selections: Selections,
    pub works: WorkIndex<WorkEntry>,
    connectivity: HashMap<Arc<str>, Connectivity>,
    /// One for each replica set that has works, whether or not the replica set itself is cached.
    pub aggregates: HashMap<Key, ReplicaSetAggregate>,
    pub notifier: Notifier,
    /// The replica sets whose status may need a write.
    publish_queue: Queue<Key>,
    /// The other replicas of the status service. `None` if there can be none.
    peers: Option<Peers>,
    /// The delivery modes whose works have all been listed. An outcome in an initial list happened before this process
    /// started, so it is not traced.
    synced: Vec<DeliveryMode>,
}

/// A cached work, with the best outcome of its generation so far.
pub(crate) struct WorkEntry {
    pub report: WorkReport,
    best_outcome: BestOutcome,
}

/// The best outcome that a generation has had. Each improvement gets one span.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum BestOutcome {
    Nothing,
    Failure,
    Success,
}

/// The totals, pending spans and next deadline of one replica set's works.
#[derive(Default)]
pub(crate) struct ReplicaSetAggregate {
    pub work_counts: WorkCounts,
    /// One for each outcome that the replica set's status does not show yet. They end when that status is written.
    pub spans: Vec<Span>,
    /// When time alone will next change a work's state.
    pub recheck: Option<Timestamp>,
}

impl AsRef<CachedWork> for WorkEntry {
    fn as_ref(&self) -> &CachedWork {
        &self.report.work
    }
}

impl Cache {
    pub(crate) fn new(publish_queue: Queue<Key>, peers: Option<Peers>) -> Self {
        Self {
            replica_sets: ReplicaSetCache::default(),
            selections: Selections::default(),
            works: WorkIndex::default(),
            connectivity: HashMap::new(),
            aggregates: HashMap::new(),
            notifier: Notifier::default(),
            publish_queue,
            peers,
            synced: Vec::new(),
        }
    }

    /// Every replica set that exists, or that a work names as its owner.
    pub(crate) fn keys(&self) -> Vec<Key> {
        self.replica_sets.keys().chain(self.aggregates.keys()).cloned().collect()
    }

    /// Whether this replica records the work's outcome in traces and metrics. Every replica sees every work, and only
    /// one may record it.
    fn records_outcome_of(&self, key: &Key, work: &CachedWork) -> bool {
        self.peers.as_ref().is_none_or(|peers| peers.owns(work.owner.as_ref().unwrap_or(key)))
    }

    pub(crate) fn update_replica_set(&mut self, event: WatchEvent<CachedReplicaSet>) {
        let count = self.replica_sets.keys().len();
        if let Some(key) = self.replica_sets.update(event) {
            if self.replica_sets.keys().len() != count {
                self.notifier.notify(&Topic::Failures);
            }
            self.mark_dirty(&key);
        }
    }

    pub(crate) fn connectivity(&self, cluster: &str) -> Connectivity {
        self.connectivity.get(cluster).copied().unwrap_or_default()
    }

    pub(crate) fn update_cluster(&mut self, event: WatchEvent<Connectivity>) {
        let (cluster, old) = match event {
            WatchEvent::Seen(key, new) => (key.name.clone(), self.connectivity.insert(key.name, new)),
            WatchEvent::Gone(key) => (key.name.clone(), self.connectivity.remove(&key.name)),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        if old.unwrap_or_default() != self.connectivity(&cluster) {
            self.mark_users_dirty(self.selections.selecting(&cluster).cloned());
            self.notifier.notify(&Topic::Failures);
            self.notifier.notify(&Topic::Cluster(cluster));
        }
    }

    pub(crate) fn update_work(&mut self, event: WorkEvent<WorkReport>) {
        match event {
            WorkEvent::Seen(key, report) => self.put_work(key, Some(report)),
            WorkEvent::Gone(key) | WorkEvent::Unreadable(key) => self.put_work(key, None),
            WorkEvent::Batch { works, .. } => {
                works.into_iter().for_each(|(key, report)| self.put_work(key, report));
            }
            WorkEvent::Synced(delivery) if !self.synced.contains(&delivery) => self.synced.push(delivery),
            WorkEvent::Synced(_) => {}
        }
    }

    fn put_work(&mut self, key: Key, report: Option<WorkReport>) {
        let new = report.map(|report| Arc::new(self.build_entry(&key, report)));
        let old = self.works.set(&key, new.clone());
        let [old, new] = [&old, &new].map(|entry| entry.as_ref().map(|entry| &entry.report));
        self.recount(old, WorkCounts::remove);
        self.recount(new, WorkCounts::add);

        self.notifier.notify(&Topic::Cluster(key.namespace));
        let mut versions = old.into_iter().chain(new);
        // A work that is still progressing may be past its deadline.
        if versions.clone().any(|report| {
            report.work.cause.is_some() || !matches!(report.work.progress, Progress::Succeeded { .. })
        }) {
            self.notifier.notify(&Topic::Failures);
        }
        if versions.any(|report| !report.feedback.is_empty()) {
            self.notifier.notify(&Topic::Feedback);
        }
    }

    /// Builds the cache entry. Adds a span to the work's trace if this is the first outcome of its generation, or its
    /// first success.
    fn build_entry(&mut self, key: &Key, report: WorkReport) -> WorkEntry {
        let work = &report.work;
        let is_same = |old: &CachedWork| (&old.uid, old.generation) == (&work.uid, work.generation);
        let old = self.works.get(key).filter(|old| is_same(&old.report.work));
        let before = old.map_or(BestOutcome::Nothing, |old| old.best_outcome);
        let best_outcome = match work.progress {
            Progress::Running { .. } => BestOutcome::Nothing,
            Progress::Failed => BestOutcome::Failure,
            Progress::Succeeded { .. } => BestOutcome::Success,
        };
        if best_outcome > before
            && self.synced.contains(&work.delivery)
            && self.records_outcome_of(key, work)
            && let Some(span) = spans::of_outcome(key, &report)
            && let Some(owner) = &work.owner
        {
            self.aggregates.entry(owner.clone()).or_default().spans.push(span);
        }
        WorkEntry { best_outcome: best_outcome.max(before), report }
    }

    fn recount(&mut self, report: Option<&WorkReport>, count: fn(&mut WorkCounts, &CachedWork)) {
        let Some(work @ CachedWork { owner: Some(owner), .. }) = report.map(|report| &report.work) else {
            return;
        };
        count(&mut self.aggregates.entry(owner.clone()).or_default().work_counts, work);
        if self.works.count_of_replica_set(owner) == 0 {
            self.aggregates.remove(owner);
        }
        self.mark_dirty(owner);
    }

    fn mark_users_dirty(&self, placements: impl IntoIterator<Item = Key>) {
        for placement in placements {
            self.replica_sets.using(&placement).for_each(|key| self.mark_dirty(key));
        }
    }

    /// Enqueues the replica set for a status write, and notifies the watch RPCs that follow it.
    fn mark_dirty(&self, key: &Key) {
        self.notifier.notify(&Topic::Rollout(key.clone()));
        let desired = self
            .replica_sets
            .get(key)
            .and_then(|replica_set| replica_set.status.summary)
            .map(|summary| summary.desired_total);
        let size = self
            .works
            .count_of_replica_set(key)
            .max(desired.and_then(|total| total.try_into().ok()).unwrap_or(0));
        let debounce = DEBOUNCE_PER_CLUSTER.saturating_mul(size.try_into().unwrap_or(u32::MAX));
        self.publish_queue.add_within(key.clone(), debounce.clamp(MIN_DEBOUNCE, MAX_DEBOUNCE));
    }
}

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn run_watches<'a>(
    client: &Client,
    readiness: &Readiness,
    store: &WorkStore,
    cache: &'a Mutex<Cache>,
) -> impl Future<Output = ()> + use<'a> {
    let replica_sets = Watch::of::<ManifestWorkReplicaSet>(client)
        .feed(readiness, |event| cache.lock().update_replica_set(event));
    let works = store.watch_reports(readiness, |event| cache.lock().update_work(event));
    let placements = Watch::of::<Placement>(client).feed(readiness, |event| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_placement(event, Timestamp::now());
        cache.mark_users_dirty(changed);
    });
    let decisions = Watch::of::<PlacementDecision>(client).feed(readiness, |event| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_decision(event, Timestamp::now());
        cache.mark_users_dirty(changed);
    });
    let clusters =
        Watch::of::<ManagedCluster>(client).feed(readiness, |event| cache.lock().update_cluster(event));
    async {
        tokio::join!(clusters, replica_sets, works, placements, decisions);
    }
}
