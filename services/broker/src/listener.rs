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
use crate::options::Settings;
use crate::service::{Broker, Service};
use crate::tls::Credentials;
use crate::turnstile::Turnstile;

/// What may wait in memory for one stream of an agent that does not read, beside the event in hand.
const SEND_BUFFER_BYTES: usize = 32 << 10;

/// The other end of a connection. Each request carries it as an extension.
#[derive(Clone)]
pub(crate) struct Peer {
    /// Tells this connection from the others.
    pub connection: u64,
    /// When it was accepted, in Unix milliseconds.
    pub epoch: i64,
    /// Who its certificate says that it is.
    pub certified: Option<Arc<Identity>>,
    /// What it is told if it asks whom to trust.
    pub authorities: Option<Arc<[u8]>>,
}

/// What all connections share.
struct Port {
    settings: Settings,
    service: CloudEventServiceServer<Service>,
    turnstile: Turnstile,
}

/// Serves for as long as it is polled. Dropping it closes every connection.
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
    let port = Arc::new(Port { settings: settings.clone(), service, turnstile: Turnstile::default() });
    let mut connections = JoinSet::new();
    for number in 0.. {
        let tcp = accept(&listener).await;
        let from = tcp.peer_addr().ok();
        let credentials = tls.get();
        let port = port.clone();
        connections.spawn(async move {
            if let Err(error) = attend(tcp, credentials, number, &port).await {
                tracing::debug!(?from, error = format!("{error:#}"), "a connection has ended");
            }
        });
        while connections.try_join_next().is_some() {}
    }
    Ok(())
}

async fn attend(
    tcp: TcpStream,
    credentials: Arc<Credentials>,
    connection: u64,
    Port { settings, service, turnstile }: &Port,
) -> Result<()> {
    tcp.set_nodelay(true)?;
    let handshake = async {
        // The work begins when the peer speaks.
        tcp.readable().await?;
        turnstile.pass().await?;
        anyhow::Ok(credentials.acceptor.accept(tcp).await?)
    };
    let stream = Box::pin(timeout(settings.handshake_deadline, handshake)).await??;
    let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let certificate = shown.map(|der| Certificate::of_der(der)).transpose()?;
    // A connection does not outlive its certificate. The agent comes back with the one that it has by then.
    let validity = certificate.as_ref().map(|it| it.not_after.duration_since(Timestamp::now()));
    let validity = validity.map(|left| Duration::try_from(left).unwrap_or_default());
    let age = settings.max_connection_age.map(|age| age.mul_f64(0.9 + fastrand::f64() / 5.0));
    let lifetime = validity.into_iter().chain(age).min().unwrap_or(Duration::MAX);

    let peer = Peer {
        connection,
        epoch: Timestamp::now().as_millisecond(),
        certified: certificate.map(|it| Identity::new(it.subject.user, it.subject.groups)),
        authorities: credentials.authorities.clone(),
    };
    // The files are read every second, and each reading would otherwise last as long as its connections.
    drop(credentials);
    let service = service.clone();
    let calls = service_fn(move |mut request: http::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer.clone());
        service.clone().oneshot(request)
    });
    let serving = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(settings.ping_interval)
        .keep_alive_timeout(settings.ping_timeout)
        .max_concurrent_streams(settings.max_streams)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), calls);
    Ok(timeout(lifetime, serving).await.context("its time is up")??)
}
