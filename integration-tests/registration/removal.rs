//! Denying and removing clusters.

use anyhow::ensure;
use serde_json::json;

use super::{CLUSTERS, Member, condition_summary, taints, work};
use crate::support::{Cli, config_map, eventually, sandbox};

async fn leaves_no_permissions(member: Member<'_>) {
    let selector = format!("open-cluster-management.io/cluster-name={}", member.name);
    let kinds = "clusterroles,clusterrolebindings,rolebindings";
    eventually(async || {
        let left = member.sandbox.hub().kubectl(["get", kinds, "-A", "-o", "name", "-l", &selector]).await?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_denial_cuts_the_agent_off_at_once_and_can_be_undone() {
    let member = Member { sandbox: sandbox().await, name: "denied" };
    let _agent = member.join(member.process_spec().await).await;
    let workload = member.deploy().await;
    member.command("deny").await.unwrap();
    member
        .wait_for_cluster(|cluster| {
            condition_summary(cluster, "HubAcceptedManagedCluster") == "False HubClusterAdminDenied"
        })
        .await;
    member.wait_until_forbidden("get manifestworks -n denied").await;
    member.kubectl("get managedcluster denied", "").await.unwrap();

    member.command("accept").await.unwrap();
    eventually(async || member.kubectl("get manifestworks -n denied", "").await.map_err(anyhow::Error::msg))
        .await;
    member.cluster().get(&workload).await.unwrap();

    // A RoleBinding that someone deletes comes back.
    let binding = "/apis/rbac.authorization.k8s.io/v1/namespaces/denied/rolebindings/\
        open-cluster-management:managedcluster:denied:work";
    let before = member.hub().get(binding).await.unwrap();
    member.hub().delete(binding).await;
    eventually(async || {
        ensure!(
            member.hub().get(binding).await?["metadata"]["uid"] != before["metadata"]["uid"],
            "it is the old one"
        );
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn removal_lists_what_goes_voids_the_certificate_and_allows_a_return() {
    let member = Member { sandbox: sandbox().await, name: "removed" };
    let agent = member.join(member.process_spec().await).await;
    let workload = member.deploy().await;
    let preview = member.command("remove --dry-run").await.unwrap();
    assert!(
        preview.lines().nth(1).unwrap().split_whitespace().eq([
            "removed",
            "-",
            "goes",
            "ConfigMap",
            "default/removed"
        ]),
        "{preview}"
    );
    assert!(member.wait_for_cluster(|_| true).await["metadata"]["deletionTimestamp"].is_null());

    member.command("remove --yes").await.unwrap();
    member.cluster().ensure_absent(&workload).await.unwrap();
    leaves_no_permissions(member).await;
    for line in [
        "get manifestworks -n removed",
        "get managedcluster removed",
        "get lease managed-cluster-lease -n removed",
    ] {
        member.wait_until_forbidden(line).await;
    }
    member.hub().get("/api/v1/namespaces/removed").await.unwrap();

    drop(agent);
    let _agent = member.join(member.process_spec().await).await;
    member.deploy().await;
}

#[tokio::test]
async fn workloads_that_are_kept_outlive_their_rollouts_works() {
    let member = Member { sandbox: sandbox().await, name: "kept" };
    let _agent = member.join(member.process_spec().await).await;
    let plain = member.deploy().await;
    let fleet = crate::support::Fleet::new(member.sandbox.hub(), "keeping", 0).await;
    member.command("label cluster.open-cluster-management.io/clusterset=keeping").await.unwrap();
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    let template = json!({"workload": {"manifests": [config_map("kept-by-set", "2")]}});
    fleet.hub.merge(&rollout.path, json!({"spec": {"manifestWorkTemplate": template}})).await;
    Cli(member.sandbox).ok("rollout status app -n keeping --timeout 3m").await;
    let mut failing = work("failing", "kept-failing");
    failing["spec"]["workload"]["manifests"][0]["metadata"]["namespace"] = "missing".into();
    member.hub().create(&member.works(), failing).await;

    let printed = member.command("remove --yes --keep-workloads").await.unwrap();
    assert!(printed.contains("keeping/app   stays"), "{printed}");
    assert_eq!(member.hub().list(&member.works()).await.unwrap().len(), 0);
    for path in [plain.as_str(), "/api/v1/namespaces/default/configmaps/kept-by-set"] {
        let metadata = member.cluster().get(path).await.unwrap()["metadata"].take();
        assert!(
            metadata["ownerReferences"][0].is_null() && metadata["deletionTimestamp"].is_null(),
            "{metadata}"
        );
    }
}

#[tokio::test]
async fn deleting_the_namespace_or_the_cluster_with_kubectl_leaves_the_workloads() {
    let member = Member { sandbox: sandbox().await, name: "slipped" };
    let _agent = member.join(member.process_spec().await).await;
    let workload = member.deploy().await;
    let uid = async || member.cluster().get(&workload).await.unwrap()["metadata"]["uid"].clone();
    let before = uid().await;
    member.hub().create(&member.works(), work("forgotten", "slipped-forgotten")).await;
    let forgotten = "/api/v1/namespaces/default/configmaps/slipped-forgotten";
    eventually(async || member.cluster().get(forgotten).await).await;

    member.hub().delete("/api/v1/namespaces/slipped").await;
    let orphans =
        |cluster: &serde_json::Value| cluster["status"]["orphanedWorks"].as_array().map_or(0, Vec::len);
    let reported =
        member.wait_for_cluster(|cluster| orphans(cluster) == 2).await["status"]["orphanedWorks"].take();
    assert_eq!((&reported[0]["name"], &reported[0]["objects"]), (&json!("forgotten"), &json!(1)));
    member.cluster().get(forgotten).await.unwrap();

    // The namespace comes back, and with it the agent's access.
    eventually(async || member.kubectl("get manifestworks -n slipped", "").await.map_err(anyhow::Error::msg))
        .await;
    member.deploy().await;
    member.command("prune forgotten --yes").await.unwrap();
    member.wait_for_cluster(|cluster| orphans(cluster) == 0).await;
    member.cluster().ensure_absent(forgotten).await.unwrap();
    assert_eq!(uid().await, before);

    member.hub().delete(&member.path()).await;
    eventually(async || member.hub().ensure_absent(&member.path()).await).await;
    assert_eq!(uid().await, before);
    assert!(member.cluster().get(&workload).await.unwrap()["metadata"]["ownerReferences"][0].is_null());
}

#[tokio::test]
async fn kubectl_deletes_a_cluster_whose_agent_may_no_longer_release_its_works() {
    let member = Member { sandbox: sandbox().await, name: "locked-out" };
    let _agent = member.join(member.process_spec().await).await;
    let workload = member.deploy().await;
    member.command("deny").await.unwrap();
    member.wait_until_forbidden("get manifestworks -n locked-out").await;
    member.hub().delete(&member.path()).await;
    eventually(async || member.hub().ensure_absent(&member.path()).await).await;
    assert_eq!(member.hub().list(&member.works()).await.unwrap(), [serde_json::Value::Null; 0]);
    member.cluster().get(&workload).await.unwrap();
}

#[tokio::test]
async fn a_dead_cluster_goes_only_by_force() {
    let member = Member { sandbox: sandbox().await, name: "dead" };
    let agent = member.join(member.process_spec().await).await;
    let workload = member.deploy().await;
    agent.kill();
    member.hub().merge(&member.path(), json!({"spec": {"leaseDurationSeconds": 1}})).await;
    member.wait_for_state("Unreachable", " old").await;
    assert!(member.command("remove --yes").await.unwrap_err().contains("force the removal"));
    member.command("remove --yes --force").await.unwrap();
    leaves_no_permissions(member).await;
    member.cluster().get(&workload).await.unwrap();
}

#[tokio::test]
async fn works_go_in_the_order_of_their_priority_and_the_agent_keeps_its_right_to_them() {
    let member = Member { sandbox: sandbox().await, name: "ordered" };
    let _agent = member.join(member.process_spec().await).await;
    for (name, metadata) in [
        ("first", json!({"finalizers": ["example.com/hold"]})),
        ("last", json!({"annotations": {"open-cluster-management.io/cleanup-priority": "50"}})),
    ] {
        let mut work = work(name, &format!("ordered-{name}"));
        json_patch::merge(&mut work["metadata"], &metadata);
        member.hub().create(&member.works(), work).await;
    }
    member.hub().delete(&member.path()).await;
    member.wait_for_state("Removing", "waiting for 2 manifestworks to go").await;
    let last = member
        .kubectl("get manifestwork last -n ordered -o jsonpath={.metadata.deletionTimestamp}", "")
        .await;
    assert_eq!(last.unwrap(), "");

    member.hub().merge(&format!("{}/first", member.works()), json!({"metadata": {"finalizers": null}})).await;
    eventually(async || member.hub().ensure_absent(&member.path()).await).await;
    leaves_no_permissions(member).await;
}

#[tokio::test]
async fn nothing_that_an_agent_writes_keeps_it_from_being_denied() {
    let member = Member { sandbox: sandbox().await, name: "garbled" };
    member.hub().create(CLUSTERS, accepted(member.name, &[])).await;
    member
        .wait_for_cluster(|cluster| {
            condition_summary(cluster, "HubAcceptedManagedCluster") == "True HubClusterAdminAccepted"
        })
        .await;
    let configs = json!([{"url": "https://garbled.example", "caBundle": "QR=="}]);
    member.hub().merge(&member.path(), json!({"spec": {"managedClusterClientConfigs": configs}})).await;
    let late = json!({"type": "Late", "status": "True", "reason": "Late", "message": "",
        "lastTransitionTime": "9999-12-31T23:59:59Z"});
    member.hub().merge(&format!("{}/status", member.path()), json!({"status": {"conditions": [late]}})).await;

    assert!(member.command("taint a:NoSelect").await.unwrap().contains("unreachable"));
    member.command("deny").await.unwrap();
    member
        .wait_for_cluster(|cluster| {
            condition_summary(cluster, "HubAcceptedManagedCluster") == "False HubClusterAdminDenied"
        })
        .await;
    member.command("remove --yes").await.unwrap();
    leaves_no_permissions(member).await;
}

#[tokio::test]
async fn a_cluster_that_is_restored_without_its_status_is_tainted_only_once_it_is_silent() {
    let member = Member { sandbox: sandbox().await, name: "restored" };
    let finalizers = ["cluster.open-cluster-management.io/api-resource-cleanup"];
    member.hub().create(CLUSTERS, accepted(member.name, &finalizers)).await;
    let restored = member
        .wait_for_cluster(|cluster| !condition_summary(cluster, "HubAcceptedManagedCluster").is_empty())
        .await;
    assert_eq!(taints(&restored), [""; 0]);
    member.hub().merge(&member.path(), json!({"spec": {"leaseDurationSeconds": 1}})).await;
    member.wait_for_cluster(|cluster| taints(cluster) == ["unreachable"]).await;
}

fn accepted(name: &str, finalizers: &[&str]) -> serde_json::Value {
    json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster",
           "metadata": {"name": name, "finalizers": finalizers}, "spec": {"hubAcceptsClient": true}})
}
