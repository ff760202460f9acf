//! Connections to an API server.

mod attempt;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use http::header::{HeaderValue, USER_AGENT};
use http::{Method, Request, Response, Uri};
use kube::client::Body;
use kube::client::retry::RetryPolicy;
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

use self::attempt::{RequestAttempt, resource_of};
use crate::transport::{Transport, is_watch};
use crate::{RateLimit, load_config};

/// How long the API server may take to begin its response. Its own timeout is 60 s, which it reports as an error.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(65);

/// Connects with a kubeconfig file or, without one, as `kubectl` or a pod would.
pub async fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<Client> {
    connect_with(load_config(kubeconfig).await?, None)
}

/// Builds a client whose requests carry the current trace, are counted in metrics, time out, and back off when the
/// server is overloaded.
pub fn connect_with(config: Config, limit: Option<RateLimit>) -> anyhow::Result<Client> {
    let namespace = config.default_namespace.clone();
    let server = config.cluster_url.clone();
    // kube panics at the first request to any other.
    ensure!(server.scheme().is_some(), "the server {server} must be written as https://HOST:PORT");
    let transport = Arc::new(Transport::new(config).context("setting up the Kubernetes client")?);
    let limit = limit.map(Arc::new);
    let retries = RetryPolicy::new(Duration::from_millis(100), Duration::from_secs(5), 5, true)?;
    let service = ServiceBuilder::new()
        .map_request(set_user_agent)
        .retry(retries)
        .service_fn(move |request| send(transport.current(), server.clone(), limit.clone(), request));
    Ok(Client::new(service, namespace))
}

fn set_user_agent(mut request: Request<Body>) -> Request<Body> {
    let agent = HeaderValue::from_static(concat!("windrose/", env!("CARGO_PKG_VERSION")));
    request.headers_mut().insert(USER_AGENT, agent);
    request
}

/// Sends one attempt of a request, in the span of whoever made the request.
async fn send(
    transport: Client,
    server: Uri,
    limit: Option<Arc<RateLimit>>,
    mut request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    if let Some(limit) = limit.filter(|_| is_rate_limited(&request)) {
        limit.acquire().await;
    }
    let attempt = RequestAttempt::begin(&server, &mut request);
    let response = match tokio::time::timeout(RESPONSE_TIMEOUT, transport.send(request)).await {
        Ok(response) => response.map_err(BoxError::from),
        Err(_) => Err(format!("the API server did not answer within {RESPONSE_TIMEOUT:?}").into()),
    };
    attempt.end(response.as_ref().ok().map(Response::status));
    response
}

/// A probe or a Lease's renewal that waited behind a burst would make a healthy process look dead. Watches
/// are exempt as in client-go.
fn is_rate_limited<B>(request: &Request<B>) -> bool {
    let path = request.uri().path();
    let is_probe = matches!(path, "/healthz" | "/livez" | "/readyz");
    let is_renewal = resource_of(path) == "leases"
        && !path.ends_with("/leases")
        && matches!(*request.method(), Method::GET | Method::PUT | Method::PATCH);
    !(is_probe || is_renewal || is_watch(request.uri()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_renewals_and_watches_skip_the_rate_limit() {
        for (method, uri, expected) in [
            ("GET", "/livez?verbose", false),
            ("PUT", "/apis/coordination.k8s.io/v1/namespaces/a/leases/lock", false),
            ("GET", "/api/v1/pods?&watch=true&resourceVersion=1", false),
            ("GET", "/api/v1/pods?labelSelector=watch%3Dtrue", true),
            ("GET", "/apis/coordination.k8s.io/v1/leases", true),
            ("DELETE", "/apis/coordination.k8s.io/v1/namespaces/a/leases/lock", true),
            ("PUT", "/api/v1/namespaces/leases/secrets/livez", true),
        ] {
            let request = Request::builder().method(method).uri(uri).body(()).unwrap();
            assert_eq!(is_rate_limited(&request), expected, "{method} {uri}");
        }
    }
}
