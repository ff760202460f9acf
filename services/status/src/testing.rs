//! A cache that tests fill by hand: the replica set `shop/web` over the placement `all`.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use windrose_api::cluster::{Connectivity, PLACEMENT_LABEL, SCHEDULING_DISABLED_ANNOTATION};
use windrose_api::work::{REPLICA_SET_LABEL, ReplicaSetStatus, WORK_PLACEMENT_LABEL};
use windrose_controller::{Key, Queue, WatchEvent};
use windrose_work_store::WorkEvent;

use crate::cache::Cache;
use crate::counts::WorkCounts;
use crate::summary::summarize;

pub(crate) const SILENT: &str = "";
pub(crate) const REFUSED: &str = "Applied=False";
pub(crate) const PROGRESSING: &str = "Applied=True Available=True Progressing=True";
pub(crate) const DEGRADED: &str = "Applied=True Available=True Progressing=True Degraded=True";
pub(crate) const AVAILABLE: &str = "Applied=True Available=True Progressing=False";

/// When every work was created and every condition set.
pub(crate) const START: Timestamp = Timestamp::UNIX_EPOCH;

/// A cache with one replica set, and methods that simulate watch events.
pub(crate) struct TestHub {
    pub cache: Cache,
    pub key: Key,
    generation: i64,
}

fn seen<T: DeserializeOwned>(key: Key, object: &Value) -> WatchEvent<T> {
    WatchEvent::Seen(key, serde_json::from_str(&object.to_string()).unwrap())
}

impl TestHub {
    pub(crate) fn selecting(clusters: &[&str]) -> Self {
        let mut cache = Cache::new(Queue::new("test").0, None);
        let placement =
            json!({"metadata": {"annotations": {SCHEDULING_DISABLED_ANNOTATION: "true"}}, "spec": {}});
        let decisions: Vec<_> =
            clusters.iter().map(|name| json!({"clusterName": name, "reason": ""})).collect();
        let decision =
            json!({"metadata": {"labels": {PLACEMENT_LABEL: "all"}}, "status": {"decisions": decisions}});
        cache.selections.update_placement(seen(Key::new("shop", "all"), &placement), START);
        cache.selections.update_decision(seen(Key::new("shop", "all-1"), &decision), START);
        let mut hub = Self { cache, key: Key::new("shop", "web"), generation: 0 };
        hub.change_template();
        hub
    }

    pub(crate) fn change_template(&mut self) {
        self.generation += 1;
        self.set_status(&json!({}));
    }

    pub(crate) fn delete_replica_set(&mut self) {
        let replica_set = json!({
            "metadata": {"uid": "set", "generation": self.generation, "deletionTimestamp": START},
            "spec": {"manifestWorkTemplate": self.template(), "placementRefs": [{"name": "all"}]},
        });
        self.cache.update_replica_set(seen(self.key.clone(), &replica_set));
    }

    /// The replica set has a progressDeadline of one minute.
    pub(crate) fn set_status(&mut self, status: &Value) {
        let placements = json!([{"name": "all", "rolloutStrategy": {"all": {"progressDeadline": "1m"}}}]);
        let replica_set = json!({
            "metadata": {"uid": "set", "generation": self.generation},
            "spec": {"manifestWorkTemplate": self.template(), "placementRefs": placements},
            "status": status,
        });
        self.cache.update_replica_set(seen(self.key.clone(), &replica_set));
    }

    /// The cluster's work has the current template, and conditions like `Applied=True Degraded=False`.
    pub(crate) fn report(&mut self, cluster: &str, conditions: &str) {
        self.report_replicas(cluster, conditions, None);
    }

    pub(crate) fn report_replicas(&mut self, cluster: &str, conditions: &str, replicas: Option<i64>) {
        let conditions: Vec<_> = (conditions.split_whitespace().filter_map(|text| text.split_once('=')))
            .map(|(r#type, status)| {
                json!({"type": r#type, "status": status, "reason": "Why",
                       "message": format!("{type} is {status}"),
                       "observedGeneration": self.generation, "lastTransitionTime": START})
            })
            .collect();
        let value = |count| json!({"name": "Replicas", "fieldValue": {"type": "Integer", "integer": count}});
        let manifest = json!({
            "resourceMeta": {"ordinal": 0, "kind": "Deployment", "namespace": "shop", "name": "web"},
            "conditions": conditions,
            "statusFeedback": {"values": Vec::from_iter(replicas.map(value))},
        });
        let work = json!({
            "metadata": {
                "uid": cluster, "resourceVersion": "1", "generation": self.generation,
                "creationTimestamp": START,
                "deletionTimestamp": conditions.iter().any(|condition| condition["type"] == "Deleting").then_some(START),
                "labels": {REPLICA_SET_LABEL: "shop.web", WORK_PLACEMENT_LABEL: "all"},
            },
            "spec": self.template(),
            "status": {"conditions": conditions, "resourceStatus": {"manifests": [manifest]}},
        });
        let report = serde_json::from_str(&work.to_string()).unwrap();
        self.cache.update_work(WorkEvent::Seen(Key::new(cluster, "web"), report));
    }

    pub(crate) fn connect(&mut self, cluster: &str, connectivity: Connectivity) {
        self.cache.update_cluster(WatchEvent::Seen(Key::new("", cluster), connectivity));
    }

    pub(crate) fn remove(&mut self, cluster: &str) {
        self.cache.update_work(WorkEvent::Gone(Key::new(cluster, "web")));
    }

    pub(crate) fn summary(&self) -> ReplicaSetStatus {
        let replica_set = self.cache.replica_sets.get(&self.key).unwrap();
        let empty = WorkCounts::default();
        let work_counts =
            self.cache.aggregates.get(&self.key).map_or(&empty, |aggregate| &aggregate.work_counts);
        let targets = self.cache.selections.targets(&self.key.namespace, replica_set);
        summarize(replica_set, &targets, work_counts, self.cache.works.of_replica_set(&self.key), START)
    }

    fn template(&self) -> Value {
        json!({"workload": {"manifests": [{"version": self.generation}]}})
    }
}
