//! Fan-out's cache of the hub, and which replica sets to enqueue for each watch event.

pub(crate) mod availability;
mod dependents;
pub(crate) mod state;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use windrose_api::cluster::{
    ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, Placement, PlacementDecision,
};
use windrose_api::work::{DeliveryMode, ManifestWork, ManifestWorkReplicaSet, REPLICA_SET_LABEL};
use windrose_controller::{Key, Queue, Watch, WatchEvent};
use windrose_hub_cache::{
    BlockedRemovals, CachedReplicaSet, CachedWork, ClusterSets, ReplicaSetCache, Selections, Targets,
    WorkIndex,
};
use windrose_render::{ClusterFacts, Revision};
use windrose_rollout::{CycleSearch, Progress};
use windrose_shards::{RolloutShards, Shard, ShardIndex, ShardStore};
use windrose_telemetry::Readiness;

use crate::cache::availability::FleetAvailability;
use crate::decide::WorkWrite;
use crate::cache::dependents::Dependents;
use crate::rendered::{ClustersWithFacts, RenderedRevision};
use crate::decide::snapshot::{DependencyStatus, Snapshot};
use crate::spans::{SchedulingTraces, WriteSpan};
use crate::cache::state::ReconcileState;
use crate::team::{GrantResolver, Grants};

/// How much each work adds to its replica set's debounce. A reconcile looks at every work of its replica set, so
/// reports are debounced for longer in a larger one. That keeps the share of time spent deciding the same at any size.
const DEBOUNCE_PER_WORK: Duration = Duration::from_micros(200);
const MAX_DEBOUNCE: Duration = Duration::from_secs(2);

/// The watched objects, and the in-memory state of each replica set.
#[derive(Default)]
pub(crate) struct Cache {
    pub replica_sets: ReplicaSetCache,
    pub selections: Selections,
    /// ManifestWorks and planned works alike.
    pub works: WorkIndex<CachedWork>,
    pub shards: ShardIndex,
    /// The delivery mode for a replica set that has none yet.
    pub delivery: DeliveryMode,
    pub reconcile_states: HashMap<Key, ReconcileState>,
    pub scheduling_traces: SchedulingTraces,
    /// The uid of each replica set whose works this process has lately deleted, and when it did.
    pub torn_down: HashMap<Key, (String, Timestamp)>,
    blocked_removals: BlockedRemovals,
    dependents: Dependents,
    pub cluster_sets: ClusterSets,
    clusters: HashMap<Arc<str>, Arc<ClusterFacts>>,
    availability: FleetAvailability,
}

/// A write to a work that is about to be sent.
pub(crate) struct PendingWrite {
    /// How many times this write has been tried before.
    pub earlier_attempts: u32,
    pub trace: WriteSpan,
}

impl Cache {
    /// Every replica set that exists, or that a work or a shard names.
    pub(crate) fn keys(&self) -> Vec<Key> {
        self.replica_sets
            .keys()
            .chain(self.works.owners())
            .chain(self.shards.replica_sets())
            .cloned()
            .collect()
    }

    pub(crate) fn reconcile_state(&mut self, replica_set: &Key) -> &mut ReconcileState {
        self.reconcile_states.entry(replica_set.clone()).or_default()
    }

    pub(crate) fn snapshot(
        &self,
        key: &Key,
        replica_set: Arc<CachedReplicaSet>,
        targets: Targets,
        desired: Result<Arc<RenderedRevision>, String>,
    ) -> Snapshot {
        let works = self.works.of_replica_set(key).map(|(key, work)| (key.clone(), work.clone())).collect();
        let is_last_good = desired
            .as_ref()
            .is_ok_and(|desired| replica_set.status.current_revision.as_deref() == Some(&desired.id));
        let dependencies = replica_set
            .depends_on
            .iter()
            .map(|name| self.dependency_status(key, name, is_last_good))
            .collect();
        let cycle = self.cycle(key, &replica_set);
        // Works that cannot be read would look as if they were missing.
        let desired = self
            .shards
            .of(key)
            .and_then(RolloutShards::read_error)
            .map_or(desired, |why| Err(why.to_owned()));
        let delivery = self.delivery_of(key, &replica_set);
        let key = key.clone();
        let availability = self.availability.clone();
        Snapshot {
            key,
            replica_set,
            targets,
            availability,
            delivery,
            works,
            desired,
            last_good: None,
            archived: None,
            dependencies,
            cycle,
        }
    }

    /// A replica set keeps the delivery mode that it began with, or the mode of the works that it adopts. Moving a work
    /// would give it another uid, which an agent may take for a deletion.
    fn delivery_of(&self, key: &Key, replica_set: &CachedReplicaSet) -> DeliveryMode {
        let of = |work: &CachedWork| {
            if work.is_planned { DeliveryMode::Direct } else { DeliveryMode::ManifestWorks }
        };
        let adopted =
            || self.works.of_replica_set(key).find(|(_, work)| !work.terminating).map(|(_, work)| of(work));
        replica_set.status.delivery.or_else(adopted).unwrap_or(self.delivery)
    }

    /// Records an expectation for each action. Returns `None` if the replica set or its selection has changed since the
    /// snapshot.
    pub(crate) fn expect_writes(
        &mut self,
        snapshot: &Snapshot,
        actions: &[WorkWrite],
    ) -> Option<Vec<PendingWrite>> {
        let state = self.is_current(snapshot).then(|| self.reconcile_state(&snapshot.key))?;
        let now = Timestamp::now();
        let begin = |action: &WorkWrite| PendingWrite {
            trace: state.trace.start_write_span(action),
            earlier_attempts: state.expect_write(&action.work, now),
        };
        Some(actions.iter().map(begin).collect())
    }

    /// Whether the replica set, its desired revision and its selections are still as in the snapshot.
    fn is_current(&self, Snapshot { key, replica_set: seen, targets, .. }: &Snapshot) -> bool {
        self.replica_sets.get(key).is_some_and(|replica_set| {
            (&replica_set.uid, replica_set.generation, replica_set.terminating)
                == (&seen.uid, seen.generation, false)
                && replica_set.abort_target_revision() == seen.abort_target_revision()
                && self.selections.targets(&key.namespace, replica_set).ptr_eq(targets)
        })
    }

    pub(crate) fn cluster(&self, name: &str) -> Option<&ClusterFacts> {
        self.clusters.get(name).map(Arc::as_ref)
    }

    /// `None` unless the cluster is in a cluster set that is bound to the namespace.
    pub(crate) fn bound_cluster(&self, namespace: &str, cluster: &str) -> Option<&Arc<ClusterFacts>> {
        self.clusters.get(cluster).filter(|facts| {
            self.cluster_sets
                .bound_to(namespace)
                .any(|(_, cluster_set)| cluster_set.contains(|key| facts.label(key)))
        })
    }

    /// Every cluster that the namespace may use.
    pub(crate) fn clusters_bound_to(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = (&Arc<str>, &Arc<ClusterFacts>)> {
        self.clusters.iter().filter(move |(cluster, _)| self.bound_cluster(namespace, cluster).is_some())
    }

    /// The selected clusters that the namespace may use.
    pub(crate) fn selected_clusters(&self, namespace: &str, targets: &Targets) -> ClustersWithFacts {
        let selected = (0..targets.0.len()).flat_map(|position| targets.clusters_of(position));
        selected
            .filter_map(|name| Some((name.clone(), self.bound_cluster(namespace, name)?.clone())))
            .collect()
    }

    pub(crate) fn grant_resolver<'a>(&'a self, team: &'a str) -> GrantResolver<'a> {
        GrantResolver::new(team, &self.cluster_sets)
    }

    /// `None` unless the revision runs as the team of the replica set's namespace.
    pub(crate) fn grants(
        &self,
        replica_set: &Key,
        revision: &Revision,
        clusters: &ClustersWithFacts,
    ) -> Option<Grants> {
        revision
            .runs_as(&replica_set.namespace)
            .then(|| self.grant_resolver(&replica_set.namespace).on_each(clusters))
    }

    /// Finds the clusters on which the dependency `name` has succeeded. A new revision may need the dependency's latest
    /// revision, so only that counts. If the dependent's revision `is_last_good`, any revision counts.
    fn dependency_status(&self, dependent: &Key, name: &Arc<str>, is_last_good: bool) -> DependencyStatus {
        let key = Key::new(dependent.namespace.clone(), name.clone());
        let succeeded_on =
            self.replica_sets.get(&key).filter(|replica_set| !replica_set.terminating).map(|replica_set| {
                let is_latest = |work: &CachedWork| {
                    work.revision == replica_set.revision_id && replica_set.abort_target_revision().is_none()
                };
                let succeeded = self.works.of_replica_set(&key).filter(|(_, work)| {
                    matches!(work.progress, Progress::Succeeded { .. })
                        && !work.terminating
                        && (is_last_good || is_latest(work))
                });
                succeeded.map(|(work, _)| work.namespace.clone()).collect()
            });
        DependencyStatus { name: name.clone(), succeeded_on }
    }

    fn cycle(&self, key: &Key, replica_set: &CachedReplicaSet) -> Option<String> {
        replica_set.depends_on.first()?;
        CycleSearch::run(&key.name, |name| {
            let saved = self.replica_sets.get(&Key::new(key.namespace.clone(), name)).map(Arc::as_ref);
            let found = if name == &*key.name { Some(replica_set) } else { saved };
            found.map_or(&[], |found| &found.depends_on)
        })
    }

    fn update_work(&mut self, change: WatchEvent<CachedWork>, queue: &Queue<Key>) {
        let (key, work) = match change {
            WatchEvent::Seen(key, work) => (key, Some(Arc::new(work))),
            WatchEvent::Gone(key) => (key, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        let old = self.works.set(&key, work.clone());
        for owner in old.iter().chain(&work).filter_map(|work| work.owner.as_ref()) {
            if let Some(state) = self.reconcile_states.get_mut(owner) {
                state.observe(&key);
            }
            self.enqueue_with_dependents(owner, self.debounce(owner), queue);
        }
    }

    fn update_shard(&mut self, change: WatchEvent<Shard>, queue: &Queue<Key>) {
        let Some(changed) = self.shards.update(change) else { return };
        let works: Vec<_> = self
            .shards
            .works(&changed)
            .map(|(key, planned)| (key, planned.map(|work| work.to_work())))
            .collect();
        for (key, work) in works {
            self.works.set(&key, work.map(Arc::new));
            self.reconcile_states.entry(changed.replica_set.clone()).and_modify(|state| state.observe(&key));
        }
        self.enqueue_with_dependents(&changed.replica_set, self.debounce(&changed.replica_set), queue);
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
        // The cluster's labels decide its cluster sets, and the cluster sets decide the teams' grants.
        let team_works = self.works.on_cluster(&cluster).filter(|(_, work)| work.grant_hash.is_some());
        for replica_set in team_works.filter_map(|(_, work)| work.owner.as_ref()) {
            queue.add_within(replica_set.clone(), self.debounce(replica_set));
        }
        self.enqueue_for_cluster_change(Some(&cluster), queue);
    }

    fn enqueue_for_placements(&self, placements: impl IntoIterator<Item = Key>, queue: &Queue<Key>) {
        for placement in placements {
            self.replica_sets.using(&placement).for_each(|replica_set| queue.add(replica_set.clone()));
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
            let has_new_facts = state.depends_on_facts && cluster.is_none_or(selects);
            state.has_new_facts |= has_new_facts;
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
pub(crate) fn watch<'a>(
    client: &Client,
    readiness: &Readiness,
    store: &ShardStore,
    cache: &'a Mutex<Cache>,
    queue: &'a Queue<Key>,
) -> impl Future<Output = ()> + use<'a> {
    let replica_sets = Watch::of::<ManifestWorkReplicaSet>(client)
        .feed(readiness, move |change| cache.lock().update_replica_set(change, queue));
    let works = Watch::of::<ManifestWork>(client)
        .labels(REPLICA_SET_LABEL)
        .feed(readiness, move |change| cache.lock().update_work(change, queue));
    let shards = store.feed(readiness, move |change| cache.lock().update_shard(change, queue));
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
        on_membership_change(cache, queue, |cache, change| cache.cluster_sets.update_set(change).is_some()),
    );
    let bindings = Watch::of::<ManagedClusterSetBinding>(client).feed(
        readiness,
        on_membership_change(cache, queue, |cache, change| {
            cache.cluster_sets.update_binding(change).is_some()
        }),
    );
    async {
        tokio::join!(replica_sets, works, shards, placements, decisions, clusters, cluster_sets, bindings);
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
