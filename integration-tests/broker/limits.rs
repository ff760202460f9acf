//! What the server's configuration file limits.

use anyhow::ensure;
use serde_json::json;
use tokio::time::timeout;
use tonic::Code;
use windrose_cloudevents::DataType;
use windrose_cloudevents::resync::SpecResync;

use super::{agent_of, client};
use crate::agent::case::Case;
use crate::agent::drivers::Driver;
use crate::support::{PATIENCE, eventually};

#[tokio::test]
async fn messages_and_connections_are_held_to_the_file_and_to_tls() {
    let case = Case::new(Driver::Grpc, "limited").await;
    let (brokers, address) = (&case.world.brokers, case.world.lab.address().unwrap());
    let settings = brokers.file("max_receive_message_size: 4000\nmax_send_message_size: 4000");
    let replica = brokers.replica(address, case.world.broker.kubeconfig()).flag("--server-config", &settings);
    let replica = replica.start().await.unwrap();
    let (grpc, role, long) = (client(&case.route_to(address)), agent_of(case.name), "x".repeat(5000));

    let plain = client(&brokers.file(&format!("url: {address}")));
    let refusal = plain.subscribe(&role, DataType::Works).await.err().unwrap();
    assert_ne!(refusal.code(), Code::Unauthenticated, "the service was reached in plain text");

    let request = SpecResync { ticket: Some(long.clone()), ..SpecResync::default() };
    let refusal = grpc.publish(request.event(DataType::Works, "me", case.name)).await.unwrap_err();
    assert_eq!(refusal.code(), Code::OutOfRange, "{refusal}");
    let mut events = grpc.subscribe(&role, DataType::Works).await.unwrap();
    case.work(&[&case.map("a", &long)], json!({})).await;
    let refusal = timeout(PATIENCE, events.next()).await.unwrap().unwrap_err();
    assert_eq!(refusal.code(), Code::OutOfRange, "{refusal}");

    std::fs::write(&settings, "max_connection_age: 1s").unwrap();
    replica.restart().await.unwrap();
    let mut events = eventually(async || Ok(grpc.subscribe(&role, DataType::Works).await?)).await;
    timeout(PATIENCE, events.next()).await.unwrap().unwrap_err();
    eventually(async || {
        ensure!(replica.metric("windrose_broker_streams", &[]).await? == 0.0, "the stream is still listed");
        Ok(())
    })
    .await;
}
