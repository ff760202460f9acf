//! Updates the cache on each watch event, and enqueues the replica sets that the event affects.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use windrose_api::cluster::{
    ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, Placement, PlacementDecision,
};
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_controller::{Key, Queue, Watch, WatchEvent};
use windrose_hub_cache::{CachedReplicaSet, CachedWork};
use windrose_render::ClusterFacts;
use windrose_telemetry::Readiness;
use windrose_work_store::{WorkEvent, WorkStore};

use super::Cache;

/// How much each work adds to its replica set's debounce. A reconcile looks at every work of its replica set, so
/// reports are debounced for longer in a larger one. That keeps the share of time spent deciding the same at any size.
const DEBOUNCE_PER_WORK: Duration = Duration::from_micros(200);
const MAX_DEBOUNCE: Duration = Duration::from_secs(2);

impl Cache {
    fn update_works(&mut self, event: WorkEvent<CachedWork>, queue: &Queue<Key>) {
        match event {
            WorkEvent::Seen(key, work) => self.update_work(&key, Some(Arc::new(work)), queue),
            WorkEvent::Gone(key) => self.update_work(&key, None, queue),
            WorkEvent::Batch { replica_set, works, read_error } => {
                for (key, work) in works {
                    self.works.set(&key, work.map(Arc::new));
                    self.observe_write(&replica_set, &key);
                }
                self.enqueue_with_dependents(&replica_set, self.debounce(&replica_set), queue);
                match read_error {
                    Some(why) => self.read_errors.insert(replica_set, why),
                    None => self.read_errors.remove(&replica_set),
                };
            }
            WorkEvent::Unreadable(_) | WorkEvent::Synced(_) => {}
        }
    }

    fn update_work(&mut self, key: &Key, work: Option<Arc<CachedWork>>, queue: &Queue<Key>) {
        let old = self.works.set(key, work.clone());
        for owner in [old, work].iter().flatten().filter_map(|work| work.owner.as_ref()) {
            self.observe_write(owner, key);
            self.enqueue_with_dependents(owner, self.debounce(owner), queue);
        }
    }

    /// Each write to a work repeats the one before, so one event stands for all of them.
    fn observe_write(&mut self, replica_set: &Key, work: &Key) {
        if let Some(state) = self.reconcile_states.get_mut(replica_set) {
            state.expectations.forget(work);
        }
    }

    fn enqueue_with_dependents(&self, replica_set: &Key, delay: Duration, queue: &Queue<Key>) {
        self.dependents
            .of(replica_set)
            .chain([replica_set])
            .for_each(|replica_set| queue.add_within(replica_set.clone(), delay));
    }

    /// A new summary from the status service changes no decision, so it is debounced like the works' reports.
    fn update_replica_set(&mut self, change: WatchEvent<CachedReplicaSet>, queue: &Queue<Key>) {
        let is_summary = matches!(&change, WatchEvent::Seen(key, new) if self.replica_sets.get(key).is_some_and(|old| {
            (&old.uid, old.generation, &old.finalizers) == (&new.uid, new.generation, &new.finalizers)
                && old.status.rollout == new.status.rollout
                && old.status.summary != new.status.summary
        }));
        let (WatchEvent::Seen(key, _) | WatchEvent::Unreadable(key, _) | WatchEvent::Gone(key)) = &change
        else {
            return;
        };
        let key = key.clone();
        let old = self.replica_sets.get(&key).cloned();
        self.replica_sets.update(change);
        self.blocked_removals
            .update(&key, self.replica_sets.get(&key).map(|replica_set| &replica_set.status.conditions));
        self.dependents.update(&key, old.as_deref(), self.replica_sets.get(&key).map(Arc::as_ref));
        self.enqueue_with_dependents(
            &key,
            if is_summary { self.debounce(&key) } else { Duration::ZERO },
            queue,
        );
    }

    fn debounce(&self, replica_set: &Key) -> Duration {
        debounce(self.works.count_of_replica_set(replica_set))
    }

    fn update_cluster(&mut self, change: WatchEvent<ClusterFacts>, queue: &Queue<Key>) {
        let removal_state = |facts: &ClusterFacts| (facts.terminating, facts.is_released);
        let (cluster, old) = match change {
            WatchEvent::Seen(key, facts) if self.cluster(&key.name) != Some(&facts) => {
                (key.name.clone(), self.clusters.insert(key.name, Arc::new(facts)))
            }
            WatchEvent::Gone(key) => (key.name.clone(), self.clusters.remove(&key.name)),
            _ => return,
        };
        let new = self.clusters.get(&cluster).map(Arc::as_ref);
        if self.availability.update(&cluster, new)
            || old.as_deref().map(removal_state) != new.map(removal_state)
        {
            let owners = self.works.on_cluster(&cluster).filter_map(|(_, work)| work.owner.as_ref());
            let selecting =
                self.selections.selecting(&cluster).flat_map(|placement| self.replica_sets.using(placement));
            for replica_set in owners.chain(selecting) {
                queue.add_within(replica_set.clone(), self.debounce(replica_set));
            }
        }
        // The cluster's labels decide its cluster sets, and the cluster sets decide the teams' grants. Its
        // agent's key decides the sealed keys.
        let with_access = self
            .works
            .on_cluster(&cluster)
            .filter(|(_, work)| work.grant_hash.is_some() || work.sealed().next().is_some());
        for replica_set in with_access.filter_map(|(_, work)| work.owner.as_ref()) {
            queue.add_within(replica_set.clone(), self.debounce(replica_set));
        }
        self.enqueue_for_cluster_change(Some(&cluster), queue);
    }

    fn enqueue_for_placements(&self, placements: impl IntoIterator<Item = Key>, queue: &Queue<Key>) {
        for placement in placements {
            self.replica_sets.using(&placement).for_each(|replica_set| queue.add(replica_set.clone()));
        }
    }

    /// Enqueues the replica sets that refer to Secrets in the namespace.
    pub(crate) fn enqueue_for_secrets(&mut self, namespace: &str, queue: &Queue<Key>) {
        for (key, state) in &mut self.reconcile_states {
            if *key.namespace == *namespace && state.secrets.is_some() {
                state.rendered.invalidate(|| true);
                queue.add_within(key.clone(), debounce(self.works.count_of_replica_set(key)));
            }
        }
    }

    /// Enqueues the replica sets that a change to `cluster` may affect. `None` stands for a change to the cluster sets
    /// or their bindings.
    fn enqueue_for_cluster_change(&mut self, cluster: Option<&str>, queue: &Queue<Key>) {
        for (key, state) in &mut self.reconcile_states {
            let selects = |cluster| {
                let targets = self
                    .replica_sets
                    .get(key)
                    .map(|replica_set| self.selections.targets(&key.namespace, replica_set));
                targets.is_some_and(|targets| targets.placement_of(cluster).is_some())
            };
            let has_new_facts = state.rendered.invalidate(|| cluster.is_none_or(selects));
            if has_new_facts || state.awaits_binding {
                queue.add_within(key.clone(), debounce(self.works.count_of_replica_set(key)));
            }
        }
    }
}

fn debounce(works: usize) -> Duration {
    DEBOUNCE_PER_WORK.saturating_mul(works.try_into().unwrap_or(u32::MAX)).min(MAX_DEBOUNCE)
}

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn run<'a>(
    client: &Client,
    readiness: &Readiness,
    store: &WorkStore,
    cache: &'a Mutex<Cache>,
    queue: &'a Queue<Key>,
) -> impl Future<Output = ()> + use<'a> {
    let replica_sets = Watch::of::<ManifestWorkReplicaSet>(client)
        .feed(readiness, move |change| cache.lock().update_replica_set(change, queue));
    let works = store.watch_for_writing(readiness, move |event| cache.lock().update_works(event, queue));
    let placements = Watch::of::<Placement>(client).feed(readiness, move |change| {
        let mut cache = cache.lock();
        let change = cache.scheduling_traces.record(change);
        let changed = cache.selections.update_placement(change, Timestamp::now());
        cache.enqueue_for_placements(changed, queue);
    });
    let decisions = Watch::of::<PlacementDecision>(client).feed(readiness, move |change| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_decision(change, Timestamp::now());
        cache.enqueue_for_placements(changed, queue);
    });
    let clusters = Watch::of::<ManagedCluster>(client)
        .feed(readiness, move |change| cache.lock().update_cluster(change, queue));
    let cluster_sets = Watch::of::<ManagedClusterSet>(client).feed(
        readiness,
        on_membership_change(cache, queue, |cache, change| {
            cache.cluster_sets.update_cluster_set(change).is_some()
        }),
    );
    let bindings = Watch::of::<ManagedClusterSetBinding>(client).feed(
        readiness,
        on_membership_change(cache, queue, |cache, change| {
            cache.cluster_sets.update_binding(change).is_some()
        }),
    );
    async {
        tokio::join!(replica_sets, works, placements, decisions, clusters, cluster_sets, bindings);
    }
}

/// The watch handler for cluster sets and bindings, whose changes can let a namespace use a cluster, or change a team's
/// grant.
fn on_membership_change<T>(
    cache: &Mutex<Cache>,
    queue: &Queue<Key>,
    update: fn(&mut Cache, WatchEvent<T>) -> bool,
) -> impl FnMut(WatchEvent<T>) {
    move |change| {
        let mut cache = cache.lock();
        if update(&mut cache, change) {
            let has_grant = |replica_set: &&Key| {
                cache.works.of_replica_set(replica_set).any(|(_, work)| work.grant_hash.is_some())
            };
            cache.works.owners().filter(has_grant).for_each(|replica_set| queue.add(replica_set.clone()));
            cache.enqueue_for_cluster_change(None, queue);
        }
    }
}
