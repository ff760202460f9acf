//! Carries OTLP over HTTP, with hyper and rustls.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use opentelemetry_http::HttpError;
use parking_lot::Mutex;
use rustls::ClientConfig;
use windrose_dial::Connector;

/// The limit that OTLP recommends.
const MAX_RESPONSE_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(super) struct HttpClient {
    client: Client<HttpsConnector<Connector>, Full<Bytes>>,
    headers: HeaderMap,
    /// Why the last request failed, or nothing if it was answered.
    last_error: Arc<Mutex<Option<anyhow::Error>>>,
}

impl HttpClient {
    pub(super) fn new(
        connector: Connector,
        tls: ClientConfig,
        headers: HeaderMap,
        last_error: Arc<Mutex<Option<anyhow::Error>>>,
    ) -> Self {
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .wrap_connector(connector);
        Self { client: Client::builder(TokioExecutor::new()).build(connector), headers, last_error }
    }

    async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>> {
        request.headers_mut().extend(self.headers.clone());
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
