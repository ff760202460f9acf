//! The trace that an object belongs to.

use kube::api::ObjectMeta;
use windrose_api::TRACE_ANNOTATION;
use windrose_telemetry::TraceParent;

/// The trace of the change that made this generation, which controllers join.
pub fn trace_of(meta: &ObjectMeta) -> TraceParent {
    let stamp = meta.annotations.as_ref().and_then(|annotations| annotations.get(TRACE_ANNOTATION));
    let uid = meta.uid.as_deref().unwrap_or_default();
    let generation = meta.generation.unwrap_or(1);
    TraceParent::of_generation(stamp.map(String::as_str), uid, generation)
}
