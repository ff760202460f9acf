//! A work that Windrose's agent has found degraded, and that OCM's inherits.

use anyhow::ensure;
use serde_json::json;

use super::fleet::{Fleet, is_condition_true};
use crate::support::{condition, config_map, eventually};

const WORKS: &str = "/apis/work.open-cluster-management.io/v1/namespaces/cluster1/manifestworks";
const POD: &str = "/api/v1/namespaces/default/pods/ailing";

pub(super) async fn degrade_a_work(fleet: &Fleet) {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "default", "name": "ailing"},
                     "spec": {"containers": [{"name": "main", "image": "ailing"}]}});
    let only_once = json!({
        "resourceIdentifier": {"resource": "pods", "namespace": "default", "name": "ailing"},
        "updateStrategy": {"type": "CreateOnly"},
    });
    let work = json!({
        "apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork", "metadata": {"name": "ailing"},
        "spec": {"workload": {"manifests": [pod]}, "manifestConfigs": [only_once]},
    });
    let hub = &fleet.hub.rest;
    let cluster = &fleet.clusters[0].rest;
    hub.create(WORKS, work).await;
    eventually(async || cluster.get(POD).await).await;
    cluster.merge(&format!("{POD}/status"), json!({"status": {"phase": "Failed"}})).await;
    eventually(async || {
        let work = hub.get(&format!("{WORKS}/ailing")).await?;
        ensure!(is_condition_true(&work, "Degraded"), "{}", work["status"]);
        Ok(())
    })
    .await;
}

/// OCM's hub would otherwise count the cluster as failed for ever.
pub(super) async fn a_new_spec_clears_degraded(fleet: &Fleet) {
    let hub = &fleet.hub.rest;
    let path = format!("{WORKS}/ailing");
    let spec = json!({"workload": {"manifests": [config_map("ailing", "no more")]}, "manifestConfigs": null});
    hub.merge(&path, json!({"spec": spec})).await;
    eventually(async || {
        let work = hub.get(&path).await?;
        let is_degraded =
            super::items(&work["status"]["conditions"]).iter().any(|entry| entry["type"] == "Degraded");
        ensure!(condition(&work, "Available").starts_with("True") && !is_degraded, "{}", work["status"]);
        fleet.clusters[0].rest.ensure_absent(POD).await
    })
    .await;
}
