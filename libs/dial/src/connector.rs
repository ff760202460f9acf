//! Opens a connection to a server, directly or by a tunnel through a proxy.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, Uri};
use hyper_rustls::MaybeHttpsStream;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::SocksV5;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tower::{BoxError, Service, ServiceExt, service_fn};

use crate::proxy::{Protocol, port_of};
use crate::{Proxy, TrustStore, describe};

/// How long a TCP connection may take, and then the tunnel.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// Carries bytes to the server as they are. It is `Https` if the way to the proxy is encrypted.
pub type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

/// A connector for hyper and tonic. It starts no TLS with the server. The default has no proxy.
#[derive(Clone, Default)]
pub struct Connector {
    proxy: Option<Proxy>,
    proxy_tls: Option<Arc<ClientConfig>>,
}

impl Connector {
    /// An HTTPS proxy is verified against `trusted` and the system's CAs.
    pub fn new(proxy: Option<Proxy>, trusted: &[CertificateDer<'static>]) -> Result<Self> {
        if !proxy.as_ref().is_some_and(Proxy::has_tls) {
            return Ok(Self { proxy, proxy_tls: None });
        }
        let tls = TrustStore::with_system(trusted)?.client_config()?.with_no_client_auth();
        Ok(Self::with_proxy_tls(proxy, tls))
    }

    /// An HTTPS proxy is reached with `tls`, which must offer no HTTP/2.
    pub fn with_proxy_tls(proxy: Option<Proxy>, tls: ClientConfig) -> Self {
        let proxy_tls = proxy.as_ref().is_some_and(Proxy::has_tls).then(|| Arc::new(tls));
        Self { proxy, proxy_tls }
    }

    /// An error about the proxy has no source, so that even its root cause names the proxy.
    pub async fn connect(&self, server: Uri) -> Result<Stream> {
        let Some(proxy) = &self.proxy else { return connect_tcp(server).await.map(Stream::Http) };
        self.tunnel(proxy, server).await.map_err(|error| anyhow!("the proxy {proxy}: {}", describe(&*error)))
    }

    async fn tunnel(&self, proxy: &Proxy, server: Uri) -> Result<Stream> {
        let tcp = connect_tcp(proxy.address.clone()).await?;
        let handshake = async {
            let stream = match &self.proxy_tls {
                Some(tls) => {
                    let host = proxy.address.host().unwrap_or_default().trim_matches(['[', ']']);
                    let name = ServerName::try_from(host.to_owned())?;
                    let secured = TlsConnector::from(tls.clone()).connect(name, TokioIo::new(tcp)).await?;
                    Stream::Https(TokioIo::new(secured))
                }
                None => Stream::Http(tcp),
            };
            match proxy.protocol {
                Protocol::Http | Protocol::Https => http_tunnel(stream, proxy, &server).await,
                Protocol::Socks5 => socks_tunnel(stream, proxy, server).await,
            }
        };
        timeout(STEP_TIMEOUT, handshake).await.map_err(|_| anyhow!("no answer within {STEP_TIMEOUT:?}"))?
    }
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Stream, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut TaskContext<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { Ok(connector.connect(server).await?) })
    }
}

async fn connect_tcp(address: Uri) -> Result<TokioIo<TcpStream>> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(STEP_TIMEOUT));
    // Otherwise a request's body waits about 40 ms for the acknowledgement of its headers.
    tcp.set_nodelay(true);
    Ok(tcp.oneshot(address).await?)
}

/// hyper-util's tunnel drops the status, which tells a proxy's policy from a server that is down.
async fn http_tunnel(stream: Stream, proxy: &Proxy, server: &Uri) -> Result<Stream> {
    let target = format!("{}:{}", server.host().context("the server has no host")?, port_of(server));
    let mut request = Request::connect(&target).header(HOST, &target);
    if let Some((user, password)) = &proxy.credentials {
        let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
        request = request.header(PROXY_AUTHORIZATION, format!("Basic {encoded}"));
    }
    let request = request.body(String::new())?;
    let (mut sender, connection) =
        hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(stream).await?;
    let granted = async {
        let status = sender.send_request(request).await?.status();
        ensure!(status.is_success(), "it answers {status} to CONNECT {target}");
        Ok(())
    };
    // In each protocol that we speak the client begins, so nothing has been read past the response.
    let released = async { anyhow::Ok(connection.without_shutdown().await?.io) };
    tokio::try_join!(granted, released).map(|((), stream)| stream)
}

async fn socks_tunnel(stream: Stream, proxy: &Proxy, server: Uri) -> Result<Stream> {
    let mut stream = Some(stream);
    let connected = service_fn(move |_: Uri| ready(stream.take().context("the connection is in use")));
    let mut socks = SocksV5::new(proxy.address.clone(), connected);
    if let Some((user, password)) = proxy.credentials.clone() {
        socks = socks.with_auth(user, password);
    }
    Ok(socks.oneshot(server).await?)
}
