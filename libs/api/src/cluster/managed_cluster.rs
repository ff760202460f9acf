use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{KEY_PATTERN, NAMESPACE_PATTERN, REMOVE_ORPHANS_ANNOTATION};
use crate::condition::Conditions;

/// How the hub treats the cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "cluster.open-cluster-management.io",
    version = "v1",
    kind = "ManagedCluster",
    doc = "A cluster of the fleet. Its works live in the hub namespace that has its name.",
    status = "ManagedClusterStatus",
    shortname = "mcl",
    shortname = "mcls",
    printcolumn(name = "Hub Accepted", type_ = "boolean", json_path = ".spec.hubAcceptsClient"),
    printcolumn(
        name = "Managed Cluster URLs",
        type_ = "string",
        json_path = ".spec.managedClusterClientConfigs[*].url"
    ),
    printcolumn(
        name = "Joined",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="ManagedClusterJoined")].status"#
    ),
    printcolumn(
        name = "Available",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="ManagedClusterConditionAvailable")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {}))]
pub struct ManagedClusterSpec {
    /// Whether the cluster's agent may talk to the hub.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hub_accepts_client: bool,
    /// Seconds between the agent's heartbeats.
    #[serde(default = "default_lease_seconds")]
    pub lease_duration_seconds: i32,
    /// Addresses at which the cluster's API server can be reached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub managed_cluster_client_configs: Vec<ClientConfig>,
    /// Marks that keep placements away unless they tolerate them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
}

fn default_lease_seconds() -> i32 {
    60
}

impl Default for ManagedClusterSpec {
    fn default() -> Self {
        Self {
            hub_accepts_client: false,
            lease_duration_seconds: default_lease_seconds(),
            managed_cluster_client_configs: Vec::new(),
            taints: Vec::new(),
        }
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClientConfig {
    /// The API server's address.
    pub url: String,
    /// PEM certificates to verify it with. Without them, the system's are used.
    #[schemars(with = "Option<String>", extend("format" = "byte"))]
    pub ca_bundle: Option<ByteString>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    /// The taint's name.
    #[schemars(length(max = 316), pattern(KEY_PATTERN))]
    pub key: String,
    /// A value that a toleration can ask for.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 1024))]
    pub value: String,
    /// NoSelect keeps the cluster out of placements. NoSelectIfNew spares those that have it already.
    /// PreferNoSelect is accepted and has no effect.
    pub effect: TaintEffect,
    /// When the taint was set. Timed tolerations count from here.
    pub time_added: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    NoSelect,
    PreferNoSelect,
    NoSelectIfNew,
}

/// What the cluster's agent and the hub have observed.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManagedClusterStatus {
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The resources of all nodes together, as quantities.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, IntOrString>,
    /// The part of the capacity that pods can use.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub allocatable: BTreeMap<String, IntOrString>,
    /// The software that the cluster runs.
    pub version: Option<ClusterVersion>,
    /// Facts that the cluster states about itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_claims: Vec<Claim>,
    /// Namespaces that its cluster sets ask the cluster to have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["clusterSet", "name"]))]
    pub managed_namespaces: Vec<ManagedNamespaceStatus>,
    /// Works that still run on the cluster although the hub no longer has them: the first 100, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub orphaned_works: Vec<OrphanedWork>,
    /// What the cluster's agent does that not every agent does, such as KeepsData.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub agent_features: Vec<String>,
    /// The X25519 key, in base64, to which the hub seals the keys of bundles. It counts only with the feature Bundles.
    pub agent_public_key: Option<String>,
}

/// A work that still runs on the cluster although the hub no longer has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OrphanedWork {
    /// The name that the work had on the hub.
    pub name: String,
    /// To remove the work's objects, list this in the cluster's annotation windrose.dev/remove-orphans.
    pub id: String,
    /// When the agent found the work missing, in RFC 3339 form.
    pub since: String,
    /// How many objects the work has on the cluster.
    pub objects: i64,
}

impl OrphanedWork {
    pub fn is_to_be_removed(&self, cluster: &ManagedCluster) -> bool {
        let ids = cluster.annotations().get(REMOVE_ORPHANS_ANNOTATION);
        ids.is_some_and(|ids| ids.split(',').any(|id| id.trim() == self.id))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterVersion {
    /// The version of its API server.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub kubernetes: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    /// The name of the ClusterClaim on the cluster.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// Its value.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(min = 1, max = 1024))]
    pub value: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManagedNamespaceStatus {
    /// The namespace.
    #[schemars(length(max = 63), pattern(NAMESPACE_PATTERN))]
    pub name: String,
    /// The cluster set that asks for it.
    pub cluster_set: String,
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}

/// The fact.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "cluster.open-cluster-management.io",
    version = "v1alpha1",
    kind = "ClusterClaim",
    doc = "A fact about the cluster that holds it, such as its region, for the hub to select by."
)]
#[schemars(extend("default" = {}))]
pub struct ClusterClaimSpec {
    /// The value to report under the claim's name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(min = 1, max = 1024))]
    pub value: String,
}
