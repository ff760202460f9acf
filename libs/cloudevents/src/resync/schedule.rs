//! When to check for lost events.

use std::time::Duration;

use tokio::time::Instant;
use windrose_controller::Backoff;

const BACKOFF: Backoff = Backoff { first: Duration::from_secs(5), limit: Duration::from_mins(5) };

/// A resync is due soon after events have stopped flowing, and then ever more seldom. It waits for a pause because it
/// would take the events that are in transit for lost, but no longer than an idle peer waits.
#[derive(Debug)]
pub struct ResyncSchedule {
    due: Instant,
    last_resync: Instant,
    idle_resyncs: u32,
}

impl Default for ResyncSchedule {
    fn default() -> Self {
        let now = Instant::now();
        Self { due: now + BACKOFF.after(1), last_resync: now, idle_resyncs: 0 }
    }
}

impl ResyncSchedule {
    pub fn due(&self) -> Instant {
        self.due
    }

    pub fn record_activity(&mut self) {
        self.idle_resyncs = 0;
        self.due = (Instant::now() + BACKOFF.after(1)).min(self.last_resync + BACKOFF.limit);
    }

    pub fn record_resync(&mut self) {
        self.idle_resyncs = self.idle_resyncs.saturating_add(1);
        self.last_resync = Instant::now();
        self.due = self.last_resync + BACKOFF.after(self.idle_resyncs.saturating_add(1));
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_day_costs_a_bounded_number_of_resyncs_whether_idle_or_busy() {
        for is_busy in [false, true] {
            let mut schedule = ResyncSchedule::default();
            let mut resyncs = 0;
            for _ in 0..43_200 {
                advance(Duration::from_secs(2)).await;
                if is_busy {
                    schedule.record_activity();
                }
                if schedule.due() <= Instant::now() {
                    schedule.record_resync();
                    resyncs += 1;
                }
            }
            assert!((288..=582).contains(&resyncs), "{resyncs} while busy is {is_busy}");
            schedule.record_activity();
            assert!(schedule.due() <= Instant::now() + BACKOFF.first);
        }
    }
}
