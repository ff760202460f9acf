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
use windrose_api::work::{ManifestWork, ManifestWorkReplicaSet};
use windrose_controller::{Change, Key, Peers, Queue, Watch};
use windrose_hub_cache::{ReplicaSet, ReplicaSets, Selections, Work, WorkIndex, WorkReport};
use windrose_rollout::Progress;
use windrose_shards::{Page, Pages, Store};
use windrose_telemetry::Readiness;

use crate::counts::Tally;
use crate::notifier::{Signals, Topic};
use crate::spans;

/// A larger replica set is debounced for longer, so a burst of reports costs a few writes at any size.
const GATHER_PER_CLUSTER: Duration = Duration::from_micros(500);
const GATHER_AT_LEAST: Duration = Duration::from_millis(25);
const GATHER_AT_MOST: Duration = Duration::from_secs(1);

/// Everything that the summaries and the RPCs are computed from.
pub(crate) struct Cache {
    pub sets: ReplicaSets,
    pub selections: Selections,
    /// ManifestWorks and planned works alike.
    pub works: WorkIndex<Entry>,
    pub pages: Pages,
    connectivity: HashMap<Arc<str>, Connectivity>,
    /// One for each replica set that has works, whether or not the replica set itself is cached.
    pub aggregates: HashMap<Key, Aggregate>,
    pub signals: Signals,
    /// The replica sets whose status may need a write.
    unpublished: Queue<Key>,
    /// `None` if there can be no other replica.
    peers: Option<Peers>,
    /// An outcome in an initial list happened before this process started, so it is not traced.
    listed: Listed,
}

/// Which watches have finished their initial list.
#[derive(Default)]
struct Listed {
    works: bool,
    pages: bool,
}

/// A cached work, with the best outcome of its generation so far.
pub(crate) struct Entry {
    pub report: WorkReport,
    reached: Reached,
}

/// The best outcome that a generation has had. Each improvement gets one span.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reached {
    Nothing,
    Failure,
    Success,
}

/// What is accumulated from one replica set's works.
#[derive(Default)]
pub(crate) struct Aggregate {
    pub tally: Tally,
    /// One for each outcome that the replica set's status does not show yet. They end when that status is written.
    pub spans: Vec<Span>,
    /// When time alone will next change a work's state.
    pub deadline: Option<Timestamp>,
}

impl AsRef<Work> for Entry {
    fn as_ref(&self) -> &Work {
        &self.report.work
    }
}

impl Cache {
    pub(crate) fn new(publish_queue: Queue<Key>, peers: Option<Peers>) -> Self {
        Self {
            sets: ReplicaSets::default(),
            selections: Selections::default(),
            works: WorkIndex::default(),
            pages: Pages::default(),
            connectivity: HashMap::new(),
            aggregates: HashMap::new(),
            signals: Signals::default(),
            unpublished: publish_queue,
            peers,
            listed: Listed::default(),
        }
    }

    /// Every replica set that exists, or that a work names as its owner.
    pub(crate) fn keys(&self) -> Vec<Key> {
        self.sets.keys().chain(self.aggregates.keys()).cloned().collect()
    }

    /// Whether this replica records the work's outcome in traces and metrics. Every replica sees every work, and only
    /// one may record it.
    fn speaks_for(&self, key: &Key, work: &Work) -> bool {
        self.peers.as_ref().is_none_or(|peers| peers.owns(work.owner.as_ref().unwrap_or(key)))
    }

    pub(crate) fn update_set(&mut self, event: Change<ReplicaSet>) {
        let count = self.sets.keys().len();
        if let Some(key) = self.sets.update(event) {
            if self.sets.keys().len() != count {
                self.signals.wake(&Topic::Failures);
            }
            self.touch(&key);
        }
    }

    pub(crate) fn connectivity(&self, cluster: &str) -> Connectivity {
        self.connectivity.get(cluster).copied().unwrap_or_default()
    }

    pub(crate) fn update_cluster(&mut self, event: Change<Connectivity>) {
        let (cluster, old) = match event {
            Change::Seen(key, new) => (key.name.clone(), self.connectivity.insert(key.name, new)),
            Change::Gone(key) => (key.name.clone(), self.connectivity.remove(&key.name)),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return,
        };
        if old.unwrap_or_default() != self.connectivity(&cluster) {
            self.touch_users_of(self.selections.selecting(&cluster).cloned());
            self.signals.wake(&Topic::Failures);
            self.signals.wake(&Topic::Cluster(cluster));
        }
    }

    pub(crate) fn update_work(&mut self, event: Change<WorkReport>) {
        match event {
            Change::Seen(key, report) => self.put(key, Some(report)),
            Change::Gone(key) | Change::Unreadable(key, _) => self.put(key, None),
            Change::Synced => self.listed.works = true,
            Change::Interrupted(_) => {}
        }
    }

    fn update_page(&mut self, event: Change<Page>) {
        self.listed.pages |= matches!(event, Change::Synced);
        let Some(change) = self.pages.update(event) else { return };
        let works: Vec<_> = self
            .pages
            .works(&change)
            .map(|(key, planned)| (key, planned.map(|planned| planned.to_report())))
            .collect();
        works.into_iter().for_each(|(key, report)| self.put(key, report));
    }

    fn put(&mut self, key: Key, report: Option<WorkReport>) {
        let new = report.map(|report| Arc::new(self.enter(&key, report)));
        let old = self.works.set(&key, new.clone());
        let [old, new] = [&old, &new].map(|entry| entry.as_ref().map(|entry| &entry.report));
        self.recount(old, Tally::remove);
        self.recount(new, Tally::add);

        self.signals.wake(&Topic::Cluster(key.namespace));
        let mut versions = old.into_iter().chain(new);
        // A work that is still progressing may be past its deadline.
        if versions.clone().any(|report| {
            report.work.cause.is_some() || !matches!(report.work.progress, Progress::Succeeded { .. })
        }) {
            self.signals.wake(&Topic::Failures);
        }
        if versions.any(|report| !report.feedback.is_empty()) {
            self.signals.wake(&Topic::Feedback);
        }
    }

    /// Builds the cache entry. Adds a span to the work's trace if this is the first outcome of its generation, or its
    /// first success.
    fn enter(&mut self, key: &Key, report: WorkReport) -> Entry {
        let work = &report.work;
        let is_same = |old: &Work| (&old.uid, old.generation) == (&work.uid, work.generation);
        let old = self.works.get(key).filter(|old| is_same(&old.report.work));
        let before = old.map_or(Reached::Nothing, |old| old.reached);
        let best_outcome = match work.progress {
            Progress::Running { .. } => Reached::Nothing,
            Progress::Failed => Reached::Failure,
            Progress::Succeeded { .. } => Reached::Success,
        };
        if best_outcome > before
            && if work.is_planned { self.listed.pages } else { self.listed.works }
            && self.speaks_for(key, work)
            && let Some(span) = spans::of_outcome(key, &report)
            && let Some(owner) = &work.owner
        {
            self.aggregates.entry(owner.clone()).or_default().spans.push(span);
        }
        Entry { reached: best_outcome.max(before), report }
    }

    fn recount(&mut self, report: Option<&WorkReport>, count: fn(&mut Tally, &Work)) {
        let Some(work @ Work { owner: Some(owner), .. }) = report.map(|report| &report.work) else { return };
        count(&mut self.aggregates.entry(owner.clone()).or_default().tally, work);
        if self.works.count_of_set(owner) == 0 {
            self.aggregates.remove(owner);
        }
        self.touch(owner);
    }

    fn touch_users_of(&self, placements: impl IntoIterator<Item = Key>) {
        for placement in placements {
            self.sets.using(&placement).for_each(|key| self.touch(key));
        }
    }

    /// Enqueues the replica set for a status write, and notifies the watch RPCs that follow it.
    fn touch(&self, key: &Key) {
        self.signals.wake(&Topic::Rollout(key.clone()));
        let desired = self
            .sets
            .get(key)
            .and_then(|replica_set| replica_set.status.summary)
            .map(|summary| summary.desired_total);
        let size =
            self.works.count_of_set(key).max(desired.and_then(|total| total.try_into().ok()).unwrap_or(0));
        let debounce = GATHER_PER_CLUSTER.saturating_mul(size.try_into().unwrap_or(u32::MAX));
        self.unpublished.add_within(key.clone(), debounce.clamp(GATHER_AT_LEAST, GATHER_AT_MOST));
    }
}

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn follow<'a>(
    client: &Client,
    readiness: &Readiness,
    store: &Store,
    cache: &'a Mutex<Cache>,
) -> impl Future<Output = ()> + use<'a> {
    let replica_sets =
        Watch::of::<ManifestWorkReplicaSet>(client).feed(readiness, |event| cache.lock().update_set(event));
    let works = Watch::of::<ManifestWork>(client).feed(readiness, |event| cache.lock().update_work(event));
    let shards = store.watch_without_revisions().feed(readiness, |event| cache.lock().update_page(event));
    let placements = Watch::of::<Placement>(client).feed(readiness, |event| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_placement(event, Timestamp::now());
        cache.touch_users_of(changed);
    });
    let decisions = Watch::of::<PlacementDecision>(client).feed(readiness, |event| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_page(event, Timestamp::now());
        cache.touch_users_of(changed);
    });
    let clusters =
        Watch::of::<ManagedCluster>(client).feed(readiness, |event| cache.lock().update_cluster(event));
    async {
        tokio::join!(clusters, replica_sets, works, shards, placements, decisions);
    }
}
