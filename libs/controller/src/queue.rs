//! The work queue, which decides when each key is reconciled.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt::Display;
use std::hash::Hash;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::time::{DelayQueue, delay_queue};

use crate::queue_metrics::QueueMetrics;
use crate::{Backoff, ErrorExt};

const RETRY_BACKOFF: Backoff = Backoff { first: Duration::from_millis(50), limit: Duration::from_secs(15) };
/// The longest requeue delay. Delays come from users' objects, and the timer wheel panics past two years. An early
/// reconcile is harmless.
const MAX_DELAY: Duration = Duration::from_secs(24 * 60 * 60);

/// When to reconcile a key again after a successful reconcile, like kube's `Action`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requeue {
    /// Only when the key is enqueued again.
    OnChange,
    /// After this delay, or sooner if the key is enqueued.
    After(Duration),
}

impl Requeue {
    /// For a reconcile that found its cache stale. A watch event normally enqueues the key sooner.
    pub const WHEN_CAUGHT_UP: Self = Self::After(Duration::from_secs(1));

    /// At this time, or at once if it has passed.
    pub fn at(time: Timestamp) -> Self {
        Self::After(time.duration_since(Timestamp::now()).try_into().unwrap_or_default())
    }

    /// Whichever of the two comes first.
    #[must_use]
    pub fn sooner(self, other: Self) -> Self {
        match (self, other) {
            (Self::After(one), Self::After(other)) => Self::After(one.min(other)),
            (Self::OnChange, requeue) | (requeue, Self::OnChange) => requeue,
        }
    }
}

/// Enqueues keys for reconciling. Clones share one [`QueueRunner`].
#[derive(Clone, Debug)]
pub struct Queue<K>(mpsc::UnboundedSender<(K, Duration)>);

/// The receiving end of a [`Queue`], which calls the reconciler.
#[derive(Debug)]
pub struct QueueRunner<K> {
    name: &'static str,
    added: mpsc::UnboundedReceiver<(K, Duration)>,
}

impl<K> Queue<K> {
    /// `name` identifies the queue in logs and metrics.
    pub fn new(name: &'static str) -> (Self, QueueRunner<K>) {
        let (sender, added) = mpsc::unbounded_channel();
        (Self(sender), QueueRunner { name, added })
    }

    /// Enqueues the key: a reconcile of it will begin after this call. Calls that pile up share one reconcile.
    pub fn add(&self, key: K) {
        self.add_within(key, Duration::ZERO);
    }

    /// Like [`Queue::add`], but debounced for up to `delay`. The earliest deadline wins, so a steady stream of
    /// changes cannot starve the key.
    pub fn add_within(&self, key: K, delay: Duration) {
        // Sending fails only if the runner is gone, and then the process is stopping.
        let _ = self.0.send((key, delay));
    }
}

/// Tells a [`QueueRunner`] which keys this replica owns.
pub(crate) trait Partition<K> {
    /// `None` if this replica owns the key. Otherwise the key is not reconciled, and is requeued as returned.
    fn skip_if_unowned(&self, key: &K) -> Option<Requeue>;
    /// Waits until keys are reassigned among the replicas, and returns every key that may have moved.
    async fn rebalanced(&mut self) -> Vec<K>;
}

/// The partition of a runner that owns every key.
struct AllKeys;

impl<K> Partition<K> for AllKeys {
    fn skip_if_unowned(&self, _: &K) -> Option<Requeue> {
        None
    }

    async fn rebalanced(&mut self) -> Vec<K> {
        std::future::pending().await
    }
}

impl<K: Clone + Eq + Hash + Display> QueueRunner<K> {
    /// Reconciles up to `workers` keys at once and never one key twice at once, for as long as the
    /// future is polled. A key that fails is tried again with backoff.
    pub async fn run<F>(self, workers: usize, reconcile: impl Fn(K) -> F)
    where
        F: Future<Output = anyhow::Result<Requeue>>,
    {
        self.run_partition(AllKeys, workers, reconcile).await;
    }

    pub(crate) async fn run_partition<F>(
        mut self,
        mut partition: impl Partition<K>,
        workers: usize,
        reconcile: impl Fn(K) -> F,
    ) where
        F: Future<Output = anyhow::Result<Requeue>>,
    {
        let mut schedule = QueueState::default();
        let metrics = QueueMetrics::new(self.name);
        let mut running = FuturesUnordered::new();
        loop {
            while let Ok((key, delay)) = self.added.try_recv() {
                schedule.add(key, delay);
            }
            while running.len() < workers
                && let Some((key, due_since)) = schedule.start()
            {
                if let Some(requeue) = partition.skip_if_unowned(&key) {
                    schedule.finish(key, Some(requeue));
                    continue;
                }
                let began = metrics.begin(due_since);
                let reconciling = reconcile(key.clone());
                running.push(async move { (key, began, reconciling.await) });
            }
            metrics.set_depth(schedule.due.len());
            tokio::select! {
                Some((key, delay)) = self.added.recv() => schedule.add(key, delay),
                Some(due) = schedule.timers.next() => {
                    let key = due.into_inner();
                    schedule.timer_of.remove(&key);
                    schedule.add(key, Duration::ZERO);
                }
                Some((key, began, outcome)) = running.next() => {
                    metrics.end(began, outcome.is_ok());
                    if let Err(error) = &outcome {
                        tracing::warn!(queue = self.name, %key, error = error.one_line(), "reconcile failed");
                    }
                    schedule.finish(key, outcome.ok());
                }
                keys = partition.rebalanced() => keys.into_iter().for_each(|key| schedule.add(key, Duration::ZERO)),
            }
        }
    }
}

/// Tracks which keys are due, running or delayed, and their failures.
struct QueueState<K> {
    /// Keys that need a reconcile which has not begun, and since when.
    due: HashMap<K, Instant>,
    /// The due keys that are not running, oldest first.
    ready: VecDeque<K>,
    running: HashSet<K>,
    timers: DelayQueue<K>,
    timer_of: HashMap<K, (delay_queue::Key, Instant)>,
    failures: HashMap<K, u32>,
}

impl<K> Default for QueueState<K> {
    fn default() -> Self {
        Self {
            due: HashMap::new(),
            ready: VecDeque::new(),
            running: HashSet::new(),
            timers: DelayQueue::new(),
            timer_of: HashMap::new(),
            failures: HashMap::new(),
        }
    }
}

impl<K: Clone + Eq + Hash> QueueState<K> {
    fn add(&mut self, key: K, delay: Duration) {
        if self.due.contains_key(&key) {
            return;
        }
        let deadline = Instant::now() + delay.min(MAX_DELAY);
        if !delay.is_zero() && self.timer_of.get(&key).is_some_and(|(_, sooner)| *sooner <= deadline) {
            return;
        }
        if let Some((timer, _)) = self.timer_of.remove(&key) {
            self.timers.remove(&timer);
        }
        if delay.is_zero() {
            if !self.running.contains(&key) {
                self.ready.push_back(key.clone());
            }
            self.due.insert(key, deadline);
        } else {
            self.timer_of.insert(key.clone(), (self.timers.insert_at(key, deadline), deadline));
        }
    }

    fn start(&mut self) -> Option<(K, Instant)> {
        let key = self.ready.pop_front()?;
        let due_since = self.due.remove(&key)?;
        self.running.insert(key.clone());
        Some((key, due_since))
    }

    /// Records that a reconcile of the key has ended, and schedules the next. `requeue` is `None` after a failure.
    fn finish(&mut self, key: K, requeue: Option<Requeue>) {
        self.running.remove(&key);
        if self.due.contains_key(&key) {
            self.ready.push_back(key.clone());
        }
        let failures = self.failures.remove(&key).unwrap_or(0).saturating_add(1);
        match requeue {
            Some(Requeue::OnChange) => {}
            Some(Requeue::After(delay)) => self.add(key, delay),
            None => {
                self.failures.insert(key.clone(), failures);
                self.add(key, RETRY_BACKOFF.after(failures));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Runs `script` against reconciles that take a second, and returns when each began.
    async fn starts(
        workers: usize,
        outcome: impl Fn(usize) -> anyhow::Result<Requeue>,
        script: impl AsyncFnOnce(&Queue<char>),
    ) -> Vec<(char, u64)> {
        let (queue, runner) = Queue::new("test");
        let begun = Instant::now();
        let started = RefCell::new(Vec::new());
        let run = runner.run(workers, async |key| {
            started.borrow_mut().push((key, begun.elapsed().as_secs()));
            sleep(SECOND).await;
            outcome(started.borrow().len())
        });
        let (_, ()) = tokio::join!(tokio::time::timeout(100 * SECOND, run), script(&queue));
        started.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn changes_during_a_reconcile_share_one_more() {
        let script = async |queue: &Queue<char>| {
            queue.add('a');
            sleep(SECOND / 2).await;
            "aaa".chars().for_each(|key| queue.add(key));
        };
        assert_eq!(starts(4, |_| Ok(Requeue::OnChange), script).await, [('a', 0), ('a', 1)]);
    }

    #[tokio::test(start_paused = true)]
    async fn no_more_than_the_workers_run() {
        let script = async |queue: &Queue<char>| "abc".chars().for_each(|key| queue.add(key));
        assert_eq!(starts(2, |_| Ok(Requeue::OnChange), script).await, [('a', 0), ('b', 0), ('c', 1)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_steady_stream_does_not_starve_its_key() {
        let script = async |queue: &Queue<char>| {
            for _ in 0..4 {
                queue.add_within('a', 3 * SECOND);
                sleep(2 * SECOND).await;
            }
        };
        assert_eq!(starts(1, |_| Ok(Requeue::OnChange), script).await, [('a', 3), ('a', 7)]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_are_retried_and_requested_delays_kept() {
        let outcome = |attempt| match attempt {
            1 => anyhow::bail!("refused"),
            2 => Ok(Requeue::After(10 * SECOND)),
            _ => Ok(Requeue::After(Duration::MAX)),
        };
        assert_eq!(starts(1, outcome, async |queue| queue.add('a')).await, [('a', 0), ('a', 1), ('a', 12)]);
    }
}
