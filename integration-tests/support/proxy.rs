//! A forward proxy on loopback, which asks for a password and knows only the hosts that it is given.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use rustls::ServerConfig;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

const USER: &str = "me";
const PASSWORD: &str = "p@ss";

pub(crate) struct ForwardProxy {
    /// With the credentials.
    pub url: String,
    pub address: SocketAddr,
    /// As PEM. Like one from `openssl req -x509`, it is self-signed and marked as a CA.
    pub certificate: String,
    routes: Routes,
    _server: AbortOnDropHandle<()>,
}

/// The server behind each `host:port`.
type Routes = Arc<Mutex<HashMap<String, SocketAddr>>>;

impl ForwardProxy {
    /// `scheme` is `http`, `https` or `socks5`.
    pub(crate) async fn start(scheme: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (certificate, acceptor) = self_signed();
        let routes = Routes::default();
        let known = routes.clone();
        let server = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let routes = known.clone();
                let acceptor = acceptor.clone();
                tokio::spawn(async move {
                    match scheme {
                        "socks5" => serve_socks(client, &routes).await,
                        "https" => serve_http(acceptor.accept(client).await?, &routes).await,
                        _ => serve_http(client, &routes).await,
                    }
                });
            }
        });
        let url = format!("{scheme}://{USER}:{}@{address}", PASSWORD.replace('@', "%40"));
        Self { url, address, certificate, routes, _server: AbortOnDropHandle::new(server) }
    }

    pub(crate) fn route(&self, host_and_port: &str, server: SocketAddr) {
        self.routes.lock().insert(host_and_port.to_owned(), server);
    }
}

fn self_signed() -> (String, TlsAcceptor) {
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let certificate = params.self_signed(&key).unwrap();
    #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
    let config = ServerConfig::builder().with_no_client_auth();
    let config = config.with_single_cert(vec![certificate.der().clone()], key.into()).unwrap();
    (certificate.pem(), TlsAcceptor::from(Arc::new(config)))
}

async fn serve_http(client: impl AsyncRead + AsyncWrite + Unpin, routes: &Routes) -> Result<()> {
    let mut client = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(client.read_line(&mut head).await? > 0, "the client has left");
    }
    let target = head.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next()).unwrap_or_default();
    let server = routes.lock().get(target).copied();
    let credentials = BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"));
    let status = match server {
        _ if !head.contains(&format!("Proxy-Authorization: Basic {credentials}\r\n")) => 407,
        Some(_) => 200,
        None => 403,
    };
    client.write_all(format!("HTTP/1.1 {status} Reason\r\n\r\n").as_bytes()).await?;
    client.flush().await?;
    relay(client, server.filter(|_| status == 200).context("refused")?).await
}

/// RFC 1928, with the password of RFC 1929. The target must be a name.
async fn serve_socks(mut client: TcpStream, routes: &Routes) -> Result<()> {
    ensure!(client.read_u8().await? == 5 && counted(&mut client).await?.contains('\u{2}'));
    client.write_all(&[5, 2]).await?;
    client.read_u8().await?;
    let is_known = [counted(&mut client).await?, counted(&mut client).await?] == [USER, PASSWORD];
    client.write_all(&[1, u8::from(!is_known)]).await?;
    ensure!(is_known && client.read_u32().await? == 0x0501_0003);
    let target = format!("{}:{}", counted(&mut client).await?, client.read_u16().await?);
    let server = routes.lock().get(&target).copied();
    client.write_all(&[5, if server.is_some() { 0 } else { 2 }, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    let Some(server) = server else { bail!("refused") };
    relay(client, server).await
}

/// Reads a length, and then that many bytes.
async fn counted(client: &mut TcpStream) -> Result<String> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(String::from_utf8(bytes)?)
}

async fn relay(mut client: impl AsyncRead + AsyncWrite + Unpin, server: SocketAddr) -> Result<()> {
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await?;
    Ok(())
}
