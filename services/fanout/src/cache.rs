//! Fan-out's cache of the hub. `watches` fills it, and the controller and the RPCs take snapshots from it.

pub(crate) mod availability;
mod dependents;
pub(crate) mod state;
pub(crate) mod watches;

use std::collections::HashMap;
use std::sync::Arc;

use windrose_api::work::DeliveryMode;
use windrose_controller::Key;
use windrose_hub_cache::{
    BlockedRemovals, CachedReplicaSet, CachedWork, ClusterSets, ReplicaSetCache, Selections, Targets,
    WorkIndex,
};
use windrose_render::{ClusterFacts, ClustersWithFacts, Grants, RenderedRevision, Revision};
use windrose_rollout::{CycleSearch, Progress};
use windrose_work_store::{KeyedWorks, RolloutCache};

use self::availability::FleetAvailability;
use self::dependents::Dependents;
use self::state::ReconcileState;
use crate::decide::snapshot::{DependencyStatus, Snapshot};
use crate::spans::SchedulingTraces;
use crate::team::GrantResolver;

/// The watched objects, and the in-memory state of each replica set.
#[derive(Default)]
pub(crate) struct Cache {
    pub replica_sets: ReplicaSetCache,
    pub selections: Selections,
    pub works: WorkIndex<CachedWork>,
    /// By replica set: why some of its works cannot be read, and so are missing from `works`.
    read_errors: HashMap<Key, String>,
    /// The delivery mode for a replica set that has none yet.
    delivery: DeliveryMode,
    pub reconcile_states: HashMap<Key, ReconcileState>,
    pub scheduling_traces: SchedulingTraces,
    blocked_removals: BlockedRemovals,
    dependents: Dependents,
    pub cluster_sets: ClusterSets,
    clusters: HashMap<Arc<str>, Arc<ClusterFacts>>,
    availability: FleetAvailability,
}

impl Cache {
    pub(crate) fn new(delivery: DeliveryMode) -> Self {
        Self { delivery, ..Self::default() }
    }

    /// Every replica set that exists, or that a work names.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.replica_sets.keys().chain(self.works.owners())
    }

    pub(crate) fn works_of(&self, replica_set: &Key) -> KeyedWorks {
        self.works.of_replica_set(replica_set).map(|(key, work)| (key.clone(), work.clone())).collect()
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
        let works = self.works_of(key);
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
        let desired = self.read_errors.get(key).cloned().map_or(desired, Err);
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
        let adopted = || {
            self.works.of_replica_set(key).find(|(_, work)| !work.terminating).map(|(_, work)| work.delivery)
        };
        replica_set.status.delivery.or_else(adopted).unwrap_or(self.delivery)
    }

    /// Whether the replica set, its desired revision and its selections are still as in the snapshot.
    pub(crate) fn is_current(&self, Snapshot { key, replica_set: seen, targets, .. }: &Snapshot) -> bool {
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
}

impl RolloutCache for Cache {
    fn replica_set(&self, key: &Key) -> Option<&Arc<CachedReplicaSet>> {
        self.replica_sets.get(key)
    }

    fn cluster(&self, name: &str) -> Option<&ClusterFacts> {
        Cache::cluster(self, name)
    }

    /// The desired and the last good revision, unless the replica set is being deleted.
    fn deliverable_revisions(&self, key: &Key) -> Vec<Arc<RenderedRevision>> {
        let is_live = self.replica_sets.get(key).is_some_and(|replica_set| !replica_set.terminating);
        let Some(state) = self.reconcile_states.get(key).filter(|_| is_live) else { return Vec::new() };
        state.rendered.desired().into_iter().chain(&state.rendered.last_good).cloned().collect()
    }
}
