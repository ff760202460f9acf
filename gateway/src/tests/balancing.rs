//! Which replica gets a call, and which calls get a second try.

use std::collections::BTreeSet;

use tonic::{Code, Status};
use tonic_health::ServingStatus::{NotServing, Serving};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::rig::{Rig, outcome, soon, until};

#[tokio::test]
async fn calls_go_to_the_healthy_replicas_in_turn() {
    let rig = Rig::start(3, "").await;
    rig.replicas[0].report(NotServing).await;
    rig.spreads_over(&[1, 2]).await;
    rig.kill(1);
    rig.spreads_over(&[2]).await;
    rig.replicas[0].report(Serving).await;
    rig.spreads_over(&[0, 2]).await;
}

#[tokio::test]
async fn a_replica_that_keeps_a_call_waiting_is_passed_over() {
    let mut rig = Rig::start(2, "").await;
    let _call = rig.read();
    let waiting = rig.next().await;
    for _ in 0..4 {
        assert_ne!(rig.ask().await.unwrap(), waiting.replica);
    }
}

#[tokio::test]
async fn a_service_with_no_healthy_replica_is_reported_and_still_tried() {
    let rig = Rig::start(2, "").await;
    rig.kill(0);
    rig.replicas[1].report(NotServing).await;
    let request = HealthCheckRequest { service: "windrose.v1.StatusService".into() };
    let mut health = HealthClient::new(rig.channel.clone());
    until(async || {
        health.check(request.clone()).await.unwrap().get_ref().status() == ServingStatus::NotServing
    })
    .await;
    assert_eq!(rig.ask().await.unwrap(), 1);
}

#[tokio::test]
async fn a_read_is_tried_on_three_replicas_and_only_when_unavailable() {
    let mut rig = Rig::start(4, "").await;
    let call = rig.read();
    let mut tried = BTreeSet::new();
    for _ in 0..3 {
        let arrival = rig.next().await;
        assert!(tried.insert(arrival.replica));
        arrival.fail(Status::unavailable("starting"));
    }
    assert_eq!(outcome(call).await.unwrap_err().message(), "starting");

    let call = rig.read();
    rig.next().await.fail(Status::internal("broken"));
    assert_eq!(outcome(call).await.unwrap_err().message(), "broken");
    assert!(rig.arrivals.is_empty());
}

#[tokio::test]
async fn a_read_outlives_its_replica() {
    let mut rig = Rig::start(2, "").await;
    let call = rig.read();
    let doomed = rig.next().await;
    rig.kill(doomed.replica);
    rig.next().await.succeed();
    outcome(call).await.unwrap();
}

#[tokio::test]
async fn a_write_that_reached_a_replica_is_never_repeated() {
    let mut rig = Rig::start(3, "").await;
    let call = rig.write();
    rig.next().await.fail(Status::unavailable("cannot tell"));
    assert_eq!(outcome(call).await.unwrap_err().message(), "cannot tell");

    // A replica that dies while it drains has sent a GOAWAY, which must not pass for a refusal.
    for drains in [false, true] {
        let call = rig.write();
        let doomed = rig.next().await;
        let server = &rig.replicas[doomed.replica].server;
        if drains {
            server.shutdown.cancel();
            until(async || tokio::net::TcpStream::connect(server.address).await.is_err()).await;
            rig.ask().await.unwrap();
        }
        rig.kill(doomed.replica);
        let cut = outcome(call).await.unwrap_err();
        assert_eq!(cut.code(), Code::Unavailable);
        assert!(cut.message().starts_with("the status service is unavailable: "), "{cut}");
    }
    assert!(rig.arrivals.is_empty());
}

#[tokio::test]
async fn a_write_that_a_stopping_replica_turns_away_goes_to_another() {
    let mut rig = Rig::start(2, "").await;
    // It goes on reporting good health, so the gateway learns of it only by trying.
    let server = &rig.replicas[0].server;
    server.shutdown.cancel();
    until(async || tokio::net::TcpStream::connect(server.address).await.is_err()).await;
    let mut replicas = Vec::new();
    for _ in 0..10 {
        let call = rig.write();
        let arrival = rig.next().await;
        replicas.push(arrival.replica);
        arrival.succeed();
        outcome(call).await.unwrap();
    }
    assert_eq!(replicas[6..], [1; 4]);
}

#[tokio::test]
async fn the_gateway_does_not_hold_up_the_drain_of_a_replica() {
    let mut rig = Rig::start(2, "").await;
    let stopping = rig.replicas.remove(0);
    stopping.server.shutdown.cancel();
    stopping.report(NotServing).await;
    soon(stopping.server.task).await.unwrap().unwrap();
}
