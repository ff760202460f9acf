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
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, TrustAnchor};
use rustls::{ClientConfig, RootCertStore};
use tonic::metadata::MetadataMap;
use tonic::transport::{ClientTlsConfig, Identity};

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
        let network_error = Arc::default();
        let builder = opentelemetry_otlp::SpanExporter::builder();
        let mut exporter = match settings.protocol {
            Protocol::Grpc => {
                let mut builder = builder
                    .with_tonic()
                    .with_endpoint(&settings.url)
                    .with_timeout(settings.timeout)
                    .with_metadata(MetadataMap::from_headers(settings.headers.clone()));
                if let Some(tls) = tls {
                    builder = builder.with_tls_config(tls.for_tonic());
                }
                builder.build()?
            }
            Protocol::HttpProtobuf => {
                let tls = tls.unwrap_or_default().for_rustls()?;
                builder
                    .with_http()
                    .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
                    .with_endpoint(&settings.url)
                    .with_timeout(settings.timeout)
                    .with_http_client(HttpClient::new(
                        tls,
                        settings.headers.clone(),
                        Arc::clone(&network_error),
                    ))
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

#[derive(Default)]
struct Tls {
    roots: Vec<TrustAnchor<'static>>,
    /// The client's certificate chain and its key, in PEM.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tls {
    fn read(settings: &Settings) -> Result<Self> {
        let mut store = RootCertStore::empty();
        if let Some(path) = &settings.ca_file {
            store.add_parsable_certificates(CertificateDer::pem_slice_iter(&read(path)?).flatten());
            ensure!(!store.is_empty(), "{} holds no certificate in PEM", path.display());
        } else {
            store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ensure!(!store.is_empty(), "the system has no CAs: set OTEL_EXPORTER_OTLP_CERTIFICATE");
        }
        let identity = match (&settings.client_certificate_file, &settings.client_key_file) {
            (Some(certificate), Some(key)) => Some((read(certificate)?, read(key)?)),
            (None, None) => None,
            _ => bail!("set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY"),
        };
        Ok(Self { roots: store.roots, identity })
    }

    fn for_tonic(self) -> ClientTlsConfig {
        let config = ClientTlsConfig::new().trust_anchors(self.roots);
        match self.identity {
            Some((chain, key)) => config.identity(Identity::from_pem(chain, key)),
            None => config,
        }
    }

    fn for_rustls(self) -> Result<ClientConfig> {
        #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
        let provider = rustls::crypto::ring::default_provider();
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(RootCertStore { roots: self.roots });
        let Some((chain, key)) = self.identity else { return Ok(config.with_no_client_auth()) };
        let chain = CertificateDer::pem_slice_iter(&chain).flatten().collect();
        // The parser's error can quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(&key).ok().context("the client key is not a key in PEM")?;
        config.with_client_auth_cert(chain, key).context("cannot use the client certificate")
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
