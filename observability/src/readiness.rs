//! Whether a process can do its job, and if not, what it is waiting for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{broadcast, watch};

/// The names of the checks that are not ready. Keyed by id, because two checks may have the same name.
type UnreadyChecks = BTreeMap<u64, String>;

/// The readiness of a process, which is ready while every [`ReadinessCheck`] is. Clones share their checks.
#[derive(Clone, Debug)]
pub struct Readiness {
    unready_checks: watch::Sender<UnreadyChecks>,
    refresh_requests: broadcast::Sender<RefreshRequest>,
}

/// One named thing that readiness depends on, such as a watch's initial list.
#[derive(Debug)]
pub struct ReadinessCheck {
    id: u64,
    name: String,
    readiness: Readiness,
}

/// Asks a cache to relist. The cache acknowledges by dropping the request once it has relisted.
#[derive(Clone, Debug)]
pub struct RefreshRequest {
    _awaited: watch::Receiver<()>,
}

/// One cache's subscription to [`RefreshRequest`]s.
#[derive(Debug)]
pub struct RefreshRequests(broadcast::Receiver<RefreshRequest>);

impl Default for Readiness {
    fn default() -> Self {
        Self { unready_checks: watch::Sender::default(), refresh_requests: broadcast::Sender::new(1) }
    }
}

impl Readiness {
    /// Adds a check that starts unready. Add every check before anything waits, or the wait may end early.
    pub fn add_check(&self, name: impl Into<String>) -> ReadinessCheck {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let check = ReadinessCheck { id, name: name.into(), readiness: self.clone() };
        check.set_unready();
        check
    }

    /// A `Readiness` that has its own checks, but shares refresh requests with this one.
    pub fn with_own_checks(&self) -> Self {
        Self { unready_checks: watch::Sender::default(), refresh_requests: self.refresh_requests.clone() }
    }

    /// The names of the unready checks, sorted and without duplicates.
    pub fn waiting_for(&self) -> Vec<String> {
        let mut names: Vec<_> = self.unready_checks.borrow().values().cloned().collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    pub async fn ready(&self) {
        self.wait_for(UnreadyChecks::is_empty).await;
    }

    pub async fn unready(&self) {
        self.wait_for(|unready| !unready.is_empty()).await;
    }

    /// Subscribes a cache to refresh requests. [`ReadinessCheck::refresh_caches`] waits for that cache until the
    /// subscription is dropped.
    pub fn subscribe_to_refreshes(&self) -> RefreshRequests {
        RefreshRequests(self.refresh_requests.subscribe())
    }

    async fn wait_for(&self, condition: impl FnMut(&UnreadyChecks) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.unready_checks.subscribe().wait_for(condition).await;
    }
}

impl ReadinessCheck {
    /// Returns once every other check is ready.
    pub async fn others_ready(&self) {
        self.readiness.wait_for(|unready| unready.keys().all(|id| *id == self.id)).await;
    }

    /// Asks each subscribed cache to relist, and returns once all have. For a process that may have missed changes.
    pub async fn refresh_caches(&self) {
        let (done, awaited) = watch::channel(());
        // With no subscriber, `send` returns the request, and dropping it ends the wait.
        drop(self.readiness.refresh_requests.send(RefreshRequest { _awaited: awaited }));
        done.closed().await;
    }

    pub fn set_ready(&self) {
        self.readiness.unready_checks.send_if_modified(|unready| unready.remove(&self.id).is_some());
    }

    pub fn set_unready(&self) {
        let name = self.name.clone();
        self.readiness.unready_checks.send_if_modified(|unready| unready.insert(self.id, name).is_none());
    }
}

impl RefreshRequests {
    /// The latest request that has not been taken. Safe to cancel.
    pub async fn next(&mut self) -> RefreshRequest {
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
    fn two_checks_of_one_name_must_both_be_ready() {
        let readiness = Readiness::default();
        for check in [readiness.add_check("configmaps"), readiness.add_check("configmaps")] {
            assert_eq!(readiness.waiting_for(), ["configmaps"]);
            check.set_ready();
        }
        assert!(readiness.waiting_for().is_empty());
    }

    #[tokio::test]
    async fn a_refresh_waits_for_each_cache_that_still_exists() {
        let readiness = Readiness::default();
        let check = readiness.add_check("lease");
        check.refresh_caches().await;

        let [mut first, dropped] = [(); 2].map(|()| readiness.subscribe_to_refreshes());
        let mut second = readiness.with_own_checks().subscribe_to_refreshes();
        let mut refreshing = pin!(check.refresh_caches());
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
