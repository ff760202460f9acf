//! Which trace a pass belongs to, and how those who follow the selection find it.

use tracing::Span;
use windrose_telemetry::TraceParent;

use crate::decide::Decision;
use crate::subject::Subject;

/// The span of a pass that writes. A new selection names it in the status, which is written anyway.
///
/// The pass that answers a new spec joins the trace of that change. A later one joins `cause`, the RPC
/// that changed a cluster, or else begins a trace.
pub(crate) fn of_pass(subject: &Subject, cause: Option<TraceParent>, decision: &mut Decision) -> Span {
    let span = tracing::info_span!(
        "reconcile",
        otel.name = "reconcile Placement",
        k8s.namespace.name = %subject.key.namespace,
        windrose.name = %subject.key.name,
        windrose.generation = subject.generation,
        windrose.clusters.selected = decision.status.number_of_selected_clusters,
        windrose.pages.written = decision.waves.iter().map(Vec::len).sum::<usize>() as i64,
    );
    let span = match subject.is_new().then_some(subject.trace).or(cause) {
        Some(parent) => parent.adopt(span),
        None => span,
    };
    cause.iter().for_each(|cause| cause.link_from(&span));
    if decision.status.decision_digest != subject.status.decision_digest {
        decision.status.traceparent = TraceParent::of(&span).map(|it| it.stamp(subject.generation));
    }
    span
}
