//! What is exported of a write that serves several traces.

#![cfg(test)]

use std::sync::mpsc;
use std::time::Duration;

use opentelemetry::Context;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, Span, SpanData, SpanProcessor};
use tracing_subscriber::prelude::*;
use windrose_telemetry::{TraceParent, batch_span};

/// Sends each span that ends to the test.
#[derive(Debug)]
struct EndedSpans(mpsc::Sender<SpanData>);

impl SpanProcessor for EndedSpans {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        self.0.send(span).unwrap();
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

#[test]
fn a_write_links_once_to_each_other_trace_that_it_serves() {
    let (sender, ended) = mpsc::channel();
    let provider = SdkTracerProvider::builder().with_span_processor(EndedSpans(sender)).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _subscriber = tracing_subscriber::registry().with(layer).set_default();

    let spans = ["a", "c", "a", "b", "c"].map(|digit| {
        let parent = TraceParent::parse(&format!("00-{}-0123456789abcdef-01", digit.repeat(32))).unwrap();
        parent.adopt(tracing::info_span!("outcome"))
    });
    let write = batch_span(&spans);
    drop(spans);
    drop(write);

    let write = ended.try_iter().last().unwrap();
    let links: Vec<_> = write.links.iter().map(|link| link.span_context.trace_id().to_string()).collect();
    assert_eq!(write.span_context.trace_id().to_string(), "c".repeat(32));
    assert_eq!(links, ["a".repeat(32), "b".repeat(32)]);
}
