//! What the hub refuses, and how it says so.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_api::cluster::{AgentIdentity, agent_user};
use windrose_sandbox::{Credentials, Sandbox};

use super::{CLUSTERS, work};
use crate::support::{Rest, config_map, eventually, sandbox};

fn cluster(name: &str, labels: &Value, spec: &Value) -> Value {
    json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster",
        "metadata": {"name": name, "labels": labels}, "spec": spec})
}

fn binding(name: &str, cluster_set: &str) -> Value {
    json!({"apiVersion": "cluster.open-cluster-management.io/v1beta2", "kind": "ManagedClusterSetBinding",
        "metadata": {"name": name}, "spec": {"clusterSet": cluster_set}})
}

fn work_with(patch: &Value) -> Value {
    let mut work = work("checked", "checked");
    json_patch::merge(&mut work["spec"], patch);
    work
}

fn replica_set(work: &Value) -> Value {
    json!({"apiVersion": "work.open-cluster-management.io/v1alpha1", "kind": "ManifestWorkReplicaSet",
        "metadata": {"name": "checked"},
           "spec": {"placementRefs": [{"name": "none"}], "manifestWorkTemplate": work["spec"]}})
}

/// The refusal of a dry run in the namespace `default`, or an empty text.
async fn refusal(sandbox: &Sandbox, user: &Credentials, object: &Value) -> String {
    let token = format!("--token={}", user.token());
    let args = [
        "apply",
        "--server-side",
        "--force-conflicts",
        "--validate=false",
        "--dry-run=server",
        "-f",
        "-",
        &token,
    ];
    sandbox
        .hub()
        .kubectl_with_input(args, &object.to_string())
        .await
        .err()
        .map(|error| error.to_string())
        .unwrap_or_default()
}

#[tokio::test]
async fn each_refusal_names_its_field() {
    let sandbox = sandbox().await;
    let none = json!({});
    let manifests = |manifests: Value| work_with(&json!({"workload": {"manifests": manifests}}));
    let twice = manifests(json!([config_map("a", "1"), config_map("a", "2")]));
    let large = manifests(json!([config_map("a", &"x".repeat(512_000))]));
    let hub = Rest::of(sandbox.hub());
    hub.create(
        "/api/v1/namespaces",
        json!({"metadata": {"name": "going", "finalizers": ["example.com/hold"]}}),
    )
    .await;
    hub.delete("/api/v1/namespaces/going").await;
    for (object, expected) in [
        (cluster("a.b", &none, &none), "metadata.name: must be"),
        (cluster("managed-clusters", &none, &none), "metadata.name: is the name of a group or role"),
        (cluster("work", &none, &none), "metadata.name: is the name of a group or role"),
        (
            cluster("a", &none, &json!({"managedClusterClientConfigs": [{"url": "http://a"}]})),
            "spec.managedClusterClientConfigs",
        ),
        (
            cluster("going", &none, &json!({"hubAcceptsClient": true})),
            "spec.hubAcceptsClient: the namespace going is being deleted",
        ),
        (
            cluster(
                "cluster3",
                &none,
                &json!({"taints": [{"key": "a", "effect": "NoSelect", "timeAdded": "2020-01-01T00:00:00Z"}]}),
            ),
            "spec.taints[0].timeAdded",
        ),
        (binding("a", "b"), "spec.clusterSet: must be the same as metadata.name"),
        (manifests(json!([])), "spec.workload.manifests: must hold at least one"),
        (twice.clone(), "spec.workload.manifests[1]: is the same object as manifest 0"),
        (replica_set(&twice), "spec.manifestWorkTemplate.workload.manifests[1]"),
        (large, "spec.workload.manifests: come to 512104 bytes, and the limit is 512000"),
    ] {
        let refusal = refusal(sandbox, sandbox.hub().admin(), &object).await;
        assert!(refusal.contains(expected), "{expected}: {refusal}");
    }
    let kinds = "validatingadmissionpolicies,validatingwebhookconfigurations,mutatingwebhookconfigurations";
    let policies = sandbox.hub().kubectl(["get", kinds, "-o", "jsonpath={..failurePolicy}"]).await.unwrap();
    assert!(policies.trim().split(' ').all(|policy| policy == "Fail"), "{policies}");
}

#[tokio::test]
async fn what_grants_power_needs_its_own_right() {
    let sandbox = sandbox().await;
    let none = json!({});
    let editor = sandbox.hub().service_account("default", "editor").await.unwrap();
    let grant = async |name: &str, group: &str, resources: &[&str], names: &[&str], verbs: &[&str]| {
        let version = "rbac.authorization.k8s.io/v1";
        let metadata = json!({"name": format!("editor-{name}")});
        let rule = json!({"apiGroups": [format!("{group}.open-cluster-management.io")],
            "resources": resources, "resourceNames": names, "verbs": verbs});
        let role =
            json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": [rule]});
        let binding = json!({"apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole",
                "name": metadata["name"]},
            "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "editor"}]});
        sandbox.hub().apply([role, binding]).await.unwrap();
    };
    let becomes = async |object: &Value, expected: &str| {
        eventually(async || {
            let refusal = refusal(sandbox, &editor, object).await;
            ensure!(
                refusal.contains(expected) && refusal.is_empty() == expected.is_empty(),
                "{expected}: {refusal}"
            );
            Ok(())
        })
        .await;
    };
    let write = ["get", "create", "patch"];
    grant("clusters", "cluster", &["managedclusters", "managedclustersetbindings"], &[], &write).await;
    grant("works", "work", &["manifestworks", "manifestworkreplicasets"], &[], &write).await;
    Rest::of(sandbox.hub()).create(CLUSTERS, cluster("movable", &none, &none)).await;

    let moved = cluster("movable", &json!({"cluster.open-cluster-management.io/clusterset": "new"}), &none);
    becomes(&moved, "the set new needs create on managedclustersets/join").await;
    grant("join-new", "cluster", &["managedclustersets/join"], &["new"], &["create"]).await;
    becomes(&moved, "the set default needs create on managedclustersets/join").await;
    becomes(&cluster("unlabelled", &none, &none), "the set default needs create on managedclustersets/join")
        .await;
    grant("join-old", "cluster", &["managedclustersets/join"], &["default"], &["create"]).await;
    becomes(&moved, "").await;

    let accepted = cluster("movable", &none, &json!({"hubAcceptsClient": true}));
    becomes(&accepted, "spec.hubAcceptsClient: needs update on managedclusters/accept").await;
    grant("accept", "register", &["managedclusters/accept"], &["movable"], &["update"]).await;
    becomes(&accepted, "").await;

    becomes(&binding("new", "new"), "spec.clusterSet: binding new needs create on managedclustersets/bind")
        .await;
    grant("bind", "cluster", &["managedclustersets/bind"], &["new"], &["create"]).await;
    becomes(&binding("new", "new"), "").await;

    let subject =
        json!({"type": "ServiceAccount", "serviceAccount": {"namespace": "apps", "name": "deployer"}});
    let work = work_with(&json!({"executor": {"subject": subject}}));
    becomes(&work_with(&none), "system:serviceaccount::klusterlet-work-sa needs execute-as").await;
    becomes(&replica_set(&work_with(&none)), "").await;
    becomes(&work, "spec.executor: system:serviceaccount:apps:deployer needs execute-as").await;
    becomes(&replica_set(&work), "spec.manifestWorkTemplate.executor: system:serviceaccount:apps:deployer")
        .await;
    grant("execute", "work", &["manifestworks"], &["system:serviceaccount:apps:deployer"], &["execute-as"])
        .await;
    becomes(&work, "").await;
    becomes(&replica_set(&work), "").await;
}

/// The refusal of a dry run under another's identity.
async fn refusal_to_create(sandbox: &Sandbox, identity: &str, object: &Value) -> String {
    let args = "create --validate=false --dry-run=server -f -".split(' ').chain(identity.split(' '));
    sandbox.hub().kubectl_with_input(args, &object.to_string()).await.unwrap_err().to_string()
}

#[tokio::test]
async fn a_join_token_does_not_let_a_cluster_choose_its_workloads() {
    let sandbox = sandbox().await;
    let none = json!({});
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": "a", "uid": "a"});
    for (part, field, value) in [
        ("metadata", "labels", json!({"tier": "secrets"})),
        ("metadata", "annotations", json!({"windrose.dev/force-removal": "true"})),
        ("metadata", "finalizers", json!(["example.com/hold"])),
        ("metadata", "ownerReferences", json!([owner])),
        ("spec", "leaseDurationSeconds", json!(1_000_000)),
    ] {
        let mut joining = cluster("invited", &none, &none);
        joining[part][field] = value;
        let identity = "--as=system:serviceaccount:windrose-system:windrose-bootstrap";
        let refusal = refusal_to_create(sandbox, identity, &joining).await;
        assert!(refusal.contains(&format!("{part}.{field}: a join token does not allow")), "{refusal}");
    }
}

#[tokio::test]
async fn an_agent_outside_the_shared_group_still_asks_for_its_own_cluster_only() {
    let sandbox = sandbox().await;
    let cluster = Rest::of(sandbox.hub()).get(&format!("{}/cluster1", super::CLUSTERS)).await.unwrap();
    let metadata = serde_json::from_value(cluster["metadata"].clone()).unwrap();
    let user = agent_user("cluster1", &AgentIdentity::of(&metadata).unwrap().agent.unwrap());
    let identity = format!("--as={user} --as-group=system:open-cluster-management:cluster1");
    let request = super::joining::signing_request("groupless", "cluster2", "cluster2");
    let refusal = refusal_to_create(sandbox, &identity, &request).await;
    assert!(refusal.contains("may ask for its own cluster only"), "{refusal}");
}
