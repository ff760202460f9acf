//! Starting, stopping and restarting one process.

use std::ffi::{OsStr, OsString};
use std::fs::{self, OpenOptions};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{sleep, timeout};

use crate::wait::{POLL_INTERVAL, until};
use crate::{Credentials, ProcessGroup, http, metrics};

/// The default of a pod's `terminationGracePeriodSeconds`.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(30);
const TAIL_LINES: usize = 15;
const TAIL_WIDTH: usize = 400;

/// How to tell that a process is ready.
pub(crate) enum Probe {
    Started,
    FileExists(PathBuf),
    Tcp(SocketAddr),
    Http(SocketAddr, &'static str),
    ApiServer(Box<Credentials>),
}

impl Probe {
    async fn check(&self) -> Result<()> {
        match self {
            Self::Started => {}
            Self::FileExists(path) => ensure!(path.exists(), "{} does not exist", path.display()),
            Self::Tcp(address) => drop(tokio::net::TcpStream::connect(address).await?),
            Self::Http(address, path) => drop(http::get(*address, path).await?),
            Self::ApiServer(admin) => {
                let client = admin.client()?;
                // The server creates this namespace in the background, and readiness does not wait for it.
                for path in ["/readyz", "/api/v1/namespaces/default"] {
                    client.request_text(::http::Request::get(path).body(Vec::new())?).await?;
                }
            }
        }
        Ok(())
    }
}

/// A process that has yet to start. It inherits little of the caller's environment.
#[must_use]
pub struct ProcessSpec {
    name: String,
    program: Mutex<PathBuf>,
    args: Mutex<Vec<OsString>>,
    env: Vec<(OsString, OsString)>,
    probe: Probe,
    group: ProcessGroup,
}

impl ProcessSpec {
    pub(crate) fn new(group: ProcessGroup, name: &str, program: &Path) -> Self {
        let name = name.to_owned();
        let program = Mutex::new(program.to_owned());
        Self { name, program, args: Mutex::default(), env: Vec::new(), probe: Probe::Started, group }
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.get_mut().extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Adds a flag and its value.
    pub fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.args([name.as_ref(), value.as_ref()])
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Makes the process count as ready once it accepts connections at `address`.
    pub fn listening_on(self, address: SocketAddr) -> Self {
        self.ready_when(Probe::Tcp(address))
    }

    pub(crate) fn ready_when(self, probe: Probe) -> Self {
        Self { probe, ..self }
    }

    /// Starts the process and waits until it is ready.
    pub async fn start(self) -> Result<Process> {
        let process = self.spawn()?;
        process.ready().await?;
        Ok(process)
    }

    /// Starts the process without waiting.
    pub fn spawn(self) -> Result<Process> {
        let log_file = self.group.home().log_file(&self.name)?;
        let child = Mutex::new(self.run(&log_file)?);
        Ok(Process { child, log_file, spec: self })
    }

    fn run(&self, log_file: &Path) -> Result<KillOnDrop> {
        let log = OpenOptions::new().append(true).create(true).mode(0o600).open(log_file);
        let log = log.with_context(|| format!("cannot write {}", log_file.display()))?;
        let program = self.program.lock();
        let mut command = self.group.command(&program)?;
        command.args(&*self.args.lock()).envs(self.env.iter().cloned()).stdout(log.try_clone()?).stderr(log);
        command.spawn().map(KillOnDrop).with_context(|| format!("cannot run {}", program.display()))
    }
}

/// A child that is killed when dropped. Not tokio's, which would tie it to one runtime.
pub(crate) struct KillOnDrop(Child);

impl KillOnDrop {
    pub(crate) fn pid(&self) -> u32 {
        self.0.id()
    }

    pub(crate) fn kill(&mut self) {
        // Both fail only for a child that is already gone.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A process of a [`ProcessGroup`]. Dropping it kills the process.
pub struct Process {
    child: Mutex<KillOnDrop>,
    log_file: PathBuf,
    spec: ProcessSpec,
}

impl Process {
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// The id of the latest run.
    pub fn pid(&self) -> u32 {
        self.child.lock().pid()
    }

    /// How the process ended, or `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().0.try_wait().ok().flatten()
    }

    /// All that the process has printed, over all its runs.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log_file).unwrap_or_default()).into_owned()
    }

    /// Where the process serves probes and metrics, if it does.
    pub fn admin_address(&self) -> Option<SocketAddr> {
        if let Probe::Http(address, _) = self.spec.probe { Some(address) } else { None }
    }

    /// Gets a path such as `/metrics` from the admin port. An answer other than 2xx is an error.
    pub async fn admin_get(&self, path: &str) -> Result<String> {
        let address = self.admin_address().with_context(|| format!("{} has no admin port", self.name()))?;
        http::get(address, path).await
    }

    /// The sum of a metric's samples that have these labels. It is 0 if there is none.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Result<f64> {
        Ok(metrics::sum(&self.admin_get("/metrics").await?, name, labels).unwrap_or_default())
    }

    /// Waits until the process is ready. If it exits or takes too long, the error shows the end of its log.
    pub async fn ready(&self) -> Result<()> {
        self.supervise(until(&format!("{} to be ready", self.name()), || self.spec.probe.check())).await
    }

    /// Ends the process with SIGKILL.
    pub fn kill(&self) {
        self.child.lock().kill();
    }

    /// Sends SIGTERM and waits. A process that still runs after 30 s is killed, and that is an error.
    pub async fn stop(&self) -> Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        timeout(TERMINATION_GRACE_PERIOD, self.exited()).await.map_err(|_| {
            self.kill();
            self.with_log(&anyhow!(
                "{} ignored SIGTERM for {} s",
                self.name(),
                TERMINATION_GRACE_PERIOD.as_secs()
            ))
        })
    }

    /// Freezes the process with SIGSTOP.
    pub fn pause(&self) -> Result<()> {
        self.signal(Signal::STOP)
    }

    pub fn resume(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        // A child keeps its id until it is reaped, and only the holder of this lock reaps.
        let mut child = self.child.lock();
        if child.0.try_wait()?.is_none() {
            kill_process(Pid::from_child(&child.0), signal)?;
        }
        Ok(())
    }

    /// Gives a flag this value from the next [`Self::restart`] on.
    pub fn set_flag(&self, name: &str, value: impl AsRef<OsStr>) {
        let mut args = self.spec.args.lock();
        match args.iter_mut().skip_while(|arg| *arg != name).nth(1) {
            Some(old) => *old = value.as_ref().to_owned(),
            None => args.extend([name.into(), value.as_ref().to_owned()]),
        }
    }

    /// Runs this program from the next [`Self::restart`] on.
    pub fn set_program(&self, program: &Path) {
        program.clone_into(&mut self.spec.program.lock());
    }

    /// Kills the process if it runs, starts it again on the same ports and waits until it is ready.
    pub async fn restart(&self) -> Result<()> {
        {
            let mut child = self.child.lock();
            child.kill();
            *child = self.spec.run(&self.log_file)?;
        }
        self.ready().await
    }

    /// Waits for the process to end.
    pub async fn exited(&self) -> ExitStatus {
        loop {
            if let Some(status) = self.exit_status() {
                return status;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Runs `work`, which needs this process, and fails at once if the process exits.
    pub(crate) async fn supervise<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = tokio::select! {
            biased;
            result = work => result,
            status = self.exited() => Err(anyhow!("{} ended ({status})", self.name())),
        };
        result.map_err(|error| self.with_log(&error))
    }

    /// Drops the reference to the process group, so that the group can own this child without a cycle.
    pub(crate) fn into_child(self) -> KillOnDrop {
        self.child.into_inner()
    }

    fn with_log(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!("{error:#}. The end of {}:\n{}", self.log_file.display(), tail(&self.log()))
    }
}

/// The last lines of a log, indented and cut to a readable width.
pub(crate) fn tail(log: &str) -> String {
    let lines: Vec<_> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    if lines.is_empty() {
        return "    (empty)".to_owned();
    }
    let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
    last.iter().map(|line| format!("    {line:.TAIL_WIDTH$}")).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests;
