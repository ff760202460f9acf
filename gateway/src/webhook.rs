//! Turns the POST of a Git host or a registry into the call `ReceivePush`, and its outcome into a plain HTTP response.

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use prost::Message;
use tonic::body::Body;
use tonic::{Code, Status};
use windrose_proto::v1::ReceivePushRequest;

use crate::call::BufferedCall;
use crate::limits::Limiter;

pub(crate) const SERVICE: &str = "windrose.v1.SourceService";
const METHOD_PATH: &str = "/windrose.v1.SourceService/ReceivePush";
const PATH_PREFIX: &str = "/webhooks/";
/// A service takes a message of 4 MiB. The next poll finds a push that is larger.
const MAX_BODY_BYTES: usize = 3 << 20;

pub(crate) fn is_webhook<B>(request: &Request<B>) -> bool {
    request.uri().path().starts_with(PATH_PREFIX)
}

/// GitHub, Gitea and Bitbucket sign the body. GitLab and Harbor send the token itself.
pub(crate) async fn receive(request: Request<Body>, limiter: &Limiter) -> Result<BufferedCall<'_>, Status> {
    let (head, body) = request.into_parts();
    let names = head.uri.path().trim_start_matches(PATH_PREFIX).trim_end_matches('/').split_once('/');
    let (namespace, secret_name) = names
        .filter(|_| head.method == Method::POST)
        .ok_or_else(|| Status::invalid_argument("POST to /webhooks/NAMESPACE/SECRET"))?;
    let header = |names: [&str; 2]| {
        names.iter().find_map(|name| head.headers.get(*name)?.to_str().ok()).unwrap_or_default()
    };
    let message = |body| ReceivePushRequest {
        namespace: namespace.to_owned(),
        secret_name: secret_name.to_owned(),
        token: header(["x-gitlab-token", AUTHORIZATION.as_str()]).trim_start_matches("Bearer ").to_owned(),
        signature: header(["x-hub-signature-256", "x-hub-signature"]).to_owned(),
        body,
    };
    let limited = http_body_util::Limited::new(body, MAX_BODY_BYTES);
    let too_large = |_| {
        Status::out_of_range(format!(
            "the body must arrive whole, and have at most {} MiB",
            MAX_BODY_BYTES >> 20
        ))
    };
    BufferedCall::of_body(METHOD_PATH, Body::new(limited.map_err(too_large)), limiter, |body| {
        message(body).encode_to_vec()
    })
    .await
}

/// `outcome` has the headers of the service's response, which carry the status of a call that has failed.
pub(crate) fn respond(outcome: Result<HeaderMap, Status>) -> Response<Body> {
    let status = outcome.map_or_else(Some, |headers| Status::from_header_map(&headers));
    let status = status
        .filter(|status| status.code() != Code::Ok)
        .unwrap_or_else(|| Status::ok("the hub is fetching"));
    let mut response = Response::new(Body::new(Full::from(format!("{}\n", status.message()))));
    response.headers_mut().insert(CONTENT_TYPE, http::HeaderValue::from_static("text/plain; charset=utf-8"));
    *response.status_mut() = match status.code() {
        Code::Ok => StatusCode::ACCEPTED,
        Code::InvalidArgument | Code::Unimplemented => StatusCode::NOT_FOUND,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::OutOfRange => StatusCode::PAYLOAD_TOO_LARGE,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    response
}
