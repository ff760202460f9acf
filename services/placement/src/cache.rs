//! What the scheduler knows of the hub. Each update returns the placements that it concerns.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use windrose_api::cluster::{ManagedClusterSet, ManagedClusterSetBinding};
use windrose_controller::{Key, WatchEvent};
use windrose_grpc_server::convert::count;
use windrose_hub_cache::{ClusterSets, ownership};
use windrose_telemetry::TraceParent;

use crate::cached_placement::{CachedPlacement, RawPlacement, cache_key};
use crate::cluster::{AddOnScores, Cluster, ClusterName, Clusters, ScoresByName};
use crate::decisions::{DecidedClusters, StoredDecision, StoredDecisions, clusters_in};
use crate::deselected::Deselected;
use crate::filter::{ClusterSetScope, FilterResult, SchedulingSnapshot, cluster_sets_of, is_member};
use crate::last_reconcile::{LastReconcile, ReconcileStart};
use crate::loads::Loads;
use crate::policy::SchedulingPolicy;
use crate::rank::Ranking;

/// The watched objects that scheduling reads, and what it remembers of each placement between reconciles.
#[derive(Default)]
pub(crate) struct Cache {
    clusters: Clusters,
    /// By cluster, which need not exist.
    scores: HashMap<Arc<str>, ScoresByName>,
    revision: u64,
    cluster_sets: ClusterSets,
    /// By [`cache_key`].
    entries: HashMap<Key, PlacementCacheEntry>,
    placement_of_decision: HashMap<Key, Key>,
    deselected: Deselected,
    loads: Loads,
    /// Placements whose PlacementDecisions have changed since they were counted into `loads`.
    uncounted: HashSet<Key>,
}

/// A placement and its PlacementDecisions. Either can exist without the other.
#[derive(Default)]
struct PlacementCacheEntry {
    placement: Option<Arc<CachedPlacement>>,
    decisions: StoredDecisions,
    /// A cluster or a cluster set that the placement reads has changed since its last reconcile began.
    dirty: bool,
    /// The RPC that made the placement dirty, if one did.
    cause: Option<TraceParent>,
    /// The last reconcile selected something, so the conditions do not depend on whether the cluster sets are empty.
    has_selection: bool,
    /// `loads` counts what the last reconcile selected, which the PlacementDecisions may not show yet.
    assumed: bool,
    last_reconcile: Option<LastReconcile>,
}

impl Cache {
    pub(crate) fn update_placement(
        &mut self,
        change: WatchEvent<RawPlacement>,
        now: Timestamp,
    ) -> Option<Key> {
        let (key, raw) = match change {
            WatchEvent::Seen(key, raw) => (cache_key(&key), Some(raw)),
            WatchEvent::Gone(key) => (cache_key(&key), None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => return None,
        };
        let old = self.entries.get(&key).and_then(|entry| entry.placement.as_ref());
        let is_replaced = |old: &&Arc<CachedPlacement>| raw.as_ref().is_none_or(|new| !new.has_uid(&old.uid));
        if let Some(checkpoint) = old.filter(is_replaced).and_then(|old| old.checkpoint.clone()) {
            self.deselected.set_last_choice(key.clone(), checkpoint.clusters, now);
        }
        self.edit(&key, |entry| {
            let placement = raw.map(|raw| CachedPlacement::new(raw, entry.placement.as_deref()));
            entry.assumed &= placement
                .as_ref()
                .is_some_and(|cached| cached.skip_reason.is_none() && cached.spec.policy.is_ok());
            entry.placement = placement.map(Arc::new);
        });
        Some(key)
    }

    pub(crate) fn update_decision(&mut self, change: WatchEvent<StoredDecision>, now: Timestamp) -> Vec<Key> {
        let (key, decision) = match change {
            WatchEvent::Seen(key, decision) => (key, Some(decision)),
            WatchEvent::Gone(key) => (key, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => {
                return Vec::new();
            }
        };
        let mut placement_keys = Vec::from_iter(self.placement_of_decision.remove(&key));
        if let Some(old) = placement_keys.first() {
            let staying: HashSet<_> = decision.iter().flat_map(StoredDecision::clusters).collect();
            let before = self.entries.get(old).and_then(|entry| entry.decisions.get(&key.name));
            let left = before.into_iter().flat_map(|decision| decision.clusters());
            self.deselected.add(
                old.clone(),
                left.filter(|name| !staying.contains(name)).cloned().collect(),
                now,
            );
            self.edit(old, |entry| drop(entry.decisions.remove(&key.name)));
        }
        if let Some(decision) = decision {
            let new = Key::new(key.namespace.clone(), decision.placement.clone());
            self.edit(&new, |entry| drop(entry.decisions.insert(key.name.clone(), Arc::new(decision))));
            self.placement_of_decision.insert(key, new.clone());
            placement_keys.push(new);
        }
        placement_keys.dedup();
        placement_keys
    }

    /// A cluster that cannot be read stays as it was last seen.
    pub(crate) fn update_cluster(&mut self, change: WatchEvent<Cluster>) -> Vec<Key> {
        match change {
            WatchEvent::Seen(key, cluster) => self.replace_cluster(&key.name, Some(cluster)),
            WatchEvent::Unreadable(key, _) if self.clusters.named(&key.name).is_none() => {
                self.replace_cluster(&key.name, Some(Cluster::default()))
            }
            WatchEvent::Gone(key) => self.replace_cluster(&key.name, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => Vec::new(),
        }
    }

    pub(crate) fn update_score(&mut self, change: WatchEvent<AddOnScores>) -> Vec<Key> {
        let (Key { namespace: cluster, name }, scores) = match change {
            WatchEvent::Seen(key, scores) => (key, Some(scores)),
            WatchEvent::Gone(key) => (key, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => {
                return Vec::new();
            }
        };
        let by_name = self.scores.entry(cluster.clone()).or_default();
        match scores {
            Some(scores) => by_name.insert(name, Arc::new(scores)),
            None => by_name.remove(&name),
        };
        if by_name.is_empty() {
            self.scores.remove(&cluster);
        }
        self.replace_cluster(&cluster, self.clusters.named(&cluster).cloned())
    }

    pub(crate) fn update_cluster_set(&mut self, change: WatchEvent<ManagedClusterSet>) -> Vec<Key> {
        let Some(cluster_set) = self.cluster_sets.update_cluster_set(change) else { return Vec::new() };
        let namespaces: HashSet<_> = self.cluster_sets.namespaces_of(&cluster_set).cloned().collect();
        self.mark_dirty(|_, placement, _| namespaces.contains(&placement.key.namespace))
    }

    pub(crate) fn update_binding(&mut self, change: WatchEvent<ManagedClusterSetBinding>) -> Vec<Key> {
        let Some(namespace) = self.cluster_sets.update_binding(change) else { return Vec::new() };
        self.mark_dirty(|_, placement, _| placement.key.namespace == namespace)
    }

    pub(crate) fn placements(&self) -> Vec<Key> {
        self.entries.keys().cloned().collect()
    }

    /// Forgets the last reconcile of a placement that another replica now schedules.
    pub(crate) fn hand_over(&mut self, key: &Key) {
        self.edit(key, |entry| (entry.assumed, entry.last_reconcile) = (false, None));
    }

    /// Whether and how the placement should be scheduled now. `None` if it is not ours to schedule.
    pub(crate) fn next_start(&self, key: &Key, now: Timestamp) -> Option<ReconcileStart> {
        let PlacementCacheEntry { placement, decisions, dirty, last_reconcile, .. } =
            self.entries.get(key)?;
        let placement = placement.as_ref().filter(|placement| placement.skip_reason.is_none())?;
        Some(
            last_reconcile.as_ref().map_or(ReconcileStart::FromCache, |last| {
                last.next(&placement.version, decisions, *dirty, now)
            }),
        )
    }

    pub(crate) fn decisions(&self, key: &Key) -> StoredDecisions {
        self.entries.get(key).map(|entry| entry.decisions.clone()).unwrap_or_default()
    }

    /// Begins a reconcile, which counts as interrupted until [`Cache::finish_reconcile`] is called.
    pub(crate) fn begin_reconcile(
        &mut self,
        key: &Key,
        decisions: &StoredDecisions,
        now: Timestamp,
    ) -> Option<SchedulingSnapshot> {
        let entry = self.entries.get_mut(key)?;
        let placement = entry.placement.clone().filter(|placement| placement.skip_reason.is_none())?;
        (entry.dirty, entry.has_selection, entry.last_reconcile) =
            (false, false, Some(LastReconcile::default()));
        Some(self.snapshot(placement, decisions, now))
    }

    pub(crate) fn take_cause(&mut self, key: &Key) -> Option<TraceParent> {
        self.entries.get_mut(key)?.cause.take()
    }

    pub(crate) fn snapshot(
        &self,
        placement: Arc<CachedPlacement>,
        decisions: &StoredDecisions,
        now: Timestamp,
    ) -> SchedulingSnapshot {
        let scope = ClusterSetScope::new(&self.cluster_sets, &placement);
        let clusters = self.clusters.clone();
        let key = cache_key(&placement.key);
        let decided = self.decided(&key, decisions, now);
        SchedulingSnapshot {
            placement,
            scope,
            clusters,
            decided,
            deselected: self.deselected.of(&key, now),
            now,
        }
    }

    /// The clusters in the PlacementDecisions, and those that were in them and have not been replaced. Neither deleting
    /// decisions, a mistake that is corrected, nor restoring the placement must move a workload.
    fn decided(&self, key: &Key, decisions: &StoredDecisions, now: Timestamp) -> DecidedClusters {
        let mut decided = DecidedClusters::new(decisions);
        let Some(saved) = self.entries.get(key).and_then(|entry| entry.placement.as_ref()) else {
            return decided;
        };
        if let Some(checkpoint) = saved.restoring(now) {
            // The PlacementDecisions may hold clusters that were chosen only because they were restored first.
            decided = DecidedClusters::default();
            decided.assume(&checkpoint.clusters);
        } else if saved.status.number_of_selected_clusters > Some(count(decided.clusters().len())) {
            let checkpoint = saved.checkpoint.as_ref().map(|checkpoint| &checkpoint.clusters[..]);
            decided.assume(checkpoint.unwrap_or(self.loads.selection_of(key)));
        } else if saved.spec.policy.as_ref().is_ok_and(|policy| policy.wanted.is_some()) {
            let earlier = self.earlier_choice(key, saved, now);
            if decided.clusters().all(|cluster| earlier.binary_search(cluster).is_ok()) {
                decided.assume(&earlier);
            }
        }
        decided
    }

    /// The clusters chosen before, sorted by name. A placement that comes from Git has no checkpoint. Its clusters then
    /// report the works of the rollout that has its name as orphans.
    fn earlier_choice(&self, key: &Key, placement: &CachedPlacement, now: Timestamp) -> Vec<ClusterName> {
        match (&placement.checkpoint, self.deselected.last_choice(key, now)) {
            (Some(checkpoint), _) if !checkpoint.clusters.is_empty() => checkpoint.clusters.clone(),
            (_, []) => {
                let work = ownership::work_name(&placement.key);
                let running = self.clusters.iter().filter(|cluster| cluster.orphans.contains(&work));
                running.map(|cluster| cluster.name.clone()).collect()
            }
            (_, last_choice) => last_choice.to_vec(),
        }
    }

    pub(crate) fn loads(&mut self) -> &Loads {
        for key in self.uncounted.drain() {
            if let Some(entry) = self.entries.get(&key).filter(|entry| !entry.assumed) {
                let decided: BTreeSet<_> = clusters_in(&entry.decisions).cloned().collect();
                self.loads.set(&key, decided.into_iter().collect());
            }
        }
        &self.loads
    }

    /// Ranks, and counts the selection as made at once. Placements that are scheduled side by side
    /// would otherwise all pick the same idle cluster.
    pub(crate) fn rank_and_assume<'a>(
        &mut self,
        policy: &SchedulingPolicy,
        snapshot: &'a SchedulingSnapshot,
        filtered: &FilterResult,
    ) -> Ranking<'a> {
        let key = cache_key(&snapshot.placement.key);
        let ranking = Ranking::new(policy, snapshot, filtered, &self.loads().excluding(&key));
        if let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.placement.is_some()) {
            let selected: Vec<_> = ranking.selected().map(|ranked| ranked.cluster.name.clone()).collect();
            (entry.assumed, entry.has_selection) = (true, !selected.is_empty());
            self.loads.set(&key, selected);
        }
        ranking
    }

    pub(crate) fn finish_reconcile(&mut self, key: &Key, last_reconcile: LastReconcile) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.last_reconcile = Some(last_reconcile);
        }
    }

    fn edit(&mut self, key: &Key, change: impl FnOnce(&mut PlacementCacheEntry)) {
        let entry = self.entries.entry(key.clone()).or_default();
        change(entry);
        if entry.placement.is_none() && entry.decisions.is_empty() {
            self.entries.remove(key);
            self.uncounted.remove(key);
            self.loads.set(key, Vec::new());
        } else if !entry.assumed {
            self.uncounted.insert(key.clone());
        }
    }

    fn replace_cluster(&mut self, name: &Arc<str>, cluster: Option<Cluster>) -> Vec<Key> {
        let old = self.clusters.named(name).cloned();
        let mut new = cluster.map(|cluster| Cluster {
            name: name.clone().into(),
            scores: self.scores.get(name).cloned().unwrap_or_default(),
            revision: old.as_ref().map_or(0, |old| old.revision),
            ..cluster
        });
        if old == new {
            return Vec::new();
        }
        self.revision += 1;
        new.iter_mut().for_each(|new| new.revision = self.revision);
        // Nothing tells which placements have a cluster that could not be read.
        let was_unreadable = old.as_ref().is_some_and(|old| old.document.is_none());
        let concerned = self.mark_dirty(|cluster_sets, placement, has_selection| {
            let is_candidate = |cluster: &&Cluster| {
                cluster.is_candidate()
                    && cluster_sets_of(cluster_sets, placement).any(|(_, rule)| is_member(rule, cluster))
            };
            let old = old.as_ref().filter(is_candidate);
            let new = new.as_ref().filter(is_candidate);
            was_unreadable
                || !has_selection && old.is_some() != new.is_some()
                || placement.spec.policy.as_ref().is_ok_and(|policy| policy.is_affected_by(old, new))
        });
        // A change made with kubectl leaves the stamp of an earlier RPC in place.
        let cause = new.as_ref().and_then(|new| new.trace_parent);
        let cause = cause.filter(|_| old.is_none_or(|old| old.trace_parent != cause));
        for key in &concerned {
            self.entries.entry(key.clone()).and_modify(|entry| entry.cause = cause);
        }
        self.clusters.set(name, new);
        concerned
    }

    /// Marks the placements that a change concerns as dirty, and returns the keys of those that were not dirty already.
    fn mark_dirty(&mut self, concerns: impl Fn(&ClusterSets, &CachedPlacement, bool) -> bool) -> Vec<Key> {
        let clean =
            self.entries.iter_mut().filter(|(_, entry)| !entry.dirty && entry.last_reconcile.is_some());
        let dirty = clean.filter_map(|(key, entry)| {
            entry.dirty = concerns(&self.cluster_sets, entry.placement.as_ref()?, entry.has_selection);
            entry.dirty.then(|| key.clone())
        });
        dirty.collect()
    }
}
