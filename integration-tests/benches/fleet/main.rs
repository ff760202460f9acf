//! What a rollout costs one small hub with thousands of agents.
//!
//! `cargo bench -p windrose --bench fleet -- [AGENTS] [broker|kube]`, and `--help` for more. The hub is a
//! sandbox with one replica of each service. The agents are simulated: each has the real protocol client, its own
//! TLS connection and its own certificate, and answers with no cluster behind it. `setup` says what else is
//! left out.

#[allow(dead_code, clippy::unwrap_used, reason = "it is the tests' server")]
#[path = "../../source/git_server.rs"]
mod git_server;
mod large_app;
mod meter;
mod rollout;
mod setup;
mod sources;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tokio::time::sleep;
use windrose_api::HubService;
use windrose_api::work::WorkDriver;
use windrose_sandbox::{Options, Sandbox, Usage};
use windrose_simulator::{Agent, EventCounter, Observer, credentials};

use crate::meter::Meter;
use crate::rollout::Rollout;

const BINARY: &str = env!("CARGO_BIN_EXE_windrose");
const POLL: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Parser)]
struct Arguments {
    /// How many clusters. The limit on open files must be a few hundred higher
    #[arg(default_value_t = 1000)]
    agents: usize,
    /// The driver of fanout. With kube, the broker serves its ManifestWorks to the same agents
    #[arg(default_value = "broker", value_parser = ["broker", "kube"])]
    driver: String,
    /// Give each cluster all that joining would: a status, a namespace, a Lease, a role and three bindings
    #[arg(long)]
    as_joined: bool,
    /// Measure an app of 5 MB instead, under kube and with no simulated agents
    #[arg(long)]
    large_app: bool,
    /// Measure the source service instead, with a chart for that many clusters
    #[arg(long)]
    sources: bool,
    /// Agents report a work as progressing, and as healthy after a half to the whole of this
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration)]
    settling: Duration,
    /// How long the idle fleet is watched
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    idle: Duration,
    /// Cargo passes this flag to every benchmark.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let size = arguments.agents;
    let began = Instant::now();
    ensure!(size > 0, "there must be an agent");
    if arguments.large_app {
        return large_app::run(size).await;
    }
    if arguments.sources {
        return sources::run(size).await;
    }
    let work_driver = if arguments.driver == "kube" { WorkDriver::Kube } else { WorkDriver::Broker };
    let options = Options { clusters: 0, broker: true, work_driver, ..Options::new(BINARY) };
    meter::check_open_files(size)?;
    let sandbox = &Sandbox::start(&options, |_| {}).await?;
    let broker = sandbox.process("broker").context("no broker runs")?;
    let empty = Usage::of(broker.pid())?.resident;
    let clusters = setup::create_clusters(sandbox, size, work_driver, arguments.as_joined).await?;
    // Straight to the one replica, so that no proxy takes processor time.
    let (brokers, address) =
        sandbox.brokers().zip(sandbox.service_address(HubService::Broker)).context("no broker")?;
    let routes =
        clusters.iter().map(|cluster| credentials(brokers, address, cluster)).collect::<Result<Vec<_>>>()?;
    println!("{size} agents, driver {}: set up in {:.0?}", arguments.driver, began.elapsed());

    let tally = Arc::new(EventCounter::default());
    let meter = Meter { sandbox, tally: tally.clone() };
    let rollout = Rollout::new(sandbox, size)?;
    let counted = tally.clone();
    let observer: Observer = Arc::new(move |_, event| counted.add(&event));
    let mut agents = Vec::new();
    let start =
        |(cluster, route): (&String, _)| Agent::start(cluster, route, arguments.settling, observer.clone());
    let connect = async {
        agents.extend(clusters.iter().zip(routes).map(start));
        until("the agents to connect", async || Ok(agents.iter().all(Agent::is_synced))).await
    };
    meter.phase("first connection", connect).await?;

    let first = meter.phase("first rollout", rollout.apply(1)).await?;
    let update = meter.phase("update", rollout.apply(2)).await?;
    for phase in [&first, &update] {
        ensure!(
            phase.agents.applied == size,
            "{size} succeeded, but agents applied {}",
            phase.agents.applied
        );
    }
    let idle = async {
        sleep(arguments.idle).await;
        Ok(())
    };
    meter.phase("idle", idle).await?;
    let idle_usage = Usage::of(broker.pid())?;

    let restart = async {
        broker.restart().await?;
        let are_back = async || Ok(tally.counts().synced >= size && agents.iter().all(Agent::is_synced));
        until("the agents to come back", are_back).await
    };
    let restart = meter.phase("SIGKILL and restart of the broker", restart).await?;
    ensure!(rollout.has_succeeded().await?, "the restart has cost the rollout its success");
    let removal = async {
        rollout.delete().await?;
        until("the agents to remove it", async || Ok(tally.counts().removed >= size)).await
    };
    meter.phase("removal", removal).await?;

    let each = |bytes: u64| bytes as f64 / 1024.0 / size as f64;
    println!("\n== {size} agents, driver {} ==", arguments.driver);
    for (name, phase) in [("first rollout", first), ("update", update)] {
        println!(
            "{name}: {:.2?} to all succeeded, {} writes, {} reviews",
            phase.took, phase.writes, phase.reviews
        );
    }
    println!(
        "broker memory an agent: {:.1} KiB at its peak, {:.1} KiB when idle; {:.1} KiB of each is an empty broker's",
        each(idle_usage.peak),
        each(idle_usage.resident),
        each(empty),
    );
    let after = restart.agents;
    println!(
        "restart: all back after {:.2?}; {} works sent again, {} applied again, {} removed",
        restart.took, after.received, after.applied, after.removed
    );
    Ok(())
}

async fn until(what: &str, is_so: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !is_so().await? {
        ensure!(began.elapsed() < TIMEOUT, "gave up waiting for {what}");
        sleep(POLL.max(began.elapsed() / 100)).await;
    }
    Ok(())
}
