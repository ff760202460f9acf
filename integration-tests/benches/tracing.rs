//! What tracing adds to the work of fan-out and status in one rollout.
//!
//! `cargo bench -p windrose --bench tracing -- [time] [CLUSTERS] [ROUNDS]`, by default 1000 and 3. The clusters
//! exist on the hub only, and the benchmark reports for them. Each round changes the template once in each
//! mode, and compares the modes with each other.
//!
//! It counts instructions, and needs `valgrind` for that. With the word `time` it takes processor time, which
//! includes the kernel's, but varies so much that it needs some 30 rounds.

#[path = "../telemetry/wide.rs"]
mod wide;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use windrose_api::HubService;
use windrose_sandbox::{Credentials, Jaeger, Process, ProcessGroup, ProcessSpec};

use crate::wide::WideHub;

const BINARY: &str = env!("CARGO_BIN_EXE_windrose");
const TIMEOUT: Duration = Duration::from_secs(900);
/// Longer than spans wait to be exported.
const QUIET: Duration = Duration::from_secs(1);
/// Student's t for a two-sided 95% interval, from one degree of freedom on. The last errs on the wide side.
const STUDENT_T: [f64; 10] = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23];

#[derive(Clone, Copy, Debug)]
enum Mode {
    /// No span is made at all.
    Disabled,
    /// The default: spans are made, and their ids passed on.
    NoExporter,
    Exported,
}

const MODES: [Mode; 3] = [Mode::Disabled, Mode::NoExporter, Mode::Exported];

#[derive(Clone, Copy)]
enum Meter {
    Instructions,
    Time,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut numbers = std::env::args().filter_map(|arg| arg.parse().ok());
    let clusters = numbers.next().unwrap_or(1000);
    let rounds = numbers.next().unwrap_or(3).max(2);
    let meter = if std::env::args().any(|arg| arg == "time") { Meter::Time } else { Meter::Instructions };
    let process_group = ProcessGroup::new()?;
    let (hub, jaeger) =
        tokio::try_join!(WideHub::start(&process_group, clusters, clusters), Jaeger::start(&process_group))?;
    let _placement =
        hub.prepare(HubService::Placement, &hub.admit(HubService::Placement).await?)?.start().await?;
    let fanout = hub.admit(HubService::Fanout).await?;
    let status = hub.admit(HubService::Status).await?;

    let measure = async |meter: Meter, mode: Mode, version: usize| {
        let start = async |service: HubService, credentials: &Credentials| {
            // A Lease's renewals would be counted by the second, and not by the work.
            let process_spec = hub
                .configure(meter.prepare(&process_group, service)?, credentials)?
                .args(["--disable-leader-election"]);
            match mode {
                Mode::Disabled => process_spec.env("OTEL_SDK_DISABLED", "true").start().await,
                Mode::NoExporter => process_spec.start().await,
                Mode::Exported => jaeger.collect_from(process_spec).start().await,
            }
        };
        let services = [start(HubService::Fanout, &fanout).await?, start(HubService::Status, &status).await?];
        let before = meter.settled(&process_group, &services).await?;
        roll_out(&hub, version, clusters).await?;
        let spent = meter.settled(&process_group, &services).await? - before;
        for service in &services {
            service.stop().await?;
        }
        anyhow::Ok(spent)
    };
    // The first rollout creates the works, which the others only change.
    measure(Meter::Time, Mode::Disabled, 0).await?;
    let mut spent = MODES.map(|_| Vec::new());
    for run in 0..rounds * MODES.len() {
        // Each round begins with another mode, so a drift of the machine favours none.
        let mode = MODES[(run + run / MODES.len()) % MODES.len()];
        spent[mode as usize].push(measure(meter, mode, run + 1).await?);
    }

    println!("{} of fanout and status for a rollout to {clusters} clusters", meter.unit());
    let plain = &spent[Mode::Disabled as usize];
    println!("Disabled: {plain:.0?}");
    for mode in [Mode::NoExporter, Mode::Exported] {
        let traced = &spent[mode as usize];
        let costs: Vec<_> =
            traced.iter().zip(plain).map(|(traced, plain)| (traced / plain - 1.0) * 100.0).collect();
        let (mean, margin) = confidence_interval(&costs);
        println!("{mode:?}: {traced:.0?}, which adds {mean:+.1}% ± {margin:.1} at 95% confidence");
    }
    Ok(())
}

/// The mean of two samples or more, and how far the true one may be from it.
fn confidence_interval(samples: &[f64]) -> (f64, f64) {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let variance = samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (count - 1.0);
    (mean, STUDENT_T[(samples.len() - 2).min(STUDENT_T.len() - 1)] * (variance / count).sqrt())
}

async fn roll_out(hub: &WideHub, version: usize, clusters: usize) -> Result<()> {
    let began = Instant::now();
    let until = async |available: usize| loop {
        let counts = hub.counts().await?;
        if counts["total"] == clusters && counts["available"].as_u64().unwrap_or(0) == available as u64 {
            return Ok(());
        }
        ensure!(began.elapsed() < TIMEOUT, "the rollout is stuck at {counts}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    };
    hub.roll_out(version).await?;
    until(0).await?;
    hub.report(&hub.works().await?, true).await?;
    until(clusters).await
}

impl Meter {
    fn unit(self) -> &'static str {
        match self {
            Self::Instructions => "millions of instructions",
            Self::Time => "milliseconds of processor time",
        }
    }

    fn prepare(self, process_group: &ProcessGroup, service: HubService) -> Result<ProcessSpec> {
        let name = service.name();
        match self {
            Self::Instructions => {
                let prefix = pipes_flag(process_group);
                let words =
                    ["--tool=callgrind", "--callgrind-out-file=/dev/null", &prefix, BINARY, "serve", name];
                process_group.windrose(name, "valgrind", words)
            }
            Self::Time => process_group.windrose(name, BINARY, ["serve", name]),
        }
    }

    /// What the services have spent, once they spend next to nothing more.
    async fn settled(self, process_group: &ProcessGroup, services: &[Process]) -> Result<f64> {
        let mut last = 0.0;
        loop {
            let mut total = 0.0;
            for service in services {
                total += self.read(process_group, service.pid()).await?;
            }
            if total - last < 1.0 {
                return Ok(total);
            }
            last = total;
            tokio::time::sleep(QUIET).await;
        }
    }

    /// The process's total over every thread, including the exporter's.
    async fn read(self, process_group: &ProcessGroup, pid: u32) -> Result<f64> {
        let mut total = 0.0;
        match self {
            Self::Instructions => {
                let mut vgdb = tokio::process::Command::new("vgdb");
                vgdb.arg(pipes_flag(process_group));
                let output = vgdb.args([&format!("--pid={pid}"), "status", "internal"]).output().await?;
                // A thread has the line `events-1: N`, and each frame on its stack one like `events-1-0: N`.
                for line in String::from_utf8_lossy(&output.stdout).lines() {
                    let counted = line.strip_prefix("events-").and_then(|rest| rest.split_once(": "));
                    if let Some((_, count)) = counted.filter(|(thread, _)| !thread.contains('-')) {
                        total += count.trim().parse::<f64>()?;
                    }
                }
                ensure!(total > 0.0, "vgdb gave no count: {}", String::from_utf8_lossy(&output.stderr));
            }
            Self::Time => {
                for thread in std::fs::read_dir(format!("/proc/{pid}/task"))? {
                    let stat = std::fs::read_to_string(thread?.path().join("schedstat"))?;
                    total += stat.split(' ').next().context("no run time")?.parse::<f64>()?;
                }
            }
        }
        Ok(total / 1e6)
    }
}

/// The flag that names the pipes between valgrind and `vgdb`.
fn pipes_flag(process_group: &ProcessGroup) -> String {
    format!("--vgdb-prefix={}", process_group.scratch().join("vgdb").display())
}
