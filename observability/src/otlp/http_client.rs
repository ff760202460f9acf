//! Carries OTLP over HTTP, with hyper and rustls.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use opentelemetry_http::HttpError;
use parking_lot::Mutex;
use rustls::ClientConfig;
use windrose_dial::Connector;

use super::Settings;

/// The limit that OTLP recommends.
const MAX_RESPONSE_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(super) struct HttpClient {
    client: Client<HttpsConnector<Connector>, Full<Bytes>>,
    headers: HeaderMap,
    /// Added here, so that the library cannot quote it in an error.
    query: Option<HeaderValue>,
    /// Why the last request failed, or nothing if it was answered.
    last_error: Arc<Mutex<Option<anyhow::Error>>>,
}

impl HttpClient {
    pub(super) fn new(
        connector: Connector,
        tls: ClientConfig,
        settings: &Settings,
        last_error: Arc<Mutex<Option<anyhow::Error>>>,
    ) -> Self {
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .wrap_connector(connector);
        Self {
            client: Client::builder(TokioExecutor::new()).build(connector),
            headers: settings.headers.clone(),
            query: settings.query.clone(),
            last_error,
        }
    }

    async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>> {
        request.headers_mut().extend(self.headers.clone());
        if let Some(query) = &self.query {
            *request.uri_mut() = format!("{}?{}", request.uri(), query.to_str()?).parse()?;
        }
        let (head, body) = self.client.request(request.map(Full::new)).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(|error| anyhow!(error))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

#[async_trait::async_trait]
impl opentelemetry_http::HttpClient for HttpClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let response = self.send(request).await;
        *self.last_error.lock() = response.as_ref().err().map(|error| anyhow!("{error:#}"));
        Ok(response?)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_request_has_the_endpoints_query() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}/spans?key=a", listener.local_addr().unwrap());
        let lookup = |name: &str| name.ends_with("TRACES_ENDPOINT").then(|| endpoint.clone());
        let settings = Settings::read(&lookup).0.unwrap();
        let tls = crate::otlp::client::trusting_nobody().unwrap();
        let client = HttpClient::new(Connector::default(), tls, &settings, Arc::default());
        let first_line = async {
            BufReader::new(listener.accept().await.unwrap().0).lines().next_line().await.unwrap().unwrap()
        };
        let request = Request::post(&settings.url).body(Bytes::new()).unwrap();
        assert_eq!(tokio::join!(client.send(request), first_line).1, "POST /spans?key=a HTTP/1.1");
    }
}
