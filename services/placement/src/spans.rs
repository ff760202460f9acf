//! Which trace a reconcile belongs to, and how the controllers that read the selection find that trace.

use tracing::Span;
use windrose_telemetry::TraceParent;

use crate::cached_placement::CachedPlacement;
use crate::decide::SchedulePlan;

/// The span of a reconcile that writes. A new selection stores the span's id in the status, which is written anyway.
///
/// The first reconcile of a new spec joins the trace of that change. A later one joins `cause`, the RPC
/// that changed a cluster, or else begins a trace.
pub(crate) fn of_reconcile(
    placement: &CachedPlacement,
    cause: Option<TraceParent>,
    plan: &mut SchedulePlan,
) -> Span {
    let span = tracing::info_span!(
        "reconcile",
        otel.name = "reconcile Placement",
        k8s.namespace.name = %placement.key.namespace,
        windrose.name = %placement.key.name,
        windrose.generation = placement.generation,
        windrose.clusters.selected = plan.status.number_of_selected_clusters,
        windrose.pages.written = plan.write_batches.iter().map(Vec::len).sum::<usize>() as i64,
    );
    let span = match placement.has_unobserved_generation().then_some(placement.trace).or(cause) {
        Some(parent) => parent.adopt(span),
        None => span,
    };
    cause.iter().for_each(|cause| cause.link_from(&span));
    if plan.status.decision_digest != placement.status.decision_digest {
        plan.status.traceparent = TraceParent::of(&span).map(|parent| parent.stamp(placement.generation));
    }
    span
}
