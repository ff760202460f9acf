//! What happens when the driver changes, or shards are lost or unreadable.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_api::work::WorkDriver;

use super::{CONFIG_MAPS, DirectFixture, REPLICA_SETS, REVISIONS, WORKS, replica_set};
use crate::support::{config_map, eventually};

pub(super) async fn a_replica_set_keeps_its_delivery_when_the_driver_changes(stage: &DirectFixture) {
    stage.roll_out("planned", "1").await;
    stage.sandbox.set_work_driver(WorkDriver::Kube).await.unwrap();
    stage.roll_out("stored", "1").await;
    let before = (stage.uids("planned").await, stage.uids("stored").await);
    stage.roll_out("planned", "2").await;
    stage.sandbox.set_work_driver(WorkDriver::Broker).await.unwrap();
    stage.roll_out("stored", "2").await;

    assert_eq!((stage.uids("planned").await, stage.uids("stored").await), before);
    for (name, delivery) in [("planned", "Direct"), ("stored", "ManifestWorks")] {
        assert_eq!(
            stage.hub.get(&format!("{REPLICA_SETS}/{name}")).await.unwrap()["status"]["delivery"],
            delivery
        );
    }
    assert_eq!(stage.hub.list(WORKS).await.unwrap().len(), 2);
    stage.has_shards("stored", "", 0).await;

    // The documented way to move: create a second replica set with the same objects, then delete the first.
    stage.apply(&replica_set("moved", &[config_map("stored", "2")])).await;
    stage.cli().ok("rollout status moved --timeout 3m").await;
    stage.cli().ok("delete rollout stored").await;
    eventually(async || {
        ensure!(stage.hub.list(WORKS).await?.is_empty(), "the works are still there");
        Ok(())
    })
    .await;
    assert_eq!(stage.uids("stored").await, before.1);
    stage.cli().ok("delete rollout moved").await;
}

/// Continues with the replica set `planned`.
pub(super) async fn a_shard_that_is_lost_or_unreadable_deletes_nothing(stage: &DirectFixture) {
    let path = |shard: &Value| {
        let collection = if shard["metadata"]["labels"]["windrose.dev/page"] == "revision" {
            REVISIONS
        } else {
            CONFIG_MAPS
        };
        format!("{collection}/{}", shard["metadata"]["name"].as_str().unwrap())
    };
    let before = stage.uids("planned").await;
    for kind in ["revision", "plan", "status"] {
        stage.has_shards("planned", "revision", 1).await;
        let shards = stage.shards("planned", kind).await.unwrap();
        for shard in &shards {
            stage.hub.delete(&path(shard)).await;
        }
        stage.has_shards("planned", kind, shards.len()).await;
        stage.cli().ok("rollout status planned --timeout 3m").await;
    }

    // As after a restore: the agents have later generations than the plan.
    let plan_of =
        |shard: &Value| serde_json::from_str::<Value>(shard["data"]["content"].as_str().unwrap()).unwrap();
    let broker = stage.sandbox.process("broker").unwrap();
    broker.stop().await.unwrap();
    for shard in stage.shards("planned", "plan").await.unwrap() {
        let mut plan = plan_of(&shard);
        plan["highest"] = 1.into();
        plan["works"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|group| group["shared"]["generation"] = 1.into());
        stage.hub.merge(&path(&shard), json!({"data": {"content": plan.to_string()}})).await;
    }
    for shard in stage.shards("planned", "status").await.unwrap() {
        stage.hub.delete(&path(&shard)).await;
    }
    broker.restart().await.unwrap();
    eventually(async || {
        let plans: Vec<_> = stage.shards("planned", "plan").await?.iter().map(plan_of).collect();
        let mut groups = plans.iter().flat_map(|plan| plan["works"].as_array().unwrap());
        ensure!(groups.all(|group| group["shared"]["generation"] != 1), "{plans:?}");
        Ok(())
    })
    .await;
    stage.cli().ok("rollout status planned --timeout 3m").await;

    // Shards as a later release might leave them. Processes that start now have no readable copy cached.
    let plans = stage.shards("planned", "plan").await.unwrap();
    let set_version = async |version: &str| {
        for shard in &plans {
            stage.hub.merge(&path(shard), json!({"data": {"version": version}})).await;
        }
    };
    set_version("2").await;
    for name in ["fanout", "broker"] {
        let process = stage.sandbox.process(name).unwrap();
        process.stop().await.unwrap();
        process.restart().await.unwrap();
    }
    stage.until_rolled_out_contains("planned", r#"its format is version "2""#).await;
    stage.roll_out("neighbour", "1").await;
    set_version("1").await;
    stage.roll_out("planned", "3").await;
    assert_eq!(stage.uids("planned").await, before);
    stage.cli().ok("delete rollout planned").await;
    stage.cli().ok("delete rollout neighbour").await;
}
