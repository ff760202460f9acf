//! Removals under default settings.

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::fleet;
use crate::support::{HEALTHY, eventually, sandbox};

const EVERYWHERE: &str = "1:v1 2:v1 3:v1";

fn on(numbers: &[&str]) -> Value {
    let test = json!({"matchExpressions": [{"key": "number", "operator": "In", "values": numbers}]});
    json!({"spec": {"predicates": [{"requiredClusterSelector": {"labelSelector": test}}]}})
}

#[tokio::test]
async fn a_mistake_is_blocked_until_it_is_corrected_or_confirmed() {
    let fleet = fleet("blocked", 3).await;
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    rollout.reaches(EVERYWHERE).await;
    let uids = rollout.uids().await;

    let bindings =
        "/apis/cluster.open-cluster-management.io/v1beta2/namespaces/blocked/managedclustersetbindings";
    let mut binding = fleet.hub.get(&format!("{bindings}/blocked")).await.unwrap();
    fleet.hub.delete(&format!("{bindings}/blocked")).await;
    rollout.has_condition("RemovalBlocked", "True LastCopy").await;
    rollout.stays_at(EVERYWHERE).await;
    let fanout = sandbox().await.process("fanout").unwrap();
    eventually(async || {
        ensure!(
            fanout.metric("windrose_removals_blocked", &[]).await? >= 1.0,
            "the metric does not count it"
        );
        Ok(())
    })
    .await;
    binding["metadata"] = json!({"name": "blocked"});
    fleet.hub.create(bindings, binding).await;
    rollout.has_condition("RemovalBlocked", "").await;

    fleet.hub.merge(&fleet.placement("all"), on(&["1"])).await;
    rollout.has_condition("RemovalBlocked", "True TooManyClusters").await;
    rollout.stays_at(EVERYWHERE).await;
    assert_eq!(rollout.uids().await, uids);
    let blocked = fleet.hub.get(&rollout.path).await.unwrap()["status"]["removal"]["blocked"].take();
    let expires = format!("{:.0}", Timestamp::now() + SignedDuration::from_hours(1));
    fleet
        .hub
        .merge(&rollout.path, json!({"spec": {"confirmRemoval": {"clusters": blocked, "expires": expires}}}))
        .await;
    rollout.reaches("1:v1").await;

    fleet.hub.merge(&fleet.placement("all"), on(&["1", "2", "3"])).await;
    rollout.reaches(EVERYWHERE).await;
    fleet.hub.merge(&fleet.placement("all"), on(&["1"])).await;
    rollout.has_condition("RemovalBlocked", "True TooManyClusters").await;
    rollout.stays_at(EVERYWHERE).await;
}

#[tokio::test]
async fn after_a_failover_the_old_copy_stays_until_the_new_one_is_healthy() {
    let fleet = fleet("replaced", 2).await;
    let toleration = json!({"key": "cluster.open-cluster-management.io/unavailable", "operator": "Exists",
                            "tolerationSeconds": 0});
    fleet.place("one", json!({"numberOfClusters": 1, "prioritizerPolicy": {"mode": "Exact"}, "tolerations": [toleration]})).await;
    let rollout = fleet.roll_out("app", json!([{"name": "one"}])).await;
    rollout.reaches("1:v1").await;
    rollout.report(1, HEALTHY).await;
    rollout.until_rolled_out_contains("True Complete").await;

    fleet.set_available(1, false).await;
    rollout.until_rolled_out_contains("replaced-1 keeps its copy until a replacement is healthy").await;
    rollout.reaches("1:v1 2:v1").await;
    rollout.stays_at("1:v1 2:v1").await;
    rollout.report(2, HEALTHY).await;
    rollout.reaches("2:v1").await;
}
