//! Stores the reports that the other server has taken, and for which no agent waits.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use windrose_cloudevents::work::Report;
use windrose_controller::{Key, Next, Queue, Runner};

use crate::source::WorkSource;

/// A source may gather a whole fleet's reports for one write. It limits its own requests.
const AT_ONCE: usize = 16_384;

pub(super) struct Reports {
    works: Arc<dyn WorkSource>,
    /// The latest report on each work that is not stored yet, by cluster and uid.
    waiting: Mutex<HashMap<Key, Arc<Report>>>,
    queue: Queue<Key>,
}

impl Reports {
    /// Pass the runner to [`Reports::run`].
    pub(super) fn new(works: Arc<dyn WorkSource>) -> (Self, Runner<Key>) {
        let (queue, runner) = Queue::new("reports");
        (Self { works, waiting: Mutex::default(), queue }, runner)
    }

    pub(super) async fn run(&self, runner: Runner<Key>) {
        runner.run(AT_ONCE, |key| self.store(key)).await;
    }

    pub(super) fn add(&self, cluster: &str, report: Report) {
        let (key, mut waiting) = (Key::new(cluster, report.uid.as_str()), self.waiting.lock());
        let order = |it: &Report| (it.generation, it.sequence);
        if waiting.get(&key).is_none_or(|other| order(other) <= order(&report)) {
            waiting.insert(key.clone(), report.into());
            self.queue.add(key);
        }
    }

    async fn store(&self, key: Key) -> Result<Next> {
        let Some(report) = self.waiting.lock().get(&key).cloned() else { return Ok(Next::Idle) };
        match self.works.report(&key.namespace, &report, None).await {
            Err(kube::Error::Api(status)) if [400, 413, 422].contains(&status.code) => {
                tracing::warn!(%key, error = status.message, "the hub refuses a status");
            }
            outcome => outcome.context("writing the status")?,
        }
        let mut waiting = self.waiting.lock();
        if waiting.get(&key).is_some_and(|latest| Arc::ptr_eq(latest, &report)) {
            waiting.remove(&key);
        }
        Ok(Next::Idle)
    }
}
