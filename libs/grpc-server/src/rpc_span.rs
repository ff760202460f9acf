//! The span and the metrics of each call, from its headers to its trailers.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::task::{Poll, ready};
use std::time::Instant;

use http::{HeaderMap, Request, Response};
use http_body::Body as _;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use tonic::body::Body;
use tonic::{Code, Status};
use tracing::{Instrument, Span, field};
use windrose_proto::RpcMethod;
use windrose_telemetry::metrics::{self, Durations};
use windrose_telemetry::{TraceParent, exports_spans, record_failure_of_type};

use crate::intercept;

static CALLS: LazyLock<Family<[(&str, &str); 2], Counter>> =
    LazyLock::new(|| metrics::register("grpc_calls", "gRPC calls that have ended"));
static OPEN_CALLS: LazyLock<Family<[(&str, &str); 1], Gauge>> =
    LazyLock::new(|| metrics::register("grpc_open_calls", "gRPC calls and streams in progress"));
static DURATIONS: LazyLock<Durations<[(&str, &str); 1]>> = LazyLock::new(|| {
    metrics::register_durations("grpc_call_duration_seconds", "Time until the answer to a gRPC call began")
});

/// Runs `handle` in the call's span, and records the call's metrics. Health checks, reflection and unknown paths get
/// neither: they would only be noise, and a caller could make up new series.
pub(crate) async fn observe<F>(
    request: Request<Body>,
    handle: impl FnOnce(Request<Body>) -> F,
) -> Result<Response<Body>, Infallible>
where
    F: Future<Output = Result<Response<Body>, Infallible>>,
{
    let Some(method) = RpcMethod::from_path(request.uri().path()) else {
        return handle(request).await;
    };
    let mut call = ObservedCall::begin(method, request.headers());
    let began = Instant::now();
    let response = handle(request).instrument(call.span.clone()).await?;
    DURATIONS.get_or_create(&[("method", call.method)]).observe(began.elapsed().as_secs_f64());
    if call.read_code(response.headers()) {
        return Ok(response);
    }
    Ok(response.map(|body| {
        intercept(body, move |body, context| {
            let frame = ready!(body.poll_frame(context));
            if let Some(trailers) = frame.iter().flatten().find_map(|frame| frame.trailers_ref()) {
                call.read_code(trailers);
            }
            Poll::Ready(frame)
        })
    }))
}

fn span_of(method: &RpcMethod, headers: &HeaderMap) -> Span {
    let parent = TraceParent::from_headers(headers);
    // A read stores no trace annotation, so without an exporter a trace that began here would have no use.
    if method.is_read_only && parent.is_none() && !exports_spans() {
        return Span::none();
    }
    let (service, name) = method.name.split_once('/').unwrap_or_default();
    let span = tracing::info_span!(
        parent: None,
        "rpc",
        otel.name = method.name,
        otel.kind = "server",
        rpc.system = "grpc",
        rpc.service = service,
        rpc.method = name,
        rpc.grpc.status_code = field::Empty,
    );
    match parent {
        Some(parent) => parent.adopt(span),
        None => span,
    }
}

/// The span and metrics of one call, which ends when this is dropped. A call that has no status code by then was
/// cancelled.
struct ObservedCall {
    method: &'static str,
    span: Span,
    code: Code,
}

impl ObservedCall {
    fn begin(method: &'static RpcMethod, headers: &HeaderMap) -> Self {
        OPEN_CALLS.get_or_create(&[("method", &method.name)]).inc();
        Self { method: &method.name, span: span_of(method, headers), code: Code::Cancelled }
    }

    /// Records the gRPC status code in these headers or trailers. Returns whether there was one.
    fn read_code(&mut self, headers: &HeaderMap) -> bool {
        let code = headers.get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()));
        self.code = code.unwrap_or(self.code);
        code.is_some()
    }
}

impl Drop for ObservedCall {
    fn drop(&mut self) {
        let code = code_name(self.code);
        self.span.record("rpc.grpc.status_code", self.code as i32);
        if is_server_fault(self.code) {
            // The status message is left out: one that refuses a document may quote from it.
            record_failure_of_type(&self.span, code, code);
        }
        // A span's end time is when it was last exited, and a stream goes on long after its handler returns.
        self.span.in_scope(|| ());
        OPEN_CALLS.get_or_create(&[("method", self.method)]).dec();
        CALLS.get_or_create(&[("method", self.method), ("code", code)]).inc();
    }
}

/// Whether OpenTelemetry's conventions count the code as the server's error. The others are the caller's.
fn is_server_fault(code: Code) -> bool {
    use Code::{DataLoss, DeadlineExceeded, Internal, Unavailable, Unimplemented, Unknown};
    matches!(code, Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss)
}

/// As gRPC's specification spells it.
fn code_name(code: Code) -> &'static str {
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
