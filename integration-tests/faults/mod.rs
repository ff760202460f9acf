//! Seeded faults during progressive rollouts. `docs/faults.md` describes the suite.
//!
//! A `schedule` is drawn from the seed, and `inject` carries it out while the `user` keeps rollouts going
//! and the `operator` upgrades an installation.
//! `deaths` and `broker` have the scripted cases. `defaults` adds users' mistakes to the faults.

mod broker;
mod deaths;
mod defaults;
mod inject;
mod losses;
mod mistakes;
mod operator;
mod schedule;
mod user;

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use anyhow::ensure;
use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use windrose_api::HubService;
use windrose_api::work::WorkDriver;
use windrose_sandbox::{Options, Sandbox, gateway_backends};

use crate::support::trial::{Kind, Trial, TrialOptions};
use crate::support::{BINARY, eventually};

const CLUSTERS: usize = 200;
const MAX_CONCURRENCY: usize = 10;
/// After each round everything must converge with no more faults, since a restart could hide a stall.
const FAULTS_PER_ROUND: usize = 50;

#[tokio::test]
async fn seeded_faults_under_the_driver_kube() {
    rollouts_keep_their_promises(&start(WorkDriver::Kube).await, CLUSTERS).await;
}

#[tokio::test]
async fn seeded_faults_under_the_driver_broker() {
    let sandbox = start(WorkDriver::Broker).await;
    broker::scripted_cases(&sandbox).await;
    rollouts_keep_their_promises(&sandbox, if is_long() { CLUSTERS } else { CLUSTERS / 5 }).await;
}

fn fault_count() -> usize {
    env_number("WINDROSE_FAULTS", 14)
}

fn is_long() -> bool {
    fault_count() >= FAULTS_PER_ROUND
}

async fn start(work_driver: WorkDriver) -> Sandbox {
    let clusters = if is_long() { 2 } else { 1 };
    let options = Options { clusters, proxies: true, work_driver, ..Options::new(BINARY) };
    Sandbox::start(&options, |_| {}).await.unwrap()
}

async fn rollouts_keep_their_promises(sandbox: &Sandbox, clusters: usize) {
    let seed = env_number("WINDROSE_FAULT_SEED", 1);
    let count = fault_count();
    println!("WINDROSE_FAULT_SEED={seed} WINDROSE_FAULTS={count}");
    let longest_delay = Duration::from_millis(500);
    let setting = TrialOptions { clusters, max_concurrency: MAX_CONCURRENCY, longest_delay, seed };
    let trial = Trial::begin(sandbox, setting).await;
    try_join_all(gateway_backends().map(|service| sandbox.scale(service, 2))).await.unwrap();
    if sandbox.brokers().is_some() {
        sandbox.scale(HubService::Broker, 2).await.unwrap();
    }
    let installation = operator::Installation::begin(sandbox).await;
    let victims: Vec<_> = sandbox.processes().chain(&installation.replicas).collect();

    let context = inject::FaultContext {
        sandbox,
        processes: &victims,
        simulated: &trial.simulated_agents,
        note: &|text| trial.history.note(text),
        revision: &|| trial.history.revision(),
    };
    let targets = context.targets();
    let mut rng = Rng::with_seed(seed);
    let mut done = BTreeMap::new();
    let mut churn = user::Churn::new(rng.fork());
    // Works reach the broker's followers at different times, so they fill every concurrency slot only if they wait.
    trial.simulated_agents.iter().for_each(|agent| agent.set_health_blocked(true));
    let mut workloads = vec![trial.start(Kind::ReplicaSet).await];
    if !trial.simulated_agents.is_empty() {
        eventually(async || {
            let peak = trial.history.checked().peak_concurrency;
            ensure!(peak == MAX_CONCURRENCY, "only {peak} clusters have been given a concurrency slot");
            Ok(())
        })
        .await;
    }
    trial.simulated_agents.iter().for_each(|agent| agent.set_health_blocked(false));
    if is_long() {
        workloads.push(trial.start(Kind::Addon).await);
    }
    // So that the next version has works to replace, as well as works to create.
    eventually(async || {
        ensure!(trial.history.checked().updates >= clusters / 4, "the first rollouts have not got going");
        Ok(())
    })
    .await;
    for before in (0..count).step_by(FAULTS_PER_ROUND) {
        let faults = schedule::round(&mut rng, FAULTS_PER_ROUND.min(count - before), &targets);
        let began = Instant::now();
        let stop = CancellationToken::new();
        let rollouts =
            workloads.drain(..).map(|workload| user::roll_out(&trial, workload, rng.fork(), &stop));
        let rollouts = join_all(rollouts);
        (workloads, ..) = tokio::join!(
            rollouts,
            churn.run(&trial, &stop),
            installation.keep_upgrading(&stop),
            inject::inject(&context, &faults, &stop)
        );
        let healed = began.elapsed();
        trial.settle(&workloads).await;
        installation.settle().await;
        faults.iter().for_each(|fault| *done.entry(fault.kind).or_insert(0) += 1);
        println!(
            "{} faults and {} starts so far; this round healed after {healed:.0?} and converged after {:.0?}",
            before + faults.len(),
            trial.history.checked().updates,
            began.elapsed(),
        );
    }
    trial.end(workloads).await;
    println!("{done:?} over {} revisions", trial.history.revision());
    assert_eq!(
        trial.history.checked().peak_concurrency,
        MAX_CONCURRENCY,
        "the limit was never put to the test"
    );
}

fn env_number<T: FromStr>(name: &str, default: T) -> T {
    let parse =
        |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}"));
    std::env::var(name).map_or(default, parse)
}
