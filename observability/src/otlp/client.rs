//! A client of the collector, for either protocol.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use opentelemetry_otlp::{WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkError;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tonic::metadata::MetadataMap;
use tonic::transport::{ClientTlsConfig, Endpoint, Identity};
use windrose_dial::{Connector, Proxy, TrustStore, system_certificates};

use super::http_client::HttpClient;
use super::settings::{Protocol, Settings};

/// OpenTelemetry's exporter, which encodes, compresses and retries.
#[derive(Debug)]
pub(super) struct Client {
    exporter: opentelemetry_otlp::SpanExporter,
    /// Why the last HTTP request got no answer. The library says only "network error".
    network_error: Arc<Mutex<Option<anyhow::Error>>>,
}

impl Client {
    /// Reads the certificates. Connects at the first export.
    pub(super) fn new(settings: &Settings, resource: &Resource) -> Result<Self> {
        let tls = if settings.url.starts_with("https://") { Some(Tls::read(settings)?) } else { None };
        let trusted = tls.as_ref().map(|tls| &tls.trusted[..]).unwrap_or_default();
        let proxy = if tls.is_some() { Proxy::from_env(&settings.url.parse()?)? } else { None };
        let connector = Connector::new(proxy, trusted)?;
        let network_error = Arc::default();
        let builder = opentelemetry_otlp::SpanExporter::builder();
        let mut exporter = match settings.protocol {
            Protocol::Grpc => {
                let mut endpoint = Endpoint::from_shared(settings.url.clone())?.timeout(settings.timeout);
                if let Some(tls) = tls {
                    endpoint = tls.configure(endpoint)?;
                }
                let channel = match settings.url.starts_with("unix://") {
                    true => endpoint.connect_lazy(),
                    false => endpoint.connect_with_connector_lazy(connector),
                };
                builder
                    .with_tonic()
                    .with_channel(channel)
                    .with_timeout(settings.timeout)
                    .with_metadata(MetadataMap::from_headers(settings.headers.clone()))
                    .build()?
            }
            Protocol::HttpProtobuf => {
                let tls = tls.map_or_else(trusting_nobody, Tls::for_rustls)?;
                builder
                    .with_http()
                    .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
                    .with_endpoint(&settings.url)
                    .with_timeout(settings.timeout)
                    .with_http_client(HttpClient::new(connector, tls, settings, Arc::clone(&network_error)))
                    .build()?
            }
        };
        exporter.set_resource(resource);
        Ok(Self { exporter, network_error })
    }

    /// An error never quotes the collector's answer, which could repeat a header.
    pub(super) async fn export(&self, batch: Vec<SpanData>) -> Result<()> {
        self.exporter.export(batch).await.map_err(|error| match (self.network_error.lock().take(), error) {
            (Some(cause), _) => cause,
            (None, OTelSdkError::InternalFailure(message)) => anyhow!(message),
            (None, error) => error.into(),
        })
    }
}

struct Tls {
    trusted: Vec<CertificateDer<'static>>,
    /// The client's certificate chain and its key, in PEM.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tls {
    fn read(settings: &Settings) -> Result<Self> {
        let trusted: Vec<_> = match &settings.ca_file {
            Some(path) => CertificateDer::pem_slice_iter(&read(path)?).flatten().collect(),
            None => system_certificates(),
        };
        match &settings.ca_file {
            Some(path) => ensure!(!trusted.is_empty(), "{} holds no certificate in PEM", path.display()),
            None => ensure!(!trusted.is_empty(), "the system has no CAs: set OTEL_EXPORTER_OTLP_CERTIFICATE"),
        }
        let identity = match (&settings.client_certificate_file, &settings.client_key_file) {
            (Some(certificate), Some(key)) => Some((read(certificate)?, read(key)?)),
            (None, None) => None,
            _ => bail!("set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY"),
        };
        Ok(Self { trusted, identity })
    }

    fn configure(self, endpoint: Endpoint) -> Result<Endpoint> {
        let config = match self.identity {
            Some((chain, key)) => ClientTlsConfig::new().identity(Identity::from_pem(chain, key)),
            None => ClientTlsConfig::new(),
        };
        Ok(endpoint.tls_config_with_verifier(config, TrustStore::new(self.trusted)?)?)
    }

    fn for_rustls(self) -> Result<ClientConfig> {
        let config = TrustStore::new(self.trusted)?.client_config()?;
        let Some((chain, key)) = self.identity else { return Ok(config.with_no_client_auth()) };
        let chain = CertificateDer::pem_slice_iter(&chain).flatten().collect();
        // The parser's error can quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(&key).ok().context("the client key is not a key in PEM")?;
        config.with_client_auth_cert(chain, key).context("cannot use the client certificate")
    }
}

/// For a collector without TLS, whose connector needs a configuration all the same.
pub(super) fn trusting_nobody() -> Result<ClientConfig> {
    #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
    let provider = rustls::crypto::ring::default_provider();
    let config =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(config.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
