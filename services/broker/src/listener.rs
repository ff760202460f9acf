//! The port that agents connect to.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use jiff::Timestamp;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tower::ServiceExt;
use windrose_certs::Certificate;
use windrose_grpc_server::tls::Reloading;
use windrose_proto::cloudevents::cloud_event_service_server::CloudEventServiceServer;
use windrose_telemetry::ReadinessCheck;
use windrose_telemetry::admin::accept;

use crate::access::CallerIdentity;
use crate::handshake_limiter::HandshakeLimiter;
use crate::options::ListenerSettings;
use crate::service::{Broker, BrokerHandler};
use crate::tls::ListenerTls;

/// How much may be buffered for one stream of an agent that does not read, beside the event that is being sent.
const SEND_BUFFER_BYTES: usize = 32 << 10;

/// What is known about an agent's connection. Each request carries it as an extension.
#[derive(Clone)]
pub(crate) struct ConnectionInfo {
    /// Unique among the connections of this process.
    pub id: u64,
    /// When the connection was accepted, in Unix milliseconds.
    pub epoch: i64,
    /// The identity in the client certificate, if there is one.
    pub certificate_identity: Option<Arc<CallerIdentity>>,
    /// The CA bundle to send if the agent asks for it.
    pub ca_bundle: Option<Arc<[u8]>>,
}

/// What all connections share.
struct ListenerState {
    settings: ListenerSettings,
    service: CloudEventServiceServer<BrokerHandler>,
    handshake_limiter: HandshakeLimiter,
}

/// Serves for as long as the future is polled. Dropping the future closes every connection.
pub(crate) async fn serve(
    settings: &ListenerSettings,
    tls: Reloading<ListenerTls>,
    broker: Arc<Broker>,
    listening: &ReadinessCheck,
) -> Result<()> {
    let listener = windrose_grpc_server::bind(settings.listen)?;
    tracing::info!(address = %listener.local_addr()?, "serving");
    listening.set_ready();
    let service = CloudEventServiceServer::new(BrokerHandler(broker))
        .max_decoding_message_size(settings.max_received_bytes)
        .max_encoding_message_size(settings.max_sent_bytes);
    let state = Arc::new(ListenerState {
        settings: settings.clone(),
        service,
        handshake_limiter: HandshakeLimiter::default(),
    });
    let mut connections = JoinSet::new();
    for connection_id in 0.. {
        let tcp = accept(&listener).await;
        let from = tcp.peer_addr().ok();
        let server_tls = tls.get();
        let state = state.clone();
        connections.spawn(async move {
            if let Err(error) = serve_connection(tcp, server_tls, connection_id, &state).await {
                tracing::debug!(?from, error = format!("{error:#}"), "a connection has ended");
            }
        });
        while connections.try_join_next().is_some() {}
    }
    Ok(())
}

async fn serve_connection(
    tcp: TcpStream,
    server_tls: Arc<ListenerTls>,
    connection_id: u64,
    ListenerState { settings, service, handshake_limiter }: &ListenerState,
) -> Result<()> {
    tcp.set_nodelay(true)?;
    let handshake = async {
        // A client that has sent nothing yet costs no work, so it does not queue for a handshake.
        tcp.readable().await?;
        handshake_limiter.wait().await?;
        anyhow::Ok(server_tls.acceptor.accept(tcp).await?)
    };
    let stream = Box::pin(timeout(settings.handshake_timeout, handshake)).await??;
    let presented = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let certificate = presented.map(|der| Certificate::of_der(der)).transpose()?;
    // A connection does not outlive its certificate. The agent reconnects with the certificate that it has by then.
    let validity =
        certificate.as_ref().map(|certificate| certificate.not_after.duration_since(Timestamp::now()));
    let validity = validity.map(|left| Duration::try_from(left).unwrap_or_default());
    let age = settings.max_connection_age.map(|age| age.mul_f64(0.9 + fastrand::f64() / 5.0));
    let lifetime = validity.into_iter().chain(age).min().unwrap_or(Duration::MAX);

    let connection_info = ConnectionInfo {
        id: connection_id,
        epoch: Timestamp::now().as_millisecond(),
        certificate_identity: certificate
            .map(|certificate| CallerIdentity::new(certificate.subject.user, certificate.subject.groups)),
        ca_bundle: server_tls.ca_bundle.clone(),
    };
    // The TLS files are reloaded every second, and each copy would otherwise live as long as the connections that it
    // accepted.
    drop(server_tls);
    let service = service.clone();
    let calls = service_fn(move |mut request: http::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(connection_info.clone());
        service.clone().oneshot(request)
    });
    let serving = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(settings.ping_interval)
        .keep_alive_timeout(settings.ping_timeout)
        .max_concurrent_streams(settings.max_streams)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), calls);
    Ok(timeout(lifetime, serving)
        .await
        .context("the connection reached its maximum age, or its certificate expired")??)
}
