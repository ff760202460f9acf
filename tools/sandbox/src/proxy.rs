//! A TCP proxy with which tests delay or cut connections.

use std::fs;
use std::future::poll_fn;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::task::Poll;

use anyhow::{Context, Result};
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::background::BackgroundTask;
use crate::credentials::write_private;
use crate::{Credentials, ProcessGroup};

/// What a [`TcpProxy`] does with connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Flowing,
    /// Nothing is passed on and nothing is closed. What was sent meanwhile arrives late.
    Stalled,
    /// Open connections are closed, and so is each new one.
    Cut,
}

/// What a [`TcpProxy`] tells its connections.
#[derive(Clone, Copy)]
struct State {
    traffic: Traffic,
    /// Counted, so that a connection cannot miss a cut that is soon over.
    cuts: u64,
}

/// A TCP proxy on loopback. Dropping it closes its connections.
pub struct TcpProxy {
    address: SocketAddr,
    servers: Vec<SocketAddr>,
    state: watch::Sender<State>,
    _task: BackgroundTask,
    group: ProcessGroup,
}

impl TcpProxy {
    /// Listens from the moment it returns.
    pub fn to(group: &ProcessGroup, server: SocketAddr) -> Result<Self> {
        Self::across(group, vec![server])
    }

    /// Gives each connection to one of the servers that are listening, at random.
    pub fn across(group: &ProcessGroup, servers: Vec<SocketAddr>) -> Result<Self> {
        let address = group.reserve_address()?;
        let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        let (state, seen) = watch::channel(State { traffic: Traffic::Flowing, cuts: 0 });
        let mut candidates = servers.clone();
        let task = BackgroundTask::spawn(format!("link-{}", address.port()), async move {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            loop {
                let (client, _) = listener.accept().await?;
                fastrand::shuffle(&mut candidates);
                tokio::spawn(relay(client, candidates.clone(), seen.clone()));
            }
        })?;
        Ok(Self { address, servers, state, _task: task, group: group.clone() })
    }

    /// What to connect to in place of the server.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Writes a kubeconfig with the same credentials, which reaches their API server through this proxy.
    pub fn kubeconfig(&self, credentials: &Credentials) -> Result<PathBuf> {
        let path = self.group.scratch().join(format!("link-{}.kubeconfig", self.address.port()));
        let direct = fs::read_to_string(credentials.kubeconfig())?;
        let redirect =
            |text: String, server: &SocketAddr| text.replace(&server.to_string(), &self.address.to_string());
        write_private(&path, self.servers.iter().fold(direct, redirect))?;
        Ok(path)
    }

    pub fn set_traffic(&self, traffic: Traffic) {
        self.state.send_modify(|state| {
            *state = State { traffic, cuts: state.cuts + u64::from(traffic == Traffic::Cut) };
        });
    }
}

/// A failure closes both connections, which is all that the client needs to hear of it.
async fn relay(
    mut client: TcpStream,
    servers: Vec<SocketAddr>,
    mut state: watch::Receiver<State>,
) -> Result<()> {
    let cuts_before = state.borrow().cuts;
    let mut copying = Box::pin(async {
        let mut server = TcpStream::connect(&servers[..]).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        copy_bidirectional(&mut client, &mut server).await
    });
    // The state stays borrowed for each step, so nothing gets through once `TcpProxy::set_traffic` has returned.
    let current_state = state.clone();
    let mut copying = poll_fn(move |context| {
        let state = current_state.borrow();
        if state.traffic == Traffic::Flowing { copying.as_mut().poll(context) } else { Poll::Pending }
    });
    loop {
        let State { traffic, cuts } = *state.borrow_and_update();
        if traffic == Traffic::Cut || cuts != cuts_before {
            return Ok(());
        }
        tokio::select! {
            biased;
            changed = state.changed() => changed?,
            copied = &mut copying => return Ok(copied.map(drop)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_stall_delays_what_is_sent_and_even_a_brief_cut_closes_the_connection() {
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = TcpProxy::to(&ProcessGroup::new().unwrap(), server.local_addr().unwrap()).unwrap();
        let mut near = TcpStream::connect(proxy.address()).await.unwrap();
        let (mut far, _) = server.accept().await.unwrap();

        proxy.set_traffic(Traffic::Stalled);
        near.write_u8(7).await.unwrap();
        tokio::time::timeout(Duration::from_millis(200), far.read_u8()).await.unwrap_err();
        proxy.set_traffic(Traffic::Flowing);
        assert_eq!(far.read_u8().await.unwrap(), 7);

        proxy.set_traffic(Traffic::Cut);
        proxy.set_traffic(Traffic::Flowing);
        near.read_u8().await.unwrap_err();
        far.read_u8().await.unwrap_err();
    }
}
