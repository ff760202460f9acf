//! The client of the CloudEvents gRPC service.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status, Streaming};
use windrose_controller::root_cause;
use windrose_dial::{Stream, explain_tls};
use windrose_proto::cloudevents::cloud_event_service_client::CloudEventServiceClient;
use windrose_proto::cloudevents::{CloudEvent, PublishRequest, SubscriptionRequest};

use crate::config::GrpcConfig;
use crate::{DataType, Event, PeerRole};

/// The response header by which a server confirms a subscription.
pub const SUBSCRIPTION_HEADER: &str = "subscription-id";
/// The response header by which a server promises to mark the end of each resync that has a request id.
pub const MARKS_ENDS_HEADER: &str = "windrose-resync-end";
/// As a request header, asks for the CAs that may sign the server's certificate. As a response header, holds them.
pub const CA_BUNDLE_HEADER: &str = "windrose-authorities-bin";

const CALL_DEADLINE: Duration = Duration::from_secs(30);
/// How long an agent waits for a connection, its handshake included.
pub const CONNECT_DEADLINE: Duration = Duration::from_secs(20);
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// Go's gRPC servers disconnect a client that pings more often.
const SHORTEST_PING_INTERVAL: Duration = Duration::from_secs(10);

/// A client with one connection, which is opened on first use and again after it is lost. Clones share it.
#[derive(Clone)]
pub struct GrpcClient {
    client: CloudEventServiceClient<Channel>,
    config: Arc<GrpcConfig>,
}

/// The stream of events of one data type.
pub struct Subscription {
    events: Streaming<CloudEvent>,
    heartbeat_timeout: Option<Duration>,
    marks_ends: bool,
}

impl GrpcClient {
    pub fn new(config: Arc<GrpcConfig>) -> anyhow::Result<Self> {
        let origin = config.origin()?;
        let authority = origin.authority().context("the server has no host")?;
        let pings = &config.keep_alive_config;
        // The scheme that tonic dials is http, as the connector brings its own TLS. Pings are always
        // on: without them an agent would wait for ever on a server whose machine has gone.
        let endpoint = Endpoint::from_shared(format!("http://{authority}"))?
            .origin(origin.clone())
            .connect_timeout(CONNECT_DEADLINE)
            .http2_keep_alive_interval(pings.time.unwrap_or(PING_INTERVAL).max(SHORTEST_PING_INTERVAL))
            .keep_alive_timeout(pings.timeout.unwrap_or(PING_TIMEOUT))
            .keep_alive_while_idle(pings.enable && pings.permit_without_stream);
        let settings = config.clone();
        let channel = endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            let config = settings.clone();
            async move { dial(&config).await.map(TokioIo::new) }
        }));
        Ok(Self { client: CloudEventServiceClient::new(channel), config })
    }

    pub async fn publish(&self, event: Event) -> Result<(), Status> {
        let request = self.request(PublishRequest { event: Some(event.into()) })?;
        with_deadline(self.client.clone().publish(request)).await.map(drop)
    }

    pub async fn subscribe(&self, role: &PeerRole, data: DataType) -> Result<Subscription, Status> {
        let (source, cluster_name) = match role {
            PeerRole::Agent { cluster, .. } => (String::new(), cluster.clone()),
            PeerRole::Source { id, .. } => (id.clone(), String::new()),
        };
        let request =
            self.request(SubscriptionRequest { source, cluster_name, data_type: data.name().into() })?;
        let response = with_deadline(self.client.clone().subscribe(request)).await?;
        if !response.metadata().contains_key(SUBSCRIPTION_HEADER) {
            return Err(Status::unavailable("the server did not confirm the subscription"));
        }
        let marks_ends = response.metadata().contains_key(MARKS_ENDS_HEADER);
        Ok(Subscription {
            events: response.into_inner(),
            heartbeat_timeout: self.config.server_healthiness_timeout,
            marks_ends,
        })
    }

    /// Asks the server for the CAs that may sign its certificate, as PEM. `None` if it sends none.
    pub async fn fetch_ca_bundle(&self, cluster: &str) -> Result<Option<Vec<u8>>, Status> {
        let cluster_name = cluster.to_owned();
        let data_type = DataType::Clusters.name().to_owned();
        let mut request =
            self.request(SubscriptionRequest { source: String::new(), cluster_name, data_type })?;
        request.metadata_mut().insert_bin(CA_BUNDLE_HEADER, MetadataValue::from_bytes(b"?"));
        let response = with_deadline(self.client.clone().subscribe(request)).await?;
        Ok(response
            .metadata()
            .get_bin(CA_BUNDLE_HEADER)
            .and_then(|header| header.to_bytes().ok())
            .map(Vec::from))
    }

    fn request<T>(&self, message: T) -> Result<Request<T>, Status> {
        let unusable = |why| Status::unauthenticated(format!("the token cannot be used: {why}"));
        let token = match (&self.config.token, &self.config.token_file) {
            (None, Some(file)) => Some(
                std::fs::read_to_string(file)
                    .map_err(|error| unusable(format!("{}: {error}", file.display())))?,
            ),
            (token, _) => token.clone(),
        };
        let mut request = Request::new(message);
        if let Some(token) = token {
            let header = format!("Bearer {}", token.trim()).parse();
            let header = header.map_err(|_| unusable("it is not one line of text".to_owned()))?;
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}

impl Subscription {
    /// Whether the server says when its answer to a resync is complete.
    pub fn marks_ends(&self) -> bool {
        self.marks_ends
    }

    /// An error ends the subscription. Heartbeats, and events that cannot be read, are skipped.
    pub async fn next(&mut self) -> Result<Event, Status> {
        loop {
            let received =
                timeout(self.heartbeat_timeout.unwrap_or(Duration::MAX), self.events.message()).await;
            let wire =
                received.map_err(|_| Status::unavailable("the server's heartbeats have stopped"))??;
            let wire = wire.ok_or_else(|| Status::unavailable("the server has ended the stream"))?;
            if !Event::is_heartbeat(&wire) {
                match Event::try_from(wire) {
                    Ok(event) => return Ok(event),
                    Err(error) => tracing::warn!(%error, "ignoring an event"),
                }
            }
        }
    }
}

async fn with_deadline<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    timeout(CALL_DEADLINE, call).await.map_err(|_| Status::unavailable("the server does not answer"))?
}

async fn dial(config: &GrpcConfig) -> anyhow::Result<Either<TlsStream<TokioIo<Stream>>, TokioIo<Stream>>> {
    let (host, _) = config.address()?;
    let tls = config.certificates.client_config(host)?;
    let connected = config.connector()?.connect(config.origin()?).await;
    let stream = TokioIo::new(connected.with_context(|| format!("connecting to {}", config.url))?);
    let Some(mut tls) = tls else { return Ok(Either::Right(stream)) };
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let name = ServerName::try_from(host.to_owned())?;
    let secured = TlsConnector::from(Arc::new(tls)).connect(name, stream).await;
    Ok(Either::Left(secured.with_context(|| format!("starting TLS with {}", config.url))?))
}

/// A Kubernetes API error, as it is embedded in the message of a gRPC status.
#[derive(Serialize, Deserialize)]
struct EmbeddedStatus {
    #[serde(rename = "ErrStatus")]
    status: kube::core::Status,
}

/// Wraps a Kubernetes API error in a gRPC status, so that the agent can tell a conflict from other errors.
pub fn to_grpc_status(status: kube::core::Status) -> Status {
    Status::failed_precondition(serde_json::to_string(&EmbeddedStatus { status }).unwrap_or_default())
}

/// The reverse of [`to_grpc_status`]. Any other failure is given the nearest HTTP code.
pub fn to_kube_status(status: &Status) -> kube::core::Status {
    if let Ok(EmbeddedStatus { status }) = serde_json::from_str(status.message()) {
        return status;
    }
    let (code, reason) = match status.code() {
        Code::Unauthenticated => (401, "Unauthorized"),
        Code::PermissionDenied => (403, "Forbidden"),
        Code::InvalidArgument => (400, "BadRequest"),
        _ => (503, "ServiceUnavailable"),
    };
    let message = match status.source().map(|error| root_cause(error).to_string()) {
        Some(cause) if cause != status.message() => format!("{}: {cause}", status.message()),
        _ => status.message().to_owned(),
    };
    kube::core::Status::failure(&explain_tls(&message), reason).with_code(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conflict_stays_one_and_a_broken_connection_is_no_refusal() {
        let by_go = r#"{"ErrStatus":{"metadata":{},"status":"Failure",
            "message":"m","reason":"Conflict","code":409}}"#;
        let conflict = to_kube_status(&Status::failed_precondition(by_go));
        assert!(conflict.is_conflict() && to_kube_status(&to_grpc_status(conflict.clone())) == conflict);
        let codes =
            [Status::permission_denied(""), Status::unknown("{}")].map(|status| to_kube_status(&status).code);
        assert_eq!(codes, [403, 503]);
    }
}
