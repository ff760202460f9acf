//! What happens when the driver changes, or the pages come to harm.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_sandbox::WorkDriver;

use super::{CONFIG_MAPS, REVISIONS, SETS, Stage, WORKS, replica_set};
use crate::support::{config_map, eventually};

pub(super) async fn a_set_keeps_its_delivery_when_the_driver_changes(stage: &Stage) {
    stage.roll_out("planned", "1").await;
    stage.sandbox.set_work_driver(WorkDriver::Kube).await.unwrap();
    stage.roll_out("stored", "1").await;
    let before = (stage.uids("planned").await, stage.uids("stored").await);
    stage.roll_out("planned", "2").await;
    stage.sandbox.set_work_driver(WorkDriver::Broker).await.unwrap();
    stage.roll_out("stored", "2").await;

    assert_eq!((stage.uids("planned").await, stage.uids("stored").await), before);
    for (name, delivery) in [("planned", "Direct"), ("stored", "ManifestWorks")] {
        assert_eq!(stage.hub.get(&format!("{SETS}/{name}")).await.unwrap()["status"]["delivery"], delivery);
    }
    assert_eq!(stage.hub.list(WORKS).await.unwrap().len(), 2);
    stage.has_pages("stored", "", 0).await;

    // The documented way to move: a second set with the same objects, and then the first one goes.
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

/// It goes on with the set `planned`.
pub(super) async fn a_page_that_is_lost_or_unreadable_deletes_nothing(stage: &Stage) {
    let path = |page: &Value| {
        let collection = if page["metadata"]["labels"]["windrose.dev/page"] == "revision" {
            REVISIONS
        } else {
            CONFIG_MAPS
        };
        format!("{collection}/{}", page["metadata"]["name"].as_str().unwrap())
    };
    let before = stage.uids("planned").await;
    for kind in ["revision", "plan", "status"] {
        stage.has_pages("planned", "revision", 1).await;
        let pages = stage.pages("planned", kind).await.unwrap();
        for page in &pages {
            stage.hub.delete(&path(page)).await;
        }
        stage.has_pages("planned", kind, pages.len()).await;
        stage.cli().ok("rollout status planned --timeout 3m").await;
    }

    // As after a restore: the agents have later generations than the plan.
    let plan_of =
        |page: &Value| serde_json::from_str::<Value>(page["data"]["content"].as_str().unwrap()).unwrap();
    let broker = stage.sandbox.process("broker").unwrap();
    broker.stop().await.unwrap();
    for page in stage.pages("planned", "plan").await.unwrap() {
        let mut plan = plan_of(&page);
        plan["highest"] = 1.into();
        plan["works"].as_array_mut().unwrap().iter_mut().for_each(|it| it["shared"]["generation"] = 1.into());
        stage.hub.merge(&path(&page), json!({"data": {"content": plan.to_string()}})).await;
    }
    for page in stage.pages("planned", "status").await.unwrap() {
        stage.hub.delete(&path(&page)).await;
    }
    broker.restart().await.unwrap();
    eventually(async || {
        let plans: Vec<_> = stage.pages("planned", "plan").await?.iter().map(plan_of).collect();
        let mut groups = plans.iter().flat_map(|it| it["works"].as_array().unwrap());
        ensure!(groups.all(|it| it["shared"]["generation"] != 1), "{plans:?}");
        Ok(())
    })
    .await;
    stage.cli().ok("rollout status planned --timeout 3m").await;

    // As a later release might leave them. Processes that start now have never known better.
    let plans = stage.pages("planned", "plan").await.unwrap();
    let set_version = async |version: &str| {
        for page in &plans {
            stage.hub.merge(&path(page), json!({"data": {"version": version}})).await;
        }
    };
    set_version("2").await;
    for name in ["fanout", "broker"] {
        let process = stage.sandbox.process(name).unwrap();
        process.stop().await.unwrap();
        process.restart().await.unwrap();
    }
    stage.says("planned", r#"its format is version "2""#).await;
    stage.roll_out("neighbour", "1").await;
    set_version("1").await;
    stage.roll_out("planned", "3").await;
    assert_eq!(stage.uids("planned").await, before);
    stage.cli().ok("delete rollout planned").await;
    stage.cli().ok("delete rollout neighbour").await;
}
