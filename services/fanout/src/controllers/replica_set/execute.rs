//! Carries out the decision for one replica set: verify removals, record the step in the status, then write the works.

use std::collections::HashSet;

use anyhow::Context;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Instrument;
use windrose_api::work::{
    ManifestWorkReplicaSet, PLACEMENT_ROLLED_OUT, ReplicaSetStatus, RevisionHistoryEntry, RolloutPhase,
};
use windrose_controller::{Events, Key, Requeue, WriteOutcome};
use windrose_hub_cache::{Checkpoint, RevisionArchive};
use windrose_rollout_driver::RemovalVerifier;
use windrose_work_store::WorkStore;

use super::client::ReplicaSetClient;
use super::writes::WriteTracker;
use crate::cache::Cache;
use crate::cache::availability::ClusterPresence;
use crate::decide::snapshot::Snapshot;
use crate::decide::{ReconcileDecision, decide};
use crate::spans;

/// Takes a rollout one step further.
pub(super) struct RolloutExecutor<'a> {
    cache: &'a Mutex<Cache>,
    works: &'a WorkStore,
    archive: &'a RevisionArchive,
    replica_sets: ReplicaSetClient,
    verifier: RemovalVerifier,
    events: Events,
}

impl<'a> RolloutExecutor<'a> {
    pub(super) fn new(
        client: &Client,
        cache: &'a Mutex<Cache>,
        works: &'a WorkStore,
        archive: &'a RevisionArchive,
    ) -> Self {
        Self {
            cache,
            works,
            archive,
            replica_sets: ReplicaSetClient::new(client),
            verifier: RemovalVerifier::new(client),
            events: Events::new(client, "fanout"),
        }
    }

    pub(super) async fn roll_out(&self, snapshot: &Snapshot) -> anyhow::Result<Requeue> {
        let decision = self.decide(snapshot);
        let recheck = decision.recheck;
        let span = spans::of_reconcile(&mut self.cache.lock(), snapshot, &decision);
        let Snapshot { key, replica_set, .. } = snapshot;
        let has_changes = !decision.writes.is_empty()
            || decision.status != replica_set.status
            || Checkpoint::of(key, &replica_set.uid, &replica_set.status) != replica_set.checkpoint;
        if has_changes && !self.apply_decision(snapshot, decision).instrument(span).await? {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        let retry = self.cache.lock().reconcile_state(key).next_retry(Instant::now());
        Ok(retry.sooner(recheck.map_or(Requeue::OnChange, Requeue::at)))
    }

    /// Decides, and leaves out the actions whose write is still expected, or is backing off after a refusal.
    fn decide(&self, snapshot: &Snapshot) -> ReconcileDecision {
        let mut cache = self.cache.lock();
        let mut state = cache.reconcile_states.remove(&snapshot.key).unwrap_or_default();
        let is_bound = |cluster: &str| {
            cache.bound_cluster(&snapshot.key.namespace, cluster).is_some_and(|facts| !facts.terminating)
        };
        let mut decision = decide(snapshot, &state.expectations, is_bound, Timestamp::now());
        let wanted: HashSet<_> = decision.writes.iter().map(|write| &write.work).collect();
        state.expectations.retain(|work| wanted.contains(work));
        let now = Instant::now();
        decision.writes.retain(|write| state.expectations.wait(&write.work, now).is_none());
        state.awaits_binding = decision.awaits_binding;
        cache.reconcile_states.insert(snapshot.key.clone(), state);
        decision
    }

    /// Returns false if the decision turned out to be based on a stale cache.
    async fn apply_decision(&self, snapshot: &Snapshot, decision: ReconcileDecision) -> anyhow::Result<bool> {
        let Snapshot { key, replica_set, .. } = snapshot;
        if decision.concerns_removals(&replica_set.status)
            && !self.verify_removals(snapshot, &decision).await?
        {
            return Ok(false);
        }
        let ReconcileDecision { status, writes, warning, .. } = decision;
        // Even an unchanged status is sent: if the write is accepted, the snapshot has the latest spec.
        let WriteOutcome::Written { resource_version } =
            self.replica_sets.record_status(key, replica_set, &status).await?
        else {
            return Ok(false);
        };
        let tracker = WriteTracker { cache: self.cache, snapshot };
        let (saved, ..) = tokio::join!(
            self.replica_sets.save_checkpoint(key, replica_set, &status, &resource_version),
            self.works.apply(snapshot.desired_state(), writes, &tracker),
            self.emit_event(snapshot, &status, warning),
            self.prune_revisions(snapshot, &status),
        );
        saved.context("saving the checkpoint")?;
        Ok(true)
    }

    async fn verify_removals(
        &self,
        snapshot: &Snapshot,
        decision: &ReconcileDecision,
    ) -> anyhow::Result<bool> {
        let Snapshot { key, replica_set, targets, availability, .. } = snapshot;
        let names = replica_set.placements.iter().map(|placement| placement.name.as_str());
        let placements: Vec<_> = names.map(|name| Key::new(key.namespace.clone(), name)).collect();
        let mut deselected = decision.removals();
        deselected.retain(|cluster| availability.of(cluster).presence == ClusterPresence::Present);
        self.verifier.verify(&placements, targets, &deselected).await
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
        let phase = RolloutPhase::of(new);
        let reason = format!("Rollout{phase}");
        if matches!(phase, RolloutPhase::Complete | RolloutPhase::Paused | RolloutPhase::Waiting) {
            self.events.normal::<ManifestWorkReplicaSet>(key, &replica_set.uid, &reason, &new.message).await;
        } else if let Some(warning) = warning {
            self.events.warning::<ManifestWorkReplicaSet>(key, &replica_set.uid, &reason, &warning).await;
        }
    }
}
