//! Verifies with live reads what a removal is based on, since each watch can lag behind the others.

use std::collections::HashSet;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use kube::Client;
use kube::api::ObjectMeta;
use windrose_api::cluster::{
    ManagedCluster, PLACEMENT_LABEL, Placement, PlacementDecision, placement_label_value,
};
use windrose_controller::{Key, Objects};
use windrose_hub_cache::{CachedDecision, DecisionConsistency, PlacementState, Selection, Targets};

/// For more clusters than this, one list is cheaper than reading each.
const MAX_SINGLE_READS: usize = 32;

/// Just enough of a ManagedCluster to tell whether it is being deleted.
#[derive(serde::Deserialize)]
struct ClusterMetadata {
    metadata: ObjectMeta,
}

/// Checks a decision that removes a workload from clusters against the API server.
pub struct RemovalVerifier {
    clusters: Objects,
    placements: Objects,
    decisions: Objects,
}

impl RemovalVerifier {
    pub fn new(client: &Client) -> Self {
        Self {
            clusters: Objects::of::<ManagedCluster>(client),
            placements: Objects::of::<Placement>(client),
            decisions: Objects::of::<PlacementDecision>(client),
        }
    }

    /// Whether `placements` still select `targets`, and the `deselected` clusters still exist. Those are the clusters
    /// that are to lose the workload, and that the cache does not show as being deleted.
    pub async fn verify(&self, placements: &[Key], targets: &Targets, deselected: &[&str]) -> Result<bool> {
        for (placement, cached) in placements.iter().zip(&targets.0) {
            if !self.still_selects(placement, cached).await? {
                return Ok(false);
            }
        }
        self.are_present(deselected).await
    }

    /// Whether the API server confirms the `cached` selection. The watches of Placements and PlacementDecisions may
    /// both lag, and then agree on an outdated one.
    async fn still_selects(&self, placement: &Key, cached: &Selection) -> Result<bool> {
        let live: Option<PlacementState> =
            self.placements.get(placement).await.with_context(|| format!("reading Placement {placement}"))?;
        if let DecisionConsistency::Verified(decision_hash) = &cached.consistency {
            return Ok(live == Some(PlacementState::DecisionHash(decision_hash.clone())));
        }
        let selector = format!("{PLACEMENT_LABEL}={}", placement_label_value(&placement.name));
        let decisions: Vec<CachedDecision> = self
            .decisions
            .list(&placement.namespace, &selector)
            .await
            .with_context(|| format!("listing the PlacementDecisions of {placement}"))?;
        Ok(Selection::new(live.as_ref(), &decisions, cached.changed) == *cached)
    }

    /// Whether all the clusters exist, and none is being deleted. A placement drops a cluster that is being deleted,
    /// maybe before this process has seen the deletion. Such a cluster keeps its workloads.
    async fn are_present(&self, clusters: &[&str]) -> Result<bool> {
        let live = if clusters.len() > MAX_SINGLE_READS {
            self.clusters.list_metadata("", "").await.context("listing the ManagedClusters")?
        } else {
            let keys: Vec<_> = clusters.iter().map(|&name| Key::new("", name)).collect();
            let reads = keys.iter().map(|key| self.clusters.get::<ClusterMetadata>(key));
            let found = try_join_all(reads).await.context("reading a ManagedCluster")?;
            found.into_iter().flatten().map(|cluster| cluster.metadata).collect()
        };
        let present = live.iter().filter(|cluster| cluster.deletion_timestamp.is_none());
        let present: HashSet<_> = present.filter_map(|cluster| cluster.name.as_deref()).collect();
        Ok(clusters.iter().all(|name| present.contains(name)))
    }
}
