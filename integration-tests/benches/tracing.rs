//! What tracing adds to the processor time of fan-out and status in one rollout.
//!
//! `cargo bench -p windrose --bench tracing -- [CLUSTERS] [ROUNDS]`. The clusters exist on the hub only,
//! and the benchmark reports for them. Each round changes the template once in each mode.

#[path = "../telemetry/wide.rs"]
mod wide;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use windrose_install::Service;
use windrose_sandbox::{Jaeger, Lab, Launch, Process};

use crate::wide::WideHub;

const PATIENCE: Duration = Duration::from_secs(300);
/// Long enough for the last spans to be exported, and for what a start sets off to end.
const SETTLING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum Mode {
    /// No span is made at all.
    Disabled,
    /// The default: spans are made, and their ids passed on.
    NoExporter,
    Exported,
}

const MODES: [Mode; 3] = [Mode::Disabled, Mode::NoExporter, Mode::Exported];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut numbers = std::env::args().filter_map(|it| it.parse().ok());
    let (clusters, rounds) = (numbers.next().unwrap_or(1000), numbers.next().unwrap_or(3).max(1));
    let lab = Lab::new()?;
    let (hub, jaeger) = tokio::try_join!(WideHub::start(&lab, clusters, clusters), Jaeger::start(&lab))?;
    let _placement = hub.prepare(Service::Placement, &hub.admit(Service::Placement).await?)?.start().await?;
    let (fanout, status) = (hub.admit(Service::Fanout).await?, hub.admit(Service::Status).await?);

    let measure = async |mode: Mode, version: usize| {
        let start = |launch: Launch| match mode {
            Mode::Disabled => launch.env("OTEL_SDK_DISABLED", "true").start(),
            Mode::NoExporter => launch.start(),
            Mode::Exported => jaeger.collect_from(launch).start(),
        };
        let services = [
            start(hub.prepare(Service::Fanout, &fanout)?).await?,
            start(hub.prepare(Service::Status, &status)?).await?,
        ];
        let before = settled_cpu(&services).await?;
        roll_out(&hub, version, clusters).await?;
        let spent = settled_cpu(&services).await? - before;
        for service in &services {
            service.stop().await?;
        }
        anyhow::Ok(spent)
    };
    // The first rollout creates the works, which the others only change.
    measure(Mode::Disabled, 0).await?;
    let mut times = MODES.map(|_| Vec::new());
    for run in 0..rounds * MODES.len() {
        // Each round begins with another mode, so a drift of the machine favours none.
        let mode = MODES[(run + run / MODES.len()) % MODES.len()];
        times[mode as usize].push(measure(mode, run + 1).await?);
    }

    times.iter_mut().for_each(|times| times.sort());
    let median = |mode: Mode| times[mode as usize][rounds / 2];
    println!("processor time of fanout and status for a rollout to {clusters} clusters");
    for mode in MODES {
        let cost = (median(mode).div_duration_f64(median(Mode::Disabled)) - 1.0) * 100.0;
        println!("{mode:?}: median {:.0?} ({cost:+.1}%) of {:.0?}", median(mode), times[mode as usize]);
    }
    Ok(())
}

async fn roll_out(hub: &WideHub, version: usize, clusters: usize) -> Result<()> {
    let began = Instant::now();
    let until = async |available: usize| loop {
        let counts = hub.counts().await?;
        if counts["total"] == clusters && counts["available"].as_u64().unwrap_or(0) == available as u64 {
            return Ok(());
        }
        ensure!(began.elapsed() < PATIENCE, "the rollout is stuck at {counts}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    };
    hub.roll_out(version).await?;
    until(0).await?;
    hub.report(&hub.works().await?, true).await?;
    until(clusters).await
}

/// Of every thread, the exporter's too, to the nanosecond.
async fn settled_cpu(services: &[Process]) -> Result<Duration> {
    tokio::time::sleep(SETTLING).await;
    let mut total = Duration::ZERO;
    for service in services {
        for thread in std::fs::read_dir(format!("/proc/{}/task", service.pid()))? {
            let stat = std::fs::read_to_string(thread?.path().join("schedstat"))?;
            total += Duration::from_nanos(stat.split(' ').next().context("no run time")?.parse()?);
        }
    }
    Ok(total)
}
