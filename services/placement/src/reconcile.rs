//! One pass over one placement: decide, check what would do harm, write the pages, and the status last.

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

use crate::announce::announce;
use crate::cache::Cache;
use crate::checkpoint::Checkpoint;
use crate::decide::{Decision, decide};
use crate::last_pass::{LastPass, Start};
use crate::live::Live;
use crate::pages::Pages;
use crate::screen::{Screening, Snapshot};
use crate::subject::Subject;
use crate::writer::Writer;
use crate::{spans, verdict};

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
        let pages = match start {
            None => return Ok(Next::Idle),
            Some(Start::NotBefore(time)) => return Ok(Next::at(time)),
            Some(Start::FromCache) => cached,
            Some(Start::FromLivePages) => self.live.pages(&key, &cached).await?,
        };
        let snapshot = self.cache.lock().begin(&key, &pages, Timestamp::now());
        let Some(snapshot) = snapshot.map(Arc::new) else { return Ok(Next::Idle) };
        let cause = self.cache.lock().take_cause(&key);
        let subject = &*snapshot.subject;
        let screening = snapshot.clone().screen_aside(Snapshot::screen, subject.spec.memo.clone()).await?;
        let mut decision = decide(&self.cache, &snapshot, &screening, &pages);

        let is_recorded = decision.status == subject.status && decision.checkpoint == subject.checkpoint;
        let (version_after, pages) = if decision.waves.is_empty() && is_recorded {
            (subject.version.clone(), pages)
        } else {
            let span = spans::of_pass(subject, cause, &mut decision);
            let acted = self.act(&snapshot, screening.ok(), &decision, pages).instrument(span.clone()).await;
            match acted.inspect_err(|error| record_failure(&span, format!("{error:#}")))? {
                Some(written) => written,
                None => return Ok(Next::WHEN_CAUGHT_UP),
            }
        };
        let recheck = decision.next_pass(snapshot.now);
        let pages = Some(pages.into_iter().map(|(name, page)| (name, page.version.clone())).collect());
        let version_before = subject.version.clone();
        let pass = LastPass { version_before, version_after, pages, ended: Timestamp::now(), recheck };
        self.cache.lock().finish(&key, pass);
        Ok(Next::at(recheck))
    }

    /// Returns the placement's version and its pages afterwards, or `None` if the decision turned
    /// out to rest on stale facts.
    async fn act(
        &self,
        snapshot: &Snapshot,
        screening: Option<Screening>,
        decision: &Decision,
        before: Pages,
    ) -> anyhow::Result<Option<(String, Pages)>> {
        let subject = &*snapshot.subject;
        if let Some(screening) = screening.filter(|_| !decision.waves.is_empty()) {
            let mut rejected: HashSet<_> = snapshot.decided.clusters().map(|name| &**name).collect();
            for cluster in snapshot.feasible(&screening) {
                rejected.remove(&*cluster.name);
            }
            if !(self.live.confirms_rejection(snapshot, &rejected).await?
                && self.live.is_current(subject).await?)
            {
                return Ok(None);
            }
        }
        let after = match self.writer.carry_out(subject, before.clone(), &decision.waves).await {
            Ok(Some(after)) => after,
            Ok(None) => return Ok(None),
            Err(error) => {
                self.report_refusal(subject, &format!("{error:#}")).await;
                return Err(error);
            }
        };
        let outcome = self.record(subject, &decision.status).await?;
        announce(&self.events, subject, decision, &before, &after).await;
        let outcome = match outcome {
            Outcome::Written { resource_version } if decision.checkpoint != subject.checkpoint => {
                let guard = Guard { resource_version: &resource_version, ..subject.guard() };
                let text = decision.checkpoint.as_ref().map(serde_json::to_string).transpose()?;
                let patch = json!({"metadata": {"annotations": {Checkpoint::ANNOTATION: text}}});
                self.placements.merge(&subject.key, guard, patch).await.context("saving the checkpoint")?
            }
            outcome => outcome,
        };
        Ok(match outcome {
            Outcome::Written { resource_version } => Some((resource_version, after)),
            Outcome::Stale => None,
        })
    }

    async fn record(&self, subject: &Subject, status: &PlacementStatus) -> anyhow::Result<Outcome> {
        self.placements
            .merge_status(&subject.key, subject.guard(), json!(status))
            .await
            .context("writing the status")
    }

    /// The digest stays as it was, so nobody takes half-written pages for a selection.
    async fn report_refusal(&self, subject: &Subject, cause: &str) {
        let mut status = subject.status.clone();
        status.conditions.set(verdict::unwritten(subject.generation, cause), Timestamp::now());
        if status != subject.status
            && matches!(self.record(subject, &status).await, Ok(Outcome::Written { .. }))
        {
            self.events.warning::<Placement>(&subject.key, &subject.uid, "DecisionFailed", cause).await;
        }
    }
}
