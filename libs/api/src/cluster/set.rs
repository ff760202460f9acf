use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::NAMESPACE_PATTERN;
use crate::condition::Conditions;
use crate::selector::LabelSelector;
use crate::work::Grant;

/// On a cluster: the one exclusive cluster set that it belongs to.
pub const CLUSTER_SET_LABEL: &str = "cluster.open-cluster-management.io/clusterset";

/// Which clusters belong, and what they should have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "cluster.open-cluster-management.io",
    version = "v1beta2",
    kind = "ManagedClusterSet",
    doc = "A group of clusters that can be granted to a namespace as a whole.",
    status = "ConditionsStatus",
    shortname = "mclset",
    shortname = "mclsets",
    printcolumn(
        name = "Empty",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="ClusterSetEmpty")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = ManagedClusterSetSpec::default()))]
pub struct ManagedClusterSetSpec {
    /// How members are found.
    #[serde(default)]
    pub cluster_selector: ClusterSetSelector,
    /// Namespaces that every member should have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub managed_namespaces: Vec<ManagedNamespace>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterSetSelector {
    /// ExclusiveClusterSetLabel takes the clusters whose label
    /// cluster.open-cluster-management.io/clusterset is the set's name. LabelSelector uses labelSelector.
    #[serde(default)]
    pub selector_type: ClusterSetSelectorType,
    /// The members, under the type LabelSelector. Empty means every cluster; absent means none.
    pub label_selector: Option<LabelSelector>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClusterSetSelectorType {
    #[default]
    ExclusiveClusterSetLabel,
    LabelSelector,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ManagedNamespace {
    /// The namespace.
    #[schemars(length(max = 63), pattern(NAMESPACE_PATTERN))]
    pub name: String,
}

/// The cluster set to grant.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "cluster.open-cluster-management.io",
    version = "v1beta2",
    kind = "ManagedClusterSetBinding",
    doc = "Lets the placements and replica sets of its namespace use the clusters of one cluster set.",
    namespaced,
    status = "ConditionsStatus",
    shortname = "mclsetbinding",
    shortname = "mclsetbindings"
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {}))]
pub struct ManagedClusterSetBindingSpec {
    /// The name of the ManagedClusterSet. The binding must have the same name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(min = 1))]
    pub cluster_set: String,
    /// What this namespace's team may use on the clusters of the cluster set, beside the namespace of its own name.
    /// Changing it needs execute-as for the agent's account.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<Grant>,
}

/// What the hub has observed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConditionsStatus {
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
}
