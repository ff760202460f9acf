//! The specs of an app's placement and replica set, in the form in which a deploy edits them.
//!
//! The types of `windrose_api` fill in defaults, and drop empty values and unknown fields. Writing one back would
//! change what someone has set by other means, or what a later version has stored. So, like client-go's apply
//! configurations, these leave absent what is absent. They also keep each field that they do not name in `other`, and
//! hold as a [`Value`] what a deploy only copies.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;
use windrose_api::work::{Lifecycle, RolloutType, SecretRef, Source, Workload};

pub(crate) type OtherFields = Map<String, Value>;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReplicaSetSpec {
    pub manifest_work_template: Option<WorkTemplate>,
    pub source: Option<Source>,
    #[serde(default)]
    pub placement_refs: Vec<PlacementRef>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<Dependency>,
    pub cluster_values: Option<Vec<Value>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secret_refs: Vec<SecretRef>,
    pub confirm_removal: Option<Value>,
    pub rollback_revision: Option<String>,
    #[serde(flatten)]
    pub other: OtherFields,
}

/// Each deploy writes the named fields anew.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WorkTemplate {
    pub workload: Option<Workload>,
    pub lifecycle: Option<Lifecycle>,
    pub bundle: Option<Value>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Dependency {
    pub name: String,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PlacementRef {
    pub name: String,
    pub rollout_strategy: Option<RolloutStrategy>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RolloutStrategy {
    /// A [`RolloutType`], unless a later version has stored it.
    pub r#type: Option<Value>,
    pub all: Option<StrategySettings>,
    pub progressive: Option<StrategySettings>,
    pub progressive_per_group: Option<StrategySettings>,
    pub failure_strategy: Option<Value>,
    pub gates: Option<Vec<Gate>>,
    #[serde(flatten)]
    pub other: OtherFields,
}

impl RolloutStrategy {
    pub(crate) fn rollout_type(&self) -> RolloutType {
        self.r#type.as_ref().and_then(|name| RolloutType::deserialize(name).ok()).unwrap_or_default()
    }

    /// The section that holds the settings of a type.
    pub(crate) fn section(&mut self, r#type: RolloutType) -> &mut Option<StrategySettings> {
        match r#type {
            RolloutType::All => &mut self.all,
            RolloutType::Progressive => &mut self.progressive,
            RolloutType::ProgressivePerGroup => &mut self.progressive_per_group,
        }
    }
}

/// The section of any type of strategy. Settings move between the sections when the type changes.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StrategySettings {
    pub max_concurrency: Option<IntOrString>,
    pub max_failures: Option<IntOrString>,
    pub min_success_time: Option<String>,
    pub progress_deadline: Option<String>,
    pub mandatory_decision_groups: Option<Vec<GroupRef>>,
    #[serde(flatten)]
    pub other: OtherFields,
}

impl StrategySettings {
    /// The mandatory groups.
    pub(crate) fn canary(&self) -> &[GroupRef] {
        self.mandatory_decision_groups.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_canary(&self, group: &DecisionGroup) -> bool {
        self.canary().iter().any(|canary| canary.group_name.as_ref() == Some(&group.group_name))
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct GroupRef {
    pub group_name: Option<String>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Gate {
    pub name: String,
    pub after: Option<GroupRef>,
    pub wait: Option<String>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PlacementSpec {
    pub number_of_clusters: Option<i64>,
    pub predicates: Option<Vec<Predicate>>,
    #[serde(default)]
    pub tolerations: Vec<Toleration>,
    pub decision_strategy: Option<DecisionStrategy>,
    #[serde(flatten)]
    pub other: OtherFields,
}

impl PlacementSpec {
    pub(crate) fn predicates(&self) -> &[Predicate] {
        self.predicates.as_deref().unwrap_or_default()
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Predicate {
    pub required_cluster_selector: Option<ClusterSelector>,
    #[serde(flatten)]
    pub other: OtherFields,
}

impl Predicate {
    pub(crate) fn label_selector(&self) -> Option<&Value> {
        self.required_cluster_selector.as_ref()?.label_selector.as_ref()
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClusterSelector {
    pub label_selector: Option<Value>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Toleration {
    pub key: Option<String>,
    pub operator: Option<String>,
    pub toleration_seconds: Option<i64>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DecisionStrategy {
    pub group_strategy: Option<GroupStrategy>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct GroupStrategy {
    pub decision_groups: Option<Vec<DecisionGroup>>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DecisionGroup {
    pub group_name: String,
    pub group_cluster_selector: Option<ClusterSelector>,
    #[serde(flatten)]
    pub other: OtherFields,
}

#[cfg(test)]
mod tests;
