//! Sends and receives the events about works, over gRPC or MQTT.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tonic::Code;
use windrose_api::work::WorkDriver;
use windrose_controller::{Backoff, RateLimit};

use crate::config::{GrpcConfig, MqttConfig};
use crate::{DataType, Event, GrpcClient, Subscription, mqtt};

/// The backoff before reconnecting. Its jitter keeps the agents of a failed broker from all returning at once.
pub const RECONNECT: Backoff = Backoff { first: Duration::from_secs(1), limit: Duration::from_secs(30) };

/// An agent sends at most 50 events a second, after a burst.
const AGENT_SEND_INTERVAL: Duration = Duration::from_millis(20);
const AGENT_BURST: NonZeroU32 = NonZeroU32::new(100).unwrap();

/// Which end of the protocol a client is.
#[derive(Clone, Debug)]
pub enum PeerRole {
    Agent {
        cluster: String,
        id: String,
    },
    /// `client_id` names the connection, where `id` is the same for every replica.
    Source {
        id: String,
        client_id: String,
    },
}

/// The server takes no event of this size. The connection stays usable, and sending the event again cannot help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct EventTooLarge(pub String);

/// How to reach the CloudEvents server of a [`WorkDriver`].
#[derive(Clone)]
pub enum DriverConfig {
    Grpc(Arc<GrpcConfig>),
    Mqtt(Arc<MqttConfig>),
}

/// The sending side of a connection. Once the connection is lost, publishing fails at once and nothing is buffered.
pub struct Publisher {
    transport: PublisherTransport,
    limit: Option<RateLimit>,
}

enum PublisherTransport {
    Grpc(GrpcClient),
    Mqtt(mqtt::Publisher),
}

/// The receiving side of a connection. Dropping it ends the subscription.
pub struct Inbox(InboxTransport);

enum InboxTransport {
    Grpc(Box<Subscription>),
    Mqtt(mqtt::Inbox),
}

impl DriverConfig {
    /// Fails unless the connection uses TLS. For a process whose flags say which TLS to use.
    pub fn require_tls(&self) -> Result<()> {
        let (certificates, (host, port)) = match self {
            Self::Grpc(config) => (&config.certificates, config.address()?),
            Self::Mqtt(config) => (&config.certificates, config.address()?),
        };
        ensure!(
            certificates.is_enabled_for(host),
            "--tls-min-version and --tls-cipher-suites need TLS, and {host}:{port} would be reached in plain text; \
             give caFile or caData"
        );
        Ok(())
    }

    /// Reads the file that describes the `driver`'s server.
    pub fn load(driver: WorkDriver, path: &Path) -> Result<Self> {
        match driver {
            WorkDriver::Grpc => Ok(Self::Grpc(GrpcConfig::load(path)?.into())),
            WorkDriver::Mqtt => Ok(Self::Mqtt(MqttConfig::load(path)?.into())),
            WorkDriver::Kube | WorkDriver::Broker => {
                bail!("the driver {} dials no CloudEvents server", driver.name())
            }
        }
    }

    /// The server, exactly as it is written in the configuration.
    pub fn address(&self) -> &str {
        match self {
            Self::Grpc(config) => &config.url,
            Self::Mqtt(config) => &config.broker_host,
        }
    }

    /// Opens a new connection, and returns once the subscription is confirmed. The caller then asks for a resync. When
    /// the connection is lost, the caller waits for [`RECONNECT`] and calls this again.
    pub async fn connect(&self, role: &PeerRole) -> Result<(Publisher, Inbox)> {
        let (transport, receiving) = match self {
            Self::Grpc(config) => {
                let client = GrpcClient::new(config.clone())?;
                let subscription = client.subscribe(role, DataType::Works).await.map_err(status_to_error)?;
                (PublisherTransport::Grpc(client), InboxTransport::Grpc(subscription.into()))
            }
            Self::Mqtt(config) => {
                let (publisher, inbox) = mqtt::connect(config, role).await?;
                (PublisherTransport::Mqtt(publisher), InboxTransport::Mqtt(inbox))
            }
        };
        let limit =
            matches!(role, PeerRole::Agent { .. }).then(|| RateLimit::new(AGENT_SEND_INTERVAL, AGENT_BURST));
        Ok((Publisher { transport, limit }, Inbox(receiving)))
    }
}

impl Publisher {
    /// Returns once the server has acted on the event (gRPC), or once the event is queued (MQTT). The error may be an
    /// [`EventTooLarge`].
    pub async fn publish(&self, event: Event) -> Result<()> {
        if let Some(limit) = &self.limit {
            limit.acquire().await;
        }
        match &self.transport {
            PublisherTransport::Grpc(client) => client.publish(event).await.map_err(publish_error),
            PublisherTransport::Mqtt(client) => client.publish(event).await,
        }
    }
}

impl Inbox {
    /// Whether the other end is Windrose's broker, which answers a report only once it is stored.
    pub fn is_windrose_broker(&self) -> bool {
        matches!(&self.0, InboxTransport::Grpc(subscription) if subscription.marks_ends())
    }

    /// The next event. An error ends the connection. Events that cannot be read are skipped. Cancel safe.
    pub async fn next(&mut self) -> Result<Event> {
        match &mut self.0 {
            InboxTransport::Grpc(subscription) => subscription.next().await.map_err(status_to_error),
            InboxTransport::Mqtt(inbox) => inbox.next().await,
        }
    }
}

#[allow(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
fn status_to_error(status: tonic::Status) -> anyhow::Error {
    anyhow::Error::msg(crate::to_kube_status(&status).message)
}

/// tonic refuses a large message as `OutOfRange`. Go's gRPC uses `ResourceExhausted`, which rate limits use too.
fn publish_error(status: tonic::Status) -> anyhow::Error {
    let message = status.message();
    match status.code() {
        Code::OutOfRange | Code::ResourceExhausted
            if message.contains("too large") || message.contains("larger than max") =>
        {
            EventTooLarge(format!("the gRPC server says: {message}")).into()
        }
        _ => status_to_error(status),
    }
}

#[cfg(test)]
mod tests {
    use tonic::Status;

    use super::*;

    #[test]
    fn a_grpc_servers_size_limit_is_told_from_its_rate_limit() {
        for (status, is_too_large) in [
            (Status::resource_exhausted("grpc: received message larger than max (9 vs. 8)"), true),
            (Status::out_of_range("Error, decoded message length too large: found 9 bytes"), true),
            (Status::resource_exhausted("too many requests"), false),
        ] {
            assert_eq!(publish_error(status).is::<EventTooLarge>(), is_too_large);
        }
    }
}
