//! Clusters that go offline, and workloads that break.

use serde_json::json;

use super::{fleet, progressive};
use crate::support::{FAILED, HEALTHY};

#[tokio::test]
async fn an_offline_cluster_keeps_its_work_holds_up_nobody_and_catches_up() {
    let fleet = fleet("outage", 2).await;
    let rollout = fleet.roll_out("app", progressive("all", json!({}))).await;
    for (number, spread) in [(1, "1:v1"), (2, "1:v1 2:v1")] {
        rollout.reaches(spread).await;
        rollout.report(number, HEALTHY).await;
    }
    let uids = rollout.uids().await;
    fleet.set_available(1, false).await;
    rollout.until_rolled_out_contains("outage-1 is offline").await;

    rollout.change(2).await;
    rollout.reaches("1:v1 2:v2").await;
    rollout.report(2, HEALTHY).await;
    rollout.until_rolled_out_contains("True Complete: every selected cluster that is online").await;
    let status = fleet.hub.get(&rollout.path).await.unwrap()["status"].take();
    assert_eq!(status["currentRevision"], status["updateRevision"]);

    rollout.report(2, FAILED).await;
    rollout
        .has_condition(
            "Degraded",
            "True Unhealthy: outage-2 has failed: ConfigMap default/app: quota exceeded",
        )
        .await;
    rollout.report(2, HEALTHY).await;
    rollout.has_condition("Degraded", "").await;

    fleet.set_available(1, true).await;
    rollout.reaches("1:v2 2:v2").await;
    assert_eq!(rollout.uids().await, uids);
}
