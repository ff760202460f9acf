//! A request, buffered whole so that its size is known and it can be sent again.

use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, TE, USER_AGENT};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use http_body_util::{BodyExt, Full};
use tonic::Status;
use tonic::body::Body;
use tracing::Span;
use windrose_grpc_server::Deadline;
use windrose_proto::RpcMethod;
use windrose_telemetry::TraceParent;

use crate::limits::{Limiter, MemoryReservation};

/// A client that stalls in the middle of a request must not keep its memory reservation for good.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(60);
/// gRPC's prefix of each message: a compression flag, and the message's length.
pub(crate) const PREFIX_BYTES: usize = 5;
/// Any other header, such as a browser's cookies, stops at the gateway.
static FORWARDED_HEADERS: [HeaderName; 7] = [
    CONTENT_TYPE,
    TE,
    USER_AGENT,
    HeaderName::from_static("grpc-encoding"),
    HeaderName::from_static("grpc-accept-encoding"),
    HeaderName::from_static("traceparent"),
    HeaderName::from_static("tracestate"),
];

/// A request that has been received in full, and can be sent to one replica after another.
pub(crate) struct BufferedCall<'a> {
    /// `None` for an RPC that only a newer service knows.
    method: Option<&'static RpcMethod>,
    path: Option<PathAndQuery>,
    headers: HeaderMap,
    deadline: Option<Deadline>,
    message: Bytes,
    _reservation: MemoryReservation<'a>,
}

impl<'a> BufferedCall<'a> {
    /// Reads the request. The forwarded call will be a child of the current span.
    pub(crate) async fn receive(
        request: Request<Body>,
        token: HeaderValue,
        limiter: &'a Limiter,
    ) -> Result<Self, Status> {
        let (head, body) = request.into_parts();
        let deadline = Deadline::of(&head.headers);
        let forwarded =
            FORWARDED_HEADERS.iter().filter_map(|name| Some((name.clone(), head.headers.get(name)?.clone())));
        let mut headers: HeaderMap = forwarded.chain([(AUTHORIZATION, token)]).collect();
        if let Some(parent) = TraceParent::of(&Span::current()) {
            parent.write_to(&mut headers);
        }
        let (message, reservation) = read_body(body, limiter, announced_length).await?;
        let method = RpcMethod::from_path(head.uri.path());
        let path = head.uri.path_and_query().cloned();
        Ok(Self { method, path, headers, deadline, message: message.into(), _reservation: reservation })
    }

    /// A call that the gateway makes itself. `encode` makes its message from the `body` of a request that is not gRPC.
    pub(crate) async fn of_body(
        path: &'static str,
        body: Body,
        limiter: &'a Limiter,
        encode: impl FnOnce(Vec<u8>) -> Vec<u8>,
    ) -> Result<Self, Status> {
        let (bytes, reservation) = read_body(body, limiter, |_| None).await?;
        let message = encode(bytes);
        let length = u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes();
        let headers = [(CONTENT_TYPE, "application/grpc"), (TE, "trailers")];
        Ok(Self {
            method: RpcMethod::from_path(path),
            path: Some(PathAndQuery::from_static(path)),
            headers: headers
                .map(|(name, value)| (name, HeaderValue::from_static(value)))
                .into_iter()
                .collect(),
            deadline: None,
            message: [&[0][..], &length, &message].concat().into(),
            _reservation: reservation,
        })
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.method.is_some_and(|method| method.is_read_only)
    }

    pub(crate) fn is_server_streaming(&self) -> bool {
        self.method.is_some_and(|method| method.is_server_streaming)
    }

    /// Builds the request for one attempt, with the time that is left of the deadline.
    pub(crate) fn request_for(&self, origin: &Uri) -> Result<Request<Body>, Status> {
        let mut target = origin.clone().into_parts();
        target.path_and_query = self.path.clone();
        let mut request = Request::new(Body::new(Full::new(self.message.clone())));
        *request.method_mut() = http::Method::POST;
        *request.uri_mut() = Uri::from_parts(target).map_err(|error| Status::internal(error.to_string()))?;
        *request.headers_mut() = self.headers.clone();
        if let Some(deadline) = self.deadline {
            deadline.write_to(request.headers_mut());
        }
        Ok(request)
    }
}

/// `announced` gives the length that the first bytes say the whole will have.
async fn read_body(
    mut body: Body,
    limiter: &Limiter,
    announced: fn(&[u8]) -> Option<usize>,
) -> Result<(Vec<u8>, MemoryReservation<'_>), Status> {
    let mut reservation = limiter.reservation();
    let mut bytes = Vec::new();
    let read = async {
        while let Some(frame) = body.frame().await {
            let Ok(data) = frame?.into_data() else { continue };
            bytes.extend_from_slice(&data);
            reservation.grow(bytes.len().saturating_sub(PREFIX_BYTES), announced(&bytes).unwrap_or(0))?;
        }
        Ok::<_, Status>(())
    };
    let late =
        |_| Status::deadline_exceeded(format!("the request did not arrive within {RECEIVE_TIMEOUT:?}"));
    tokio::time::timeout(RECEIVE_TIMEOUT, read).await.map_err(late)??;
    Ok((bytes, reservation))
}

/// The length of the message that `bytes` begin with, once its whole prefix has arrived.
pub(crate) fn announced_length(bytes: &[u8]) -> Option<usize> {
    let [_flag, length @ ..] = *bytes.first_chunk::<PREFIX_BYTES>()?;
    u32::from_be_bytes(length).try_into().ok()
}
