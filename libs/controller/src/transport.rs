//! The HTTP/2 connections under a client, renewed with the client's certificate.

mod connections;

use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use kube::client::ConfigExt;
use kube::{Client, Config};
use parking_lot::Mutex;
use tower::{BoxError, ServiceBuilder};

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
        let latest = CurrentClient { certificate, client: connect(config.clone())?, checked: Instant::now() };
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
                && let Ok(client) = connect(self.config.clone())
            {
                (latest.client, latest.certificate) = (client, certificate);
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
fn connect(mut config: Config) -> anyhow::Result<Client> {
    if config.proxy_url.is_some() {
        config.default_retry = false;
        return Ok(Client::try_from(config)?);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(Duration::from_secs(10)));
    // Otherwise a request's body waits about 40 ms for the acknowledgement of its headers.
    tcp.set_nodelay(true);

    let mut tls =
        HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let connections = Arc::new(ConnectionPool::new(tls.enable_all_versions().wrap_connector(tcp)));

    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service_fn(move |request| connections.clone().send(request));
    Ok(Client::new(service, config.default_namespace))
}
