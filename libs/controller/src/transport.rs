//! The HTTP/2 connections under a client, renewed with the client's certificate.

mod connections;

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Request, Response};
use hyper::body::Bytes;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tower::{BoxError, Service, ServiceBuilder};
use windrose_dial::{Connector, Proxy, TrustStore, describe};

use self::connections::ConnectionPool;
pub(crate) use self::connections::is_watch;

/// The least time between two reads of the client certificate's file.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Reconnects when the client certificate's file changes.
///
/// The API server checks a connection's certificate on every request, so a renewed certificate needs a new
/// connection. Open watches stay on the old connection until they end.
pub(crate) struct Transport {
    config: Config,
    latest: Mutex<CurrentClient>,
}

/// A client, and the certificate that it was built with.
struct CurrentClient {
    client: Client,
    certificate: Option<Vec<u8>>,
    checked: Instant,
}

impl Transport {
    pub(crate) fn new(config: Config) -> anyhow::Result<Self> {
        let certificate = certificate_file(&config);
        let latest = CurrentClient { certificate, client: connect(&config)?, checked: Instant::now() };
        Ok(Self { config, latest: Mutex::new(latest) })
    }

    pub(crate) fn current(&self) -> Client {
        let mut latest = self.latest.lock();
        if latest.certificate.is_some() && latest.checked.elapsed() >= RECHECK_INTERVAL {
            latest.checked = Instant::now();
            let certificate = certificate_file(&self.config);
            // Connecting fails while the key file does not match the new certificate. A later check tries again.
            if certificate.is_some()
                && certificate != latest.certificate
                && let Ok(client) = connect(&self.config)
            {
                latest.client = client;
                latest.certificate = certificate;
            }
        }
        latest.client.clone()
    }
}

fn certificate_file(config: &Config) -> Option<Vec<u8>> {
    std::fs::read(config.auth_info.client_certificate.as_ref()?).ok()
}

/// Builds a client that shares a few HTTP/2 connections. kube's own transport is HTTP/1.1, which costs a connection
/// for each watch and each concurrent write.
fn connect(config: &Config) -> anyhow::Result<Client> {
    let connections = Arc::new(ConnectionPool::new(connector(config, true)?));
    client(config, tower::service_fn(move |request| connections.clone().send(request)))
}

/// A client that has a connection for each request in progress, and does not retry.
pub fn connect_http1(config: &Config) -> anyhow::Result<Client> {
    let mut pool = legacy::Client::builder(TokioExecutor::new());
    client(config, pool.pool_timer(TokioTimer::new()).build(connector(config, false)?))
}

fn connector(config: &Config, offers_http2: bool) -> anyhow::Result<HttpsConnector<Connector>> {
    let proxy = config.proxy_url.as_ref().map(|url| url.to_string().parse::<Proxy>()).transpose()?;
    let trusted: Vec<_> = config.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect();
    let mut tls = config.rustls_client_config()?;
    // As in client-go, a proxy is shown the client's certificate, and `insecure-skip-tls-verify` covers it.
    let mut proxy_tls = tls.clone();
    if !config.accept_invalid_certs {
        // With a CA file, as in a pod, kube's own verifier stays: it reloads that file.
        if !trusted.is_empty() && config.root_cert_file.is_none() {
            tls.dangerous().set_certificate_verifier(TrustStore::new(trusted.clone())?);
        }
        if proxy.as_ref().is_some_and(Proxy::has_tls) {
            proxy_tls.dangerous().set_certificate_verifier(TrustStore::with_system(&trusted)?);
        }
    }
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let connector = Connector::with_proxy_tls(proxy, proxy_tls);
    Ok(match offers_http2 {
        true => builder.enable_all_versions().wrap_connector(connector),
        false => builder.enable_http1().wrap_connector(connector),
    })
}

/// Adds the server's address and the credentials to each request.
fn client<S, B>(config: &Config, http: S) -> anyhow::Result<Client>
where
    S: Service<Request<Body>, Response = Response<B>, Error = legacy::Error> + Clone + Send + 'static,
    S::Future: Send,
    B: hyper::body::Body<Data = Bytes, Error = hyper::Error> + Send + 'static,
{
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        // kube prints only an error's own text, and this one's is "client error (Connect)" whatever the cause.
        .map_err(|error: legacy::Error| BoxError::from(describe(error.source().unwrap_or(&error))))
        .service(http);
    Ok(Client::new(service, config.default_namespace.clone()))
}
