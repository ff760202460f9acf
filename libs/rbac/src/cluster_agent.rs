//! What the agent of an accepted cluster may do on the hub.

use k8s_openapi::api::rbac::v1::PolicyRule;
use kube::CustomResourceExt;
use windrose_api::cluster::{CLUSTER_LEASE, REGISTER_GROUP};
use windrose_api::groups::{ADDON, CERTIFICATES, CLUSTER, WORK};
use windrose_api::work::ManifestWork;

use crate::rules::{READ, named, rule};

/// The agent's rules outside the cluster's namespace. RBAC cannot narrow a list by label, so only an agent that needs
/// to, as Open Cluster Management's does, may list CertificateSigningRequests.
pub fn cluster_wide(cluster: &str, lists_csrs: bool) -> Vec<PolicyRule> {
    let csr_verbs: &[_] = if lists_csrs { &["create", "get", "list", "watch"] } else { &["create", "get"] };
    vec![
        rule(CERTIFICATES, &["certificatesigningrequests"], csr_verbs),
        rule(REGISTER_GROUP, &["managedclusters/clientcertificates"], &["renew"]),
        named(cluster, rule(CLUSTER, &["managedclusters"], &["get", "list", "watch", "update"])),
        named(cluster, rule(CLUSTER, &["managedclusters/status"], &["patch", "update"])),
    ]
}

/// The only rule that a denied cluster keeps: reading its ManagedCluster, to see that it is denied.
pub fn denied(cluster: &str) -> Vec<PolicyRule> {
    vec![named(cluster, rule(CLUSTER, &["managedclusters"], READ))]
}

/// The registration agent's rules in the cluster's namespace.
pub fn registration() -> Vec<PolicyRule> {
    vec![
        named(CLUSTER_LEASE, rule("coordination.k8s.io", &["leases"], &["get", "list", "watch", "update"])),
        rule(ADDON, &["managedclusteraddons"], READ),
        rule(ADDON, &["managedclusteraddons/status"], &["patch", "update"]),
        rule("events.k8s.io", &["events"], &["create"]),
    ]
}

/// The work agent's rules in the cluster's namespace.
pub fn work() -> Vec<PolicyRule> {
    vec![
        rule(WORK, &["manifestworks"], &["get", "list", "watch", "update", "patch"]),
        rule(WORK, &["manifestworks/status"], &["patch", "update"]),
        // Through a RoleBinding, this covers only the binding's own namespace.
        rule("", &["namespaces"], &["get"]),
        rule("", &["events"], &["create", "patch", "update"]),
        rule("events.k8s.io", &["events"], &["create", "patch", "update"]),
    ]
}

/// Lets every agent see that the ManifestWork CRD is being deleted, which is no reason to delete a workload.
pub fn work_crd() -> Vec<PolicyRule> {
    let crds = rule("apiextensions.k8s.io", &["customresourcedefinitions"], &["get"]);
    vec![named(ManifestWork::crd_name(), crds)]
}

/// Every agent's rules in the namespace of the bundles. It cannot list them, and can open only those whose key is
/// sealed to it.
pub fn bundles() -> Vec<PolicyRule> {
    vec![rule("", &["configmaps"], &["get"])]
}
