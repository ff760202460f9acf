//! From objects on the hub to PlacementDecisions.

use jiff::{SignedDuration, Timestamp};
use windrose_api::cluster::SCHEDULING_DISABLED_ANNOTATION;

use super::*;
use crate::support::sandbox;

async fn fleet(name: &'static str, size: usize) -> Fleet {
    Fleet::new(sandbox().await.hub(), name, size).await
}

async fn publish_score(fleet: &Fleet, number: usize, value: i32, valid_until: Option<String>) {
    let scores = format!("{GROUP}/v1alpha1/namespaces/{}/addonplacementscores", fleet.cluster(number));
    if fleet.hub.ensure_absent(&format!("{scores}/usage")).await.is_ok() {
        let version = "cluster.open-cluster-management.io/v1alpha1";
        let sheet =
            json!({"apiVersion": version, "kind": "AddOnPlacementScore", "metadata": {"name": "usage"}});
        fleet.hub.create(&scores, sheet).await;
    }
    let status = json!({"scores": [{"name": "free", "value": value}], "validUntil": valid_until});
    fleet.hub.merge(&format!("{scores}/usage/status"), json!({"status": status})).await;
}

fn by_usage() -> Value {
    let coordinate = json!({"type": "AddOn", "addOn": {"resourceName": "usage", "scoreName": "free"}});
    json!({"mode": "Exact", "configurations": [{"scoreCoordinate": coordinate}]})
}

fn in_seconds(seconds: i64) -> String {
    format!("{:.0}", Timestamp::now() + SignedDuration::from_secs(seconds))
}

async fn create_decision(fleet: &Fleet, name: &str, placement: &str, number: usize) {
    let metadata = json!({"name": name, "labels": {PLACEMENT_LABEL: placement}});
    let placement_decision =
        json!({"apiVersion": V1BETA1, "kind": "PlacementDecision", "metadata": metadata});
    fleet.hub.create(&decisions(fleet), placement_decision).await;
    let status = json!({"decisions": [{"clusterName": fleet.cluster(number), "reason": ""}]});
    fleet.hub.merge(&format!("{}/{name}/status", decisions(fleet)), json!({"status": status})).await;
}

#[tokio::test]
async fn placement_decisions_status_and_events_follow_the_fleet() {
    let fleet = fleet("place-basic", 3).await;
    let app = TestPlacement::new(&fleet, "app", canaries(&["2"])).await;
    let placement_decisions = app.reaches("2 | 1 3").await;
    let placement = app.get().await;
    let owner = json!({"apiVersion": V1BETA1, "kind": "Placement", "name": "app",
                       "uid": placement["metadata"]["uid"], "controller": true, "blockOwnerDeletion": true});
    assert_eq!(placement_decisions[1]["metadata"]["ownerReferences"], json!([owner]));
    let labels = json!({PLACEMENT_LABEL: "app", GROUP_NAME_LABEL: "", GROUP_INDEX_LABEL: "1"});
    assert_eq!(placement_decisions[1]["metadata"]["labels"], labels);
    let entry = &placement_decisions[0]["status"]["decisions"][0];
    assert!(entry["reason"] == "" && entry.get("score").is_none(), "{entry}");
    let groups = json!([
        {"decisionGroupIndex": 0, "decisionGroupName": "canary", "decisions": ["app-decision-1"],
         "clusterCount": 1},
        {"decisionGroupIndex": 1, "decisionGroupName": "", "decisions": ["app-decision-2"], "clusterCount": 2},
    ]);
    assert_eq!(placement["status"]["decisionGroups"], groups);
    assert_eq!(placement["status"]["numberOfSelectedClusters"], 3);
    // One etcd numbers all writes, so this shows that the hash was written last.
    let version =
        |object: &Value| object["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap();
    assert!(
        placement_decisions
            .iter()
            .all(|placement_decision| version(placement_decision) < version(&placement))
    );
    app.until_condition("PlacementSatisfied", "True AllDecisionsScheduled").await;
    app.until_event("DecisionCreate", "app-decision-1, app-decision-2").await;
    app.until_event("ScoreUpdate", "place-basic-1:").await;

    fleet.join(4).await;
    app.reaches("2 | 1 3 4").await;
    fleet.leave(2).await;
    app.reaches("1 3 4").await;
    app.until_event("DecisionUpdate", "app-decision-2").await;
    app.until_event("DecisionDelete", "app-decision-2").await;
    fleet.hub.delete(&cluster_path(&fleet, 1)).await;
    app.reaches("3 4").await;
    let selector = json!({"selectorType": "LabelSelector"});
    let cluster_set = format!("{GROUP}/v1beta2/managedclustersets/place-basic");
    fleet.hub.merge(&cluster_set, json!({"spec": {"clusterSelector": selector}})).await;
    app.until_condition("PlacementSatisfied", "False AllManagedClusterSetsEmpty").await;
    assert_eq!(app.reaches("").await.len(), 1);
    fleet
        .hub
        .delete(&format!("{GROUP}/v1beta2/namespaces/place-basic/managedclustersetbindings/place-basic"))
        .await;
    app.until_condition("PlacementSatisfied", "False NoManagedClusterSetBindings").await;
    fleet.hub.delete(&fleet.placement("app")).await;
    eventually(async || fleet.hub.ensure_absent(&format!("{}/app-decision-1", decisions(&fleet))).await)
        .await;
}

#[tokio::test]
async fn a_typo_changes_no_decision() {
    let fleet = fleet("place-typo", 2).await;
    let app = TestPlacement(&fleet, "all");
    let placement_decisions = app.reaches("1 2").await;
    let in_cel = |expression: &str| requiring(&json!({"celSelector": {"celExpressions": [expression]}}));
    app.edit(in_cel("cluster.metadata.name != ''")).await;
    app.until_condition("PlacementMisconfigured", "True Misconfigured: Predicate:spec.predicates[0]").await;
    app.until_event("Misconfigured", "celExpressions[0]").await;
    app.edit(in_cel("managedCluster.metadata.lables.number != ''")).await;
    app.until_condition(
        "PlacementMisconfigured",
        "is true for no cluster, and on place-typo-1: evaluation failed",
    )
    .await;
    app.edit(json!({"predicates": null, "numberOfClusters": -1})).await;
    app.until_condition("PlacementMisconfigured", "must not be negative").await;
    assert_eq!(app.decisions().await.unwrap(), placement_decisions);
    assert_eq!(app.get().await["status"]["numberOfSelectedClusters"], 2);
    app.edit(json!({"numberOfClusters": null})).await;
    app.reaches("1 2").await;

    // An expression that holds for one cluster does drop another on which it fails.
    fleet.hub.merge(&cluster_path(&fleet, 1), json!({"metadata": {"labels": {"tier": "gold"}}})).await;
    app.edit(in_cel("managedCluster.metadata.labels.tier == 'gold'")).await;
    app.reaches("1").await;
}

#[tokio::test]
async fn claims_and_scores_reschedule_even_when_only_cel_reads_them() {
    let fleet = fleet("place-cel", 2).await;
    let selector = json!({
        "claimSelector": {"matchExpressions": [{"key": "region", "operator": "DoesNotExist"}]},
        "celSelector": {"celExpressions": ["managedCluster.scores('usage').exists(s, s.value > 50)"]},
    });
    let app = TestPlacement::new(&fleet, "app", requiring(&selector)).await;
    app.until_condition("PlacementSatisfied", "False NoManagedClusterMatched").await;
    publish_score(&fleet, 1, 60, None).await;
    publish_score(&fleet, 2, 60, None).await;
    app.reaches("1 2").await;
    publish_score(&fleet, 1, 40, None).await;
    app.reaches("2").await;
    let claims = json!({"status": {"clusterClaims": [{"name": "region", "value": "east"}]}});
    fleet.hub.merge(&format!("{}/status", cluster_path(&fleet, 2)), claims).await;
    app.reaches("").await;
}

/// Each deadline is first set far off and then brought near, so no step has to be quick.
#[tokio::test]
async fn time_alone_ends_a_toleration_a_score_and_a_rate_limit() {
    let fleet = fleet("place-time", 3).await;
    let tainted = cluster_path(&fleet, 3);
    fleet.hub.merge(&tainted, json!({"spec": {"taints": [{"key": "down", "effect": "NoSelect"}]}})).await;
    let taint = fleet.hub.get(&tainted).await.unwrap()["spec"]["taints"][0].take();
    let added: Timestamp = taint["timeAdded"].as_str().unwrap().parse().unwrap();
    publish_score(&fleet, 1, -10, None).await;
    publish_score(&fleet, 2, -20, Some(in_seconds(3600))).await;
    let spec = json!({"tolerations": [{"key": "down", "tolerationSeconds": 3600}],
                      "prioritizerPolicy": by_usage(), "sortBy": "Score", "scoreRateLimit": "3s"});
    let app = TestPlacement::new(&fleet, "app", spec).await;
    app.reaches("3 1 2").await;
    let seconds = Timestamp::now().duration_since(added).as_secs() + 2;
    app.edit(json!({"tolerations": [{"key": "down", "tolerationSeconds": seconds}]})).await;
    app.reaches("1 2").await;
    assert!(Timestamp::now() >= added + SignedDuration::from_secs(seconds));
    // The selection stays the same, so the new order also has to wait for the rate limit.
    publish_score(&fleet, 2, -20, Some(in_seconds(2))).await;
    assert_eq!(app.reaches("2 1").await[0]["status"]["decisions"][0]["score"], 0);
}

#[tokio::test]
async fn placements_made_together_balance_each_other() {
    let fleet = fleet("place-balance", 4).await;
    TestPlacement(&fleet, "all").reaches("1 2 3 4").await;
    // Balance compares with the busiest cluster of the whole hub, which other tests share.
    let policy = json!({"mode": "Exact", "configurations": [{"scoreCoordinate": {"builtIn": "Balance"}}]});
    let choose = async |name| {
        let placed =
            TestPlacement::new(&fleet, name, json!({"numberOfClusters": 1, "prioritizerPolicy": policy}))
                .await;
        outline(&placed.settled(|_| Ok(())).await)
    };
    let mut chosen = futures::future::join_all(["a", "b", "c", "d"].map(choose)).await;
    chosen.sort();
    assert_eq!(chosen, ["1", "2", "3", "4"]);
}

#[tokio::test]
async fn placement_decisions_that_someone_has_tampered_with_are_repaired() {
    let fleet = fleet("place-repair", 2).await;
    let app = TestPlacement(&fleet, "all");
    let placement_decision = format!("{}/all-decision-1", decisions(&fleet));
    let labels = app.reaches("1 2").await[0]["metadata"]["labels"].clone();
    fleet.hub.merge(&format!("{placement_decision}/status"), json!({"status": {"decisions": []}})).await;
    app.reaches("1 2").await;
    fleet.hub.delete(&placement_decision).await;
    app.reaches("1 2").await;
    let stripped = json!({"labels": {PLACEMENT_LABEL: null, "team": "a"}, "annotations": {"note": "kept"},
                          "ownerReferences": null});
    fleet.hub.merge(&placement_decision, json!({"metadata": stripped})).await;
    let metadata = app.reaches("1 2").await[0]["metadata"].take();
    assert_eq!((&metadata["labels"], &metadata["annotations"]["note"]), (&labels, &json!("kept")));
    assert_eq!(metadata["ownerReferences"][0]["name"], "all");
}

#[tokio::test]
async fn the_placement_decisions_of_another_scheduler_are_left_alone_and_later_adopted() {
    let fleet = fleet("place-adopt", 3).await;
    let metadata = json!({"name": "app", "annotations": {SCHEDULING_DISABLED_ANNOTATION: "true"}});
    let placement = json!({"apiVersion": V1BETA1, "kind": "Placement", "metadata": metadata,
                           "spec": {"numberOfClusters": 1}});
    fleet.hub.create(fleet.placement("").trim_end_matches('/'), placement).await;
    create_decision(&fleet, "chosen-by-hand", "app", 3).await;
    // A later placement has been through the same queue.
    TestPlacement::new(&fleet, "later", json!({})).await.reaches("1 2 3").await;
    let app = TestPlacement(&fleet, "app");
    assert_eq!(
        (app.get().await["status"].take(), outline(&app.decisions().await.unwrap())),
        (Value::Null, "3".into())
    );

    let hand_back = async {
        fleet.hub.merge(&fleet.placement("app"), json!({"metadata": {"annotations": null}})).await;
        assert_eq!(app.reaches("3").await[0]["metadata"]["name"], "app-decision-1");
    };
    app.keeps(sandbox().await.hub(), &[fleet.cluster(3)].into(), hand_back).await;
}

#[tokio::test]
async fn a_placement_decision_that_cannot_be_written_is_reported_and_tried_again() {
    let fleet = fleet("place-refused", 1).await;
    create_decision(&fleet, "app-decision-1", "other", 1).await;
    let app = TestPlacement::new(&fleet, "app", json!({})).await;
    app.until_condition(
        "PlacementSatisfied",
        "False NotAllDecisionsScheduled: cannot write the PlacementDecision app-",
    )
    .await;
    app.until_event("DecisionFailed", "taken by a decision of the placement other").await;
    assert_eq!(app.get().await["status"]["decisionDigest"], Value::Null);
    fleet.hub.delete(&format!("{}/app-decision-1", decisions(&fleet))).await;
    app.reaches("1").await;
    app.until_condition("PlacementSatisfied", "True").await;
}
