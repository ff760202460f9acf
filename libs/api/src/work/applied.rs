use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// The agent's finalizer on an AppliedManifestWork. It stays until the applied objects are gone.
pub const APPLIED_WORK_FINALIZER: &str = "cluster.open-cluster-management.io/applied-manifest-work-cleanup";

/// Identifies the ManifestWork that was applied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "work.open-cluster-management.io",
    version = "v1",
    kind = "AppliedManifestWork",
    doc = "The inventory, on the managed cluster, of one ManifestWork. It owns the applied objects.",
    status = "AppliedManifestWorkStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct AppliedManifestWorkSpec {
    /// The SHA-256 of the address of the hub that the work came from.
    pub hub_hash: String,
    /// The work's name on that hub.
    pub manifest_work_name: String,
    /// The agent that manages this AppliedManifestWork.
    #[serde(rename = "agentID", default, skip_serializing_if = "String::is_empty")]
    pub agent_id: String,
}

/// What the work has put on the cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AppliedManifestWorkStatus {
    /// The objects. One that left the work stays listed until it is gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub applied_resources: Vec<AppliedResource>,
    /// For a work with thousands of objects: the rest of that list, as gzipped JSON.
    #[schemars(with = "Option<String>", extend("format" = "byte"))]
    pub further_resources: Option<ByteString>,
    /// When the agent found the work missing from its hub, if it has a grace period after which it removes
    /// the objects.
    pub eviction_start_time: Option<Time>,
    /// The version of the work that last added an object. An older one, as from a backup, prunes nothing.
    pub work_version: Option<WorkVersion>,
}

/// One generation of a work.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WorkVersion {
    /// The work's uid on the hub.
    pub uid: String,
    /// Its generation.
    pub generation: i64,
}

/// The fields are in the order that the list is sorted by.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "An object on this cluster.")]
pub struct AppliedResource {
    /// The API group.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// The API version.
    pub version: String,
    /// The lower-case plural of the kind.
    pub resource: String,
    /// The namespace. Empty for a kind that has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name.
    pub name: String,
    /// The uid, so that a later object of the same name is not taken for this one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uid: String,
}
