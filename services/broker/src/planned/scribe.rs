//! Gathers agents' reports, and writes each status page once for all that wait on it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::{Mutex, RwLock};
use tokio::sync::oneshot;
use windrose_controller::{Next, Queue, Runner};
use windrose_shards::{Answer, Pages, Reports, Slot, Store};

/// A page rests after each write, and a larger one for longer. So a rollout costs about as many writes a
/// second at any size, and a lone report waits for nothing.
const REST_PER_CLUSTER: Duration = Duration::from_micros(1500);
const REST: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(2));

pub(super) struct Scribe {
    waiting: Mutex<HashMap<Slot, Batch>>,
    due: Queue<Slot>,
}

#[derive(Default)]
struct Batch {
    reports: Reports,
    /// Dropping one says that its report was not stored.
    receipts: Vec<oneshot::Sender<()>>,
}

impl Scribe {
    pub(super) fn new() -> (Self, Runner<Slot>) {
        let (due, runner) = Queue::new("status-pages");
        (Self { waiting: Mutex::default(), due }, runner)
    }

    /// Returns once the answer is stored, or a later one is.
    pub(super) async fn keep(&self, slot: Slot, cluster: &Arc<str>, answer: Answer) -> anyhow::Result<()> {
        let (receipt, stored) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            let batch = waiting.entry(slot).or_insert_with_key(|slot| {
                self.due.add(slot.clone());
                Batch::default()
            });
            batch.reports.take(cluster, answer);
            batch.receipts.push(receipt);
        }
        stored.await.ok().context("the status page cannot be written")
    }

    pub(super) async fn write(
        &self,
        store: &Store,
        pages: &RwLock<Pages>,
        slot: Slot,
    ) -> anyhow::Result<Next> {
        let Some(Batch { reports, receipts }) = self.waiting.lock().remove(&slot) else {
            return Ok(Next::Idle);
        };
        let (plan, cached) = pages.read().of(&slot.set).map_or((None, None), |it| {
            (it.plans.get(&slot.bucket).cloned(), it.reports.get(&slot.bucket).cloned())
        });
        // Without a plan these works are gone, and their reports of no use.
        let size = plan.as_ref().map_or(0, |it| it.content.orders().len());
        let outcome = match plan {
            Some(plan) => store.edit(&slot, cached, |page| page.merge(&reports, &plan.content)).await,
            None => Ok(()),
        };
        for receipt in receipts.into_iter().filter(|_| outcome.is_ok()) {
            // Its agent may have gone.
            let _ = receipt.send(());
        }
        let rest = REST_PER_CLUSTER.saturating_mul(size.try_into().unwrap_or(u32::MAX));
        tokio::time::sleep(rest.clamp(REST.0, REST.1)).await;
        outcome.map(|()| Next::Idle).context("writing the status page")
    }
}
