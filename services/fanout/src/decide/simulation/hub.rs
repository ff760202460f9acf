//! A model of the API server: one replica set, its works and its selection, each with its history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windrose_api::cluster::Connectivity;
use windrose_api::work::ReplicaSetStatus;
use windrose_controller::{Expectations, Key};
use windrose_hub_cache::{CachedReplicaSet, CachedWork, DecisionConsistency, Selection, Targets};
use windrose_render::{ClusterFacts, RenderedRevision, RevisionSources};
use windrose_rollout::DecisionGroupId;
use windrose_work_store::payload::{DesiredWork, relabel};
use windrose_work_store::{WorkChange, WorkWrite};

use crate::cache::availability::FleetAvailability;
use crate::decide::snapshot::Snapshot;
use crate::decide::{ReconcileDecision, decide};

/// The first cluster is a decision group by itself.
pub(super) const CLUSTERS: [&str; 7] = ["a", "b", "c", "d", "e", "f", "g"];

pub(super) fn group_of(cluster: &str) -> i32 {
    CLUSTERS.iter().position(|name| *name == cluster).unwrap().div_ceil(2).try_into().unwrap()
}

/// A fake API server that keeps every past version, so that a replica can read a stale one.
pub(super) struct FakeHub {
    pub now: Timestamp,
    /// The value of each cluster's label `tier`.
    pub tiers: BTreeMap<&'static str, u32>,
    clusters: FleetAvailability,
    resource_version: u64,
    replica_set: Value,
    works: BTreeMap<Key, Value>,
    /// Clusters that have reported the current template healthy after failing on it.
    recovered: BTreeSet<&'static str>,
    replica_set_history: Vec<Arc<CachedReplicaSet>>,
    work_history: Vec<BTreeMap<Key, Arc<CachedWork>>>,
    selection_history: Vec<Arc<Selection>>,
}

fn parse<T: serde::de::DeserializeOwned>(object: &Value) -> Arc<T> {
    Arc::new(serde_json::from_str(&object.to_string()).unwrap())
}

fn member(cluster: &str) -> (Arc<str>, DecisionGroupId) {
    (cluster.into(), DecisionGroupId { index: group_of(cluster), name: "".into() })
}

impl FakeHub {
    pub(super) fn new(strategy: &Value) -> Self {
        let now = Timestamp::UNIX_EPOCH;
        let selection =
            Selection::of(CLUSTERS.map(member).into(), DecisionConsistency::Verified(String::new()), now);
        let mut hub = Self {
            now,
            tiers: CLUSTERS.map(|cluster| (cluster, 0)).into(),
            clusters: FleetAvailability::default(),
            resource_version: 0,
            replica_set: json!({"metadata": {"uid": "set", "generation": 0},
                        "spec": {"placementRefs": [{"name": "all", "rolloutStrategy": strategy}]}}),
            works: BTreeMap::new(),
            recovered: BTreeSet::new(),
            replica_set_history: Vec::new(),
            work_history: vec![BTreeMap::new()],
            selection_history: vec![Arc::new(selection)],
        };
        CLUSTERS.into_iter().for_each(|cluster| hub.connect(cluster, Connectivity::default()));
        hub.change_template();
        hub
    }

    pub(super) fn connect(&mut self, cluster: &str, connectivity: Connectivity) {
        let mut facts = ClusterFacts::default();
        facts.connectivity = connectivity;
        self.clusters.update(&cluster.into(), Some(&facts));
    }

    /// The newest position in the histories of the replica set, the works and the selection.
    pub(super) fn latest(&self) -> [usize; 3] {
        [self.replica_set_history.len() - 1, self.work_history.len() - 1, self.selection_history.len() - 1]
    }

    pub(super) fn snapshot(&self, [replica_set, works, selection]: [usize; 3]) -> Snapshot {
        let key = Key::new("shop", "web");
        let replica_set = self.replica_set_history[replica_set].clone();
        let members = &self.selection_history[selection].members;
        let render = |revision: &str| {
            // The replica set's past versions stand in for the archive.
            let source = self
                .replica_set_history
                .iter()
                .rfind(|replica_set| *replica_set.revision_id == *revision)
                .unwrap();
            let source = (source.revision_id.clone(), source.content.clone().unwrap());
            let facts = |(&name, tier): (&&str, &u32)| {
                (name.into(), parse(&json!({"metadata": {"labels": {"tier": tier.to_string()}}})))
            };
            let needs_facts =
                |(name, _): &(&&str, &u32)| !source.1.is_uniform() && members.contains_key(**name);
            let clusters = self.tiers.iter().filter(needs_facts).map(facts).collect();
            RenderedRevision::new(&key, source, RevisionSources::default(), &clusters, None).map(Arc::new)
        };
        let desired = replica_set.abort_target_revision().unwrap_or(&replica_set.revision_id);
        let last_good = replica_set.status.current_revision.as_deref().filter(|good| *good != desired);
        Snapshot {
            desired: render(desired),
            last_good: last_good.and_then(|good| render(good).ok()),
            availability: self.clusters.clone(),
            archived: replica_set.desired_revision().new_entry(&replica_set.status, String::new(), self.now),
            dependencies: Vec::new(),
            cycle: None,
            delivery: windrose_api::work::DeliveryMode::ManifestWorks,
            key,
            replica_set,
            targets: Targets(vec![self.selection_history[selection].clone()]),
            works: self.work_history[works].clone().into_iter().collect(),
        }
    }

    pub(super) fn current_work(&self, cluster: &str) -> Option<&CachedWork> {
        let (_, work) = self.work_history.last()?.iter().find(|(key, _)| *key.namespace == *cluster)?;
        (work.revision == self.replica_set_history.last()?.revision_id).then_some(work)
    }

    pub(super) fn manifest_on(&self, cluster: &str) -> Option<&Value> {
        let (_, work) = self.works.iter().find(|(key, _)| *key.namespace == *cluster)?;
        Some(&work["spec"]["workload"]["manifests"][0])
    }

    pub(super) fn version_on(&self, cluster: &str) -> Option<i64> {
        self.manifest_on(cluster)?["version"].as_i64()
    }

    pub(super) fn replica_set(&self) -> Arc<CachedReplicaSet> {
        self.replica_set_history.last().unwrap().clone()
    }

    /// The version of the spec's template.
    pub(super) fn version(&self) -> i64 {
        self.replica_set["spec"]["manifestWorkTemplate"]["workload"]["manifests"][0]["version"]
            .as_i64()
            .unwrap()
    }

    pub(super) fn has_recovered(&self, cluster: &str) -> bool {
        self.recovered.contains(cluster)
    }

    pub(super) fn change_template(&mut self) {
        let version = self.replica_set["metadata"]["generation"].as_i64().unwrap() + 1;
        let manifest = json!({"metadata": {"name": "app"}, "version": version, "tier": "{{values.tier}}"});
        self.edit(&json!({"manifestWorkTemplate": {"workload": {"manifests": [manifest]}}}));
        self.recovered.clear();
    }

    /// Merges a patch into the spec.
    pub(super) fn edit(&mut self, patch: &Value) {
        self.replica_set["metadata"]["generation"] =
            (self.replica_set["metadata"]["generation"].as_i64().unwrap() + 1).into();
        json_patch::merge(&mut self.replica_set["spec"], patch);
        self.store_replica_set();
    }

    pub(super) fn toggle(&mut self, cluster: &str) {
        let mut selection = Selection::clone(self.selection_history.last().unwrap());
        if selection.members.remove(cluster).is_none() {
            selection.members.extend([member(cluster)]);
        }
        self.selection_history.push(Arc::new(selection));
    }

    pub(super) fn select(&mut self, clusters: &BTreeSet<&str>) {
        let members = clusters.iter().copied().map(member).collect();
        self.selection_history.push(Arc::new(Selection::of(
            members,
            DecisionConsistency::Verified(String::new()),
            self.now,
        )));
    }

    /// Confirms the removal that is blocked, and returns its clusters.
    pub(super) fn confirm_removal(&mut self) -> Vec<String> {
        let blocked =
            self.replica_set().status.removal.clone().map(|removal| removal.blocked).unwrap_or_default();
        let expires = self.now + SignedDuration::from_mins(10);
        self.edit(&json!({"confirmRemoval": {"clusters": blocked, "expires": expires}}));
        blocked
    }

    /// The replica set comes back from a backup, with a new uid and no status.
    pub(super) fn restore(&mut self) {
        self.replica_set["metadata"]["uid"] = format!("restored-{}", self.resource_version).into();
        self.replica_set["status"] = json!({});
        self.store_replica_set();
    }

    /// Like the reconciler, this drops a decision about removals whose selection is stale.
    pub(super) fn decide(&self, snapshot: &Snapshot) -> Option<ReconcileDecision> {
        let is_live = self.selection_history.last() == snapshot.targets.0.first();
        Some(decide(snapshot, &Expectations::default(), |_| true, self.now))
            .filter(|decision| is_live || !decision.concerns_removals(&snapshot.replica_set.status))
    }

    /// One reconcile with fresh caches. Returns the clusters that are written to.
    pub(super) fn reconcile(&mut self) -> String {
        let snapshot = self.snapshot(self.latest());
        let decision = self.decide(&snapshot).unwrap();
        assert!(self.record_status(&snapshot.replica_set, &decision.status));
        decision.writes.iter().for_each(|write| self.write(&snapshot, write));
        decision.writes.iter().map(|write| &*write.work.namespace).collect()
    }

    /// Writes the status by compare-and-swap. Returns false on a conflict.
    pub(super) fn record_status(&mut self, seen: &CachedReplicaSet, status: &ReplicaSetStatus) -> bool {
        let is_latest = self.replica_set["metadata"]["resourceVersion"] == seen.resource_version;
        if is_latest && *status != seen.status {
            self.replica_set["status"] = json!(status);
            self.store_replica_set();
        }
        is_latest
    }

    pub(super) fn write(&mut self, snapshot: &Snapshot, WorkWrite { work: key, change }: &WorkWrite) {
        let desired = |placement, &started| {
            DesiredWork::new(
                snapshot.desired_state(),
                snapshot.desired_state().revision_for(change).unwrap(),
                &key.namespace,
                (placement, started),
                None,
            )
            .unwrap()
        };
        let work = match (change, self.works.get(key).cloned()) {
            (WorkChange::Create { placement, started, .. }, None) => {
                let mut work = json!(desired(placement, started).new_work(&key.name));
                let added = json!({"uid": self.resource_version.to_string(), "generation": 1,
                                   "creationTimestamp": self.now});
                json_patch::merge(&mut work["metadata"], &added);
                Some(work)
            }
            (WorkChange::Update { placement, started, old }, Some(before)) => {
                let patch: json_patch::Patch =
                    serde_json::from_value(json!(desired(placement, started).update(old))).unwrap();
                let mut work = before.clone();
                let Ok(()) = json_patch::patch(&mut work, &patch) else { return };
                work["metadata"]["generation"] =
                    (old.generation + i64::from(work["spec"] != before["spec"])).into();
                Some(work)
            }
            (WorkChange::Relabel { placement, old }, Some(mut work)) => {
                let patch: json_patch::Patch =
                    serde_json::from_value(json!(relabel(old, placement, &snapshot.replica_set.uid)))
                        .unwrap();
                let Ok(()) = json_patch::patch(&mut work, &patch) else { return };
                Some(work)
            }
            (WorkChange::Delete { old }, Some(work)) if work["metadata"]["uid"] == *old.uid => None,
            _ => return,
        };
        self.store_work(key, work);
    }

    /// Returns whether the cluster has a work to report on.
    pub(super) fn report(&mut self, cluster: &'static str, healthy: bool) -> bool {
        let Some((key, work)) = self.works.iter().find(|(key, _)| *key.namespace == *cluster) else {
            return false;
        };
        let key = key.clone();
        let mut work = work.clone();
        let status = if healthy { "True" } else { "False" };
        let generation = &work["metadata"]["generation"];
        let old = &work["status"]["conditions"][0];
        if old["status"] != status || old["observedGeneration"] != *generation {
            let condition = |r#type| {
                json!({"type": r#type, "status": status, "reason": "Why", "message": "",
                       "observedGeneration": generation, "lastTransitionTime": self.now})
            };
            if healthy && old["status"] == "False" && old["observedGeneration"] == *generation {
                self.recovered.insert(cluster);
            }
            work["status"] = json!({"conditions": [condition("Applied"), condition("Available")]});
            self.store_work(&key, Some(work));
        }
        true
    }

    fn next_version(&mut self) -> Value {
        self.resource_version += 1;
        self.resource_version.to_string().into()
    }

    fn store_replica_set(&mut self) {
        self.replica_set["metadata"]["resourceVersion"] = self.next_version();
        self.replica_set_history.push(parse(&self.replica_set));
    }

    fn store_work(&mut self, key: &Key, work: Option<Value>) {
        let mut view = self.work_history.last().unwrap().clone();
        if let Some(mut work) = work {
            work["metadata"]["resourceVersion"] = self.next_version();
            view.insert(key.clone(), parse(&work));
            self.works.insert(key.clone(), work);
        } else {
            view.remove(key);
            self.works.remove(key);
        }
        self.work_history.push(view);
    }
}
