//! What a decision needs to know of each cluster, beside its labels and claims.

use std::collections::HashMap;
use std::sync::Arc;

use windrose_api::cluster::Connectivity;
use windrose_render::Facts;

/// The availability of every cluster. It is copy-on-write, so a clone costs nothing until the next change.
#[derive(Clone, Debug, Default)]
pub(crate) struct ClusterStates(Arc<HashMap<Arc<str>, ClusterState>>);

/// Whether a cluster is online, and whether it is being deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ClusterState {
    pub connectivity: Connectivity,
    pub presence: Presence,
}

/// Whether a ManagedCluster exists and, if it is being deleted, what becomes of its works.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Presence {
    #[default]
    Present,
    /// The cluster is being deleted, and a user has asked to delete its workloads too.
    RemovedWithWorkloads,
    /// The cluster is being deleted with no such request, or does not exist. Its works are left alone.
    Absent,
}

impl Presence {
    /// `None` is a cluster that does not exist.
    pub(crate) fn of(cluster: Option<&Facts>) -> Self {
        match cluster {
            Some(facts) if !facts.is_leaving => Self::Present,
            Some(facts) if facts.removes_workloads => Self::RemovedWithWorkloads,
            _ => Self::Absent,
        }
    }
}

impl ClusterStates {
    pub(crate) fn of(&self, cluster: &str) -> ClusterState {
        let absent = ClusterState { presence: Presence::Absent, ..ClusterState::default() };
        self.0.get(cluster).copied().unwrap_or(absent)
    }

    /// Returns whether the cluster's state has changed.
    pub(crate) fn update(&mut self, cluster: &Arc<str>, facts: Option<&Facts>) -> bool {
        let new = facts.map(|facts| ClusterState {
            connectivity: facts.connectivity,
            presence: Presence::of(Some(facts)),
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
