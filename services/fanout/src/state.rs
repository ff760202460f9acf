//! What this process remembers about one replica set between reconciles.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use windrose_controller::{Backoff, Key};
use windrose_hub_cache::{ReplicaSet, Targets};

use crate::rendered::Serving;
use crate::spans::Story;

/// How long to wait for the watch to show a write before the write is repeated.
const WATCH_PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Backoff = Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(15) };

/// One replica set's expectations, rendered revisions and trace. Losing them only costs a few requests and renders.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    /// The uid and generation of the replica set that this state is for, and whether its rollout is aborted.
    subject: (String, i64, bool),
    attempts: BTreeMap<Key, Attempt>,
    pub story: Story,
    /// A selected cluster is in no cluster set that is bound to the namespace.
    pub awaits_binding: bool,
    /// The desired revision, with the selections that it was rendered for.
    pub serving: Option<(Arc<Serving>, Targets)>,
    /// The last good revision, for clusters that join during a rollout.
    pub last_good: Option<Arc<Serving>>,
    /// The last good revision is needed, and is not in the archive. A restore may still bring it back.
    pub lacks_last_good: bool,
    /// The works depend on the clusters' facts.
    pub follows_facts: bool,
    /// A selected cluster's facts or the bindings have changed since the last render.
    pub has_new_facts: bool,
    /// The number under which the spec's revision has been stored.
    pub archived: Option<i64>,
    /// Storing the spec's revision has failed.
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
    /// Clears the state if the replica set has changed.
    pub(crate) fn open(&mut self, replica_set: &ReplicaSet) {
        let subject = (replica_set.uid.clone(), replica_set.generation, replica_set.intent().is_aborted(&replica_set.status));
        if self.subject != subject {
            *self = Self { subject, ..Self::default() };
        }
    }

    pub(crate) fn set_uid(&self) -> &str {
        &self.subject.0
    }

    /// Call this before the write, since the watch event can arrive before the response. Returns the number of earlier
    /// attempts.
    pub(crate) fn sending(&mut self, work: &Key, now: Timestamp) -> u32 {
        let expectation = self.attempts.entry(work.clone()).or_default();
        expectation.repeat_from = now + WATCH_PATIENCE;
        expectation.count = expectation.count.saturating_add(1);
        expectation.count - 1
    }

    pub(crate) fn refused(&mut self, work: &Key, why: String, now: Timestamp) {
        let expectation = self.attempts.entry(work.clone()).or_default();
        (expectation.repeat_from, expectation.refusal) = (now + RETRY.after(expectation.count), Some(why));
    }

    pub(crate) fn saw(&mut self, work: &Key) {
        self.attempts.remove(work);
    }

    /// Drops the expectations for writes that are no longer wanted.
    pub(crate) fn retain(&mut self, wanted: impl Fn(&Key) -> bool) {
        self.attempts.retain(|work, _| wanted(work));
    }

    pub(crate) fn is_due(&self, work: &Key, now: Timestamp) -> bool {
        self.attempts.get(work).is_none_or(|expectation| expectation.repeat_from <= now)
    }

    pub(crate) fn next_repeat(&self, now: Timestamp) -> Option<Timestamp> {
        let archiving = (self.lacks_archive || self.lacks_last_good).then(|| now + RETRY.limit);
        self.attempts.values().map(|expectation| expectation.repeat_from).chain(archiving).min()
    }

    /// Why the last write to the work was refused.
    pub(crate) fn refusal(&self, work: &Key) -> Option<&str> {
        self.attempts.get(work)?.refusal.as_deref()
    }
}
