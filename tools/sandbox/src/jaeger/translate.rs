//! OTLP spans as Jaeger spans, with the tags that Jaeger's own OTLP receiver would give them.

use std::time::{Duration, UNIX_EPOCH};

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{self as otlp};
use prost_types::Timestamp;
use serde_json::json;

use super::model::{Batch, Log, Process, Reference, Span, Tag, TagValue};

pub(super) fn batch(source: otlp::ResourceSpans) -> Batch {
    let mut process = Process { service_name: "unknown_service".to_owned(), tags: Vec::new() };
    for attribute in source.resource.unwrap_or_default().attributes {
        match (attribute.key.as_str(), tag_value(attribute.value)) {
            ("service.name", TagValue::Text(name)) => process.service_name = name,
            (key, value) => process.tags.push(Tag::new(key, value)),
        }
    }
    let spans = source.scope_spans.into_iter().flat_map(|scope| scope.spans).map(span).collect();
    Batch { spans, process: Some(process) }
}

fn span(source: otlp::Span) -> Span {
    let kind = match source.kind() {
        SpanKind::Unspecified | SpanKind::Internal => "internal",
        SpanKind::Server => "server",
        SpanKind::Client => "client",
        SpanKind::Producer => "producer",
        SpanKind::Consumer => "consumer",
    };
    let mut tags: Vec<_> = tags_of(source.attributes).chain([Tag::text("span.kind", kind)]).collect();
    tags.extend(status_tags(source.status.unwrap_or_default()));

    let parent = (!source.parent_span_id.is_empty()).then(|| Reference {
        trace_id: source.trace_id.clone(),
        span_id: source.parent_span_id,
        follows_from: false,
    });
    let links = source.links.into_iter().map(|link| Reference {
        trace_id: link.trace_id,
        span_id: link.span_id,
        follows_from: true,
    });
    let logs = source.events.into_iter().map(|event| Log {
        timestamp: Some(timestamp(event.time_unix_nano)),
        fields: [Tag::text("event", event.name)].into_iter().chain(tags_of(event.attributes)).collect(),
    });
    let duration =
        Duration::from_nanos(source.end_time_unix_nano.saturating_sub(source.start_time_unix_nano));
    Span {
        trace_id: source.trace_id,
        span_id: source.span_id,
        operation_name: source.name,
        references: parent.into_iter().chain(links).collect(),
        start_time: Some(timestamp(source.start_time_unix_nano)),
        duration: duration.try_into().ok(),
        tags,
        logs: logs.collect(),
    }
}

fn status_tags(status: otlp::Status) -> Vec<Tag> {
    let mut tags = match status.code() {
        StatusCode::Unset => Vec::new(),
        StatusCode::Ok => vec![Tag::text("otel.status_code", "OK")],
        StatusCode::Error => {
            vec![Tag::text("otel.status_code", "ERROR"), Tag::new("error", TagValue::Bool(true))]
        }
    };
    if !status.message.is_empty() {
        tags.push(Tag::text("otel.status_description", status.message));
    }
    tags
}

fn timestamp(unix_nanos: u64) -> Timestamp {
    (UNIX_EPOCH + Duration::from_nanos(unix_nanos)).into()
}

fn tags_of(attributes: Vec<KeyValue>) -> impl Iterator<Item = Tag> {
    attributes.into_iter().map(|attribute| Tag::new(attribute.key, tag_value(attribute.value)))
}

fn tag_value(value: Option<AnyValue>) -> TagValue {
    match value.and_then(|any| any.value) {
        Some(Value::StringValue(text)) => TagValue::Text(text),
        Some(Value::BoolValue(truth)) => TagValue::Bool(truth),
        Some(Value::IntValue(number)) => TagValue::Int(number),
        Some(Value::DoubleValue(number)) => TagValue::Float(number),
        Some(Value::BytesValue(bytes)) => TagValue::Bytes(bytes),
        // Jaeger has no lists or maps.
        other => TagValue::Text(as_json(other).to_string()),
    }
}

fn as_json(value: Option<Value>) -> serde_json::Value {
    match value {
        Some(Value::StringValue(text)) => json!(text),
        Some(Value::BoolValue(truth)) => json!(truth),
        Some(Value::IntValue(number)) => json!(number),
        Some(Value::DoubleValue(number)) => json!(number),
        Some(Value::BytesValue(bytes)) => json!(hex::encode(bytes)),
        Some(Value::ArrayValue(list)) => list.values.into_iter().map(|item| as_json(item.value)).collect(),
        Some(Value::KvlistValue(map)) => map
            .values
            .into_iter()
            .map(|entry| (entry.key, as_json(entry.value.and_then(|v| v.value))))
            .collect(),
        Some(Value::StringValueStrindex(_)) | None => json!(null),
    }
}
