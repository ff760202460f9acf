//! Reads from the API server, where acting on a stale cache would do harm.

use std::sync::Arc;

use anyhow::Context;
use foldhash::HashSet;
use futures::future::try_join_all;
use kube::{Client, ResourceExt};
use serde::Deserialize;
use serde_json::Value;
use windrose_api::cluster::{
    ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, PLACEMENT_LABEL, Placement,
    PlacementDecision,
};
use windrose_controller::{Key, Objects, WatchEvent};
use windrose_hub_cache::ClusterSets;

use crate::cached_placement::{CachedPlacement, RawPlacement};
use crate::cluster::Cluster;
use crate::decisions::{StoredDecision, StoredDecisions};
use crate::filter::{ClusterSetScope, SchedulingSnapshot};

/// For more clusters than this, one list is cheaper than reading each.
const MAX_SINGLE_READS: usize = 32;

/// Uncached reads of the objects that scheduling depends on.
pub(crate) struct LiveReader {
    placements: Objects,
    decisions: Objects,
    clusters: Objects,
    cluster_sets: Objects,
    bindings: Objects,
}

impl LiveReader {
    pub(crate) fn new(client: &Client) -> Self {
        Self {
            placements: Objects::of::<Placement>(client),
            decisions: Objects::of::<PlacementDecision>(client),
            clusters: Objects::of::<ManagedCluster>(client),
            cluster_sets: Objects::of::<ManagedClusterSet>(client),
            bindings: Objects::of::<ManagedClusterSetBinding>(client),
        }
    }

    pub(crate) async fn is_current(&self, placement: &CachedPlacement) -> anyhow::Result<bool> {
        let live: Option<RawPlacement> =
            self.placements.get(&placement.key).await.context("reading the placement")?;
        Ok(live.is_some_and(|live| live.metadata.resource_version.as_ref() == Some(&placement.version)))
    }

    /// The PlacementDecisions that carry the placement's label, and those of `cached` that have lost it.
    pub(crate) async fn decisions(
        &self,
        placement_key: &Key,
        cached: &StoredDecisions,
    ) -> anyhow::Result<StoredDecisions> {
        let selector = format!("{PLACEMENT_LABEL}={}", placement_key.name);
        let mut decisions: Vec<StoredDecision> = self
            .decisions
            .list(&placement_key.namespace, &selector)
            .await
            .context("listing the decisions")?;
        for name in cached.keys() {
            if !decisions.iter().any(|decision| decision.name == *name) {
                let key = Key::new(placement_key.namespace.clone(), name.clone());
                decisions.extend(self.decisions.get(&key).await.context("reading a decision")?);
            }
        }
        decisions.retain(|decision| decision.placement == placement_key.name);
        Ok(decisions.into_iter().map(|decision| (decision.name.clone(), Arc::new(decision))).collect())
    }

    /// Whether all of `rejected` are rejected by the hub's present clusters, cluster sets and bindings too.
    ///
    /// Watches do not keep step with each other. If someone relabels clusters and then edits the
    /// placement to match, the edit can arrive first, and would take their workloads away.
    pub(crate) async fn confirms_rejection(
        &self,
        cached: &SchedulingSnapshot,
        rejected: &HashSet<&str>,
    ) -> anyhow::Result<bool> {
        if rejected.is_empty() {
            return Ok(true);
        }
        let (scope, mut clusters) = tokio::try_join!(self.scope(&cached.placement), self.clusters(rejected))?;
        for cluster in &mut clusters {
            cluster.scores =
                cached.clusters.named(&cluster.name).map(|known| known.scores.clone()).unwrap_or_default();
        }
        let live = SchedulingSnapshot {
            placement: cached.placement.clone(),
            scope,
            clusters: clusters.into(),
            decided: cached.decided.clone(),
            deselected: cached.deselected.clone(),
            now: cached.now,
        };
        let filtered = Arc::new(live).spawn_filter(SchedulingSnapshot::filter_each, Arc::default()).await?;
        Ok(filtered.is_ok_and(|filtered| filtered.rejections.iter().all(Option::is_some)))
    }

    async fn scope(&self, placement: &CachedPlacement) -> anyhow::Result<ClusterSetScope> {
        let mut cluster_sets = ClusterSets::default();
        let bindings = self.bindings.list::<ManagedClusterSetBinding>(&placement.key.namespace, "").await;
        let mut bindings = bindings.context("listing the bindings")?;
        bindings.retain(|binding| placement.spec.allows_cluster_set(&binding.spec.cluster_set));
        for binding in bindings {
            let key = Key::new("", binding.spec.cluster_set.as_str());
            if let Some(cluster_set) = self.cluster_sets.get(&key).await.context("reading a cluster set")? {
                cluster_sets.update_cluster_set(WatchEvent::Seen(key, cluster_set));
            }
            cluster_sets.update_binding(WatchEvent::Seen(
                Key::new(placement.key.namespace.clone(), binding.name_any()),
                binding,
            ));
        }
        Ok(ClusterSetScope::new(&cluster_sets, placement))
    }

    /// Leaves out the clusters that cannot be read: the cache has their last known state.
    async fn clusters(&self, names: &HashSet<&str>) -> anyhow::Result<Vec<Cluster>> {
        #[derive(Deserialize)]
        #[serde(from = "Value")]
        struct Readable(Option<Cluster>);

        impl From<Value> for Readable {
            fn from(object: Value) -> Self {
                Self(object.try_into().ok())
            }
        }

        let read: Vec<Readable> = if names.len() > MAX_SINGLE_READS {
            self.clusters.list("", "").await.context("listing the clusters")?
        } else {
            let keys: Vec<_> = names.iter().map(|&name| Key::new("", name)).collect();
            let found = try_join_all(keys.iter().map(|key| self.clusters.get(key))).await;
            found.context("reading a cluster")?.into_iter().flatten().collect()
        };
        Ok(read
            .into_iter()
            .filter_map(|readable| readable.0)
            .filter(|cluster| names.contains(&*cluster.name))
            .collect())
    }
}
