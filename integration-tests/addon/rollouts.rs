//! Upgrades and removals, with the test in the place of the agents.

use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Process};

use super::{ADDONS, Addon, CLUSTERS, WORKS, by_placements, new_condition};
use crate::support::{Fleet, config_map, deployment};

const IMAGE: &str = "/spec/workload/manifests/0/spec/template/spec/containers/0/image";

fn one_at_a_time(namespace: &str) -> Value {
    let strategy = json!({"type": "Progressive", "progressive": {"maxConcurrency": 1}});
    by_placements(&[json!({"namespace": namespace, "name": "all", "rolloutStrategy": strategy})])
}

pub(super) async fn a_rollout_keeps_its_strategy_through_restarts_and_halts(
    hub: &ControlPlane,
    service: &Process,
) {
    let fleet = Fleet::new(hub, "stepwise", 3).await;
    let addon = Addon::new(hub, "stepwise");
    let work = |number| addon.work(&fleet.cluster(number), "deploy-0");
    let pods = |ready: u8, all: u8| json!({"ReadyReplicas": ready, "Replicas": all});
    let template = addon.template("1", &[deployment("app", "app:1")], Value::Null).await;
    addon.define(&[template], one_at_a_time("stepwise")).await;

    addon.report(&work(1), true, pods(0, 1)).await;
    addon.until_condition("stepwise-1", "Available", "False ProbeUnavailable").await;
    addon
        .until_condition(
            "stepwise-1",
            "Progressing",
            "True Progressing: Deployment app: 0 of 1 pods are ready",
        )
        .await;
    addon
        .until_condition(
            "stepwise-2",
            "Configured",
            "False ConfigurationsNotConfigured: waiting for the rollout",
        )
        .await;
    addon.hub.ensure_absent(&work(2)).await.unwrap();
    for number in 1..=3 {
        addon.report(&work(number), true, pods(1, 1)).await;
    }
    let first =
        addon.until_rollout_condition(0, "False Completed: 3 of 3").await["configReferences"][0].take();
    assert_eq!(first["lastKnownGoodConfig"], first["desiredConfig"]);

    let set_image = async |image| {
        let spec = json!({"agentSpec": {"workload": {"manifests": [deployment("app", image)]}}});
        addon.hub.merge(&format!("{ADDONS}/addontemplates/stepwise-1"), json!({"spec": spec})).await;
    };
    set_image("app:2").await;
    addon.until_field(&work(1), IMAGE, "app:2").await;
    service.restart().await.unwrap();
    // The old pod is still ready, and the new one is not.
    addon.report(&work(1), true, pods(1, 2)).await;
    addon
        .until_condition(
            "stepwise-1",
            "Progressing",
            "True Progressing: Deployment app: 1 of 2 pods are ready",
        )
        .await;
    assert_eq!(addon.hub.get(&work(2)).await.unwrap().pointer(IMAGE).unwrap(), "app:1");
    addon.report(&work(1), true, pods(1, 1)).await;
    addon.until_field(&work(2), IMAGE, "app:2").await;
    addon.report(&work(2), false, pods(1, 1)).await;
    let halted = addon
        .until_rollout_condition(0, "True Failed: 1 of 3 clusters have completed; more clusters have failed")
        .await;
    assert_eq!(halted["configReferences"][0]["lastKnownGoodConfig"], first["desiredConfig"]);

    service.restart().await.unwrap();
    fleet.leave(2).await;
    addon.until_rollout_condition(0, "stepwise-2 (no longer selected)").await;
    assert_eq!(addon.hub.get(&work(3)).await.unwrap().pointer(IMAGE).unwrap(), "app:1");
    set_image("app:1").await;
    addon.until_field(&work(1), IMAGE, "app:1").await;
    addon.report(&work(1), true, pods(1, 1)).await;
    addon.until_rollout_condition(0, "False Completed: 2 of 2").await;
}

/// The test does what a manager built on Open Cluster Management's add-on framework does.
pub(super) async fn another_managers_add_on_is_rolled_out_and_not_rendered(hub: &ControlPlane) {
    let fleet = Fleet::new(hub, "framed", 2).await;
    let addon = Addon::new(hub, "framed");
    let config = json!({"group": "", "resource": "configmaps", "namespace": "default", "name": "own"});
    addon.define(&[config], one_at_a_time("framed")).await;
    let mut progression = addon.until_rollout_condition(0, "0 of 2").await;
    progression["configReferences"][0]["desiredConfig"]["specHash"] = "abc".into();
    progression.as_object_mut().unwrap().remove("rollout");
    addon
        .hub
        .merge(&format!("{}/status", addon.path()), json!({"status": {"installProgressions": [progression]}}))
        .await;

    for cluster in [fleet.cluster(1), fleet.cluster(2)] {
        addon
            .until_field(&addon.on(&cluster), "/status/configReferences/0/desiredConfig/specHash", "abc")
            .await;
        addon.until_condition(&cluster, "Progressing", "False WaitingForManifestApplied").await;
        if cluster == "framed-1" {
            addon.until_condition("framed-2", "Configured", "False").await;
        }
        let hashes = r#"{"configmaps/default/own":"abc"}"#;
        let work = json!({"apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork",
            "metadata": {"name": "addon-framed-deploy-0",
                "labels": {"open-cluster-management.io/addon-name": "framed"},
                "annotations": {"open-cluster-management.io/config-spec-hash": hashes}},
            "spec": {"workload": {"manifests": [config_map("app", "theirs")]}}});
        addon.hub.create(&format!("{WORKS}/namespaces/{cluster}/manifestworks"), work).await;
        addon.report(&addon.work(&cluster, "deploy-0"), true, Value::Null).await;
        let applied = new_condition("ManifestApplied", "True", "AddonManifestApplied");
        addon
            .hub
            .merge(&format!("{}/status", addon.on(&cluster)), json!({"status": {"conditions": [applied]}}))
            .await;
    }
    addon.until_rollout_condition(0, "False Completed: 2 of 2").await;
    addon.until_field(&addon.work("framed-1", "deploy-0"), "/metadata/generation", 1).await;
    let instance = addon
        .until_field(&addon.on("framed-1"), "/status/configReferences/0/lastAppliedConfig/specHash", "abc")
        .await;
    assert_eq!(
        [&instance["status"]["healthCheck"], &instance["status"]["supportedConfigs"]],
        [&Value::Null; 2]
    );

    a_hosting_clusters_work_counts_too(&addon).await;

    let unsupported = json!({"spec": {"configs": [{"resource": "secrets", "name": "a"}]}});
    addon.hub.merge(&addon.on("framed-1"), unsupported).await;
    addon.until_condition("framed-1", "Progressing", "False ConfigurationUnsupported").await;
}

async fn a_hosting_clusters_work_counts_too(addon: &Addon) {
    let hosted =
        json!({"annotations": {"addon.open-cluster-management.io/hosting-cluster-name": "framed-1"}});
    addon.hub.merge(&format!("{CLUSTERS}/framed-2"), json!({"metadata": hosted})).await;
    addon.until_condition("framed-2", "Progressing", "False WaitingForHostingManifestApplied").await;
    let mut work = addon.hub.get(&addon.work("framed-2", "deploy-0")).await.unwrap();
    let labels = json!({"open-cluster-management.io/addon-name": "framed",
        "open-cluster-management.io/addon-namespace": "framed-2"});
    work["metadata"] = json!({"name": "addon-framed-hosting", "labels": labels,
        "annotations": work["metadata"]["annotations"]});
    addon.hub.create(&format!("{WORKS}/namespaces/framed-1/manifestworks"), work).await;
    let applied = ["ManifestApplied", "HostingManifestApplied"]
        .map(|condition_type| new_condition(condition_type, "True", "Test"));
    addon
        .hub
        .merge(&format!("{}/status", addon.on("framed-2")), json!({"status": {"conditions": applied}}))
        .await;
    addon.until_condition("framed-2", "Progressing", "True Progressing: the cluster has not reported").await;
    addon.report(&addon.work("framed-1", "hosting"), true, Value::Null).await;
    addon.until_condition("framed-2", "Progressing", "False Completed").await;
}

pub(super) async fn a_hook_runs_even_when_its_template_is_gone(hub: &ControlPlane) {
    let addon = Addon::new(hub, "hooked");
    let cluster = &Fleet::new(hub, "hooked", 1).await.cluster(1);
    let marker = "addon.open-cluster-management.io/addon-pre-delete";
    let job = json!({"apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"name": "bye-{{CLUSTER_NAME}}", "labels": {marker: ""}}});
    addon.define(&[addon.template("1", &[config_map("app", "1"), job], Value::Null).await], json!({})).await;
    addon.enable(cluster).await;
    addon
        .until_field(
            &addon.work(cluster, "deploy-0"),
            "/spec/workload/manifests",
            json!([config_map("app", "1")]),
        )
        .await;

    let finalizers = json!([marker, "windrose.dev/keep-works", "example.com/hold"]);
    addon.hub.merge(&addon.on(cluster), json!({"metadata": {"finalizers": finalizers}})).await;
    // A finished work elsewhere does not pass for this cluster's hook.
    addon.create_foreign_work("default", "pre-delete", Some(cluster)).await;
    addon.report(&addon.work("default", "pre-delete"), true, Value::Null).await;

    addon.hub.delete(&format!("{ADDONS}/addontemplates/hooked-1")).await;
    addon.until_condition(cluster, "Configured", "False").await;
    addon.hub.delete(&addon.path()).await;
    addon.hub.delete(&addon.on(cluster)).await;
    let hook = addon.work(cluster, "pre-delete");
    addon.until_field(&hook, "/spec/workload/manifests/0/metadata/name", "bye-hooked-1").await;
    addon.report(&hook, false, json!({"JobComplete": "False"})).await;
    addon
        .until_condition(
            cluster,
            "HookManifestCompleted",
            "False HookManifestIsNotCompleted: waiting for the hook to finish: ",
        )
        .await;
    addon.report(&hook, true, json!({"JobComplete": "True"})).await;
    addon.until_field(&addon.on(cluster), "/metadata/finalizers", json!(["example.com/hold"])).await;
    addon.until_condition(cluster, "HookManifestCompleted", "True HookManifestIsCompleted").await;
}
