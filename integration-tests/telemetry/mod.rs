//! Traces in a real Jaeger, and metrics in a real Prometheus.

mod cap;
mod changes;
mod monitoring;
pub(crate) mod trace;
mod wide;

use serde_json::Value;

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
