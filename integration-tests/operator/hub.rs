//! A hub in the mode Default. Nothing here makes its pods, so the API server never dials a Service.

use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Controllers, ProcessGroup};

use super::*;

pub(super) const HUB: &str = "open-cluster-management-hub";
pub(super) const MANAGER: &str =
    "/apis/operator.open-cluster-management.io/v1/clustermanagers/cluster-manager";
pub(super) const OPERATOR: &str = "windrose-hub-operator";

#[tokio::test]
async fn a_hub_is_installed_kept_and_removed() {
    let process_group = ProcessGroup::new().unwrap();
    let plane = ControlPlane::start(&process_group, "hub", &[], Controllers::Cleanup).await.unwrap();
    let rest = Rest::of(&plane);
    let operator = start_operator(&process_group, &plane, "hub", &[]).await;
    plane.kubectl(["apply", "-k", &format!("{K8S}/observability")]).await.unwrap();

    let manager = wait_for_condition(
        &rest,
        MANAGER,
        "Applied",
        "False StageWaiting: The stage admission waits for a pod",
    )
    .await;
    for (r#type, text) in [
        ("HubRegistrationDegraded", "True UnavailableRegistrationPod"),
        ("HubPlacementDegraded", "True UnavailablePlacementPod"),
        ("Progressing", "True ClusterManagerDeploymentRolling"),
        ("ValidFeatureGates", "True FeatureGatesAllValid"),
    ] {
        assert!(condition(&manager, r#type).starts_with(text), "{}", manager["status"]);
    }
    assert_eq!(
        manager["metadata"]["finalizers"][0],
        "operator.open-cluster-management.io/cluster-manager-cleanup"
    );
    assert_eq!(rest.get(&deployment(HUB, "windrose-status")).await.unwrap()["spec"]["replicas"], 1);
    rest.ensure_absent("/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/windrose")
        .await
        .unwrap();
    every_pod_is_restricted(&plane, &rest).await;
    let traced = rest.get(&deployment(OPERATOR, OPERATOR)).await.unwrap()["spec"].to_string();
    assert!(traced.contains("jaeger.windrose-observability") && traced.contains("POD_NAMESPACE"), "{traced}");
    let hosted = json!({"deployOption": {"mode": "Hosted"}});
    assert!(refusal(&plane, "clustermanager/cluster-manager", hosted).await.contains("mode cannot change"));
    let pubsub = json!({"workConfiguration": {"workDriver": "pubsub"}});
    let refused = refusal(&plane, "clustermanager/cluster-manager", pubsub).await;
    assert!(refused.contains(r#""pubsub": supported values: "kube", "mqtt", "grpc", "broker""#), "{refused}");
    api::an_installation_is_read_previewed_changed_and_watched(&process_group, &plane).await;
    install_says_what_it_waits_for(&plane, &rest).await;
    a_new_collector_keeps_the_users_own_otel_variables(&plane, &rest).await;
    a_scale_holds_and_an_edit_does_not(&rest).await;
    delivery::the_broker_stays_while_it_has_plans(&plane, &rest).await;
    delivery::services_write_only_their_shards(&plane).await;
    a_second_manager_takes_nothing(&rest).await;
    removal::uninstall_asks_and_keeps_the_order(&plane, &rest).await;
    operator.stop().await.unwrap();
    removal::the_flag_keeps_the_crds_whichever_replica_acts(&process_group, &plane, &rest).await;
    removal::backing_out_leaves_the_clusters_as_they_were(&process_group, &plane, &rest).await;
    another_operator_stops_the_commands(&plane).await;
    Box::pin(agent_operator::an_agents_operator_follows_its_environment(&process_group, &plane, &rest)).await;
}

async fn another_operator_stops_the_commands(plane: &ControlPlane) {
    let namespace = "open-cluster-management";
    // The hub that was removed before had this namespace too.
    wait_until_gone(&Rest::of(plane), &format!("/api/v1/namespaces/{namespace}")).await;
    plane.kubectl(["create", "namespace", namespace]).await.unwrap();
    plane.kubectl(["-n", namespace, "create", "deployment", "cluster-manager", "--image=x"]).await.unwrap();
    for args in ["install --timeout 0s", "uninstall hub --yes"] {
        let (succeeded, printed) = windrose(plane, args).await;
        assert!(!succeeded && printed.contains("open-cluster-management/cluster-manager to 0"), "{printed}");
    }
}

async fn every_pod_is_restricted(plane: &ControlPlane, rest: &Rest) {
    let deployments = rest.list("/apis/apps/v1/deployments").await.unwrap();
    assert_eq!(deployments.len(), 10, "eight services, the operator and Jaeger");
    for live in deployments {
        let pod =
            json!({"metadata": {"name": live["metadata"]["name"]}, "spec": live["spec"]["template"]["spec"]});
        rest.create(&format!("/api/v1/namespaces/{OPERATOR}/pods?dryRun=All"), pod).await;
    }
    let unrestricted = plane.kubectl(["-n", OPERATOR, "run", "plain", "--image=x", "--dry-run=server"]).await;
    assert!(unrestricted.unwrap_err().to_string().contains("violates PodSecurity"));
}

async fn install_says_what_it_waits_for(plane: &ControlPlane, rest: &Rest) {
    let status = json!({"observedGeneration": 9, "replicas": 1, "updatedReplicas": 1,
                        "readyReplicas": 1, "availableReplicas": 1});
    rest.merge(&format!("{}/status", deployment(OPERATOR, OPERATOR)), json!({"status": status})).await;
    let install = "install --image given:2 --hub-url https://[2001:db8::1]:6443 --timeout 0s";
    assert!(!windrose(plane, install).await.0);
    wait_for_condition(rest, MANAGER, "Applied", "waits for a pod").await;
    let (succeeded, printed) = windrose(plane, install).await;
    assert!(!succeeded && printed.contains("gave up after 0s: The stage admission waits"), "{printed}");
    let registration = rest.get(&deployment(HUB, "windrose-registration")).await.unwrap()["spec"].to_string();
    for expected in ["given:2", "--hub-url=https://[2001:db8::1]:6443", "jaeger.windrose-observability"] {
        assert!(registration.contains(expected), "{expected}");
    }

    let operator = deployment(OPERATOR, OPERATOR);
    let mut pod = rest.get(&operator).await.unwrap()["spec"]["template"].take();
    let unchanged = json!({"spec": {"template": pod}});
    pod["spec"]["containers"][0]["args"].as_array_mut().unwrap().push("--skip-remove-crds".into());
    rest.merge(&operator, json!({"spec": {"template": pod}})).await;
    let (_, printed) = windrose(plane, "install --timeout 0s").await;
    assert!(printed.contains("ClusterManager cluster-manager applied"), "{printed}");
    let kept = rest.get(&operator).await.unwrap()["spec"].to_string();
    assert!(kept.contains("given:2") && kept.contains("--skip-remove-crds"), "{kept}");
    assert!(kept.contains("jaeger.windrose-observability"), "{kept}");
    let spec = rest.get(MANAGER).await.unwrap()["spec"].take();
    assert_eq!([&spec["image"], &spec["hubURL"]], ["given:2", "https://[2001:db8::1]:6443"]);
    rest.merge(&operator, unchanged).await;
}

async fn a_new_collector_keeps_the_users_own_otel_variables(plane: &ControlPlane, rest: &Rest) {
    let protocol = "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf";
    plane.kubectl(["-n", HUB, "set", "env", "deployment", "--all", protocol]).await.unwrap();
    for endpoint in ["https://otel.example:4318", "otel.example:4317"] {
        let (_, printed) = windrose(plane, &format!("install --otlp-endpoint {endpoint} --timeout 0s")).await;
        assert!(printed.contains("ClusterManager cluster-manager applied"), "{printed}");
        let has = |live: &Value, text| live["spec"].to_string().contains(text);
        let fanout =
            wait_for_object(rest, &deployment(HUB, "windrose-fanout"), |live| has(live, endpoint)).await;
        assert!(has(&fanout, "http/protobuf"), "{fanout}");
    }
}

async fn a_scale_holds_and_an_edit_does_not(rest: &Rest) {
    let fanout = deployment(HUB, "windrose-fanout");
    let account = |live: &Value| live["spec"]["template"]["spec"]["serviceAccountName"].clone();
    rest.merge(
        &fanout,
        json!({"spec": {"replicas": 3, "template": {"spec": {"serviceAccountName": "edited"}}}}),
    )
    .await;
    let repaired = wait_for_object(rest, &fanout, |live| account(live) == "windrose-fanout").await;
    assert_eq!(repaired["spec"]["replicas"], 3);
    rest.merge(MANAGER, json!({"spec": {"services": {"fanout": {"replicas": 2}}}})).await;
    wait_for_object(rest, &fanout, |live| live["spec"]["replicas"] == 2).await;
    rest.merge(MANAGER, json!({"spec": {"services": {"fanout": null}}})).await;
    wait_for_condition(rest, MANAGER, "Applied", "waits for a pod").await;
    assert_eq!(rest.get(&fanout).await.unwrap()["spec"]["replicas"], 2);
}

async fn a_second_manager_takes_nothing(rest: &Rest) {
    let second = format!("{MANAGERS}/second");
    rest.create(MANAGERS, installation("ClusterManager", "second", &json!({}))).await;
    wait_for_condition(rest, &second, "Applied", "the hub belongs to the ClusterManager cluster-manager")
        .await;
    rest.delete(&second).await;
    wait_until_gone(rest, &second).await;
    for kept in
        [format!("{CRDS}/manifestworks.work.open-cluster-management.io"), format!("/api/v1/namespaces/{HUB}")]
    {
        assert_eq!(rest.get(&kept).await.unwrap()["metadata"]["deletionTimestamp"], Value::Null);
    }
}
