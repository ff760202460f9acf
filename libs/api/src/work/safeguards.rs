//! What makes a rollout wait or abort: rollout gates, approvals, dependencies and the revision history.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{MandatoryGroup, RevisionOrigin, RolloutStrategy};

/// The RBAC verb on a replica set or an add-on that adding an approval needs.
pub const APPROVE_VERB: &str = "approve";

/// A replica set's rollout strategy for one placement.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaSetStrategy {
    #[serde(flatten)]
    pub base: RolloutStrategy,
    /// With AbortAll, more failures than maxFailures return every cluster to status.currentRevision.
    /// Without it they only stop the rollout.
    pub failure_strategy: Option<FailureStrategy>,
    /// Rollout gates, which must pass between decision groups before the rollout goes on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub gates: Vec<RolloutGateSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailureStrategy {
    AbortAll,
}

/// A rollout gate: a wait, a check or an approval between two decision groups.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutGateSpec {
    /// Unique in the replica set or the add-on.
    #[schemars(pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"), length(max = 63))]
    pub name: String,
    /// The decision group that the gate follows. Absent means every group, and then the gates are named NAME.INDEX
    /// after the index of that group.
    pub after: Option<MandatoryGroup>,
    /// How long to wait, such as 10m.
    pub wait: Option<String>,
    /// A CEL expression over the feedback values in `clusters` that must be true, after the wait.
    #[schemars(length(max = 10_000))]
    pub check: Option<String>,
    /// Whether spec.approvals must name this gate and the revision.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub approval: bool,
    /// How long after the wait the gate may take to pass before the rollout has failed. Absent waits for ever.
    pub timeout: Option<String>,
}

/// A user's approval of one rollout gate for one revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Approval {
    /// The revision that is approved, as in status.updateRevision, or in an add-on's
    /// status.installProgressions[].rollout.revision.
    #[schemars(length(min = 1, max = 64))]
    pub revision: String,
    /// The gate, as the status names it.
    #[schemars(length(min = 1, max = 80))]
    pub gate: String,
    /// The name of the user who adds this entry. Admission refuses any other.
    #[schemars(length(min = 1, max = 1024))]
    pub approved_by: String,
}

impl Approval {
    /// Who has approved the gate for this revision.
    pub fn approver<'a>(approvals: &'a [Self], revision: &str, gate: &str) -> Option<&'a str> {
        let found = approvals.iter().find(|approval| approval.gate == gate && approval.revision == revision);
        found.map(|approval| approval.approved_by.as_str())
    }
}

/// Another replica set that must have succeeded on a cluster first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Dependency {
    /// The name of a replica set in this namespace.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// One entry of a replica set's revision history.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RevisionHistoryEntry {
    /// Rises by one with each change. A revision that comes back gets a new number.
    pub number: i64,
    /// The hash of the template, overrides, clusterValues, secretRefs and replicaSplit.
    pub revision: String,
    /// When its rollout began.
    pub time: Time,
    /// The trace of the change that brought it, in hex.
    pub trace_id: String,
    /// Whether it has been rolled out to the end.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub completed: bool,
    /// The uid that the replica set had when it stored this revision. A restore gives it another.
    pub stored_under: Option<String>,
    /// Who has made it, from what, and why.
    pub origin: Option<RevisionOrigin>,
}

/// The state of a rollout gate that the rollout has reached.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GateStatus {
    /// The gate's name.
    pub name: String,
    /// When the rollout reached the gate.
    pub reached_time: Time,
    /// When the gate passed. It is not checked again for this revision.
    pub passed_time: Option<Time>,
    /// Whether the gate waits for an approval.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_approval: bool,
    /// Who approved it.
    pub approved_by: Option<String>,
}

/// A cluster for which no work can be rendered from the template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnrenderedCluster {
    /// The cluster's name.
    pub cluster: String,
    /// The value that it lacks, or the patch that does not apply.
    pub cause: String,
}
