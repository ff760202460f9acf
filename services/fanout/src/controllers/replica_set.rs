//! Applies the decision for one replica set: verify removals, record the step in the status, then write the works.

mod confirm;
mod prepare;
mod regrant;
mod teardown;

use std::collections::HashSet;

use anyhow::Context;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tracing::Instrument;
use windrose_api::cluster::{ManagedCluster, Placement, PlacementDecision};
use windrose_api::work::rollout_reason::{COMPLETE, PAUSED, WAITING};
use windrose_api::work::{
    DeliveryMode, ManifestWorkReplicaSet, PLACEMENT_ROLLED_OUT, REPLICA_SET_FINALIZER, ReplicaSetStatus,
    RevisionHistoryEntry,
};
use windrose_controller::{Events, Key, Objects, Preconditions, Requeue, WriteOutcome};
use windrose_hub_cache::{CachedReplicaSet, CachedWork, Checkpoint, merge_patch};
use windrose_shards::ShardStore;

use crate::archive::RevisionArchive;
use crate::cache::Cache;
use crate::decide::{ReconcileDecision, decide};
use crate::decide::snapshot::Snapshot;
use crate::spans;
use crate::writer::WorkWriter;

/// Reconciles ManifestWorkReplicaSets. It holds the cache and the API clients, which the gRPC service uses too.
pub(crate) struct Reconciler {
    pub cache: Mutex<Cache>,
    pub replica_sets: Objects,
    pub writer: WorkWriter,
    pub archive: RevisionArchive,
    pub store: ShardStore,
    pub clusters: Objects,
    pub placements: Objects,
    pub decisions: Objects,
    events: Events,
}

impl Reconciler {
    /// `namespace` is the one that Windrose runs in.
    pub(crate) fn new(client: &Client, namespace: &str, delivery: DeliveryMode) -> Self {
        let mut cache = Cache::default();
        cache.delivery = delivery;
        Self {
            cache: Mutex::new(cache),
            store: ShardStore::new(client, namespace),
            clusters: Objects::of::<ManagedCluster>(client),
            replica_sets: Objects::of::<ManifestWorkReplicaSet>(client),
            writer: WorkWriter::new(client),
            archive: RevisionArchive::new(client, namespace),
            placements: Objects::of::<Placement>(client),
            decisions: Objects::of::<PlacementDecision>(client),
            events: Events::new(client, "fanout"),
        }
    }

    pub(crate) async fn reconcile(&self, key: Key) -> anyhow::Result<Requeue> {
        // A failure in one of these three steps does not skip the others.
        let grants_updated = self.update_grants(&key).await;
        let maintained = self.maintain_shards(&key).await;
        let requeue = self.reconcile_rollout(&key).await?;
        grants_updated?;
        Ok(match (requeue, maintained?.map_or(Requeue::OnChange, Requeue::at)) {
            (Requeue::After(one), Requeue::After(other)) => Requeue::After(one.min(other)),
            (Requeue::OnChange, requeue) | (requeue, Requeue::OnChange) => requeue,
        })
    }

    async fn reconcile_rollout(&self, key: &Key) -> anyhow::Result<Requeue> {
        let replica_set = self.cache.lock().replica_sets.get(key).cloned();
        match replica_set {
            None => self.clean_up_after_deletion(key).await,
            Some(replica_set) if replica_set.terminating => self.tear_down(key, &replica_set).await,
            Some(replica_set)
                if !replica_set.finalizers.iter().any(|finalizer| finalizer == REPLICA_SET_FINALIZER) =>
            {
                let finalizers =
                    replica_set.finalizers.iter().map(String::as_str).chain([REPLICA_SET_FINALIZER]);
                self.set_finalizers(key, &replica_set, finalizers.collect()).await
            }
            Some(replica_set) => match self.status_to_restore(key, &replica_set).await? {
                Some(status) => {
                    self.record_status(key, &replica_set, &status).await.map(|_| Requeue::WHEN_CAUGHT_UP)
                }
                None => self.roll_out(&self.take_snapshot(key, replica_set).await?).await,
            },
        }
    }

    /// The status that a restored replica set had before it was recreated. It comes from the checkpoint annotation, or
    /// from the archive if the works show that the replica set had another uid.
    async fn status_to_restore(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
    ) -> anyhow::Result<Option<ReplicaSetStatus>> {
        if replica_set.checkpoint.is_some() || replica_set.status.update_revision.is_some() {
            return Ok(replica_set
                .checkpoint
                .as_ref()
                .and_then(|checkpoint| checkpoint.restore(key, &replica_set.status)));
        }
        let is_restored = |work: &CachedWork| work.is_restored(&replica_set.uid) && !work.terminating;
        let writer = self
            .cache
            .lock()
            .works
            .of_replica_set(key)
            .find(|(_, work)| is_restored(work))
            .and_then(|(_, work)| work.written_by.clone());
        let Some((uid, _)) = writer else { return Ok(None) };
        let checkpoint = self.archive.load_checkpoint((key, &uid)).await.context("reading the checkpoint")?;
        Ok(checkpoint.and_then(|checkpoint| checkpoint.restore(key, &replica_set.status)))
    }

    pub(crate) async fn set_finalizers(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        names: Vec<&str>,
    ) -> anyhow::Result<Requeue> {
        let patch = json!({"metadata": {"finalizers": names}});
        let outcome = self
            .replica_sets
            .merge(key, replica_set.preconditions(), patch)
            .await
            .context("changing the finalizers")?;
        Ok(if outcome == WriteOutcome::Stale { Requeue::WHEN_CAUGHT_UP } else { Requeue::OnChange })
    }

    async fn roll_out(&self, snapshot: &Snapshot) -> anyhow::Result<Requeue> {
        let decision = self.decide(snapshot);
        let recheck = decision.recheck;
        let span = spans::of_reconcile(&mut self.cache.lock(), snapshot, &decision);
        let Snapshot { key, replica_set, .. } = snapshot;
        let has_changes = !decision.actions.is_empty()
            || decision.status != replica_set.status
            || Checkpoint::of(key, &replica_set.uid, &replica_set.status) != replica_set.checkpoint;
        if has_changes && !self.apply_decision(snapshot, decision).instrument(span).await? {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        let retry_at = self.cache.lock().reconcile_state(&snapshot.key).next_retry(Timestamp::now());
        Ok(recheck.into_iter().chain(retry_at).min().map_or(Requeue::OnChange, Requeue::at))
    }

    /// Decides, and leaves out the actions whose write is still expected, or is backing off after a refusal.
    fn decide(&self, snapshot: &Snapshot) -> ReconcileDecision {
        let now = Timestamp::now();
        let mut cache = self.cache.lock();
        let mut state = cache.reconcile_states.remove(&snapshot.key).unwrap_or_default();
        let is_bound = |cluster: &str| {
            cache.bound_cluster(&snapshot.key.namespace, cluster).is_some_and(|facts| !facts.terminating)
        };
        let mut decision = decide(snapshot, &state, is_bound, now);
        let wanted: HashSet<_> = decision.actions.iter().map(|action| &action.work).collect();
        state.retain(|work| wanted.contains(work));
        decision.actions.retain(|action| state.is_due(&action.work, now));
        state.awaits_binding = decision.awaits_binding;
        cache.reconcile_states.insert(snapshot.key.clone(), state);
        decision
    }

    /// Returns false if the decision turned out to be based on a stale cache.
    async fn apply_decision(&self, snapshot: &Snapshot, decision: ReconcileDecision) -> anyhow::Result<bool> {
        if decision.concerns_removals(&snapshot.replica_set.status)
            && !self.verify_removals(snapshot, &decision.removals()).await?
        {
            return Ok(false);
        }
        let ReconcileDecision { status, actions, warning, .. } = decision;
        // Even an unchanged status is sent: if the write is accepted, the snapshot has the latest spec.
        let WriteOutcome::Written { resource_version } =
            self.record_status(&snapshot.key, &snapshot.replica_set, &status).await?
        else {
            return Ok(false);
        };
        let (planned, others) =
            actions.into_iter().partition(|action| action.change.is_planned(snapshot.delivery));
        let (saved, ..) = tokio::join!(
            self.save_checkpoint(snapshot, &status, &resource_version),
            self.apply_to_plan_shards(snapshot, planned),
            self.writer.apply(&self.cache, snapshot, others),
            self.emit_event(snapshot, &status, warning),
            self.prune_revisions(snapshot, &status),
        );
        saved.context("saving the checkpoint")?;
        Ok(true)
    }

    async fn record_status(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        status: &ReplicaSetStatus,
    ) -> anyhow::Result<WriteOutcome> {
        let fields = merge_patch::between(&json!(replica_set.status), &json!(status));
        self.replica_sets
            .merge_status(key, replica_set.preconditions(), fields)
            .await
            .context("updating the replica set's status")
    }

    /// Writes the checkpoint annotation. A conflict is ignored, since the change that caused it triggers another
    /// reconcile.
    async fn save_checkpoint(
        &self,
        Snapshot { key, replica_set, .. }: &Snapshot,
        status: &ReplicaSetStatus,
        resource_version: &str,
    ) -> anyhow::Result<()> {
        let checkpoint = Checkpoint::of(key, &replica_set.uid, status);
        if checkpoint != replica_set.checkpoint {
            let annotations = json!({Checkpoint::ANNOTATION: serde_json::to_string(&checkpoint)?});
            let preconditions = Preconditions { resource_version, ..replica_set.preconditions() };
            let _ = self
                .replica_sets
                .merge(key, preconditions, json!({"metadata": {"annotations": annotations}}))
                .await?;
        }
        Ok(())
    }

    /// Deletes the revisions that have left the recorded history. After a failure, the next prune deletes them.
    async fn prune_revisions(&self, Snapshot { key, replica_set, .. }: &Snapshot, status: &ReplicaSetStatus) {
        let is_kept = |old: &RevisionHistoryEntry| {
            status.history.iter().any(|new| new.number == old.number && new.stored_under == old.stored_under)
        };
        if !replica_set.status.history.iter().all(is_kept)
            && let Err(error) = self
                .archive
                .prune((key, &replica_set.uid), &replica_set.status.history, &status.history)
                .await
        {
            tracing::warn!(set = %key, %error, "cannot delete old revisions");
        }
    }

    async fn emit_event(
        &self,
        Snapshot { key, replica_set, .. }: &Snapshot,
        status: &ReplicaSetStatus,
        warning: Option<String>,
    ) {
        let old = replica_set.status.conditions.get(PLACEMENT_ROLLED_OUT);
        let Some(new) = status.conditions.get(PLACEMENT_ROLLED_OUT).filter(|&new| Some(new) != old) else {
            return;
        };
        let reason = format!("Rollout{}", new.reason);
        if [COMPLETE, PAUSED, WAITING].contains(&new.reason.as_str()) {
            self.events.normal::<ManifestWorkReplicaSet>(key, &replica_set.uid, &reason, &new.message).await;
        } else if let Some(warning) = warning {
            self.events.warning::<ManifestWorkReplicaSet>(key, &replica_set.uid, &reason, &warning).await;
        }
    }
}
