//! Feeds the cache from the hub, and queues the placements that each change concerns.

use std::fmt::Debug;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use windrose_api::cluster::{
    AddOnPlacementScore, ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, Placement,
    PlacementDecision,
};
use windrose_controller::{Key, Queue, Watch, WatchEvent};
use windrose_telemetry::Readiness;

use crate::cache::Cache;

/// Clusters change in bursts. Waiting this long lets one reconcile serve many changes.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn follow<'a>(
    client: &Client,
    readiness: &Readiness,
    cache: &'a Mutex<Cache>,
    queue: &'a Queue<Key>,
) -> impl Future<Output = ()> + use<'a> {
    let updater = CacheUpdater { cache, queue, readiness: readiness.clone() };
    let placements = updater.feed(Watch::of::<Placement>(client), Duration::ZERO, |cache, change| {
        cache.update_placement(change, Timestamp::now())
    });
    let decisions = updater.feed(Watch::of::<PlacementDecision>(client), DEBOUNCE, |cache, change| {
        cache.update_decision(change, Timestamp::now())
    });
    let clusters = updater.feed(Watch::of::<ManagedCluster>(client), DEBOUNCE, Cache::update_cluster);
    let scores = updater.feed(Watch::of::<AddOnPlacementScore>(client), DEBOUNCE, Cache::update_score);
    let cluster_sets =
        updater.feed(Watch::of::<ManagedClusterSet>(client), DEBOUNCE, Cache::update_cluster_set);
    let bindings =
        updater.feed(Watch::of::<ManagedClusterSetBinding>(client), DEBOUNCE, Cache::update_binding);
    async {
        tokio::join!(placements, decisions, clusters, scores, cluster_sets, bindings);
    }
}

/// Applies watch events to the cache, and enqueues the placements that they concern.
struct CacheUpdater<'a> {
    cache: &'a Mutex<Cache>,
    queue: &'a Queue<Key>,
    readiness: Readiness,
}

impl<'a> CacheUpdater<'a> {
    fn feed<T, I>(
        &self,
        watch: Watch,
        delay: Duration,
        update: fn(&mut Cache, WatchEvent<T>) -> I,
    ) -> impl Future<Output = ()> + use<'a, T, I>
    where
        T: DeserializeOwned + Clone + Debug + Send + 'static,
        I: IntoIterator<Item = Key>,
    {
        let Self { cache, queue, .. } = *self;
        watch.feed(&self.readiness, move |change| {
            update(&mut cache.lock(), change).into_iter().for_each(|key| queue.add_within(key, delay));
        })
    }
}
