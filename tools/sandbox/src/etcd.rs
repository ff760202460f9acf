//! The etcd behind a process group's API servers.

use std::path::PathBuf;

use anyhow::Result;
use parking_lot::Mutex;

use crate::process::{KillOnDrop, Probe};
use crate::{ProcessGroup, ProcessSpec, Tool};

/// The variable without which etcd 3.4 refuses to run on Arm.
pub(crate) const ETCD_ON_ARM: Option<(&str, &str)> =
    if cfg!(target_arch = "aarch64") { Some(("ETCD_UNSUPPORTED_ARCH", "arm64")) } else { None };

// Sockets in the scratch folder, where every process of the process group runs. etcd insists on the form `host:port`.
pub(crate) const CLIENT_SOCKET: &str = "etcd-clients:0";
const PEER_SOCKET: &str = "etcd-peers:0";

/// One etcd, reachable only through the process group's private folder.
///
/// A plain port would be open to every user of the machine, and TLS is slow here: an API server opens more
/// than a hundred connections as it starts.
pub(crate) struct Etcd {
    pub(crate) child: Mutex<KillOnDrop>,
}

impl Etcd {
    pub(crate) async fn start(group: &ProcessGroup) -> Result<Self> {
        Ok(Self { child: Mutex::new(Self::run(group).await?) })
    }

    pub(crate) fn data_dir(group: &ProcessGroup) -> PathBuf {
        group.scratch().join("etcd")
    }

    pub(crate) async fn run(group: &ProcessGroup) -> Result<KillOnDrop> {
        let clients = format!("unix://{CLIENT_SOCKET}");
        let peers = format!("unix://{PEER_SOCKET}");
        let mut spec = group
            .program("etcd", Tool::Etcd.find().await?)
            .flag("--data-dir", Self::data_dir(group))
            .flag("--listen-client-urls", &clients)
            .flag("--advertise-client-urls", &clients)
            .flag("--listen-peer-urls", &peers)
            .flag("--initial-advertise-peer-urls", &peers)
            .flag("--initial-cluster", format!("default={peers}"))
            // Its JSON gateway is of no use here, and would have to dial the socket.
            .args(["--enable-grpc-gateway=false"]);
        if let Some((name, value)) = ETCD_ON_ARM {
            spec = spec.env(name, value);
        }
        let process = spec.ready_when(Probe::FileExists(group.scratch().join(CLIENT_SOCKET))).start().await?;
        Ok(process.into_child())
    }

    /// Points an API server at its own key prefix in this etcd.
    pub(crate) fn configure_api_server(&self, api_server: ProcessSpec, prefix: &str) -> ProcessSpec {
        api_server
            .flag("--etcd-servers", format!("unix://{CLIENT_SOCKET}"))
            .flag("--etcd-prefix", format!("/{prefix}/registry"))
    }
}
