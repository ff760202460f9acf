//! Groups, PlacementDecisions and their names.

use windrose_api::cluster::{GROUP_INDEX_LABEL, GROUP_NAME_LABEL, PLACEMENT_LABEL};

use super::*;
use crate::decisions::{DecisionWrite, StoredDecision};

pub(super) fn grouping(names: &[&str], size: &Value) -> Value {
    let group = |name: &&str| json!({"groupName": name, "groupClusterSelector": labelled(name, "yes")});
    let groups: Value = names.iter().map(group).collect();
    json!({"decisionStrategy": {"groupStrategy": {"decisionGroups": groups, "clustersPerDecisionGroup": size}}})
}

/// Like `0:canary=ab 1:=c`.
fn outline(model: &InMemoryScheduler) -> String {
    let decisions = model.decisions("app").into_values().map(|stored| {
        let labels = &stored.content.labels;
        let entries = stored.content.entries.iter();
        let clusters: String = entries.map(|entry| &*entry.cluster_name).collect();
        format!("{}:{}={clusters}", labels[GROUP_INDEX_LABEL], labels[GROUP_NAME_LABEL])
    });
    decisions.collect::<Vec<_>>().join(" ")
}

#[test]
fn groups_claim_in_order_and_are_cut_by_size() {
    let mut model =
        hub(["a", "b edge=yes", "c canary=yes edge=yes", "d edge=yes", "e edge=yes"].map(cluster));
    for (names, size, expected) in [
        (&[][..], json!("100%"), "0:=abcde"),
        (&[], json!(2), "0:=ab 1:=cd 2:=e"),
        (&[], json!("3"), "0:=abc 1:=de"),
        (&[], json!("50%"), "0:=abc 1:=de"),
        (&[], json!(0), "0:=abcde"),
        (&["canary", "unused", "edge"], json!("100%"), "0:canary=c 1:edge=bde 2:=a"),
        (&["edge", "canary"], json!("25%"), "0:edge=bc 1:edge=de 2:=a"),
    ] {
        model.place("app", grouping(names, &size));
        assert_eq!(outline(&model), expected);
    }
}

#[test]
fn a_group_can_claim_by_claims() {
    let mut model = hub([
        cluster("a"),
        with(cluster("b"), "status.clusterClaims", json!([{"name": "gpu", "value": "1"}])),
    ]);
    let selector = json!({"claimSelector": {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}});
    let groups = json!([{"groupName": "gpu", "groupClusterSelector": selector}]);
    model.place("app", with(json!({}), "decisionStrategy.groupStrategy.decisionGroups", groups));
    assert_eq!(outline(&model), "0:gpu=b 1:=a");
}

#[test]
fn decisions_hold_100_and_are_numbered_across_groups() {
    let mut model = hub((0..250).map(numbered));
    model.place("app", grouping(&[], &json!(150)));
    let sizes: Vec<_> = model.decisions("app").values().map(|stored| stored.content.entries.len()).collect();
    assert_eq!(sizes, [100, 50, 100]);
    let group = |index, decisions: &[&str], count| json!({"decisionGroupIndex": index, "decisionGroupName": "", "decisions": decisions, "clusterCount": count});
    let expected = [group(0, &["app-decision-1", "app-decision-2"], 150), group(1, &["app-decision-3"], 100)];
    assert_eq!(json!(model.status("app").decision_groups), json!(expected));
    assert_eq!(model.status("app").number_of_selected_clusters, Some(250));

    model.place("app", requiring(&labelled("no", "match")));
    assert_eq!(outline(&model), "0:=");
    assert_eq!(json!(model.status("app").decision_groups), json!([group(0, &["app-decision-1"], 0)]));
}

#[test]
fn a_cluster_that_leaves_and_returns_rewrites_one_decision() {
    let mut model = hub((0..950).map(numbered));
    model.place("app", json!({}));
    for number in [0, 99, 100, 555, 949] {
        model.remove(&format!("c{number:03}"));
        assert_eq!(model.schedule("app").unwrap(), 1);
        model.put(numbered(number));
        assert_eq!(model.schedule("app").unwrap(), 1);
    }
}

#[test]
fn a_name_of_any_length_gives_valid_names_and_labels() {
    for length in [63, 64, 236, 237, 253] {
        let mut model = hub([cluster("a")]);
        let name = "n".repeat(length);
        assert_eq!(model.place(&name, json!({})), "a");
        let (_, stored) = model.decisions(&name).pop_first().unwrap();
        assert!(stored.name.len() <= 253 && stored.content.labels[PLACEMENT_LABEL].len() <= 63);
        let bare: StoredDecision =
            serde_json::from_value(json!({"metadata": {"name": stored.name}})).unwrap();
        assert_eq!(bare.placement, stored.placement, "its name alone leads back to the placement");
    }
}

#[test]
fn a_surplus_decision_with_a_finalizer_is_emptied() {
    let mut model = hub([cluster("a")]);
    model.place("app", json!({}));
    let metadata = json!({"name": "app-decision-2", "namespace": NAMESPACE, "deletionTimestamp": at(1)});
    let decision = json!({"metadata": metadata, "status": {"decisions": [{"clusterName": "gone"}]}});
    model.cache.get_mut().update_decision(seen(decision).unwrap(), model.now);
    let writes = model.decide("app").unwrap().write_batches.concat();
    assert!(
        matches!(&writes[..], [DecisionWrite::Put(name, decision)] if name.ends_with('2') && decision.entries.is_empty())
    );
}

#[test]
fn a_misconfigured_placement_gets_an_empty_decision_only_if_it_has_selected_nothing() {
    let mut model = hub([cluster("a")]);
    let invalid = json!({"numberOfClusters": -1});
    model.place("app", invalid.clone());
    assert_eq!(outline(&model), "0:=");
    let status = model.status("app");
    assert_eq!(
        (&status.decision_groups[0].decisions[..], status.decision_digest),
        (&["app-decision-1".to_owned()][..], None)
    );
    assert_eq!(model.schedule("app").unwrap(), 0);

    assert_eq!(model.place("app", json!({})), "a");
    assert_eq!(model.place("app", invalid), "a");
    let lost = WatchEvent::Gone(Key::new(NAMESPACE, "app-decision-1"));
    model.cache.get_mut().update_decision(lost, model.now);
    assert!(model.decide("app").unwrap().write_batches.is_empty());
}
