//! The part of the `jaeger.api_v2` wire format that the relay sends.

use prost::Message;
use prost_types::{Duration, Timestamp};

pub(super) const POST_SPANS: &str = "/jaeger.api_v2.CollectorService/PostSpans";

#[derive(Message)]
pub(super) struct PostSpansRequest {
    #[prost(message, optional, tag = "1")]
    pub(super) batch: Option<Batch>,
}

#[derive(Message)]
pub(super) struct Batch {
    #[prost(message, repeated, tag = "1")]
    pub(super) spans: Vec<Span>,
    #[prost(message, optional, tag = "2")]
    pub(super) process: Option<Process>,
}

#[derive(Message)]
pub(super) struct Process {
    #[prost(string, tag = "1")]
    pub(super) service_name: String,
    #[prost(message, repeated, tag = "2")]
    pub(super) tags: Vec<Tag>,
}

#[derive(Message)]
pub(super) struct Span {
    #[prost(bytes, tag = "1")]
    pub(super) trace_id: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub(super) span_id: Vec<u8>,
    #[prost(string, tag = "3")]
    pub(super) operation_name: String,
    #[prost(message, repeated, tag = "4")]
    pub(super) references: Vec<Reference>,
    #[prost(message, optional, tag = "6")]
    pub(super) start_time: Option<Timestamp>,
    #[prost(message, optional, tag = "7")]
    pub(super) duration: Option<Duration>,
    #[prost(message, repeated, tag = "8")]
    pub(super) tags: Vec<Tag>,
    #[prost(message, repeated, tag = "9")]
    pub(super) logs: Vec<Log>,
}

#[derive(Message, PartialEq)]
pub(super) struct Reference {
    #[prost(bytes, tag = "1")]
    pub(super) trace_id: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub(super) span_id: Vec<u8>,
    /// On the wire an enum of two values: `CHILD_OF` and `FOLLOWS_FROM`.
    #[prost(bool, tag = "3")]
    pub(super) follows_from: bool,
}

#[derive(Message)]
pub(super) struct Log {
    #[prost(message, optional, tag = "1")]
    pub(super) timestamp: Option<Timestamp>,
    #[prost(message, repeated, tag = "2")]
    pub(super) fields: Vec<Tag>,
}

#[derive(Message, PartialEq)]
pub(super) struct Tag {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(int32, tag = "2")]
    value_type: i32,
    #[prost(oneof = "TagValue", tags = "3, 4, 5, 6, 7")]
    value: Option<TagValue>,
}

#[derive(prost::Oneof, PartialEq)]
pub(super) enum TagValue {
    #[prost(string, tag = "3")]
    Text(String),
    #[prost(bool, tag = "4")]
    Bool(bool),
    #[prost(int64, tag = "5")]
    Int(i64),
    #[prost(double, tag = "6")]
    Float(f64),
    #[prost(bytes, tag = "7")]
    Bytes(Vec<u8>),
}

impl Tag {
    pub(super) fn new(key: impl Into<String>, value: TagValue) -> Self {
        let value_type = match value {
            TagValue::Text(_) => 0,
            TagValue::Bool(_) => 1,
            TagValue::Int(_) => 2,
            TagValue::Float(_) => 3,
            TagValue::Bytes(_) => 4,
        };
        Self { key: key.into(), value_type, value: Some(value) }
    }

    pub(super) fn text(key: &str, value: impl Into<String>) -> Self {
        Self::new(key, TagValue::Text(value.into()))
    }
}
