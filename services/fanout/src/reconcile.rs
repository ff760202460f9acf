//! Carries out the decision for one replica set: confirm removals, record the step, then write.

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
    RevisionRecord,
};
use windrose_controller::{Events, Guard, Key, Next, Objects, Outcome};
use windrose_hub_cache::{Checkpoint, ReplicaSet, Work, merge_patch};
use windrose_shards::Store;

use crate::archive::Archive;
use crate::cache::Cache;
use crate::decide::{Decision, decide};
use crate::snapshot::Snapshot;
use crate::spans;
use crate::writer::Writer;

pub(crate) struct Reconciler {
    pub cache: Mutex<Cache>,
    pub sets: Objects,
    pub writer: Writer,
    pub archive: Archive,
    pub store: Store,
    pub clusters: Objects,
    pub placements: Objects,
    pub decisions: Objects,
    events: Events,
}

impl Reconciler {
    /// `home` is the namespace that Windrose runs in.
    pub(crate) fn new(client: &Client, home: &str, delivery: DeliveryMode) -> Self {
        let mut cache = Cache::default();
        cache.delivery = delivery;
        Self {
            cache: Mutex::new(cache),
            store: Store::new(client, home),
            clusters: Objects::of::<ManagedCluster>(client),
            sets: Objects::of::<ManifestWorkReplicaSet>(client),
            writer: Writer::new(client),
            archive: Archive::new(client, home),
            placements: Objects::of::<Placement>(client),
            decisions: Objects::of::<PlacementDecision>(client),
            events: Events::new(client, "fanout"),
        }
    }

    pub(crate) async fn reconcile(&self, key: Key) -> anyhow::Result<Next> {
        // No part's failure holds up another.
        let regranted = self.regrant(&key).await;
        let upkeep = self.keep_pages(&key).await;
        let next = self.advance(&key).await?;
        regranted?;
        Ok(match (next, upkeep?.map_or(Next::Idle, Next::at)) {
            (Next::After(one), Next::After(other)) => Next::After(one.min(other)),
            (Next::Idle, next) | (next, Next::Idle) => next,
        })
    }

    async fn advance(&self, key: &Key) -> anyhow::Result<Next> {
        let set = self.cache.lock().sets.get(key).cloned();
        match set {
            None => self.sweep(key).await,
            Some(set) if set.terminating => self.tear_down(key, &set).await,
            Some(set) if !set.finalizers.iter().any(|it| it == REPLICA_SET_FINALIZER) => {
                let held = set.finalizers.iter().map(String::as_str).chain([REPLICA_SET_FINALIZER]);
                self.set_finalizers(key, &set, held.collect()).await
            }
            Some(set) => match self.lost_status(key, &set).await? {
                Some(status) => self.record(key, &set, &status).await.map(|_| Next::WHEN_CAUGHT_UP),
                None => self.roll_out(&self.prepare(key, set).await?).await,
            },
        }
    }

    /// The status that a new set had in an earlier life: from its annotation, or from the archive if its works show
    /// that it had another uid.
    async fn lost_status(&self, key: &Key, set: &ReplicaSet) -> anyhow::Result<Option<ReplicaSetStatus>> {
        if set.checkpoint.is_some() || set.status.update_revision.is_some() {
            return Ok(set.checkpoint.as_ref().and_then(|checkpoint| checkpoint.restore(key, &set.status)));
        }
        let is_restored = |work: &Work| work.is_restored(&set.uid) && !work.terminating;
        let writer = self
            .cache
            .lock()
            .works
            .of_set(key)
            .find(|(_, work)| is_restored(work))
            .and_then(|(_, work)| work.written_by.clone());
        let Some((uid, _)) = writer else { return Ok(None) };
        let checkpoint = self.archive.load_checkpoint((key, &uid)).await.context("reading the checkpoint")?;
        Ok(checkpoint.and_then(|checkpoint| checkpoint.restore(key, &set.status)))
    }

    pub(crate) async fn set_finalizers(
        &self,
        key: &Key,
        set: &ReplicaSet,
        names: Vec<&str>,
    ) -> anyhow::Result<Next> {
        let patch = json!({"metadata": {"finalizers": names}});
        let outcome = self.sets.merge(key, set.guard(), patch).await.context("changing the finalizers")?;
        Ok(if outcome == Outcome::Stale { Next::WHEN_CAUGHT_UP } else { Next::Idle })
    }

    async fn roll_out(&self, snapshot: &Snapshot) -> anyhow::Result<Next> {
        let decision = self.decide(snapshot);
        let recheck = decision.recheck;
        let span = spans::of_pass(&mut self.cache.lock(), snapshot, &decision);
        let Snapshot { key, set, .. } = snapshot;
        let has_news = !decision.actions.is_empty()
            || decision.status != set.status
            || Checkpoint::of(key, &set.uid, &set.status) != set.checkpoint;
        if has_news && !self.act(snapshot, decision).instrument(span).await? {
            return Ok(Next::WHEN_CAUGHT_UP);
        }
        let repeat = self.cache.lock().ledger(&snapshot.key).next_repeat(Timestamp::now());
        Ok(recheck.into_iter().chain(repeat).min().map_or(Next::Idle, Next::at))
    }

    /// Leaves out the actions that have just been sent, or refused.
    fn decide(&self, snapshot: &Snapshot) -> Decision {
        let now = Timestamp::now();
        let mut cache = self.cache.lock();
        let mut ledger = cache.ledgers.remove(&snapshot.key).unwrap_or_default();
        let is_bound =
            |cluster: &str| cache.facts(&snapshot.key.namespace, cluster).is_some_and(|it| !it.is_leaving);
        let mut decision = decide(snapshot, &ledger, is_bound, now);
        let wanted: HashSet<_> = decision.actions.iter().map(|action| &action.work).collect();
        ledger.retain(|work| wanted.contains(work));
        decision.actions.retain(|action| ledger.is_due(&action.work, now));
        ledger.awaits_binding = decision.awaits_binding;
        cache.ledgers.insert(snapshot.key.clone(), ledger);
        decision
    }

    /// Returns false if the decision turned out to rest on stale facts.
    async fn act(&self, snapshot: &Snapshot, decision: Decision) -> anyhow::Result<bool> {
        if decision.concerns_removals(&snapshot.set.status)
            && !self.confirms(snapshot, &decision.removals()).await?
        {
            return Ok(false);
        }
        let Decision { status, actions, trouble, .. } = decision;
        // Even an unchanged step is sent: being accepted proves that this is the latest spec.
        let Outcome::Written { resource_version } =
            self.record(&snapshot.key, &snapshot.set, &status).await?
        else {
            return Ok(false);
        };
        let (planned, others) = actions.into_iter().partition(|it| it.change.is_planned(snapshot.delivery));
        let (saved, ..) = tokio::join!(
            self.save_checkpoint(snapshot, &status, &resource_version),
            self.carry_out_in_plan(snapshot, planned),
            self.writer.carry_out(&self.cache, snapshot, others),
            self.announce(snapshot, &status, trouble),
            self.prune(snapshot, &status),
        );
        saved.context("saving the checkpoint")?;
        Ok(true)
    }

    async fn record(
        &self,
        key: &Key,
        set: &ReplicaSet,
        status: &ReplicaSetStatus,
    ) -> anyhow::Result<Outcome> {
        let fields = merge_patch::between(&json!(set.status), &json!(status));
        self.sets.merge_status(key, set.guard(), fields).await.context("recording the step")
    }

    /// If the replica set has changed since `resource_version`, that change brings it back here.
    async fn save_checkpoint(
        &self,
        Snapshot { key, set, .. }: &Snapshot,
        status: &ReplicaSetStatus,
        resource_version: &str,
    ) -> anyhow::Result<()> {
        let checkpoint = Checkpoint::of(key, &set.uid, status);
        if checkpoint != set.checkpoint {
            let annotations = json!({Checkpoint::ANNOTATION: serde_json::to_string(&checkpoint)?});
            let guard = Guard { resource_version, ..set.guard() };
            let _ = self.sets.merge(key, guard, json!({"metadata": {"annotations": annotations}})).await?;
        }
        Ok(())
    }

    /// Deletes the revisions that the recorded history has dropped. The next time makes up for a failure.
    async fn prune(&self, Snapshot { key, set, .. }: &Snapshot, status: &ReplicaSetStatus) {
        let is_kept = |old: &RevisionRecord| {
            status.history.iter().any(|new| new.number == old.number && new.stored_under == old.stored_under)
        };
        if !set.status.history.iter().all(is_kept)
            && let Err(error) =
                self.archive.prune((key, &set.uid), &set.status.history, &status.history).await
        {
            tracing::warn!(set = %key, %error, "cannot delete old revisions");
        }
    }

    async fn announce(
        &self,
        Snapshot { key, set, .. }: &Snapshot,
        status: &ReplicaSetStatus,
        trouble: Option<String>,
    ) {
        let old = set.status.conditions.get(PLACEMENT_ROLLED_OUT);
        let Some(new) = status.conditions.get(PLACEMENT_ROLLED_OUT).filter(|&new| Some(new) != old) else {
            return;
        };
        let reason = format!("Rollout{}", new.reason);
        if [COMPLETE, PAUSED, WAITING].contains(&new.reason.as_str()) {
            self.events.normal::<ManifestWorkReplicaSet>(key, &set.uid, &reason, &new.message).await;
        } else if let Some(trouble) = trouble {
            self.events.warning::<ManifestWorkReplicaSet>(key, &set.uid, &reason, &trouble).await;
        }
    }
}
