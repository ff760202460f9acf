//! How a replica set's template differs from cluster to cluster.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::secrets::SECRET_NAME_PATTERN;
use crate::selector::{LabelSelector, Requirement};

/// A patch to some of the manifests, for some of the clusters.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Override {
    /// The clusters that get the patch. Absent means all.
    pub cluster_selector: Option<TargetClusterSelector>,
    /// The manifests to patch. Absent means all.
    pub target: Option<ManifestTarget>,
    /// A JSON merge patch (RFC 7386), which replaces lists whole. It is applied before jsonPatch.
    #[schemars(extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub merge_patch: Option<Value>,
    /// A JSON patch (RFC 6902), with paths inside the manifest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub json_patch: Vec<PatchOperation>,
}

/// Selects clusters by their labels, claims and names.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetClusterSelector {
    /// Tests on the cluster's labels.
    pub label_selector: Option<LabelSelector>,
    /// Tests on the cluster's claims.
    pub claim_selector: Option<TargetClaimSelector>,
    /// The cluster must be one of these, if any is given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
}

/// Selects clusters by their claims.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetClaimSelector {
    /// Tests whose keys are the names of claims. All must hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
}

/// Selects manifests of the template.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManifestTarget {
    /// The manifest's apiVersion. Absent means any.
    pub api_version: Option<String>,
    /// Its kind. Absent means any.
    pub kind: Option<String>,
    /// Its namespace, as the template spells it. Absent means any.
    pub namespace: Option<String>,
    /// Its name, as the template spells it. Absent means any.
    pub name: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PatchOperation {
    /// What to do.
    pub op: PatchVerb,
    /// Where, as a JSON pointer.
    #[schemars(length(max = 1024))]
    pub path: String,
    /// The source of a move or a copy.
    #[schemars(length(max = 1024))]
    pub from: Option<String>,
    /// The value to add, to put in place or to test for.
    #[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
    pub value: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PatchVerb {
    Add,
    Remove,
    Replace,
    Move,
    Copy,
    Test,
}

/// A value that each cluster provides for a placeholder in the template.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterValue {
    /// The value stands in for {{values.NAME}}.
    #[schemars(pattern("^[A-Za-z][A-Za-z0-9_-]*$"), length(max = 63))]
    pub name: String,
    /// Whether it is the cluster's name, one of its labels, one of its claims, or a key of a Secret in this namespace.
    /// A value from a Secret can be used only in the data of a Secret.
    pub from: ValueSource,
    /// The Secret's name. With a {{values.NAME}} from the cluster's name or labels, clusters get different values.
    #[schemars(pattern(SECRET_NAME_PATTERN), length(max = 253))]
    pub secret_name: Option<String>,
    /// The label's key, the claim's name, or the key in the Secret.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// What a string that holds the placeholder and nothing else becomes.
    #[serde(default)]
    pub r#type: ValueType,
    /// For a cluster that lacks the label or the claim. Without it, such a cluster fails.
    pub default: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ValueSource {
    Name,
    Label,
    Claim,
    Secret,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ValueType {
    #[default]
    String,
    Integer,
    Boolean,
}

/// Divides a number of replicas among the selected clusters.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaSplit {
    /// The replicas of all clusters together.
    #[schemars(range(min = 0, max = 100_000))]
    pub total: i32,
    /// The one manifest that gets each cluster's share.
    pub target: ManifestTarget,
    /// The field in that manifest, as a JSON pointer. Absent means /spec/replicas.
    #[schemars(length(max = 1024))]
    pub path: Option<String>,
    /// A cluster has the weight of the first entry that chooses it, and 0 if none does. With neither
    /// this nor byAllocatable, all weigh the same.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub weights: Vec<ClusterWeight>,
    /// Weighs each cluster by how much it can allocate of this resource, such as cpu or memory.
    pub by_allocatable: Option<String>,
}

/// The weight of some clusters in a replica split.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterWeight {
    /// The clusters that each have this weight. Absent means all.
    pub cluster_selector: Option<TargetClusterSelector>,
    /// The weight.
    #[schemars(range(min = 0))]
    pub weight: i32,
}
