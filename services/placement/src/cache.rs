//! What the scheduler knows of the hub. Each update returns the placements that it concerns.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use windrose_api::cluster::{ManagedClusterSet, ManagedClusterSetBinding};
use windrose_controller::{Change, Key};
use windrose_grpc_server::convert::count;
use windrose_hub_cache::{ClusterSets, ownership};
use windrose_telemetry::TraceParent;

use crate::cached_placement::{RawPlacement, Subject, file_key};
use crate::cluster::{Cluster, ClusterName, Clusters, ScoreSheet, ScoreSheets};
use crate::decisions::{Holdings, Pages, StoredPage, clusters_in};
use crate::deselected::Deselected;
use crate::filter::{Scope, Screening, Snapshot, is_member, sets_of};
use crate::last_reconcile::{LastPass, Start};
use crate::loads::Loads;
use crate::policy::Policy;
use crate::rank::Ranking;

#[derive(Default)]
pub(crate) struct Cache {
    clusters: Clusters,
    /// By cluster, which need not exist.
    scores: HashMap<Arc<str>, ScoreSheets>,
    revision: u64,
    sets: ClusterSets,
    /// By [`cache_key`].
    files: HashMap<Key, File>,
    file_of_page: HashMap<Key, Key>,
    deselected: Deselected,
    loads: Loads,
    /// Placements whose PlacementDecisions have changed since they were counted into `loads`.
    uncounted: HashSet<Key>,
}

/// A placement and its PlacementDecisions. Either can exist without the other.
#[derive(Default)]
struct File {
    subject: Option<Arc<Subject>>,
    pages: Pages,
    /// A cluster or a cluster set that the placement reads has changed since its last reconcile began.
    stirred: bool,
    /// The RPC that made the placement dirty, if one did.
    cause: Option<TraceParent>,
    /// The last reconcile selected something, so the conditions do not depend on whether the cluster sets are empty.
    has_selection: bool,
    /// `loads` counts what the last reconcile selected, which the PlacementDecisions may not show yet.
    assumed: bool,
    last_pass: Option<LastPass>,
}

impl Cache {
    pub(crate) fn update_placement(&mut self, change: Change<RawPlacement>, now: Timestamp) -> Option<Key> {
        let (key, raw) = match change {
            Change::Seen(key, raw) => (file_key(&key), Some(raw)),
            Change::Gone(key) => (file_key(&key), None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return None,
        };
        let old = self.files.get(&key).and_then(|entry| entry.subject.as_ref());
        let is_replaced = |old: &&Arc<Subject>| raw.as_ref().is_none_or(|new| !new.has_uid(&old.uid));
        if let Some(checkpoint) = old.filter(is_replaced).and_then(|old| old.checkpoint.clone()) {
            self.deselected.set_last_choice(key.clone(), checkpoint.clusters, now);
        }
        self.edit(&key, |entry| {
            let placement = raw.map(|raw| Subject::new(raw, entry.subject.as_deref()));
            entry.assumed &= placement
                .as_ref()
                .is_some_and(|cached| cached.exemption.is_none() && cached.spec.policy.is_ok());
            entry.subject = placement.map(Arc::new);
        });
        Some(key)
    }

    pub(crate) fn update_page(&mut self, change: Change<StoredPage>, now: Timestamp) -> Vec<Key> {
        let (key, decision) = match change {
            Change::Seen(key, decision) => (key, Some(decision)),
            Change::Gone(key) => (key, None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return Vec::new(),
        };
        let mut placement_keys = Vec::from_iter(self.file_of_page.remove(&key));
        if let Some(old) = placement_keys.first() {
            let staying: HashSet<_> = decision.iter().flat_map(StoredPage::clusters).collect();
            let before = self.files.get(old).and_then(|entry| entry.pages.get(&key.name));
            let left = before.into_iter().flat_map(|decision| decision.clusters());
            self.deselected.add(
                old.clone(),
                left.filter(|name| !staying.contains(name)).cloned().collect(),
                now,
            );
            self.edit(old, |entry| drop(entry.pages.remove(&key.name)));
        }
        if let Some(decision) = decision {
            let new = Key::new(key.namespace.clone(), decision.placement.clone());
            self.edit(&new, |entry| drop(entry.pages.insert(key.name.clone(), Arc::new(decision))));
            self.file_of_page.insert(key, new.clone());
            placement_keys.push(new);
        }
        placement_keys.dedup();
        placement_keys
    }

    /// A cluster that cannot be read stays as it was last seen.
    pub(crate) fn update_cluster(&mut self, change: Change<Cluster>) -> Vec<Key> {
        match change {
            Change::Seen(key, cluster) => self.replace_cluster(&key.name, Some(cluster)),
            Change::Unreadable(key, _) if self.clusters.named(&key.name).is_none() => {
                self.replace_cluster(&key.name, Some(Cluster::default()))
            }
            Change::Gone(key) => self.replace_cluster(&key.name, None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => Vec::new(),
        }
    }

    pub(crate) fn update_score(&mut self, change: Change<ScoreSheet>) -> Vec<Key> {
        let (Key { namespace: cluster, name }, scores) = match change {
            Change::Seen(key, scores) => (key, Some(scores)),
            Change::Gone(key) => (key, None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return Vec::new(),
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

    pub(crate) fn update_set(&mut self, change: Change<ManagedClusterSet>) -> Vec<Key> {
        let Some(set) = self.sets.update_set(change) else { return Vec::new() };
        let namespaces: HashSet<_> = self.sets.namespaces_of(&set).cloned().collect();
        self.stir(|_, placement, _| namespaces.contains(&placement.key.namespace))
    }

    pub(crate) fn update_binding(&mut self, change: Change<ManagedClusterSetBinding>) -> Vec<Key> {
        let Some(namespace) = self.sets.update_binding(change) else { return Vec::new() };
        self.stir(|_, placement, _| placement.key.namespace == namespace)
    }

    pub(crate) fn placements(&self) -> Vec<Key> {
        self.files.keys().cloned().collect()
    }

    /// Forgets the last reconcile of a placement that another replica now schedules.
    pub(crate) fn hand_over(&mut self, key: &Key) {
        self.edit(key, |entry| (entry.assumed, entry.last_pass) = (false, None));
    }

    /// Whether and how the placement should be scheduled now. `None` if it is not ours to schedule.
    pub(crate) fn start(&self, key: &Key, now: Timestamp) -> Option<Start> {
        let File { subject: placement, pages: decisions, stirred: dirty, last_pass: last_reconcile, .. } =
            self.files.get(key)?;
        let placement = placement.as_ref().filter(|placement| placement.exemption.is_none())?;
        Some(
            last_reconcile
                .as_ref()
                .map_or(Start::FromCache, |last| last.next(&placement.version, decisions, *dirty, now)),
        )
    }

    pub(crate) fn pages(&self, key: &Key) -> Pages {
        self.files.get(key).map(|entry| entry.pages.clone()).unwrap_or_default()
    }

    /// Begins a reconcile, which counts as interrupted until [`Cache::finish_reconcile`] is called.
    pub(crate) fn begin(&mut self, key: &Key, decisions: &Pages, now: Timestamp) -> Option<Snapshot> {
        let entry = self.files.get_mut(key)?;
        let placement = entry.subject.clone().filter(|placement| placement.exemption.is_none())?;
        (entry.stirred, entry.has_selection, entry.last_pass) = (false, false, Some(LastPass::default()));
        Some(self.snapshot(placement, decisions, now))
    }

    pub(crate) fn take_cause(&mut self, key: &Key) -> Option<TraceParent> {
        self.files.get_mut(key)?.cause.take()
    }

    pub(crate) fn snapshot(&self, placement: Arc<Subject>, decisions: &Pages, now: Timestamp) -> Snapshot {
        let scope = Scope::new(&self.sets, &placement);
        let clusters = self.clusters.clone();
        let key = file_key(&placement.key);
        let decided = self.decided(&key, decisions, now);
        Snapshot {
            subject: placement,
            scope,
            clusters,
            decided,
            deselected: self.deselected.of(&key, now),
            now,
        }
    }

    /// The clusters in the PlacementDecisions, and those that were in them and have not been replaced. Neither deleting
    /// decisions, a mistake that is corrected, nor restoring the placement must move a workload.
    fn decided(&self, key: &Key, decisions: &Pages, now: Timestamp) -> Holdings {
        let mut decided = Holdings::new(decisions);
        let Some(saved) = self.files.get(key).and_then(|entry| entry.subject.as_ref()) else {
            return decided;
        };
        if let Some(checkpoint) = saved.restoring(now) {
            // The PlacementDecisions may hold clusters that were chosen only because they were restored first.
            decided = Holdings::default();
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
    fn earlier_choice(&self, key: &Key, placement: &Subject, now: Timestamp) -> Vec<ClusterName> {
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
            if let Some(entry) = self.files.get(&key).filter(|entry| !entry.assumed) {
                let decided: BTreeSet<_> = clusters_in(&entry.pages).cloned().collect();
                self.loads.set(&key, decided.into_iter().collect());
            }
        }
        &self.loads
    }

    /// Ranks, and counts the selection as made at once. Placements that are scheduled side by side
    /// would otherwise all pick the same idle cluster.
    pub(crate) fn choose<'a>(
        &mut self,
        policy: &Policy,
        snapshot: &'a Snapshot,
        filtered: &Screening,
    ) -> Ranking<'a> {
        let key = file_key(&snapshot.subject.key);
        let ranking = Ranking::new(policy, snapshot, filtered, &self.loads().besides(&key));
        if let Some(entry) = self.files.get_mut(&key).filter(|entry| entry.subject.is_some()) {
            let selected: Vec<_> = ranking.selected().map(|ranked| ranked.cluster.name.clone()).collect();
            (entry.assumed, entry.has_selection) = (true, !selected.is_empty());
            self.loads.set(&key, selected);
        }
        ranking
    }

    pub(crate) fn finish(&mut self, key: &Key, last_reconcile: LastPass) {
        if let Some(entry) = self.files.get_mut(key) {
            entry.last_pass = Some(last_reconcile);
        }
    }

    fn edit(&mut self, key: &Key, change: impl FnOnce(&mut File)) {
        let entry = self.files.entry(key.clone()).or_default();
        change(entry);
        if entry.subject.is_none() && entry.pages.is_empty() {
            self.files.remove(key);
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
        let concerned = self.stir(|sets, placement, has_selection| {
            let is_candidate = |cluster: &&Cluster| {
                cluster.is_candidate() && sets_of(sets, placement).any(|(_, rule)| is_member(rule, cluster))
            };
            let old = old.as_ref().filter(is_candidate);
            let new = new.as_ref().filter(is_candidate);
            was_unreadable
                || !has_selection && old.is_some() != new.is_some()
                || placement.spec.policy.as_ref().is_ok_and(|policy| policy.notices(old, new))
        });
        // A change made with kubectl leaves the stamp of an earlier RPC in place.
        let cause = new.as_ref().and_then(|new| new.stamp);
        let cause = cause.filter(|_| old.is_none_or(|old| old.stamp != cause));
        for key in &concerned {
            self.files.entry(key.clone()).and_modify(|entry| entry.cause = cause);
        }
        self.clusters.set(name, new);
        concerned
    }

    /// Marks the placements that a change concerns as dirty, and returns the keys of those that were not dirty already.
    fn stir(&mut self, concerns: impl Fn(&ClusterSets, &Subject, bool) -> bool) -> Vec<Key> {
        let clean = self.files.iter_mut().filter(|(_, entry)| !entry.stirred && entry.last_pass.is_some());
        let dirty = clean.filter_map(|(key, entry)| {
            entry.stirred = concerns(&self.sets, entry.subject.as_ref()?, entry.has_selection);
            entry.stirred.then(|| key.clone())
        });
        dirty.collect()
    }
}
