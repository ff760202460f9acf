//! Which of a placement's PlacementDecisions lists each cluster, and with what score.

use foldhash::HashMap;

use super::{DecisionEntry, NAME_INFIX, StoredDecisions};
use crate::cluster::ClusterName;

/// The clusters that a placement counts as selected already: those in its PlacementDecisions, and any that are assumed
/// from an earlier choice.
#[derive(Clone, Debug, Default)]
pub(crate) struct DecidedClusters(HashMap<ClusterName, DecidedCluster>);

/// A cluster's entry in the PlacementDecisions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DecidedCluster {
    /// The number of the first PlacementDecision that has the cluster.
    pub decision_number: usize,
    pub score: Option<i64>,
}

impl DecidedClusters {
    pub(crate) fn new(decisions: &StoredDecisions) -> Self {
        let mut clusters = HashMap::<_, DecidedCluster>::default();
        clusters.reserve(decisions.values().map(|stored| stored.content.entries.len()).sum());
        for (name, stored) in decisions {
            let decision_number =
                name.rsplit_once(NAME_INFIX).and_then(|(_, number)| number.parse().ok()).unwrap_or(0);
            for DecisionEntry { cluster_name, score } in &stored.content.entries {
                let decided = DecidedCluster { decision_number, score: *score };
                let first = clusters.entry(cluster_name.clone()).or_insert(decided);
                *first = decided.min(*first);
            }
        }
        Self(clusters)
    }

    /// Adds clusters that were selected, and whose PlacementDecision is lost.
    pub(crate) fn assume(&mut self, clusters: &[ClusterName]) {
        for cluster in clusters {
            self.0.entry(cluster.clone()).or_insert(DecidedCluster { decision_number: 0, score: None });
        }
    }

    pub(crate) fn of(&self, cluster: &ClusterName) -> Option<DecidedCluster> {
        self.0.get(cluster).copied()
    }

    pub(crate) fn contains(&self, cluster: &ClusterName) -> bool {
        self.0.contains_key(cluster)
    }

    pub(crate) fn clusters(&self) -> impl ExactSizeIterator<Item = &ClusterName> {
        self.0.keys()
    }
}
