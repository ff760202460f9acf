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
use windrose_controller::{Events, Guard, Key, Next, Objects, Outcome};
use windrose_telemetry::record_failure;

use crate::cache::Cache;
use crate::cached_placement::Subject;
use crate::checkpoint::Checkpoint;
use crate::decide::{Decision, decide};
use crate::decisions::Pages;
use crate::events::announce;
use crate::filter::{Screening, Snapshot};
use crate::last_reconcile::{LastPass, Start};
use crate::live::Live;
use crate::writer::Writer;
use crate::{conditions, spans};

pub(crate) struct Reconciler {
    cache: Arc<Mutex<Cache>>,
    placements: Objects,
    live: Live,
    writer: Writer,
    events: Events,
}

impl Reconciler {
    pub(crate) fn new(client: &Client, cache: Arc<Mutex<Cache>>) -> Self {
        Self {
            cache,
            placements: Objects::of::<Placement>(client),
            live: Live::new(client),
            writer: Writer::new(client),
            events: Events::new(client, "placement"),
        }
    }

    pub(crate) async fn reconcile(&self, key: Key) -> anyhow::Result<Next> {
        let (start, cached) = {
            let cache = self.cache.lock();
            (cache.start(&key, Timestamp::now()), cache.pages(&key))
        };
        let decisions = match start {
            None => return Ok(Next::Idle),
            Some(Start::NotBefore(time)) => return Ok(Next::at(time)),
            Some(Start::FromCache) => cached,
            Some(Start::FromLivePages) => self.live.pages(&key, &cached).await?,
        };
        let snapshot = self.cache.lock().begin(&key, &decisions, Timestamp::now());
        let Some(snapshot) = snapshot.map(Arc::new) else { return Ok(Next::Idle) };
        let cause = self.cache.lock().take_cause(&key);
        let placement = &*snapshot.subject;
        let filtered = snapshot.clone().screen_aside(Snapshot::screen, placement.spec.memo.clone()).await?;
        let mut plan = decide(&self.cache, &snapshot, &filtered, &decisions);

        let is_recorded = plan.status == placement.status && plan.checkpoint == placement.checkpoint;
        let (version_after, decisions) = if plan.waves.is_empty() && is_recorded {
            (placement.version.clone(), decisions)
        } else {
            let span = spans::of_pass(placement, cause, &mut plan);
            let applied = self.act(&snapshot, filtered.ok(), &plan, decisions).instrument(span.clone()).await;
            match applied.inspect_err(|error| record_failure(&span, format!("{error:#}")))? {
                Some(written) => written,
                None => return Ok(Next::WHEN_CAUGHT_UP),
            }
        };
        let recheck = plan.next_pass(snapshot.now);
        let decisions =
            Some(decisions.into_iter().map(|(name, stored)| (name, stored.version.clone())).collect());
        let version_before = placement.version.clone();
        let last_reconcile =
            LastPass { version_before, version_after, pages: decisions, ended: Timestamp::now(), recheck };
        self.cache.lock().finish(&key, last_reconcile);
        Ok(Next::at(recheck))
    }

    /// Returns the placement's version and its PlacementDecisions afterwards, or `None` if the plan turned
    /// out to rest on a stale cache.
    async fn act(
        &self,
        snapshot: &Snapshot,
        filtered: Option<Screening>,
        plan: &Decision,
        before: Pages,
    ) -> anyhow::Result<Option<(String, Pages)>> {
        let placement = &*snapshot.subject;
        if let Some(filtered) = filtered.filter(|_| !plan.waves.is_empty()) {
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
        let after = match self.writer.carry_out(placement, before.clone(), &plan.waves).await {
            Ok(Some(after)) => after,
            Ok(None) => return Ok(None),
            Err(error) => {
                self.report_refusal(placement, &format!("{error:#}")).await;
                return Err(error);
            }
        };
        let outcome = self.record(placement, &plan.status).await?;
        announce(&self.events, placement, plan, &before, &after).await;
        let outcome = match outcome {
            Outcome::Written { resource_version } if plan.checkpoint != placement.checkpoint => {
                let preconditions = Guard { resource_version: &resource_version, ..placement.guard() };
                let text = plan.checkpoint.as_ref().map(serde_json::to_string).transpose()?;
                let patch = json!({"metadata": {"annotations": {Checkpoint::ANNOTATION: text}}});
                self.placements
                    .merge(&placement.key, preconditions, patch)
                    .await
                    .context("saving the checkpoint")?
            }
            outcome => outcome,
        };
        Ok(match outcome {
            Outcome::Written { resource_version } => Some((resource_version, after)),
            Outcome::Stale => None,
        })
    }

    async fn record(&self, placement: &Subject, status: &PlacementStatus) -> anyhow::Result<Outcome> {
        self.placements
            .merge_status(&placement.key, placement.guard(), json!(status))
            .await
            .context("writing the status")
    }

    /// `decisionDigest` stays as it was, so nobody takes half-written PlacementDecisions for a selection.
    async fn report_refusal(&self, placement: &Subject, cause: &str) {
        let mut status = placement.status.clone();
        status.conditions.set(conditions::unwritten(placement.generation, cause), Timestamp::now());
        if status != placement.status
            && matches!(self.record(placement, &status).await, Ok(Outcome::Written { .. }))
        {
            self.events.warning::<Placement>(&placement.key, &placement.uid, "DecisionFailed", cause).await;
        }
    }
}
