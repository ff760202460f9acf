//! The plain HTTP endpoint for probes and Prometheus.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::Duration;

use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::metrics::gauge::Gauge;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::{Readiness, metrics};

const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves `/healthz`, `/readyz` and `/metrics` until dropped.
pub async fn serve(listener: TcpListener, readiness: Readiness) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        let stream = accept(&listener).await;
        let readiness = readiness.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(request.uri().path(), &readiness)))
        });
        connections.spawn(
            http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
        );
        while connections.try_join_next().is_some() {}
    }
}

/// Returns the next connection. A failure to accept, such as having no file descriptor left, is temporary and is
/// retried.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

fn respond(path: &str, readiness: &Readiness) -> Response<String> {
    let (status, content_type, body) = match path {
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        "/readyz" => match readiness.waiting_for().as_slice() {
            [] => (StatusCode::OK, TEXT, "ok\n".to_owned()),
            checks => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("waiting for {}\n", checks.join(", "))),
        },
        "/metrics" => match render_metrics(readiness) {
            Ok(text) => (StatusCode::OK, OPEN_METRICS, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error}\n")),
        },
        _ => (StatusCode::NOT_FOUND, TEXT, "try /healthz, /readyz or /metrics\n".to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn render_metrics(readiness: &Readiness) -> Result<String, std::fmt::Error> {
    static READY: LazyLock<Gauge> = LazyLock::new(|| metrics::register("ready", "1 while /readyz says ok"));
    READY.set(i64::from(readiness.waiting_for().is_empty()));
    metrics::render()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unready_process_is_alive_and_names_what_it_waits_for() {
        let readiness = Readiness::default();
        let works = readiness.add_check("works");
        let sets = readiness.add_check("sets");
        assert_eq!(respond("/healthz", &readiness).status(), StatusCode::OK);
        works.set_ready();
        let unready = respond("/readyz", &readiness);
        assert_eq!((unready.status().as_u16(), unready.body().as_str()), (503, "waiting for sets\n"));
        sets.set_ready();
        assert_eq!(respond("/readyz", &readiness).status(), StatusCode::OK);
    }
}
