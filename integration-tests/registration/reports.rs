//! What the agent reports of its cluster, and the hub of its cluster sets.

use anyhow::ensure;
use serde_json::{Value, json};

use super::{CLUSTERS, Member, condition_summary, taints};
use crate::support::{Rest, eventually, sandbox};

const API: &str = "/apis/cluster.open-cluster-management.io";

fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let mut object = json!({"apiVersion": format!("cluster.open-cluster-management.io/{version}"),
        "kind": kind, "metadata": {"name": name}});
    object["spec"] = spec;
    object
}

async fn wait_for_condition(hub: &Rest, path: &str, r#type: &str, expected: &str) {
    eventually(async || {
        let said = condition_summary(&hub.get(path).await?, r#type);
        ensure!(said == expected, "{path}: {said}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn version_capacity_claims_and_urls_reach_the_hub() {
    let member = Member { sandbox: sandbox().await, name: "reporter" };
    // The cluster is there before its agent.
    member.hub().create(CLUSTERS, object("v1", "ManagedCluster", "reporter", json!({}))).await;
    let process_spec =
        member.process_spec().await.flag("--spoke-external-server-urls", "https://reporter.example");
    let _agent = member.join(process_spec.flag("--feature-gates", "ClusterProperty=true")).await;
    member
        .hub()
        .merge(&format!("{}/status", member.path()), json!({"status": {"capacity": {"sockets": "2"}}}))
        .await;

    let cluster = member.cluster();
    let amounts = json!({"cpu": "1500m", "memory": "1Gi"});
    for name in ["node-1", "node-2"] {
        let node =
            json!({"metadata": {"name": name}, "status": {"capacity": amounts, "allocatable": amounts}});
        cluster.create("/api/v1/nodes", node).await;
    }
    cluster.merge("/api/v1/nodes/node-2", json!({"spec": {"unschedulable": true}})).await;
    for name in ["region", "zone"] {
        cluster
            .create(
                &format!("{API}/v1alpha1/clusterclaims"),
                object("v1alpha1", "ClusterClaim", name, json!({"value": "claim"})),
            )
            .await;
    }
    let property = json!({"apiVersion": "about.k8s.io/v1alpha1", "kind": "ClusterProperty",
        "metadata": {"name": "zone"}, "spec": {"value": "property"}});
    cluster.create("/apis/about.k8s.io/v1alpha1/clusterproperties", property).await;

    let claims = json!([{"name": "region", "value": "claim"}, {"name": "zone", "value": "property"}]);
    let reported = member.wait_for_cluster(|live| {
        let status = &live["status"];
        status["capacity"] == json!({"cpu": "3", "memory": "2Gi", "sockets": "2"})
            && status["allocatable"] == amounts
            && status["clusterClaims"] == claims
            && live["spec"]["managedClusterClientConfigs"][0]["caBundle"].is_string()
    });
    assert_eq!(
        reported.await["status"]["version"]["kubernetes"],
        cluster.get("/version").await.unwrap()["gitVersion"]
    );
    for name in ["node-1", "node-2"] {
        cluster.delete(&format!("/api/v1/nodes/{name}")).await;
    }
    member
        .wait_for_cluster(|live| {
            live["status"]["allocatable"].as_object().is_none_or(|allocatable| allocatable.is_empty())
        })
        .await;
}

#[tokio::test]
async fn a_cluster_set_counts_its_members_and_gives_them_its_namespaces() {
    let member = Member { sandbox: sandbox().await, name: "grouped" };
    let hub = member.hub();
    let cluster_set = format!("{API}/v1beta2/managedclustersets/team");
    // Two agents of one hub on one API server would contend for the label, and the hub's has no other.
    let agent = member.sandbox.agent("grouped", member.sandbox.hub(), Some("registration")).await.unwrap();
    let _agent = member.join(agent).await;
    let bindings = format!("{API}/v1beta2/namespaces/grouped/managedclustersetbindings");
    hub.create(
        &bindings,
        object("v1beta2", "ManagedClusterSetBinding", "team", json!({"clusterSet": "team"})),
    )
    .await;
    wait_for_condition(&hub, &format!("{bindings}/team"), "Bound", "False ClusterSetNotFound").await;
    let spec = json!({"managedNamespaces": [{"name": "team-apps"}]});
    hub.create(
        &format!("{API}/v1beta2/managedclustersets"),
        object("v1beta2", "ManagedClusterSet", "team", spec),
    )
    .await;
    wait_for_condition(&hub, &format!("{bindings}/team"), "Bound", "True ClusterSetBound").await;
    wait_for_condition(&hub, &cluster_set, "ClusterSetEmpty", "True NoClusterMatched").await;

    let label_is = async |expected: &str| {
        let labels = hub.get("/api/v1/namespaces/team-apps").await?["metadata"]["labels"].take();
        let ours = labels
            .as_object()
            .unwrap()
            .iter()
            .find(|(key, _)| key.starts_with("clusterset.open-cluster-management.io/"));
        ensure!(ours.is_some_and(|(_, value)| value == expected), "{labels}");
        Ok(())
    };
    member.command("label cluster.open-cluster-management.io/clusterset=team").await.unwrap();
    wait_for_condition(&hub, &cluster_set, "ClusterSetEmpty", "False ClustersSelected").await;
    member
        .wait_for_cluster(|cluster| {
            cluster["status"]["managedNamespaces"][0]["conditions"][0]["reason"] == "NamespaceApplied"
        })
        .await;
    label_is("true").await.unwrap();
    member.command("label cluster.open-cluster-management.io/clusterset-").await.unwrap();
    eventually(async || label_is("false").await).await;
}

#[tokio::test]
async fn the_default_cluster_sets_come_back() {
    let hub = Rest::of(sandbox().await.hub());
    let global = format!("{API}/v1beta2/managedclustersets/global");
    wait_for_condition(&hub, &global, "ClusterSetEmpty", "False ClustersSelected").await;
    hub.delete(&global).await;
    wait_for_condition(&hub, &global, "ClusterSetEmpty", "False ClustersSelected").await;
    hub.merge(&global, json!({"spec": {"clusterSelector": {"labelSelector": {"matchLabels": {"a": "b"}}}}}))
        .await;
    eventually(async || {
        let selector = hub.get(&global).await?["spec"]["clusterSelector"].take();
        ensure!(selector == json!({"selectorType": "LabelSelector", "labelSelector": {}}), "{selector}");
        Ok(())
    })
    .await;
    hub.get(&format!("{API}/v1beta2/managedclustersets/default")).await.unwrap();
}

#[tokio::test]
async fn a_taint_gets_its_time_from_the_hub_and_keeps_it() {
    let member = Member { sandbox: sandbox().await, name: "tainted" };
    member.hub().create(CLUSTERS, object("v1", "ManagedCluster", "tainted", json!({}))).await;
    member.wait_for_cluster(|cluster| taints(cluster) == ["unreachable"]).await;
    member.command("taint drain=now:NoSelectIfNew").await.unwrap();
    let before = member.wait_for_cluster(|cluster| taints(cluster) == ["unreachable", "drain"]).await;
    assert!(before["spec"]["taints"][1]["timeAdded"].is_string());
    member.command("taint drain=now:NoSelectIfNew").await.unwrap();
    assert_eq!(member.wait_for_cluster(|_| true).await["spec"], before["spec"]);
    assert!(member.command("taint drain:Never").await.unwrap_err().contains("set[0].effect"));
    member.command("taint drain-").await.unwrap();
    member.wait_for_cluster(|cluster| taints(cluster) == ["unreachable"]).await;
}
