//! The owner of a set of processes, ports and files.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::etcd::{CLIENT_SOCKET, Etcd};
use crate::guard::CleanupGuard;
use crate::home::HomeDir;
use crate::port::Port;
use crate::process::Probe;
use crate::{EtcdClient, ProcessSpec, ServingCertificate};

/// The only variables that children inherit. The caller's proxies, kubeconfig and telemetry settings would
/// send them outside the sandbox.
const INHERITED_ENV: [&str; 7] =
    ["PATH", "HOME", "TMPDIR", "RUST_LOG", "RUST_BACKTRACE", "LLVM_PROFILE_FILE", "GOGC"];

/// A scratch folder and the processes started in it.
///
/// They end when the last clone is dropped (each process and control plane holds one), or when this process
/// ends in any way.
#[derive(Clone)]
pub struct ProcessGroup(Arc<Inner>);

struct Inner {
    // Fields drop in order: processes end before their files go and their ports are released.
    etcd: OnceCell<Etcd>,
    cleanup: CleanupGuard,
    home: HomeDir,
    ports: Mutex<Vec<Port>>,
    scratch: PathBuf,
}

impl ProcessGroup {
    /// A process group that leaves nothing behind, unless `WINDROSE_SANDBOX_LOGS` names a folder to keep its logs in.
    pub fn new() -> Result<Self> {
        Self::with_home(None)
    }

    pub(crate) fn with_home(dir: Option<&Path>) -> Result<Self> {
        let scratch = tempfile::Builder::new()
            .prefix("windrose-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()
            .context("cannot create a scratch folder")?;
        let home = HomeDir::claim(&match (dir, std::env::var_os("WINDROSE_SANDBOX_LOGS")) {
            (Some(dir), _) => dir.to_owned(),
            (None, Some(kept)) => Path::new(&kept).join(scratch.path().file_name().unwrap_or_default()),
            (None, None) => scratch.path().join("home"),
        })?;
        let guard = CleanupGuard::start(scratch.path(), Some(home.lock()))?;
        Ok(Self(Arc::new(Inner {
            etcd: OnceCell::default(),
            cleanup: guard,
            home,
            ports: Mutex::default(),
            scratch: scratch.keep(),
        })))
    }

    /// A private folder that is removed with the process group.
    pub fn scratch(&self) -> &Path {
        &self.0.scratch
    }

    /// A free loopback address, kept free for as long as the process group lives.
    pub fn reserve_address(&self) -> Result<SocketAddr> {
        let port = Port::reserve().context("cannot find a free port on 127.0.0.1")?;
        let address = port.address;
        self.0.ports.lock().push(port);
        Ok(address)
    }

    /// Issues a certificate for a server on loopback. `name` must be unique in the process group.
    pub fn issue_certificate(&self, name: &str) -> Result<ServingCertificate> {
        ServingCertificate::issue(self.scratch(), name)
    }

    /// Prepares any program. Its output goes to `logs/<name>.log`.
    pub fn program(&self, name: &str, program: impl AsRef<Path>) -> ProcessSpec {
        ProcessSpec::new(self.clone(), name, program.as_ref())
    }

    /// Prepares `windrose <args> --admin-listen <a free address>`, which is ready when `/readyz` says so.
    pub fn windrose(
        &self,
        name: &str,
        binary: impl AsRef<Path>,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<ProcessSpec> {
        let admin = self.reserve_address()?;
        let spec = self.program(name, binary).args(args).flag("--admin-listen", admin.to_string());
        Ok(spec.ready_when(Probe::Http(admin, "/readyz")))
    }

    /// A client of the etcd that the process group's control planes share.
    pub async fn etcd_client(&self) -> Result<EtcdClient> {
        self.etcd().await?;
        EtcdClient::at(&self.scratch().join(CLIENT_SOCKET))
    }

    /// The process id of the shared etcd, once it has started.
    pub fn etcd_pid(&self) -> Option<u32> {
        self.0.etcd.get().map(|etcd| etcd.child.lock().pid())
    }

    /// Stops the shared etcd, lets `change` copy or replace its data folder, and starts it again.
    pub async fn with_etcd_stopped(&self, change: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let etcd = self.etcd().await?;
        etcd.child.lock().kill();
        change(&Etcd::data_dir(self))?;
        std::fs::remove_file(self.scratch().join(CLIENT_SOCKET))?;
        let restarted = Etcd::run(self).await?;
        *etcd.child.lock() = restarted;
        Ok(())
    }

    pub(crate) fn home(&self) -> &HomeDir {
        &self.0.home
    }

    /// The etcd that the process group's control planes share, started on first use.
    pub(crate) async fn etcd(&self) -> Result<&Etcd> {
        self.0.etcd.get_or_try_init(|| Etcd::start(self)).await
    }

    /// A command that runs in the scratch folder and cannot outlive the process group.
    pub(crate) fn command(&self, program: &Path) -> Result<Command> {
        let mut command = Command::new(program);
        let inherited = INHERITED_ENV.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.current_dir(self.scratch()).env_clear().envs(inherited);
        self.0.cleanup.adopt(&mut command)?;
        Ok(command)
    }
}
