//! Installs logging and tracing for the process.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{BatchSpanProcessor, IdGenerator, RandomIdGenerator, SdkTracerProvider};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{EnvFilter, FilterExt, LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;

use crate::logs::LogFormat;
use crate::sdk_settings::SdkSettings;
use crate::trace::TraceIdGenerator;
use crate::{metrics, otlp};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How long a stopping process waits for a collector that may be dead.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static EXPORTS_SPANS: AtomicBool = AtomicBool::new(false);

/// Whether this process sends its spans anywhere. If not, they serve only to pass a trace on.
pub fn exports_spans() -> bool {
    EXPORTS_SPANS.load(Ordering::Relaxed)
}

/// The process's span exporter.
#[must_use = "call shutdown to send the last spans"]
pub struct Telemetry(SdkTracerProvider);

impl Telemetry {
    /// Logs to standard error as `RUST_LOG` and `WINDROSE_LOG_FORMAT` say, and exports spans as the
    /// `OTEL_*` variables say.
    ///
    /// With no usable OTLP endpoint, spans still get ids, so a trace passes through this process unbroken.
    /// Must be called inside a Tokio runtime.
    pub fn install(service: &str) -> anyhow::Result<Self> {
        let is_disabled = is_set_to("OTEL_SDK_DISABLED", "true");
        let (SdkSettings { sampler, batches }, sdk_warnings) = SdkSettings::read(&env_variable);
        let mut provider = SdkTracerProvider::builder()
            .with_sampler(sampler)
            .with_id_generator(TraceIdGenerator::default())
            .with_resource(resource(service));
        let (settings, warnings) = if is_disabled || is_set_to("OTEL_TRACES_EXPORTER", "none") {
            (None, Vec::new())
        } else {
            otlp::Settings::read(&env_variable)
        };
        if let Some(settings) = settings {
            let processor =
                BatchSpanProcessor::builder(otlp::Exporter::new(settings)).with_batch_config(batches);
            provider = provider.with_span_processor(processor.build());
            EXPORTS_SPANS.store(true, Ordering::Relaxed);
        }
        let provider = provider.build();

        let traced = filter_fn(move |metadata| !is_disabled && is_from_windrose(metadata));
        let spans = tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("windrose"))
            .with_location(false)
            .with_target(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(traced.with_max_level_hint(Level::INFO));
        let is_terminal = std::io::stderr().is_terminal();
        let env_filter =
            EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
        // Spans are filtered out, or the log layer would format their fields even if nothing is logged in them.
        let events = filter_fn(|metadata| metadata.is_event() && !may_quote_secrets(metadata));
        let logs = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_ansi(is_terminal)
            .event_format(LogFormat::choose(env_variable("WINDROSE_LOG_FORMAT").as_deref(), is_terminal)?)
            // A filter with no level hint cancels the hint of `env_filter`, and every `trace!` would be evaluated.
            .with_filter(env_filter.and(events.with_max_level_hint(Level::TRACE)));
        tracing_subscriber::registry().with(spans).with(logs).try_init().context("setting up logging")?;
        for warning in warnings.into_iter().chain(sdk_warnings) {
            tracing::warn!("{warning}");
        }

        let build: Family<[(&str, String); 2], Gauge> = metrics::register("build_info", "What runs here");
        build.get_or_create(&[("component", service.to_owned()), ("version", VERSION.to_owned())]).set(1);
        Ok(Self(provider))
    }

    pub async fn shutdown(self) {
        // The flush blocks its thread, and the exporter needs the runtime to keep running meanwhile.
        let flushed = tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(FLUSH_TIMEOUT)).await;
        if let Ok(Err(error)) = flushed {
            tracing::warn!(%error, "the last spans were not exported");
        }
    }
}

/// `OTEL_RESOURCE_ATTRIBUTES` overrides the default attributes, and `OTEL_SERVICE_NAME` overrides both.
fn resource(service: &str) -> Resource {
    let instance =
        env_variable("POD_NAME").unwrap_or_else(|| RandomIdGenerator::default().new_span_id().to_string());
    let attributes = [
        ("service.name", Some(format!("windrose-{service}"))),
        ("service.namespace", Some("windrose".to_owned())),
        ("service.version", Some(VERSION.to_owned())),
        ("service.instance.id", Some(instance)),
        ("k8s.pod.name", env_variable("POD_NAME")),
        ("k8s.namespace.name", env_variable("POD_NAMESPACE")),
    ];
    Resource::builder_empty()
        .with_attributes(attributes.into_iter().filter_map(|(key, value)| Some(KeyValue::new(key, value?))))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(env_variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}

fn is_set_to(name: &str, value: &str) -> bool {
    env_variable(name).is_some_and(|set| set.eq_ignore_ascii_case(value))
}

fn env_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Traces show what Windrose did, not the inner workings of its libraries.
fn is_from_windrose(metadata: &Metadata<'_>) -> bool {
    metadata.target().starts_with("windrose") && *metadata.level() <= Level::INFO
}

/// kube logs the whole body of a response that it cannot parse, and that may be a Secret.
fn may_quote_secrets(metadata: &Metadata<'_>) -> bool {
    metadata.target().starts_with("kube_client::client")
}
