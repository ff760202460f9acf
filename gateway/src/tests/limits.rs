//! What a caller at a limit is told, and that nobody else suffers.

use std::time::Duration;

use http_body::Frame;
use http_body_util::{BodyExt, Full};
use tonic::body::Body;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_types::StatusExt;
use tower::ServiceExt;
use windrose_proto::v1;

use super::fixture::{GatewayFixture, MESSAGE, outcome, wait_until, with_timeout};
use crate::limits::PUSHBACK_HEADER;

/// The retry delay of a refusal. Its pushback header and its `RetryInfo` must agree.
fn hint(refusal: &Status) -> Option<Duration> {
    assert_eq!(refusal.code(), Code::ResourceExhausted, "{refusal}");
    let pushback: i128 = refusal.metadata().get(PUSHBACK_HEADER).unwrap().to_str().unwrap().parse().unwrap();
    let delay = refusal.get_details_retry_info().and_then(|info| info.retry_delay);
    assert_eq!(pushback, delay.map_or(-1, |delay| delay.as_nanos().div_ceil(1_000_000).try_into().unwrap()));
    delay
}

#[tokio::test]
async fn a_caller_who_is_too_fast_gets_in_after_the_hinted_wait() {
    let mut fixture = GatewayFixture::start(1, "--max-calls-per-second=1").await;
    // A token's first call counts against the address, so the second token's first call has to wait.
    fixture.probe().await.unwrap();
    let original_token = std::mem::replace(&mut fixture.token, "hasty");
    wait_until(async || fixture.probe().await.is_ok()).await;
    let refused = async {
        loop {
            if let Err(refusal) = fixture.probe().await {
                return refusal;
            }
        }
    };
    let wait = hint(&with_timeout(refused).await).unwrap();
    let hasty = std::mem::replace(&mut fixture.token, original_token);
    fixture.probe().await.unwrap();
    fixture.token = hasty;
    tokio::time::sleep(wait).await;
    fixture.probe().await.unwrap();
}

#[tokio::test]
async fn a_new_token_for_each_call_escapes_no_limit() {
    let mut fixture = GatewayFixture::start(1, "--max-calls-per-second=1").await;
    fixture.probe().await.unwrap();
    let known = fixture.token;
    // A code that a service may return before it has checked the token does not mark the token as accepted.
    for (token, code) in [("forged", Code::Unauthenticated), ("misspelt", Code::Unimplemented)] {
        fixture.token = token;
        let mut reached = 0;
        let refusal = loop {
            let mut call = fixture.read();
            tokio::select! {
                received = fixture.next_call() => received.fail(Status::new(code, "")),
                refused = &mut call => match refused.unwrap().unwrap_err() {
                    refusal if reached > 0 => break refusal,
                    refusal => {
                        tokio::time::sleep(hint(&refusal).unwrap()).await;
                        continue;
                    }
                },
            }
            assert_eq!(outcome(call).await.unwrap_err().code(), code);
            reached += 1;
        };
        assert!(hint(&refusal).is_some() && refusal.message().starts_with("the new tokens"), "{refusal}");
    }
    fixture.token = known;
    fixture.probe().await.unwrap();
}

#[tokio::test]
async fn open_watches_count_until_they_are_dropped() {
    let mut fixture = GatewayFixture::start(1, "--max-streams-per-caller=2 --max-streams=3").await;
    let open = [fixture.watch().await, fixture.watch().await];
    let refusal = fixture.probe().await.unwrap_err();
    assert!(hint(&refusal).is_some() && refusal.message().starts_with("a caller may have 2"), "{refusal}");

    fixture.token = "another";
    let _third = fixture.watch().await;
    let refusal = fixture.probe().await.unwrap_err();
    assert!(hint(&refusal).is_some() && refusal.message().starts_with("the gateway has 3"), "{refusal}");

    let _replicas_ends = open.map(|(_, frames)| frames);
    fixture.token = "secret";
    wait_until(async || fixture.probe().await.is_ok()).await;
}

#[tokio::test]
async fn a_request_over_the_size_limit_reaches_no_replica() {
    let mut fixture = GatewayFixture::start(1, "--max-request-bytes=100000").await;
    let mut client = fixture.client();
    // The field's tag and length take four bytes.
    let of_size = |size: usize| v1::ApplyWorkRequest { document: "x".repeat(size - 4), ..Default::default() };
    for size in [100_001, 8 << 20] {
        let refusal = client.apply_work(fixture.request(of_size(size))).await.unwrap_err();
        assert_eq!((hint(&refusal), refusal.message()), (None, "a request may have at most 100000 bytes"));
    }
    assert!(fixture.received_calls.is_empty());
    let request = fixture.request(of_size(100_000));
    tokio::join!(client.apply_work(request), async { fixture.next_call().await.succeed() }).0.unwrap();
}

#[tokio::test]
async fn a_call_that_needs_no_token_cannot_send_a_large_request() {
    let fixture = GatewayFixture::start(1, "").await;
    for method in [
        "health.v1.Health/Check",
        "health.v1.Health/Watch",
        "reflection.v1.ServerReflection/ServerReflectionInfo",
        "reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ] {
        // A message of 64 KiB, with one field that no service knows.
        let mut message = vec![0, 0, 1, 0, 0, 0x7a, 0xfc, 0xff, 0x03];
        message.resize(5 + (64 << 10), 0);
        let request = http::Request::post(format!("/grpc.{method}"))
            .header("content-type", "application/grpc")
            .body(Body::new(Full::new(bytes::Bytes::from(message))));
        let (head, body) =
            with_timeout(fixture.channel.clone().oneshot(request.unwrap())).await.unwrap().into_parts();
        let status = match Status::from_header_map(&head.headers) {
            Some(status) => status,
            None => {
                let body = with_timeout(body.collect()).await.unwrap();
                let status = Status::from_header_map(body.trailers().unwrap()).unwrap();
                assert!(body.to_bytes().is_empty(), "{method} answered");
                status
            }
        };
        // Reflection ends its stream without a word when it cannot read a request.
        let expected = if method.starts_with("health") { Code::OutOfRange } else { Code::Ok };
        assert_eq!(status.code(), expected, "{method}: {status}");
    }
}

#[tokio::test]
async fn a_watch_that_is_not_read_holds_back_its_replica_and_no_other_call() {
    let mut fixture = GatewayFixture::start(1, "").await;
    let endpoint = Channel::from_shared(format!("http://{}", fixture.gateway.address)).unwrap();
    fixture.channel = endpoint.initial_stream_window_size(1 << 16).connect_lazy();
    let (_unread, frames) = fixture.watch().await;
    let mut taken = 0;
    // Each round trip lets whatever can still move do so.
    for _ in 0..200 {
        let chunk = MESSAGE.repeat(3200);
        let size = chunk.len();
        taken += frames.try_send(Ok(Frame::data(chunk.into()))).map_or(0, |()| size);
        with_timeout(fixture.probe()).await.unwrap();
    }
    assert!((1 << 16..1 << 19).contains(&taken), "{taken}");
}
