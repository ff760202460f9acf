//! `windrose dev`: a whole fleet on this machine.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::pin::pin;

use anyhow::{Context, Result, bail};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use windrose_api::HubService;
use windrose_api::work::WorkDriver;
use windrose_sandbox::{
    DownOutcome, MAX_CLUSTERS, MAX_REPLICAS, Options, ReplicaStatus, Sandbox, WORK_DRIVERS, detach,
    interrupted, shell_word,
};

use crate::output;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Start a hub, managed clusters, Jaeger and Windrose on loopback
    Up(Up),
    /// Run a number of replicas of a service, and show each one's share of the work
    Scale(Scale),
    /// Stop a sandbox and remove its files
    Down(SandboxDir),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Up {
    /// How many managed clusters to start
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_CLUSTERS as u64))]
    clusters: usize,
    /// How works reach the clusters. With broker and mqtt, no agent uses the hub's Kubernetes API
    #[arg(long, value_name = "DRIVER", default_value = "kube")]
    #[arg(value_parser = one_of(WORK_DRIVERS.to_vec(), WorkDriver::name))]
    work_driver: WorkDriver,
    #[command(flatten)]
    folder: SandboxDir,
    /// Return once the sandbox is ready, and leave it running until `windrose dev down`
    #[arg(long)]
    detach: bool,
    /// Run as the background process of `--detach`
    #[arg(long, hide = true, conflicts_with = "detach")]
    background_owner: bool,
}

#[derive(Debug, clap::Args)]
pub(crate) struct Scale {
    /// The service to scale
    #[arg(value_parser = one_of(HubService::ALL.to_vec(), HubService::name))]
    service: HubService,
    /// How many replicas to run. The present number changes nothing, and shows their shares
    #[arg(value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(0..=MAX_REPLICAS as u64))]
    count: usize,
    #[command(flatten)]
    folder: SandboxDir,
}

#[derive(Debug, clap::Args)]
pub(crate) struct SandboxDir {
    /// The folder for the sandbox's kubeconfigs, its `env` file and its logs
    #[arg(long, value_name = "DIR", default_value = ".windrose")]
    dir: PathBuf,
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Up(up) if up.detach => up.start_detached().await,
        Command::Up(up) => up.run_sandbox().await,
        Command::Scale(scale) => scale.run().await,
        Command::Down(SandboxDir { dir }) => down(&dir).await,
    }
}

impl Up {
    /// Runs the sandbox until a signal or `dev down` ends it.
    async fn run_sandbox(self) -> Result<()> {
        let dir = &self.folder.dir;
        let options = Options {
            clusters: self.clusters,
            work_driver: self.work_driver,
            dir: Some(dir.clone()),
            source: true,
            ..Options::new(this_binary()?)
        };
        let start = async {
            if self.background_owner {
                return detach::run_owner(&options, |sandbox| summary(sandbox, dir)).await;
            }
            let sandbox = Sandbox::start(&options, |step| output::note(step.to_string())).await?;
            summary(&sandbox, dir).lines().chain(["Press Ctrl-C to stop it."]).try_for_each(output::line)?;
            Ok(sandbox)
        };
        let mut interrupted = pin!(interrupted()?);
        let sandbox = tokio::select! {
            sandbox = start => sandbox?,
            () = &mut interrupted => bail!("interrupted before the sandbox was ready"),
        };
        tokio::select! {
            () = sandbox.stop_requested() => Ok(()),
            () = interrupted => Ok(()),
        }
    }

    async fn start_detached(self) -> Result<()> {
        let dir = &self.folder.dir;
        let mut owner = tokio::process::Command::new(this_binary()?);
        owner.args(["dev", "up", "--background-owner", "--clusters", &self.clusters.to_string()]);
        owner.args(["--work-driver", self.work_driver.name()]);
        owner.arg(OsString::from_iter(["--dir=".as_ref(), dir.as_os_str()]));
        let summary = detach::start(owner, |step| output::note(step)).await?;
        summary.lines().try_for_each(output::line)?;
        output::line(format!("Stop it with: windrose dev down --dir {}", quoted(dir)))
    }
}

impl Scale {
    async fn run(self) -> Result<()> {
        let replicas = windrose_sandbox::scale(&self.folder.dir, self.service, self.count).await?;
        if replicas.is_empty() {
            return output::line(format!("No replica of {} is running.", self.service.name()));
        }
        let (column, load, note): (_, fn(&ReplicaStatus) -> u64, _) = match self.service {
            HubService::Broker => (
                "STREAMS",
                |replica| replica.streams,
                "An agent stays with its replica until the connection ends.",
            ),
            service if windrose_sandbox::is_stateless(service) => (
                "CALLS",
                |replica| replica.calls,
                "Calls count from the last change of scale. A caller stays with its replica until the \
                 connection ends.",
            ),
            HubService::Operator => (
                "RECONCILES",
                |replica| replica.reconciles,
                "This operator acts on the Klusterlets on the hub. Create some, and repeat the command.",
            ),
            _ => (
                "RECONCILES",
                |replica| replica.reconciles,
                "Reconciles count from the last change of scale. Repeat the command to see them grow.",
            ),
        };
        let total: u64 = replicas.iter().map(load).sum();
        let rows = replicas.iter().map(|replica| {
            let percent = (load(replica) * 100 + total / 2).checked_div(total);
            vec![
                replica.name.clone(),
                replica.pid.to_string(),
                if replica.ready { "yes" } else { "no" }.to_owned(),
                load(replica).to_string(),
                percent.map_or("-".to_owned(), |percent| format!("{percent}%")),
            ]
        });
        output::table(&["REPLICA", "PID", "READY", column, "SHARE"], rows)?;
        output::note(note);
        Ok(())
    }
}

/// Parses the name of one of `choices`.
fn one_of<T: Copy + Send + Sync + 'static>(
    choices: Vec<T>,
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().copied().map(name)).try_map(move |word| {
        choices.iter().copied().find(|&choice| name(choice) == word).ok_or("not one of the possible values")
    })
}

async fn down(dir: &Path) -> Result<()> {
    let outcome = match windrose_sandbox::down(dir).await? {
        DownOutcome::Stopped => "Stopped the sandbox in",
        DownOutcome::Cleaned => "Removed the files of the stopped sandbox in",
        DownOutcome::Absent => "There is no sandbox in",
    };
    output::line(format!("{outcome} {}", dir.display()))
}

fn summary(sandbox: &Sandbox, dir: &Path) -> String {
    let clusters: Vec<_> = sandbox.clusters().iter().map(|cluster| cluster.name()).collect();
    format!(
        "The sandbox is ready.
  Gateway   {gateway}
  Jaeger    {jaeger}
  Clusters  {clusters}
  Logs      {logs}
To use it:
  . {env}
  kubectl --kubeconfig {hub} get managedclusters",
        gateway = sandbox.gateway_address(),
        jaeger = sandbox.jaeger().url(),
        clusters = clusters.join(", "),
        logs = dir.join("logs").display(),
        env = quoted(&dir.join("env")),
        hub = quoted(&dir.join("hub.kubeconfig")),
    )
}

fn quoted(path: &Path) -> String {
    shell_word(&path.to_string_lossy())
}

pub(crate) fn this_binary() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find the path of this program")
}
