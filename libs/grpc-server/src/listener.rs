//! The gRPC port of a service or of the gateway.

use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::TryFutureExt;
use futures::future::BoxFuture;
use http::{HeaderValue, Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::service::Routes;
use tower::util::BoxCloneService;
use tower::{Service, ServiceExt, service_fn};
use windrose_telemetry::admin::accept;

use crate::deadline::{self, Deadline};
use crate::rpc_span;
use crate::tls::{ServerTls, TlsProfile};
use crate::write_batching::batch_writes;

/// A header of `grpc.health.v1` responses: the version of the process that was asked about.
pub const VERSION_HEADER: &str = "windrose-version";
const VERSION: HeaderValue = HeaderValue::from_static(env!("CARGO_PKG_VERSION"));

/// A whole fleet reconnects at once when a replica dies. The kernel caps the backlog at its own limit.
const BACKLOG: u32 = 16_384;
/// HTTP/2 pings detect clients that vanished in the middle of a watch.
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// Longer than the API server keeps an idle connection to a webhook, so the two never close it at once.
const HTTP1_IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// The gateway's connection carries everyone's calls, and must outlive a wave of cancellations.
const MAX_EARLY_CANCELLATIONS: usize = 10_000;
/// The most that is buffered for each stream whose reader has stalled.
const SEND_BUFFER_BYTES: usize = 64 << 10;
/// A request for reflection holds one name, and anyone may send it.
const MAX_REFLECTION_BYTES: usize = 4 << 10;

/// A service that handles HTTP requests. Each request has its peer's [`SocketAddr`] as an extension.
pub trait Handler:
    Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send + 'static>
    + Clone
    + Send
    + 'static
{
}

impl<S> Handler for S where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send + 'static>
        + Clone
        + Send
        + 'static
{
}

/// Hides a handler's type, so that the HTTP server is compiled once and not once for each service.
type BoxHandler = BoxCloneService<Request<Body>, Response<Body>, Infallible>;

/// The flags of a [`Listener`].
#[derive(Clone, Debug, clap::Args)]
pub struct ListenOptions {
    /// Where to serve. Any address but loopback needs TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
    listen: SocketAddr,
    /// The PEM certificate chain to serve. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    tls_cert_file: Option<PathBuf>,
    /// The PEM key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_private_key_file: Option<PathBuf>,
    #[command(flatten)]
    profile: TlsProfile,
    /// How long calls in progress may go on after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
}

/// A port that is bound, but not served yet.
pub struct Listener {
    socket: TcpListener,
    tls: Option<ServerTls>,
    drain_timeout: Duration,
}

impl Listener {
    pub fn bind(options: &ListenOptions) -> anyhow::Result<Self> {
        let address = options.listen;
        let files = options.tls_cert_file.as_deref().zip(options.tls_private_key_file.as_deref());
        let tls = files
            .map(|(certificate, key)| ServerTls::load(certificate, key, &options.profile))
            .transpose()?;
        ensure!(
            tls.is_some() || address.ip().is_loopback(),
            "callers' tokens would reach {address} in plain text: \
             give --tls-cert-file and --tls-private-key-file, or listen on loopback"
        );
        ensure!(
            tls.is_some() || !options.profile.is_set(),
            "--tls-min-version and --tls-cipher-suites need --tls-cert-file, or {address} would serve plain text"
        );
        Ok(Self { socket: bind(address)?, tls, drain_timeout: options.drain_timeout })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Serves `service`, wrapped by [`with_middleware`], until `shutdown`.
    pub async fn serve<S: Handler>(self, service: S, shutdown: &CancellationToken) -> anyhow::Result<()> {
        self.serve_without_middleware(with_middleware(service), shutdown).await
    }

    /// Serves until `shutdown`. Then closes the port, so that clients move to another replica at once, and returns when
    /// the calls in progress have ended or `--drain-timeout` has passed.
    pub async fn serve_without_middleware<S: Handler>(
        self,
        service: S,
        shutdown: &CancellationToken,
    ) -> anyhow::Result<()> {
        self.serve_boxed(BoxHandler::new(service), shutdown).await
    }

    /// Neither generic nor `async`, so that the server is compiled once, here, and not in each service.
    fn serve_boxed(
        self,
        service: BoxHandler,
        shutdown: &CancellationToken,
    ) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(self.accept_connections(service, shutdown))
    }

    async fn accept_connections(
        self,
        service: BoxHandler,
        shutdown: &CancellationToken,
    ) -> anyhow::Result<()> {
        tracing::info!(address = %self.address()?, "serving");
        let mut connections = JoinSet::new();
        while let Some(stream) = shutdown.run_until_cancelled(accept(&self.socket)).await {
            connections.spawn(handle_connection(
                stream,
                self.tls.clone(),
                service.clone(),
                shutdown.child_token(),
            ));
            while connections.try_join_next().is_some() {}
        }
        drop(self.socket);
        let drained = async { while connections.join_next().await.is_some() {} };
        if tokio::time::timeout(self.drain_timeout, drained).await.is_err() {
            tracing::warn!(connections = connections.len(), "cutting off calls that have not ended");
        }
        Ok(())
    }
}

/// Gives each call a span and metrics, enforces its deadline, and adds the version to health responses.
pub fn with_middleware<S: Handler>(service: S) -> impl Handler {
    service_fn(move |request: Request<Body>| {
        let service = service.clone();
        let deadline = Deadline::of(request.headers());
        let is_health = request.uri().path().starts_with("/grpc.health.v1.Health/");
        let handle = move |request| deadline::enforce(deadline, service.oneshot(request));
        rpc_span::observe(request, handle).map_ok(move |mut response| {
            if is_health {
                response.headers_mut().entry(VERSION_HEADER).or_insert(VERSION);
            }
            response
        })
    })
}

async fn handle_connection(
    stream: TcpStream,
    tls: Option<ServerTls>,
    service: BoxHandler,
    shutdown: CancellationToken,
) {
    // These fail only for a connection that is already broken.
    let Ok(peer) = stream.set_nodelay(true).and_then(|()| stream.peer_addr()) else { return };
    let stream = match tls {
        None => Some(Either::Left(stream)),
        Some(tls) => shutdown.run_until_cancelled(tls.handshake(stream)).await.flatten().map(Either::Right),
    };
    if let Some(stream) = stream {
        batch_writes(stream, |batched| serve_http_connection(batched, peer, service, shutdown)).await;
    }
}

async fn serve_http_connection(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    peer: SocketAddr,
    service: BoxHandler,
    shutdown: CancellationToken,
) {
    let mut http = Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(HTTP1_IDLE_TIMEOUT);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        // A client would silently queue calls at an HTTP/2 limit. The gateway has its own limit, and refuses them.
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(MAX_EARLY_CANCELLATIONS)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .auto_date_header(false);
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        service.clone().oneshot(request.map(Body::new))
    });
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    // How a connection ended is its client's concern.
    tokio::select! {
        _ = &mut connection => return,
        () = shutdown.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

/// `[::]` stands for every address of both families, also on a kernel that has no IPv6.
pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = |address: SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let lacks_ipv6 = address.ip() == Ipv6Addr::UNSPECIFIED && TcpSocket::new_v6().is_err();
    let address = if lacks_ipv6 { (Ipv4Addr::UNSPECIFIED, address.port()).into() } else { address };
    listen(address).with_context(|| format!("listening on {address}"))
}

/// Both versions of server reflection, listing `services` and health.
pub fn reflection(services: &[&str]) -> anyhow::Result<Routes> {
    let builder = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(windrose_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // Lets a client print the details of an error.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(tonic_health::pb::health_server::SERVICE_NAME);
        services.iter().fold(builder, |builder, name| builder.with_service_name(*name))
    };
    let current = builder().build_v1()?.max_decoding_message_size(MAX_REFLECTION_BYTES);
    let alpha = builder().build_v1alpha()?.max_decoding_message_size(MAX_REFLECTION_BYTES);
    Ok(Routes::new(current).add_service(alpha))
}
