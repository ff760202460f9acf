//! Writes each replica set's summary when it has changed.

use anyhow::Context;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use tracing::{Instrument, Span};
use windrose_api::work::{ManifestWorkReplicaSet, ReplicaSetStatus};
use windrose_controller::{Key, Next, Objects, Outcome};
use windrose_fleet::ReplicaSet;

use crate::cache::{Aggregate, Cache};
use crate::query::deadline_of;
use crate::summary::summarize;

pub(crate) struct Publisher<'a> {
    cache: &'a Mutex<Cache>,
    sets: Objects,
}

impl<'a> Publisher<'a> {
    pub(crate) fn new(client: &Client, cache: &'a Mutex<Cache>) -> Self {
        Self { cache, sets: Objects::of::<ManifestWorkReplicaSet>(client) }
    }

    pub(crate) async fn publish(&self, key: Key) -> anyhow::Result<Next> {
        let Some(set) = self.cache.lock().sets.get(&key).cloned() else {
            self.cache.lock().aggregates.entry(key).and_modify(|aggregate| aggregate.spans.clear());
            return Ok(Next::Idle);
        };
        let (status, spans, deadline) = self.prepare(&key, &set, Timestamp::now());
        if status != set.status {
            // The conditions are one list, shared with fanout. The guard keeps its entries intact.
            let fields = json!({
                "conditions": status.conditions,
                "summary": status.summary,
                "placementSummary": status.placement_summary,
            });
            let write = self.sets.merge_status(&key, set.guard(), fields);
            let outcome = write.instrument(windrose_telemetry::serving_all(&spans)).await;
            if outcome.context("writing the summary")? == Outcome::Stale {
                self.cache.lock().aggregates.entry(key).and_modify(|aggregate| aggregate.spans.extend(spans));
                return Ok(Next::WHEN_CAUGHT_UP);
            }
        }
        let counts = status.summary.unwrap_or_default();
        for span in spans {
            span.record(
                "windrose.summary",
                format!("{} of {} available", counts.available, counts.desired_total),
            );
        }
        Ok(deadline.map_or(Next::Idle, Next::at))
    }

    /// For a set that another replica publishes. This one's streams still follow its deadlines.
    pub(crate) fn stand_by(&self, key: &Key) -> Next {
        let cache = &mut *self.cache.lock();
        cache.aggregates.entry(key.clone()).and_modify(|aggregate| aggregate.spans.clear());
        let set = cache.sets.get(key).cloned();
        set.and_then(|set| next_deadline(cache, key, &set, Timestamp::now())).map_or(Next::Idle, Next::at)
    }

    /// The new status, the spans that end with it, and when the next work runs out of time.
    fn prepare(
        &self,
        key: &Key,
        set: &ReplicaSet,
        now: Timestamp,
    ) -> (ReplicaSetStatus, Vec<Span>, Option<Timestamp>) {
        let cache = &mut *self.cache.lock();
        let deadline = next_deadline(cache, key, set, now);
        let mut empty = Aggregate::default();
        let aggregate = cache.aggregates.get_mut(key).unwrap_or(&mut empty);
        let targets = cache.selections.targets(&key.namespace, set);
        let status = summarize(set, &targets, &aggregate.tally, cache.works.of_set(key), now);
        (status, std::mem::take(&mut aggregate.spans), deadline)
    }
}

/// A work that runs out of time fails with no event, so this also wakes the streams if one has.
fn next_deadline(cache: &mut Cache, key: &Key, set: &ReplicaSet, now: Timestamp) -> Option<Timestamp> {
    let mut strategies = set.placements.iter().filter_map(|it| it.strategy.as_ref().ok());
    let has_deadline = strategies.any(|strategy| strategy.deadline_from(now).is_some());
    let works = cache.works.of_set(key).take_while(|_| has_deadline);
    let deadlines = works.filter_map(|(_, entry)| deadline_of(&entry.report.work, set));
    let deadline = deadlines.filter(|&at| at > now).min();
    let aggregate = cache.aggregates.get_mut(key)?;
    if std::mem::replace(&mut aggregate.deadline, deadline).is_some_and(|at| at <= now) {
        cache.signals.wake_all();
    }
    deadline
}
