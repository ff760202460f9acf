//! Removing a workload from clusters that are no longer selected: its limits, its confirmation and its status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::strategy::AMOUNT_PATTERN;

/// Condition of a replica set or an add-on. It is True while a removal is blocked, and otherwise absent.
pub const REMOVAL_BLOCKED: &str = "RemovalBlocked";

/// The reasons of [`REMOVAL_BLOCKED`].
pub mod removal_reason {
    /// No cluster would be left.
    pub const LAST_COPY: &str = "LastCopy";
    /// More than a quarter of the clusters, and more than one, would lose the workload.
    pub const TOO_MANY_CLUSTERS: &str = "TooManyClusters";
    /// The removal goes beyond `maxRemovals`.
    pub const MAX_REMOVALS: &str = "MaxRemovals";
    /// The clusters have not been selected since the hub was restored.
    pub const RESTORED: &str = "Restored";
}

/// Limits the removal of a workload from clusters that are no longer selected.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failover {
    /// Absent, an old copy stays until the cluster that replaces it is healthy. True also keeps one for each
    /// other selected cluster that is not healthy. False waits for none.
    pub keep_until_replaced: Option<bool>,
    /// How many clusters may lose the workload in one go without an approval, as a count or a
    /// percentage. Removals less than 10 minutes apart count together. Absent, a removal needs
    /// confirmRemoval if it leaves no cluster, or takes more than a quarter of them and more than one.
    #[schemars(extend("pattern" = AMOUNT_PATTERN))]
    pub max_removals: Option<IntOrString>,
}

/// Allows a removal that would otherwise be blocked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RemovalConfirmation {
    /// The clusters that may lose the workload, once each, when they are no longer selected.
    pub clusters: Vec<String>,
    /// After this time it confirms nothing. Another time makes it a new confirmation.
    pub expires: Time,
}

/// The recent and the blocked removals of a workload from clusters.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RemovalStatus {
    /// How many clusters had the workload when the first of these removals came.
    pub cluster_count: i64,
    /// When the first of these removals came, or when a removal was last allowed.
    pub since: Time,
    /// The clusters whose removal is allowed, and counts against the limit.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowed: Vec<String>,
    /// The clusters whose removal is blocked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocked: Vec<String>,
    /// The rollout gate to approve, if maxRemovals blocks the removal. Its name covers exactly the blocked clusters.
    pub gate: Option<String>,
    /// The clusters whose copy is being removed, or lately was.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed: Vec<String>,
    /// The clusters that were selected again after their removal began, and have no new copy yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reselected: Vec<ReselectedCluster>,
    /// The newly selected clusters for which an old copy waits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replacements: Vec<String>,
    /// The part of confirmRemoval that has been used.
    pub used_confirmation: Option<RemovalConfirmation>,
}

/// A cluster that was selected again after the removal of its copy began.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReselectedCluster {
    /// The cluster's name.
    pub cluster: String,
    /// A copy that was written before this time is the one that is being removed.
    pub since: Time,
}
