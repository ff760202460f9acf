//! How a call ends early: by its deadline, its caller, its replica or the gateway's drain.

use std::time::Duration;

use http_body::Frame;
use tokio::net::TcpStream;
use tonic::{Code, Status};
use tower::ServiceExt;
use windrose_proto::v1;

use super::fixture::{GatewayFixture, MESSAGE, outcome, wait_until, with_timeout};

#[tokio::test]
async fn a_retry_gets_what_is_left_of_the_deadline_and_no_stray_header() {
    let mut fixture = GatewayFixture::start(2, "").await;
    let mut client = fixture.client();
    let mut request = fixture.request(v1::GetWorkRequest::default());
    request.set_timeout(Duration::from_secs(90));
    request.metadata_mut().insert("cookie", "session=1".parse().unwrap());
    let replicas = async {
        let micros_left = |headers: &http::HeaderMap| -> u32 {
            headers["grpc-timeout"].to_str().unwrap().strip_suffix('u').unwrap().parse().unwrap()
        };
        let first = fixture.next_call().await;
        let at_first = micros_left(&first.headers);
        first.fail(Status::unavailable(""));
        let second = fixture.next_call().await;
        assert!(micros_left(&second.headers) < at_first && at_first <= 90_000_000);
        assert_eq!(second.headers["authorization"], "Bearer secret");
        assert!(!second.headers.contains_key("cookie"));
        second.succeed();
    };
    tokio::join!(client.get_work(request), replicas).0.unwrap();
}

/// tonic's `Channel` gives up by itself at the deadline, so these go over a bare connection.
#[tokio::test]
async fn the_deadline_ends_a_call_and_a_watch_that_the_replica_lets_run() {
    let mut fixture = GatewayFixture::start(1, "").await;
    let connection = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new())
        .http2_only(true)
        .build_http()
        .map_request(|mut request: http::Request<tonic::body::Body>| {
            request.headers_mut().insert("grpc-timeout", "3S".parse().unwrap());
            request
        });
    let origin = format!("http://{}", fixture.gateway.address).parse().unwrap();
    let mut client = v1::status_service_client::StatusServiceClient::with_origin(connection, origin);

    let request = fixture.request(Default::default());
    let (watch, frames) =
        tokio::join!(client.watch_works(request), async { fixture.next_call().await.stream() });
    let request = fixture.request(Default::default());
    let (late, mut received) = tokio::join!(with_timeout(client.get_work(request)), fixture.next_call());
    assert_eq!(late.unwrap_err().code(), Code::DeadlineExceeded);
    with_timeout(received.responder.closed()).await;
    let mut watch = watch.unwrap().into_inner();
    assert_eq!(with_timeout(watch.message()).await.unwrap_err().code(), Code::DeadlineExceeded);
    with_timeout(frames.closed()).await;
}

#[tokio::test]
async fn a_caller_who_leaves_cancels_the_work() {
    let mut fixture = GatewayFixture::start(1, "").await;
    let call = fixture.write();
    let mut received = fixture.next_call().await;
    drop(call);
    with_timeout(received.responder.closed()).await;

    let (watch, frames) = fixture.watch().await;
    drop(watch);
    with_timeout(frames.closed()).await;
}

#[tokio::test]
async fn a_watch_whose_replica_dies_in_the_middle_of_a_message_says_so() {
    let mut fixture = GatewayFixture::start(1, "").await;
    let (mut watch, frames) = fixture.watch().await;
    frames.send(Ok(Frame::data([&MESSAGE[..], b"\0\0\0\0\x09half"].concat().into()))).await.unwrap();
    with_timeout(watch.message()).await.unwrap().unwrap();
    fixture.kill(0);
    let cut = with_timeout(watch.message()).await.unwrap_err();
    assert!(cut.message().starts_with("the status service is unavailable: "), "{cut}");
}

#[tokio::test]
async fn a_drain_closes_the_port_ends_watches_and_finishes_calls() {
    let mut fixture = GatewayFixture::start(1, "").await;
    let (mut watch, _frames) = fixture.watch().await;
    let call = fixture.write();
    let received = fixture.next_call().await;

    fixture.gateway.shutdown.cancel();
    let ended = with_timeout(watch.message()).await.unwrap_err();
    assert_eq!((ended.code(), ended.message()), (Code::Unavailable, "this gateway is stopping; call again"));
    wait_until(async || TcpStream::connect(fixture.gateway.address).await.is_err()).await;
    assert!(!fixture.gateway.task.is_finished());
    received.succeed();
    outcome(call).await.unwrap();
    with_timeout(fixture.gateway.task).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_drain_has_an_end() {
    let mut fixture = GatewayFixture::start(1, "--drain-timeout=10ms").await;
    let call = fixture.write();
    let _unanswered = fixture.next_call().await;
    fixture.gateway.shutdown.cancel();
    with_timeout(fixture.gateway.task).await.unwrap().unwrap();
    outcome(call).await.unwrap_err();
}
