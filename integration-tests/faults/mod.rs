//! Seeded faults during progressive rollouts. `docs/faults.md` describes the suite.
//!
//! A `schedule` is drawn from the seed, and `inject` carries it out while the `user` keeps rollouts going.
//! `deaths` has the scripted cases.

mod deaths;
mod inject;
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
use windrose_sandbox::{Options, SCALABLE, Sandbox};

use crate::support::trial::{Kind, Setting, Trial};
use crate::support::{BINARY, eventually};

const CLUSTERS: usize = 200;
const MAX_CONCURRENCY: usize = 10;
/// After each round everything must converge with no more faults, since a restart could hide a stall.
const FAULTS_PER_ROUND: usize = 50;

#[tokio::test]
async fn rollouts_keep_their_promises_through_seeded_faults() {
    let (seed, count) = (variable("WINDROSE_FAULT_SEED", 1), variable("WINDROSE_FAULTS", 14));
    println!("WINDROSE_FAULT_SEED={seed} WINDROSE_FAULTS={count}");
    let is_long = count >= FAULTS_PER_ROUND;
    let clusters = if is_long { 2 } else { 1 };
    let sandbox =
        Sandbox::start(&Options { clusters, links: true, ..Options::new(BINARY) }, |_| {}).await.unwrap();
    let longest_delay = Duration::from_millis(500);
    let setting = Setting { clusters: CLUSTERS, max_concurrency: MAX_CONCURRENCY, longest_delay, seed };
    let trial = Trial::begin(&sandbox, setting).await;
    try_join_all(SCALABLE.map(|service| sandbox.scale(service, 2))).await.unwrap();

    let (mut rng, targets, mut done) = (Rng::with_seed(seed), inject::targets(&sandbox), BTreeMap::new());
    let mut churn = user::Churn::new(rng.fork());
    let mut workloads = vec![trial.start(Kind::ReplicaSet).await];
    if is_long {
        workloads.push(trial.start(Kind::Addon).await);
    }
    // So that the next version has works to replace, as well as works to create.
    eventually(async || {
        ensure!(trial.history.checked().turns >= CLUSTERS / 4, "the first rollouts have not got going");
        Ok(())
    })
    .await;
    for before in (0..count).step_by(FAULTS_PER_ROUND) {
        let faults = schedule::round(&mut rng, FAULTS_PER_ROUND.min(count - before), &targets);
        let (began, stop) = (Instant::now(), CancellationToken::new());
        let rollouts = workloads.drain(..).map(|it| user::roll_out(&trial, it, rng.fork(), &stop));
        let rollouts = join_all(rollouts);
        (workloads, (), ()) =
            tokio::join!(rollouts, churn.run(&trial, &stop), inject::inject(&trial, &faults, &stop));
        let healed = began.elapsed();
        trial.settle(&workloads).await;
        faults.iter().for_each(|fault| *done.entry(fault.harm).or_insert(0) += 1);
        println!(
            "{} faults and {} turns so far; this round healed after {healed:.0?} and converged after {:.0?}",
            before + faults.len(),
            trial.history.checked().turns,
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

fn variable<T: FromStr>(name: &str, default: T) -> T {
    let parse =
        |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}"));
    std::env::var(name).map_or(default, parse)
}
