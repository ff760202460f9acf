//! What the hub holds when a sandbox starts.

use serde_json::{Value, json};
use windrose_api::cluster::{CLIENT_SIGNER, CLUSTER_SET_LABEL, GRPC_SIGNER, REGISTER_GROUP};
use windrose_install::BOOTSTRAP_ACCOUNT;

use super::SYSTEM_NAMESPACE;

/// The account behind `WINDROSE_TOKEN`.
pub(super) const USER: &str = "sandbox-user";
const CLUSTER_SET: &str = "sandbox";
const PRODUCTION_CLUSTERS: usize = 2;

pub(super) fn cluster_name(number: usize) -> String {
    format!("cluster{number}")
}

/// The clusters' set, its binding, and the user's rights.
pub(super) fn objects() -> Vec<Value> {
    cluster_set().into_iter().chain(user_rights()).collect()
}

/// As `KEY=VALUE`.
pub(super) fn labels(number: usize) -> [String; 2] {
    let env = if number <= PRODUCTION_CLUSTERS { "prod" } else { "staging" };
    [format!("{CLUSTER_SET_LABEL}={CLUSTER_SET}"), format!("env={env}")]
}

fn cluster_set() -> [Value; 2] {
    let api_version = "cluster.open-cluster-management.io/v1beta2";
    [
        json!({
            "apiVersion": api_version,
            "kind": "ManagedClusterSet",
            "metadata": {"name": CLUSTER_SET},
            "spec": {"clusterSelector": {"selectorType": "ExclusiveClusterSetLabel"}},
        }),
        json!({
            "apiVersion": api_version,
            "kind": "ManagedClusterSetBinding",
            "metadata": {"name": CLUSTER_SET, "namespace": "default"},
            "spec": {"clusterSet": CLUSTER_SET},
        }),
    ]
}

fn user_rights() -> [Value; 2] {
    let certificates = "certificates.k8s.io";
    let groups = [
        "addon.open-cluster-management.io",
        "cluster.open-cluster-management.io",
        "work.open-cluster-management.io",
    ];
    [
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRole",
            "metadata": {"name": USER},
            "rules": [
                {"apiGroups": groups, "resources": ["*"], "verbs": ["*"]},
                {"apiGroups": [REGISTER_GROUP], "resources": ["managedclusters/accept"], "verbs": ["update"]},
                {"apiGroups": [certificates], "resources": ["certificatesigningrequests"], "verbs": ["list"]},
                {"apiGroups": [certificates], "resources": ["certificatesigningrequests/approval"],
                 "verbs": ["update"]},
                {"apiGroups": [certificates], "resources": ["signers"],
                 "resourceNames": [CLIENT_SIGNER, GRPC_SIGNER], "verbs": ["approve"]},
                {"apiGroups": [""], "resources": ["serviceaccounts/token"],
                 "resourceNames": [BOOTSTRAP_ACCOUNT], "verbs": ["create"]},
            ],
        }),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": USER},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": USER},
            "subjects": [{"kind": "ServiceAccount", "name": USER, "namespace": SYSTEM_NAMESPACE}],
        }),
    ]
}
