//! Lets calls that ask the API server the same question share one request.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tonic::Status;

/// Beyond this many questions, those that nobody is waiting on are forgotten.
const MAX_REMEMBERED: usize = 10_000;

/// The latest answer `V` to each question `K`. At most one read for a question is under way.
pub struct SharedReads<K, V>(Mutex<HashMap<K, Arc<Question<V>>>>);

struct Question<V> {
    latest: Mutex<Option<Read<V>>>,
    turn: tokio::sync::Mutex<()>,
}

struct Read<V> {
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
    /// The outcome of a read that began at most `max_age` before this call: of another's, or else of `read`.
    ///
    /// With no age allowed, it is as fresh as a read of one's own, and all who arrive during one read
    /// share the next. A failure goes only to those who were waiting for it.
    pub async fn get<F>(&self, key: K, max_age: Duration, read: impl FnOnce() -> F) -> Result<V, Status>
    where
        F: Future<Output = Result<V, Status>>,
    {
        let (arrived, question) = (Instant::now(), self.question(key));
        let usable = || {
            let latest = question.latest.lock();
            let read = latest.as_ref().filter(|read| read.began + max_age >= arrived)?;
            (read.outcome.is_ok() || read.ended >= arrived).then(|| read.outcome.clone())
        };
        if let Some(outcome) = usable() {
            return outcome;
        }
        let _turn = question.turn.lock().await;
        if let Some(outcome) = usable() {
            return outcome;
        }
        let began = Instant::now();
        // Boxed, so that the many calls which never get here do not carry its size.
        let outcome = Box::pin(read()).await;
        *question.latest.lock() = Some(Read { began, ended: Instant::now(), outcome: outcome.clone() });
        outcome
    }

    fn question(&self, key: K) -> Arc<Question<V>> {
        let mut questions = self.0.lock();
        if questions.len() >= MAX_REMEMBERED && !questions.contains_key(&key) {
            questions.retain(|_, question| Arc::strong_count(question) > 1);
        }
        let unasked = || Arc::new(Question { latest: Mutex::new(None), turn: tokio::sync::Mutex::new(()) });
        questions.entry(key).or_insert_with(unasked).clone()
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
            let (reads, count) = (SharedReads::default(), Cell::new(0));
            let read = || async {
                count.set(count.get() + 1);
                tokio::time::sleep(Duration::from_millis(1)).await;
                Ok(count.get())
            };
            let answers = join_all([(); 4].map(|key| reads.get(key, max_age, read))).await;
            assert_eq!(answers.into_iter().flatten().collect::<Vec<_>>(), expected);
        }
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
        for key in 0..3 * MAX_REMEMBERED {
            reads.get(key, LONG, || ready(Ok(()))).await.unwrap();
            assert!(reads.0.lock().len() <= MAX_REMEMBERED);
        }
    }
}
