//! HTTP requests to servers that a team has named. Each connection, after a redirect too, passes the address check.

use std::fs::File;
use std::io::Seek;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::{AUTHORIZATION, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use ring::digest::{Context, SHA256};
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use windrose_dial::{TrustStore, describe};

use super::{Credentials, address};
use crate::folder::FileBudget;

const MAX_REDIRECTS: usize = 5;
/// Until the headers of the last response have come.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(30);
const BODY_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// For a manifest, a token or a page of tags.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;

type TlsConfig = Result<Arc<ClientConfig>, String>;

static SYSTEM_TLS: LazyLock<TlsConfig> = LazyLock::new(|| tls_config(&[]));

pub(super) struct HttpClient {
    tls: TlsConfig,
    allowed_networks: Arc<[IpNet]>,
}

/// A response whose body has not been read.
pub(super) struct HttpResponse {
    /// After any redirects. Messages name only its host, since the rest may be a signed link.
    pub url: Uri,
    response: Response<Incoming>,
}

/// A body in a temporary file.
pub(super) struct Download {
    pub file: File,
    /// Like `sha256:DIGITS`.
    pub digest: String,
}

impl HttpClient {
    pub(super) fn new(credentials: &Credentials, allowed_networks: Arc<[IpNet]>) -> Result<Self, String> {
        let Some(ca) = &credentials.ca else { return Ok(Self { tls: SYSTEM_TLS.clone(), allowed_networks }) };
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(ca.as_bytes()).flatten().collect();
        if certificates.is_empty() {
            return Err("the Secret's ca.crt holds no certificate".to_owned());
        }
        Ok(Self { tls: tls_config(&certificates), allowed_networks })
    }

    /// Follows redirects. `authorization` goes only to the server of the first URL.
    pub(super) async fn send(
        &self,
        method: Method,
        url: &Uri,
        mut headers: HeaderMap,
        authorization: Option<&str>,
    ) -> Result<HttpResponse, String> {
        let authorization = authorization.map(HeaderValue::try_from).transpose();
        headers.extend(
            authorization
                .map_err(|_| "the credentials have a line break")?
                .map(|value| (AUTHORIZATION, value)),
        );
        let follow = async {
            let mut current = url.clone();
            for _ in 0..=MAX_REDIRECTS {
                let response = self.send_once(method.clone(), &current, headers.clone()).await?;
                let location =
                    response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
                let Some(location) = location else { return Ok(HttpResponse { url: current, response }) };
                current = join(&current, location.to_str().unwrap_or_default())?;
                if server_of(&current) != server_of(url) {
                    headers.remove(AUTHORIZATION);
                }
            }
            Err(format!("{} redirects more than {MAX_REDIRECTS} times", host_of(url)))
        };
        within(RESPONSE_TIMEOUT, url, follow).await
    }

    async fn send_once(
        &self,
        method: Method,
        url: &Uri,
        headers: HeaderMap,
    ) -> Result<Response<Incoming>, String> {
        let (host, port) = server_of(url).ok_or("a URL has no host")?;
        let is_encrypted = match url.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            _ => return Err(format!("a URL of {host} is neither https nor http")),
        };
        let addresses = address::resolve(&host, is_encrypted, &self.allowed_networks).await?;
        let addresses: Vec<_> = addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect();
        let exchange = async {
            let tcp = TcpStream::connect(&addresses[..]).await?;
            tcp.set_nodelay(true)?;
            let stream = match is_encrypted {
                true => {
                    let connector = TlsConnector::from(self.tls.clone().map_err(anyhow::Error::msg)?);
                    Either::Left(connector.connect(ServerName::try_from(host.clone())?, tcp).await?)
                }
                false => Either::Right(tcp),
            };
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            // It ends when the response is dropped.
            tokio::spawn(connection);
            let mut request =
                Request::builder().method(method).uri(url.path_and_query().map_or("/", |path| path.as_str()));
            request = request.header(HOST, host_of(url)).header(USER_AGENT, "windrose");
            let mut request = request.body(Empty::<Bytes>::new())?;
            request.headers_mut().extend(headers);
            anyhow::Ok(sender.send_request(request).await?)
        };
        exchange.await.map_err(|error| format!("cannot reach {}: {}", host_of(url), describe(&*error)))
    }
}

impl HttpResponse {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// Fails unless the server has sent the `subject`, such as "index.yaml".
    pub(super) fn success(self, subject: &str) -> Result<Self, String> {
        let host = host_of(&self.url);
        match self.status() {
            status if status.is_success() => Ok(self),
            StatusCode::NOT_FOUND => Err(format!("{host} has no {subject}")),
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => Err(format!(
                "{host} answers {status} for {subject}; check the URL, and the Secret with the credentials"
            )),
            status => Err(format!("{host} answers {status} for {subject}")),
        }
    }

    pub(super) async fn bytes(self) -> Result<Bytes, String> {
        let Self { url, response } = self;
        let read = async {
            let collected = Limited::new(response.into_body(), MAX_DOCUMENT_BYTES).collect().await;
            Ok(collected.map_err(|error| format!("cannot read from {}: {error}", host_of(&url)))?.to_bytes())
        };
        within(RESPONSE_TIMEOUT, &url, read).await
    }

    pub(super) async fn download(self) -> Result<Download, String> {
        let Self { url, response } = self;
        let save = async {
            let mut file = tokio::fs::File::from_std(tempfile::tempfile()?);
            let mut body = response.into_body();
            let mut hash = Context::new(&SHA256);
            let mut bytes = 0;
            while let Some(frame) = body.frame().await {
                let data = frame?.into_data().unwrap_or_default();
                bytes += data.len() as u64;
                anyhow::ensure!(
                    bytes <= FileBudget::MAX_BYTES,
                    "it is larger than {} MiB",
                    FileBudget::MAX_BYTES >> 20
                );
                hash.update(&data);
                file.write_all(&data).await?;
            }
            file.flush().await?;
            let mut file = file.into_std().await;
            file.rewind()?;
            Ok(Download { file, digest: format!("sha256:{}", hex::encode(hash.finish())) })
        };
        let explain =
            |error: anyhow::Error| format!("cannot download from {}: {}", host_of(&url), describe(&*error));
        within(BODY_TIMEOUT, &url, async { save.await.map_err(explain) }).await
    }
}

/// Like `sha256:DIGITS`.
pub(super) fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(ring::digest::digest(&SHA256, bytes)))
}

/// The host and the port. Credentials are for one of these.
pub(super) fn server_of(url: &Uri) -> Option<(String, u16)> {
    let default_port = match url.scheme_str()? {
        "http" => 80,
        "ssh" => 22,
        _ => 443,
    };
    Some((url.host()?.trim_matches(['[', ']']).to_ascii_lowercase(), url.port_u16().unwrap_or(default_port)))
}

/// The URL that a link in the document at `base` leads to.
pub(super) fn join(base: &Uri, link: &str) -> Result<Uri, String> {
    let base_text = base.to_string();
    let joined = UriReferenceStr::new(link).ok().zip(UriAbsoluteStr::new(&base_text).ok());
    let joined =
        joined.map_or_else(|| link.to_owned(), |(link, base)| link.resolve_against(base).to_string());
    let url = joined.parse().ok().filter(|url: &Uri| url.host().is_some());
    url.ok_or_else(|| format!("{} links to something that is no URL", host_of(base)))
}

/// With its port, and without any credentials.
fn host_of(url: &Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

async fn within<T>(
    limit: Duration,
    url: &Uri,
    work: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    let late = |_| format!("{} takes longer than {} s", host_of(url), limit.as_secs());
    tokio::time::timeout(limit, work).await.map_err(late)?
}

/// Trusts the system's CAs too, since a download is often redirected to a public host.
fn tls_config(certificates: &[CertificateDer<'static>]) -> TlsConfig {
    let builder = TrustStore::with_system(certificates).and_then(TrustStore::client_config);
    Ok(Arc::new(builder.map_err(|error| error.to_string())?.with_no_client_auth()))
}
