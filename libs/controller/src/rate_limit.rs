use std::num::NonZeroU32;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A token bucket for one client's requests.
#[derive(Debug)]
pub struct RateLimit {
    interval: Duration,
    burst: Duration,
    /// When the bucket will be full again, given the requests admitted so far.
    full_at: Mutex<Instant>,
}

impl RateLimit {
    /// One request each `interval`, after a first `burst` at once.
    pub fn new(interval: Duration, burst: NonZeroU32) -> Self {
        Self { interval, burst: interval.saturating_mul(burst.get()), full_at: Mutex::new(Instant::now()) }
    }

    /// Waits until one more request may be sent.
    pub async fn acquire(&self) {
        let backlog = {
            let now = Instant::now();
            let mut full_at = self.full_at.lock();
            *full_at = now.max(*full_at) + self.interval;
            *full_at - now
        };
        if backlog > self.burst {
            tokio::time::sleep(backlog - self.burst).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_passes_at_once_and_the_rest_at_the_rate() {
        let limit = RateLimit::new(Duration::from_secs(1), NonZeroU32::new(3).unwrap());
        let start = Instant::now();
        let mut seconds = Vec::new();
        for _ in 0..5 {
            limit.acquire().await;
            seconds.push(start.elapsed().as_secs());
        }
        assert_eq!(seconds, [0, 0, 0, 1, 2]);
    }
}
