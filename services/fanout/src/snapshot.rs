//! The input of the decision for one replica set.

use std::collections::HashSet;
use std::sync::Arc;

use windrose_api::work::{DeliveryMode, RevisionRecord};
use windrose_controller::Key;
use windrose_hub_cache::{ReplicaSet, Targets, Work};
use windrose_rollout::{Group, Progress};

use crate::clusters::{ClusterState, ClusterStates};
use crate::decide::Write;
use crate::rendered::Serving;

/// A copy of what the cache holds about one replica set, with its rendered revisions.
#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub key: Key,
    pub set: Arc<ReplicaSet>,
    pub targets: Targets,
    pub clusters: ClusterStates,
    /// Where new works go.
    pub delivery: DeliveryMode,
    /// Sorted by cluster and then by name.
    pub works: Vec<(Key, Arc<Work>)>,
    /// The revision that the clusters should run, or why it cannot be determined.
    pub serving: Result<Arc<Serving>, String>,
    /// The last good revision, if it is not the desired one and a selected cluster has no work.
    pub last_good: Option<Arc<Serving>>,
    /// The spec's revision, if it is in the archive and not yet in the history.
    pub archived: Option<RevisionRecord>,
    pub prerequisites: Vec<Prerequisite>,
    /// Like `a -> b -> a`, if the replica set depends on itself.
    pub cycle: Option<String>,
}

/// The state of one replica set in `dependsOn`.
#[derive(Clone, Debug)]
pub(crate) struct Prerequisite {
    pub name: Arc<str>,
    /// The clusters that run the dependency successfully. `None` if the dependency does not exist.
    pub met_on: Option<HashSet<Arc<str>>>,
}

/// A cluster that is selected, or has a work, or both.
pub(crate) struct Site<'a> {
    pub name: &'a str,
    pub state: ClusterState,
    /// The position of the first placement that selects the cluster, whose strategy applies, and the cluster's decision
    /// group in that placement.
    pub pacer: Option<(usize, &'a Group)>,
    pub works: &'a [(Key, Arc<Work>)],
    /// The work to keep if there are duplicates: the first by name that is not being deleted. The choice depends on
    /// nothing that changes, so two replicas cannot delete one duplicate each.
    pub kept: Option<&'a (Key, Arc<Work>)>,
    /// The hash of the spec that the cluster's work should have, or why no work can be rendered.
    pub wanted: Result<&'a str, &'a str>,
    /// The kept work, if it has the desired revision and spec.
    pub current: Option<&'a Work>,
}

impl Site<'_> {
    /// The last report of a cluster that is offline may no longer hold.
    pub(crate) fn is_healthy(&self) -> bool {
        !self.is_offline()
            && self.kept.is_some_and(|(_, work)| matches!(work.progress, Progress::Succeeded { .. }))
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.state.connectivity.is_offline()
    }
}

impl Snapshot {
    /// The target clusters, sorted by name. Selections and works are sorted already, so this merges them with no
    /// lookups.
    pub(crate) fn sites<'a>(&'a self, desired: &'a Serving) -> Vec<Site<'a>> {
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
        while let Some(name) =
            members.peek().map(|member| member.0).into_iter().chain(works_by_cluster.peek().map(|cluster| cluster.0)).min()
        {
            let selected_by = members.next_if(|member| member.0 == name).map(|member| member.1);
            let works = works_by_cluster.next_if(|cluster| cluster.0 == name).map_or(&[][..], |cluster| cluster.1);
            let kept = works.iter().find(|(_, work)| !work.terminating);
            let desired_hash = desired.content(name);
            let up_to_date = kept.map(|(_, work)| &**work).filter(|work| {
                work.revision == desired.id && (selected_by.is_none() || desired_hash == Ok(&*work.content))
            });
            target_clusters.push(Site { name, state: self.clusters.of(name), pacer: selected_by, works, kept, wanted: desired_hash, current: up_to_date });
        }
        target_clusters
    }

    /// The revision that a write delivers.
    pub(crate) fn serving_of(&self, write: &Write) -> Result<&Arc<Serving>, String> {
        match (write, &self.last_good) {
            (Write::Create { is_last_good: true, .. }, Some(last_good)) => Ok(last_good),
            _ => self.serving.as_ref().map_err(String::clone),
        }
    }

    /// The first dependency that the cluster does not run successfully.
    pub(crate) fn unmet_on(&self, cluster: &str) -> Option<&Prerequisite> {
        self.prerequisites.iter().find(|dependency| dependency.met_on.as_ref().is_none_or(|met| !met.contains(cluster)))
    }
}

/// The position of a cluster in [`Snapshot::target_clusters`].
pub(crate) fn locate(target_clusters: &[Site<'_>], cluster: &str) -> Option<usize> {
    target_clusters.binary_search_by_key(&cluster, |target| target.name).ok()
}
