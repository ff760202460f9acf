//! Records each write to a work in the replica set's expectations and trace.

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Span;
use windrose_work_store::{WorkWrite, WriteAttempt, WriteObserver};

use crate::cache::Cache;
use crate::decide::snapshot::Snapshot;
use crate::spans;

/// Observes the writes that were decided on `snapshot`, and stops them as soon as the replica set or its selection
/// changes. The next decision reports a refusal.
pub(super) struct WriteTracker<'a> {
    pub cache: &'a Mutex<Cache>,
    pub snapshot: &'a Snapshot,
}

impl WriteObserver for WriteTracker<'_> {
    fn begin(&self, writes: &[WorkWrite]) -> Option<Vec<WriteAttempt>> {
        let mut cache = self.cache.lock();
        let state = cache.is_current(self.snapshot).then(|| cache.reconcile_state(&self.snapshot.key))?;
        let now = Instant::now();
        let begin = |write: &WorkWrite| {
            let (span, traceparent) = state.trace.start_write_span(write);
            WriteAttempt { earlier_attempts: state.expectations.expect(&write.work, now), span, traceparent }
        };
        Some(writes.iter().map(begin).collect())
    }

    fn refused(&self, writes: &[WorkWrite], attempts: Vec<WriteAttempt>, refusal: &str) -> Option<Span> {
        {
            let mut cache = self.cache.lock();
            let expectations = &mut cache.reconcile_state(&self.snapshot.key).expectations;
            let now = Instant::now();
            writes.iter().for_each(|write| expectations.record_refusal(&write.work, refusal.to_owned(), now));
        }
        // Only the request's first write records the failure, or one refusal could produce thousands of spans.
        let (write, attempt) = writes.iter().zip(attempts).next()?;
        (attempt.earlier_attempts == 0).then(|| spans::of_failed_write(write, attempt, refusal))
    }
}
