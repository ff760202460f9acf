use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub(crate) const AMOUNT_PATTERN: &str = "^((100|[0-9]{1,2})%|[0-9]+)$";

/// The order in which clusters get a change, and how many get it at once.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStrategy {
    /// All starts every cluster at once. Progressive starts a few at a time. ProgressivePerGroup
    /// starts one decision group at a time.
    #[serde(default)]
    pub r#type: RolloutType,
    /// Settings for All. Only progressDeadline has an effect.
    pub all: Option<RolloutLimits>,
    /// Settings for Progressive.
    pub progressive: Option<Progressive>,
    /// Settings for ProgressivePerGroup.
    pub progressive_per_group: Option<ProgressivePerGroup>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RolloutType {
    #[default]
    All,
    Progressive,
    ProgressivePerGroup,
}

/// The settings that every type of rollout strategy has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutLimits {
    /// How long a cluster must have been healthy before it lets the next one start, such as 5m.
    #[serde(default = "no_soak")]
    pub min_success_time: String,
    /// How long a cluster may take before it counts as failed, such as 90s or 2h. None waits for ever.
    #[serde(default = "no_deadline")]
    #[schemars(pattern("^(([0-9])+[h|m|s])|None$"))]
    pub progress_deadline: String,
    /// How many clusters may fail before no more are started, as a count or a percentage.
    #[serde(default = "no_failures")]
    #[schemars(extend("pattern" = AMOUNT_PATTERN))]
    pub max_failures: IntOrString,
}

fn no_soak() -> String {
    "0".to_owned()
}

fn no_deadline() -> String {
    "None".to_owned()
}

fn no_failures() -> IntOrString {
    IntOrString::Int(0)
}

impl Default for RolloutLimits {
    fn default() -> Self {
        Self { min_success_time: no_soak(), progress_deadline: no_deadline(), max_failures: no_failures() }
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progressive {
    #[serde(flatten)]
    pub limits: RolloutLimits,
    /// Groups that go first, one after another, and in which no cluster may fail.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mandatory_decision_groups: Vec<MandatoryGroup>,
    /// How many clusters may be progressing at once, as a count or a percentage. Absent or 0 means all.
    #[schemars(extend("pattern" = AMOUNT_PATTERN))]
    pub max_concurrency: Option<IntOrString>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProgressivePerGroup {
    #[serde(flatten)]
    pub limits: RolloutLimits,
    /// Groups that go first, one after another, and in which no cluster may fail.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mandatory_decision_groups: Vec<MandatoryGroup>,
}

/// Refers to a decision group by its name or its position.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MandatoryGroup {
    /// The name of a decision group. It covers every piece that the group was cut into.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub group_name: String,
    /// The position of a decision group, used when there is no groupName. Absent means 0.
    pub group_index: Option<i32>,
}
