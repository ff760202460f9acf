//! When to look again, retry and repair.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use windrose_controller::{Backoff, Next};

pub(super) const RETRY: Backoff =
    Backoff { first: Duration::from_millis(100), limit: Duration::from_secs(30) };
/// How long trouble that usually passes is kept from the hub, where a failure can halt a rollout.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

const REPAIR: Backoff = Backoff { first: Duration::from_secs(1), limit: Duration::from_secs(5 * 60) };
/// A contest is over once the object has been left alone for this long after a repair fell due.
const TRUCE: Duration = Duration::from_secs(60);

/// How long to wait before another try at something that has been going on for `elapsed`.
pub(super) fn retry_after(elapsed: Duration) -> Duration {
    (elapsed / 2).clamp(RETRY.first, RETRY.limit)
}

/// The earliest time at which anything wants another look.
#[derive(Default)]
pub(super) struct Alarm(Option<Instant>);

impl Alarm {
    pub(super) fn at(&mut self, time: Instant) {
        self.0 = Some(self.0.map_or(time, |set| set.min(time)));
    }

    pub(super) fn within(&mut self, delay: Duration) {
        self.at(Instant::now() + delay);
    }

    pub(super) fn at_timestamp(&mut self, time: Option<Timestamp>) {
        if let Some(time) = time {
            self.within(time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        }
    }

    pub(super) fn next(self) -> Next {
        self.0.map_or(Next::Idle, |time| Next::After(time.saturating_duration_since(Instant::now())))
    }
}

/// The recent repairs of one object. The first is immediate, and each further one waits longer.
#[derive(Default)]
pub(super) struct Contest {
    repairs: u32,
    next_repair: Option<Instant>,
    /// What changed, and by whose hand, once it has happened again.
    complaint: Option<String>,
}

impl Contest {
    /// Notes drift. Returns the time to wait for, unless the repair may go ahead.
    pub(super) fn drifted(&mut self, what: &str, now: Instant) -> Option<Instant> {
        self.expire(now);
        if self.repairs > 0 {
            self.complaint = Some(what.to_owned());
        }
        self.next_repair.filter(|due| *due > now)
    }

    pub(super) fn repaired(&mut self, now: Instant) {
        self.repairs = self.repairs.saturating_add(1);
        self.next_repair = Some(now + REPAIR.after(self.repairs));
    }

    /// The complaint, and when it lapses.
    pub(super) fn complaint(&mut self, now: Instant) -> Option<(String, Instant)> {
        self.expire(now);
        Some((self.complaint.clone()?, self.next_repair? + TRUCE))
    }

    fn expire(&mut self, now: Instant) {
        if self.next_repair.is_some_and(|due| due + TRUCE <= now) {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tireless_rival_gets_few_repairs_and_is_named() {
        let mut contest = Contest::default();
        let start = Instant::now();
        let mut repairs = Vec::new();
        for now in (0..36_000).map(|tick| start + Duration::from_millis(100) * tick) {
            if contest.drifted("rival", now).is_none() {
                contest.repaired(now);
                repairs.push(now - start);
            }
            assert_eq!(contest.complaint(now).is_some(), now > start);
        }
        assert_eq!(repairs[0], Duration::ZERO);
        assert!((15..=35).contains(&repairs.len()), "{} repairs in an hour", repairs.len());
    }

    #[test]
    fn lasting_trouble_is_retried_ever_more_seldom() {
        let tries = std::iter::successors(Some(Duration::ZERO), |at| Some(*at + retry_after(*at)));
        let tries: Vec<_> = tries.take_while(|at| at.as_secs() < 600).collect();
        assert_eq!(tries[1], RETRY.first);
        assert!((20..50).contains(&tries.len()), "{} tries in ten minutes", tries.len());
    }

    #[test]
    fn a_truce_ends_the_contest() {
        let mut contest = Contest::default();
        let now = Instant::now();
        contest.repaired(now);
        assert!(contest.drifted("", now).is_some());
        let (_, lapses) = contest.complaint(now).unwrap();
        assert_eq!(contest.complaint(lapses), None);
        assert_eq!(contest.drifted("", lapses), None);
    }
}
