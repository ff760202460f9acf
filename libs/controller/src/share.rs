//! A queue whose keys are reconciled by one replica each.

use std::fmt::Display;
use std::hash::Hash;

use crate::queue::Partition;
use crate::{Peers, QueueRunner, Requeue};

/// A [`QueueRunner`] that reconciles only this replica's keys.
#[must_use]
pub struct SharedRunner<'a, K> {
    runner: QueueRunner<K>,
    partition: ReplicaPartition<'a, K>,
}

/// The partition of a runner that shares its keys with other replicas.
struct ReplicaPartition<'a, K> {
    peers: Peers,
    keys: Box<dyn Fn() -> Vec<K> + 'a>,
    group_of: Box<dyn Fn(&K) -> String + 'a>,
    on_unowned: Box<dyn Fn(&K) -> Requeue + 'a>,
}

impl<K: Clone + Eq + Hash + Display> QueueRunner<K> {
    /// Restricts the runner to the keys that this replica owns. Whenever replicas come or go, all of `keys` are
    /// enqueued, so it must return every key that a process would reconcile if it had just started.
    pub fn shared<'a>(self, peers: &Peers, keys: impl Fn() -> Vec<K> + 'a) -> SharedRunner<'a, K> {
        let share = ReplicaPartition {
            peers: peers.clone(),
            keys: Box::new(keys),
            group_of: Box::new(|key| key.to_string()),
            on_unowned: Box::new(|_| Requeue::OnChange),
        };
        SharedRunner { runner: self, partition: share }
    }
}

impl<'a, K: Clone + Eq + Hash + Display> SharedRunner<'a, K> {
    /// Assigns keys to replicas by the name that `group_of` returns. Keys of one group, even in different queues,
    /// then have the same owner.
    pub fn grouped_by(mut self, group_of: impl Fn(&K) -> String + 'a) -> Self {
        self.partition.group_of = Box::new(group_of);
        self
    }

    /// Sets what to do in place of a reconcile when a due key belongs to another replica. The callback must do no
    /// I/O.
    pub fn on_unowned(mut self, on_unowned: impl Fn(&K) -> Requeue + 'a) -> Self {
        self.partition.on_unowned = Box::new(on_unowned);
        self
    }

    /// Like [`QueueRunner::run`]. A reconcile that has begun runs to its end, even if its key is reassigned meanwhile.
    pub async fn run<F>(self, workers: usize, reconcile: impl Fn(K) -> F)
    where
        F: Future<Output = anyhow::Result<Requeue>>,
    {
        self.runner.run_partition(self.partition, workers, reconcile).await;
    }
}

impl<K> Partition<K> for ReplicaPartition<'_, K> {
    fn skip_if_unowned(&self, key: &K) -> Option<Requeue> {
        (!self.peers.owns(&(self.group_of)(key))).then(|| (self.on_unowned)(key))
    }

    async fn rebalanced(&mut self) -> Vec<K> {
        self.peers.changed().await;
        (self.keys)()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::time::Duration;

    use tokio::time::sleep;

    use crate::peers::tests::replica;
    use crate::{Queue, Requeue};

    #[tokio::test(start_paused = true)]
    async fn keys_follow_the_replicas() {
        let (peers, join) = replica();
        let (_queue, runner) = Queue::<u8>::new("test");
        let own = RefCell::new(Vec::new());
        let others = RefCell::new(Vec::new());
        let shared = runner.shared(&peers, || (0..40).collect()).grouped_by(|key| (key / 2).to_string());
        let shared = shared.on_unowned(|&key| {
            others.borrow_mut().push(key);
            Requeue::OnChange
        });
        let run = shared.run(4, async |key| {
            own.borrow_mut().push(key);
            Ok(Requeue::OnChange)
        });
        let script = async {
            join(&["b"]);
            sleep(Duration::from_secs(1)).await;
            let mine = own.take();
            let theirs = others.take();
            assert!(!mine.is_empty() && !theirs.is_empty() && mine.len() + theirs.len() == 40);
            assert!(mine.iter().all(|key| mine.contains(&(key ^ 1))), "{mine:?} splits a group");
            join(&[]);
            sleep(Duration::from_secs(1)).await;
            assert_eq!((own.take(), others.take()), ((0..40).collect(), Vec::new()));
        };
        tokio::select! {
            () = run => panic!("the runner stopped"),
            () = script => {}
        }
    }
}
