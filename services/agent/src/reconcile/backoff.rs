//! When to requeue a work, retry a write and repair drift.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use windrose_controller::{Backoff, Requeue};

pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_millis(100), limit: Duration::from_secs(30) };
/// How long a transient error is not reported to the hub, where a failure can halt a rollout.
pub(super) const TRANSIENT_ERROR_TIMEOUT: Duration = Duration::from_secs(10);

const REPAIR: Backoff = Backoff { first: Duration::from_secs(1), limit: Duration::from_secs(5 * 60) };
/// The repair backoff resets once the object stays unchanged for this long after the next repair became due.
const REPAIR_RESET_AFTER: Duration = Duration::from_secs(60);

/// The delay before the next retry of something that has been failing for `elapsed`.
pub(super) fn retry_after(elapsed: Duration) -> Duration {
    (elapsed / 2).clamp(RETRY.first, RETRY.limit)
}

/// Collects the times at which the steps of a reconcile want the work requeued, and keeps the earliest.
#[derive(Default)]
pub(super) struct RequeueTimer(Option<Instant>);

impl RequeueTimer {
    pub(super) fn at(&mut self, time: Instant) {
        self.0 = Some(self.0.map_or(time, |earliest| earliest.min(time)));
    }

    pub(super) fn within(&mut self, delay: Duration) {
        self.at(Instant::now() + delay);
    }

    pub(super) fn at_timestamp(&mut self, time: Option<Timestamp>) {
        if let Some(time) = time {
            self.within(time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        }
    }

    pub(super) fn into_requeue(self) -> Requeue {
        self.0
            .map_or(Requeue::OnChange, |time| Requeue::After(time.saturating_duration_since(Instant::now())))
    }
}

/// The backoff between drift repairs of one object. The first repair is immediate, and each further one waits longer.
#[derive(Default)]
pub(super) struct RepairBackoff {
    repairs: u32,
    next_repair: Option<Instant>,
    /// What changed and who changed it, once the object has drifted again after a repair.
    repeated_drift: Option<String>,
}

impl RepairBackoff {
    /// Returns the time to wait for, or `None` if the repair may go ahead.
    pub(super) fn record_drift(&mut self, drift: &str, now: Instant) -> Option<Instant> {
        self.expire(now);
        if self.repairs > 0 {
            self.repeated_drift = Some(drift.to_owned());
        }
        self.next_repair.filter(|due| *due > now)
    }

    pub(super) fn record_repair(&mut self, now: Instant) {
        self.repairs = self.repairs.saturating_add(1);
        self.next_repair = Some(now + REPAIR.after(self.repairs));
    }

    /// The description of repeated drift, and when it expires.
    pub(super) fn repeated_drift(&mut self, now: Instant) -> Option<(String, Instant)> {
        self.expire(now);
        Some((self.repeated_drift.clone()?, self.next_repair? + REPAIR_RESET_AFTER))
    }

    fn expire(&mut self, now: Instant) {
        if self.next_repair.is_some_and(|due| due + REPAIR_RESET_AFTER <= now) {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constant_drift_gets_few_repairs_and_is_reported() {
        let mut backoff = RepairBackoff::default();
        let start = Instant::now();
        let mut repairs = Vec::new();
        for now in (0..36_000).map(|tick| start + Duration::from_millis(100) * tick) {
            if backoff.record_drift("drift", now).is_none() {
                backoff.record_repair(now);
                repairs.push(now - start);
            }
            assert_eq!(backoff.repeated_drift(now).is_some(), now > start);
        }
        assert_eq!(repairs[0], Duration::ZERO);
        assert!((15..=35).contains(&repairs.len()), "{} repairs in an hour", repairs.len());
    }

    #[test]
    fn a_lasting_error_is_retried_with_backoff() {
        let tries =
            std::iter::successors(Some(Duration::ZERO), |elapsed| Some(*elapsed + retry_after(*elapsed)));
        let tries: Vec<_> = tries.take_while(|elapsed| elapsed.as_secs() < 600).collect();
        assert_eq!(tries[1], RETRY.first);
        assert!((20..50).contains(&tries.len()), "{} tries in ten minutes", tries.len());
    }

    #[test]
    fn the_backoff_resets_once_the_drift_stops() {
        let mut backoff = RepairBackoff::default();
        let now = Instant::now();
        backoff.record_repair(now);
        assert!(backoff.record_drift("", now).is_some());
        let (_, expires) = backoff.repeated_drift(now).unwrap();
        assert_eq!(backoff.repeated_drift(expires), None);
        assert_eq!(backoff.record_drift("", expires), None);
    }
}
