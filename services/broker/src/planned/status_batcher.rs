//! Batches agents' reports, and writes each status shard once for the whole batch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;
use windrose_controller::{Queue, QueueRunner, Requeue};
use windrose_shards::{ClusterReport, ShardIndex, ShardKey, ShardStore, StatusShard};

/// Writes to a shard pause after each write, and for longer in a larger shard. So a rollout costs about as many
/// writes a second at any size, and a lone report waits for nothing.
const PAUSE_PER_CLUSTER: Duration = Duration::from_micros(1500);
/// The shortest and the longest pause.
const PAUSE_RANGE: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(2));

/// Collects the reports that wait for the next write of each status shard.
pub(super) struct StatusBatcher {
    waiting: Mutex<HashMap<ShardKey, ReportBatch>>,
    queue: Queue<ShardKey>,
}

/// The reports for one write of a status shard.
#[derive(Default)]
struct ReportBatch {
    reports: StatusShard,
    /// One for each call that waits. Dropping a sender tells the call that its report was not stored.
    waiters: Vec<oneshot::Sender<()>>,
}

impl StatusBatcher {
    pub(super) fn new() -> (Self, QueueRunner<ShardKey>) {
        let (queue, runner) = Queue::new("status-pages");
        (Self { waiting: Mutex::default(), queue }, runner)
    }

    /// Returns once this report, or a later one, is stored.
    pub(super) async fn submit(
        &self,
        shard_key: ShardKey,
        cluster: &Arc<str>,
        report: ClusterReport,
    ) -> anyhow::Result<()> {
        let (waiter, stored) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            let batch = waiting.entry(shard_key).or_insert_with_key(|shard_key| {
                self.queue.add(shard_key.clone());
                ReportBatch::default()
            });
            batch.reports.insert_if_newer(cluster, report);
            batch.waiters.push(waiter);
        }
        stored.await.ok().with_context(|| format!("cannot write the status shard of the cluster {cluster}"))
    }

    pub(super) async fn write(
        &self,
        store: &ShardStore,
        shards: &RwLock<ShardIndex>,
        shard_key: ShardKey,
    ) -> anyhow::Result<Requeue> {
        let Some(ReportBatch { reports, waiters }) = self.waiting.lock().remove(&shard_key) else {
            return Ok(Requeue::OnChange);
        };
        let (plan, cached) = shards.read().of(&shard_key.replica_set).map_or((None, None), |rollout| {
            (rollout.plans.get(&shard_key.bucket).cloned(), rollout.statuses.get(&shard_key.bucket).cloned())
        });
        // Without a plan shard these works are gone, and their reports are obsolete.
        let size = plan.as_ref().map_or(0, |plan| plan.content.assignments().len());
        let outcome = match plan {
            Some(plan) => store.edit(&shard_key, cached, |shard| shard.merge(&reports, &plan.content)).await,
            None => Ok(()),
        };
        for waiter in waiters.into_iter().filter(|_| outcome.is_ok()) {
            // The agent may have disconnected.
            let _ = waiter.send(());
        }
        let pause = PAUSE_PER_CLUSTER.saturating_mul(size.try_into().unwrap_or(u32::MAX));
        tokio::time::sleep(pause.clamp(PAUSE_RANGE.0, PAUSE_RANGE.1)).await;
        outcome.map(|()| Requeue::OnChange).context("writing the status shard")
    }
}
