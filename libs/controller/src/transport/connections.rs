//! Spreads requests and watches over HTTP/2 connections.
//!
//! An API server allows 100 streams on a connection, and further requests wait without an error. A watch
//! keeps its stream for minutes, so watches get connections of their own, as many as they need.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{Request, Response, Uri, Version};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Bytes;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::Body;
use parking_lot::Mutex;

/// Below the server's limit, since a cancelled watch holds its stream a moment longer.
const WATCHES_PER_CONNECTION: usize = 80;
/// A silent connection is pinged this often, so a watch notices a dead peer within twice this time.
const PING_INTERVAL: Duration = Duration::from_secs(15);

type Connector = HttpsConnector<windrose_dial::Connector>;
/// Dials on first use, and again after a failure.
type Connection = Client<Connector, Body>;

/// One connection for ordinary requests, and as many as the open watches need.
pub(super) struct ConnectionPool {
    connector: Connector,
    for_requests: Arc<Connection>,
    /// Each open watch holds a clone, so the reference count says how full a connection is.
    for_watches: Mutex<Vec<Arc<Connection>>>,
    /// Whether the last response came by HTTP/2. Watches that start together can then wait for one handshake, where
    /// each would otherwise dial in case the server has only HTTP/1.1.
    speaks_http2: AtomicBool,
}

pub(crate) fn is_watch(uri: &Uri) -> bool {
    uri.query().is_some_and(|query| query.split('&').any(|parameter| parameter == "watch=true"))
}

impl ConnectionPool {
    pub(super) fn new(connector: Connector) -> Self {
        let for_requests = connection(connector.clone(), false);
        Self { connector, for_requests, for_watches: Mutex::default(), speaks_http2: AtomicBool::new(false) }
    }

    pub(super) async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, hyper::Error>>, Error> {
        let connection = if is_watch(request.uri()) { self.for_watch() } else { self.for_requests.clone() };
        let response = connection.request(request).await?;
        self.speaks_http2.store(response.version() == Version::HTTP_2, Ordering::Relaxed);
        let hold_connection = move |frame| {
            let _until_the_body_is_dropped = &connection;
            frame
        };
        Ok(response.map(|body| body.map_frame(hold_connection).boxed_unsync()))
    }

    /// The first connection with room for a watch. Watches restart every few minutes, so spare connections drain and
    /// close.
    fn for_watch(&self) -> Arc<Connection> {
        let watches = |connection: &Arc<Connection>| Arc::strong_count(connection) - 1;
        let mut open = self.for_watches.lock();
        let chosen = open.iter().find(|connection| watches(connection) < WATCHES_PER_CONNECTION).cloned();
        let chosen = chosen.unwrap_or_else(|| {
            let new = connection(self.connector.clone(), self.speaks_http2.load(Ordering::Relaxed));
            open.push(new.clone());
            new
        });
        open.retain(|connection| watches(connection) > 0);
        chosen
    }
}

fn connection(connector: Connector, is_http2: bool) -> Arc<Connection> {
    let client = Client::builder(TokioExecutor::new())
        .http2_only(is_http2)
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        // An open watch does not count as use, and would keep an expired connection beside its successor.
        .pool_idle_timeout(None)
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_INTERVAL)
        .http2_keep_alive_while_idle(true)
        // One watch that is read slowly must not use up the window of the whole connection.
        .http2_initial_stream_window_size(1 << 20)
        .http2_initial_connection_window_size(1 << 28)
        .build(connector);
    Arc::new(client)
}

#[cfg(test)]
mod tests {
    use kube::Config;

    use super::*;

    #[test]
    fn connections_are_added_as_watches_fill_them_and_dropped_once_empty() {
        let mut config = Config::new(Uri::from_static("https://127.0.0.1"));
        config.root_cert = Some(Vec::new());
        let connections = ConnectionPool::new(crate::transport::connector(&config, true).unwrap());
        for (watches, expected) in [(1, 1), (80, 1), (81, 2), (500, 7), (3, 1)] {
            let _open: Vec<_> = (0..watches).map(|_| connections.for_watch()).collect();
            assert_eq!(connections.for_watches.lock().len(), expected, "{watches} watches");
        }
    }
}
