//! What this process has lately done for one replica set. Losing it costs a few requests and renders.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use windrose_controller::{Backoff, Key};
use windrose_hub_cache::{ReplicaSet, Targets};

use crate::serving::Serving;
use crate::spans::Story;

/// How long the watch gets to show a write before it is made again.
const WATCH_PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Backoff = Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(15) };

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// The uid and generation of the set that the entries are for, and whether it is aborted.
    subject: (String, i64, bool),
    attempts: BTreeMap<Key, Attempt>,
    pub story: Story,
    /// A selected cluster is in no set that is bound to the namespace.
    pub awaits_binding: bool,
    /// With the selections that it was made for.
    pub serving: Option<(Arc<Serving>, Targets)>,
    /// The last good revision, for clusters that join during a rollout.
    pub last_good: Option<Arc<Serving>>,
    /// It is needed and not in the archive. A restore may still bring it.
    pub lacks_last_good: bool,
    /// The works depend on the clusters' facts.
    pub follows_facts: bool,
    pub has_new_facts: bool,
    /// The number under which the spec's revision has been stored.
    pub archived: Option<i64>,
    /// Storing it has failed.
    pub lacks_archive: bool,
}

/// A write to one work that the watch has not shown yet.
#[derive(Debug, Default)]
struct Attempt {
    count: u32,
    repeat_from: Timestamp,
    refusal: Option<String>,
}

impl Ledger {
    /// Starts afresh if the set has changed.
    pub(crate) fn open(&mut self, set: &ReplicaSet) {
        let subject = (set.uid.clone(), set.generation, set.intent().is_aborted(&set.status));
        if self.subject != subject {
            *self = Self { subject, ..Self::default() };
        }
    }

    pub(crate) fn set_uid(&self) -> &str {
        &self.subject.0
    }

    /// Call before the write, since the watch can be quicker than the answer. Returns how many
    /// attempts came before.
    pub(crate) fn sending(&mut self, work: &Key, now: Timestamp) -> u32 {
        let attempt = self.attempts.entry(work.clone()).or_default();
        attempt.repeat_from = now + WATCH_PATIENCE;
        attempt.count = attempt.count.saturating_add(1);
        attempt.count - 1
    }

    pub(crate) fn refused(&mut self, work: &Key, why: String, now: Timestamp) {
        let attempt = self.attempts.entry(work.clone()).or_default();
        (attempt.repeat_from, attempt.refusal) = (now + RETRY.after(attempt.count), Some(why));
    }

    pub(crate) fn saw(&mut self, work: &Key) {
        self.attempts.remove(work);
    }

    /// Forgets the attempts that are no longer wanted.
    pub(crate) fn retain(&mut self, wanted: impl Fn(&Key) -> bool) {
        self.attempts.retain(|work, _| wanted(work));
    }

    pub(crate) fn is_due(&self, work: &Key, now: Timestamp) -> bool {
        self.attempts.get(work).is_none_or(|attempt| attempt.repeat_from <= now)
    }

    pub(crate) fn next_repeat(&self, now: Timestamp) -> Option<Timestamp> {
        let archiving = (self.lacks_archive || self.lacks_last_good).then(|| now + RETRY.limit);
        self.attempts.values().map(|attempt| attempt.repeat_from).chain(archiving).min()
    }

    /// Why the last write to the work was refused.
    pub(crate) fn refusal(&self, work: &Key) -> Option<&str> {
        self.attempts.get(work)?.refusal.as_deref()
    }
}
