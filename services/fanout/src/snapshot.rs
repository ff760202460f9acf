//! All that the decision for one replica set rests on.

use std::collections::HashSet;
use std::sync::Arc;

use windrose_api::work::{DeliveryMode, RevisionRecord};
use windrose_controller::Key;
use windrose_hub_cache::{ReplicaSet, Targets, Work};
use windrose_rollout::{Group, Progress};

use crate::clusters::{ClusterState, ClusterStates};
use crate::decide::Write;
use crate::serving::Serving;

#[derive(Clone, Debug)]
pub(crate) struct Snapshot {
    pub key: Key,
    pub set: Arc<ReplicaSet>,
    pub targets: Targets,
    pub clusters: ClusterStates,
    /// Where new works go.
    pub delivery: DeliveryMode,
    /// By cluster and then by name.
    pub works: Vec<(Key, Arc<Work>)>,
    /// What the clusters should run, or why that cannot be said.
    pub serving: Result<Arc<Serving>, String>,
    /// The last good revision, if that is another and a selected cluster has no work.
    pub last_good: Option<Arc<Serving>>,
    /// The spec's revision, if it is in the archive and not yet in the history.
    pub archived: Option<RevisionRecord>,
    pub prerequisites: Vec<Prerequisite>,
    /// Like `a -> b -> a`, if the set depends on itself.
    pub cycle: Option<String>,
}

/// A replica set that this one depends on.
#[derive(Clone, Debug)]
pub(crate) struct Prerequisite {
    pub name: Arc<str>,
    /// The clusters that run it successfully. `None` if it does not exist.
    pub met_on: Option<HashSet<Arc<str>>>,
}

/// A cluster that is selected, or has a work, or both.
pub(crate) struct Site<'a> {
    pub name: &'a str,
    pub state: ClusterState,
    /// The position of the placement that paces it, and its group there.
    pub pacer: Option<(usize, &'a Group)>,
    pub works: &'a [(Key, Arc<Work>)],
    /// The work that counts: the first by name that is not being deleted. The choice rests on nothing
    /// that changes, so two replicas cannot delete one duplicate each.
    pub kept: Option<&'a (Key, Arc<Work>)>,
    /// The hash of the spec that its work should have, or why it can have none.
    pub wanted: Result<&'a str, &'a str>,
    /// The kept work, if it is as it should be.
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
    /// By name. Selections and works are sorted already, so this is one walk with no look-up in them.
    pub(crate) fn sites<'a>(&'a self, serving: &'a Serving) -> Vec<Site<'a>> {
        let members = self.targets.0.iter().enumerate().flat_map(|(position, selection)| {
            selection.members.iter().map(move |(name, group)| (&**name, (position, group)))
        });
        let mut members: Vec<_> = members.collect();
        if self.targets.0.len() > 1 {
            members.sort_by_key(|&(name, _)| name);
            members.dedup_by_key(|&mut (name, _)| name);
        }
        let mut sites = Vec::with_capacity(members.len());
        let mut members = members.into_iter().peekable();
        let holdings = self.works.chunk_by(|(a, _), (b, _)| a.namespace == b.namespace);
        let mut holdings = holdings.map(|works| (&*works[0].0.namespace, works)).peekable();
        while let Some(name) =
            members.peek().map(|it| it.0).into_iter().chain(holdings.peek().map(|it| it.0)).min()
        {
            let pacer = members.next_if(|it| it.0 == name).map(|it| it.1);
            let works = holdings.next_if(|it| it.0 == name).map_or(&[][..], |it| it.1);
            let kept = works.iter().find(|(_, work)| !work.terminating);
            let wanted = serving.content(name);
            let current = kept.map(|(_, work)| &**work).filter(|work| {
                work.revision == serving.id && (pacer.is_none() || wanted == Ok(&*work.content))
            });
            sites.push(Site { name, state: self.clusters.of(name), pacer, works, kept, wanted, current });
        }
        sites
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
        self.prerequisites.iter().find(|it| it.met_on.as_ref().is_none_or(|met| !met.contains(cluster)))
    }
}

/// The position of a cluster among [`Snapshot::sites`].
pub(crate) fn locate(sites: &[Site<'_>], cluster: &str) -> Option<usize> {
    sites.binary_search_by_key(&cluster, |site| site.name).ok()
}
