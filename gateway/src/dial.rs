//! Connections to the services.

use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::BoxFuture;
use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tonic::body::Body;
use tower::{BoxError, Service};

use crate::Options;
use crate::ca_bundle::CaBundleVerifier;

/// For TCP and TLS together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A replica that hangs is given up on within twice this time.
const PING_INTERVAL: Duration = Duration::from_secs(4);
/// The most that is buffered for a reader that has stalled.
const STREAM_WINDOW: u32 = 64 << 10;
/// All callers share one connection. This is more than `--max-streams` stalled readers can use up.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;

/// An HTTP/2 client that keeps one connection. It connects on first use, and again after each failure.
pub(crate) type ReplicaClient = hyper_util::client::legacy::Client<TimeoutConnector, Body>;

/// Creates the clients for replicas, all with the same TLS configuration.
#[derive(Clone)]
pub(crate) struct Dialer(ClientConfig);

impl Dialer {
    pub(crate) fn new(options: &Options) -> anyhow::Result<Self> {
        let bundle = options.backend_ca_file.as_deref().map(CaBundleVerifier::open).transpose()?;
        let uses_tls = options.backends.iter().any(|flag| flag.target.origin.scheme_str() == Some("https"));
        ensure!(!(uses_tls && bundle.is_none()), "an https backend needs a certificate in --backend-ca-file");
        let crypto = CryptoProvider::get_default().context("the process has no TLS provider")?.clone();
        let tls = ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions()?;
        let tls = match bundle {
            Some(bundle) => tls.dangerous().with_custom_certificate_verifier(Arc::new(bundle)),
            None => tls.with_root_certificates(RootCertStore::empty()),
        };
        let mut tls = tls.with_no_client_auth();
        // A resumed session would not be verified against the current CA bundle.
        tls.resumption = rustls::client::Resumption::disabled();
        Ok(Self(tls))
    }

    /// A client that requires a certificate for `name`, whatever address it connects to.
    pub(crate) fn client(&self, name: ServerName<'static>) -> ReplicaClient {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(self.0.clone())
            .https_or_http()
            .with_server_name_resolver(FixedServerNameResolver::new(name))
            .enable_http2()
            .wrap_connector(tcp);
        hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_only(true)
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_INTERVAL)
            .http2_initial_stream_window_size(STREAM_WINDOW)
            .http2_initial_connection_window_size(CONNECTION_WINDOW)
            // Late frames of cancelled calls count towards this limit, and reaching it would end everyone's calls.
            .http2_max_local_error_reset_streams(None)
            .build(TimeoutConnector(connector))
    }
}

/// A connector with a timeout, for a replica that accepts the connection and then hangs in the handshake.
#[derive(Clone)]
pub(crate) struct TimeoutConnector(HttpsConnector<HttpConnector>);

impl Service<Uri> for TimeoutConnector {
    type Response = <HttpsConnector<HttpConnector> as Service<Uri>>::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut task::Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, origin: Uri) -> Self::Future {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, self.0.call(origin));
        Box::pin(async { connecting.await.map_err(|_| format!("no connection within {CONNECT_TIMEOUT:?}"))? })
    }
}
