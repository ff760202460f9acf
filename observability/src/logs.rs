//! Log lines that name the trace which they belong to.

use std::fmt;

use anyhow::bail;
use opentelemetry::trace::{SpanId, TraceContextExt, TraceId};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, format};
use tracing_subscriber::registry::LookupSpan;

/// How log lines are written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LogFormat {
    /// One JSON object on each line.
    Json,
    Text,
}

impl LogFormat {
    /// The format that was asked for. By default: text on a terminal, and JSON anywhere else.
    pub(crate) fn choose(requested: Option<&str>, is_terminal: bool) -> anyhow::Result<Self> {
        Ok(match requested {
            Some("json") => Self::Json,
            Some("text") => Self::Text,
            Some(other) => bail!("WINDROSE_LOG_FORMAT must be json or text, not {other:?}"),
            None if is_terminal => Self::Text,
            None => Self::Json,
        })
    }
}

impl<S, N> FormatEvent<S, N> for LogFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match self {
            Self::Json => writeln!(line, "{}", as_json(event)?),
            Self::Text => format().format_event(context, line, event),
        }
    }
}

fn as_json(event: &Event<'_>) -> Result<Value, fmt::Error> {
    let mut fields = EventFields::default();
    let mut time = String::new();
    event.record(&mut fields);
    SystemTime.format_time(&mut Writer::new(&mut time))?;
    let EventFields(mut line) = fields;
    // An event from the `log` crate carries its target and source location in `log.*` fields.
    let target = line.remove("log.target").unwrap_or_else(|| event.metadata().target().into());
    line.retain(|name, _| !name.starts_with("log."));
    let mut set = |name: &str, value| line.insert(name.to_owned(), value);
    set("timestamp", time.into());
    set("level", event.metadata().level().as_str().into());
    set("target", target);
    if let Some((trace, span)) = current_ids() {
        set("trace_id", trace.to_string().into());
        set("span_id", span.to_string().into());
    }
    Ok(line.into())
}

fn current_ids() -> Option<(TraceId, SpanId)> {
    opentelemetry::Context::map_current(|context| {
        let span = context.span();
        let ids = span.span_context();
        ids.is_valid().then(|| (ids.trace_id(), ids.span_id()))
    })
}

/// Collects an event's fields as a JSON object.
#[derive(Default)]
struct EventFields(Map<String, Value>);

impl EventFields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().to_owned(), value.into());
    }
}

impl Visit for EventFields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, pipe};
    use std::sync::Arc;

    use opentelemetry::trace::TracerProvider;
    use opentelemetry_sdk::trace::SdkTracerProvider;
    use tracing_subscriber::prelude::*;

    use super::*;
    use crate::TraceParent;

    #[test]
    fn a_line_is_one_object_with_the_ids_of_its_span() {
        let (mut logged, log) = pipe().unwrap();
        let provider = SdkTracerProvider::builder().build();
        let subscriber = tracing_subscriber::registry()
            .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("test")))
            .with(tracing_subscriber::fmt::layer().event_format(LogFormat::Json).with_writer(Arc::new(log)));
        let parent = tracing::subscriber::with_default(subscriber, || {
            let span = tracing::info_span!("work");
            span.in_scope(|| tracing::warn!(works = 3, refusal = "two\n\"lines\"", "cannot write"));
            tracing::info!("outside");
            TraceParent::of(&span).unwrap()
        });
        let mut text = String::new();
        logged.read_to_string(&mut text).unwrap();
        let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let [inside, outside] = &lines[..] else { panic!("{text}") };
        let field = |name: &str| inside[name].as_str().unwrap();
        assert_eq!(format!("00-{}-{}-01", field("trace_id"), field("span_id")), parent.to_string());
        assert_eq!(["level", "message", "refusal"].map(field), ["WARN", "cannot write", "two\n\"lines\""]);
        assert_eq!((&inside["works"], outside.get("trace_id")), (&Value::from(3), None));
    }

    #[test]
    fn an_unknown_format_is_refused() {
        assert_eq!(LogFormat::choose(None, false).unwrap(), LogFormat::Json);
        assert_eq!(LogFormat::choose(Some("json"), true).unwrap(), LogFormat::Json);
        assert!(LogFormat::choose(Some("yaml"), true).unwrap_err().to_string().contains("json or text"));
    }
}
