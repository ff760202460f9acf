//! The span and the metrics of each call, from its headers to its trailers.

use std::collections::HashSet;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use tonic::body::Body;
use tonic::{Code, Status};
use tracing::{Instrument, Span, field};
use windrose_telemetry::metrics::{self, Durations};
use windrose_telemetry::{TraceParent, record_failure_of_type};

static CALLS: LazyLock<Family<[(&str, &str); 2], Counter>> =
    LazyLock::new(|| metrics::register("grpc_calls", "gRPC calls that have ended"));
static OPEN: LazyLock<Family<[(&str, &str); 1], Gauge>> =
    LazyLock::new(|| metrics::register("grpc_open_calls", "gRPC calls and streams in progress"));
static DURATIONS: LazyLock<Durations<[(&str, &str); 1]>> = LazyLock::new(|| {
    metrics::register_durations("grpc_call_duration_seconds", "Time until the answer to a gRPC call began")
});
/// Only these become labels, so a caller cannot make up new series.
static METHODS: LazyLock<HashSet<&str>> =
    LazyLock::new(|| windrose_proto::methods().iter().map(String::as_str).collect());

/// Health checks, reflection and unknown paths pass unobserved: they would only be noise.
pub(crate) async fn observe<F>(
    request: Request<Body>,
    handle: impl FnOnce(Request<Body>) -> F,
) -> Result<Response<Body>, Infallible>
where
    F: Future<Output = Result<Response<Body>, Infallible>>,
{
    let path = request.uri().path().trim_start_matches('/');
    let Some(&method) = METHODS.get(path) else {
        return handle(request).await;
    };
    let (mut call, began) = (Call::begin(method, request.headers()), Instant::now());
    let response = handle(request).instrument(call.span.clone()).await?;
    DURATIONS.get_or_create(&[("method", method)]).observe(began.elapsed().as_secs_f64());
    if call.read_code(response.headers()) {
        return Ok(response);
    }
    Ok(response.map(|body| Body::new(Observed { body, call })))
}

/// Ends when it is dropped. A call dropped before it has a code was cancelled.
struct Call {
    method: &'static str,
    span: Span,
    code: Code,
}

impl Call {
    fn begin(method: &'static str, headers: &HeaderMap) -> Self {
        let (service, name) = method.split_once('/').unwrap_or_default();
        let span = tracing::info_span!(
            parent: None,
            "rpc",
            otel.name = method,
            otel.kind = "server",
            rpc.system = "grpc",
            rpc.service = service,
            rpc.method = name,
            rpc.grpc.status_code = field::Empty,
        );
        let span = match TraceParent::from_headers(headers) {
            Some(parent) => parent.adopt(span),
            None => span,
        };
        OPEN.get_or_create(&[("method", method)]).inc();
        Self { method, span, code: Code::Cancelled }
    }

    fn read_code(&mut self, headers: &HeaderMap) -> bool {
        let code = headers.get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()));
        self.code = code.unwrap_or(self.code);
        code.is_some()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let code = name_of(self.code);
        self.span.record("rpc.grpc.status_code", self.code as i32);
        if is_server_fault(self.code) {
            // Not the message: one that refuses a document may quote from it.
            record_failure_of_type(&self.span, code, code);
        }
        // A span ends when it was last left, and a stream goes on long after its handler.
        self.span.in_scope(|| ());
        OPEN.get_or_create(&[("method", self.method)]).dec();
        CALLS.get_or_create(&[("method", self.method), ("code", code)]).inc();
    }
}

/// As OpenTelemetry's conventions have it. The other codes tell of the caller's mistakes.
fn is_server_fault(code: Code) -> bool {
    use Code::{DataLoss, DeadlineExceeded, Internal, Unavailable, Unimplemented, Unknown};
    matches!(code, Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss)
}

/// As gRPC's specification spells it.
fn name_of(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "CANCELLED",
        Code::Unknown => "UNKNOWN",
        Code::InvalidArgument => "INVALID_ARGUMENT",
        Code::DeadlineExceeded => "DEADLINE_EXCEEDED",
        Code::NotFound => "NOT_FOUND",
        Code::AlreadyExists => "ALREADY_EXISTS",
        Code::PermissionDenied => "PERMISSION_DENIED",
        Code::ResourceExhausted => "RESOURCE_EXHAUSTED",
        Code::FailedPrecondition => "FAILED_PRECONDITION",
        Code::Aborted => "ABORTED",
        Code::OutOfRange => "OUT_OF_RANGE",
        Code::Unimplemented => "UNIMPLEMENTED",
        Code::Internal => "INTERNAL",
        Code::Unavailable => "UNAVAILABLE",
        Code::DataLoss => "DATA_LOSS",
        Code::Unauthenticated => "UNAUTHENTICATED",
    }
}

struct Observed {
    body: Body,
    call: Call,
}

impl http_body::Body for Observed {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(Ok(frame)) = &frame
            && let Some(trailers) = frame.trailers_ref()
        {
            self.call.read_code(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
