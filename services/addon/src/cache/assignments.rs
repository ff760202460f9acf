//! Assignments: how the reconciler of add-ons instructs the one for their instances.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::Timestamp;

use super::Name;
use crate::configs::PinnedConfig;
use crate::view::CachedAddon;

/// What each cluster should do for one add-on, according to a rollout step that the add-on's status has recorded.
pub(crate) struct Assignments {
    pub addon: Arc<CachedAddon>,
    pub by_cluster: BTreeMap<Name, Assignment>,
}

/// What the instance reconciler should do for one add-on on one cluster.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assignment {
    /// A placement selects the cluster, so it should have a ManagedClusterAddOn.
    pub install: bool,
    /// The cluster gets spans in the trace of the change.
    pub traced: bool,
    pub action: ConfigAction,
}

/// What an instance should do about its configs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ConfigAction {
    /// Apply these configs, overlaid with the instance's own, once the cluster may start.
    Apply { configs: Arc<[PinnedConfig]>, start: StartTime },
    /// Keep the current configs, since the desired ones are not known.
    Keep { reason: &'static str, why: Box<str> },
}

impl ConfigAction {
    pub(crate) fn may_start(&self) -> bool {
        matches!(self, Self::Apply { start: StartTime::Now | StartTime::At(_), .. })
    }
}

/// When a cluster may start to apply new configs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StartTime {
    /// No progressive rollout applies to the cluster.
    Now,
    /// The rollout started the cluster at this time.
    At(Timestamp),
    /// The rollout has not reached the cluster yet, or is suspended.
    Later,
}

/// The latest assignments of each add-on that this replica reconciles.
#[derive(Default)]
pub(crate) struct AssignmentStore(HashMap<Name, Assignments>);

impl AssignmentStore {
    /// The cluster's assignment, unless it is for another spec of the add-on.
    pub(super) fn get(&self, addon: &CachedAddon, cluster: &str) -> Option<&Assignment> {
        self.0.get(addon.name.as_str()).filter(|all| all.addon.has_same_spec(addon))?.by_cluster.get(cluster)
    }

    pub(crate) fn contains(&self, addon: &str) -> bool {
        self.0.contains_key(addon)
    }

    /// The add-ons that have an assignment for the cluster.
    pub(crate) fn addons_for<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = &'a Name> {
        self.0.iter().filter(move |(_, all)| all.by_cluster.contains_key(cluster)).map(|(addon, _)| addon)
    }

    /// Stores an add-on's assignments, or removes them if `new` is `None`. Returns the clusters that have a new one.
    pub(crate) fn set(&mut self, addon: &Name, new: Option<Assignments>) -> Vec<Name> {
        let old = self.0.remove(addon);
        let Some(new) = new else { return Vec::new() };
        let old = old
            .filter(|old| old.addon.has_same_spec(&new.addon))
            .map(|old| old.by_cluster)
            .unwrap_or_default();
        let changed =
            new.by_cluster.iter().filter(|&(cluster, assignment)| old.get(cluster) != Some(assignment));
        let changed = changed.map(|(cluster, _)| cluster.clone()).collect();
        self.0.insert(addon.clone(), new);
        changed
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }
}
