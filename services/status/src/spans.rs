//! What traces and metrics show of a work's first outcome in each generation.

use std::sync::LazyLock;

use jiff::Timestamp;
use tracing::{Span, field};
use windrose_controller::Key;
use windrose_hub_cache::{Cause, WorkReport};
use windrose_rollout::Progress;
use windrose_telemetry::metrics::{self, Durations};
use windrose_telemetry::record_failure;

static DURATIONS: LazyLock<Durations<[(&str, &str); 1]>> = LazyLock::new(|| {
    metrics::register_durations("delivery_duration_seconds", "From a cluster's start until its first outcome")
});

/// Records the outcome in the metrics. Returns a span for it if the work's trace is sampled, or if the work has
/// failed.
pub(crate) fn of_outcome(key: &Key, WorkReport { work, trace, .. }: &WorkReport) -> Option<Span> {
    let failed = work.progress == Progress::Failed;
    // Only a replica set's works say when their generation was started.
    if work.owner.is_some() {
        let seconds = Timestamp::now().duration_since(work.started).as_secs_f64().max(0.0);
        DURATIONS.get_or_create(&[("outcome", if failed { "failed" } else { "healthy" })]).observe(seconds);
    }
    if !(failed || trace.is_sampled()) {
        return None;
    }
    let outcome = if failed { "has failed" } else { "is healthy" };
    let span = trace.sampled(true).adopt(tracing::info_span!(
        parent: None,
        "aggregate",
        otel.name = format!("{} {outcome}: aggregate status", key.namespace),
        k8s.cluster.name = %key.namespace,
        windrose.work = %key.name,
        windrose.generation = work.generation,
        windrose.summary = field::Empty,
    ));
    if failed {
        record_failure(&span, work.cause.as_deref().map_or("", Cause::text));
    }
    Some(span)
}
