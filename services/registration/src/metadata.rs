//! The annotations and finalizers that this service keeps on a ManagedCluster. All of them are stored.

use kube::ResourceExt;
use serde_json::{Value, json};
use windrose_api::cluster::ManagedCluster;
use windrose_hub_cache::ownership::RELEASED_ANNOTATION;

/// Held until the agent's rights are gone.
pub(crate) const ACCESS_FINALIZER: &str = "cluster.open-cluster-management.io/api-resource-cleanup";
/// Held until the cluster's add-ons and works are gone.
pub(crate) const CONTENT_FINALIZER: &str = "cluster.open-cluster-management.io/resource-cleanup";

/// When the hub accepted the cluster by itself. It does so once.
pub(crate) const AUTO_ACCEPTED: &str = "open-cluster-management.io/automatically-accepted-on";
/// The uid of the last signing request that was approved with an acceptance.
pub(crate) const APPROVED_REQUEST: &str = "windrose.dev/approved-request";
/// When someone denied the cluster.
pub(crate) const DENIED: &str = "windrose.dev/denied";
/// `true` lets a removal go on without the agent.
pub(crate) const FORCE_REMOVAL: &str = "windrose.dev/force-removal";
/// `true` takes the agent's clock for right.
pub(crate) const SKIP_CLOCK_CHECK: &str = "registration.open-cluster-management.io/skip-clock-sync-check";

pub(crate) fn is_on(cluster: &ManagedCluster, annotation: &str) -> bool {
    cluster.annotations().get(annotation).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// The merge patch that has a work leave its objects on its cluster, whatever its rollout's template says.
pub(crate) fn release_patch() -> Value {
    json!({
        "metadata": {"annotations": {RELEASED_ANNOTATION: "true"}},
        "spec": {"deleteOption": {"propagationPolicy": "Orphan", "selectivelyOrphans": null}},
    })
}
