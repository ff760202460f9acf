//! Stores the reports that arrive through the external server. No agent waits for these writes, so they are retried
//! here.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use windrose_cloudevents::work::StatusReport;
use windrose_controller::{Key, Queue, QueueRunner, Requeue};

use crate::source::WorkSource;

/// Large, because a source may batch a whole fleet's reports into one write. Each source limits its own requests.
const WORKERS: usize = 16_384;

/// A queue that stores the latest report on each work.
pub(super) struct ReportWriter {
    works: Arc<dyn WorkSource>,
    /// The latest report on each work that is not stored yet, by cluster and uid, with its epoch.
    waiting: Mutex<HashMap<Key, Arc<(StatusReport, i64)>>>,
    queue: Queue<Key>,
}

impl ReportWriter {
    /// Pass the runner to [`ReportWriter::run`].
    pub(super) fn new(works: Arc<dyn WorkSource>) -> (Self, QueueRunner<Key>) {
        let (queue, runner) = Queue::new("reports");
        (Self { works, waiting: Mutex::default(), queue }, runner)
    }

    pub(super) async fn run(&self, runner: QueueRunner<Key>) {
        runner.run(WORKERS, |key| self.store(key)).await;
    }

    pub(super) fn add(&self, cluster: &str, report: StatusReport, epoch: i64) {
        let key = Key::new(cluster, report.uid.as_str());
        let mut waiting = self.waiting.lock();
        let order = |(report, epoch): &(StatusReport, i64)| (*epoch, report.generation, report.sequence);
        let report = (report, epoch);
        if waiting.get(&key).is_none_or(|other| order(other) <= order(&report)) {
            waiting.insert(key.clone(), report.into());
            self.queue.add(key);
        }
    }

    async fn store(&self, key: Key) -> Result<Requeue> {
        let Some(report) = self.waiting.lock().get(&key).cloned() else { return Ok(Requeue::OnChange) };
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
        Ok(Requeue::OnChange)
    }
}

#[cfg(test)]
mod tests {
    use futures::future::BoxFuture;

    use super::*;
    use crate::source::{ObjectVersion, Source, SourceObject};

    /// A source that records the sequence id and the epoch of each report.
    #[derive(Default)]
    struct FakeSource(Mutex<Vec<(i64, Option<i64>)>>);

    impl Source for FakeSource {
        fn list_cached(&self, _: &str) -> Vec<Arc<SourceObject>> {
            Vec::new()
        }

        fn list_live<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Vec<ObjectVersion>>> {
            Box::pin(async { Ok(Vec::new()) })
        }
    }

    impl WorkSource for FakeSource {
        fn report<'a>(
            &'a self,
            _: &'a str,
            report: &'a StatusReport,
            epoch: Option<i64>,
        ) -> BoxFuture<'a, kube::Result<()>> {
            self.0.lock().push((report.sequence, epoch));
            Box::pin(async { Ok(()) })
        }
    }

    #[tokio::test]
    async fn a_later_epoch_wins_over_a_clock_that_has_stepped_back() {
        let stored = Arc::<FakeSource>::default();
        let (reports, _runner) = ReportWriter::new(stored.clone());
        for (sequence, epoch) in [(9, 1), (5, 2), (4, 2)] {
            let (metadata, status, source) = Default::default();
            reports.add(
                "c",
                StatusReport { uid: "u".into(), generation: 1, metadata, source, sequence, status },
                epoch,
            );
        }
        reports.store(Key::new("c", "u")).await.unwrap();
        assert_eq!(*stored.0.lock(), [(5, Some(2))]);
    }
}
