//! Stores the reports that arrive through the external server. No agent waits for these writes, so they are retried
//! here.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use windrose_cloudevents::work::Report;
use windrose_controller::{Key, Next, Queue, Runner};

use crate::source::WorkSource;

/// Large, because a source may batch a whole fleet's reports into one write. Each source limits its own requests.
const AT_ONCE: usize = 16_384;

/// A queue that stores the latest report on each work.
pub(super) struct Reports {
    works: Arc<dyn WorkSource>,
    /// The latest report on each work that is not stored yet, by cluster and uid, with its epoch.
    waiting: Mutex<HashMap<Key, Arc<(Report, i64)>>>,
    queue: Queue<Key>,
}

impl Reports {
    /// Pass the runner to [`ReportWriter::run`].
    pub(super) fn new(works: Arc<dyn WorkSource>) -> (Self, Runner<Key>) {
        let (queue, runner) = Queue::new("reports");
        (Self { works, waiting: Mutex::default(), queue }, runner)
    }

    pub(super) async fn run(&self, runner: Runner<Key>) {
        runner.run(AT_ONCE, |key| self.store(key)).await;
    }

    pub(super) fn add(&self, cluster: &str, report: Report, epoch: i64) {
        let key = Key::new(cluster, report.uid.as_str());
        let mut waiting = self.waiting.lock();
        let order = |(report, epoch): &(Report, i64)| (*epoch, report.generation, report.sequence);
        let report = (report, epoch);
        if waiting.get(&key).is_none_or(|other| order(other) <= order(&report)) {
            waiting.insert(key.clone(), report.into());
            self.queue.add(key);
        }
    }

    async fn store(&self, key: Key) -> Result<Next> {
        let Some(report) = self.waiting.lock().get(&key).cloned() else { return Ok(Next::Idle) };
        match self.works.report(&key.namespace, &report.0, Some(report.1)).await {
            Err(kube::Error::Api(status)) if [400, 413, 422].contains(&status.code) => {
                tracing::warn!(%key, error = status.message, "the API server rejected a work's status");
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

#[cfg(test)]
mod tests {
    use futures::future::BoxFuture;

    use super::*;
    use crate::source::{Offer, Source, Stamp};

    /// A source that records the sequence id and the epoch of each report.
    #[derive(Default)]
    struct Stored(Mutex<Vec<(i64, Option<i64>)>>);

    impl Source for Stored {
        fn list_cached(&self, _: &str) -> Vec<Arc<Offer>> {
            Vec::new()
        }

        fn list_live<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Vec<Stamp>>> {
            Box::pin(async { Ok(Vec::new()) })
        }
    }

    impl WorkSource for Stored {
        fn report<'a>(
            &'a self,
            _: &'a str,
            report: &'a Report,
            epoch: Option<i64>,
        ) -> BoxFuture<'a, kube::Result<()>> {
            self.0.lock().push((report.sequence, epoch));
            Box::pin(async { Ok(()) })
        }
    }

    #[tokio::test]
    async fn a_later_epoch_wins_over_a_clock_that_has_stepped_back() {
        let stored = Arc::<Stored>::default();
        let (reports, _runner) = Reports::new(stored.clone());
        for (sequence, epoch) in [(9, 1), (5, 2), (4, 2)] {
            let (metadata, status, source) = Default::default();
            reports.add(
                "c",
                Report { uid: "u".into(), generation: 1, metadata, source, sequence, status },
                epoch,
            );
        }
        reports.store(Key::new("c", "u")).await.unwrap();
        assert_eq!(*stored.0.lock(), [(5, Some(2))]);
    }
}
