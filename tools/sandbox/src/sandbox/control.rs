//! Lets another process of the same user scale a sandbox's services.
//!
//! The owner listens on loopback, since the path of the sandbox's folder may be too long for a Unix socket.
//! The private file `control` there holds the address and a secret. A request is one line of JSON, and the
//! answer ends with the connection.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;
use std::{fs, io};
use windrose_api::HubService;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{ReplicaStatus, Sandbox};
use crate::credentials::{random_token, write_private};
use crate::{ProcessGroup, home};

const FILE: &str = "control";
const MAX_REQUEST_BYTES: u64 = 1024;
/// Requests are served one at a time, so a silent caller must not keep the others waiting.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// The content of the file `control`.
#[derive(Serialize, Deserialize)]
struct ControlEndpoint {
    address: SocketAddr,
    secret: String,
}

#[derive(Serialize, Deserialize)]
struct ScaleRequest {
    secret: String,
    service: String,
    count: usize,
}

type ScaleResponse = Result<Vec<ReplicaStatus>, String>;

/// Serves scale requests in the process that owns the sandbox.
pub(super) struct ControlServer {
    listener: TcpListener,
    secret: String,
}

impl ControlServer {
    pub(super) fn open(group: &ProcessGroup) -> Result<Self> {
        let access = ControlEndpoint { address: group.reserve_address()?, secret: random_token()? };
        let listener = TcpListener::bind(access.address)?;
        listener.set_nonblocking(true)?;
        write_private(&group.home().file(FILE)?, serde_json::to_vec(&access)?)?;
        Ok(Self { listener, secret: access.secret })
    }

    /// Answers requests for as long as it can accept them.
    pub(super) async fn serve(&self, sandbox: &Sandbox) -> Result<()> {
        let listener = tokio::net::TcpListener::from_std(self.listener.try_clone()?)?;
        loop {
            let (mut caller, _) = listener.accept().await?;
            let answer: ScaleResponse =
                self.handle_request(&mut caller, sandbox).await.map_err(|error| format!("{error:#}"));
            // A caller that has left needs no answer.
            let _ = caller.write_all(&serde_json::to_vec(&answer)?).await;
        }
    }

    async fn handle_request(&self, caller: &mut TcpStream, sandbox: &Sandbox) -> Result<Vec<ReplicaStatus>> {
        let mut line = String::new();
        let mut reader = BufReader::new(caller.take(MAX_REQUEST_BYTES));
        timeout(REQUEST_TIMEOUT, reader.read_line(&mut line)).await??;
        let ScaleRequest { secret, service, count } = serde_json::from_str(&line)?;
        // The time that it takes to compare hashes tells nothing about the secret.
        ensure!(Sha256::digest(secret) == Sha256::digest(&self.secret), "that is not this sandbox's secret");
        let known = HubService::from_name(&service);
        sandbox.scale(known.with_context(|| format!("there is no service {service}"))?, count).await
    }
}

/// Has the sandbox in `dir` do [`Sandbox::scale`], whichever process owns it.
pub async fn scale(dir: &Path, service: HubService, count: usize) -> Result<Vec<ReplicaStatus>> {
    let shown = dir.display();
    ensure!(home::is_running(dir)?, "no sandbox is running in {shown}; start one with `windrose dev up`");
    let ControlEndpoint { address, secret } = match fs::read(dir.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(anyhow!("it is still starting")),
        read => Ok(serde_json::from_slice(&read?)?),
    }
    .with_context(|| format!("cannot reach the sandbox in {shown}"))?;
    let request = serde_json::to_string(&ScaleRequest { secret, service: service.name().to_owned(), count })?;
    let exchange = async {
        let mut owner = TcpStream::connect(address).await?;
        let mut answer = Vec::new();
        owner.write_all(format!("{request}\n").as_bytes()).await?;
        owner.read_to_end(&mut answer).await?;
        anyhow::Ok(serde_json::from_slice::<ScaleResponse>(&answer)?)
    };
    exchange
        .await
        .with_context(|| format!("the sandbox in {shown} did not answer"))?
        .map_err(anyhow::Error::msg)
}
