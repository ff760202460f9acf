use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{BundleRef, Grant, Lifecycle, ManifestConfig, ManifestWorkStatus, SealedSecrets};

/// The agent's finalizer on a work. It stays until the work's objects are gone.
pub const WORK_FINALIZER: &str = "cluster.open-cluster-management.io/manifest-work-cleanup";

const SUBDOMAIN_PATTERN: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$";

/// The objects to keep on a cluster, and how.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "work.open-cluster-management.io",
    version = "v1",
    kind = "ManifestWork",
    doc = "Objects for the agent of one cluster to apply. The work's namespace is that cluster's name.",
    namespaced,
    status = "ManifestWorkStatus",
    printcolumn(
        name = "Applied",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Applied")].status"#
    ),
    printcolumn(
        name = "Available",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Available")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct ManifestWorkSpec {
    /// The objects.
    #[serde(default, skip_serializing_if = "Workload::is_empty")]
    pub workload: Workload,
    /// The bundle that has the objects. The workload then has only placeholders, which keep an agent that knows no
    /// bundles from deleting anything.
    pub bundle: Option<BundleRef>,
    /// The Secrets that have data from the hub's Secrets, encrypted. The hub sets this in a replica set's works.
    pub sealed_secrets: Option<SealedSecrets>,
    /// Settings for single objects: how to update them and what to report about them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifest_configs: Vec<ManifestConfig>,
    /// What becomes of the objects when they leave the work, or the work is deleted.
    pub delete_option: Option<DeleteOption>,
    /// An identity on the cluster whose permissions limit what the work may do.
    pub executor: Option<Executor>,
    /// Hooks, pruning and retries.
    pub lifecycle: Option<Lifecycle>,
}

impl ManifestWorkSpec {
    /// The fields that decide what the cluster runs. Admission checks the permissions of whoever changes them. The only
    /// other field, `deleteOption`, is set by whoever may delete the work.
    pub const CONTENT_FIELDS: [&str; 6] =
        ["workload", "bundle", "sealedSecrets", "manifestConfigs", "lifecycle", "executor"];
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Workload {
    /// Complete Kubernetes objects, as kubectl would take them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("items" = {
        "type": "object",
        "x-kubernetes-embedded-resource": true,
        "x-kubernetes-preserve-unknown-fields": true,
    }))]
    pub manifests: Vec<Value>,
}

impl Workload {
    pub fn is_empty(&self) -> bool {
        self.manifests.is_empty()
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeleteOption {
    /// Foreground deletes the objects before the work goes. Orphan leaves them all on the cluster,
    /// and SelectivelyOrphan leaves those listed.
    #[serde(default)]
    pub propagation_policy: PropagationPolicy,
    /// The objects that SelectivelyOrphan leaves.
    pub selectively_orphans: Option<SelectivelyOrphans>,
    /// Deletes the work this many seconds after it became Complete. Ignored in a replica set.
    pub ttl_seconds_after_finished: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PropagationPolicy {
    #[default]
    Foreground,
    Orphan,
    SelectivelyOrphan,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SelectivelyOrphans {
    /// The objects, each by its exact name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub orphaning_rules: Vec<ResourceIdentifier>,
}

/// Names an object on the cluster, whatever its API version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct ResourceIdentifier {
    /// The API group. Empty for the core group.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// The lower-case plural of the kind, such as deployments.
    pub resource: String,
    /// The namespace. Empty for a kind that has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name.
    pub name: String,
}

/// The identity whose permissions limit what a work may do on its cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Executor {
    /// The identity.
    pub subject: Option<ExecutorSubject>,
    /// The namespaces and kinds that a team may use on this cluster. The hub sets it in the works of the team's
    /// rollouts.
    pub grant: Option<Grant>,
    /// The feedback and condition rules of a team's work, as entries like those of manifestConfigs. The hub moves them
    /// here, where only an agent that keeps to the grant reads them.
    #[serde(default, rename = "statusRules", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<Value>")]
    #[schemars(extend("items" = {"type": "object", "x-kubernetes-preserve-unknown-fields": true}))]
    pub status_rules: Vec<ManifestConfig>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExecutorSubject {
    /// The kind of identity.
    pub r#type: ExecutorType,
    /// The service account on the managed cluster.
    pub service_account: Option<ExecutorServiceAccount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ExecutorType {
    ServiceAccount,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ExecutorServiceAccount {
    /// Its namespace.
    #[schemars(length(min = 1, max = 253), pattern(SUBDOMAIN_PATTERN))]
    pub namespace: String,
    /// Its name.
    #[schemars(length(min = 1, max = 253), pattern(SUBDOMAIN_PATTERN))]
    pub name: String,
}
