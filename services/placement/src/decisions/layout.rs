//! Splits decision groups into PlacementDecisions.

use std::sync::Arc;

use windrose_api::cluster::{GROUP_INDEX_LABEL, GROUP_NAME_LABEL, PLACEMENT_LABEL, placement_label_value};

use super::{DecidedClusters, DecisionContent, DecisionEntry, decision_name};
use crate::cached_placement::CachedPlacement;

const CLUSTERS_PER_DECISION: usize = 100;

/// One decision group, in the order that its PlacementDecisions should have.
#[derive(Debug)]
pub(crate) struct GroupEntries<'a> {
    pub name: &'a str,
    pub entries: Vec<DecisionEntry>,
}

/// The PlacementDecisions of each group, numbered consecutively across groups.
///
/// A group gets as few PlacementDecisions as can hold it, and keeps its order across them. Within that,
/// PlacementDecision boundaries stay where they are: a cluster that leaves and returns rewrites its own
/// PlacementDecision and no other.
pub(crate) fn lay_out(
    placement: &CachedPlacement,
    groups: &[GroupEntries<'_>],
    decided: &DecidedClusters,
) -> Vec<Vec<(Arc<str>, DecisionContent)>> {
    let mut number = 0;
    let decisions_of = |(index, group): (usize, &GroupEntries<'_>)| {
        let labels = [
            (PLACEMENT_LABEL, placement_label_value(&placement.key.name)),
            (GROUP_NAME_LABEL, group.name.to_owned()),
            (GROUP_INDEX_LABEL, index.to_string()),
        ];
        let mut rest = group.entries.as_slice();
        let next_decision = |decisions_after: usize| {
            number += 1;
            let most = rest.len().min(CLUSTERS_PER_DECISION);
            let least = rest.len().saturating_sub(decisions_after * CLUSTERS_PER_DECISION);
            let is_beyond = |&at: &usize| {
                decided.of(&rest[at].cluster_name).is_some_and(|current| current.decision_number > number)
            };
            let size = (least..most).find(is_beyond);
            let entries = rest.split_off(..size.unwrap_or(most)).unwrap_or_default().to_vec();
            let labels = labels.iter().map(|(key, value)| ((*key).to_owned(), value.clone())).collect();
            (
                decision_name(&placement.key.name, number),
                DecisionContent { owner: placement.uid.clone(), labels, entries },
            )
        };
        (0..group.entries.len().div_ceil(CLUSTERS_PER_DECISION).max(1)).rev().map(next_decision).collect()
    };
    groups.iter().enumerate().map(decisions_of).collect()
}
