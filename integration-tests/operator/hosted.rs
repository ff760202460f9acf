//! Two API servers: `home` has the operators and the pods, and `hub` is served from there.

use windrose_api::addon::{ALPHA, KEEP_WORKS_FINALIZER};
use windrose_sandbox::Controllers;

use super::*;

pub(super) const MANAGER: &str = "/apis/operator.open-cluster-management.io/v1/clustermanagers/hosted";
pub(super) const CLUSTER_SETS_CRD: &str = "managedclustersets.cluster.open-cluster-management.io";
const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/windrose";

#[tokio::test]
async fn a_hosted_hub_admits_migrates_rotates_and_is_joined() {
    let process_group = ProcessGroup::new().unwrap();
    let old = [migration::old_cluster_set_crd()];
    let (home, hub) = tokio::try_join!(
        ControlPlane::start(&process_group, "home", &[], Controllers::Workloads),
        ControlPlane::start(&process_group, "hub", &old, Controllers::Hub { certificate_seconds: 86_400 }),
    )
    .unwrap();
    let at_home = Rest::of(&home);
    let on_hub = Rest::of(&hub);
    let cluster_set = migration::create_a_cluster_set_that_cannot_be_rewritten(&hub).await;
    let _operators = tokio::join!(
        start_operator(&process_group, &home, "hub", &[]),
        start_operator(&process_group, &home, "agent", &[])
    );

    let _webhook = applied_waits_for_admission(&process_group, &home, &hub).await;
    let registration = as_process(&process_group, &at_home, "hosted", "windrose-registration").await;
    let _registration = registration
        .flag("--listen", process_group.reserve_address().unwrap().to_string())
        .start()
        .await
        .unwrap();
    let broker = broker::start(&process_group, &at_home).await;
    tokio::join!(
        Box::pin(another_clusters_operator_takes_nothing(&process_group, &hub)),
        Box::pin(async {
            what_is_turned_off_goes(&home, &at_home, &on_hub).await;
            a_new_signer_is_trusted_beside_the_old(&at_home, &on_hub).await;
            migration::old_objects_are_rewritten(&at_home, &on_hub, &cluster_set).await;
            an_edit_of_the_bundle_is_undone(&at_home).await;
        }),
        Box::pin(agents::a_cluster_joins_and_keeps_its_workloads(&process_group, &home, &hub)),
        Box::pin(agents::a_hosted_agent_gets_tokens_and_outwaits_a_lost_cluster(&home, &hub)),
    );
    Box::pin(broker.serves_an_agent_and_is_turned_off(&process_group, &home, &hub)).await;
    tokio::join!(the_crds_can_stay(&home, &on_hub), agents::uninstall_keeps_the_applied_works(&home));
}

async fn applied_waits_for_admission(
    process_group: &ProcessGroup,
    home: &ControlPlane,
    hub: &ControlPlane,
) -> Process {
    let at_home = Rest::of(home);
    let on_hub = Rest::of(hub);
    let address = process_group.reserve_address().unwrap();
    let bootstrap_user = "system:serviceaccount:hosted:windrose-bootstrap";
    let webhook = json!({"address": "127.0.0.1", "port": address.port()});
    let grpc = json!({"authType": "grpc", "grpc": {"autoApprovedIdentities": [bootstrap_user]}});
    let spec = json!({
        "deployOption": {"mode": "Hosted", "hosted": {"registrationWebhookConfiguration": webhook}},
        "registrationImagePullSpec": "old",
        "serverConfiguration": {"endpointsExposure": [{"grpc": {"hostname": {"host": "127.0.0.1"}}}]},
        "registrationConfiguration": {
            "autoApproveUsers": [bootstrap_user],
            "registrationDrivers": [{"authType": "csr"}, grpc],
            "featureGates": [
                {"feature": "ManagedClusterAutoApproval", "mode": "Enable"},
                {"feature": "NetworkPolicies", "mode": "Enable"},
                {"feature": "Misspelt"},
            ],
        },
    });
    let mut manager = installation("ClusterManager", "hosted", &spec);
    manager["metadata"]["labels"] = json!({"team": "a", "app": "not-synced"});
    at_home.create(MANAGERS, manager).await;
    wait_for_condition(&at_home, MANAGER, "Applied", "the Secret hosted/external-hub-kubeconfig is missing")
        .await;
    restricted_namespace(home, "hosted").await;
    let mut careless = json!(kube::config::Kubeconfig::read_from(hub.kubeconfig()).unwrap());
    careless["clusters"][0]["cluster"]["insecure-skip-tls-verify"] = true.into();
    put_secret(home, "hosted", "external-hub-kubeconfig", "kubeconfig", &careless.to_string()).await;
    let refusal = "ServiceAccountSyncFailed: The stage tokens failed: the external kubeconfig must verify";
    wait_for_condition(&at_home, MANAGER, "Applied", refusal).await;
    put_secret(home, "hosted", "external-hub-kubeconfig", "kubeconfig", &kubeconfig_of(hub)).await;
    let waiting = wait_for_condition(
        &at_home,
        MANAGER,
        "Applied",
        "False StageWaiting: The stage admission waits for the API server to reach",
    )
    .await;

    let webhook = as_process(process_group, &at_home, "hosted", "windrose-webhook").await;
    let webhook = webhook.flag("--listen", address.to_string()).start().await.unwrap();
    wait_for_condition(&at_home, MANAGER, "Applied", "True ClusterManagerApplied").await;
    migration::the_migration_is_announced(home, &waiting["metadata"]["resourceVersion"]).await;
    let manager = wait_for_condition(&at_home, MANAGER, "Progressing", "False ClusterManagerUpToDate").await;
    for (r#type, text) in [
        ("HubPlacementDegraded", "False PlacementFunctional"),
        ("HubRegistrationDegraded", "False RegistrationFunctional"),
        ("ValidFeatureGates", "False InvalidFeatureGatesExisting"),
        ("ValidFeatureGates", "Misspelt"),
        ("SettingsIgnored", "registrationImagePullSpec"),
    ] {
        assert!(condition(&manager, r#type).contains(text), "{}", manager["status"]["conditions"]);
    }
    let generations = manager["status"]["generations"].as_array().unwrap();
    assert_eq!(generations.len(), 8);
    for generation in generations {
        let live = at_home.get(&deployment("hosted", generation["name"].as_str().unwrap())).await.unwrap();
        assert_eq!(generation["lastGeneration"], live["metadata"]["generation"]);
    }
    for path in [WEBHOOKS, &format!("{CRDS}/{CLUSTER_SETS_CRD}")] {
        let labels = on_hub.get(path).await.unwrap()["metadata"]["labels"].take();
        let keys = ["team", "app", "open-cluster-management.io/created-by-clustermanager"];
        assert_eq!(keys.map(|key| labels[key].as_str()), [Some("a"), None, Some("hosted")], "{path}");
    }
    at_home.ensure_absent(&format!("{CRDS}/{CLUSTER_SETS_CRD}")).await.unwrap();
    assert_eq!(on_hub.list("/apis/apps/v1/deployments").await.unwrap().len(), 0);
    eventually(async || {
        on_hub.list("/apis/addon.open-cluster-management.io/v1beta1/managedclusteraddons").await
    })
    .await;
    webhook
}

/// The rival ClusterManager even has the same name, and so most of the same labels.
async fn another_clusters_operator_takes_nothing(process_group: &ProcessGroup, hub: &ControlPlane) {
    let on_hub = Rest::of(hub);
    let _operator = start_operator(process_group, hub, "hub", &[]).await;
    let mut rival = installation("ClusterManager", "hosted", &json!({}));
    rival["metadata"]["annotations"] = json!({"windrose.dev/remove-workloads": "true"});
    on_hub.create(MANAGERS, rival).await;
    wait_for_condition(
        &on_hub,
        MANAGER,
        "Applied",
        "ClusterManager hosted of an operator on another cluster",
    )
    .await;
    on_hub.delete(MANAGER).await;
    wait_until_gone(&on_hub, MANAGER).await;
    for kept in [WEBHOOKS, &format!("{CRDS}/{CLUSTER_SETS_CRD}"), "/api/v1/namespaces/hosted"] {
        assert_eq!(on_hub.get(kept).await.unwrap()["metadata"]["deletionTimestamp"], Value::Null);
    }
}

async fn what_is_turned_off_goes(home: &ControlPlane, at_home: &Rest, on_hub: &Rest) {
    let before = at_home.get(MANAGER).await.unwrap()["status"].take();
    assert!(before["relatedResources"].to_string().contains("windrose-addon"));
    let gates = json!([{"feature": "CloudEventsDrivers", "mode": "Enable"}]);
    at_home
        .merge(MANAGER, json!({"spec": {"workConfiguration": {"workDriver": "mqtt", "featureGates": gates}}}))
        .await;
    let failed = wait_for_condition(
        at_home,
        MANAGER,
        "WorkDriverConfigSecretSynced",
        "False WorkDriverConfigSecretNotFound",
    )
    .await;
    assert!(condition(&failed, "Applied").starts_with("False HubResourceApplyFailed: The stage secrets"));
    assert_eq!(failed["status"]["observedGeneration"], failed["metadata"]["generation"]);
    for kept in ["generations", "relatedResources"] {
        assert_eq!(failed["status"][kept], before[kept]);
    }
    put_secret(home, "windrose-hub-operator", "work-driver-config", "config.yaml", "{}").await;
    wait_for_condition(at_home, MANAGER, "WorkDriverConfigSecretSynced", "True WorkDriverConfigSecretSynced")
        .await;

    let optional = [
        (at_home, secret("hosted", "work-driver-config")),
        (at_home, deployment("hosted", "windrose-addon")),
        (at_home, secret("hosted", "windrose-addon-serving-cert")),
        (at_home, "/apis/networking.k8s.io/v1/namespaces/hosted/networkpolicies/windrose-fanout".to_owned()),
        (on_hub, "/apis/rbac.authorization.k8s.io/v1/clusterroles/windrose-addon".to_owned()),
    ];
    for (rest, path) in &optional {
        rest.get(path).await.unwrap();
    }
    let original = at_home.get(&secret("hosted", "work-driver-config")).await.unwrap()["metadata"].take();
    let copy = json!({"name": "copy", "labels": original["labels"], "annotations": original["annotations"]});
    at_home.create("/api/v1/namespaces/default/secrets", json!({"metadata": copy})).await;
    let approving = json!([{"feature": "ManagedClusterAutoApproval", "mode": "Enable"}]);
    let off = json!({
        "workConfiguration": {"workDriver": "kube"},
        "addOnManagerConfiguration": {"featureGates": [{"feature": "AddonManagement"}]},
        "registrationConfiguration": {"featureGates": approving},
    });
    let addons = "/apis/addon.open-cluster-management.io/v1alpha1/namespaces/default/managedclusteraddons";
    let metadata = json!({"name": "kept", "finalizers": [KEEP_WORKS_FINALIZER]});
    on_hub
        .create(
            addons,
            json!({"apiVersion": ALPHA, "kind": "ManagedClusterAddOn", "metadata": metadata, "spec": {}}),
        )
        .await;
    at_home.merge(MANAGER, json!({"spec": off})).await;
    let manager = wait_for_condition(at_home, MANAGER, "Applied", "True").await;
    assert_eq!(on_hub.get(&format!("{addons}/kept")).await.unwrap()["metadata"]["finalizers"], Value::Null);
    for (rest, path) in &optional {
        rest.ensure_absent(path).await.unwrap();
    }
    at_home.get(&secret("default", "copy")).await.unwrap();
    let status = manager["status"].to_string();
    assert!(
        !status.contains("windrose-addon") && !status.contains("WorkDriverConfigSecretSynced"),
        "{status}"
    );
}

async fn a_new_signer_is_trusted_beside_the_old(at_home: &Rest, on_hub: &Rest) {
    let bundle = |configuration: &Value| {
        configuration["webhooks"][0]["clientConfig"]["caBundle"].as_str().unwrap().len()
    };
    let before = bundle(&on_hub.get(WEBHOOKS).await.unwrap());
    let served = secret("hosted", "windrose-webhook-serving-cert");
    let certificate = secret_entries(at_home, &served).await;
    at_home.delete(&secret("hosted", "signer-secret")).await;
    wait_for_object(on_hub, WEBHOOKS, |live| bundle(live) > before * 3 / 2).await;
    assert!(secret_entries(at_home, &served).await == certificate);
    let cluster = json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster",
                         "metadata": {"name": "x"}});
    let admitted = on_hub
        .create("/apis/cluster.open-cluster-management.io/v1/managedclusters?dryRun=All", cluster)
        .await;
    assert_eq!(admitted["metadata"]["labels"]["cluster.open-cluster-management.io/clusterset"], "default");
}

async fn an_edit_of_the_bundle_is_undone(at_home: &Rest) {
    let path = "/api/v1/namespaces/hosted/configmaps/ca-bundle-configmap";
    let before = at_home.get(path).await.unwrap()["data"].take();
    let edited = format!("{}edited", before["ca-bundle.crt"].as_str().unwrap());
    at_home.merge(path, json!({"data": {"ca-bundle.crt": edited}})).await;
    wait_for_object(at_home, path, |live| live["data"] == before).await;
}

async fn the_crds_can_stay(home: &ControlPlane, on_hub: &Rest) {
    let at_home = Rest::of(home);
    let (_, printed) = windrose(home, "uninstall hub --dry-run").await;
    for expected in ["hosted/windrose-webhook", "and on https://", "2 managedclusters", "2 manifestworks"] {
        assert!(printed.contains(expected), "{expected}: {printed}");
    }
    at_home
        .merge(MANAGER, json!({"metadata": {"annotations": {"windrose.dev/skip-remove-crds": "yes"}}}))
        .await;
    at_home.delete(MANAGER).await;
    wait_until_gone(&at_home, MANAGER).await;
    on_hub.ensure_absent(WEBHOOKS).await.unwrap();
    at_home.ensure_absent(&deployment("hosted", "windrose-webhook")).await.unwrap();
    let left = home.kubectl(["-n", "hosted", "get", "secrets,configmaps", "-o", "name"]).await.unwrap();
    assert_eq!(left.trim(), "secret/external-hub-kubeconfig");
    let work = on_hub.get(&format!("{}/greeting", agents::WORKS)).await.unwrap();
    assert_eq!(work["metadata"]["deletionTimestamp"], Value::Null);
    let crd =
        on_hub.get(&format!("{CRDS}/managedclusteraddons.addon.open-cluster-management.io")).await.unwrap();
    assert_eq!(crd["spec"]["conversion"], json!({"strategy": "None"}));
    assert_eq!(crd["metadata"]["annotations"]["operator.open-cluster-management.io/version"], Value::Null);
}
