use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::{Event, Link, SpanKind};
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, Status};
use serde_json::json;

use super::*;
use crate::wait::until;

#[test]
fn only_listeners_that_open_by_default_are_moved() {
    let help = r#"
      --admin.http.host-port string            The admin server (default ":14269")
      --collector.otlp.enabled                 Enables OTLP (default true)
      --collector.otlp.http.host-port string   The collector (e.g. :12345)
      --collector.zipkin.host-port string      Zipkin (e.g. :9411) (disabled by default)
      --reporter.grpc.host-port string         Collectors to connect to
"#;
    let flags: Vec<_> = listener_flags(help).collect();
    assert_eq!(flags, ["--admin.http.host-port", "--collector.otlp.http.host-port"]);
}

fn attribute(key: &str, value: Any) -> KeyValue {
    KeyValue { key: key.to_owned(), value: Some(AnyValue { value: Some(value) }), ..KeyValue::default() }
}

fn failed_span() -> Span {
    let start = 1_800_000_000_000_000_000;
    let list = ArrayValue { values: vec![AnyValue { value: Some(Any::StringValue("a".into())) }] };
    Span {
        trace_id: vec![0x11; 16],
        span_id: vec![0x22; 8],
        parent_span_id: vec![0x33; 8],
        name: "apply".into(),
        kind: SpanKind::Server.into(),
        start_time_unix_nano: start,
        end_time_unix_nano: start + 5_000_000,
        attributes: vec![attribute("clusters", Any::IntValue(2)), attribute("list", Any::ArrayValue(list))],
        events: vec![Event { time_unix_nano: start, name: "retried".into(), ..Event::default() }],
        links: vec![Link { trace_id: vec![0x44; 16], span_id: vec![0x55; 8], ..Link::default() }],
        status: Some(Status { code: StatusCode::Error.into(), message: "refused".into() }),
        ..Span::default()
    }
}

#[tokio::test]
async fn an_otlp_span_reaches_jaeger_whole() {
    let jaeger = Jaeger::start(&ProcessGroup::new().unwrap()).await.unwrap();
    let attributes = vec![attribute("service.name", Any::StringValue("windrose-test".into()))];
    let resource_spans = vec![ResourceSpans {
        resource: Some(Resource { attributes, ..Resource::default() }),
        scope_spans: vec![ScopeSpans { spans: vec![failed_span()], ..ScopeSpans::default() }],
        ..ResourceSpans::default()
    }];
    let mut exporter = TraceServiceClient::connect(jaeger.otlp_endpoint()).await.unwrap();
    exporter.export(ExportTraceServiceRequest { resource_spans }).await.unwrap();

    let id = "11".repeat(16);
    let trace = until("the trace", || jaeger.trace(&id)).await.unwrap();
    let span = &trace["spans"][0];
    assert_eq!(trace["processes"]["p1"]["serviceName"], "windrose-test");
    assert_eq!((&span["operationName"], &span["duration"]), (&json!("apply"), &json!(5000)));
    assert_eq!(span["logs"][0]["fields"][0]["value"], "retried");
    assert_eq!(
        span["references"],
        json!([
            {"refType": "CHILD_OF", "traceID": id, "spanID": "33".repeat(8)},
            {"refType": "FOLLOWS_FROM", "traceID": "44".repeat(16), "spanID": "55".repeat(8)},
        ])
    );
    for tag in [
        json!({"key": "clusters", "type": "int64", "value": 2}),
        json!({"key": "list", "type": "string", "value": r#"["a"]"#}),
        json!({"key": "span.kind", "type": "string", "value": "server"}),
        json!({"key": "error", "type": "bool", "value": true}),
        json!({"key": "otel.status_description", "type": "string", "value": "refused"}),
    ] {
        assert!(span["tags"].as_array().unwrap().contains(&tag), "{tag} is not in {}", span["tags"]);
    }
}
