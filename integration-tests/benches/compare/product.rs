//! Each product's processes, and what they take of the machine.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use windrose_sandbox::{Process, ProcessGroup, ProcessSpec, Usage};

use crate::cluster::BenchCluster;

pub(crate) const OCM_VARIABLE: &str = "WINDROSE_OCM_BINARIES";
const BINARY: &str = env!("CARGO_BIN_EXE_windrose");
/// Requests a second that no API server would reach.
const UNLIMITED: &str = "100000";

pub(crate) enum Product {
    Windrose,
    /// With the folder of its programs.
    Ocm(PathBuf),
}

impl Product {
    pub(crate) fn ocm() -> Result<Option<Self>> {
        let Some(folder) = env::var_os(OCM_VARIABLE) else { return Ok(None) };
        let folder = fs::canonicalize(folder).context(OCM_VARIABLE)?;
        for program in ["placement", "work"] {
            ensure!(folder.join(program).is_file(), "{OCM_VARIABLE}: its folder lacks `{program}`");
        }
        Ok(Some(Self::Ocm(folder)))
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Windrose => "Windrose",
            Self::Ocm(_) => "OCM",
        }
    }

    /// Starts the services that schedule placements, fan replica sets out and aggregate their status.
    pub(crate) fn hub(&self, process_group: &ProcessGroup, hub: &BenchCluster) -> Result<ProductProcesses> {
        let process_specs = match self {
            Self::Windrose => {
                let serve = |service| {
                    listening(process_group, process_group.windrose(service, BINARY, ["serve", service])?)
                };
                ["placement", "fanout", "status"].map(serve).into_iter().collect::<Result<_>>()?
            }
            Self::Ocm(folder) => vec![
                upstream(process_group, folder, "placement", "controller")?,
                upstream(process_group, folder, "work", "manager")?
                    .args(["--feature-gates=ManifestWorkReplicaSet=true"]),
            ],
        };
        ProductProcesses::spawn_on(hub, process_specs)
    }

    /// Starts the agent that applies the works of the cluster `name`.
    pub(crate) fn agent(
        &self,
        process_group: &ProcessGroup,
        hub: &BenchCluster,
        cluster: &BenchCluster,
        name: &str,
    ) -> Result<ProductProcesses> {
        let process_spec = match self {
            Self::Windrose => process_group.windrose("agent", BINARY, ["agent", "work"])?,
            Self::Ocm(folder) => (upstream(process_group, folder, "work", "agent")?).args([
                "--hub-kube-api-qps",
                UNLIMITED,
                "--hub-kube-api-burst",
                UNLIMITED,
            ]),
        };
        let process_spec = process_spec.flag("--spoke-cluster-name", name);
        ProductProcesses::spawn_on(
            cluster,
            vec![process_spec.flag("--workload-source-config", hub.account.kubeconfig())],
        )
    }
}

fn upstream(
    process_group: &ProcessGroup,
    folder: &Path,
    program: &str,
    subcommand: &str,
) -> Result<ProcessSpec> {
    let process_spec = process_group
        .program(&format!("ocm-{program}"), folder.join(program))
        .env("TMPDIR", process_group.scratch());
    listening(
        process_group,
        process_spec.args([subcommand, "--kube-api-qps", UNLIMITED, "--kube-api-burst", UNLIMITED]),
    )
}

fn listening(process_group: &ProcessGroup, process_spec: ProcessSpec) -> Result<ProcessSpec> {
    Ok(process_spec.flag("--listen", process_group.reserve_address()?.to_string()))
}

/// A product's running processes. They end when this is dropped.
pub(crate) struct ProductProcesses(Vec<Process>);

impl ProductProcesses {
    fn spawn_on(home: &BenchCluster, process_specs: Vec<ProcessSpec>) -> Result<Self> {
        let start = |process_spec: ProcessSpec| {
            (process_spec.flag("--kubeconfig", home.account.kubeconfig()))
                .args(["--namespace=default", "--disable-leader-election"])
                .spawn()
        };
        process_specs.into_iter().map(start).collect::<Result<_>>().map(Self)
    }

    /// Fails as soon as a process ends, with its log.
    pub(crate) async fn during<T>(self, work: impl AsyncFnOnce(&Self) -> Result<T>) -> Result<T> {
        let ended = futures::future::select_all(self.0.iter().map(|process| Box::pin(process.exited())));
        tokio::select! {
            outcome = work(&self) => outcome,
            (status, index, _) = ended => {
                bail!("{} has ended ({status}):\n{}", self.0[index].name(), self.0[index].log())
            }
        }
    }

    /// User and system time so far.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        self.0.iter().map(|process| Ok(Usage::of(process.pid())?.cpu)).sum()
    }

    /// Resident memory that no file backs, in MiB.
    pub(crate) fn heap(&self) -> Result<f64> {
        self.mebibytes(|usage| usage.anonymous)
    }

    /// The most that was ever resident, in MiB.
    pub(crate) fn peak(&self) -> Result<f64> {
        self.mebibytes(|usage| usage.peak)
    }

    fn mebibytes(&self, bytes: fn(Usage) -> u64) -> Result<f64> {
        self.0.iter().map(|process| Ok(bytes(Usage::of(process.pid())?) as f64 / 1024.0 / 1024.0)).sum()
    }
}
