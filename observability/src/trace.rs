//! Carries one trace across processes: in request headers, and across watches in a stamp, which is an annotation that
//! holds a `traceparent` and the object's generation.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;

use http::{HeaderMap, HeaderValue};
use opentelemetry::trace::{SpanContext, SpanId, Status, TraceContextExt, TraceFlags, TraceId, TraceState};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator};
use sha2::{Digest, Sha256};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const HEADER: &str = "traceparent";
const GENERATION_SEPARATOR: &str = ";generation=";

/// A span, possibly of another process, that further spans can have as their parent. Displays as a W3C `traceparent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    trace: TraceId,
    /// Invalid for a trace that has no span yet, whose children are roots.
    span: SpanId,
    sampled: bool,
}

impl TraceParent {
    /// `None` for a span that tracing ignores.
    pub fn of(span: &Span) -> Option<Self> {
        let context = span.context();
        let context = context.span().span_context().clone();
        context.is_valid().then(|| Self {
            trace: context.trace_id(),
            span: context.span_id(),
            sampled: context.is_sampled(),
        })
    }

    pub fn from_headers(headers: &HeaderMap) -> Option<Self> {
        Self::parse(headers.get(HEADER)?.to_str().ok()?)
    }

    pub fn write_to(self, headers: &mut HeaderMap) {
        if let Ok(value) = HeaderValue::try_from(self.to_string()) {
            headers.insert(HEADER, value);
        }
    }

    /// The annotation value to store on an object whose `generation` this span is writing.
    pub fn stamp(self, generation: i64) -> String {
        format!("{self}{GENERATION_SEPARATOR}{generation}")
    }

    /// Reads a stamp, unless it belongs to another generation.
    pub fn from_stamp(stamp: &str, generation: i64) -> Option<Self> {
        let (parent, stamped) = stamp.split_once(GENERATION_SEPARATOR)?;
        Self::parse(parent).filter(|_| stamped.parse() == Ok(generation))
    }

    /// The trace of one generation of an object.
    ///
    /// A change made with `kubectl` has no stamp, or that of an earlier change. Its trace id is
    /// derived from the uid and the generation, so every process arrives at the same one.
    pub fn of_generation(stamp: Option<&str>, uid: &str, generation: i64) -> Self {
        stamp.and_then(|stamp| Self::from_stamp(stamp, generation)).unwrap_or_else(|| {
            let mut id = [0; 16];
            id.copy_from_slice(&Sha256::digest(format!("{uid}/{generation}"))[..16]);
            Self { trace: TraceId::from_bytes(id), span: SpanId::INVALID, sampled: true }
        })
    }

    /// Makes `span` a child of this parent. `span` must not have been entered yet.
    pub fn adopt(self, span: Span) -> Span {
        let mut context = opentelemetry::Context::new();
        if self.span != SpanId::INVALID {
            context = context.with_remote_span_context(self.context());
        } else if self.sampled {
            NEXT_TRACE.set(Some(self.trace));
        } else {
            // A root would be sampled anew. Nothing is recorded, so any parent will do.
            let parent = Self { span: SpanId::from_bytes([1; 8]), ..self };
            context = context.with_remote_span_context(parent.context());
        }
        // This fails only for a span that tracing ignores, which needs no parent.
        let _ = span.set_parent(context);
        // Asking for its context starts the span, here on the thread that holds its trace id.
        span.context();
        NEXT_TRACE.set(None);
        span
    }

    /// Adds a link from `span` to this parent, if that is in another trace. A trace with no span yet cannot be linked
    /// to.
    pub fn link_from(self, span: &Span) {
        if Self::of(span).is_some_and(|own| own.trace != self.trace) {
            span.add_link(self.context());
        }
    }

    /// The same parent, with its descendants recorded or not.
    #[must_use]
    pub fn sampled(self, sampled: bool) -> Self {
        Self { sampled, ..self }
    }

    pub fn is_sampled(self) -> bool {
        self.sampled
    }

    /// In hex, as Jaeger shows it.
    pub fn trace_id(self) -> String {
        self.trace.to_string()
    }

    fn context(self) -> SpanContext {
        let flags = TraceFlags::default().with_sampled(self.sampled);
        SpanContext::new(self.trace, self.span, flags, true, TraceState::NONE)
    }

    /// Reads a W3C `traceparent`.
    pub fn parse(text: &str) -> Option<Self> {
        let fields: Vec<_> = text.split('-').collect();
        let ["00", trace, span, flags] = fields[..] else { return None };
        let is_hex =
            |field: &str, length| field.len() == length && field.bytes().all(|c| c.is_ascii_hexdigit());
        if !(is_hex(trace, 32) && is_hex(span, 16) && is_hex(flags, 2)) {
            return None;
        }
        Some(Self {
            trace: TraceId::from_hex(trace).ok().filter(|id| *id != TraceId::INVALID)?,
            span: SpanId::from_hex(span).ok().filter(|id| *id != SpanId::INVALID)?,
            sampled: TraceFlags::new(u8::from_str_radix(flags, 16).ok()?).is_sampled(),
        })
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{}-{}-{:02x}", self.trace, self.span, u8::from(self.sampled))
    }
}

thread_local! {
    static NEXT_TRACE: Cell<Option<TraceId>> = const { Cell::new(None) };
}

/// Random ids, except where [`TraceParent::adopt`] has chosen one. The SDK has no other way to start
/// a root span in a given trace.
#[derive(Debug, Default)]
pub(crate) struct TraceIdGenerator(RandomIdGenerator);

impl IdGenerator for TraceIdGenerator {
    fn new_trace_id(&self) -> TraceId {
        NEXT_TRACE.take().unwrap_or_else(|| self.0.new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        self.0.new_span_id()
    }
}

/// The span for one write that is made on behalf of all of `spans`: the last one, with a link to each other trace.
pub fn batch_span(spans: &[Span]) -> Span {
    let last = spans.last().cloned().unwrap_or_else(Span::none);
    let mut linked = HashSet::new();
    for parent in spans.iter().filter_map(TraceParent::of).filter(|parent| linked.insert(parent.trace)) {
        parent.link_from(&last);
    }
    last
}

/// Marks the span as failed, which Jaeger shows in red.
pub fn record_failure(span: &Span, cause: impl fmt::Display) {
    record_failure_of_type(span, "_OTHER", cause);
}

/// Like [`record_failure`], for a failure that has a class, such as a status code. The class becomes `error.type`.
pub fn record_failure_of_type(span: &Span, class: &str, cause: impl fmt::Display) {
    span.set_attribute("error.type", class.to_owned());
    span.set_status(Status::error(cause.to_string()));
}

#[cfg(test)]
mod tests {
    use opentelemetry::trace::TracerProvider;
    use tracing_subscriber::prelude::*;

    use super::*;

    const PARENT: &str = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";

    #[test]
    fn a_stamp_counts_for_its_own_generation_only() {
        let parent = TraceParent::parse(PARENT).unwrap();
        let stamp = parent.stamp(3);
        assert_eq!(stamp, format!("{PARENT};generation=3"));
        assert_eq!(TraceParent::of_generation(Some(&stamp), "uid", 3), parent);

        let later = TraceParent::of_generation(Some(&stamp), "uid", 4);
        assert_ne!(later.trace_id(), parent.trace_id());
        assert_eq!(later, TraceParent::of_generation(None, "uid", 4));
        assert_ne!(later, TraceParent::of_generation(None, "uid", 5));
    }

    #[test]
    fn malformed_parents_are_ignored() {
        let zeros = format!("00-{}-0123456789abcdef-01", "0".repeat(32));
        for text in ["", "00-abc-def-01", &zeros, &PARENT.replace("00-0", "00-+"), &format!("{PARENT}-x")] {
            assert_eq!(TraceParent::parse(text), None, "{text}");
        }
    }

    #[test]
    fn an_adopted_span_continues_the_trace_and_its_sampling() {
        let provider = opentelemetry_sdk::trace::SdkTracerProvider::builder()
            .with_id_generator(TraceIdGenerator::default())
            .build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        let _subscriber = tracing_subscriber::registry().with(layer).set_default();
        let stamped = TraceParent::parse(PARENT).unwrap();
        let derived = TraceParent::of_generation(None, "uid", 1);
        for parent in [stamped, stamped.sampled(false), derived, derived.sampled(false)] {
            let child = TraceParent::of(&parent.adopt(tracing::info_span!("child"))).unwrap();
            assert_eq!((child.trace, child.sampled), (parent.trace, parent.sampled));
            assert_ne!(child.span, parent.span);
        }
    }
}
