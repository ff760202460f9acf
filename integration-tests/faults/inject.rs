//! Injects a round's faults into a sandbox, and undoes each when its time is up.

use std::collections::HashMap;
use std::future::ready;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use windrose_sandbox::{Process, Sandbox, Traffic};
use windrose_simulator::Agent;

use super::mistakes;
use super::schedule::{Fault, FaultKind, Targets};
use crate::support::Rest;

/// On a slow machine the faults then come more slowly, and are not all spent on one outage.
const MAX_ACTIVE_FAULTS: usize = 8;
/// A start may have to outlast other faults, such as the restart of its API server.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// A fault hits a group of this many simulated agents. Each group is named after its first agent.
const GROUP_SIZE: usize = 5;

/// The sandbox, processes and agents that faults are injected into.
pub(super) struct FaultContext<'a> {
    pub sandbox: &'a Sandbox,
    pub processes: &'a [&'a Process],
    /// The simulated agents that follow the broker.
    pub simulated: &'a [Agent],
    /// Puts a remark into the history.
    pub note: &'a dyn Fn(String),
    /// How far the history has followed etcd.
    pub revision: &'a dyn Fn() -> i64,
}

impl FaultContext<'_> {
    /// The possible targets, including every proxy that is in use.
    pub(super) fn targets(&self) -> Targets {
        let processes: Vec<_> = self.processes.iter().map(|process| process.name().to_owned()).collect();
        let names = processes.iter().map(String::as_str).chain(["agents"]);
        Targets {
            links: names.filter(|name| self.sandbox.proxy(name).is_some()).map(str::to_owned).collect(),
            clusters: self.sandbox.clusters().iter().map(|cluster| cluster.name().to_owned()).collect(),
            simulated: self.simulated.chunks(GROUP_SIZE).map(|group| group[0].cluster().to_owned()).collect(),
            processes,
            placements: Vec::new(),
        }
    }
}

/// Cancels `all_begun` at the last fault. Returns once every fault is over, and every process is ready again.
pub(super) async fn inject(context: &FaultContext<'_>, faults: &[Fault], all_begun: &CancellationToken) {
    let locks: HashMap<_, _> = faults.iter().map(|fault| (fault.exclusion_key(), Mutex::new(()))).collect();
    let due = stream::iter(faults).then(async |fault| {
        sleep(fault.gap).await;
        fault
    });
    let due =
        due.map(Some).chain(stream::once(async { all_begun.cancel() }).map(|()| None)).filter_map(ready);
    due.for_each_concurrent(MAX_ACTIVE_FAULTS, async |fault| {
        let _lock = locks[&fault.exclusion_key()].lock().await;
        let name = format!("{:?} {}", fault.kind, fault.target);
        (context.note)(format!("FAULT {name} for {:.1?}", fault.duration));
        apply_fault(context, fault).await.unwrap_or_else(|error| panic!("{name}: {error:#}"));
        (context.note)(format!("OVER {name}"));
    })
    .await;
    for process in context.processes {
        ensure_running(process).unwrap();
    }
}

async fn apply_fault(context: &FaultContext<'_>, fault: &Fault) -> Result<()> {
    let Fault { kind: harm, target, duration: lasts, .. } = fault;
    let sandbox = context.sandbox;
    let process = || {
        ensure_running(
            context
                .processes
                .iter()
                .find(|process| process.name() == target)
                .context("there is no such process")?,
        )
    };
    let kill = async |process: &Process| {
        process.kill();
        sleep(*lasts).await;
        restart_until_ready(process).await
    };
    let group =
        || context.simulated.chunks(GROUP_SIZE).filter(|group| group[0].cluster() == target).flatten();
    match harm {
        FaultKind::Kill => kill(process()?).await,
        FaultKind::KillHubApiServer => kill(sandbox.hub().api_server()).await,
        FaultKind::KillClusterApiServer => {
            let cluster = sandbox.clusters().iter().find(|cluster| cluster.name() == target);
            kill(cluster.context("there is no such cluster")?.api_server()).await
        }
        FaultKind::KillCollector => kill(sandbox.jaeger().process()).await,
        FaultKind::Terminate => {
            let process = process()?;
            let status = process.stop().await?;
            ensure!(status.success(), "it ended with {status}");
            sleep(*lasts).await;
            restart_until_ready(process).await
        }
        FaultKind::Pause => {
            process()?.pause()?;
            sleep(*lasts).await;
            process()?.resume()
        }
        FaultKind::CutLink | FaultKind::StallLink => {
            let link = sandbox.proxy(target).context("there is no such link")?;
            link.set_traffic(if *harm == FaultKind::CutLink { Traffic::Cut } else { Traffic::Stalled });
            sleep(*lasts).await;
            link.set_traffic(Traffic::Flowing);
            Ok(())
        }
        FaultKind::KillSimulated => {
            group().for_each(Agent::kill);
            sleep(*lasts).await;
            group().for_each(Agent::restart);
            Ok(())
        }
        FaultKind::StallSimulated => {
            group().for_each(|agent| agent.set_stalled(true));
            sleep(*lasts).await;
            group().for_each(|agent| agent.set_stalled(false));
            Ok(())
        }
        // No further than the history has got, which is a moment behind at most.
        FaultKind::CompactEtcd => {
            sandbox.process_group().etcd_client().await?.compact((context.revision)()).await
        }
        _ => {
            mistakes::make(&Rest::of(sandbox.hub()), fault).await;
            Ok(())
        }
    }
}

async fn restart_until_ready(process: &Process) -> Result<()> {
    let began = Instant::now();
    let mut outcome = process.restart().await;
    while outcome.is_err() && process.exit_status().is_none() && began.elapsed() < START_TIMEOUT {
        outcome = process.ready().await;
    }
    outcome
}

/// No fault is a reason for a process to end by itself.
fn ensure_running(process: &Process) -> Result<&Process> {
    let last_log_line = || process.log().lines().last().unwrap_or_default().to_owned();
    ensure!(process.exit_status().is_none(), "{} ended by itself: {}", process.name(), last_log_line());
    Ok(process)
}
