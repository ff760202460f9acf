//! The span and the metrics of each request from an API server.

use std::sync::LazyLock;
use std::time::Instant;

use http::{Request, Response};
use tonic::body::Body;
use tracing::{Instrument, Span, field};
use windrose_admission::{
    MUTATE_CLUSTER, MUTATE_REPLICA_SET, VALIDATE_CLUSTER, VALIDATE_JOIN, VALIDATE_PLACEMENT,
    VALIDATE_REPLICA_SET, VALIDATE_WORK,
};
use windrose_api::crds::CONVERSION_PATH;
use windrose_telemetry::metrics::{self, Durations};
use windrose_telemetry::{TraceParent, record_failure_of_type};

/// Any other path counts as `other`, so a caller cannot make up new series.
const ROUTES: [&str; 8] = [
    MUTATE_REPLICA_SET,
    VALIDATE_JOIN,
    VALIDATE_PLACEMENT,
    VALIDATE_WORK,
    VALIDATE_REPLICA_SET,
    MUTATE_CLUSTER,
    VALIDATE_CLUSTER,
    CONVERSION_PATH,
];

static DURATIONS: LazyLock<Durations<[(&str, String); 2]>> = LazyLock::new(|| {
    metrics::register_durations("webhook_duration_seconds", "How long an admission or a conversion took")
});

/// Runs `handle` in a span, and records its duration. The span joins the trace that the API server passes on, and never
/// starts one.
pub(crate) async fn observe<F>(
    request: Request<Body>,
    handle: impl FnOnce(Request<Body>) -> F,
) -> Response<Body>
where
    F: Future<Output = Response<Body>>,
{
    let route = ROUTES.into_iter().find(|route| *route == request.uri().path()).unwrap_or("other");
    let span = TraceParent::from_headers(request.headers()).map_or_else(Span::none, |parent| {
        parent.adopt(tracing::info_span!(
            "review",
            otel.name = format!("POST {route}"),
            otel.kind = "server",
            http.request.method = request.method().as_str(),
            http.route = route,
            http.response.status_code = field::Empty,
        ))
    });
    let started = Instant::now();
    let response = handle(request).instrument(span.clone()).await;
    let status = response.status();
    span.record("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        record_failure_of_type(&span, status.as_str(), status);
    }
    let labels = [("route", route.to_owned()), ("code", status.as_str().to_owned())];
    DURATIONS.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
    response
}
