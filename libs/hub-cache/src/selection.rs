//! What each placement has selected, and whether that can be relied on.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use serde::Deserialize;
use windrose_api::cluster::{
    GROUP_INDEX_LABEL, GROUP_NAME_LABEL, PLACEMENT_LABEL, PLACEMENT_MISCONFIGURED, Placement,
    PlacementDecision, SCHEDULING_DISABLED_ANNOTATION, membership_hash, placement_label_value,
};
use windrose_controller::{Key, WatchEvent};
use windrose_rollout::DecisionGroupId;

use crate::CachedReplicaSet;

/// What a Placement's status says that its PlacementDecisions should contain.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Placement")]
pub enum PlacementState {
    Terminating,
    /// The scheduler has not reported on this generation.
    Unscheduled,
    Misconfigured(String),
    DecisionHash(String),
    /// Open Cluster Management's scheduler gives no more than a count.
    Count(usize),
    /// Another scheduler writes the PlacementDecisions, and need not write a status.
    External,
}

impl From<Placement> for PlacementState {
    fn from(Placement { metadata, status, .. }: Placement) -> Self {
        let disabled = metadata
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(SCHEDULING_DISABLED_ANNOTATION));
        let status = status.unwrap_or_default();
        let misconfigured = status.conditions.get(PLACEMENT_MISCONFIGURED);
        let misconfigured = misconfigured.filter(|condition| {
            condition.observed_generation.is_none() || condition.observed_generation == metadata.generation
        });
        match (misconfigured, status.decision_digest) {
            _ if metadata.deletion_timestamp.is_some() => Self::Terminating,
            _ if disabled.is_some_and(|value| value == "true") => Self::External,
            (None, _) => Self::Unscheduled,
            (Some(misconfigured), _) if misconfigured.is_true() => {
                Self::Misconfigured(misconfigured.message.clone())
            }
            // Our scheduler always sets observedGeneration. Without it, `decisionDigest` is left over.
            (Some(misconfigured), Some(decision_hash)) if misconfigured.observed_generation.is_some() => {
                Self::DecisionHash(decision_hash)
            }
            _ => Self::Count(
                status.number_of_selected_clusters.and_then(|count| count.try_into().ok()).unwrap_or(0),
            ),
        }
    }
}

/// What is kept of a PlacementDecision.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "PlacementDecision")]
pub struct CachedDecision {
    placement: Arc<str>,
    group: DecisionGroupId,
    clusters: Vec<Arc<str>>,
}

impl From<PlacementDecision> for CachedDecision {
    fn from(PlacementDecision { metadata, status, .. }: PlacementDecision) -> Self {
        let labels = metadata.labels.unwrap_or_default();
        let label = |key| labels.get(key).map_or("", String::as_str);
        Self {
            placement: label(PLACEMENT_LABEL).into(),
            group: DecisionGroupId {
                index: label(GROUP_INDEX_LABEL).parse().unwrap_or(0),
                name: label(GROUP_NAME_LABEL).into(),
            },
            clusters: status
                .into_iter()
                .flat_map(|status| status.decisions)
                .map(|decision| decision.cluster_name.into())
                .collect(),
        }
    }
}

/// Whether a Placement's PlacementDecisions agree with its status, and so can be acted on.
#[derive(Clone, Debug, PartialEq)]
pub enum DecisionConsistency {
    /// The decisions hash to the Placement's `decisionDigest`.
    Verified(String),
    /// The decisions look complete, but there is no `decisionDigest` to prove it.
    Unverified,
    /// The decisions are being written, or the scheduler is behind.
    Pending,
    Misconfigured(String),
    Missing,
}

/// The clusters that one Placement selects, merged from all its PlacementDecisions.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub consistency: DecisionConsistency,
    pub members: BTreeMap<Arc<str>, DecisionGroupId>,
    pub group_count: usize,
    /// When the Placement or one of its decisions last changed, as far as this process has seen.
    pub changed: Timestamp,
}

impl Selection {
    pub fn new<'a>(
        placement: Option<&PlacementState>,
        decisions: impl IntoIterator<Item = &'a CachedDecision>,
        changed: Timestamp,
    ) -> Self {
        let mut decisions = decisions.into_iter().peekable();
        let has_decisions = decisions.peek().is_some();
        let entries =
            decisions.flat_map(|decision| decision.clusters.iter().map(|cluster| (cluster, &decision.group)));
        let entries: Vec<_> = entries.collect();
        let members: BTreeMap<_, _> =
            entries.iter().map(|&(cluster, group)| (cluster.clone(), group.clone())).collect();
        let decision_hash = || {
            membership_hash(entries.iter().map(|(cluster, group)| (&***cluster, group.index, &*group.name)))
        };
        let consistency = match placement {
            None | Some(PlacementState::Terminating) => DecisionConsistency::Missing,
            Some(PlacementState::Misconfigured(why)) => DecisionConsistency::Misconfigured(why.clone()),
            Some(PlacementState::DecisionHash(expected)) if *expected == decision_hash() => {
                DecisionConsistency::Verified(expected.clone())
            }
            Some(PlacementState::Count(count)) if *count == members.len() => DecisionConsistency::Unverified,
            // No decision means that the scheduler has not run. To select nothing it writes an empty decision.
            Some(PlacementState::External) if has_decisions => DecisionConsistency::Unverified,
            Some(_) => DecisionConsistency::Pending,
        };
        Self::of(members, consistency, changed)
    }

    pub fn of(
        members: BTreeMap<Arc<str>, DecisionGroupId>,
        consistency: DecisionConsistency,
        changed: Timestamp,
    ) -> Self {
        let group_count = members.values().map(|group| group.index).collect::<BTreeSet<_>>().len();
        Self { consistency, members, group_count, changed }
    }

    pub fn is_consistent(&self) -> bool {
        matches!(self.consistency, DecisionConsistency::Verified(_) | DecisionConsistency::Unverified)
    }
}

/// The cache of Placements and their PlacementDecisions. A key is a Placement's namespace and its name as a label
/// value.
#[derive(Debug, Default)]
pub struct Selections {
    entries: HashMap<Key, PlacementEntry>,
    placement_of_decision: HashMap<Key, Key>,
}

/// One Placement and its PlacementDecisions. Either may be seen before the other.
#[derive(Debug, Default)]
struct PlacementEntry {
    placement: Option<PlacementState>,
    decisions: BTreeMap<Arc<str>, CachedDecision>,
    changed: Timestamp,
    /// Built when it is first asked for, and not on each of a hundred writes to PlacementDecisions.
    selection: OnceLock<Arc<Selection>>,
}

impl Selections {
    /// Returns the placement if something about it has changed.
    pub fn update_placement(&mut self, change: WatchEvent<PlacementState>, now: Timestamp) -> Option<Key> {
        let (key, state) = match change {
            WatchEvent::Seen(key, state) => (key, Some(state)),
            WatchEvent::Unreadable(key, error) => (key, Some(PlacementState::Misconfigured(error))),
            WatchEvent::Gone(key) => (key, None),
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return None,
        };
        let key = Key::new(key.namespace, placement_label_value(&key.name));
        self.edit(key, now, |entry| std::mem::replace(&mut entry.placement, state.clone()) != state)
    }

    /// Returns the placements that have changed: two if the PlacementDecision was relabelled. A decision that cannot be
    /// read keeps its last content.
    pub fn update_decision(&mut self, change: WatchEvent<CachedDecision>, now: Timestamp) -> Vec<Key> {
        let (key, decision) = match change {
            WatchEvent::Seen(key, decision) => (key, Some(decision)),
            WatchEvent::Gone(key) => (key, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => {
                return Vec::new();
            }
        };
        let new =
            decision.as_ref().map(|decision| Key::new(key.namespace.clone(), decision.placement.clone()));
        let old = self.placement_of_decision.remove(&key).filter(|old| Some(old) != new.as_ref());
        let left =
            old.and_then(|old| self.edit(old, now, |entry| entry.decisions.remove(&key.name).is_some()));
        let joined = new.zip(decision).and_then(|(new, decision)| {
            self.placement_of_decision.insert(key.clone(), new.clone());
            self.edit(new, now, |entry| entry.decisions.insert(key.name, decision.clone()) != Some(decision))
        });
        left.into_iter().chain(joined).collect()
    }

    /// The selection of the placement with this namespace and name.
    pub fn of(&self, placement: &Key) -> Arc<Selection> {
        let key = Key::new(placement.namespace.clone(), placement_label_value(&placement.name));
        self.entries.get(&key).unwrap_or(&PlacementEntry::default()).selection()
    }

    /// The placements that select the cluster.
    pub fn selecting(&self, cluster: &str) -> impl Iterator<Item = &Key> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.selection().members.contains_key(cluster))
            .map(|(key, _)| key)
    }

    /// The selections of a replica set's placements.
    pub fn targets(&self, namespace: &Arc<str>, replica_set: &CachedReplicaSet) -> Targets {
        let missing = PlacementEntry::default();
        let entries = replica_set
            .placements
            .iter()
            .map(|placement| self.entries.get(&Key::new(namespace.clone(), placement.label.clone())));
        Targets(entries.map(|entry| entry.unwrap_or(&missing).selection()).collect())
    }

    fn edit(
        &mut self,
        key: Key,
        now: Timestamp,
        changes: impl FnOnce(&mut PlacementEntry) -> bool,
    ) -> Option<Key> {
        let entry = self.entries.entry(key.clone()).or_default();
        let changed = changes(entry);
        if changed {
            entry.changed = now;
            entry.selection = OnceLock::new();
        }
        if entry.placement.is_none() && entry.decisions.is_empty() {
            self.entries.remove(&key);
        }
        changed.then_some(key)
    }
}

impl PlacementEntry {
    fn selection(&self) -> Arc<Selection> {
        let assemble =
            || Arc::new(Selection::new(self.placement.as_ref(), self.decisions.values(), self.changed));
        self.selection.get_or_init(assemble).clone()
    }
}

/// The target clusters of a replica set or an add-on: a selection for each of its placements, in order. In a replica
/// set, a cluster follows the rollout strategy of the first placement that selects it.
#[derive(Clone, Debug)]
pub struct Targets(pub Vec<Arc<Selection>>);

impl Targets {
    /// Whether both point to the same cached selections. Their members are not compared.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        self.0.len() == other.0.len()
            && self.0.iter().zip(&other.0).all(|(own, theirs)| Arc::ptr_eq(own, theirs))
    }

    pub fn is_consistent(&self) -> bool {
        self.0.iter().all(|selection| selection.is_consistent())
    }

    /// How many clusters follow the placement at `position`. For the first placement this takes constant time.
    pub fn count_clusters_of(&self, position: usize) -> usize {
        match self.0.first().filter(|_| position == 0) {
            Some(selection) => selection.members.len(),
            None => self.clusters_of(position).count(),
        }
    }

    /// The position of the placement that the cluster follows.
    pub fn placement_of(&self, cluster: &str) -> Option<usize> {
        self.0.iter().position(|selection| selection.members.contains_key(cluster))
    }

    /// The clusters that follow the placement at `position`, sorted by name.
    pub fn clusters_of(&self, position: usize) -> impl Iterator<Item = &Arc<str>> {
        let members = self.0.get(position).into_iter().flat_map(|selection| selection.members.keys());
        members.filter(move |cluster| position == 0 || self.placement_of(cluster) == Some(position))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn decision(clusters: &[&str]) -> CachedDecision {
        let group = DecisionGroupId { index: 0, name: "".into() };
        CachedDecision {
            placement: "all".into(),
            group,
            clusters: clusters.iter().map(|&name| name.into()).collect(),
        }
    }

    fn consistency(status: &Value, decisions: &[CachedDecision]) -> DecisionConsistency {
        let placement = json!({"metadata": {"generation": 2}, "spec": {}, "status": status});
        Selection::new(Some(&serde_json::from_value(placement).unwrap()), decisions, Timestamp::UNIX_EPOCH)
            .consistency
    }

    fn status(misconfigured: &str, generation: Option<i64>, decision_hash: &str) -> Value {
        json!({"decisionDigest": decision_hash, "numberOfSelectedClusters": 2, "conditions": [{
            "type": PLACEMENT_MISCONFIGURED, "status": misconfigured, "reason": "Why", "message": "typo",
            "observedGeneration": generation, "lastTransitionTime": Timestamp::UNIX_EPOCH}]})
    }

    #[test]
    fn decisions_count_only_when_they_match_the_hash_of_the_current_generation() {
        let decision_hash = membership_hash([("a", 0, ""), ("b", 0, "")]);
        let whole = [decision(&["a"]), decision(&["b"])];
        let current = status("False", Some(2), &decision_hash);
        assert_eq!(consistency(&current, &whole), DecisionConsistency::Verified(decision_hash.clone()));
        assert_eq!(consistency(&current, &whole[..1]), DecisionConsistency::Pending);
        assert_eq!(consistency(&current, &[decision(&["a", "c"])]), DecisionConsistency::Pending);
        assert_eq!(
            consistency(&status("False", Some(1), &decision_hash), &whole),
            DecisionConsistency::Pending
        );
        assert_eq!(consistency(&json!({}), &[]), DecisionConsistency::Pending);
        assert_eq!(
            consistency(&status("True", Some(2), &decision_hash), &whole),
            DecisionConsistency::Misconfigured("typo".into())
        );
    }

    #[test]
    fn under_another_scheduler_the_count_must_match() {
        let foreign = status("False", None, "left over");
        assert_eq!(consistency(&foreign, &[decision(&["a", "c"])]), DecisionConsistency::Unverified);
        assert_eq!(consistency(&foreign, &[decision(&["a"])]), DecisionConsistency::Pending);
    }

    #[test]
    fn an_external_scheduler_that_has_written_no_decision_has_deselected_nothing() {
        let of = |decisions: &[CachedDecision]| {
            Selection::new(Some(&PlacementState::External), decisions, Timestamp::UNIX_EPOCH)
        };
        assert_eq!(of(&[]).consistency, DecisionConsistency::Pending);
        assert_eq!(of(&[decision(&[])]).consistency, DecisionConsistency::Unverified);
    }
}
