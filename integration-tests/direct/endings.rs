//! The ways in which a planned work ends.

use serde_json::json;

use super::{SETS, Stage, replica_set};
use crate::support::{Rest, config_map, eventually};

const RECORDS: &str = "/apis/work.open-cluster-management.io/v1/appliedmanifestworks";

/// The work comes back with the uid that it had.
pub(super) async fn a_cluster_leaves_the_selection_and_returns(stage: &Stage) {
    stage.roll_out("tenant", "1").await;
    stage.label("cluster2", "out=yes").await;
    stage.hold("tenant", ["1", ""]).await;
    stage.label("cluster2", "out-").await;
    stage.hold("tenant", ["1", "1"]).await;
    assert!(stage.cli().ok("rollout status tenant --timeout 3m").await.contains("2 of 2 clusters healthy"));
}

/// It goes on with the set `tenant`.
pub(super) async fn a_deletion_waits_for_an_agent_that_is_away(stage: &Stage) {
    let (set, agent) = (format!("{SETS}/tenant"), stage.sandbox.process("cluster2-agent").unwrap());
    agent.stop().await.unwrap();
    stage.hub.merge(&set, json!({"spec": {"cascadeDeletionPolicy": "Foreground"}})).await;
    stage.hub.delete(&set).await;
    stage.hold("tenant", ["", "1"]).await;
    stage.has_pages("tenant", "plan", 1).await;
    stage.hub.get(&set).await.unwrap();

    agent.restart().await.unwrap();
    stage.hold("tenant", ["", ""]).await;
    eventually(async || stage.hub.lacks(&set).await).await;
    stage.has_pages("tenant", "", 0).await;
}

pub(super) async fn a_removed_cluster_keeps_or_loses_its_workloads(stage: &Stage) {
    // Not even a pause holds a work on a cluster that is removed.
    let mut set = replica_set("last", &[config_map("last", "1")]);
    stage.roll_out("last", "1").await;
    set["spec"]["paused"] = true.into();
    stage.apply(&set).await;

    for (number, flags) in [(2, " --keep-workloads"), (1, "")] {
        let printed = stage.cli().ok(&format!("cluster remove cluster{number} --yes{flags}")).await;
        assert!(printed.contains("ConfigMap default/last"), "{printed}");
        let path = format!("/apis/cluster.open-cluster-management.io/v1/managedclusters/cluster{number}");
        eventually(async || stage.hub.lacks(&path).await).await;
        let records = Rest::of(&stage.sandbox.clusters()[number - 1]).list(RECORDS).await.unwrap();
        assert!(records.is_empty(), "{records:?}");
    }
    stage.hold("last", ["", "1"]).await;
    assert!(stage.objects("last").await.unwrap()[1]["metadata"]["ownerReferences"].is_null());
    stage.has_pages("last", "plan", 0).await;
}
