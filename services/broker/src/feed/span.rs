//! What a trace shows of a delivery.

use windrose_api::TRACE_ANNOTATION;
use windrose_cloudevents::work::Delivery;
use windrose_telemetry::TraceParent;

/// Records a span for a new generation that leaves the hub, and annotates the work so that the agent's span becomes
/// its child.
pub(super) fn record_send(work: &mut Delivery, cluster: &str, source: &str) {
    let traceparent =
        work.metadata.annotations.as_ref().and_then(|annotations| annotations.get(TRACE_ANNOTATION));
    let parent = TraceParent::of_generation(traceparent.map(String::as_str), &work.uid, work.generation);
    if !parent.is_sampled() {
        return;
    }
    let span = parent.adopt(tracing::info_span!(
        parent: None,
        "send",
        otel.name = format!("{cluster}: send ManifestWork"),
        otel.kind = "producer",
        k8s.cluster.name = cluster,
        windrose.work = work.metadata.name.as_deref(),
        windrose.generation = work.generation,
        cloudevents.event_source = source,
    ));
    if let Some(own) = TraceParent::of(&span).filter(|own| own.is_sampled()) {
        let annotations = work.metadata.annotations.get_or_insert_default();
        annotations.insert(TRACE_ANNOTATION.to_owned(), own.stamp(work.generation));
    }
}
