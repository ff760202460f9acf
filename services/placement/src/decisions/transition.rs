//! Orders the writes to a placement's PlacementDecisions so that a cluster that stays selected is in some
//! PlacementDecision at every moment.
//!
//! A PlacementDecision gives up such a cluster only after this same plan has written a PlacementDecision that has it.
//! Every write is conditional on the PlacementDecision's version, so the rule holds against a stale cache, after a
//! crash, and against another scheduler that follows it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::{DecisionContent, StoredDecisions, decision_name};
use crate::cluster::ClusterName;

/// One write to a PlacementDecision.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DecisionWrite {
    /// Creates the PlacementDecision, or updates it to this content.
    Put(Arc<str>, DecisionContent),
    /// Gives a PlacementDecision that needs no change a new resourceVersion, because another is about to rely on it.
    Confirm(Arc<str>),
    Delete(Arc<str>),
}

/// The writes that turn `stored` into `wanted`, in batches. The writes of one batch may go in any order,
/// once all earlier batches have succeeded.
pub(crate) fn plan(
    placement: &str,
    stored: &StoredDecisions,
    wanted: &BTreeMap<Arc<str>, DecisionContent>,
) -> Vec<Vec<DecisionWrite>> {
    let differs = |name: &Arc<str>| stored.get(name).map(|existing| &existing.content) != wanted.get(name);
    let changing: BTreeSet<_> = stored.keys().chain(wanted.keys()).filter(|name| differs(name)).collect();
    if changing.is_empty() {
        return Vec::new();
    }
    // Only an existing PlacementDecision hands clusters on, so a first reconcile never builds this map.
    let destinations = LazyCell::new(|| decision_by_cluster(wanted));
    let receivers_of = |name: &Arc<str>| -> BTreeSet<&Arc<str>> {
        let entries = stored.get(name).into_iter().flat_map(|existing| &existing.content.entries);
        entries
            .filter_map(|entry| destinations.get(&entry.cluster_name).copied())
            .filter(|&destination| destination != name)
            .collect()
    };
    // Each PlacementDecision that has yet to change, with the PlacementDecisions that take over clusters from it.
    let mut pending: BTreeMap<_, _> = changing.iter().map(|&name| (name, receivers_of(name))).collect();
    let unchanged_receivers: BTreeSet<_> =
        pending.values().flatten().filter(|receiver| !changing.contains(*receiver)).collect();
    let mut batches =
        vec![unchanged_receivers.into_iter().map(|&name| DecisionWrite::Confirm(name.clone())).collect()];
    let mut removals: Vec<_> = stored
        .keys()
        .filter(|name| !wanted.contains_key(*name))
        .flat_map(|name| removal(stored, name))
        .collect();
    pending.retain(|name, _| wanted.contains_key(*name));

    let spare_names = (wanted.len() + 1..).map(|number| decision_name(placement, number));
    let mut spare_names = spare_names.filter(|name| !stored.contains_key(name));
    while let Some(&first) = pending.keys().next() {
        let is_free =
            |receivers: &BTreeSet<_>| !receivers.iter().any(|receiver| pending.contains_key(receiver));
        let mut free: Vec<_> =
            pending.iter().filter(|(_, receivers)| is_free(receivers)).map(|(&name, _)| name).collect();
        if free.is_empty() {
            // The PlacementDecisions wait for each other in a cycle. A temporary copy of one lists its clusters
            // meanwhile.
            if let Some((old, spare)) = stored.get(first).zip(spare_names.next()) {
                let copy = DecisionContent { entries: old.content.entries.clone(), ..wanted[first].clone() };
                batches.push(vec![DecisionWrite::Put(spare.clone(), copy)]);
                removals.push(DecisionWrite::Delete(spare));
            }
            free.push(first);
        }
        pending.retain(|name, _| !free.contains(name));
        batches.push(
            free.into_iter().map(|name| DecisionWrite::Put(name.clone(), wanted[name].clone())).collect(),
        );
    }
    batches.push(removals);
    batches.retain(|batch: &Vec<_>| !batch.is_empty());
    batches
}

/// The PlacementDecision that has each cluster.
fn decision_by_cluster(decisions: &BTreeMap<Arc<str>, DecisionContent>) -> HashMap<&ClusterName, &Arc<str>> {
    let mut by_cluster = HashMap::default();
    by_cluster.reserve(decisions.values().map(|content| content.entries.len()).sum());
    for (name, content) in decisions {
        by_cluster.extend(content.entries.iter().map(|entry| (&entry.cluster_name, name)));
    }
    by_cluster
}

/// A PlacementDecision whose deletion a finalizer blocks would go on listing its clusters, so it is emptied.
fn removal(stored: &StoredDecisions, name: &Arc<str>) -> Option<DecisionWrite> {
    let old = stored.get(name)?;
    match (old.terminating, old.content.entries.is_empty()) {
        (false, _) => Some(DecisionWrite::Delete(name.clone())),
        (true, false) => Some(DecisionWrite::Put(
            name.clone(),
            DecisionContent { entries: Vec::new(), ..old.content.clone() },
        )),
        (true, true) => None,
    }
}
