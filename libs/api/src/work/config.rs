use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::ResourceIdentifier;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManifestConfig {
    /// The objects that this applies to. In the name and the namespace, * matches any text.
    pub resource_identifier: ResourceIdentifier,
    /// How the objects are written. Without it, a change is merged as kubectl apply merges it.
    pub update_strategy: Option<UpdateStrategy>,
    /// Values to copy from the objects into the work's status.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feedback_rules: Vec<FeedbackRule>,
    /// Accepted for compatibility. Windrose's agent watches under either value.
    #[serde(default)]
    pub feedback_scrape_type: FeedbackScrapeType,
    /// Conditions to work out from the objects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["condition"]))]
    pub condition_rules: Vec<ConditionRule>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpdateStrategy {
    /// Update replaces the object's content. ServerSideApply owns only the fields in the manifest.
    /// CreateOnly never changes an object that exists. ReadOnly only reports on it.
    #[serde(default)]
    pub r#type: UpdateStrategyType,
    /// Settings for ServerSideApply.
    pub server_side_apply: Option<ServerSideApply>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum UpdateStrategyType {
    #[default]
    Update,
    CreateOnly,
    ServerSideApply,
    ReadOnly,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServerSideApply {
    /// Takes fields from other managers instead of reporting a conflict.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// The field manager to apply as. It must start with work-agent.
    #[serde(default = "default_field_manager")]
    #[schemars(pattern("^work-agent"))]
    pub field_manager: String,
    /// Fields that something on the cluster is allowed to change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["condition"]))]
    pub ignore_fields: Vec<IgnoreFields>,
}

impl IgnoreFields {
    /// Each expression has its own cost limit, so this bounds what one manifest can cost.
    const MAX_EXPRESSIONS: usize = 64;

    /// Checks the number of expressions in all the `ignoreFields` of one manifest.
    pub fn check_count(all: &[Self]) -> Result<(), String> {
        let count = |fields: &Self| fields.json_paths.len() + fields.jq_path_expressions.len();
        if all.iter().map(count).sum::<usize>() > Self::MAX_EXPRESSIONS {
            return Err(format!(
                "there are more than {} JSONPaths and jq expressions",
                Self::MAX_EXPRESSIONS
            ));
        }
        Ok(())
    }
}

fn default_field_manager() -> String {
    "work-agent".to_owned()
}

impl Default for ServerSideApply {
    fn default() -> Self {
        Self { force: false, field_manager: default_field_manager(), ignore_fields: Vec::new() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IgnoreFields {
    /// OnSpokePresent sends the fields only when the object is created. OnSpokeChange leaves changes
    /// made on the cluster until the manifest itself changes.
    #[serde(default)]
    pub condition: IgnoreCondition,
    /// The fields, in kubectl's JSONPath.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub json_paths: Vec<String>,
    /// The fields, as JSON pointers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub json_pointers: Vec<String>,
    /// The fields, as jq paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jq_path_expressions: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum IgnoreCondition {
    // A source with no API server behind it sends an unset condition as "".
    #[default]
    #[serde(alias = "")]
    OnSpokePresent,
    OnSpokeChange,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FeedbackRule {
    /// WellKnownStatus reports the usual values of a Deployment, DaemonSet, Job or Pod.
    /// JSONPaths reports those listed.
    pub r#type: FeedbackType,
    /// The values for JSONPaths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub json_paths: Vec<FeedbackPath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FeedbackType {
    WellKnownStatus,
    #[serde(rename = "JSONPaths")]
    JsonPaths,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FeedbackPath {
    /// The name to report the value under.
    pub name: String,
    /// Where the value is, in kubectl's JSONPath from the object's root.
    pub path: String,
    /// The API version that the path was written for. Another version is reported as an error.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub version: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FeedbackScrapeType {
    #[default]
    Poll,
    Watch,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.type != 'CEL' || self.condition != ''",
    "message": "a CEL rule must name its condition",
}]))]
pub struct ConditionRule {
    /// The type of the condition to set.
    pub condition: String,
    /// CEL evaluates celExpressions. WellKnownConditions knows when a Job or a Pod is Complete.
    pub r#type: ConditionRuleType,
    /// Expressions over the variable object. The condition is True when all are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cel_expressions: Vec<String>,
    /// The condition's message.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// An expression over object and result whose text, unless empty, replaces message.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message_expression: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionRuleType {
    WellKnownConditions,
    #[serde(rename = "CEL")]
    Cel,
}
