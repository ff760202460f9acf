//! The annotations and finalizers that this service puts on a ManagedCluster. Their names are a stored format.

use kube::ResourceExt;
use windrose_api::cluster::ManagedCluster;

/// Stays until the agent's permissions are revoked.
pub(crate) const ACCESS_FINALIZER: &str = "cluster.open-cluster-management.io/api-resource-cleanup";
/// Stays until the cluster's add-ons and works are gone.
pub(crate) const CONTENT_FINALIZER: &str = "cluster.open-cluster-management.io/resource-cleanup";

/// When the hub accepted the cluster automatically. It does that only once.
pub(crate) const AUTO_ACCEPTED_ANNOTATION: &str = "open-cluster-management.io/automatically-accepted-on";
/// The uid of the last CSR that was approved while accepting the cluster.
pub(crate) const APPROVED_REQUEST_ANNOTATION: &str = "windrose.dev/approved-request";
/// When someone denied the cluster.
pub(crate) const DENIED_ANNOTATION: &str = "windrose.dev/denied";
/// `true` lets a removal go on without the agent.
pub(crate) const FORCE_REMOVAL_ANNOTATION: &str = "windrose.dev/force-removal";
/// `true` skips the check of the agent's clock.
pub(crate) const SKIP_CLOCK_CHECK_ANNOTATION: &str =
    "registration.open-cluster-management.io/skip-clock-sync-check";

pub(crate) fn is_true(cluster: &ManagedCluster, annotation: &str) -> bool {
    cluster.annotations().get(annotation).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}
