//! The client of an MQTT 5 broker. Events travel in binary mode.

mod limits;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rumqttc::v5::mqttbytes::v5::{
    Filter, Packet, PubAckReason, Publish, PublishProperties, SubscribeReasonCode,
};
use rumqttc::v5::mqttbytes::{QoS, qos};
use rumqttc::v5::{self, AsyncClient, EventLoop, MqttOptions};
use rumqttc::{NetworkOptions, TlsConfiguration, Transport};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::limits::RefusedPayload;
use crate::config::{MqttConfig, Topics};
use crate::event::JSON;
use crate::{Event, PeerRole};

const MAX_PACKET_BYTES: u32 = 16 << 20;
const DIAL_TIMEOUT: Duration = Duration::from_secs(60);
/// How many events may be queued in each direction.
const BACKLOG: usize = 64;

/// The sending side of an MQTT connection.
pub(crate) struct Publisher {
    client: AsyncClient,
    config: Arc<MqttConfig>,
    role: PeerRole,
    /// The largest packet that the broker has said it takes, and that an agent does.
    max_packet_bytes: u32,
}

/// The receiving side of an MQTT connection. It owns the task that drives the connection, so dropping it ends sending
/// too.
pub(crate) struct Inbox {
    events: mpsc::Receiver<Result<Event>>,
    _connection: AbortOnDropHandle<()>,
}

pub(crate) async fn connect(config: &Arc<MqttConfig>, role: &PeerRole) -> Result<(Publisher, Inbox)> {
    let filters = config.topics.filters(role)?;
    let (client, mut connection) = AsyncClient::new(options(config, role)?, BACKLOG);
    client
        .subscribe_many(filters.iter().map(|filter| Filter::new(filter, qos_level(config.subscribe_qos))))
        .await?;
    // Events that arrive before the subscription is confirmed are dropped. The resync that follows sends them again.
    let subscribing = async {
        let mut max_packet_bytes = MAX_PACKET_BYTES;
        loop {
            match connection.poll().await? {
                v5::Event::Incoming(Packet::ConnAck(answer)) => {
                    let announced = answer.properties.and_then(|properties| properties.max_packet_size);
                    max_packet_bytes = announced.unwrap_or(u32::MAX).min(MAX_PACKET_BYTES);
                }
                v5::Event::Incoming(Packet::SubAck(answer)) => {
                    let is_granted =
                        |code: &SubscribeReasonCode| matches!(code, SubscribeReasonCode::Success(_));
                    ensure!(
                        answer.return_codes.iter().all(is_granted),
                        "the MQTT broker refuses the topics {filters:?}"
                    );
                    return Ok(max_packet_bytes);
                }
                _ => {}
            }
        }
    };
    let subscribed = timeout(config.dial_timeout.unwrap_or(DIAL_TIMEOUT), subscribing).await;
    let max_packet_bytes = subscribed
        .context("no answer")
        .flatten()
        .with_context(|| format!("connecting to {}", config.broker_host))?;

    let (sender, events) = mpsc::channel(BACKLOG);
    let is_source = matches!(role, PeerRole::Source { .. });
    let refused_payload = config.refused_payload.clone();
    let task = tokio::spawn(async move {
        if let Err(error) = receive(&mut connection, is_source, &sender).await {
            let error = refused_payload.learn_from(error, &connection.pending);
            let _ = sender.send(Err(error)).await;
        }
    });
    let publisher = Publisher { client, config: config.clone(), role: role.clone(), max_packet_bytes };
    Ok((publisher, Inbox { events, _connection: AbortOnDropHandle::new(task) }))
}

impl Publisher {
    pub(crate) async fn publish(&self, event: Event) -> Result<()> {
        let topic = self.config.topics.destination(&self.role, &event)?;
        let user_properties = event.properties();
        let content_type = event.data.is_some().then(|| JSON.to_owned());
        let properties = PublishProperties { user_properties, content_type, ..PublishProperties::default() };
        let level = qos_level(self.config.publish_qos);
        let payload = event.data.unwrap_or_default();
        let packet = Publish::new(topic.as_str(), level, payload.clone(), Some(properties.clone()));
        limits::check_packet(packet, self.max_packet_bytes)?;
        self.config.refused_payload.check(payload.len())?;
        let queued = self.client.publish_with_properties(topic, level, false, payload, properties).await;
        queued.ok().context("the connection to the MQTT broker is lost")
    }
}

impl Inbox {
    pub(crate) async fn next(&mut self) -> Result<Event> {
        self.events.recv().await.context("the connection to the MQTT broker is lost")?
    }
}

/// Drives the connection until it fails. Reconnecting is left to the caller, who must resync afterwards.
async fn receive(
    connection: &mut EventLoop,
    is_source: bool,
    events: &mpsc::Sender<Result<Event>>,
) -> Result<()> {
    loop {
        match connection.poll().await? {
            v5::Event::Incoming(Packet::Publish(packet)) => match read(packet, is_source) {
                Ok(event) => {
                    events.send(Ok(event)).await.ok().context("the receiver of the events is closed")?;
                }
                Err(error) => tracing::warn!(%error, "ignoring an event"),
            },
            v5::Event::Incoming(Packet::PubAck(answer)) => match answer.reason {
                PubAckReason::Success | PubAckReason::NoMatchingSubscribers => {}
                // For example, the access rules leave out one cluster's topic. Other clusters are not affected.
                PubAckReason::NotAuthorized => {
                    tracing::warn!("the MQTT broker's access rules refuse an event");
                }
                reason => bail!("the MQTT broker has dropped an event: {reason:?}"),
            },
            _ => {}
        }
    }
}

fn read(Publish { topic, payload, properties, .. }: Publish, is_source: bool) -> Result<Event> {
    let event = Event::of_properties(properties.unwrap_or_default().user_properties, payload)?;
    let topic = String::from_utf8_lossy(&topic);
    ensure!(
        !is_source || Topics::cluster_of(&topic) == event.cluster(),
        "the event is not about the cluster of the topic {topic}"
    );
    Ok(event)
}

fn options(config: &MqttConfig, role: &PeerRole) -> Result<MqttOptions> {
    let id = match role {
        PeerRole::Agent { id, .. } => format!("{id}-client"),
        PeerRole::Source { client_id, .. } => client_id.clone(),
    };
    let (host, port) = config.address()?;
    let mut options = MqttOptions::new(id, host, port);
    let mut network = NetworkOptions::new();
    network.set_tcp_nodelay(true);
    options
        .set_network_options(network)
        // rumqttc panics on less than 5 s.
        .set_keep_alive(Duration::from_secs(
            config.keep_alive.filter(|&seconds| seconds > 0).unwrap_or(60).max(5).into(),
        ))
        .set_connection_timeout(config.dial_timeout.unwrap_or(DIAL_TIMEOUT).as_secs().max(1))
        .set_max_packet_size(Some(MAX_PACKET_BYTES))
        .set_outgoing_inflight_upper_limit(256);
    if config.username.is_some() || config.password.is_some() {
        let [username, password] =
            [&config.username, &config.password].map(|credential| credential.clone().unwrap_or_default());
        options.set_credentials(username, password);
    }
    if let Some(tls) = config.certificates.client_config(host)? {
        options.set_transport(Transport::Tls(TlsConfiguration::Rustls(Arc::new(tls))));
    }
    Ok(options)
}

fn qos_level(configured: Option<u8>) -> QoS {
    configured.and_then(qos).unwrap_or(QoS::AtLeastOnce)
}
