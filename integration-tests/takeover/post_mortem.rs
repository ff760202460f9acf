//! What a failed run prints: each cluster's conditions, and the end of each running pod's log.

use super::fleet::{Fleet, FleetCluster};
use super::{items, text};

const WITH_CONDITIONS: [&str; 7] = [
    "/apis/operator.open-cluster-management.io/v1/clustermanagers",
    "/apis/operator.open-cluster-management.io/v1/klusterlets",
    "/apis/cluster.open-cluster-management.io/v1/managedclusters",
    "/apis/work.open-cluster-management.io/v1alpha1/manifestworkreplicasets",
    "/apis/work.open-cluster-management.io/v1/manifestworks",
    "/apis/addon.open-cluster-management.io/v1alpha1/managedclusteraddons",
    "/apis/apps/v1/deployments",
];
const LOG_LINES: usize = 8;

pub(super) async fn print(fleet: &Fleet) {
    for cluster in fleet.all_clusters() {
        eprintln!("\n== {} ==", cluster.plane.name());
        print_conditions(cluster).await;
        for (pod, log) in cluster.node.logs() {
            eprintln!("The log of {pod} ends:");
            let lines: Vec<_> = log.lines().collect();
            lines[lines.len().saturating_sub(LOG_LINES)..]
                .iter()
                .for_each(|line| eprintln!("    {line:.500}"));
        }
    }
    eprintln!("\nTo keep every log, name a folder in WINDROSE_SANDBOX_LOGS.");
}

async fn print_conditions(cluster: &FleetCluster) {
    for collection in WITH_CONDITIONS {
        // Each cluster lacks some of the kinds.
        for object in cluster.rest.list(collection).await.unwrap_or_default() {
            let metadata = &object["metadata"];
            let plural = collection.rsplit('/').next().unwrap();
            let [namespace, name] = ["namespace", "name"].map(|field| text(&metadata[field]));
            let ready = object["status"]["readyReplicas"].as_i64().unwrap_or(0);
            let pods = object["spec"]["replicas"].as_i64().map(|all| format!(", {ready} of {all} ready"));
            let generation = &metadata["generation"];
            let pods = pods.unwrap_or_default();
            eprintln!("{plural} {namespace}/{name}, generation {generation}{pods}");
            for condition in items(&object["status"]["conditions"]) {
                let [name, status, reason, message] =
                    ["type", "status", "reason", "message"].map(|field| text(&condition[field]));
                eprintln!(
                    "    {name} {status} at {}, {reason}: {message:.300}",
                    condition["observedGeneration"]
                );
            }
        }
    }
}
