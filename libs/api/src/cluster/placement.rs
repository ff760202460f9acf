use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{KEY_PATTERN, TaintEffect};
use crate::condition::Conditions;
use crate::selector::{LabelSelector, Requirement};

/// On a placement: "true" leaves it to another scheduler.
pub const SCHEDULING_DISABLED_ANNOTATION: &str =
    "cluster.open-cluster-management.io/experimental-scheduling-disable";
/// Condition: the placement has as many clusters as it asks for.
pub const PLACEMENT_SATISFIED: &str = "PlacementSatisfied";
/// Condition: the spec cannot be evaluated, and the last decisions stand.
pub const PLACEMENT_MISCONFIGURED: &str = "PlacementMisconfigured";

/// Which clusters are wanted.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "cluster.open-cluster-management.io",
    version = "v1beta1",
    kind = "Placement",
    doc = "Selects clusters from the cluster sets bound to its namespace. PlacementDecisions hold the result.",
    namespaced,
    status = "PlacementStatus",
    printcolumn(
        name = "Succeeded",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="PlacementSatisfied")].status"#
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="PlacementSatisfied")].reason"#
    ),
    printcolumn(
        name = "SelectedClusters",
        type_ = "integer",
        json_path = ".status.numberOfSelectedClusters"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct PlacementSpec {
    /// The bound cluster sets to choose from. Empty means all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cluster_sets: Vec<String>,
    /// How many of the best-ranked clusters to take. Absent means all that pass.
    pub number_of_clusters: Option<i32>,
    /// A cluster passes when any one of these holds. Empty lets every cluster pass.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub predicates: Vec<Predicate>,
    /// The taints that do not keep a cluster out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// How the clusters that pass are ranked.
    pub prioritizer_policy: Option<PrioritizerPolicy>,
    /// How the selection is spread over zones, providers and the like.
    pub spread_policy: Option<SpreadPolicy>,
    /// How the selection is divided into groups for rollouts.
    pub decision_strategy: Option<DecisionStrategy>,
    /// The order of clusters in the decisions: by ClusterName, or by Score with the highest first. Only Score writes scores into them.
    #[serde(default)]
    pub sort_by: SortBy,
    /// The least time between rewrites of the decisions that change scores alone, such as 30s.
    #[serde(default = "default_score_rate_limit")]
    #[schemars(pattern("^[0-9]+[hms]$"))]
    pub score_rate_limit: String,
}

fn default_score_rate_limit() -> String {
    "1m".to_owned()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SortBy {
    #[default]
    ClusterName,
    Score,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Predicate {
    /// Tests that must all hold.
    pub required_cluster_selector: Option<ClusterSelector>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterSelector {
    /// Tests on the cluster's labels.
    pub label_selector: Option<LabelSelector>,
    /// Tests on the cluster's claims.
    pub claim_selector: Option<ClaimSelector>,
    /// Tests in CEL.
    pub cel_selector: Option<CelSelector>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSelector {
    /// Tests whose keys are the names of claims. All must hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CelSelector {
    /// Expressions over the variable managedCluster. All must be true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cel_expressions: Vec<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Toleration {
    /// The taint's key. Empty, with the operator Exists, means every taint.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 316), pattern(KEY_PATTERN))]
    pub key: String,
    /// Equal compares the taint's value; Exists accepts any.
    #[serde(default = "default_operator")]
    pub operator: String,
    /// The value for Equal.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 1024))]
    pub value: String,
    /// The effect to tolerate. Absent means all.
    pub effect: Option<TaintEffect>,
    /// How long after the taint was added it is still tolerated. Absent means for ever.
    pub toleration_seconds: Option<i64>,
}

fn default_operator() -> String {
    "Equal".to_owned()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PrioritizerPolicy {
    /// Additive starts from Balance and Steady at weight 1. Exact uses the configurations alone.
    #[serde(default = "default_mode")]
    pub mode: String,
    /// Prioritizers and their weights.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub configurations: Vec<PrioritizerConfig>,
}

fn default_mode() -> String {
    "Additive".to_owned()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PrioritizerConfig {
    /// Where the score comes from.
    pub score_coordinate: ScoreCoordinate,
    /// What the score is multiplied by. 0 turns the prioritizer off; below 0 reverses it.
    #[serde(default = "one")]
    #[schemars(range(min = -10, max = 10))]
    pub weight: i32,
}

fn one() -> i32 {
    1
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScoreCoordinate {
    /// Which of the two fields beside this one applies.
    #[serde(default)]
    pub r#type: ScoreSource,
    /// Balance, Steady, ResourceAllocatableCPU or ResourceAllocatableMemory.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub built_in: String,
    /// A score that something else publishes for each cluster.
    pub add_on: Option<AddOnScore>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ScoreSource {
    #[default]
    BuiltIn,
    AddOn,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AddOnScore {
    /// The name of the AddOnPlacementScore in each cluster's namespace.
    pub resource_name: String,
    /// The entry of its scores to use.
    pub score_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpreadPolicy {
    /// The topologies to spread over. An earlier one counts for more.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub spread_constraints: Vec<SpreadConstraint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SpreadConstraint {
    /// The label or claim whose values are the domains to spread over.
    #[schemars(length(max = 316), pattern(KEY_PATTERN))]
    pub topology_key: String,
    /// Whether the key names a Label or a Claim.
    pub topology_key_type: TopologyKeyType,
    /// How many more clusters one domain may have than the emptiest.
    #[serde(default = "one")]
    #[schemars(range(min = 1))]
    pub max_skew: i32,
    /// DoNotSchedule selects fewer clusters to keep within maxSkew. ScheduleAnyway exceeds it.
    #[serde(default)]
    pub when_unsatisfiable: WhenUnsatisfiable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TopologyKeyType {
    Label,
    Claim,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WhenUnsatisfiable {
    DoNotSchedule,
    #[default]
    ScheduleAnyway,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DecisionStrategy {
    /// The groups and their size.
    pub group_strategy: Option<GroupStrategy>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupStrategy {
    /// Named groups. A cluster joins the first that matches it; the rest form a last, unnamed group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub decision_groups: Vec<DecisionGroup>,
    /// The largest group, as a count or a percentage of the selection. A larger one is cut into pieces.
    #[serde(default = "whole_selection")]
    #[schemars(extend("pattern" = "^((100|[1-9][0-9]{0,1})%|[1-9][0-9]*)$"))]
    pub clusters_per_decision_group: IntOrString,
}

fn whole_selection() -> IntOrString {
    IntOrString::String("100%".to_owned())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DecisionGroup {
    /// The name that a rollout's mandatoryDecisionGroups can refer to.
    #[schemars(pattern("^[a-zA-Z0-9][-A-Za-z0-9_.]{0,61}[a-zA-Z0-9]$"))]
    pub group_name: String,
    /// The selected clusters that belong to the group.
    pub group_cluster_selector: GroupSelector,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupSelector {
    /// Tests on the cluster's labels.
    pub label_selector: Option<LabelSelector>,
    /// Tests on the cluster's claims.
    pub claim_selector: Option<ClaimSelector>,
}

/// What was selected.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlacementStatus {
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// How many clusters the decisions hold.
    pub number_of_selected_clusters: Option<i32>,
    /// The groups, in rollout order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub decision_groups: Vec<DecisionGroupStatus>,
    /// A hash of the selected clusters and their groups, written after the decisions. While the
    /// decisions do not hash to it, they are being rewritten.
    pub decision_digest: Option<String>,
    /// When the scores in the decisions were last written.
    pub last_score_update_time: Option<Time>,
    /// The span in which the selection last changed, as `<W3C traceparent>;generation=<n>`.
    pub traceparent: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DecisionGroupStatus {
    /// The group's position, from 0.
    pub decision_group_index: Option<i32>,
    /// The group's name. Empty for the clusters that no named group claimed.
    pub decision_group_name: Option<String>,
    /// The names of the PlacementDecisions that hold the group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub decisions: Vec<String>,
    /// How many clusters it has.
    #[serde(default)]
    pub cluster_count: i32,
}
