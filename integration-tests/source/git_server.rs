//! A real Git server on loopback: `git http-backend` behind TLS. It serves plain files too.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio_rustls::TlsAcceptor;
use windrose_sandbox::Sandbox;

pub(super) const PASSWORD: &str = "the-git-password";

/// A repository with the branch `main`, which is served for as long as the test runs.
pub(super) struct GitServer {
    folder: TempDir,
    address: SocketAddr,
    ca: String,
    acceptor: TlsAcceptor,
    pub traffic: Arc<Traffic>,
}

#[derive(Default)]
pub(super) struct Traffic {
    /// How often git has connected. A listing and a fetch each do so once.
    pub sessions: AtomicUsize,
    /// Requests that have had the header `Authorization`.
    pub with_credentials: AtomicUsize,
    /// Requests get no answer.
    pub hangs: AtomicBool,
}

impl GitServer {
    pub(super) async fn start(sandbox: &Sandbox, name: &str) -> Self {
        let tls = sandbox.process_group().issue_certificate(&format!("git-{name}")).unwrap();
        let chain = CertificateDer::pem_file_iter(&tls.cert_file).unwrap().map(Result::unwrap).collect();
        let key = PrivateKeyDer::from_pem_file(&tls.key_file).unwrap();
        #[allow(deprecated, reason = "ring is the provider of the whole project")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let config = rustls::ServerConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()
            .unwrap();
        let config = config.with_no_client_auth().with_single_cert(chain, key).unwrap();
        Self::serve(TlsAcceptor::from(Arc::new(config)), std::fs::read_to_string(&tls.ca_file).unwrap()).await
    }

    /// Another server, on another port, with the same certificate.
    pub(super) async fn another(&self) -> Self {
        Self::serve(self.acceptor.clone(), self.ca.clone()).await
    }

    async fn serve(acceptor: TlsAcceptor, ca: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self {
            folder: TempDir::new().unwrap(),
            address: listener.local_addr().unwrap(),
            ca,
            acceptor: acceptor.clone(),
            traffic: Arc::default(),
        };
        std::fs::create_dir(server.work_tree()).unwrap();
        server.git(&["init", "--initial-branch=main"]).await;
        let shared = (server.folder.path().to_owned(), server.traffic.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let accepting = acceptor.accept(stream);
                let shared = shared.clone();
                let service = hyper::service::service_fn(move |request| respond(request, shared.clone()));
                tokio::spawn(async move {
                    let connection = TokioIo::new(accepting.await?);
                    anyhow::Ok(
                        hyper::server::conn::http1::Builder::new()
                            .serve_connection(connection, service)
                            .await?,
                    )
                });
            }
        });
        server
    }

    pub(super) fn url(&self) -> String {
        format!("https://{}/repository", self.address)
    }

    /// The URL under which the files of the work tree are served, with the same credentials. With `public` in
    /// place of `files`, they need none.
    pub(super) fn files_url(&self) -> String {
        format!("https://{}/files", self.address)
    }

    /// The `stringData` of a Secret for [`Self::url`].
    pub(super) fn credentials(&self) -> Value {
        json!({"username": "reader", "password": format!("{PASSWORD}\n"), "ca.crt": self.ca})
    }

    pub(super) fn work_tree(&self) -> PathBuf {
        self.folder.path().join("repository")
    }

    /// Writes the files, or deletes those with no text, and returns the commit.
    pub(super) async fn commit(&self, message: &str, files: &[(&str, &str)]) -> String {
        for (name, text) in files {
            let path = self.work_tree().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            if text.is_empty() { std::fs::remove_file(path) } else { std::fs::write(path, text) }.unwrap();
        }
        self.git(&["add", "--all"]).await;
        self.git(&["commit", "--allow-empty", "--message", message]).await;
        self.git(&["rev-parse", "HEAD"]).await
    }

    pub(super) async fn git(&self, args: &[&str]) -> String {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=Test", "-c", "user.email=test@example.com"]).args(args);
        run(git.current_dir(self.work_tree()).env("GIT_CONFIG_GLOBAL", "/dev/null")).await
    }
}

pub(super) async fn run(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

async fn respond(
    request: Request<Incoming>,
    (root, traffic): (PathBuf, Arc<Traffic>),
) -> Result<Response<Full<Bytes>>> {
    let authorization = format!("Basic {}", BASE64_STANDARD.encode(format!("reader:{PASSWORD}")));
    if traffic.hangs.load(Ordering::SeqCst) {
        std::future::pending::<()>().await;
    }
    let response = Response::builder();
    if let Some(rest) = request.uri().to_string().strip_prefix("/moved") {
        return Ok(response
            .status(301)
            .header("location", format!("/repository{rest}"))
            .body(Full::default())?);
    }
    traffic
        .with_credentials
        .fetch_add(request.headers().contains_key("authorization").into(), Ordering::SeqCst);
    let path = request.uri().path();
    let file = |name: &str| std::fs::read(root.join("repository").join(name));
    let serve = |name| file(name).map_or((404, Vec::new()), |bytes| (200, bytes));
    if let Some(name) = path.strip_prefix("/public/") {
        let (status, bytes) = serve(name);
        return Ok(response.status(status).body(bytes.into())?);
    }
    if request.headers().get("authorization").is_none_or(|given| *given != authorization) {
        return Ok(response.status(401).header("www-authenticate", "Basic").body(Full::default())?);
    }
    if let Some(name) = path.strip_prefix("/files/") {
        // A file NAME.redirect has the URL that NAME has moved to.
        if let Ok(url) = file(&format!("{name}.redirect")) {
            return Ok(response.status(302).header("location", url).body(Full::default())?);
        }
        let (status, bytes) = serve(name);
        return Ok(response.status(status).body(bytes.into())?);
    }
    traffic.sessions.fetch_add(usize::from(request.method() == "GET"), Ordering::SeqCst);
    http_backend(request, &root).await
}

/// Runs `git http-backend` as a CGI program.
async fn http_backend(request: Request<Incoming>, root: &Path) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let mut backend = Command::new("git");
    backend.arg("http-backend").env("GIT_PROJECT_ROOT", root).env("GIT_HTTP_EXPORT_ALL", "1");
    backend.env("REQUEST_METHOD", head.method.as_str()).env("PATH_INFO", head.uri.path());
    backend.env("QUERY_STRING", head.uri.query().unwrap_or_default());
    for (header, variable) in [
        ("content-type", "CONTENT_TYPE"),
        ("content-encoding", "HTTP_CONTENT_ENCODING"),
        ("git-protocol", "GIT_PROTOCOL"),
    ] {
        backend.envs(head.headers.get(header).and_then(|value| Some((variable, value.to_str().ok()?))));
    }
    let mut child = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    child.stdin.take().unwrap().write_all(&body.collect().await?.to_bytes()).await?;
    let output = Bytes::from(child.wait_with_output().await?.stdout);
    let end = output.windows(4).position(|window| window == b"\r\n\r\n").unwrap();
    let mut response = Response::builder();
    for (name, value) in std::str::from_utf8(&output[..end])?.lines().filter_map(|line| line.split_once(": "))
    {
        response = if name == "Status" { response.status(&value[..3]) } else { response.header(name, value) };
    }
    Ok(response.body(Full::new(output.slice(end + 4..)))?)
}
