use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::condition::Conditions;
use crate::hash;

/// On a decision: the name of its placement.
pub const PLACEMENT_LABEL: &str = "cluster.open-cluster-management.io/placement";
/// On a decision: the name of its group, which may be empty.
pub const GROUP_NAME_LABEL: &str = "cluster.open-cluster-management.io/decision-group-name";
/// On a decision: the position of its group, from 0.
pub const GROUP_INDEX_LABEL: &str = "cluster.open-cluster-management.io/decision-group-index";

/// The value of [`PLACEMENT_LABEL`]: the name, or its hash where a label cannot hold the name.
pub fn placement_label_value(placement: &str) -> String {
    if placement.len() <= 63 { placement.to_owned() } else { hash::of_bytes(placement) }
}

/// The hash in a placement's status, from each selected cluster's `(name, group index, group name)`.
///
/// PlacementDecisions are written one at a time. A reader that computes the same hash from those that it sees knows
/// that it has the whole selection.
pub fn membership_hash<'a>(members: impl IntoIterator<Item = (&'a str, i32, &'a str)>) -> String {
    let mut members: Vec<_> = members.into_iter().collect();
    members.sort_unstable();
    members.dedup();
    let mut lines = String::new();
    // Formatting is most of the cost, and neighbours tend to share their group.
    for run in members.chunk_by(|a, b| (a.1, a.2) == (b.1, b.2)) {
        let group = format!(" {} {}\n", run[0].1, run[0].2);
        lines.extend(run.iter().flat_map(|(cluster, ..)| [*cluster, &group]));
    }
    hash::of_bytes(lines)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "cluster.open-cluster-management.io",
    version = "v1beta1",
    kind = "PlacementDecision",
    doc = "Some of the clusters that a Placement has selected, all from one decision group.",
    namespaced,
    no_spec,
    status = "PlacementDecisionStatus"
)]
pub struct PlacementDecisionSpec {}

/// The clusters in this PlacementDecision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PlacementDecisionStatus {
    /// The selected clusters.
    pub decisions: Vec<ClusterDecision>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterDecision {
    /// The name of the ManagedCluster.
    pub cluster_name: String,
    /// Why it was selected. May be empty.
    pub reason: String,
    /// Its total over the placement's prioritizers, if the placement sorts by Score.
    pub score: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "cluster.open-cluster-management.io",
    version = "v1alpha1",
    kind = "AddOnPlacementScore",
    doc = "Scores for the cluster in whose namespace it lives, for placements to rank or filter by.",
    namespaced,
    no_spec,
    status = "AddOnPlacementScoreStatus"
)]
pub struct AddOnPlacementScoreSpec {}

/// The scores, as their producer last reported them.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AddOnPlacementScoreStatus {
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The named scores.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub scores: Vec<Score>,
    /// After this time prioritizers count the scores as 0. Without it they never expire.
    pub valid_until: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Score {
    /// What is scored.
    pub name: String,
    /// Higher is better.
    #[schemars(range(min = -100, max = 100))]
    pub value: i32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_membership_hash_ignores_order_and_repeats_but_not_groups() {
        let expected = hash::of_bytes("a 0 canary\nb 1 \n");
        assert_eq!(membership_hash([("b", 1, ""), ("a", 0, "canary"), ("b", 1, "")]), expected);
        assert_ne!(membership_hash([("a", 1, ""), ("b", 1, "")]), expected);
    }
}
