//! Verifies with live reads what a removal is based on, since each watch can lag behind the others.

use std::collections::HashMap;

use anyhow::Context;
use futures::future::try_join_all;
use kube::Client;
use kube::api::ObjectMeta;
use windrose_api::cluster::{ManagedCluster, PLACEMENT_LABEL, Placement, PlacementDecision};
use windrose_controller::{Key, Objects};
use windrose_hub_cache::{CachedDecision, DecisionConsistency, PlacementState, Selection};

use crate::cache::availability::ClusterPresence;
use crate::decide::snapshot::Snapshot;

/// For more clusters than this, one list is cheaper than reading each.
const MAX_SINGLE_READS: usize = 32;

/// Just enough of a ManagedCluster to tell whether it is being deleted.
#[derive(serde::Deserialize)]
struct ClusterMetadata {
    metadata: ObjectMeta,
}

/// Checks a decision that removes works against the API server.
pub(super) struct RemovalVerifier {
    clusters: Objects,
    placements: Objects,
    decisions: Objects,
}

impl RemovalVerifier {
    pub(super) fn new(client: &Client) -> Self {
        Self {
            clusters: Objects::of::<ManagedCluster>(client),
            placements: Objects::of::<Placement>(client),
            decisions: Objects::of::<PlacementDecision>(client),
        }
    }

    /// Whether the snapshot's selections still hold, and the `clusters` that are to lose a work have not been deleted
    /// since.
    pub(super) async fn verify_removals(
        &self,
        snapshot: &Snapshot,
        clusters: &[&str],
    ) -> anyhow::Result<bool> {
        Ok(self.is_selection_live(snapshot).await? && self.are_still_present(snapshot, clusters).await?)
    }

    /// Whether a live read of each placement agrees with its cached selection. The watches of Placements and
    /// PlacementDecisions may both lag, and then agree with each other on an outdated selection.
    async fn is_selection_live(
        &self,
        Snapshot { key, replica_set, targets, .. }: &Snapshot,
    ) -> anyhow::Result<bool> {
        for (placement, cached) in replica_set.placements.iter().zip(&targets.0) {
            let name = Key::new(key.namespace.clone(), placement.name.as_str());
            let live: Option<PlacementState> =
                self.placements.get(&name).await.context("reading the placement")?;
            let agrees = if let DecisionConsistency::Verified(digest) = &cached.consistency {
                live == Some(PlacementState::Digest(digest.clone()))
            } else {
                let selector = format!("{PLACEMENT_LABEL}={}", placement.label);
                let decisions: Vec<CachedDecision> = self
                    .decisions
                    .list(&key.namespace, &selector)
                    .await
                    .context("listing the PlacementDecisions")?;
                Selection::new(live.as_ref(), &decisions, cached.changed) == **cached
            };
            if !agrees {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a live read finds none of the clusters deleted since the snapshot. A placement drops a cluster that is
    /// being deleted, maybe before this process has seen the deletion.
    async fn are_still_present(&self, snapshot: &Snapshot, clusters: &[&str]) -> anyhow::Result<bool> {
        let was_present = |name: &&&str| snapshot.availability.of(name).presence == ClusterPresence::Present;
        let keys: Vec<_> = clusters.iter().filter(was_present).map(|&name| Key::new("", name)).collect();
        let live = if keys.len() > MAX_SINGLE_READS {
            self.clusters.list_metadata("", "").await.context("listing the clusters")?
        } else {
            let found = try_join_all(keys.iter().map(|key| self.clusters.get::<ClusterMetadata>(key))).await;
            found
                .context("reading a cluster")?
                .into_iter()
                .flatten()
                .map(|cluster| cluster.metadata)
                .collect()
        };
        let live: HashMap<_, _> = live.iter().map(|meta| (Key::of(meta), meta)).collect();
        Ok(keys.iter().all(|key| live.get(key).is_some_and(|meta| meta.deletion_timestamp.is_none())))
    }
}
