//! The ways in which a planned work ends.

use anyhow::ensure;
use serde_json::json;
use windrose_api::crds;

use super::{DirectFixture, REPLICA_SETS, replica_set};
use crate::support::{Rest, config_map, consistently, eventually};

const APPLIED_WORKS: &str = "/apis/work.open-cluster-management.io/v1/appliedmanifestworks";

/// The work comes back with the uid that it had.
pub(super) async fn a_cluster_leaves_the_selection_and_returns(stage: &DirectFixture) {
    stage.roll_out("tenant", "1").await;
    stage.label("cluster2", "out=yes").await;
    stage.until_values("tenant", ["1", ""]).await;
    stage.label("cluster2", "out-").await;
    stage.until_values("tenant", ["1", "1"]).await;
    assert!(stage.cli().ok("rollout status tenant --timeout 3m").await.contains("2 of 2 clusters healthy"));
}

/// Continues with the replica set `tenant`.
pub(super) async fn a_deletion_waits_for_an_agent_that_is_away(stage: &DirectFixture) {
    let replica_set = format!("{REPLICA_SETS}/tenant");
    let agent = stage.sandbox.process("cluster2-agent").unwrap();
    agent.stop().await.unwrap();
    stage.hub.merge(&replica_set, json!({"spec": {"cascadeDeletionPolicy": "Foreground"}})).await;
    stage.hub.delete(&replica_set).await;
    stage.until_values("tenant", ["", "1"]).await;
    stage.has_shards("tenant", "plan", 1).await;
    stage.hub.get(&replica_set).await.unwrap();

    agent.restart().await.unwrap();
    stage.until_values("tenant", ["", ""]).await;
    eventually(async || stage.hub.ensure_absent(&replica_set).await).await;
    stage.has_shards("tenant", "", 0).await;
}

pub(super) async fn a_replica_set_that_is_deleted_with_its_crd_and_restored_deletes_nothing(
    stage: &DirectFixture,
) {
    stage.roll_out("restored", "1").await;
    let uids = stage.uids("restored").await;
    let is_untouched = async || {
        ensure!(stage.uids("restored").await == uids, "an object was deleted");
        Ok(())
    };
    let path = format!("{REPLICA_SETS}/restored");
    let mut replica_set = eventually(async || {
        let replica_set = stage.hub.get(&path).await?;
        let checkpoint =
            replica_set["metadata"]["annotations"]["windrose.dev/checkpoint"].as_str().unwrap_or_default();
        ensure!(checkpoint.contains(r#""completed":true"#), "{checkpoint}");
        Ok(replica_set)
    })
    .await;
    let hub = stage.sandbox.hub();
    hub.kubectl(["delete", "crd", "manifestworkreplicasets.work.open-cluster-management.io"]).await.unwrap();
    consistently(is_untouched).await;

    // The clusters are not selected yet when the replica set is restored.
    hub.install_crds(&crds::hub()).await.unwrap();
    stage.label("cluster2", "out=yes").await;
    replica_set["metadata"] =
        json!({"name": "restored", "annotations": replica_set["metadata"]["annotations"]});
    let placement = "/apis/cluster.open-cluster-management.io/v1beta1/namespaces/default/placements/fleet";
    eventually(async || {
        ensure!(
            stage.hub.get(placement).await?["status"]["numberOfSelectedClusters"] == 1,
            "it is still selected"
        );
        Ok(())
    })
    .await;
    stage.hub.create(REPLICA_SETS, replica_set).await;
    stage.until_rolled_out_contains("restored", "have not been selected since it was restored").await;
    consistently(is_untouched).await;
    stage.label("cluster2", "out-").await;
    stage.until_rolled_out_contains("restored", "True Complete").await;
    stage.roll_out("restored", "2").await;
    stage.cli().ok("rollout undo restored").await;
    stage.until_values("restored", ["1", "1"]).await;
    is_untouched().await.unwrap();
}

pub(super) async fn a_removed_cluster_keeps_or_loses_its_workloads(stage: &DirectFixture) {
    // Not even a pause keeps a work on a cluster that is removed.
    let mut replica_set = replica_set("last", &[config_map("last", "1")]);
    stage.roll_out("last", "1").await;
    replica_set["spec"]["paused"] = true.into();
    stage.apply(&replica_set).await;

    for (number, flags) in [(2, " --keep-workloads"), (1, "")] {
        let printed = stage.cli().ok(&format!("cluster remove cluster{number} --yes{flags}")).await;
        assert!(printed.contains("ConfigMap default/last"), "{printed}");
        let path = format!("/apis/cluster.open-cluster-management.io/v1/managedclusters/cluster{number}");
        eventually(async || stage.hub.ensure_absent(&path).await).await;
        let applied_works =
            Rest::of(&stage.sandbox.clusters()[number - 1]).list(APPLIED_WORKS).await.unwrap();
        assert!(applied_works.is_empty(), "{applied_works:?}");
    }
    stage.until_values("last", ["", "1"]).await;
    assert!(stage.objects("last").await.unwrap()[1]["metadata"]["ownerReferences"].is_null());
    stage.has_shards("last", "plan", 0).await;
}
