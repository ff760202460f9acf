//! gRPC-Web over HTTP/1.1, as a browser speaks it.

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

use super::fixture::{GatewayFixture, MESSAGE, with_timeout};

const ALLOWED_ORIGIN: &str = "https://console.example.com";
const TOKEN: (&str, &str) = ("authorization", "Bearer secret");
const BINARY: (&str, &str) = ("content-type", "application/grpc-web+proto");
const TEXT: &str = "application/grpc-web-text";

fn send(
    fixture: &GatewayFixture,
    verb: &str,
    rpc: &str,
    headers: &[(&str, &str)],
    body: Bytes,
) -> impl Future<Output = Response<Incoming>> + use<> {
    let url = format!("http://{}/windrose.v1.StatusService/{rpc}", fixture.gateway.address);
    let request = Request::builder().method(verb).uri(url);
    let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let client = Client::builder(TokioExecutor::new()).build_http();
    let response = client.request(request.body(Full::new(body)).unwrap());
    async { with_timeout(response).await.unwrap() }
}

async fn read_body(response: Response<Incoming>) -> Bytes {
    with_timeout(response.into_body().collect()).await.unwrap().to_bytes()
}

#[tokio::test]
async fn a_call_is_answered_in_binary_and_in_text() {
    let fixture = GatewayFixture::start(1, "").await;
    let response = send(&fixture, "POST", "GetClusterStatus", &[TOKEN, BINARY], MESSAGE).await;
    assert_eq!(response.headers()["content-type"], BINARY.1);
    assert_eq!(read_body(response).await, b"\0\0\0\0\0\x80\0\0\0\x0fgrpc-status:0\r\n"[..]);

    let headers = [TOKEN, ("content-type", TEXT), ("accept", TEXT)];
    let response = send(&fixture, "POST", "GetClusterStatus", &headers, "AAAAAAA=".into()).await;
    assert_eq!(read_body(response).await, "AAAAAAA=gAAAAA9ncnBjLXN0YXR1czowDQo=");
}

#[tokio::test]
async fn a_watch_streams_and_is_cancelled_by_its_reader() {
    let mut fixture = GatewayFixture::start(1, "").await;
    let response = send(&fixture, "POST", "WatchWorks", &[TOKEN, BINARY], MESSAGE);
    let (mut response, frames) = tokio::join!(response, async { fixture.next_call().await.stream() });
    for _ in 0..2 {
        frames.send(Ok(Frame::data(MESSAGE))).await.unwrap();
        assert_eq!(with_timeout(response.frame()).await.unwrap().unwrap().into_data().unwrap(), MESSAGE);
    }
    drop(response);
    with_timeout(frames.closed()).await;
}

#[tokio::test]
async fn only_an_allowed_origin_may_read_answers_and_refusals() {
    let fixture = GatewayFixture::start(1, &format!("--allow-origin={ALLOWED_ORIGIN}/")).await;
    let asking = [("origin", ALLOWED_ORIGIN), ("access-control-request-headers", "authorization")];
    let preflight = send(&fixture, "OPTIONS", "GetWork", &asking, Bytes::new()).await;
    assert_eq!(preflight.status(), StatusCode::NO_CONTENT);
    assert_eq!(preflight.headers()["access-control-allow-origin"], ALLOWED_ORIGIN);
    assert_eq!(preflight.headers()["access-control-allow-headers"], "authorization");

    let refusal = send(&fixture, "POST", "GetWork", &[("origin", ALLOWED_ORIGIN), BINARY], MESSAGE).await;
    assert_eq!(refusal.headers()["grpc-status"], "16");
    assert!(refusal.headers()["access-control-expose-headers"].to_str().unwrap().contains("grpc-status"));

    for verb in ["OPTIONS", "POST"] {
        let response =
            send(&fixture, verb, "GetWork", &[("origin", "https://other.example"), BINARY], MESSAGE).await;
        assert!(!response.headers().contains_key("access-control-allow-origin"), "{verb}");
    }
}
