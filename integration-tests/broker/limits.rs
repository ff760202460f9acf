//! What the server's configuration file limits.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::Code;
use windrose_cloudevents::DataType;
use windrose_cloudevents::resync::SpecResync;

use super::{agent_of, client};
use crate::agent::case::Case;
use crate::agent::drivers::Driver;
use crate::support::{WAIT_TIMEOUT, eventually};

/// HTTP/2's preface, and a frame of no settings.
const GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// One setting in a frame, and the head of another frame.
const SEVEN_STREAMS: &[u8] = &[0, 3, 0, 0, 0, 7];
const PING: &[u8] = &[0, 0, 8, 6, 0, 0, 0, 0, 0];
const BEFORE_ANY_DEFAULT: Duration = Duration::from_secs(29);

#[tokio::test]
async fn messages_and_connections_are_limited_by_the_file_and_need_tls() {
    let case = Case::new(Driver::Grpc, "limited").await;
    let brokers = &case.world.brokers;
    let address = case.world.process_group.reserve_address().unwrap();
    let settings = brokers.file("max_receive_message_size: 4000\nmax_send_message_size: 4000");
    let replica = brokers.replica(address, case.world.broker.kubeconfig()).flag("--server-config", &settings);
    let replica = replica.start().await.unwrap();
    let grpc = client(&case.driver_config_for(address));
    let role = agent_of(case.name);
    let long = "x".repeat(5000);

    let plain = client(&brokers.file(&format!("url: {address}")));
    let refusal = plain.subscribe(&role, DataType::Works).await.err().unwrap();
    assert_ne!(refusal.code(), Code::Unauthenticated, "the service was reached in plain text");

    let request = SpecResync { request_id: Some(long.clone()), ..SpecResync::default() };
    let refusal = grpc.publish(request.event(DataType::Works, "me", case.name)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::OutOfRange, "{refusal}");
    let mut events = grpc.subscribe(&role, DataType::Works).await.unwrap();
    case.work(&[&case.map("a", &long)], json!({})).await;
    let refusal = timeout(WAIT_TIMEOUT, events.next()).await.unwrap().unwrap_err();
    assert_eq!(refusal.code(), Code::OutOfRange, "{refusal}");

    std::fs::write(&settings, "max_connection_age: 1s").unwrap();
    replica.restart().await.unwrap();
    let mut events = eventually(async || Ok(grpc.subscribe(&role, DataType::Works).await?)).await;
    timeout(WAIT_TIMEOUT, events.next()).await.unwrap().unwrap_err();
    eventually(async || {
        ensure!(replica.metric("windrose_broker_streams", &[]).await? == 0.0, "the stream is still listed");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_silent_peer_is_told_its_limit_of_streams_and_then_dropped() {
    let case = Case::new(Driver::Grpc, "silent").await;
    let brokers = &case.world.brokers;
    let address = case.world.process_group.reserve_address().unwrap();
    let settings =
        brokers.file("{max_concurrent_streams: 7, server_ping_interval: 1s, server_ping_timeout: 1s}");
    let replica = brokers.replica(address, case.world.broker.kubeconfig()).flag("--server-config", &settings);
    let replica = replica.start().await.unwrap();
    let ca_file = brokers.serving.ca_file.clone();

    let heard = spawn_blocking(move || {
        let mut tls = StreamOwned::new(tls_client(&ca_file), dial(address));
        tls.write_all(GREETING).unwrap();
        read_until_closed(tls)
    });
    let heard = heard.await.unwrap();
    for part in [SEVEN_STREAMS, PING] {
        assert!(heard.windows(part.len()).any(|window| window == part), "{part:?} is not in {heard:?}");
    }

    std::fs::write(&settings, "connection_timeout: 1s").unwrap();
    replica.restart().await.unwrap();
    assert!(spawn_blocking(move || read_until_closed(dial(address))).await.unwrap().is_empty());
}

fn dial(address: SocketAddr) -> TcpStream {
    let tcp = TcpStream::connect(address).unwrap();
    tcp.set_read_timeout(Some(BEFORE_ANY_DEFAULT)).unwrap();
    tcp
}

fn tls_client(ca_file: &Path) -> ClientConnection {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca_file).unwrap()).unwrap();
    #[allow(deprecated, reason = "ring is the provider of the whole project")]
    let config = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    ClientConnection::new(config.with_no_client_auth().into(), "localhost".try_into().unwrap()).unwrap()
}

/// Reads until the server closes the connection.
fn read_until_closed(mut stream: impl Read) -> Vec<u8> {
    let mut heard = Vec::new();
    let ending = stream.read_to_end(&mut heard).map_err(|error| error.kind());
    assert!(matches!(ending, Ok(_) | Err(ErrorKind::UnexpectedEof)), "{ending:?} after {heard:?}");
    heard
}
