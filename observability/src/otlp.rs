//! Exports spans by OTLP. Whatever goes wrong here costs the spans, and nothing else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use self::client::Client;
pub(crate) use self::settings::Settings;
pub use self::settings::check_otlp_endpoint;

mod client;
mod http_client;
mod settings;

/// The least time between two warnings about failed exports.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Sends batches to the collector, and logs those that are lost.
#[derive(Debug)]
pub(crate) struct Exporter {
    settings: Settings,
    resource: Resource,
    /// The SDK exports from a thread of its own, which has no runtime.
    runtime: Handle,
    /// Dropped after a failure, so that certificates that were missing or have been renewed are read again.
    client: Mutex<Option<Arc<Client>>>,
    losses: Mutex<Losses>,
}

impl Exporter {
    /// Must be called inside a Tokio runtime.
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            settings,
            resource: Resource::builder_empty().build(),
            runtime: Handle::current(),
            client: Mutex::default(),
            losses: Mutex::default(),
        }
    }

    async fn send(&self, batch: Vec<SpanData>) -> Result<()> {
        let cached = self.client.lock().take();
        let client = match cached {
            Some(client) => client,
            None => {
                let _runtime = self.runtime.enter();
                Arc::new(Client::new(&self.settings, &self.resource)?)
            }
        };
        let timeout = self.settings.timeout;
        let sender = client.clone();
        // The library's own timeout does not cover connecting.
        let export = async move { tokio::time::timeout(timeout, sender.export(batch)).await };
        self.runtime.spawn(export).await?.map_err(|_| anyhow!("no answer within {timeout:?}"))??;
        *self.client.lock() = Some(client);
        Ok(())
    }
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let size = batch.len();
        self.send(batch).await.map_err(|error| {
            let error = windrose_dial::explain_tls(&format!("{error:#}"));
            let lost_spans = self.losses.lock().record(size, Instant::now());
            if let Some(lost_spans) = lost_spans {
                tracing::warn!(endpoint = self.settings.url, lost_spans, error, "cannot export spans");
            }
            OTelSdkError::InternalFailure(error)
        })
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.resource = resource.clone();
    }
}

/// Bounds the rate of warnings.
#[derive(Debug, Default)]
struct Losses {
    last_warning: Option<Instant>,
    unreported_spans: usize,
}

impl Losses {
    /// If a warning is due, returns the number of spans that were lost since the last one.
    fn record(&mut self, spans: usize, now: Instant) -> Option<usize> {
        self.unreported_spans += spans;
        if self.last_warning.is_some_and(|last| now < last + WARNING_INTERVAL) {
            return None;
        }
        self.last_warning = Some(now);
        Some(std::mem::take(&mut self.unreported_spans))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_warning_a_minute_counts_every_lost_span() {
        let start = Instant::now();
        let mut losses = Losses::default();
        let warnings = [0, 1, 59, 60, 61].map(|second| losses.record(5, start + Duration::from_secs(second)));
        assert_eq!(warnings, [Some(5), None, None, Some(15), None]);
    }
}
