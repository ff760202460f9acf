//! Polls for a condition that cannot be watched.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

/// Generous, because a test run may start many API servers at once on a small machine.
const TIMEOUT: Duration = Duration::from_secs(120);
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Repeats `attempt` until it succeeds. Giving up, it reports `what` and the last failure.
pub(crate) async fn until<T, F>(what: &str, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let started = Instant::now();
    let mut failure = anyhow!("no answer");
    while started.elapsed() < TIMEOUT {
        match timeout_at(started + TIMEOUT, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => failure = error,
            Err(_) => break,
        }
        // Asking costs a starting server time, so ask less often the longer it takes.
        sleep((started.elapsed() / 20).clamp(POLL_INTERVAL, POLL_INTERVAL * 10)).await;
    }
    Err(failure.context(format!("gave up waiting for {what} after {} s", TIMEOUT.as_secs())))
}
