//! The input of the decision for one replica set.

use std::collections::HashSet;
use std::sync::Arc;

use windrose_api::work::{DeliveryMode, RevisionHistoryEntry};
use windrose_controller::Key;
use windrose_hub_cache::{CachedReplicaSet, CachedWork, Targets};
use windrose_render::RenderedRevision;
use windrose_rollout::{DecisionGroupId, Progress};
use windrose_work_store::DesiredState;

use crate::cache::availability::{ClusterAvailability, FleetAvailability};

/// A copy of what the cache holds about one replica set, with its rendered revisions.
#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub key: Key,
    pub replica_set: Arc<CachedReplicaSet>,
    pub targets: Targets,
    pub availability: FleetAvailability,
    /// Where new works go.
    pub delivery: DeliveryMode,
    /// Sorted by cluster and then by name.
    pub works: Vec<(Key, Arc<CachedWork>)>,
    /// The revision that the clusters should run, or why it cannot be determined.
    pub desired: Result<Arc<RenderedRevision>, String>,
    /// The last good revision, if it is not the desired one and a selected cluster has no work.
    pub last_good: Option<Arc<RenderedRevision>>,
    /// The spec's revision, if it is in the archive and not yet in the history.
    pub archived: Option<RevisionHistoryEntry>,
    pub dependencies: Vec<DependencyStatus>,
    /// Like `a -> b -> a`, if the replica set depends on itself.
    pub cycle: Option<String>,
}

/// The state of one replica set in `dependsOn`.
#[derive(Clone, Debug)]
pub(crate) struct DependencyStatus {
    pub name: Arc<str>,
    /// The clusters that run the dependency successfully. `None` if the dependency does not exist.
    pub succeeded_on: Option<HashSet<Arc<str>>>,
}

/// A cluster that is selected, or has a work, or both.
pub(crate) struct TargetCluster<'a> {
    pub name: &'a str,
    pub availability: ClusterAvailability,
    /// The position of the first placement that selects the cluster, whose strategy applies, and the cluster's decision
    /// group in that placement.
    pub selected_by: Option<(usize, &'a DecisionGroupId)>,
    pub works: &'a [(Key, Arc<CachedWork>)],
    /// The cluster's work. Among duplicates it is the one to keep: the first by name that is not being deleted. The
    /// choice depends on nothing that changes, so two replicas cannot delete one duplicate each.
    pub current_work: Option<&'a (Key, Arc<CachedWork>)>,
    /// The hash of the spec that the cluster's work should have, or why no work can be rendered.
    pub desired_hash: Result<&'a str, &'a str>,
    /// The kept work, if it has the desired revision and spec.
    pub up_to_date: Option<&'a CachedWork>,
}

impl TargetCluster<'_> {
    /// The last report of a cluster that is offline may no longer hold.
    pub(crate) fn is_healthy(&self) -> bool {
        !self.is_offline()
            && self.current_work.is_some_and(|(_, work)| matches!(work.progress, Progress::Succeeded { .. }))
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.availability.connectivity.is_offline()
    }
}

impl Snapshot {
    /// The target clusters, sorted by name. Selections and works are sorted already, so this merges them with no
    /// lookups.
    pub(crate) fn target_clusters<'a>(&'a self, desired: &'a RenderedRevision) -> Vec<TargetCluster<'a>> {
        let members = self.targets.0.iter().enumerate().flat_map(|(position, selection)| {
            selection.members.iter().map(move |(name, group)| (&**name, (position, group)))
        });
        let mut members: Vec<_> = members.collect();
        if self.targets.0.len() > 1 {
            members.sort_by_key(|&(name, _)| name);
            members.dedup_by_key(|&mut (name, _)| name);
        }
        let mut target_clusters = Vec::with_capacity(members.len());
        let mut members = members.into_iter().peekable();
        let works_by_cluster = self.works.chunk_by(|(a, _), (b, _)| a.namespace == b.namespace);
        let mut works_by_cluster = works_by_cluster.map(|works| (&*works[0].0.namespace, works)).peekable();
        while let Some(name) = members
            .peek()
            .map(|member| member.0)
            .into_iter()
            .chain(works_by_cluster.peek().map(|cluster| cluster.0))
            .min()
        {
            let selected_by = members.next_if(|member| member.0 == name).map(|member| member.1);
            let works =
                works_by_cluster.next_if(|cluster| cluster.0 == name).map_or(&[][..], |cluster| cluster.1);
            let current_work = works.iter().find(|(_, work)| !work.terminating);
            let desired_hash = desired.content_hash(name);
            let up_to_date = current_work.map(|(_, work)| &**work).filter(|work| {
                work.revision == desired.id
                    && (selected_by.is_none() || desired_hash == Ok(&*work.content_hash))
            });
            target_clusters.push(TargetCluster {
                name,
                availability: self.availability.of(name),
                selected_by,
                works,
                current_work,
                desired_hash,
                up_to_date,
            });
        }
        target_clusters
    }

    /// What the decision's writes take their content from.
    pub(crate) fn desired_state(&self) -> DesiredState<'_> {
        DesiredState {
            key: &self.key,
            replica_set: &self.replica_set,
            delivery: self.delivery,
            revision: self.desired.as_deref().map_err(String::as_str),
            last_good: self.last_good.as_deref(),
        }
    }

    /// The first dependency that the cluster does not run successfully.
    pub(crate) fn unmet_dependency_on(&self, cluster: &str) -> Option<&DependencyStatus> {
        self.dependencies
            .iter()
            .find(|dependency| dependency.succeeded_on.as_ref().is_none_or(|met| !met.contains(cluster)))
    }
}

/// The position of a cluster in [`Snapshot::target_clusters`].
pub(crate) fn position_of(target_clusters: &[TargetCluster<'_>], cluster: &str) -> Option<usize> {
    target_clusters.binary_search_by_key(&cluster, |target| target.name).ok()
}
