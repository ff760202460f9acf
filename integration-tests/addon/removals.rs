//! What must not remove an add-on.

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windrose_api::crds;
use windrose_sandbox::ControlPlane;

use super::{ADDONS, Addon, GROUP, by_placements};
use crate::support::{Fleet, config_map, consistently, eventually};

const OWNER: &str = "/metadata/ownerReferences/0/uid";

/// A template add-on with a pre-delete hook, or none, on each cluster of a new fleet.
async fn installed(hub: &ControlPlane, name: &'static str, size: usize, has_hook: bool) -> (Fleet, Addon) {
    let fleet = Fleet::new(hub, name, size).await;
    let addon = Addon::new(hub, name);
    let hook = json!({"apiVersion": "batch/v1", "kind": "Job",
                      "metadata": {"name": "bye", "labels": {format!("{GROUP}/addon-pre-delete"): ""}}});
    let manifests: Vec<_> = [config_map("app", "1")].into_iter().chain(has_hook.then_some(hook)).collect();
    let template = addon.template("1", &manifests, Value::Null).await;
    addon.define(&[template], by_placements(&[json!({"namespace": name, "name": "all"})])).await;
    for number in 1..=size {
        addon.report(&addon.work(&fleet.cluster(number), "deploy-0"), true, Value::Null).await;
    }
    addon.until_rollout_condition(0, "False Completed").await;
    (fleet, addon)
}

pub(super) async fn a_typo_removes_nothing_until_it_is_confirmed(hub: &ControlPlane) {
    let (fleet, addon) = installed(hub, "typo", 2, false).await;
    fleet.hub.merge(&fleet.placement("all"), json!({"spec": {"clusterSets": ["tpyo"]}})).await;
    let blocked = addon.until_field(&addon.path(), "/status/conditions/0/reason", "LastCopy").await;
    consistently(async || {
        addon.hub.get(&addon.on("typo-1")).await?;
        addon.hub.get(&addon.on("typo-2")).await.map(drop)
    })
    .await;

    let expires = format!("{:.0}", Timestamp::now() + SignedDuration::from_hours(1));
    let confirmation = json!({"clusters": blocked["status"]["removal"]["blocked"], "expires": expires});
    addon
        .hub
        .merge(&addon.path(), json!({"spec": {"installStrategy": {"confirmRemoval": confirmation}}}))
        .await;
    addon.is_gone(&addon.on("typo-1")).await;
    addon.is_gone(&addon.on("typo-2")).await;
    addon.until_field(&addon.path(), "/status/conditions", Value::Null).await;
}

/// This hub has no garbage collector, so the test checks owners: a work with no owner would not be collected.
pub(super) async fn deleting_a_crd_leaves_the_works_and_a_restore_adopts_them(hub: &ControlPlane) {
    let (_, addon) = installed(hub, "kept", 1, true).await;
    let work = addon.work("kept-1", "deploy-0");
    let before = addon.hub.get(&work).await.unwrap();
    let mut definition = addon.hub.get(&addon.path()).await.unwrap();
    definition["metadata"] = json!({"name": "kept"});
    let delete_crd = async |plural| {
        hub.kubectl(["delete", "crd", &format!("{plural}.{GROUP}"), "--wait=false"]).await.unwrap();
    };
    let is_adopted_unchanged = async || {
        let instance =
            addon.until_field(&addon.on("kept-1"), "/metadata/ownerReferences/0/name", "kept").await;
        let after = addon.until_field(&work, OWNER, instance["metadata"]["uid"].clone()).await;
        assert_eq!(
            [&after["metadata"]["uid"], &after["spec"]],
            [&before["metadata"]["uid"], &before["spec"]]
        );
    };

    delete_crd("clustermanagementaddons").await;
    addon
        .is_gone(&format!(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clustermanagementaddons.{GROUP}"
        ))
        .await;
    // The garbage collector comes only when the CRD is back. Creation times are in whole seconds.
    let created = addon.hub.get(&addon.on("kept-1")).await.unwrap()["metadata"]["creationTimestamp"].take();
    eventually(async || {
        ensure!(Timestamp::now().as_second() > created.as_str().unwrap().parse::<Timestamp>()?.as_second());
        Ok(())
    })
    .await;
    hub.install_crds(&crds::hub()).await.unwrap();
    addon.hub.delete(&addon.on("kept-1")).await;
    addon.is_gone(&addon.on("kept-1")).await;
    addon.until_field(&work, OWNER, Value::Null).await;
    addon.hub.create(&format!("{ADDONS}/clustermanagementaddons"), definition).await;
    is_adopted_unchanged().await;

    delete_crd("managedclusteraddons").await;
    addon.is_gone(&addon.on("kept-1")).await;
    addon.until_field(&work, OWNER, Value::Null).await;
    addon.hub.ensure_absent(&addon.work("kept-1", "pre-delete")).await.unwrap();
}
