//! Keeps rollouts going and clusters moving while the faults come.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::support::trial::{Trial, Workload};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MOVE_EVERY: Duration = Duration::from_secs(4);
/// Longer than any fault delays a write. A write that was decided before a cluster left and arrived after it
/// came back could not be told from a mistake.
const ABSENCE: Duration = Duration::from_secs(60);
const MAX_ABSENT: usize = 6;

/// Starts a rollout, and another whenever the last has finished or got far enough to be overtaken. Now and
/// then the workload is replaced by a new one, which may fall to another replica.
pub(super) async fn roll_out(
    trial: &Trial<'_>,
    mut workload: Workload,
    mut rng: Rng,
    stop: &CancellationToken,
) -> Workload {
    while !stop.is_cancelled() {
        if workload.version > 1 && rng.u8(..4) == 0 {
            let successor = trial.start(workload.kind).await;
            trial.withdraw(std::mem::replace(&mut workload, successor)).await;
        } else {
            trial.upgrade(&mut workload).await;
        }
        let all = trial.history.checked().selected().len();
        let overtaken_at = if rng.bool() { rng.usize(..all) } else { 0 };
        let behind = || trial.history.checked().behind(&workload.name, workload.version).len();
        while !stop.is_cancelled() && behind() > overtaken_at {
            sleep(POLL_INTERVAL).await;
        }
    }
    workload
}

/// Takes clusters out of the fleet, and brings them back later.
pub(super) struct Churn {
    rng: Rng,
    absent: VecDeque<(Instant, String)>,
}

impl Churn {
    pub(super) fn new(rng: Rng) -> Self {
        Self { rng, absent: VecDeque::new() }
    }

    pub(super) async fn run(&mut self, trial: &Trial<'_>, stop: &CancellationToken) {
        while stop.run_until_cancelled(sleep(MOVE_EVERY)).await.is_some() {
            if let Some((_, cluster)) = self.absent.pop_front_if(|(left, _)| left.elapsed() > ABSENCE) {
                trial.select(&cluster, true).await;
            } else if self.absent.len() < MAX_ABSENT {
                let cluster = self.rng.choice(trial.history.checked().selected().clone()).unwrap();
                trial.select(&cluster, false).await;
                self.absent.push_back((Instant::now(), cluster));
            }
        }
    }
}
