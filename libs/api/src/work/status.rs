use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::condition::Conditions;

/// Condition: written to the cluster.
pub const APPLIED: &str = "Applied";
/// Condition: present on the cluster. It says nothing about health.
pub const AVAILABLE: &str = "Available";
/// Condition: not yet in the state that was asked for.
pub const PROGRESSING: &str = "Progressing";
/// Condition: failing.
pub const DEGRADED: &str = "Degraded";
/// Condition: ran to its end, and is not applied again.
pub const COMPLETE: &str = "Complete";
/// Condition: the work is being removed from the cluster.
pub const DELETING: &str = "Deleting";
/// Condition: objects that have left the work are still on the cluster. The message says what they wait for.
pub const PRUNE_PENDING: &str = "PrunePending";
/// The reason of [`PRUNE_PENDING`] for objects that only the next change to a restored work will prune.
pub const WORK_RESTORED: &str = "WorkRestored";
/// Condition: the feedback values of a manifest could be read.
pub const STATUS_FEEDBACK_SYNCED: &str = "StatusFeedbackSynced";

/// What the cluster's agent reports.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManifestWorkStatus {
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The state of each object.
    #[serde(default, skip_serializing_if = "ResourceStatus::is_empty")]
    pub resource_status: ResourceStatus,
    /// The span in which the agent applied the work, and the generation it applied.
    pub traceparent: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ResourceStatus {
    /// One entry for each manifest, in the order of the spec. If they would be too large to store, those
    /// that need attention are kept first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<ManifestStatus>,
}

impl ResourceStatus {
    pub fn is_empty(&self) -> bool {
        self.manifests.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManifestStatus {
    /// Which object this is about.
    pub resource_meta: ResourceMeta,
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// What the feedback rules found.
    #[serde(default, skip_serializing_if = "StatusFeedback::is_empty")]
    pub status_feedback: StatusFeedback,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ResourceMeta {
    /// The manifest's position in the spec, from 0.
    pub ordinal: i32,
    /// The API group.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// The API version.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// The kind.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub kind: String,
    /// The lower-case plural of the kind. Empty if the cluster does not know the kind.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub resource: String,
    /// The namespace. Empty for a kind that has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
}

/// Reads like "Deployment default/web".
impl std::fmt::Display for ResourceMeta {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{separator}{}", self.kind, self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StatusFeedback {
    /// The values. One that is missing from the object has no entry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub values: Vec<FeedbackValue>,
}

impl StatusFeedback {
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FeedbackValue {
    /// The name that the rule gave.
    pub name: String,
    /// The value.
    pub field_value: FieldValue,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FieldValue {
    /// Which of the fields beside this one is set.
    pub r#type: FieldValueType,
    /// A whole number.
    pub integer: Option<i64>,
    /// Text.
    pub string: Option<String>,
    /// True or false.
    pub boolean: Option<bool>,
    /// Any other value, as JSON text.
    #[schemars(length(max = 1024))]
    pub json_raw: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FieldValueType {
    Integer,
    String,
    Boolean,
    JsonRaw,
}
