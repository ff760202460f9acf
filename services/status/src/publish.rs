//! Writes each replica set's summary when it has changed.

use anyhow::Context;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tracing::{Instrument, Span};
use windrose_api::condition::Condition;
use windrose_api::work::{DEGRADED, ManifestWorkReplicaSet, ReplicaSetStatus};
use windrose_controller::{Key, Objects, Requeue, WriteOutcome};
use windrose_hub_cache::CachedReplicaSet;
use windrose_rollout::Progress;

use crate::cache::{Cache, ReplicaSetAggregate};
use crate::query::{degradation, next_change};
use crate::summary::summarize;

/// The reconciler that writes the counts and conditions in each replica set's status.
pub(crate) struct StatusPublisher<'a> {
    cache: &'a Mutex<Cache>,
    replica_sets: Objects,
}

impl<'a> StatusPublisher<'a> {
    pub(crate) fn new(client: &Client, cache: &'a Mutex<Cache>) -> Self {
        Self { cache, replica_sets: Objects::of::<ManifestWorkReplicaSet>(client) }
    }

    pub(crate) async fn publish(&self, key: Key) -> anyhow::Result<Requeue> {
        let Some(replica_set) = self.cache.lock().replica_sets.get(&key).cloned() else {
            self.cache.lock().aggregates.entry(key).and_modify(|aggregate| aggregate.spans.clear());
            return Ok(Requeue::OnChange);
        };
        let (status, spans, deadline) = self.prepare(&key, &replica_set, Timestamp::now());
        if status != replica_set.status {
            // The conditions are one list, shared with fanout. The preconditions keep fanout's entries from being
            // overwritten.
            let fields = json!({
                "conditions": status.conditions,
                "summary": status.summary,
                "placementSummary": status.placement_summary,
            });
            let write = self.replica_sets.merge_status(&key, replica_set.preconditions(), fields);
            let outcome = write.instrument(windrose_telemetry::batch_span(&spans)).await;
            if outcome.context("writing the summary")? == WriteOutcome::Stale {
                self.cache.lock().aggregates.entry(key).and_modify(|aggregate| aggregate.spans.extend(spans));
                return Ok(Requeue::WHEN_CAUGHT_UP);
            }
        }
        let counts = status.summary.unwrap_or_default();
        for span in spans {
            span.record(
                "windrose.summary",
                format!("{} of {} available", counts.available, counts.desired_total),
            );
        }
        Ok(deadline.map_or(Requeue::OnChange, Requeue::at))
    }

    /// Runs in place of [`StatusPublisher::publish`] for a replica set that another replica owns. This replica's
    /// watch RPCs must still be notified of its deadlines.
    pub(crate) fn track_deadline(&self, key: &Key) -> Requeue {
        let cache = &mut *self.cache.lock();
        cache.aggregates.entry(key.clone()).and_modify(|aggregate| aggregate.spans.clear());
        let replica_set = cache.replica_sets.get(key).cloned();
        replica_set
            .and_then(|replica_set| next_deadline(cache, key, &replica_set, Timestamp::now()))
            .map_or(Requeue::OnChange, Requeue::at)
    }

    /// Returns the new status, the spans that end once it is written, and the next deadline of any work.
    fn prepare(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        now: Timestamp,
    ) -> (ReplicaSetStatus, Vec<Span>, Option<Timestamp>) {
        let cache = &mut *self.cache.lock();
        let deadline = next_deadline(cache, key, replica_set, now);
        let targets = cache.selections.targets(&key.namespace, replica_set);
        let degradation = degradation(cache, key, replica_set, &targets, now);
        let mut empty = ReplicaSetAggregate::default();
        let aggregate = cache.aggregates.get_mut(key).unwrap_or(&mut empty);
        let mut status =
            summarize(replica_set, &targets, &aggregate.work_counts, cache.works.of_replica_set(key), now);
        match degradation {
            Some(found) => {
                let condition = Condition::new(DEGRADED, true, found.reason, found.message);
                status.conditions.set(condition.observed(replica_set.generation), now);
            }
            None => status.conditions.retain(|condition| condition.r#type != DEGRADED),
        }
        (status, std::mem::take(&mut aggregate.spans), deadline)
    }
}

/// Returns the next deadline of the replica set's works. A work that passes its deadline changes state with no watch
/// event, so this also notifies the watch RPCs if the previous deadline has passed.
fn next_deadline(
    cache: &mut Cache,
    key: &Key,
    replica_set: &CachedReplicaSet,
    now: Timestamp,
) -> Option<Timestamp> {
    let works = cache.works.of_replica_set(key).map(|(name, entry)| (name, &entry.report.work));
    let unsettled =
        works.filter(|(_, work)| work.terminating || matches!(work.progress, Progress::Running { .. }));
    let deadline = unsettled
        .filter_map(|(name, work)| next_change(work, replica_set, cache.connectivity(&name.namespace), now))
        .min();
    let aggregate = cache.aggregates.get_mut(key)?;
    if std::mem::replace(&mut aggregate.recheck, deadline).is_some_and(|due| due <= now) {
        cache.notifier.notify_all();
    }
    deadline
}
