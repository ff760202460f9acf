//! Scheduling from the cache to the list of writes, with no API server.

mod cel_errors;
mod decisions;
mod enqueueing;
mod explanations;
mod filters;
mod properties;
mod scores;
mod spread;
mod stability;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};
use windrose_api::cluster::{PLACEMENT_MISCONFIGURED, PLACEMENT_SATISFIED, PlacementStatus};
use windrose_controller::{Key, WatchEvent};

use crate::cached_placement::cache_key;
use crate::decisions::{StoredDecisions, clusters_in};
use crate::model::{InMemoryScheduler, NAMESPACE, seen};

/// A hub whose one cluster set holds every cluster.
fn hub(clusters: impl IntoIterator<Item = Value>) -> InMemoryScheduler {
    let mut model = InMemoryScheduler::default();
    model.bind("all", &set_by(&json!({}))).unwrap();
    clusters.into_iter().for_each(|cluster| drop(model.put(cluster)));
    model
}

fn set_by(labels: &Value) -> Value {
    json!({"clusterSelector": {"selectorType": "LabelSelector", "labelSelector": labels}})
}

/// From text like `a env=prod zone=1`.
fn cluster(text: &str) -> Value {
    let mut words = text.split(' ');
    let name = words.next();
    let labels: Value = words.map(|word| word.split_once('=').unwrap()).collect();
    json!({"metadata": {"name": name, "labels": labels}, "spec": {"hubAcceptsClient": true}})
}

/// `c000`, `c001` and so on.
fn numbered(number: usize) -> Value {
    cluster(&format!("c{number:03}"))
}

fn with(mut object: Value, field: &str, value: Value) -> Value {
    *field.split('.').fold(&mut object, |part, name| &mut part[name]) = value;
    object
}

fn with_cpu(cluster: Value, cpu: &str) -> Value {
    with(with(cluster, "status.allocatable.cpu", cpu.into()), "status.capacity.cpu", "999".into())
}

fn requiring(selector: &Value) -> Value {
    json!({"predicates": [{"requiredClusterSelector": selector}]})
}

fn labelled(key: &str, value: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {key: value}}})
}

fn cel(expression: &str) -> Value {
    json!({"celSelector": {"celExpressions": [expression]}})
}

fn built_in(name: &str, weight: i32) -> Value {
    json!({"scoreCoordinate": {"builtIn": name}, "weight": weight})
}

/// Ranks by the item `free` of the AddOnPlacementScore `usage` alone.
fn by_usage() -> Value {
    let coordinate = json!({"type": "AddOn", "addOn": {"resourceName": "usage", "scoreName": "free"}});
    json!({"prioritizerPolicy": {"mode": "Exact", "configurations": [{"scoreCoordinate": coordinate}]}})
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn names(keys: &[Key]) -> String {
    keys.iter().map(|key| &*key.name).collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(" ")
}

impl InMemoryScheduler {
    fn put(&mut self, cluster: Value) -> String {
        names(&self.put_cluster(cluster).unwrap())
    }

    fn remove(&mut self, cluster: &str) -> String {
        names(&self.cache.get_mut().update_cluster(WatchEvent::Gone(Key::new("", cluster))))
    }

    fn score(&mut self, cluster: &str, score: &str, free: i32, valid_until: Option<i64>) -> String {
        let status = json!({"scores": [{"name": "free", "value": free}], "validUntil": valid_until.map(at)});
        let score = json!({"metadata": {"namespace": cluster, "name": score}, "status": status});
        names(&self.cache.get_mut().update_score(seen(score).unwrap()))
    }

    /// Saves and schedules a placement, and returns what it selects.
    fn place(&mut self, name: &str, spec: Value) -> String {
        self.put_placement(name, spec).unwrap();
        self.reschedule(name)
    }

    fn reschedule(&mut self, name: &str) -> String {
        self.schedule(name).unwrap();
        self.decided(name).into_iter().collect::<Vec<_>>().join(" ")
    }

    fn decisions(&self, name: &str) -> StoredDecisions {
        self.cache.lock().decisions(&cache_key(&Key::new(NAMESPACE, name)))
    }

    fn decided(&self, name: &str) -> BTreeSet<String> {
        clusters_in(&self.decisions(name)).map(ToString::to_string).collect()
    }

    /// Like `b:100 a:-100`, in the order of the PlacementDecisions.
    fn recorded(&self, name: &str) -> String {
        let entries = self.decisions(name).into_values().flat_map(|stored| stored.content.entries.clone());
        entries
            .map(|entry| format!("{}:{}", entry.cluster_name, json!(entry.score)))
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn status(&self, name: &str) -> PlacementStatus {
        serde_json::from_value(self.placements[name]["status"].clone()).unwrap()
    }

    fn satisfaction(&self, name: &str) -> String {
        let conditions = self.status(name).conditions;
        let condition = conditions.get(PLACEMENT_SATISFIED).unwrap();
        assert_eq!(condition.is_true(), condition.reason == "AllDecisionsScheduled");
        condition.reason.clone()
    }

    fn misconfiguration(&self, name: &str) -> Option<String> {
        let conditions = self.status(name).conditions;
        let condition = conditions.get(PLACEMENT_MISCONFIGURED).unwrap();
        assert_eq!(condition.reason, if condition.is_true() { "Misconfigured" } else { "Succeedconfigured" });
        condition.is_true().then(|| condition.message.clone())
    }
}
