//! Whether a process can do its job, and if not, what it is waiting for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{broadcast, watch};

/// By number, because two gates may have the same name.
type Closed = BTreeMap<u64, String>;

/// Ready while every gate is open. Clones share their gates.
#[derive(Clone, Debug)]
pub struct Readiness {
    closed: watch::Sender<Closed>,
    refreshes: broadcast::Sender<Refresh>,
}

/// One named thing that readiness depends on.
#[derive(Debug)]
pub struct Gate {
    number: u64,
    name: String,
    readiness: Readiness,
}

/// A request to fill a cache anew. Drop it when that is done.
#[derive(Clone, Debug)]
pub struct Refresh {
    _awaited: watch::Receiver<()>,
}

/// The requests that one cache gets.
#[derive(Debug)]
pub struct Refreshes(broadcast::Receiver<Refresh>);

impl Default for Readiness {
    fn default() -> Self {
        Self { closed: watch::Sender::default(), refreshes: broadcast::Sender::new(1) }
    }
}

impl Readiness {
    /// Adds a closed gate. Add every gate before anything waits, or the wait may end early.
    pub fn gate(&self, name: impl Into<String>) -> Gate {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let gate = Gate { number, name: name.into(), readiness: self.clone() };
        gate.close();
        gate
    }

    /// One with gates of its own, whose caches are still refreshed with those of this one.
    pub fn apart(&self) -> Self {
        Self { closed: watch::Sender::default(), refreshes: self.refreshes.clone() }
    }

    /// The names of the closed gates, in order and each once.
    pub fn waiting_for(&self) -> Vec<String> {
        let mut names: Vec<_> = self.closed.borrow().values().cloned().collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    pub async fn ready(&self) {
        self.wait_for(Closed::is_empty).await;
    }

    pub async fn unready(&self) {
        self.wait_for(|closed| !closed.is_empty()).await;
    }

    /// Makes a cache one of those that [`Gate::refresh_caches`] waits for, until the result is dropped.
    pub fn refreshes(&self) -> Refreshes {
        Refreshes(self.refreshes.subscribe())
    }

    async fn wait_for(&self, condition: impl FnMut(&Closed) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.closed.subscribe().wait_for(condition).await;
    }
}

impl Gate {
    /// Returns once readiness waits for nothing but this gate.
    pub async fn others_open(&self) {
        self.readiness.wait_for(|closed| closed.keys().all(|number| *number == self.number)).await;
    }

    /// Returns once each cache has been filled anew. For a process that may have missed changes.
    pub async fn refresh_caches(&self) {
        let (done, awaited) = watch::channel(());
        // With no cache to ask, the request comes back.
        drop(self.readiness.refreshes.send(Refresh { _awaited: awaited }));
        done.closed().await;
    }

    pub fn open(&self) {
        self.readiness.closed.send_if_modified(|closed| closed.remove(&self.number).is_some());
    }

    pub fn close(&self) {
        let name = self.name.clone();
        self.readiness.closed.send_if_modified(|closed| closed.insert(self.number, name).is_none());
    }
}

impl Refreshes {
    /// The latest request that has not been taken. Safe to cancel.
    pub async fn next(&mut self) -> Refresh {
        loop {
            match self.0.recv().await {
                Ok(refresh) => return refresh,
                Err(broadcast::error::RecvError::Lagged(_)) => {}
                Err(broadcast::error::RecvError::Closed) => std::future::pending().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn two_gates_of_one_name_must_both_open() {
        let readiness = Readiness::default();
        for gate in [readiness.gate("configmaps"), readiness.gate("configmaps")] {
            assert_eq!(readiness.waiting_for(), ["configmaps"]);
            gate.open();
        }
        assert!(readiness.waiting_for().is_empty());
    }

    #[tokio::test]
    async fn a_refresh_waits_for_each_cache_that_still_exists() {
        let readiness = Readiness::default();
        let gate = readiness.gate("lease");
        gate.refresh_caches().await;

        let [mut first, dropped] = [(); 2].map(|()| readiness.refreshes());
        let mut second = readiness.apart().refreshes();
        let mut refreshing = pin!(gate.refresh_caches());
        let mut is_done = || refreshing.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        assert!(!is_done());
        drop((first.next().await, dropped));
        assert!(!is_done());
        let last = second.next().await;
        assert!(!is_done());
        drop(last);
        assert!(is_done());
    }
}
