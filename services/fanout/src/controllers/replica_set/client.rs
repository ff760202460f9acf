//! Live reads of a replica set, and the writes to its metadata and status.

use anyhow::{Context, Result};
use kube::Client;
use kube::api::{ObjectMeta, PartialObjectMeta};
use serde_json::json;
use windrose_api::work::{ManifestWorkReplicaSet, REPLICA_SET_FINALIZER, ReplicaSetStatus};
use windrose_controller::{Key, Objects, Preconditions, Requeue, WriteOutcome};
use windrose_hub_cache::{CachedReplicaSet, Checkpoint, merge_patch};

/// The API client for ManifestWorkReplicaSets. Every write is a compare-and-swap.
pub(super) struct ReplicaSetClient(Objects);

pub(super) fn has_finalizer(replica_set: &CachedReplicaSet) -> bool {
    replica_set.finalizers.iter().any(|finalizer| finalizer == REPLICA_SET_FINALIZER)
}

impl ReplicaSetClient {
    pub(super) fn new(client: &Client) -> Self {
        Self(Objects::of::<ManifestWorkReplicaSet>(client))
    }

    pub(super) async fn live_metadata(&self, key: &Key) -> Result<Option<ObjectMeta>> {
        let live = self.0.get::<PartialObjectMeta>(key).await.context("reading the replica set")?;
        Ok(live.map(|live| live.metadata))
    }

    /// Kubernetes deletes a replica set with its namespace or its CRD, though nobody has asked to delete a workload.
    pub(super) async fn is_deleted_in_bulk(&self, key: &Key) -> Result<bool> {
        self.0
            .are_deleted_in_bulk(&key.namespace)
            .await
            .context("reading the replica set's namespace and CRD")
    }

    pub(super) async fn delete(&self, key: &Key, replica_set: &CachedReplicaSet) -> Result<()> {
        let deleted = self.0.delete(key, &replica_set.uid, None).await;
        deleted.map(drop).with_context(|| format!("deleting the replica set {key}"))
    }

    pub(super) async fn add_finalizer(&self, key: &Key, replica_set: &CachedReplicaSet) -> Result<Requeue> {
        let finalizers = replica_set.finalizers.iter().map(String::as_str).chain([REPLICA_SET_FINALIZER]);
        self.set_finalizers(key, replica_set, finalizers.collect()).await
    }

    pub(super) async fn remove_finalizer(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
    ) -> Result<Requeue> {
        let others =
            replica_set.finalizers.iter().map(String::as_str).filter(|name| *name != REPLICA_SET_FINALIZER);
        self.set_finalizers(key, replica_set, others.collect()).await
    }

    pub(super) async fn record_status(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        status: &ReplicaSetStatus,
    ) -> Result<WriteOutcome> {
        let fields = merge_patch::between(&json!(replica_set.status), &json!(status));
        self.0
            .merge_status(key, replica_set.preconditions(), fields)
            .await
            .context("updating the replica set's status")
    }

    /// Writes the checkpoint annotation for the `status` that was recorded at `resource_version`. A conflict is
    /// ignored, since the change that caused it triggers another reconcile.
    pub(super) async fn save_checkpoint(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        status: &ReplicaSetStatus,
        resource_version: &str,
    ) -> Result<()> {
        let checkpoint = Checkpoint::of(key, &replica_set.uid, status);
        if checkpoint != replica_set.checkpoint {
            let annotations = json!({Checkpoint::ANNOTATION: serde_json::to_string(&checkpoint)?});
            let preconditions = Preconditions { resource_version, ..replica_set.preconditions() };
            let _ =
                self.0.merge(key, preconditions, json!({"metadata": {"annotations": annotations}})).await?;
        }
        Ok(())
    }

    async fn set_finalizers(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        names: Vec<&str>,
    ) -> Result<Requeue> {
        let patch = json!({"metadata": {"finalizers": names}});
        let outcome =
            self.0.merge(key, replica_set.preconditions(), patch).await.context("changing the finalizers")?;
        Ok(if outcome == WriteOutcome::Stale { Requeue::WHEN_CAUGHT_UP } else { Requeue::OnChange })
    }
}
