//! Which replica gets a call, and which calls get a second try.

use std::collections::BTreeSet;

use tonic::{Code, Status};
use tonic_health::ServingStatus::{NotServing, Serving};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::fixture::{GatewayFixture, outcome, wait_until, with_timeout};

#[tokio::test]
async fn calls_go_to_the_healthy_replicas_in_turn() {
    let fixture = GatewayFixture::start(3, "").await;
    fixture.replicas[0].report(NotServing).await;
    fixture.wait_until_balanced_over(&[1, 2]).await;
    fixture.kill(1);
    fixture.wait_until_balanced_over(&[2]).await;
    fixture.replicas[0].report(Serving).await;
    fixture.wait_until_balanced_over(&[0, 2]).await;
}

#[tokio::test]
async fn a_replica_that_keeps_a_call_waiting_is_passed_over() {
    let mut fixture = GatewayFixture::start(2, "").await;
    let _call = fixture.read();
    let waiting = fixture.next_call().await;
    for _ in 0..4 {
        assert_ne!(fixture.probe().await.unwrap(), waiting.replica);
    }
}

#[tokio::test]
async fn a_service_with_no_healthy_replica_is_reported_and_still_tried() {
    let fixture = GatewayFixture::start(2, "").await;
    fixture.kill(0);
    fixture.replicas[1].report(NotServing).await;
    let request = HealthCheckRequest { service: "windrose.v1.StatusService".into() };
    let mut health = HealthClient::new(fixture.channel.clone());
    wait_until(async || {
        health.check(request.clone()).await.unwrap().get_ref().status() == ServingStatus::NotServing
    })
    .await;
    assert_eq!(fixture.probe().await.unwrap(), 1);
}

#[tokio::test]
async fn a_read_is_tried_on_three_replicas_and_only_when_unavailable() {
    let mut fixture = GatewayFixture::start(4, "").await;
    let call = fixture.read();
    let mut tried = BTreeSet::new();
    for _ in 0..3 {
        let received = fixture.next_call().await;
        assert!(tried.insert(received.replica));
        received.fail(Status::unavailable("starting"));
    }
    assert_eq!(outcome(call).await.unwrap_err().message(), "starting");

    let call = fixture.read();
    fixture.next_call().await.fail(Status::internal("broken"));
    assert_eq!(outcome(call).await.unwrap_err().message(), "broken");
    assert!(fixture.received_calls.is_empty());
}

#[tokio::test]
async fn a_read_outlives_its_replica() {
    let mut fixture = GatewayFixture::start(2, "").await;
    let call = fixture.read();
    let doomed = fixture.next_call().await;
    fixture.kill(doomed.replica);
    fixture.next_call().await.succeed();
    outcome(call).await.unwrap();
}

#[tokio::test]
async fn a_write_that_reached_a_replica_is_never_repeated() {
    let mut fixture = GatewayFixture::start(3, "").await;
    let call = fixture.write();
    fixture.next_call().await.fail(Status::unavailable("cannot tell"));
    assert_eq!(outcome(call).await.unwrap_err().message(), "cannot tell");

    // A replica that dies while it drains has sent a GOAWAY, which must not pass for a refusal.
    for drains in [false, true] {
        let call = fixture.write();
        let doomed = fixture.next_call().await;
        let server = &fixture.replicas[doomed.replica].server;
        if drains {
            server.shutdown.cancel();
            wait_until(async || tokio::net::TcpStream::connect(server.address).await.is_err()).await;
            fixture.probe().await.unwrap();
        }
        fixture.kill(doomed.replica);
        let cut = outcome(call).await.unwrap_err();
        assert_eq!(cut.code(), Code::Unavailable);
        assert!(cut.message().starts_with("the status service is unavailable: "), "{cut}");
    }
    assert!(fixture.received_calls.is_empty());
}

#[tokio::test]
async fn a_write_that_a_stopping_replica_turns_away_goes_to_another() {
    let mut fixture = GatewayFixture::start(2, "").await;
    // The replica goes on reporting good health, so the gateway learns that it is stopping only by trying.
    let server = &fixture.replicas[0].server;
    server.shutdown.cancel();
    wait_until(async || tokio::net::TcpStream::connect(server.address).await.is_err()).await;
    let mut replicas = Vec::new();
    for _ in 0..10 {
        let call = fixture.write();
        let received = fixture.next_call().await;
        replicas.push(received.replica);
        received.succeed();
        outcome(call).await.unwrap();
    }
    assert_eq!(replicas[6..], [1; 4]);
}

#[tokio::test]
async fn the_gateway_does_not_hold_up_the_drain_of_a_replica() {
    let mut fixture = GatewayFixture::start(2, "").await;
    let stopping = fixture.replicas.remove(0);
    stopping.server.shutdown.cancel();
    stopping.report(NotServing).await;
    with_timeout(stopping.server.task).await.unwrap().unwrap();
}
