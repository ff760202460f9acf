//! PlacementDecisions: what they hold, what they should hold, and how to get from one to the other.

mod decided;
mod layout;
mod transition;

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use windrose_api::cluster::{PLACEMENT_LABEL, placement_label_value};

pub(crate) use self::decided::{DecidedCluster, DecidedClusters};
pub(crate) use self::layout::{GroupEntries, lay_out};
pub(crate) use self::transition::{DecisionWrite, plan};
use crate::cluster::ClusterName;

const NAME_INFIX: &str = "-decision-";
/// Leaves room within an object's name, of 253 characters, for the infix and a number.
const MAX_STEM: usize = 236;

/// One item of a PlacementDecision's `status.decisions`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DecisionEntry {
    pub cluster_name: ClusterName,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<i64>,
}

/// The part of a PlacementDecision that the scheduler writes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DecisionContent {
    /// The uid of the placement that controls the PlacementDecision.
    pub owner: String,
    pub labels: BTreeMap<String, String>,
    pub entries: Vec<DecisionEntry>,
}

/// A PlacementDecision that exists.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "RawDecision")]
pub(crate) struct StoredDecision {
    pub name: Arc<str>,
    pub uid: String,
    pub version: String,
    pub terminating: bool,
    /// The label value of its placement.
    pub placement: Arc<str>,
    pub content: DecisionContent,
}

/// One placement's PlacementDecisions, by name.
pub(crate) type StoredDecisions = BTreeMap<Arc<str>, Arc<StoredDecision>>;

/// The fields that are parsed from a PlacementDecision to build a [`StoredDecision`].
#[derive(Deserialize)]
struct RawDecision {
    metadata: ObjectMeta,
    status: Option<RawStatus>,
}

#[derive(Deserialize)]
struct RawStatus {
    decisions: Option<Vec<DecisionEntry>>,
}

impl From<RawDecision> for StoredDecision {
    fn from(RawDecision { metadata, status }: RawDecision) -> Self {
        let name = metadata.name.unwrap_or_default();
        let labels = metadata.labels.unwrap_or_default();
        let mut owners = metadata.owner_references.into_iter().flatten();
        let owner = owners.find(|owner| owner.kind == "Placement" && owner.controller == Some(true));
        // A PlacementDecision that has lost its label, or its owner as well, still takes up its name.
        let placement = (owner.as_ref().map(|owner| owner.name.as_str()))
            .or(labels.get(PLACEMENT_LABEL).map(String::as_str))
            .or(name.rsplit_once(NAME_INFIX).map(|(stem, _)| stem));
        Self {
            placement: placement_label_value(placement.unwrap_or_default()).into(),
            name: name.into(),
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            terminating: metadata.deletion_timestamp.is_some(),
            content: DecisionContent {
                owner: owner.map(|owner| owner.uid).unwrap_or_default(),
                labels,
                entries: status.and_then(|status| status.decisions).unwrap_or_default(),
            },
        }
    }
}

impl StoredDecision {
    pub(crate) fn clusters(&self) -> impl Iterator<Item = &ClusterName> {
        self.content.entries.iter().map(|entry| &entry.cluster_name)
    }
}

/// Numbers count from 1.
pub(crate) fn decision_name(placement: &str, number: usize) -> Arc<str> {
    let stem =
        if placement.len() <= MAX_STEM { placement.to_owned() } else { placement_label_value(placement) };
    format!("{stem}{NAME_INFIX}{number}").into()
}

/// In no order. A cluster that is moving between PlacementDecisions comes twice.
pub(crate) fn clusters_in(decisions: &StoredDecisions) -> impl Iterator<Item = &ClusterName> {
    decisions.values().flat_map(|stored| stored.clusters())
}
