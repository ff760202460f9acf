//! What fan-out knows of the hub, and which replica sets each change concerns.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde::Deserialize;
use windrose_api::cluster::{
    ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, Placement, PlacementDecision,
};
use windrose_api::work::{ManifestWork, ManifestWorkReplicaSet, REPLICA_SET_LABEL};
use windrose_controller::{Change, Key, Queue, Watch};
use windrose_fleet::{ClusterSets, ReplicaSet, ReplicaSets, Selections, Work, WorkIndex};
use windrose_telemetry::Readiness;

use crate::decide::Snapshot;
use crate::ledger::Ledger;

/// A reconcile looks at every work of its set, so reports gather for longer in a larger set. That
/// keeps the share of time spent deciding the same at any size.
const GATHER_PER_WORK: Duration = Duration::from_micros(200);
const GATHER_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Cache {
    pub sets: ReplicaSets,
    pub selections: Selections,
    pub works: WorkIndex<Work>,
    pub ledgers: HashMap<Key, Ledger>,
    cluster_sets: ClusterSets,
    cluster_labels: HashMap<Arc<str>, Labels>,
}

#[derive(Clone, Debug, Deserialize)]
struct Labelled {
    metadata: Labels,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Labels {
    #[serde(default)]
    labels: BTreeMap<Box<str>, Box<str>>,
}

impl Cache {
    /// Every set that exists, or that a work names.
    pub(crate) fn keys(&self) -> Vec<Key> {
        self.sets.keys().chain(self.works.owners()).cloned().collect()
    }

    pub(crate) fn snapshot(&self, key: &Key, set: Arc<ReplicaSet>) -> Snapshot {
        let works = self.works.of_set(key).map(|(key, work)| (key.clone(), work.clone())).collect();
        Snapshot { key: key.clone(), targets: self.selections.targets(&key.namespace, &set), set, works }
    }

    /// Whether the set and its selections are still those of the snapshot.
    pub(crate) fn is_current(&self, snapshot: &Snapshot) -> bool {
        self.sets.get(&snapshot.key).is_some_and(|set| {
            let selections = self.selections.targets(&snapshot.key.namespace, set).0;
            (&set.uid, set.generation, set.terminating) == (&snapshot.set.uid, snapshot.set.generation, false)
                && selections.iter().zip(&snapshot.targets.0).all(|(now, then)| Arc::ptr_eq(now, then))
        })
    }

    /// Whether the cluster is in a set that is bound to the namespace.
    pub(crate) fn is_bound(&self, namespace: &str, cluster: &str) -> bool {
        self.cluster_labels.get(cluster).is_some_and(|Labels { labels }| {
            self.cluster_sets
                .bound_to(namespace)
                .any(|(_, set)| set.contains(|key| labels.get(key).map(|it| &**it)))
        })
    }

    fn update_work(&mut self, change: Change<Work>, queue: &Queue<Key>) {
        let (key, work) = match change {
            Change::Seen(key, work) => (key, Some(Arc::new(work))),
            Change::Gone(key) => (key, None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return,
        };
        let old = self.works.set(&key, work.clone());
        for owner in old.iter().chain(&work).filter_map(|work| work.owner.as_ref()) {
            if let Some(ledger) = self.ledgers.get_mut(owner) {
                ledger.saw(&key);
            }
            queue.add_within(owner.clone(), self.gather(owner));
        }
    }

    /// A new summary from the status service changes no decision, so it gathers with the reports.
    fn update_set(&mut self, change: Change<ReplicaSet>, queue: &Queue<Key>) {
        let is_summary = matches!(&change, Change::Seen(key, new) if self.sets.get(key).is_some_and(|old| {
            (&old.uid, old.generation, &old.finalizers) == (&new.uid, new.generation, &new.finalizers)
                && old.status.rollout == new.status.rollout
                && old.status.summary != new.status.summary
        }));
        if let Some(set) = self.sets.update(change) {
            let delay = if is_summary { self.gather(&set) } else { Duration::ZERO };
            queue.add_within(set, delay);
        }
    }

    fn gather(&self, set: &Key) -> Duration {
        let works = u32::try_from(self.works.count_of_set(set)).unwrap_or(u32::MAX);
        GATHER_PER_WORK.saturating_mul(works).min(GATHER_LIMIT)
    }

    /// Returns whether the cluster may have joined a set.
    fn update_cluster(&mut self, change: Change<Labelled>) -> bool {
        match change {
            Change::Seen(key, Labelled { metadata }) => {
                self.cluster_labels.insert(key.name, metadata.clone()) != Some(metadata)
            }
            Change::Gone(key) => {
                self.cluster_labels.remove(&key.name);
                false
            }
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => false,
        }
    }

    fn wake_users_of(&self, placements: impl IntoIterator<Item = Key>, queue: &Queue<Key>) {
        for placement in placements {
            self.sets.using(&placement).for_each(|set| queue.add(set.clone()));
        }
    }

    fn wake_unbound(&self, queue: &Queue<Key>) {
        let waiting = self.ledgers.iter().filter(|(_, ledger)| ledger.awaits_binding);
        waiting.for_each(|(set, _)| queue.add(set.clone()));
    }
}

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn follow<'a>(
    client: &Client,
    readiness: &Readiness,
    cache: &'a Mutex<Cache>,
    queue: &'a Queue<Key>,
) -> impl Future<Output = ()> + use<'a> {
    let sets = Watch::of::<ManifestWorkReplicaSet>(client)
        .feed(readiness, move |change| cache.lock().update_set(change, queue));
    let works = Watch::of::<ManifestWork>(client)
        .labels(REPLICA_SET_LABEL)
        .feed(readiness, move |change| cache.lock().update_work(change, queue));
    let placements = Watch::of::<Placement>(client).feed(readiness, move |change| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_placement(change, Timestamp::now());
        cache.wake_users_of(changed, queue);
    });
    let pages = Watch::of::<PlacementDecision>(client).feed(readiness, move |change| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_page(change, Timestamp::now());
        cache.wake_users_of(changed, queue);
    });
    let clusters =
        Watch::of::<ManagedCluster>(client).feed(readiness, membership(cache, queue, Cache::update_cluster));
    let cluster_sets = Watch::of::<ManagedClusterSet>(client).feed(
        readiness,
        membership(cache, queue, |cache, change| cache.cluster_sets.update_set(change).is_some()),
    );
    let bindings = Watch::of::<ManagedClusterSetBinding>(client).feed(
        readiness,
        membership(cache, queue, |cache, change| cache.cluster_sets.update_binding(change).is_some()),
    );
    async {
        tokio::join!(sets, works, placements, pages, clusters, cluster_sets, bindings);
    }
}

/// An index for changes that can bring a cluster within a namespace's reach.
fn membership<T>(
    cache: &Mutex<Cache>,
    queue: &Queue<Key>,
    update: fn(&mut Cache, Change<T>) -> bool,
) -> impl FnMut(Change<T>) {
    move |change| {
        let mut cache = cache.lock();
        if update(&mut cache, change) {
            cache.wake_unbound(queue);
        }
    }
}
