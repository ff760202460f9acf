//! What a decision needs to know of each cluster, beside its labels and claims.

use std::collections::HashMap;
use std::sync::Arc;

use windrose_api::cluster::Connectivity;
use windrose_render::ClusterFacts;

/// The availability of every cluster. It is copy-on-write, so a clone costs nothing until the next change.
#[derive(Clone, Debug, Default)]
pub(crate) struct FleetAvailability(Arc<HashMap<Arc<str>, ClusterAvailability>>);

/// Whether a cluster is online, and whether it is being deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ClusterAvailability {
    pub connectivity: Connectivity,
    pub presence: ClusterPresence,
}

/// Whether a ManagedCluster exists and, if it is being deleted, what becomes of its works.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum ClusterPresence {
    #[default]
    Present,
    /// The cluster is being deleted, and a user has asked to delete its workloads too.
    RemovedWithWorkloads,
    /// The cluster is being deleted with no such request, or does not exist. Its works are left alone.
    Absent,
}

impl ClusterPresence {
    /// `None` is a cluster that does not exist.
    pub(crate) fn of(cluster: Option<&ClusterFacts>) -> Self {
        match cluster {
            Some(facts) if !facts.terminating => Self::Present,
            Some(facts) if facts.removes_workloads => Self::RemovedWithWorkloads,
            _ => Self::Absent,
        }
    }
}

impl FleetAvailability {
    pub(crate) fn of(&self, cluster: &str) -> ClusterAvailability {
        let absent =
            ClusterAvailability { presence: ClusterPresence::Absent, ..ClusterAvailability::default() };
        self.0.get(cluster).copied().unwrap_or(absent)
    }

    /// Returns whether the cluster's state has changed.
    pub(crate) fn update(&mut self, cluster: &Arc<str>, facts: Option<&ClusterFacts>) -> bool {
        let new = facts.map(|facts| ClusterAvailability {
            connectivity: facts.connectivity,
            presence: ClusterPresence::of(Some(facts)),
        });
        let has_changed = self.0.get(cluster) != new.as_ref();
        if has_changed {
            let states = Arc::make_mut(&mut self.0);
            match new {
                Some(state) => states.insert(cluster.clone(), state),
                None => states.remove(cluster),
            };
        }
        has_changed
    }
}
