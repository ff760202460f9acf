//! Carries out the decision for one replica set: record the step, confirm removals, then write.

use std::collections::HashSet;

use anyhow::Context;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tracing::Instrument;
use windrose_api::cluster::{ManagedCluster, PLACEMENT_LABEL, Placement, PlacementDecision};
use windrose_api::work::rollout_reason::{COMPLETE, PAUSED, WAITING};
use windrose_api::work::{
    DeliveryMode, ManifestWorkReplicaSet, PLACEMENT_ROLLED_OUT, REPLICA_SET_FINALIZER, ReplicaSetStatus,
};
use windrose_controller::{Events, Key, Next, Objects, Outcome};
use windrose_fleet::{Page, PlacementState, ReplicaSet, Selection, Soundness};
use windrose_plan::Store;

use crate::archive::Archive;
use crate::cache::Cache;
use crate::decide::{Action, Decision, Write, decide};
use crate::snapshot::Snapshot;
use crate::writer::Writer;
use crate::{merge_patch, spans};

pub(crate) struct Reconciler {
    pub cache: Mutex<Cache>,
    pub sets: Objects,
    pub writer: Writer,
    pub archive: Archive,
    pub store: Store,
    pub clusters: Objects,
    placements: Objects,
    pages: Objects,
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
            pages: Objects::of::<PlacementDecision>(client),
            events: Events::new(client, "fanout"),
        }
    }

    pub(crate) async fn reconcile(&self, key: Key) -> anyhow::Result<Next> {
        // Neither part's failure holds up the other.
        let (upkeep, next) = (self.keep_pages(&key).await, self.advance(&key).await?);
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
            Some(set) => self.roll_out(&self.prepare(key, set).await?).await,
        }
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
        let has_news = !decision.actions.is_empty() || decision.status != snapshot.set.status;
        if has_news && !self.act(snapshot, decision).instrument(span).await? {
            return Ok(Next::WHEN_CAUGHT_UP);
        }
        let repeat = self.cache.lock().ledger(&snapshot.key).next_repeat(Timestamp::now());
        Ok(recheck.into_iter().chain(repeat).min().map_or(Next::Idle, Next::at))
    }

    /// Leaves out the actions that have just been sent, or refused.
    fn decide(&self, snapshot: &Snapshot) -> Decision {
        let (now, mut cache) = (Timestamp::now(), self.cache.lock());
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
        let Decision { status, mut actions, trouble, .. } = decision;
        // Even an unchanged step is sent: being accepted proves that this is the latest spec.
        if self.record(snapshot, &status).await? == Outcome::Stale {
            return Ok(false);
        }
        let is_removal = |action: &Action| matches!(action.change, Write::Delete { .. });
        let confirmed = !actions.iter().any(is_removal) || self.is_selection_live(snapshot).await?;
        actions.retain(|action| confirmed || !is_removal(action));
        let (planned, others) = actions.into_iter().partition(|it| it.change.is_planned(snapshot.delivery));
        tokio::join!(
            self.carry_out_in_plan(snapshot, planned),
            self.writer.carry_out(&self.cache, snapshot, others),
            self.announce(snapshot, &status, trouble),
            self.prune(snapshot, &status),
        );
        Ok(confirmed)
    }

    async fn record(
        &self,
        Snapshot { key, set, .. }: &Snapshot,
        status: &ReplicaSetStatus,
    ) -> anyhow::Result<Outcome> {
        let fields = merge_patch::between(&json!(set.status), &json!(status));
        self.sets.merge_status(key, set.guard(), fields).await.context("recording the step")
    }

    /// Deletes the revisions that the recorded history has dropped. The next time makes up for a failure.
    async fn prune(&self, Snapshot { key, set, .. }: &Snapshot, status: &ReplicaSetStatus) {
        let is_kept = |number| status.history.iter().any(|it| it.number == number);
        if !set.status.history.iter().all(|it| is_kept(it.number))
            && let Err(error) = self.archive.prune(&set.uid, &status.history).await
        {
            tracing::warn!(set = %key, %error, "cannot delete old revisions");
        }
    }

    /// The watches of placements and pages may both be behind, and then agree with each other on a
    /// selection that no longer holds.
    async fn is_selection_live(&self, Snapshot { key, set, targets, .. }: &Snapshot) -> anyhow::Result<bool> {
        for (placement, cached) in set.placements.iter().zip(&targets.0) {
            let name = Key::new(key.namespace.clone(), placement.name.as_str());
            let live: Option<PlacementState> =
                self.placements.get(&name).await.context("reading the placement")?;
            let agrees = if let Soundness::Verified(digest) = &cached.soundness {
                live == Some(PlacementState::Digest(digest.clone()))
            } else {
                let selector = format!("{PLACEMENT_LABEL}={}", placement.label);
                let pages: Vec<Page> =
                    self.pages.list(&key.namespace, &selector).await.context("listing decisions")?;
                Selection::new(live.as_ref(), &pages, cached.changed) == **cached
            };
            if !agrees {
                return Ok(false);
            }
        }
        Ok(true)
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
