//! A queue whose keys are reconciled by one replica each.

use std::fmt::Display;
use std::hash::Hash;

use crate::queue::Split;
use crate::{Next, Peers, Runner};

/// A [`Runner`] that reconciles only this replica's keys.
#[must_use]
pub struct Shared<'a, K> {
    runner: Runner<K>,
    share: Share<'a, K>,
}

/// The partition of a runner that shares its keys with other replicas.
struct Share<'a, K> {
    peers: Peers,
    keys: Box<dyn Fn() -> Vec<K> + 'a>,
    group_of: Box<dyn Fn(&K) -> String + 'a>,
    otherwise: Box<dyn Fn(&K) -> Next + 'a>,
}

impl<K: Clone + Eq + Hash + Display> Runner<K> {
    /// Restricts the runner to the keys that this replica owns. Whenever replicas come or go, all of `keys` are
    /// enqueued, so it must return every key that a process would reconcile if it had just started.
    pub fn shared<'a>(self, peers: &Peers, keys: impl Fn() -> Vec<K> + 'a) -> Shared<'a, K> {
        let share = Share {
            peers: peers.clone(),
            keys: Box::new(keys),
            group_of: Box::new(|key| key.to_string()),
            otherwise: Box::new(|_| Next::Idle),
        };
        Shared { runner: self, share }
    }
}

impl<'a, K: Clone + Eq + Hash + Display> Shared<'a, K> {
    /// Assigns keys to replicas by the name that `group_of` returns. Keys of one group, even in different queues,
    /// then have the same owner.
    pub fn grouped_by(mut self, group_of: impl Fn(&K) -> String + 'a) -> Self {
        self.share.group_of = Box::new(group_of);
        self
    }

    /// Sets what to do in place of a reconcile when a due key belongs to another replica. The callback must do no
    /// I/O.
    pub fn otherwise(mut self, on_unowned: impl Fn(&K) -> Next + 'a) -> Self {
        self.share.otherwise = Box::new(on_unowned);
        self
    }

    /// Like [`Runner::run`]. A reconcile that has begun runs to its end, even if its key is reassigned meanwhile.
    pub async fn run<F>(self, workers: usize, reconcile: impl Fn(K) -> F)
    where
        F: Future<Output = anyhow::Result<Next>>,
    {
        self.runner.run_split(self.share, workers, reconcile).await;
    }
}

impl<K> Split<K> for Share<'_, K> {
    fn skip_if_unowned(&self, key: &K) -> Option<Next> {
        (!self.peers.owns(&(self.group_of)(key))).then(|| (self.otherwise)(key))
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
    use crate::{Next, Queue};

    #[tokio::test(start_paused = true)]
    async fn keys_follow_the_replicas() {
        let (peers, join) = replica();
        let (_queue, runner) = Queue::<u8>::new("test");
        let own = RefCell::new(Vec::new());
        let others = RefCell::new(Vec::new());
        let shared = runner.shared(&peers, || (0..40).collect()).grouped_by(|key| (key / 2).to_string());
        let shared = shared.otherwise(|&key| {
            others.borrow_mut().push(key);
            Next::Idle
        });
        let run = shared.run(4, async |key| {
            own.borrow_mut().push(key);
            Ok(Next::Idle)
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
