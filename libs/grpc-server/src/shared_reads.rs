//! Lets concurrent calls that need the same read from the API server share one request.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;

/// Beyond this many keys, the entries that no call is waiting on are evicted.
const MAX_CACHED_KEYS: usize = 10_000;
/// The least time between the starts of two reads while calls queue for them. A read costs the API server as much as
/// twenty responses cost this service, and many callers would otherwise keep it reading without a break.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(10);

/// Caches the latest result `V` of a read for each key `K`. At most one read for a key is in flight.
pub struct SharedReads<K, V>(Mutex<HashMap<K, Arc<ReadEntry<V>>>>);

/// One key's latest result, and the lock that a call holds while it reads for all the others.
struct ReadEntry<V> {
    latest: watch::Sender<Option<CompletedRead<V>>>,
    read_lock: tokio::sync::Mutex<()>,
}

struct CompletedRead<V> {
    began: Instant,
    ended: Instant,
    outcome: Result<V, Status>,
}

impl<K, V> Default for SharedReads<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V: Clone> SharedReads<K, V> {
    /// The outcome of a read that began at most `max_age` before this call: another call's read, or else `read`.
    ///
    /// With a `max_age` of zero, the outcome is as fresh as the caller's own read would be, and all calls that arrive
    /// during one read share the next. An error is returned only to the calls that were waiting for that read.
    pub async fn get<F>(&self, key: K, max_age: Duration, read: impl FnOnce() -> F) -> Result<V, Status>
    where
        F: Future<Output = Result<V, Status>>,
    {
        let arrived = Instant::now();
        let entry = self.entry(key);
        let usable = || {
            let latest = entry.latest.borrow();
            let read = latest.as_ref().filter(|read| read.began + max_age >= arrived)?;
            (read.outcome.is_ok() || read.ended >= arrived).then(|| read.outcome.clone())
        };
        match usable() {
            Some(outcome) => outcome,
            // Boxed, so that the many calls which never get here do not carry its size.
            None => Box::pin(entry.share_or_read(usable, read)).await,
        }
    }

    fn entry(&self, key: K) -> Arc<ReadEntry<V>> {
        let mut entries = self.0.lock();
        if entries.len() >= MAX_CACHED_KEYS && !entries.contains_key(&key) {
            entries.retain(|_, entry| Arc::strong_count(entry) > 1);
        }
        let new_entry = || {
            Arc::new(ReadEntry { latest: watch::Sender::new(None), read_lock: tokio::sync::Mutex::new(()) })
        };
        entries.entry(key).or_insert_with(new_entry).clone()
    }
}

impl<V: Clone> ReadEntry<V> {
    async fn share_or_read<F>(
        &self,
        usable: impl Fn() -> Option<Result<V, Status>>,
        read: impl FnOnce() -> F,
    ) -> Result<V, Status>
    where
        F: Future<Output = Result<V, Status>>,
    {
        // All calls that share a read wake together, and not one by one through the lock, so that their responses are
        // batched into one write.
        let mut reads = self.latest.subscribe();
        let shared = async {
            loop {
                if let Some(outcome) = usable() {
                    return outcome;
                }
                // The sender outlives this call.
                let _ = reads.changed().await;
            }
        };
        let _guard = tokio::select! {
            biased;
            outcome = shared => return outcome,
            guard = self.lock_for_read() => guard,
        };
        let began = Instant::now();
        let outcome = Box::pin(read()).await;
        self.latest.send_replace(Some(CompletedRead {
            began,
            ended: Instant::now(),
            outcome: outcome.clone(),
        }));
        outcome
    }

    async fn lock_for_read(&self) -> tokio::sync::MutexGuard<'_, ()> {
        if let Ok(guard) = self.read_lock.try_lock() {
            return guard;
        }
        let guard = self.read_lock.lock().await;
        let last_began = self.latest.borrow().as_ref().map(|read| read.began);
        if let Some(began) = last_began {
            tokio::time::sleep_until((began + MIN_READ_INTERVAL).into()).await;
        }
        guard
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::{join_all, ready};

    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn those_who_arrive_during_a_read_share_it_only_if_its_age_allows() {
        for (max_age, expected) in [(LONG, [1, 1, 1, 1]), (Duration::ZERO, [1, 2, 2, 2])] {
            let reads = SharedReads::default();
            let count = Cell::new(0);
            let read = || async {
                count.set(count.get() + 1);
                tokio::time::sleep(Duration::from_millis(1)).await;
                Ok(count.get())
            };
            let results = join_all([(); 4].map(|key| reads.get(key, max_age, read))).await;
            assert_eq!(results.into_iter().flatten().collect::<Vec<_>>(), expected);
        }
    }

    #[tokio::test]
    async fn queued_reads_are_rate_limited_and_survive_the_cancellation_of_the_reading_call() {
        let reads = SharedReads::default();
        let start = Instant::now();
        let read = || async {
            let began = Instant::now();
            tokio::task::yield_now().await;
            Ok(began)
        };
        let mut cancelled = Box::pin(reads.get((), Duration::ZERO, read));
        assert!(futures::poll!(&mut cancelled).is_pending());
        let mut waiters = join_all([(); 3].map(|key| reads.get(key, Duration::ZERO, read)));
        assert!(futures::poll!(&mut waiters).is_pending());
        drop(cancelled);
        assert!(waiters.await.iter().all(Result::is_ok));

        let (_, second) =
            futures::join!(reads.get((), Duration::ZERO, read), reads.get((), Duration::ZERO, read));
        assert!(second.unwrap() >= start + MIN_READ_INTERVAL);
    }

    #[tokio::test]
    async fn a_failure_is_not_remembered() {
        let reads = SharedReads::default();
        assert!(reads.get((), LONG, || ready(Err(Status::unavailable("")))).await.is_err());
        assert_eq!(reads.get((), LONG, || ready(Ok(1))).await.unwrap(), 1);
    }

    #[tokio::test]
    async fn memory_is_bounded() {
        let reads = SharedReads::default();
        for key in 0..3 * MAX_CACHED_KEYS {
            reads.get(key, LONG, || ready(Ok(()))).await.unwrap();
            assert!(reads.0.lock().len() <= MAX_CACHED_KEYS);
        }
    }
}
