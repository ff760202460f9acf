//! A hub that loses its CRDs, and one that is restored from a backup.

use anyhow::ensure;
use futures::future::join_all;
use serde_json::{Value, json};
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{ControlPlane, Controllers, Process, ProcessGroup};

use crate::support::{BINARY, FAILED, Fleet, HEALTHY, Rest, Rollout, eventually};

const CLUSTER: &str = "/apis/cluster.open-cluster-management.io";
const REPLICA_SETS: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/restore/manifestworkreplicasets";
const REVISIONS: &str = "/api/v1/namespaces/default-revisions/secrets";
const GOOD: &str = "1:v1 2:v1 3:v1 4:v1";

/// Runs on a hub of its own, since it deletes CRDs. Version 1 is good, and version 2 failed and was aborted.
#[tokio::test]
async fn neither_the_loss_of_a_crd_nor_a_restore_deletes_a_work_or_sends_an_aborted_version_out() {
    let process_group = ProcessGroup::new().unwrap();
    let plane = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await.unwrap();
    let services = join_all(
        [HubService::Placement, HubService::Fanout].map(|service| start(&process_group, &plane, service)),
    )
    .await;
    let fleet = Fleet::new(&plane, "restore", 4).await;
    let rollout = aborted_rollout(&fleet).await;
    let hub = &fleet.hub;
    let history = hub.get(&rollout.path).await.unwrap()["status"]["history"].take();
    let uids = rollout.uids().await;

    let placements = format!("{CLUSTER}/v1beta1/namespaces/restore/placements");
    let [replica_set, placement] = [backup(hub, REPLICA_SETS).await, backup(hub, &placements).await];
    let crds = "delete crd manifestworkreplicasets.work.open-cluster-management.io \
                placements.cluster.open-cluster-management.io placementdecisions.cluster.open-cluster-management.io";
    plane.kubectl(crds.split(' ')).await.unwrap();
    rollout.stays_at(GOOD).await;
    plane.install_crds(&crds::hub()).await.unwrap();

    // The replica set comes back from Git, with no annotation.
    let mut from_git = replica_set[0].clone();
    from_git.1["metadata"]["annotations"].take();
    restore(hub, placement.iter().chain([&from_git])).await;
    rollout.until_rolled_out_contains("False Aborted").await;
    rollout.stays_at(GOOD).await;
    let replica_set = eventually(async || {
        let replica_set = backup(hub, REPLICA_SETS).await;
        let history = hub.get(&rollout.path).await?["status"]["history"].take();
        let checkpoint = replica_set[0].1["metadata"]["annotations"]["windrose.dev/checkpoint"].to_string();
        let is_saved = checkpoint.contains(history[1]["storedUnder"].as_str().unwrap_or("-"));
        ensure!(is_saved && hub.list(REVISIONS).await?.len() == 2, "the archive is not tidy yet");
        Ok(replica_set)
    })
    .await;
    plane.kubectl(crds.split(' ')).await.unwrap();
    plane.install_crds(&crds::hub()).await.unwrap();

    // The rest of the hub is lost too. The works come back first, and the last cluster and the revisions last.
    let mut clusters = backup(hub, &format!("{CLUSTER}/v1/managedclusters")).await;
    let revisions = backup(hub, REVISIONS).await;
    for (collection, object) in clusters.iter().chain(&revisions) {
        hub.delete(&format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap())).await;
    }
    for restarted in join_all(services.iter().map(Process::restart)).await {
        restarted.unwrap();
    }
    rollout.stays_at(GOOD).await;
    let last_cluster = clusters.split_off(3);
    restore(hub, replica_set.iter().chain(&placement).chain(&clusters)).await;
    rollout.until_rolled_out_contains("the rollout is aborted, and revision 1 is lost").await;
    restore(hub, &revisions).await;
    rollout.until_rolled_out_contains("False Aborted").await;
    rollout.stays_at(GOOD).await;

    let mut unlabelled = last_cluster[0].clone();
    let labels = unlabelled.1["metadata"]["labels"].take();
    restore(hub, [&unlabelled]).await;
    rollout.has_condition("RemovalBlocked", "True Restored").await;
    rollout.stays_at(GOOD).await;
    hub.merge(&format!("{}/restore-4", unlabelled.0), json!({"metadata": {"labels": labels}})).await;
    rollout.has_condition("RemovalBlocked", "").await;
    assert_eq!(rollout.uids().await, uids);
    let restored = hub.get(&rollout.path).await.unwrap()["status"]["history"].take();
    assert_eq!([&restored[0], &restored[1]["time"]], [&history[0], &history[1]["time"]]);

    // Once a cluster has been selected again, it leaves like any other.
    let uid = hub.get(&rollout.path).await.unwrap()["metadata"]["uid"].take();
    eventually(async || {
        let work = hub.get(&rollout.work_path(4).await).await?;
        ensure!(
            work["metadata"]["annotations"]["windrose.dev/replica-set-uid"] == uid,
            "{}",
            work["metadata"]
        );
        Ok(())
    })
    .await;
    fleet.leave(4).await;
    rollout.reaches("1:v1 2:v1 3:v1").await;
    hub.delete(&rollout.path).await;
    rollout.reaches("").await;
    eventually(async || {
        ensure!(hub.list(REVISIONS).await?.is_empty(), "a restored revision outlives its replica set");
        Ok(())
    })
    .await;
}

async fn start(process_group: &ProcessGroup, plane: &ControlPlane, service: HubService) -> Process {
    let credentials = plane.install_identity(&ServiceIdentity::of_service(service, "default")).await.unwrap();
    let process_spec = process_group.windrose(service.name(), BINARY, ["serve", service.name()]).unwrap();
    let process_spec =
        process_spec.flag("--kubeconfig", credentials.kubeconfig()).flag("--namespace", "default");
    process_spec.flag("--listen", process_group.reserve_address().unwrap().to_string()).start().await.unwrap()
}

async fn aborted_rollout(fleet: &Fleet) -> Rollout {
    let rollout = fleet
        .roll_out("app", json!([{"name": "all", "rolloutStrategy": {"failureStrategy": "AbortAll"}}]))
        .await;
    rollout.reaches(GOOD).await;
    join_all((1..=4).map(|number| rollout.report(number, HEALTHY))).await;
    rollout.until_rolled_out_contains("True Complete").await;
    rollout.change(2).await;
    rollout.reaches("1:v2 2:v2 3:v2 4:v2").await;
    rollout.report(1, FAILED).await;
    rollout.reaches(GOOD).await;
    join_all((1..=4).map(|number| rollout.report(number, HEALTHY))).await;
    rollout.until_rolled_out_contains("every cluster is back at revision 1").await;
    rollout
}

/// The objects of a collection, each with that collection, as Velero restores them: with no uid and no status.
async fn backup(hub: &Rest, collection: &str) -> Vec<(String, Value)> {
    let strip = |mut object: Value| {
        let metadata = json!({"uid": null, "resourceVersion": null, "creationTimestamp": null, "generation": null,
                              "ownerReferences": null, "managedFields": null});
        json_patch::merge(&mut object, &json!({"metadata": metadata, "status": null}));
        if object["kind"] == "ManagedCluster" {
            // The fleet's clusters show that they were accepted only in their status.
            object["spec"]["hubAcceptsClient"] = true.into();
        }
        (collection.to_owned(), object)
    };
    hub.list(collection).await.unwrap().into_iter().map(strip).collect()
}

async fn restore(hub: &Rest, objects: impl IntoIterator<Item = &(String, Value)>) {
    for (collection, object) in objects {
        hub.create(collection, object.clone()).await;
    }
}
