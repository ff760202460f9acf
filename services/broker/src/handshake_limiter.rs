//! Limits the TLS handshakes of a fleet that connects all at once.
//!
//! If the handshakes all began together, each would wait for all the others, and every agent would time out and
//! reconnect after its handshake had used the CPU. The broker would do nothing else, not even renew its Lease.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::Mutex;
use tokio::task::yield_now;
use tokio::time::timeout;
use windrose_cloudevents::CONNECT_DEADLINE;

/// Leaves time to finish the handshake before the agent times out.
const WAIT_TIMEOUT: Duration = CONNECT_DEADLINE.saturating_sub(Duration::from_secs(5));

/// Starts TLS handshakes one at a time.
#[derive(Default)]
pub(crate) struct HandshakeLimiter(Mutex<()>);

impl HandshakeLimiter {
    /// Waits until the caller may start its handshake. Callers go in the order of arrival, and other tasks run in
    /// between. No lock is held afterwards, so a client that stalls delays nobody.
    pub(crate) async fn wait(&self) -> Result<()> {
        let _guard =
            timeout(WAIT_TIMEOUT, self.0.lock()).await.context("too many TLS handshakes are waiting")?;
        yield_now().await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;
    use std::sync::Arc;

    use tokio::task::JoinSet;
    use tokio::time::{Instant, advance};

    use super::*;

    fn crowd(size: usize) -> JoinSet<Result<Instant>> {
        let limiter = Arc::new(HandshakeLimiter::default());
        let admit =
            |limiter: Arc<HandshakeLimiter>| async move { limiter.wait().await.map(|()| Instant::now()) };
        (0..size).map(|_| admit(limiter.clone())).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn other_work_goes_on_while_a_crowd_passes() {
        let mut crowd = crowd(1000);
        while !crowd.is_empty() {
            yield_now().await;
            let passed: Vec<_> =
                from_fn(|| crowd.try_join_next()).map(|joined| joined.unwrap().unwrap()).collect();
            assert!(passed.len() <= 2, "{} passed in a row", passed.len());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_would_give_up_are_turned_away_and_the_rest_get_in() {
        let began = Instant::now();
        let mut crowd = crowd(1000);
        let mut outcomes = Vec::new();
        while !crowd.is_empty() {
            advance(Duration::from_millis(100)).await;
            outcomes.extend(from_fn(|| crowd.try_join_next()).map(Result::unwrap));
        }
        let waits: Vec<_> = outcomes.iter().flatten().map(|passed| *passed - began).collect();
        assert!((50..500).contains(&waits.len()), "{} got in", waits.len());
        assert!(waits.iter().all(|wait| *wait < Duration::from_secs(20)));
    }
}
