//! The bytes that travel, as another implementation sees them.

use std::time::Duration;

use bytes::BytesMut;
use prost::Message;
use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::Packet;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;
use windrose_api::work::WorkDriver;
use windrose_proto::cloudevents::cloud_event_attribute_value::Attr;
use windrose_proto::cloudevents::{
    CloudEvent, CloudEventAttributeValue, PublishRequest, SubscriptionRequest,
};

use crate::resync::SpecResync;
use crate::{DataType, DriverConfig, Event, Inbox, PeerRole, Publisher};

#[test]
fn each_protobuf_field_has_its_number() {
    let [source, cluster_name, data_type] = ["s", "c", "d"].map(str::to_owned);
    let request = SubscriptionRequest { source, cluster_name, data_type };
    assert_eq!(request.encode_to_vec(), b"\x0a\x01s\x12\x01c\x1a\x01d");

    let [id, source, spec_version, r#type] = ["i", "s", "v", "t"].map(str::to_owned);
    let attributes =
        [("k".to_owned(), CloudEventAttributeValue { attr: Some(Attr::CeBoolean(true)) })].into();
    let event = CloudEvent { id, source, spec_version, r#type, attributes, binary_data: Some("{}".into()) };
    assert_eq!(
        PublishRequest { event: Some(event) }.encode_to_vec(),
        b"\x0a\x19\x0a\x01i\x12\x01s\x1a\x01v\x22\x01t\x2a\x07\x0a\x01k\x12\x02\x08\x01\x32\x02{}"
    );
    for other_data in [b"\x3a\x02{}", b"\x42\x02\x0a\x00"] {
        assert_eq!(CloudEvent::decode(&other_data[..]).unwrap().binary_data, None);
    }

    for (number, attr) in (2..).zip([
        Attr::CeInteger(1),
        Attr::CeString("x".into()),
        Attr::CeBytes("x".into()),
        Attr::CeUri("x".into()),
        Attr::CeUriRef("x".into()),
        Attr::CeTimestamp(prost_types::Timestamp::default()),
    ]) {
        assert_eq!(CloudEventAttributeValue { attr: Some(attr) }.encode_to_vec()[0] >> 3, number);
    }
}

/// The other end of one MQTT 5 connection.
struct Server {
    tcp: TcpStream,
    unread: BytesMut,
}

impl Server {
    /// Also returns the packets with which the client has connected and subscribed.
    async fn meet(role: &PeerRole, settings: &str) -> (Self, [Packet; 2], (Publisher, Inbox)) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let driver = driver(&listener, settings);
        let serving = async {
            let mut server = Self { tcp: listener.accept().await.unwrap().0, unread: BytesMut::new() };
            let connect = server.next().await;
            server.tcp.write_all(&[0x20, 3, 0, 0, 0]).await.unwrap();
            let subscribe = server.next().await;
            server.tcp.write_all(&[0x90, 4, 0, 1, 0, 0]).await.unwrap();
            (server, [connect, subscribe])
        };
        let ((server, packets), client) = tokio::join!(serving, driver.connect(role));
        (server, packets, client.unwrap())
    }

    async fn next(&mut self) -> Packet {
        loop {
            if let Ok(packet) = Packet::read(&mut self.unread, None) {
                return packet;
            }
            assert_ne!(self.tcp.read_buf(&mut self.unread).await.unwrap(), 0);
        }
    }
}

fn driver(server: &TcpListener, settings: &str) -> DriverConfig {
    let topics = json!({"sourceEvents": "s/hub/c/+/sourceevents", "agentEvents": "s/hub/c/+/agentevents"});
    let address = server.local_addr().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("brokerHost: {address}\ntopics: {topics}\n{settings}")).unwrap();
    DriverConfig::load(WorkDriver::Mqtt, file.path()).unwrap()
}

fn agent() -> PeerRole {
    PeerRole::Agent { cluster: "edge".into(), id: "one".into() }
}

fn source() -> PeerRole {
    PeerRole::Source { id: "hub".into(), client_id: "replica".into() }
}

fn event() -> Event {
    SpecResync::default().event(DataType::Works, "one", "edge")
}

#[tokio::test]
async fn mqtt_is_in_binary_mode_with_a_clean_start_and_nothing_retained() {
    let tuned = "keepAlive: 7\npubQoS: 2\nsubQoS: 0\nusername: me\npassword: 12";
    for (role, settings, id, keep_alive, user, levels) in [
        (agent(), "", "one-client", 60, None, [QoS::AtLeastOnce; 2]),
        (source(), tuned, "replica", 7, Some("me 12"), [QoS::ExactlyOnce, QoS::AtMostOnce]),
    ] {
        let (mut server, packets, (publisher, _inbox)) = Server::meet(&role, settings).await;
        let [Packet::Connect(connect, None, login), Packet::Subscribe(subscribe)] = packets else { panic!() };
        assert_eq!((&*connect.client_id, connect.keep_alive, connect.clean_start), (id, keep_alive, true));
        assert_eq!(login.map(|login| format!("{} {}", login.username, login.password)).as_deref(), user);

        publisher.publish(event()).await.unwrap();
        let Packet::Publish(packet) = server.next().await else { panic!() };
        assert_eq!(([packet.qos, subscribe.filters[0].qos], packet.retain), (levels, false));
        assert_eq!(packet.payload, r#"{"resourceVersions":[]}"#);
        let properties = packet.properties.unwrap();
        assert_eq!(properties.content_type.as_deref(), Some("application/json"));
        let names = "ce-specversion ce-id ce-source ce-type ce-clustername ce-originalsource ce-time";
        assert!(properties.user_properties.iter().map(|(name, _)| name).eq(names.split(' ')));
    }
}

#[tokio::test]
async fn a_silent_mqtt_broker_is_given_up_at_the_dial_timeout() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let error = driver(&listener, "dialTimeout: 20ms").connect(&agent()).await.err().unwrap();
    assert!(format!("{error:#}").contains("connecting to 127.0.0.1"), "{error:#}");
}

#[tokio::test]
async fn a_lost_connection_fails_at_once_and_only_an_agent_is_rate_limited() {
    for (role, seconds) in [(agent(), 2), (source(), 0)] {
        let (server, _, (publisher, mut inbox)) = Server::meet(&role, "").await;
        drop(server);
        inbox.next().await.unwrap_err();
        tokio::time::pause();
        let began = Instant::now();
        for _ in 0..200 {
            publisher.publish(event()).await.unwrap_err();
        }
        assert_eq!((began.elapsed() + Duration::from_millis(100)).as_secs(), seconds);
        tokio::time::resume();
    }
}
