//! Plain HTTP to the sandbox's own processes.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

/// A paused process takes connections and never answers.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The body of a successful answer. Any other answer is an error that holds the status and the body.
pub(crate) async fn get(address: SocketAddr, path: &str) -> Result<String> {
    let url = format!("http://{address}{path}");
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<&[u8]>>();
    let failure = || format!("cannot get {url}");
    let response = tokio::time::timeout(TIMEOUT, client.get(url.parse()?)).await;
    let response = response.with_context(failure)?.with_context(failure)?;
    let status = response.status();
    let body = String::from_utf8_lossy(&response.into_body().collect().await?.to_bytes()).into_owned();
    ensure!(status.is_success(), "{url} answered {status}: {}", body.trim());
    Ok(body)
}
