//! Where an add-on goes, and with which configs.

use serde_json::{Value, json};
use windrose_sandbox::ControlPlane;

use super::{ADDONS, Addon, CLUSTERS, by_placements, new_condition, variables};
use crate::support::{Fleet, config_map};

const VALUE: &str = "/spec/workload/manifests/0/data/value";

pub(super) async fn placements_decide_and_a_missing_one_removes_nothing(hub: &ControlPlane) {
    let fleet = Fleet::new(hub, "placed", 3).await;
    let addon = Addon::new(hub, "placed");
    let first = format!("{CLUSTERS}/placed-1");
    let note = "addon.open-cluster-management.io/note";
    addon.hub.merge(&first, json!({"metadata": {"annotations": {note: "a", "other": "b"}}})).await;
    let template = addon.template("1", &[config_map("app", "{{CLUSTER_NAME}}")], Value::Null).await;
    addon.define(&[template], by_placements(&[json!({"namespace": "placed", "name": "all"})])).await;
    for cluster in ["placed-1", "placed-2", "placed-3"] {
        let work = addon.until_field(&addon.work(cluster, "deploy-0"), VALUE, cluster).await;
        let instance =
            addon.until_field(&addon.on(cluster), "/metadata/ownerReferences/0/name", "placed").await;
        assert_eq!(work["metadata"]["ownerReferences"][0]["uid"], instance["metadata"]["uid"]);
    }
    addon
        .until_field(
            &addon.on("placed-1"),
            "/metadata/annotations",
            json!({note: "a", "windrose.dev/copied-annotations": note}),
        )
        .await;
    let own = json!({"addon.open-cluster-management.io/values": "{}"});
    addon.hub.merge(&addon.on("placed-1"), json!({"metadata": {"annotations": own}})).await;
    addon.hub.merge(&first, json!({"metadata": {"annotations": {note: null}}})).await;
    addon.until_field(&addon.on("placed-1"), "/metadata/annotations", own).await;

    let work = addon.work("placed-1", "deploy-0");
    addon.hub.merge(&work, json!({"spec": {"workload": {"manifests": [config_map("app", "edited")]}}})).await;
    addon.until_field(&work, VALUE, "placed-1").await;
    addon.hub.delete(&work).await;
    addon.until_field(&work, "/metadata/generation", 1).await;

    let label = "/metadata/labels/feature.open-cluster-management.io~1addon-placed";
    addon.until_field(&first, label, "unreachable").await;
    addon.report(&work, true, Value::Null).await;
    addon.until_field(&first, label, "available").await;
    let silent =
        new_condition("ManagedClusterConditionAvailable", "Unknown", "ManagedClusterLeaseUpdateStopped");
    addon.hub.merge(&format!("{first}/status"), json!({"status": {"conditions": [silent]}})).await;
    addon.until_condition("placed-1", "Available", "Unknown ManagedClusterLeaseUpdateStopped").await;
    addon.until_field(&first, label, "unreachable").await;

    // The last healthy copy would stay.
    addon.report(&addon.work("placed-2", "deploy-0"), true, Value::Null).await;
    addon.until_condition("placed-2", "Available", "True").await;
    fleet.leave(1).await;
    addon.is_gone(&addon.on("placed-1")).await;
    addon.until_field(&first, label, Value::Null).await;

    let before = addon.hub.get(&addon.on("placed-2")).await.unwrap();
    addon.hub.delete(&fleet.placement("all")).await;
    addon.until_rollout_condition(0, "True Blocked: the placement placed/all does not exist").await;
    // Once the service has seen this later change, it has also seen the loss of the placement.
    addon.enable("placed-1").await;
    addon
        .until_condition(
            "placed-1",
            "Configured",
            "False ConfigurationsNotConfigured: the placement placed/all",
        )
        .await;
    assert_eq!(addon.hub.get(&addon.on("placed-2")).await.unwrap(), before);
}

pub(super) async fn each_level_of_configs_replaces_or_extends_the_one_below(hub: &ControlPlane) {
    let fleet = Fleet::new(hub, "levels", 4).await;
    let addon = Addon::new(hub, "levels");
    let numbers = json!({"matchExpressions": [{"key": "number", "operator": "NotIn", "values": ["1"]}]});
    fleet
        .place("rest", json!({"predicates": [{"requiredClusterSelector": {"labelSelector": numbers}}]}))
        .await;
    let template = addon.template("1", &[config_map("app", "{{A}} {{B}}")], Value::Null).await;
    let settings = async |name, inherit: bool, pairs| {
        let mut spec = variables(pairs);
        spec["inherit"] = inherit.into();
        addon.settings(name, spec).await
    };
    let default = settings("default", false, &[("A", "default"), ("B", "<\"\n&>")]).await;
    let placed = settings("placed", false, &[("A", "placed"), ("B", "placed")]).await;
    let own = settings("own", false, &[("A", "own"), ("B", "own")]).await;
    let heir = settings("heir", true, &[("B", "heir")]).await;
    let rest = json!({"namespace": "levels", "name": "rest", "configs": [placed, placed]});
    addon
        .define(&[template, default], by_placements(&[json!({"namespace": "levels", "name": "all"}), rest]))
        .await;
    for (cluster, config) in [("levels-3", own), ("levels-4", heir)] {
        addon.until_condition(cluster, "Configured", "True").await;
        addon.hub.merge(&addon.on(cluster), json!({"spec": {"configs": [config]}})).await;
    }
    for (number, expected) in (1..).zip(["default <\"\n&>", "placed placed", "own own", "placed heir"]) {
        addon.until_field(&addon.work(&fleet.cluster(number), "deploy-0"), VALUE, expected).await;
    }

    let instance = addon.hub.get(&addon.on("levels-2")).await.unwrap();
    let references = instance["status"]["configReferences"].as_array().unwrap();
    assert_eq!(
        references.iter().map(|reference| &reference["name"]).collect::<Vec<_>>(),
        ["levels-placed", "levels-1"]
    );
    let hash = |index: usize| &references[index]["desiredConfig"]["specHash"];
    let hashes = json!({
        "addondeploymentconfigs.addon.open-cluster-management.io/default/levels-placed": hash(0),
        "addontemplates.addon.open-cluster-management.io//levels-1": hash(1),
    });
    let annotation = "/metadata/annotations/open-cluster-management.io~1config-spec-hash";
    addon.until_field(&addon.work("levels-2", "deploy-0"), annotation, hashes.to_string()).await;

    let placed = format!("{ADDONS}/namespaces/default/addondeploymentconfigs/levels-placed");
    addon.hub.merge(&placed, json!({"spec": variables(&[("A", "edited"), ("B", "edited")])})).await;
    addon.until_field(&addon.work("levels-4", "deploy-0"), VALUE, "edited heir").await;
}

pub(super) async fn nothing_is_rendered_from_what_is_missing(hub: &ControlPlane) {
    let addon = Addon::new(hub, "missing");
    let cluster = &Fleet::new(hub, "missing", 1).await.cluster(1);
    let work = addon.work(cluster, "deploy-0");
    let settings = format!("{ADDONS}/namespaces/default/addondeploymentconfigs/missing-late");
    let template = addon.template("1", &[config_map("app", "{{A}}")], Value::Null).await;
    let strict = json!({"spec": {"strictVariables": true}});
    addon.hub.merge(&format!("{ADDONS}/addontemplates/{}", template["name"].as_str().unwrap()), strict).await;
    addon.define(&[template, addon.settings_named("late")], json!({})).await;
    addon.enable(cluster).await;
    addon
        .until_condition(cluster, "Configured", "AddOnDeploymentConfig default/missing-late does not exist")
        .await;
    addon.settings("late", json!({})).await;
    let undefined = "False ManifestWorkApplyFailed: ConfigMap app: the variable A is not defined";
    addon.until_condition(cluster, "ManifestApplied", undefined).await;
    addon.until_condition(cluster, "Progressing", "True Failed").await;
    addon.hub.ensure_absent(&work).await.unwrap();

    addon.hub.merge(&settings, json!({"spec": variables(&[("A", "a")])})).await;
    addon.report(&work, true, Value::Null).await;
    addon.until_condition(cluster, "Progressing", "False Completed").await;
    addon.hub.delete(&settings).await;
    addon.until_condition(cluster, "Configured", "False").await;
    assert_eq!(addon.hub.get(&work).await.unwrap().pointer(VALUE).unwrap(), "a");
}

pub(super) async fn an_undefined_variable_is_named_and_defining_it_moves_nothing(hub: &ControlPlane) {
    const NAMESPACE: &str = "/spec/workload/manifests/0/metadata/namespace";
    let addon = Addon::new(hub, "lenient");
    let cluster = &Fleet::new(hub, "lenient", 1).await.cluster(1);
    let work = addon.work(cluster, "deploy-0");
    let mut manifest = config_map("app", "a{{A}}");
    manifest["metadata"]["namespace"] = "own".into();
    let template = addon.template("1", &[manifest], Value::Null).await;
    addon.define(&[template, addon.settings("all", json!({})).await], json!({})).await;
    addon.enable(cluster).await;
    addon
        .until_condition(cluster, "VariablesDefined", "False UndefinedVariables: no config defines {{A}}")
        .await;
    addon.until_field(&work, VALUE, "a").await;
    addon.report(&work, true, Value::Null).await;
    addon.until_condition(cluster, "Progressing", "False Completed").await;

    let settings = format!("{ADDONS}/namespaces/default/addondeploymentconfigs/lenient-all");
    let set = async |value| addon.hub.merge(&settings, json!({"spec": variables(&[("A", value)])})).await;
    set("b").await;
    assert_eq!(addon.until_field(&work, VALUE, "ab").await.pointer(NAMESPACE).unwrap(), "own");
    let instance =
        addon.hub.get(&format!("{ADDONS}/namespaces/{cluster}/managedclusteraddons/lenient")).await.unwrap();
    assert!(!instance["status"].to_string().contains("VariablesDefined"), "{instance}");

    // The works of an earlier manager lack this annotation, and it has put their objects in the default namespace.
    addon
        .hub
        .merge(&work, json!({"metadata": {"annotations": {"windrose.dev/addon-namespace": null}}}))
        .await;
    addon.until_field(&work, NAMESPACE, "open-cluster-management-agent-addon").await;
    set("c").await;
    let kept = addon.until_field(&work, VALUE, "ac").await;
    assert_eq!(kept.pointer(NAMESPACE).unwrap(), "open-cluster-management-agent-addon");
}

pub(super) async fn an_earlier_managers_work_is_adopted_and_a_stray_one_ignored(hub: &ControlPlane) {
    let addon = Addon::new(hub, "adopted");
    let cluster = &Fleet::new(hub, "adopted", 1).await.cluster(1);
    addon.enable(cluster).await;
    let theirs = addon.create_foreign_work(cluster, "deploy-1", None).await;
    addon.create_foreign_work(cluster, "deploy-0", None).await;
    let stray = addon.create_foreign_work(cluster, "copy", None).await;
    addon.create_foreign_work("default", "deploy-0", Some(cluster)).await;
    addon.define(&[addon.template("1", &[config_map("app", "ours")], Value::Null).await], json!({})).await;

    let work = addon.work(cluster, "deploy-1");
    assert_eq!(addon.until_field(&work, VALUE, "ours").await["metadata"]["uid"], theirs["metadata"]["uid"]);
    addon.report(&work, true, Value::Null).await;
    addon.until_condition(cluster, "Progressing", "False Completed").await;
    addon.is_gone(&addon.work(cluster, "deploy-0")).await;
    assert_eq!(addon.hub.get(&addon.work(cluster, "copy")).await.unwrap(), stray);
}

pub(super) async fn a_dependency_comes_first_and_a_cycle_never(hub: &ControlPlane) {
    let cluster = &Fleet::new(hub, "depends", 1).await.cluster(1);
    let base = Addon::new(hub, "base");
    let top = Addon::new(hub, "top");
    for (addon, other) in [(&base, "top"), (&top, "base")] {
        let template = addon.template("1", &[config_map("app", "1")], Value::Null).await;
        addon.define(&[template], json!({"dependsOn": [other]})).await;
        addon.enable(cluster).await;
    }
    base.until_condition(
        cluster,
        "Configured",
        "False DependencyCycle: dependsOn forms a cycle: base -> top -> base",
    )
    .await;
    base.hub.merge(&base.path(), json!({"spec": {"dependsOn": null}})).await;
    top.until_condition(cluster, "Configured", "False WaitingForDependency: waiting for the add-on base")
        .await;
    top.hub.ensure_absent(&top.work(cluster, "deploy-0")).await.unwrap();
    base.report(&base.work(cluster, "deploy-0"), true, Value::Null).await;
    top.until_field(&top.work(cluster, "deploy-0"), VALUE, "1").await;
}
