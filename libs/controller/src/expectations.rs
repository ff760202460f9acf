//! Tracks the writes that a controller has sent and its watch has not shown yet.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::Backoff;

/// How long a watch may take to show a write. After that the write is taken to be lost, and may be repeated.
const TIMEOUT: Duration = Duration::from_secs(10);
const REFUSAL_BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(15) };

/// For each key, the writes that the watch has yet to show. A reconcile that ran before then would decide on a stale
/// cache, and send the same writes again. The key is the object that is written, or the owner of several.
///
/// # Contract
///
/// - Call [`expect`](Self::expect) before sending a write, since its watch event can arrive before its response.
/// - A key must [`wait`](Self::wait) until every write to it is observed, or until the last one times out. No lost
///   event blocks a key for ever.
/// - Events are not matched to writes, so someone else's change can satisfy an expectation. Expectations only save
///   requests: every write must still be safe to repeat, and they may be dropped at any time.
#[derive(Debug)]
pub struct Expectations<K>(BTreeMap<K, Expectation>);

#[derive(Debug)]
struct Expectation {
    unobserved: u32,
    due: Instant,
    refusal: Option<String>,
}

impl<K> Default for Expectations<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Clone + Ord> Expectations<K> {
    /// Expects one more write. Returns how many earlier ones are unobserved, including those that timed out or were
    /// refused.
    pub fn expect(&mut self, key: &K, now: Instant) -> u32 {
        let expectation = self.entry(key, now);
        let earlier = expectation.unobserved;
        expectation.unobserved = earlier.saturating_add(1);
        expectation.due = now + TIMEOUT;
        earlier
    }

    /// Counts one write as shown by the watch, or as one that changed nothing and so never will be.
    pub fn observe(&mut self, key: &K) {
        match self.0.get_mut(key) {
            Some(Expectation { unobserved: count @ 2.., .. }) => *count -= 1,
            _ => self.forget(key),
        }
    }

    /// Drops all that is expected of the key. Where each write repeats the one before, any event calls for this.
    pub fn forget(&mut self, key: &K) {
        self.0.remove(key);
    }

    /// Forgets the keys that are no longer to be written.
    pub fn retain(&mut self, is_wanted: impl Fn(&K) -> bool) {
        self.0.retain(|key, _| is_wanted(key));
    }

    /// Records that the last write failed. In place of the timeout, the key waits for a backoff that grows with its
    /// unobserved writes.
    pub fn record_refusal(&mut self, key: &K, refusal: String, now: Instant) {
        let expectation = self.entry(key, now);
        expectation.due = now + REFUSAL_BACKOFF.after(expectation.unobserved);
        expectation.refusal = Some(refusal);
    }

    /// Why a write was last refused. A new attempt does not clear this, so a condition that shows it does not flap.
    pub fn refusal(&self, key: &K) -> Option<&str> {
        self.0.get(key)?.refusal.as_deref()
    }

    /// How much longer to wait before writing to the key again. `None` if it may be written now.
    pub fn wait(&self, key: &K, now: Instant) -> Option<Duration> {
        Some(self.0.get(key)?.due.duration_since(now)).filter(|wait| !wait.is_zero())
    }

    /// The time until the first key stops waiting, which is zero if one has. `None` if nothing is expected.
    pub fn shortest_wait(&self, now: Instant) -> Option<Duration> {
        self.0.values().map(|expectation| expectation.due).min().map(|due| due.duration_since(now))
    }

    fn entry(&mut self, key: &K, now: Instant) -> &mut Expectation {
        self.0.entry(key.clone()).or_insert(Expectation { unobserved: 0, due: now, refusal: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays the steps on the key `a`. A number lets that many seconds pass.
    fn play(steps: &str) -> (Expectations<char>, Instant) {
        let mut expectations = Expectations::default();
        let mut now = Instant::now();
        for step in steps.split_whitespace() {
            match step {
                "expect" => _ = expectations.expect(&'a', now),
                "observe" => expectations.observe(&'a'),
                "forget" => expectations.forget(&'a'),
                "refuse" => expectations.record_refusal(&'a', "denied".to_owned(), now),
                "expect-other" => _ = expectations.expect(&'b', now),
                "retain-other" => expectations.retain(|key| *key == 'b'),
                seconds => now += Duration::from_secs(seconds.parse().unwrap()),
            }
        }
        (expectations, now)
    }

    #[test]
    fn a_key_waits_until_its_writes_are_observed_or_time_out() {
        for (steps, wait, shortest_wait, unobserved) in [
            ("", None, None, 0),
            ("expect", Some(10), Some(10), 1),
            ("expect observe", None, None, 0),
            ("observe expect", Some(10), Some(10), 1),
            ("expect expect observe", Some(10), Some(10), 1),
            ("expect expect observe observe", None, None, 0),
            ("expect expect forget", None, None, 0),
            ("expect 4 expect 4", Some(6), Some(6), 2),
            ("expect 10", None, Some(0), 1),
            ("expect-other 4 expect", Some(10), Some(6), 1),
            ("expect 4 expect-other retain-other", None, Some(10), 0),
        ] {
            let (mut expectations, now) = play(steps);
            assert_eq!(expectations.wait(&'a', now), wait.map(Duration::from_secs), "{steps}");
            assert_eq!(expectations.shortest_wait(now), shortest_wait.map(Duration::from_secs), "{steps}");
            assert_eq!(expectations.expect(&'a', now), unobserved, "{steps}");
        }
    }

    #[test]
    fn a_refusal_backs_off_and_stays_until_the_watch_shows_a_change() {
        for (steps, millis, refusal) in [
            ("expect refuse", 100..=200, Some("denied")),
            ("expect refuse expect refuse expect refuse", 400..=800, Some("denied")),
            ("expect refuse 1", 0..=0, Some("denied")),
            ("expect refuse 1 expect", 10_000..=10_000, Some("denied")),
            ("expect refuse observe", 0..=0, None),
        ] {
            let (expectations, now) = play(steps);
            let wait = expectations.wait(&'a', now).unwrap_or_default();
            assert!(millis.contains(&wait.as_millis()), "{steps}: {wait:?}");
            assert_eq!(expectations.refusal(&'a'), refusal, "{steps}");
        }
    }
}
