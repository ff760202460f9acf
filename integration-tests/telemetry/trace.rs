//! A trace as Jaeger has it, in a form that is easy to assert on.

use anyhow::{Context, Result};
use serde_json::Value;
use windrose_sandbox::Jaeger;
use windrose_telemetry::TraceParent;

use super::{items, text};

#[derive(Debug)]
pub(crate) struct Trace(pub Vec<Span>);

#[derive(Debug)]
pub(crate) struct Span {
    /// Like `fanout: reconcile ManifestWorkReplicaSet`.
    pub name: String,
    /// The ids of the traces that it links to.
    pub links: Vec<String>,
    id: Value,
    parent: Option<Value>,
    /// The span's own attributes, and then those of its process.
    tags: Vec<Value>,
}

impl Trace {
    pub(crate) async fn read(jaeger: &Jaeger, id: &str) -> Result<Self> {
        let trace = jaeger.trace(id).await?;
        let spans = items(&trace["spans"]).map(|span| {
            let process = &trace["processes"][text(&span["processID"])];
            let service = text(&process["serviceName"]).trim_start_matches("windrose-");
            let references =
                |kind| items(&span["references"]).filter(move |reference| reference["refType"] == kind);
            Span {
                name: format!("{service}: {}", text(&span["operationName"])),
                // Jaeger may drop an id's leading zeros.
                links: references("FOLLOWS_FROM")
                    .map(|reference| format!("{:0>32}", text(&reference["traceID"])))
                    .collect(),
                id: span["spanID"].clone(),
                parent: references("CHILD_OF").next().map(|reference| reference["spanID"].clone()),
                tags: items(&span["tags"]).chain(items(&process["tags"])).cloned().collect(),
            }
        });
        Ok(Self(spans.collect()))
    }

    pub(crate) fn span(&self, name: &str) -> Result<&Span> {
        let names = || self.0.iter().map(|span| &span.name).collect::<Vec<_>>();
        self.0.iter().find(|span| span.name == name).with_context(|| format!("no {name:?} in {:#?}", names()))
    }

    /// The names of the spans from the root down to this one.
    pub(crate) fn path_to(&self, name: &str) -> Result<Vec<String>> {
        let mut span = self.span(name)?;
        let mut path = vec![name.to_owned()];
        while let Some(parent) = &span.parent {
            let found = self.0.iter().find(|candidate| candidate.id == *parent);
            span = found.with_context(|| format!("the parent of {path:?} is missing"))?;
            path.insert(0, span.name.clone());
        }
        Ok(path)
    }
}

impl Span {
    /// Null if it has no such attribute.
    pub(crate) fn tag(&self, key: &str) -> &Value {
        self.tags.iter().find(|tag| tag["key"] == key).map_or(&Value::Null, |tag| &tag["value"])
    }
}

/// The id of the trace in a `traceparent` value.
pub(crate) fn id_in(stamp: &Value) -> Result<String> {
    Ok(stamp
        .as_str()
        .and_then(|traceparent| traceparent.split('-').nth(1))
        .context("there is no stamp")?
        .to_owned())
}

/// The id of the trace of a change that was made with `kubectl`.
pub(crate) fn id_of_generation(object: &Value) -> String {
    let metadata = &object["metadata"];
    TraceParent::of_generation(None, text(&metadata["uid"]), metadata["generation"].as_i64().unwrap())
        .trace_id()
}
