//! Batches agents' reports, and writes each status shard once for the whole batch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;
use windrose_controller::{Next, Queue, Runner};
use windrose_shards::{Answer, Pages, Reports, Slot, Store};

/// Writes to a shard pause after each write, and for longer in a larger shard. So a rollout costs about as many
/// writes a second at any size, and a lone report waits for nothing.
const REST_PER_CLUSTER: Duration = Duration::from_micros(1500);
/// The shortest and the longest pause.
const REST: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(2));

/// Collects the reports that wait for the next write of each status shard.
pub(super) struct Scribe {
    waiting: Mutex<HashMap<Slot, Batch>>,
    due: Queue<Slot>,
}

/// The reports for one write of a status shard.
#[derive(Default)]
struct Batch {
    reports: Reports,
    /// One for each call that waits. Dropping a sender tells the call that its report was not stored.
    receipts: Vec<oneshot::Sender<()>>,
}

impl Scribe {
    pub(super) fn new() -> (Self, Runner<Slot>) {
        let (queue, runner) = Queue::new("status-pages");
        (Self { waiting: Mutex::default(), due: queue }, runner)
    }

    /// Returns once this report, or a later one, is stored.
    pub(super) async fn keep(
        &self,
        shard_key: Slot,
        cluster: &Arc<str>,
        report: Answer,
    ) -> anyhow::Result<()> {
        let (waiter, stored) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            let batch = waiting.entry(shard_key).or_insert_with_key(|shard_key| {
                self.due.add(shard_key.clone());
                Batch::default()
            });
            batch.reports.take(cluster, report);
            batch.receipts.push(waiter);
        }
        stored.await.ok().with_context(|| format!("cannot write the status shard of the cluster {cluster}"))
    }

    pub(super) async fn write(
        &self,
        store: &Store,
        shards: &RwLock<Pages>,
        shard_key: Slot,
    ) -> anyhow::Result<Next> {
        let Some(Batch { reports, receipts: waiters }) = self.waiting.lock().remove(&shard_key) else {
            return Ok(Next::Idle);
        };
        let (plan, cached) = shards.read().of(&shard_key.set).map_or((None, None), |rollout| {
            (rollout.plans.get(&shard_key.bucket).cloned(), rollout.reports.get(&shard_key.bucket).cloned())
        });
        // Without a plan shard these works are gone, and their reports are obsolete.
        let size = plan.as_ref().map_or(0, |plan| plan.content.orders().len());
        let outcome = match plan {
            Some(plan) => store.edit(&shard_key, cached, |shard| shard.merge(&reports, &plan.content)).await,
            None => Ok(()),
        };
        for waiter in waiters.into_iter().filter(|_| outcome.is_ok()) {
            // The agent may have disconnected.
            let _ = waiter.send(());
        }
        let pause = REST_PER_CLUSTER.saturating_mul(size.try_into().unwrap_or(u32::MAX));
        tokio::time::sleep(pause.clamp(REST.0, REST.1)).await;
        outcome.map(|()| Next::Idle).context("writing the status shard")
    }
}
