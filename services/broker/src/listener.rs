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
use windrose_telemetry::Gate;
use windrose_telemetry::admin::accept;

use crate::access::Identity;
use crate::handshake_limiter::Turnstile;
use crate::options::Settings;
use crate::service::{Broker, Service};
use crate::tls::Credentials;

/// How much may be buffered for one stream of an agent that does not read, beside the event that is being sent.
const SEND_BUFFER_BYTES: usize = 32 << 10;

/// What is known about an agent's connection. Each request carries it as an extension.
#[derive(Clone)]
pub(crate) struct Peer {
    /// Unique among the connections of this process.
    pub connection: u64,
    /// When the connection was accepted, in Unix milliseconds.
    pub epoch: i64,
    /// The identity in the client certificate, if there is one.
    pub certified: Option<Arc<Identity>>,
    /// The CA bundle to send if the agent asks for it.
    pub authorities: Option<Arc<[u8]>>,
}

/// What all connections share.
struct Port {
    settings: Settings,
    service: CloudEventServiceServer<Service>,
    turnstile: Turnstile,
}

/// Serves for as long as the future is polled. Dropping the future closes every connection.
pub(crate) async fn serve(
    settings: &Settings,
    tls: Reloading<Credentials>,
    broker: Arc<Broker>,
    listening: &Gate,
) -> Result<()> {
    let listener = windrose_grpc_server::bind(settings.listen)?;
    tracing::info!(address = %listener.local_addr()?, "serving");
    listening.open();
    let service = CloudEventServiceServer::new(Service(broker))
        .max_decoding_message_size(settings.max_received_bytes)
        .max_encoding_message_size(settings.max_sent_bytes);
    let state = Arc::new(Port { settings: settings.clone(), service, turnstile: Turnstile::default() });
    let mut connections = JoinSet::new();
    for connection_id in 0.. {
        let tcp = accept(&listener).await;
        let from = tcp.peer_addr().ok();
        let server_tls = tls.get();
        let state = state.clone();
        connections.spawn(async move {
            if let Err(error) = attend(tcp, server_tls, connection_id, &state).await {
                tracing::debug!(?from, error = format!("{error:#}"), "a connection has ended");
            }
        });
        while connections.try_join_next().is_some() {}
    }
    Ok(())
}

async fn attend(
    tcp: TcpStream,
    server_tls: Arc<Credentials>,
    connection_id: u64,
    Port { settings, service, turnstile: handshake_limiter }: &Port,
) -> Result<()> {
    tcp.set_nodelay(true)?;
    let handshake = async {
        // A client that has sent nothing yet costs no work, so it does not queue for a handshake.
        tcp.readable().await?;
        handshake_limiter.pass().await?;
        anyhow::Ok(server_tls.acceptor.accept(tcp).await?)
    };
    let stream = Box::pin(timeout(settings.handshake_deadline, handshake)).await??;
    let presented = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let certificate = presented.map(|der| Certificate::of_der(der)).transpose()?;
    // A connection does not outlive its certificate. The agent reconnects with the certificate that it has by then.
    let validity =
        certificate.as_ref().map(|certificate| certificate.not_after.duration_since(Timestamp::now()));
    let validity = validity.map(|left| Duration::try_from(left).unwrap_or_default());
    let age = settings.max_connection_age.map(|age| age.mul_f64(0.9 + fastrand::f64() / 5.0));
    let lifetime = validity.into_iter().chain(age).min().unwrap_or(Duration::MAX);

    let connection_info = Peer {
        connection: connection_id,
        epoch: Timestamp::now().as_millisecond(),
        certified: certificate
            .map(|certificate| Identity::new(certificate.subject.user, certificate.subject.groups)),
        authorities: server_tls.authorities.clone(),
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
