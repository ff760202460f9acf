//! What metrics and traces show of one request to an API server.

use std::sync::LazyLock;
use std::time::Instant;

use http::{Method, Request, StatusCode, Uri};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tracing::{Span, field};
use windrose_telemetry::metrics::{self, Durations};
use windrose_telemetry::{TraceParent, record_failure_of_type};

/// A span with this name already stands for one write, so the request gets no child span.
const WRITE_SPAN: &str = "write";
/// An agent applies any kind that its works name. To bound the label values, metrics count other resources as
/// `other`.
const COUNTED_RESOURCES: [&str; 12] = [
    "appliedmanifestworks",
    "certificatesigningrequests",
    "events",
    "leases",
    "managedclusteraddons",
    "managedclusters",
    "manifestworkreplicasets",
    "manifestworks",
    "placementdecisions",
    "placements",
    "selfsubjectaccessreviews",
    "subjectaccessreviews",
];

static REQUESTS: LazyLock<Family<[(&str, String); 3], Counter>> =
    LazyLock::new(|| metrics::register("kubernetes_requests", "Requests sent to Kubernetes API servers"));
static DURATIONS: LazyLock<Durations<[(&str, String); 1]>> = LazyLock::new(|| {
    metrics::register_durations("kubernetes_request_duration_seconds", "Time until an API server answered")
});

/// The span and the timer of one attempt of a request, until its response begins.
pub(super) struct RequestAttempt {
    method: Method,
    resource: &'static str,
    began: Instant,
    span: Span,
}

impl RequestAttempt {
    /// Adds the current trace to the request. A write also gets a span if the trace is sampled.
    pub(super) fn begin<B>(server: &Uri, request: &mut Request<B>) -> Self {
        let method = request.method().clone();
        let current = Span::current();
        let resource = resource_of(request.uri().path());
        let mut parent = TraceParent::of(&current);
        let mut span = Span::none();
        if method != Method::GET
            && parent.is_some_and(TraceParent::is_sampled)
            && current.metadata().is_some_and(|metadata| metadata.name() != WRITE_SPAN)
        {
            span = tracing::info_span!(
                "request",
                otel.name = format!("{method} {resource}"),
                otel.kind = "client",
                http.request.method = method.as_str(),
                server.address = server.host(),
                server.port = server.port_u16().map(i64::from),
                url.path = request.uri().path(),
                http.response.status_code = field::Empty,
            );
            parent = TraceParent::of(&span);
        }
        let resource = COUNTED_RESOURCES.into_iter().find(|known| *known == resource).unwrap_or("other");
        if let Some(parent) = parent {
            parent.write_to(request.headers_mut());
        }
        Self { method, resource, began: Instant::now(), span }
    }

    /// Records the result. `status` is `None` if no response came.
    pub(super) fn end(self, status: Option<StatusCode>) {
        let code = status.as_ref().map_or("none", StatusCode::as_str);
        self.span.record("http.response.status_code", status.map(|status| i64::from(status.as_u16())));
        // A write that loses a race is meant to get 404 or 409, so those are no failures.
        let is_expected = |status: StatusCode| status.is_success() || matches!(status.as_u16(), 404 | 409);
        if !status.is_some_and(is_expected) {
            let reason = status.and_then(|status| status.canonical_reason()).unwrap_or("no answer");
            record_failure_of_type(&self.span, code, reason);
        }
        let method = ("method", self.method.to_string());
        let timed = [method.clone()];
        DURATIONS.get_or_create(&timed).observe(self.began.elapsed().as_secs_f64());
        let labels = [method, ("resource", self.resource.to_owned()), ("code", code.to_owned())];
        REQUESTS.get_or_create(&labels).inc();
    }
}

/// The resource in a URL path, as RBAC spells it. Empty for discovery.
pub(super) fn resource_of(path: &str) -> &str {
    let prefix = if path.starts_with("/apis/") { 4 } else { 3 };
    let mut segments = path.split('/').skip(prefix);
    match (segments.next(), segments.nth(1)) {
        (Some("namespaces"), Some(inner)) if !matches!(inner, "status" | "finalize") => inner,
        (first, _) => first.unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_gives_its_resource_and_never_a_name() {
        for (path, resource) in [
            ("/api/v1/namespaces", "namespaces"),
            ("/api/v1/namespaces/leases", "namespaces"),
            ("/api/v1/namespaces/shop/finalize", "namespaces"),
            ("/api/v1/namespaces/shop/secrets/leases", "secrets"),
            ("/apis/coordination.k8s.io/v1/namespaces/shop/leases", "leases"),
            ("/apis/cluster.open-cluster-management.io/v1/managedclusters/a/status", "managedclusters"),
            ("/apis/apps/v1", ""),
            ("/version", ""),
        ] {
            assert_eq!(resource_of(path), resource, "{path}");
        }
    }
}
