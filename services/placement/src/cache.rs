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

use crate::cluster::{Cluster, ClusterName, Clusters, ScoreSheet, ScoreSheets};
use crate::deselected::Deselected;
use crate::last_pass::{LastPass, Start};
use crate::loads::Loads;
use crate::pages::{Holdings, Pages, StoredPage, clusters_in};
use crate::policy::Policy;
use crate::rank::Ranking;
use crate::screen::{Scope, Screening, Snapshot, is_member, sets_of};
use crate::subject::{RawPlacement, Subject, file_key};

#[derive(Default)]
pub(crate) struct Cache {
    clusters: Clusters,
    /// By cluster, which need not exist.
    scores: HashMap<Arc<str>, ScoreSheets>,
    revision: u64,
    sets: ClusterSets,
    /// By [`file_key`].
    files: HashMap<Key, File>,
    file_of_page: HashMap<Key, Key>,
    deselected: Deselected,
    loads: Loads,
    /// Placements whose pages have changed since they were counted into `loads`.
    uncounted: HashSet<Key>,
}

/// A placement and its pages. Either can exist without the other.
#[derive(Default)]
struct File {
    subject: Option<Arc<Subject>>,
    pages: Pages,
    /// A cluster or a set has changed for it since its last pass began.
    stirred: bool,
    /// The RPC that stirred it, if one did.
    cause: Option<TraceParent>,
    /// Its last pass selected something, so its conditions do not depend on whether its sets are empty.
    has_selection: bool,
    /// `loads` holds what its last pass selected, which its pages may not show yet.
    assumed: bool,
    last_pass: Option<LastPass>,
}

impl Cache {
    pub(crate) fn update_placement(&mut self, change: Change<RawPlacement>, now: Timestamp) -> Option<Key> {
        let (key, placement) = match change {
            Change::Seen(key, placement) => (file_key(&key), Some(placement)),
            Change::Gone(key) => (file_key(&key), None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return None,
        };
        let old = self.files.get(&key).and_then(|file| file.subject.as_ref());
        let is_replaced = |old: &&Arc<Subject>| placement.as_ref().is_none_or(|new| !new.has_uid(&old.uid));
        if let Some(checkpoint) = old.filter(is_replaced).and_then(|old| old.checkpoint.clone()) {
            self.deselected.set_last_choice(key.clone(), checkpoint.clusters, now);
        }
        self.edit(&key, |file| {
            let subject = placement.map(|placement| Subject::new(placement, file.subject.as_deref()));
            file.assumed &=
                subject.as_ref().is_some_and(|it| it.exemption.is_none() && it.spec.policy.is_ok());
            file.subject = subject.map(Arc::new);
        });
        Some(key)
    }

    pub(crate) fn update_page(&mut self, change: Change<StoredPage>, now: Timestamp) -> Vec<Key> {
        let (key, page) = match change {
            Change::Seen(key, page) => (key, Some(page)),
            Change::Gone(key) => (key, None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return Vec::new(),
        };
        let mut files = Vec::from_iter(self.file_of_page.remove(&key));
        if let Some(old) = files.first() {
            let staying: HashSet<_> = page.iter().flat_map(StoredPage::clusters).collect();
            let before = self.files.get(old).and_then(|file| file.pages.get(&key.name));
            let left = before.into_iter().flat_map(|page| page.clusters());
            self.deselected.add(
                old.clone(),
                left.filter(|name| !staying.contains(name)).cloned().collect(),
                now,
            );
            self.edit(old, |file| drop(file.pages.remove(&key.name)));
        }
        if let Some(page) = page {
            let new = Key::new(key.namespace.clone(), page.placement.clone());
            self.edit(&new, |file| drop(file.pages.insert(key.name.clone(), Arc::new(page))));
            self.file_of_page.insert(key, new.clone());
            files.push(new);
        }
        files.dedup();
        files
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
        let (Key { namespace: cluster, name }, sheet) = match change {
            Change::Seen(key, sheet) => (key, Some(sheet)),
            Change::Gone(key) => (key, None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return Vec::new(),
        };
        let sheets = self.scores.entry(cluster.clone()).or_default();
        match sheet {
            Some(sheet) => sheets.insert(name, Arc::new(sheet)),
            None => sheets.remove(&name),
        };
        if sheets.is_empty() {
            self.scores.remove(&cluster);
        }
        self.replace_cluster(&cluster, self.clusters.named(&cluster).cloned())
    }

    pub(crate) fn update_set(&mut self, change: Change<ManagedClusterSet>) -> Vec<Key> {
        let Some(set) = self.sets.update_set(change) else { return Vec::new() };
        let namespaces: HashSet<_> = self.sets.namespaces_of(&set).cloned().collect();
        self.stir(|_, subject, _| namespaces.contains(&subject.key.namespace))
    }

    pub(crate) fn update_binding(&mut self, change: Change<ManagedClusterSetBinding>) -> Vec<Key> {
        let Some(namespace) = self.sets.update_binding(change) else { return Vec::new() };
        self.stir(|_, subject, _| subject.key.namespace == namespace)
    }

    pub(crate) fn placements(&self) -> Vec<Key> {
        self.files.keys().cloned().collect()
    }

    /// Forgets the passes over a placement that another replica now schedules.
    pub(crate) fn hand_over(&mut self, key: &Key) {
        self.edit(key, |file| (file.assumed, file.last_pass) = (false, None));
    }

    /// Whether and how the placement should be scheduled now. `None` if it is not ours to schedule.
    pub(crate) fn start(&self, key: &Key, now: Timestamp) -> Option<Start> {
        let File { subject, pages, stirred, last_pass, .. } = self.files.get(key)?;
        let subject = subject.as_ref().filter(|subject| subject.exemption.is_none())?;
        Some(
            last_pass.as_ref().map_or(Start::FromCache, |it| it.next(&subject.version, pages, *stirred, now)),
        )
    }

    pub(crate) fn pages(&self, key: &Key) -> Pages {
        self.files.get(key).map(|file| file.pages.clone()).unwrap_or_default()
    }

    /// Begins a pass, which counts as cut short until [`Cache::finish`] says otherwise.
    pub(crate) fn begin(&mut self, key: &Key, pages: &Pages, now: Timestamp) -> Option<Snapshot> {
        let file = self.files.get_mut(key)?;
        let subject = file.subject.clone().filter(|subject| subject.exemption.is_none())?;
        (file.stirred, file.has_selection, file.last_pass) = (false, false, Some(LastPass::default()));
        Some(self.snapshot(subject, pages, now))
    }

    pub(crate) fn take_cause(&mut self, key: &Key) -> Option<TraceParent> {
        self.files.get_mut(key)?.cause.take()
    }

    pub(crate) fn snapshot(&self, subject: Arc<Subject>, pages: &Pages, now: Timestamp) -> Snapshot {
        let scope = Scope::new(&self.sets, &subject);
        let clusters = self.clusters.clone();
        let key = file_key(&subject.key);
        let decided = self.decided(&key, pages, now);
        Snapshot { subject, scope, clusters, decided, deselected: self.deselected.of(&key, now), now }
    }

    /// The clusters in the pages, and those that were in them and have not been replaced. Neither deleting decisions,
    /// a mistake that is corrected, nor restoring the placement must move a workload.
    fn decided(&self, key: &Key, pages: &Pages, now: Timestamp) -> Holdings {
        let mut decided = Holdings::new(pages);
        let Some(saved) = self.files.get(key).and_then(|file| file.subject.as_ref()) else { return decided };
        if let Some(checkpoint) = saved.restoring(now) {
            // The pages may hold clusters that were chosen only because they were restored first.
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

    /// By name. A placement that comes from Git has no checkpoint. Its clusters then report the works of the rollout
    /// that has its name as orphans.
    fn earlier_choice(&self, key: &Key, subject: &Subject, now: Timestamp) -> Vec<ClusterName> {
        match (&subject.checkpoint, self.deselected.last_choice(key, now)) {
            (Some(checkpoint), _) if !checkpoint.clusters.is_empty() => checkpoint.clusters.clone(),
            (_, []) => {
                let work = ownership::work_name(&subject.key);
                let running = self.clusters.iter().filter(|cluster| cluster.orphans.contains(&work));
                running.map(|cluster| cluster.name.clone()).collect()
            }
            (_, last_choice) => last_choice.to_vec(),
        }
    }

    pub(crate) fn loads(&mut self) -> &Loads {
        for key in self.uncounted.drain() {
            if let Some(file) = self.files.get(&key).filter(|file| !file.assumed) {
                let held: BTreeSet<_> = clusters_in(&file.pages).cloned().collect();
                self.loads.set(&key, held.into_iter().collect());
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
        screening: &Screening,
    ) -> Ranking<'a> {
        let key = file_key(&snapshot.subject.key);
        let ranking = Ranking::new(policy, snapshot, screening, &self.loads().besides(&key));
        if let Some(file) = self.files.get_mut(&key).filter(|file| file.subject.is_some()) {
            let selected: Vec<_> = ranking.selected().map(|it| it.cluster.name.clone()).collect();
            (file.assumed, file.has_selection) = (true, !selected.is_empty());
            self.loads.set(&key, selected);
        }
        ranking
    }

    pub(crate) fn finish(&mut self, key: &Key, pass: LastPass) {
        if let Some(file) = self.files.get_mut(key) {
            file.last_pass = Some(pass);
        }
    }

    fn edit(&mut self, key: &Key, change: impl FnOnce(&mut File)) {
        let file = self.files.entry(key.clone()).or_default();
        change(file);
        if file.subject.is_none() && file.pages.is_empty() {
            self.files.remove(key);
            self.uncounted.remove(key);
            self.loads.set(key, Vec::new());
        } else if !file.assumed {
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
        let concerned = self.stir(|sets, subject, has_selection| {
            let is_candidate = |cluster: &&Cluster| {
                cluster.is_candidate() && sets_of(sets, subject).any(|(_, rule)| is_member(rule, cluster))
            };
            let old = old.as_ref().filter(is_candidate);
            let new = new.as_ref().filter(is_candidate);
            was_unreadable
                || !has_selection && old.is_some() != new.is_some()
                || subject.spec.policy.as_ref().is_ok_and(|policy| policy.notices(old, new))
        });
        // A change made with kubectl leaves the stamp of an earlier RPC in place.
        let cause = new.as_ref().and_then(|new| new.stamp);
        let cause = cause.filter(|_| old.is_none_or(|old| old.stamp != cause));
        for key in &concerned {
            self.files.entry(key.clone()).and_modify(|file| file.cause = cause);
        }
        self.clusters.set(name, new);
        concerned
    }

    /// Marks the placements that a change concerns, and returns those that were not waiting already.
    fn stir(&mut self, concerns: impl Fn(&ClusterSets, &Subject, bool) -> bool) -> Vec<Key> {
        let resting = self.files.iter_mut().filter(|(_, file)| !file.stirred && file.last_pass.is_some());
        let stirred = resting.filter_map(|(key, file)| {
            file.stirred = concerns(&self.sets, file.subject.as_ref()?, file.has_selection);
            file.stirred.then(|| key.clone())
        });
        stirred.collect()
    }
}
