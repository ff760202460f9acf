//! What goes with a hub in the mode Default, and what stays.

use futures::future::join_all;

use super::hub::{HUB, MANAGER, OPERATOR};
use super::*;

const WORKS: &str = "/apis/work.open-cluster-management.io/v1/namespaces/default/manifestworks";
const REPLICA_SETS: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/adopted/leases";

async fn create_work(rest: &Rest, metadata: Value) {
    let api_version = "work.open-cluster-management.io/v1";
    rest.create(
        WORKS,
        json!({"apiVersion": api_version, "kind": "ManifestWork", "metadata": metadata, "spec": {}}),
    )
    .await;
}

/// As under direct delivery: the replica set has shards, and no ManifestWorks.
async fn create_replica_set(plane: &ControlPlane) {
    let replica_set = json!({
        "apiVersion": "work.open-cluster-management.io/v1alpha1",
        "kind": "ManifestWorkReplicaSet",
        "metadata": {"namespace": "default", "name": "direct"},
        "spec": {"manifestWorkTemplate": {}, "placementRefs": [{"name": "all"}]},
    });
    plane.apply([replica_set, shard(HUB, "plan"), shard(HUB, "status")]).await.unwrap();
}

/// Creates namespaces as the registration service leaves them after their clusters have gone.
async fn create_clusters_namespaces(rest: &Rest) {
    for (name, created_as) in
        [("unused", "unused"), ("used", "used"), ("adopted", "the-one-it-was-copied-from")]
    {
        let annotations = json!({"windrose.dev/created-as": created_as});
        let labels = json!({"open-cluster-management.io/cluster-name": name});
        let metadata = json!({"name": name, "labels": labels, "annotations": annotations});
        rest.create("/api/v1/namespaces", json!({"metadata": metadata})).await;
    }
    rest.create("/api/v1/namespaces/used/configmaps", json!({"metadata": {"name": "mine"}})).await;
    rest.create(LEASES, json!({"metadata": {"name": "managed-cluster-lease"}})).await;
}

pub(super) async fn uninstall_asks_and_keeps_the_order(plane: &ControlPlane, rest: &Rest) {
    create_work(rest, json!({"name": "held", "finalizers": ["example.com/agent"]})).await;
    let gates = json!([{"feature": "ClusterProfile", "mode": "Enable"}]);
    let profiles = format!("{CRDS}/clusterprofiles.multicluster.x-k8s.io");
    rest.merge(MANAGER, json!({"spec": {"registrationConfiguration": {"featureGates": gates}}})).await;
    wait_for_object(rest, &profiles, |_| true).await;
    create_replica_set(plane).await;
    create_clusters_namespaces(rest).await;
    // No reconcile has completed, so the status lists nothing.
    let (succeeded, printed) = windrose(plane, "uninstall hub").await;
    for expected in [
        "open-cluster-management-hub/windrose-gateway",
        "manifestworks.work.open-cluster-management.io",
        "1 manifestworkreplicasets, 1 manifestworks",
        "open-cluster-management-hub/windrose-status-0",
        "open-cluster-management/agent-registration-bootstrap",
        "namespaces: adopted, open-cluster-management, open-cluster-management-hub, open-cluster-management-hub-revisions,",
        "-revisions, unused, used",
        "WARNING",
        "give --yes",
    ] {
        assert!(!succeeded && printed.contains(expected), "{expected}: {printed}");
    }
    assert_eq!(rest.get(MANAGER).await.unwrap()["metadata"]["deletionTimestamp"], Value::Null);

    rest.delete(MANAGER).await;
    wait_for_condition(rest, MANAGER, "Applied", "waits for consent to delete 1 manifestworkreplicasets")
        .await;
    rest.delete(&format!("{REPLICA_SETS}/direct")).await;
    wait_for_condition(rest, MANAGER, "Applied", "waits for consent to delete 1 manifestworks").await;
    let with_finalizer = rest.get(&format!("{WORKS}/held")).await.unwrap();
    assert_eq!(with_finalizer["metadata"]["deletionTimestamp"], Value::Null);

    let release = async {
        wait_for_condition(
            rest,
            MANAGER,
            "Applied",
            "1 manifestworks to go; default/held has the finalizers example.com/agent",
        )
        .await;
        rest.get(&deployment(HUB, "windrose-registration")).await.unwrap();
        rest.merge(&format!("{WORKS}/held"), json!({"metadata": {"finalizers": null}})).await;
        wait_for_condition(
            rest,
            MANAGER,
            "Applied",
            "waits for clusters to delete the works of 1 plan shards",
        )
        .await;
        rest.delete(&format!("/api/v1/namespaces/{HUB}/configmaps/windrose-plan-0")).await;
    };
    let ((succeeded, printed), ()) = tokio::join!(windrose(plane, "uninstall hub --yes"), release);
    for expected in ["used stays: it holds the ConfigMap mine", "adopted stays: Windrose did not create it"] {
        assert!(succeeded && printed.contains(expected), "{expected}: {printed}");
    }
    rest.ensure_absent(&profiles).await.unwrap();
    rest.ensure_absent("/api/v1/namespaces/unused").await.unwrap();
    rest.ensure_absent(&format!("{LEASES}/managed-cluster-lease")).await.unwrap();
    assert_namespace_released(rest, "used").await;
    assert_namespace_released(rest, "adopted").await;
    let kinds =
        "crd,ns,clusterrole,clusterrolebinding,validatingadmissionpolicy,validatingadmissionpolicybinding";
    let names = plane.kubectl(["get", kinds, "-o", "name"]).await.unwrap();
    let left: Vec<_> =
        names.lines().filter(|name| name.contains("windrose") || name.contains("open-cluster")).collect();
    assert_eq!(left, ["namespace/windrose-observability"]);
}

pub(super) async fn the_flag_keeps_the_crds_whichever_replica_acts(
    process_group: &ProcessGroup,
    plane: &ControlPlane,
    rest: &Rest,
) {
    let flags = ["--skip-remove-crds", "--image-pull-secret-name=mine"];
    let replicas = [
        start_operator(process_group, plane, "hub", &flags).await,
        start_operator(process_group, plane, "hub", &flags).await,
    ];
    for replica in &replicas {
        eventually(async || {
            ensure!(replica.metric("windrose_replicas", &[]).await? > 1.0, "it sees no other replica");
            Ok(())
        })
        .await;
    }
    put_secret(plane, OPERATOR, "mine", "key", "value").await;
    put_tls_profile(rest, OPERATOR).await;
    for name in ["a", "b"] {
        let labels = json!({"node-role.kubernetes.io/control-plane": ""});
        rest.create("/api/v1/nodes", json!({"metadata": {"name": name, "labels": labels}})).await;
    }
    restricted_namespace(plane, HUB).await;
    let stages = [
        ("customresourcedefinitions", "CRDApplyFailed"),
        ("roles", "HubResourceApplyFailed: The stage rights"),
        ("deployments", "RuntimeResourceApplyFailed"),
        ("validatingadmissionpolicies", "WebhookApplyFailed"),
    ];
    let manager = installation("ClusterManager", "cluster-manager", &json!({}));
    failures::each_stage_has_its_reason(rest, manager, &stages).await;
    wait_for_condition(rest, MANAGER, "Applied", "waits for a pod").await;
    let status = rest.get(&deployment(HUB, "windrose-status")).await.unwrap()["spec"].take();
    let pod = &status["template"]["spec"];
    let tls = r#""--tls-min-version=VersionTLS13","--tls-cipher-suites=TLS_AES_128_GCM_SHA256,TLS_AES_256_GCM_SHA384""#;
    assert!(status["replicas"] == 3 && pod.to_string().contains(tls), "{status}");
    let copy = secret(HUB, pod["imagePullSecrets"][0]["name"].as_str().unwrap());
    assert_eq!(secret_entries(rest, &copy).await, [("key".to_owned(), b"value".to_vec())]);
    create_work(rest, json!({"name": "kept"})).await;

    let acting: Vec<_> = replicas.iter().filter(|replica| replica.log().contains("applying")).collect();
    assert_eq!(acting.len(), 1);
    acting[0].stop().await.unwrap();
    rest.delete(MANAGER).await;
    wait_until_gone(rest, MANAGER).await;
    rest.ensure_absent(&copy).await.unwrap();
    assert_eq!(
        rest.get(&format!("{WORKS}/kept")).await.unwrap()["metadata"]["deletionTimestamp"],
        Value::Null
    );
    assert_namespace_released(rest, HUB).await;
    for replica in replicas.iter().filter(|replica| replica.exit_status().is_none()) {
        replica.stop().await.unwrap();
    }
}

/// The installation fails before it has taken the CRDs over, so the clusters are not its own.
pub(super) async fn backing_out_leaves_the_clusters_as_they_were(
    process_group: &ProcessGroup,
    plane: &ControlPlane,
    rest: &Rest,
) {
    let operator = start_operator(process_group, plane, "hub", &[]).await;
    let lease = format!("{LEASES}/managed-cluster-lease");
    let labels = json!({"open-cluster-management.io/cluster-name": "adopted"});
    rest.merge("/api/v1/namespaces/adopted", json!({"metadata": {"labels": labels}})).await;
    rest.create(LEASES, json!({"metadata": {"name": "managed-cluster-lease"}})).await;
    // This Secret's type cannot be changed to that of a certificate.
    put_secret(plane, HUB, "signer-secret", "key", "value").await;
    rest.create(MANAGERS, installation("ClusterManager", "cluster-manager", &json!({}))).await;
    let manager =
        wait_for_condition(rest, MANAGER, "Applied", "HubResourceApplyFailed: The stage certificates failed")
            .await;
    for area in ["Placement", "Registration"] {
        let said = condition(&manager, &format!("Hub{area}Degraded"));
        assert!(said.starts_with(&format!("True Get{area}DeploymentFailed")), "{said}");
    }
    rest.delete(MANAGER).await;
    wait_until_gone(rest, MANAGER).await;
    one_of_several_gets_the_hub(&operator, rest).await;
    rest.get(&lease).await.unwrap();
    rest.get(&format!("{WORKS}/kept")).await.unwrap();
}

/// Several ClusterManagers are created at once, and the winner gets no further than the certificates.
async fn one_of_several_gets_the_hub(operator: &Process, rest: &Rest) {
    let writes = || operator.log().matches(&format!("ServiceAccount {HUB}/windrose-bootstrap")).count();
    let before = writes();
    let names = ["a", "b", "c"];
    join_all(names.map(|name| rest.create(MANAGERS, installation("ClusterManager", name, &json!({}))))).await;
    let mut outcomes = Vec::new();
    for path in names.map(|name| format!("{MANAGERS}/{name}")) {
        let said = condition(&wait_for_condition(rest, &path, "Applied", "failed").await, "Applied");
        outcomes.push((!said.contains("the hub belongs to"), path));
    }
    outcomes.sort();
    assert_eq!((outcomes.iter().filter(|(has_won, _)| *has_won).count(), writes() - before), (1, 1));
    for (_, path) in outcomes {
        rest.delete(&path).await;
        wait_until_gone(rest, &path).await;
    }
}
