//! The first stage of scheduling: filters out the clusters that a placement may not select.

use std::sync::Arc;

use foldhash::HashSet;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::task::JoinError;
use windrose_hub_cache::{ClusterSetRule, ClusterSets};

use crate::cached_placement::CachedPlacement;
use crate::cluster::{Cluster, ClusterName, Clusters};
use crate::decisions::DecidedClusters;
use crate::policy::{CelCache, Misconfiguration, SchedulingPolicy};

/// Everything that one reconcile over a placement reads, apart from the decisions of others.
#[derive(Debug)]
pub(crate) struct SchedulingSnapshot {
    pub placement: Arc<CachedPlacement>,
    pub scope: ClusterSetScope,
    pub clusters: Clusters,
    /// The clusters that count as selected already.
    pub decided: DecidedClusters,
    /// The clusters that were removed from the decisions lately.
    pub deselected: Arc<HashSet<ClusterName>>,
    pub now: Timestamp,
}

/// The cluster sets that a placement chooses from.
#[derive(Debug)]
pub(crate) struct ClusterSetScope {
    pub has_bindings: bool,
    pub cluster_sets: Vec<(Arc<str>, ClusterSetRule)>,
}

impl ClusterSetScope {
    pub(crate) fn new(cluster_sets: &ClusterSets, placement: &CachedPlacement) -> Self {
        Self {
            has_bindings: cluster_sets.bound_to(&placement.key.namespace).next().is_some(),
            cluster_sets: cluster_sets_of(cluster_sets, placement)
                .map(|(name, rule)| (name.clone(), rule.clone()))
                .collect(),
        }
    }

    pub(crate) fn contains(&self, cluster: &Cluster) -> bool {
        self.cluster_sets.iter().any(|(_, rule)| is_member(rule, cluster))
    }

    /// A cluster set whose members are unknown must not be treated as empty.
    pub(crate) fn check(&self) -> Result<(), Misconfiguration> {
        self.cluster_sets.iter().try_for_each(|(name, rule)| match rule {
            ClusterSetRule::Invalid(why) => {
                Err(Misconfiguration::new("ClusterSet", format!("ManagedClusterSet {name}"), why))
            }
            _ => Ok(()),
        })
    }
}

/// The cluster sets that are bound to the placement's namespace, limited to `spec.clusterSets` if that names any.
pub(crate) fn cluster_sets_of<'a>(
    cluster_sets: &'a ClusterSets,
    placement: &'a CachedPlacement,
) -> impl Iterator<Item = (&'a Arc<str>, &'a ClusterSetRule)> {
    cluster_sets
        .bound_to(&placement.key.namespace)
        .filter(|(name, _)| placement.spec.allows_cluster_set(name))
}

pub(crate) fn is_member(rule: &ClusterSetRule, cluster: &Cluster) -> bool {
    rule.contains(|key| cluster.labels.get(key))
}

/// Why a cluster was filtered out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rejection {
    Unreadable,
    OutOfScope,
    Terminating,
    NeverAccepted,
    Predicates,
    /// The position of the taint among the cluster's.
    Taint(usize),
}

/// Which clusters passed the filters, and why the others did not.
#[derive(Debug)]
pub(crate) struct FilterResult {
    /// One for each cluster of the snapshot.
    pub rejections: Vec<Option<Rejection>>,
    /// When the first toleration runs out.
    pub recheck: Timestamp,
}

impl SchedulingSnapshot {
    pub(crate) fn policy(&self) -> Result<&SchedulingPolicy, Misconfiguration> {
        self.placement.spec.policy.as_ref().map_err(Misconfiguration::clone)
    }

    pub(crate) fn has_candidates(&self) -> bool {
        self.clusters.iter().any(|cluster| cluster.is_candidate() && self.scope.contains(cluster))
    }

    /// With CEL this can take seconds.
    pub(crate) fn filter(&self, cel_cache: &mut CelCache) -> Result<FilterResult, Misconfiguration> {
        let predicates = &self.policy()?.predicates;
        let filtered = self.filter_each(cel_cache)?;
        let results = self.clusters.iter().zip(&filtered.rejections);
        let candidates = results.filter_map(|(cluster, rejection)| match rejection {
            Some(Rejection::Predicates) => Some((cluster, self.decided.contains(&cluster.name))),
            Some(Rejection::Taint(_)) | None if cluster.document.is_some() => Some((cluster, false)),
            _ => None,
        });
        if predicates.uses_cel() && candidates.clone().any(|(_, is_leaving)| is_leaving) {
            predicates.check_expressions(candidates)?;
        }
        Ok(filtered)
    }

    /// Filters each cluster independently, so it also works on a subset of the fleet.
    pub(crate) fn filter_each(&self, cel_cache: &mut CelCache) -> Result<FilterResult, Misconfiguration> {
        let policy = self.policy()?;
        self.scope.check()?;
        cel_cache.begin_reconcile();
        let mut recheck = Timestamp::MAX;
        let mut rejections = Vec::with_capacity(self.clusters.len());
        for cluster in self.clusters.iter() {
            let decided = || self.decided.contains(&cluster.name);
            rejections.push(if cluster.document.is_none() {
                (!decided()).then_some(Rejection::Unreadable)
            } else if !self.scope.contains(cluster) {
                Some(Rejection::OutOfScope)
            } else if cluster.terminating {
                Some(Rejection::Terminating)
            } else if cluster.never_accepted {
                Some(Rejection::NeverAccepted)
            } else if !policy.predicates.passes(cluster, cel_cache)? {
                Some(Rejection::Predicates)
            } else {
                // With numberOfClusters, an offline cluster would take the place of one that can run the workload.
                let may_return = || policy.wanted.is_none() && self.deselected.contains(&cluster.name);
                let deadlines = cluster.taints.iter().map(|taint| {
                    policy.tolerations.deadline(taint, decided() || (taint.marks_offline() && may_return()))
                });
                let (deadline, taint) = deadlines.zip(0..).min().unwrap_or((Timestamp::MAX, 0));
                if deadline > self.now {
                    recheck = recheck.min(deadline);
                }
                (deadline <= self.now).then_some(Rejection::Taint(taint))
            });
        }
        Ok(FilterResult { rejections, recheck })
    }

    /// Filters on a blocking thread if CEL is involved, so that a costly expression delays no other reconcile.
    pub(crate) async fn spawn_filter(
        self: Arc<Self>,
        filter_fn: fn(&Self, &mut CelCache) -> Result<FilterResult, Misconfiguration>,
        cel_cache: Arc<Mutex<CelCache>>,
    ) -> Result<Result<FilterResult, Misconfiguration>, JoinError> {
        let uses_cel = self.policy().is_ok_and(|policy| policy.predicates.uses_cel());
        let run_filter = move || filter_fn(&self, &mut cel_cache.lock());
        if uses_cel { tokio::task::spawn_blocking(run_filter).await } else { Ok(run_filter()) }
    }

    /// The clusters that passed, by name.
    pub(crate) fn feasible<'a>(&'a self, filtered: &FilterResult) -> impl Iterator<Item = &'a Cluster> {
        let results = self.clusters.iter().zip(&filtered.rejections);
        results.filter(|(_, rejection)| rejection.is_none()).map(|(cluster, _)| cluster)
    }
}
