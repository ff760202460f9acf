//! What the watches have seen of the replica sets and their clusters, and what this process remembers of each poll.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tokio::time::Instant;
use windrose_api::cluster::{
    ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, Placement, PlacementDecision,
};
use windrose_api::work::{ManifestWorkReplicaSet, SourceStatus, VariantInput};
use windrose_controller::{Key, Queue, Watch, WatchEvent};
use windrose_hub_cache::{ClusterSets, DecisionConsistency, Selections};
use windrose_render::{ClusterFacts, ClustersWithFacts, VariantInputs};
use windrose_telemetry::Readiness;

use crate::fetch::SharedRepository;
use crate::replica_set::SourcedReplicaSet;

/// Clusters that are labelled one after another should give one revision, and not one each.
const CLUSTER_DEBOUNCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Cache {
    states: HashMap<Key, PollState>,
    selections: Selections,
    cluster_sets: ClusterSets,
    clusters: HashMap<Arc<str>, Arc<ClusterFacts>>,
}

/// A replica set, with what this process remembers of its last poll.
#[derive(Clone)]
pub(super) struct PollState {
    pub replica_set: Arc<SourcedReplicaSet>,
    /// When its source, its request for a refresh or a push was first seen. An earlier listing is too old for it.
    pub requested: Instant,
    /// Keeps their listings and files between polls.
    pub repositories: Vec<Arc<SharedRepository>>,
    pub outcome: Option<Arc<Outcome>>,
    /// Its clusters have been asked for, so a change to them must wake it.
    follows_clusters: bool,
}

/// What has come of the last version that was rendered. It holds for one generation and one refresh.
#[derive(Clone)]
pub(super) struct Outcome {
    pub status: SourceStatus,
    pub time: Instant,
    /// Of the values in Secrets and ConfigMaps.
    pub values_hash: String,
    pub digest: String,
    /// Set if no file outside this path matters.
    pub only_path: Option<String>,
    /// `None` unless the source depends on the clusters.
    pub clusters: Option<SeenClusters>,
    /// Keeps the chart's dependencies for its next version.
    pub _dependencies: Vec<Arc<SharedRepository>>,
}

/// The distinct inputs that a chart's clusters had.
#[derive(Clone)]
pub(super) struct SeenClusters {
    inputs: Arc<VariantInputs>,
    distinct: BTreeSet<Result<VariantInput, String>>,
}

impl PollState {
    /// Frees what only the replica that reconciles it needs.
    pub(super) fn forget(&mut self) {
        self.repositories.clear();
        self.outcome = None;
        self.follows_clusters = false;
    }
}

impl SeenClusters {
    pub(super) fn new(inputs: Arc<VariantInputs>, clusters: &ClustersWithFacts) -> Self {
        Self { distinct: clusters.iter().map(|(name, facts)| inputs.of(name, facts)).collect(), inputs }
    }

    /// While the `selected` clusters are not known, nothing counts as changed.
    pub(super) fn is_current(&self, selected: Option<ClustersWithFacts>) -> bool {
        selected.is_none_or(|clusters| Self::new(self.inputs.clone(), &clusters).distinct == self.distinct)
    }
}

impl Cache {
    pub(super) fn keys(&self) -> Vec<Key> {
        self.states.keys().cloned().collect()
    }

    pub(super) fn state(&self, key: &Key) -> Option<PollState> {
        self.states.get(key).cloned()
    }

    pub(super) fn remember(&mut self, key: &Key, change: impl FnOnce(&mut PollState)) {
        self.states.get_mut(key).map(change);
    }

    /// Does nothing if more has been asked for since `polled` was read.
    pub(super) fn remember_outcome(&mut self, key: &Key, polled: &SourcedReplicaSet, outcome: Outcome) {
        if let Some(state) =
            self.states.get_mut(key).filter(|state| state.replica_set.is_same_request(polled))
        {
            state.outcome = Some(Arc::new(outcome));
        }
    }

    /// The replica sets in the namespace that take pushes with this Secret.
    pub(crate) fn with_webhook<'a>(
        &'a self,
        namespace: &'a str,
        secret: &'a str,
    ) -> impl Iterator<Item = &'a Key> {
        let takes_pushes = move |(key, state): &(&Key, &PollState)| {
            *key.namespace == *namespace && state.replica_set.webhook_secret_name() == Some(secret)
        };
        self.states.iter().filter(takes_pushes).map(|(key, _)| key)
    }

    /// The selected clusters that the replica set's namespace may use. `None` while a placement is being scheduled.
    pub(super) fn selected_clusters(&mut self, key: &Key) -> Option<ClustersWithFacts> {
        let state = self.states.get_mut(key)?;
        state.follows_clusters = true;
        let selections: Vec<_> =
            state.replica_set.placements.iter().map(|placement| self.selections.of(placement)).collect();
        if selections.iter().any(|selection| selection.consistency == DecisionConsistency::Pending) {
            return None;
        }
        let names: BTreeSet<_> = selections.iter().flat_map(|selection| selection.members.keys()).collect();
        let is_bound = |facts: &ClusterFacts| {
            self.cluster_sets
                .bound_to(&key.namespace)
                .any(|(_, set)| set.contains(|label| facts.label(label)))
        };
        let known =
            names.into_iter().filter_map(|name| Some((name.clone(), self.clusters.get(name)?.clone())));
        Some(known.filter(|(_, facts)| is_bound(facts)).collect())
    }

    fn update_replica_set(&mut self, event: WatchEvent<SourcedReplicaSet>, queue: &Queue<Key>) {
        let (key, new) = match event {
            WatchEvent::Seen(key, new) if new.source.is_some() || new.status.is_some() => {
                (key, Arc::new(new))
            }
            WatchEvent::Seen(key, _) | WatchEvent::Unreadable(key, _) | WatchEvent::Gone(key) => {
                self.states.remove(&key);
                return;
            }
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        let Some(state) = self.states.get_mut(&key) else {
            let state = PollState {
                replica_set: new,
                requested: Instant::now(),
                repositories: Vec::new(),
                outcome: None,
                follows_clusters: false,
            };
            self.states.insert(key.clone(), state);
            return queue.add(key);
        };
        let old = std::mem::replace(&mut state.replica_set, new.clone());
        if !old.is_same_request(&new) {
            state.requested = Instant::now();
            state.outcome = None;
        }
        // A repository that hangs must not hold up the move to another.
        if old.source.as_ref().map(|source| source.url()) != new.source.as_ref().map(|source| source.url()) {
            state.repositories.clear();
        }
        // The rollout's progress changes the rest of its status all the time.
        if !old.is_same_request(&new) || (old.generation, &old.status) != (new.generation, &new.status) {
            queue.add(key.clone());
        }
        if let Some(secret) = new.webhook_secret_name().filter(|_| old.pushed != new.pushed) {
            let now = Instant::now();
            for pushed in self.with_webhook(&key.namespace, secret).cloned().collect::<Vec<_>>() {
                self.remember(&pushed, |state| state.requested = now);
                queue.add(pushed);
            }
        }
    }

    fn update_cluster(&mut self, event: WatchEvent<ClusterFacts>, queue: &Queue<Key>) {
        let cluster = match event {
            WatchEvent::Seen(key, facts) if self.clusters.get(&key.name).is_none_or(|old| **old != facts) => {
                self.clusters.insert(key.name.clone(), Arc::new(facts));
                key.name
            }
            WatchEvent::Gone(key) if self.clusters.remove(&key.name).is_some() => key.name,
            _ => return,
        };
        self.wake_followers(queue, |placement| self.selections.of(placement).members.contains_key(&cluster));
    }

    /// Wakes the replica sets that follow their clusters and have a placement that `is_affected`.
    fn wake_followers(&self, queue: &Queue<Key>, is_affected: impl Fn(&Key) -> bool) {
        for (key, state) in self.states.iter().filter(|(_, state)| state.follows_clusters) {
            if state.replica_set.placements.iter().any(&is_affected) {
                queue.add_within(key.clone(), CLUSTER_DEBOUNCE);
            }
        }
    }
}

/// Keeps the cache up to date for as long as the future is polled.
pub(super) fn watch<'a>(
    client: &Client,
    readiness: &Readiness,
    cache: &'a Mutex<Cache>,
    queue: &Queue<Key>,
) -> impl Future + use<'a> {
    fn handler<'a, T>(
        cache: &'a Mutex<Cache>,
        queue: &Queue<Key>,
        update: fn(&mut Cache, WatchEvent<T>, &Queue<Key>),
    ) -> impl FnMut(WatchEvent<T>) + use<'a, T> {
        let queue = queue.clone();
        move |event| update(&mut cache.lock(), event, &queue)
    }
    let replica_sets = handler(cache, queue, Cache::update_replica_set);
    let clusters = handler(cache, queue, Cache::update_cluster);
    let placements = handler(cache, queue, |cache, event, queue| {
        let changed = cache.selections.update_placement(event, Timestamp::now());
        cache.wake_followers(queue, |placement| changed.as_ref() == Some(placement));
    });
    let decisions = handler(cache, queue, |cache, event, queue| {
        let changed = cache.selections.update_decision(event, Timestamp::now());
        cache.wake_followers(queue, |placement| changed.contains(placement));
    });
    let cluster_sets = handler(cache, queue, |cache, event, queue| {
        let is_changed = cache.cluster_sets.update_cluster_set(event).is_some();
        cache.wake_followers(queue, |_| is_changed);
    });
    let bindings = handler(cache, queue, |cache, event, queue| {
        let namespace = cache.cluster_sets.update_binding(event);
        cache.wake_followers(queue, |placement| namespace.as_ref() == Some(&placement.namespace));
    });
    let replica_sets = Watch::of::<ManifestWorkReplicaSet>(client).feed(readiness, replica_sets);
    let clusters = Watch::of::<ManagedCluster>(client).feed(readiness, clusters);
    let placements = Watch::of::<Placement>(client).feed(readiness, placements);
    let decisions = Watch::of::<PlacementDecision>(client).feed(readiness, decisions);
    let cluster_sets = Watch::of::<ManagedClusterSet>(client).feed(readiness, cluster_sets);
    let bindings = Watch::of::<ManagedClusterSetBinding>(client).feed(readiness, bindings);
    async { tokio::join!(replica_sets, clusters, placements, decisions, cluster_sets, bindings) }
}
