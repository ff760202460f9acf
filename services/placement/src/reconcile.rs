//! Reconciles one placement: decides, confirms removals with live reads, writes the PlacementDecisions, and writes
//! the status last.

use std::sync::Arc;

use anyhow::Context;
use foldhash::HashSet;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tracing::Instrument;
use windrose_api::cluster::{Placement, PlacementStatus};
use windrose_controller::{ErrorExt, Events, Key, Objects, Preconditions, Requeue, WriteOutcome};
use windrose_telemetry::record_failure;

use crate::cache::Cache;
use crate::cached_placement::CachedPlacement;
use crate::checkpoint::SelectionCheckpoint;
use crate::decide::{SchedulePlan, decide};
use crate::decisions::StoredDecisions;
use crate::events::publish_events;
use crate::filter::{FilterResult, SchedulingSnapshot};
use crate::last_reconcile::{LastReconcile, ReconcileStart};
use crate::live::LiveReader;
use crate::writer::DecisionWriter;
use crate::{conditions, spans};

pub(crate) struct Reconciler {
    cache: Arc<Mutex<Cache>>,
    placements: Objects,
    live: LiveReader,
    writer: DecisionWriter,
    events: Events,
}

impl Reconciler {
    pub(crate) fn new(client: &Client, cache: Arc<Mutex<Cache>>) -> Self {
        Self {
            cache,
            placements: Objects::of::<Placement>(client),
            live: LiveReader::new(client),
            writer: DecisionWriter::new(client),
            events: Events::new(client, "placement"),
        }
    }

    pub(crate) async fn reconcile(&self, key: Key) -> anyhow::Result<Requeue> {
        let (start, cached) = {
            let cache = self.cache.lock();
            (cache.next_start(&key, Timestamp::now()), cache.decisions(&key))
        };
        let decisions = match start {
            None => return Ok(Requeue::OnChange),
            Some(ReconcileStart::NotBefore(time)) => return Ok(Requeue::at(time)),
            Some(ReconcileStart::FromCache) => cached,
            Some(ReconcileStart::FromLiveDecisions) => self.live.decisions(&key, &cached).await?,
        };
        let snapshot = self.cache.lock().begin_reconcile(&key, &decisions, Timestamp::now());
        let Some(snapshot) = snapshot.map(Arc::new) else { return Ok(Requeue::OnChange) };
        let cause = self.cache.lock().take_cause(&key);
        let placement = &*snapshot.placement;
        let filtered = snapshot
            .clone()
            .spawn_filter(SchedulingSnapshot::filter, placement.spec.cel_cache.clone())
            .await?;
        let mut plan = decide(&self.cache, &snapshot, &filtered, &decisions);

        let is_recorded = plan.status == placement.status && plan.checkpoint == placement.checkpoint;
        let (version_after, decisions) = if plan.write_batches.is_empty() && is_recorded {
            (placement.version.clone(), decisions)
        } else {
            let span = spans::of_reconcile(placement, cause, &mut plan);
            let applied =
                self.apply_plan(&snapshot, filtered.ok(), &plan, decisions).instrument(span.clone()).await;
            match applied.inspect_err(|error| record_failure(&span, error.one_line()))? {
                Some(written) => written,
                None => return Ok(Requeue::WHEN_CAUGHT_UP),
            }
        };
        let recheck = plan.next_reconcile(snapshot.now);
        let decisions =
            Some(decisions.into_iter().map(|(name, stored)| (name, stored.version.clone())).collect());
        let version_before = placement.version.clone();
        let last_reconcile =
            LastReconcile { version_before, version_after, decisions, ended: Timestamp::now(), recheck };
        self.cache.lock().finish_reconcile(&key, last_reconcile);
        Ok(Requeue::at(recheck))
    }

    /// Returns the placement's version and its PlacementDecisions afterwards, or `None` if the plan turned
    /// out to rest on a stale cache.
    async fn apply_plan(
        &self,
        snapshot: &SchedulingSnapshot,
        filtered: Option<FilterResult>,
        plan: &SchedulePlan,
        before: StoredDecisions,
    ) -> anyhow::Result<Option<(String, StoredDecisions)>> {
        let placement = &*snapshot.placement;
        if let Some(filtered) = filtered.filter(|_| !plan.write_batches.is_empty()) {
            let mut rejected: HashSet<_> = snapshot.decided.clusters().map(|name| &**name).collect();
            for cluster in snapshot.feasible(&filtered) {
                rejected.remove(&*cluster.name);
            }
            if !(self.live.confirms_rejection(snapshot, &rejected).await?
                && self.live.is_current(placement).await?)
            {
                return Ok(None);
            }
        }
        let after = match self.writer.apply(placement, before.clone(), &plan.write_batches).await {
            Ok(Some(after)) => after,
            Ok(None) => return Ok(None),
            Err(error) => {
                self.report_write_failure(placement, &error.one_line()).await;
                return Err(error);
            }
        };
        let outcome = self.write_status(placement, &plan.status).await?;
        publish_events(&self.events, placement, plan, &before, &after).await;
        let outcome = match outcome {
            WriteOutcome::Written { resource_version } if plan.checkpoint != placement.checkpoint => {
                let preconditions =
                    Preconditions { resource_version: &resource_version, ..placement.preconditions() };
                let text = plan.checkpoint.as_ref().map(serde_json::to_string).transpose()?;
                let patch = json!({"metadata": {"annotations": {SelectionCheckpoint::ANNOTATION: text}}});
                self.placements
                    .merge(&placement.key, preconditions, patch)
                    .await
                    .context("saving the checkpoint")?
            }
            outcome => outcome,
        };
        Ok(match outcome {
            WriteOutcome::Written { resource_version } => Some((resource_version, after)),
            WriteOutcome::Stale => None,
        })
    }

    async fn write_status(
        &self,
        placement: &CachedPlacement,
        status: &PlacementStatus,
    ) -> anyhow::Result<WriteOutcome> {
        self.placements
            .merge_status(&placement.key, placement.preconditions(), json!(status))
            .await
            .context("writing the status")
    }

    /// `decisionDigest` stays as it was, so nobody takes half-written PlacementDecisions for a selection.
    async fn report_write_failure(&self, placement: &CachedPlacement, cause: &str) {
        let mut status = placement.status.clone();
        status.conditions.set(conditions::write_failed(placement.generation, cause), Timestamp::now());
        if status != placement.status
            && matches!(self.write_status(placement, &status).await, Ok(WriteOutcome::Written { .. }))
        {
            self.events.warning::<Placement>(&placement.key, &placement.uid, "DecisionFailed", cause).await;
        }
    }
}
