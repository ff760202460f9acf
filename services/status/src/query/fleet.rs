//! Queries that span several rollouts.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::hash;
use windrose_controller::Key;
use windrose_grpc_server::convert;
use windrose_hub_cache::ObjectFeedbackValue;
use windrose_proto::v1::{Failure, FeedbackReading, FeedbackSummary, Scope, WorkState};

use super::StatusRow;
use super::row::is_deletion_stuck;
use crate::cache::{Cache, WorkEntry};
use crate::works::{feedback_value, object_name};

/// How many of the works that share a failure are listed with it.
const MAX_EXAMPLE_WORKS: usize = 10;

/// A row for each work on the cluster, sorted by name.
pub(crate) fn on_cluster<'a>(
    cache: &'a Cache,
    cluster: &'a str,
    now: Timestamp,
) -> impl Iterator<Item = StatusRow<'a>> {
    cache.works.on_cluster(cluster).map(move |(key, entry)| row(cache, key, entry, now))
}

/// The works that have failed, are degraded, have the condition `Contested`, have lost their rollout, or cannot be
/// deleted. They are grouped by cause, in the order of [`failure_order`].
pub(crate) fn failures(cache: &Cache, scope: &Scope, now: Timestamp) -> Vec<Failure> {
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for (key, entry) in works_in_scope(cache, scope) {
        let row = row(cache, key, entry, now);
        let needs_attention = row.state == WorkState::Succeeded && row.cause.is_some();
        if needs_attention
            || row.lacks_rollout()
            || matches!(row.state, WorkState::Failed | WorkState::Degraded)
            || is_deletion_stuck(&entry.report.work, now)
        {
            by_cause.entry(row.cause).or_default().push(row);
        }
    }
    let failures = by_cause.into_iter().map(|(cause, rows)| Failure {
        cause: cause.map(|cause| cause.to_message()),
        work_count: convert::count(rows.len()),
        works: rows.into_iter().take(MAX_EXAMPLE_WORKS).map(StatusRow::to_message).collect(),
    });
    let mut failures: Vec<_> = failures.collect();
    failures.sort_by_cached_key(failure_order);
    failures
}

/// A sort key, also used for pagination, that puts the most widespread failure first.
pub(crate) fn failure_order(failure: &Failure) -> String {
    format!("{:010} {}", i32::MAX - failure.work_count, hash::of_bytes(format!("{:?}", failure.cause)))
}

/// One status feedback value that an agent has read from an object, and the key of the work that has the object.
pub(crate) struct WorkFeedback<'a>(&'a Key, &'a ObjectFeedbackValue);

impl WorkFeedback<'_> {
    /// A key for pagination, which sorts in the same order as the readings.
    pub(crate) fn position(&self) -> String {
        let Self(work, ObjectFeedbackValue { object, .. }) = self;
        let parts =
            [&*work.namespace, &work.name, &object.group, &object.kind, &object.namespace, &object.name];
        parts.join(" ")
    }

    pub(crate) fn to_message(&self) -> FeedbackReading {
        let Self(work, reading) = self;
        FeedbackReading {
            cluster: work.namespace.to_string(),
            work: work.name.to_string(),
            object: Some(object_name(&reading.object)),
            value: Some(feedback_value(reading.value.field_value.clone())),
        }
    }
}

/// The readings of the value `name`, by cluster, work and object.
pub(crate) fn feedback<'a>(
    cache: &'a Cache,
    scope: &'a Scope,
    name: &str,
) -> (FeedbackSummary, Vec<WorkFeedback<'a>>) {
    let all = works_in_scope(cache, scope)
        .flat_map(|(key, entry)| entry.report.feedback.iter().map(|reading| WorkFeedback(key, reading)));
    let mut readings: Vec<_> = all.filter(|WorkFeedback(_, reading)| reading.value.name == name).collect();
    readings.sort_by_key(|&WorkFeedback(work, reading)| (work, &reading.object));
    let integers = readings.iter().filter_map(|WorkFeedback(_, reading)| reading.value.field_value.integer);
    let summary = FeedbackSummary {
        reading_count: convert::count(readings.len()),
        sum: integers.clone().reduce(i64::saturating_add),
        minimum: integers.clone().min(),
        maximum: integers.max(),
    };
    (summary, readings)
}

fn row<'a>(cache: &Cache, key: &'a Key, entry: &'a WorkEntry, now: Timestamp) -> StatusRow<'a> {
    let work = &entry.report.work;
    StatusRow::of(
        key,
        work,
        work.owner.as_ref().and_then(|owner| cache.replica_sets.get(owner)).map(Arc::as_ref),
        cache.connectivity(&key.namespace),
        now,
    )
}

/// The works in the scope, by cluster and name, from the narrowest index that holds them all.
fn works_in_scope<'a>(
    cache: &'a Cache,
    scope: &'a Scope,
) -> impl Iterator<Item = (&'a Key, &'a Arc<WorkEntry>)> {
    let Scope { cluster, namespace, rollout } = scope;
    let candidates: Box<dyn Iterator<Item = _>> = match (cluster.as_str(), rollout.as_str()) {
        ("", "") => Box::new(cache.works.all()),
        ("", rollout) => Box::new(cache.works.of_replica_set(&Key::new(namespace.as_str(), rollout))),
        (cluster, _) => Box::new(cache.works.on_cluster(cluster)),
    };
    let is_asked_for =
        |owner: &Key| *owner.namespace == **namespace && (rollout.is_empty() || *owner.name == **rollout);
    candidates.filter(move |(_, entry)| {
        namespace.is_empty() || entry.report.work.owner.as_ref().is_some_and(is_asked_for)
    })
}
