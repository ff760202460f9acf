//! What the hub holds when a sandbox starts.

use serde_json::{Value, json};
use windrose_api::cluster::CLUSTER_SET_LABEL;
use windrose_rbac::roles;

use super::SYSTEM_NAMESPACE;

/// The account behind `WINDROSE_TOKEN`.
pub(super) const USER: &str = "sandbox-user";
const CLUSTER_SET: &str = "sandbox";
const PRODUCTION_CLUSTERS: usize = 2;

pub(super) fn cluster_name(number: usize) -> String {
    format!("cluster{number}")
}

/// The cluster set, its binding, the roles for users, and the user's binding to one.
pub(super) fn objects() -> Vec<Value> {
    cluster_set().into_iter().chain(roles::all().map(|role| role.body)).chain([user_binding()]).collect()
}

/// The labels of the cluster with this number, as `KEY=VALUE`.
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

fn user_binding() -> Value {
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": USER},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": roles::ADMINISTRATOR},
        "subjects": [{"kind": "ServiceAccount", "name": USER, "namespace": SYSTEM_NAMESPACE}],
    })
}
