//! Single decisions about the replica set `shop/web`. The `simulation` module tests whole histories.

mod duplicates;
mod placements;
mod writes;

use serde_json::{Value, json};
use windrose_api::work::{DeliveryMode, REPLICA_SET_LABEL, WORK_PLACEMENT_LABEL};
use windrose_hub_cache::{CachedReplicaSet, Selection, Targets, ownership};
use windrose_render::{ClusterFacts, RevisionSources};
use windrose_rollout::DecisionGroupId;

use super::*;
use crate::cache::availability::FleetAvailability;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn parse<T: serde::de::DeserializeOwned>(object: &Value) -> Arc<T> {
    Arc::new(serde_json::from_str(&object.to_string()).unwrap())
}

fn template(version: &str) -> Value {
    json!({"workload": {"manifests": [{"version": version}]}})
}

/// A ManifestWork from text like `east/web new applied`: the cluster and the name, then words for its state.
///
/// It has the template `old` unless it is `new`, and the placement label `all`.
fn work(text: &str) -> Value {
    let (key, traits) = text.split_once(' ').unwrap_or((text, ""));
    let (cluster, name) = key.split_once('/').unwrap();
    let is = |word| traits.split(' ').any(|candidate| candidate == word);
    let generation = 1 + i64::from(is("edited"));
    let report = |name| {
        json!({"type": name, "status": if is("failed") { "False" } else { "True" }, "reason": "Why",
               "message": "", "lastTransitionTime": NOW,
               "observedGeneration": if is("stale") { 1 } else { generation }})
    };
    let conditions = ["Applied", "Available"].map(report);
    let annotations =
        if is("released") { json!({ownership::RELEASED_ANNOTATION: "true"}) } else { json!({}) };
    json!({
        "metadata": {
            "namespace": cluster, "name": name, "uid": key, "resourceVersion": "1", "generation": generation,
            "creationTimestamp": NOW, "deletionTimestamp": is("terminating").then_some(NOW),
            "labels": {REPLICA_SET_LABEL: "shop.web", WORK_PLACEMENT_LABEL: "all"},
            "annotations": annotations,
        },
        "spec": template(if is("new") { "new" } else { "old" }),
        "status": (is("applied") || is("failed")).then(|| json!({"conditions": conditions})),
    })
}

fn selection(clusters: &str, consistency: DecisionConsistency) -> Arc<Selection> {
    let members = clusters
        .split_whitespace()
        .map(|cluster| (cluster.into(), DecisionGroupId { index: 0, name: "".into() }));
    Arc::new(Selection::of(members.collect(), consistency, NOW))
}

/// The replica set has the template `new`, and each placement comes with the clusters that it selects.
fn snapshot(placements: &[(Value, &str)], works: &[&str]) -> Snapshot {
    let refs: Vec<_> = placements.iter().map(|(reference, _)| reference).collect();
    let replica_set: Arc<CachedReplicaSet> = parse(&json!({
        "metadata": {"uid": "set", "generation": 1, "labels": {"team": "web"}},
        "spec": {"manifestWorkTemplate": template("new"), "placementRefs": refs},
    }));
    let key = Key::new("shop", "web");
    let source = (replica_set.revision_id.clone(), replica_set.content.clone().unwrap());
    let keyed = |work: Value| (Key::of(&parse(&work["metadata"])), parse(&work));
    let verified =
        |(_, clusters): &(Value, &str)| selection(clusters, DecisionConsistency::Verified(String::new()));
    Snapshot {
        desired: RenderedRevision::new(&key, source, RevisionSources::default(), &Vec::new(), None)
            .map(Arc::new),
        targets: Targets(placements.iter().map(verified).collect()),
        works: works.iter().copied().map(work).map(keyed).collect(),
        availability: clusters(works, placements),
        delivery: DeliveryMode::ManifestWorks,
        last_good: None,
        archived: None,
        dependencies: Vec::new(),
        cycle: None,
        key,
        replica_set,
    }
}

/// Every cluster that is selected or has a work exists, and is online.
fn clusters(works: &[&str], placements: &[(Value, &str)]) -> FleetAvailability {
    let with_work = works.iter().filter_map(|work| work.split('/').next());
    let mut availability = FleetAvailability::default();
    for name in placements.iter().flat_map(|(_, selected)| selected.split_whitespace()).chain(with_work) {
        availability.update(&name.into(), Some(&ClusterFacts::default()));
    }
    availability
}

/// A snapshot with the one placement `all`.
fn selecting(clusters: &str, works: &[&str]) -> Snapshot {
    snapshot(&[(json!({"name": "all"}), clusters)], works)
}

fn decision(snapshot: &Snapshot) -> ReconcileDecision {
    decide(snapshot, &Expectations::default(), |_| true, NOW)
}

/// Like `create east for all, delete west/web`.
fn writes(snapshot: &Snapshot) -> String {
    let describe = |WorkWrite { work, change }: &WorkWrite| match change {
        WorkChange::Create { placement, .. } => format!("create {} for {placement}", work.namespace),
        WorkChange::Update { .. } => format!("update {work}"),
        WorkChange::Relabel { placement, .. } => format!("relabel {work} for {placement}"),
        WorkChange::Delete { old } => format!("delete {}", old.uid),
    };
    decision(snapshot).writes.iter().map(describe).collect::<Vec<_>>().join(", ")
}
