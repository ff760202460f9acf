//! What this process remembers about one replica set between reconciles.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use windrose_controller::{Backoff, Key};
use windrose_hub_cache::{CachedReplicaSet, Targets};

use crate::rendered::RenderedRevision;
use crate::spans::GenerationTrace;

/// How long to wait for the watch to show a write before the write is repeated.
const EXPECTATION_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Backoff = Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(15) };

/// One replica set's expectations, rendered revisions and trace. Losing them only costs a few requests and renders.
#[derive(Debug, Default)]
pub(crate) struct ReconcileState {
    /// The uid and generation of the replica set that this state is for, and whether its rollout is aborted.
    observed: (String, i64, bool),
    expectations: BTreeMap<Key, Expectation>,
    pub trace: GenerationTrace,
    /// A selected cluster is in no cluster set that is bound to the namespace.
    pub awaits_binding: bool,
    /// The desired revision, with the selections that it was rendered for.
    pub desired: Option<(Arc<RenderedRevision>, Targets)>,
    /// The last good revision, for clusters that join during a rollout.
    pub last_good: Option<Arc<RenderedRevision>>,
    /// The last good revision is needed, and is not in the archive. A restore may still bring it back.
    pub lacks_last_good: bool,
    /// The works depend on the clusters' facts.
    pub depends_on_facts: bool,
    /// A selected cluster's facts or the bindings have changed since the last render.
    pub has_new_facts: bool,
    /// The number under which the spec's revision has been stored.
    pub archived: Option<i64>,
    /// Storing the spec's revision has failed.
    pub lacks_archive: bool,
}

/// A write to one work that the watch has not shown yet.
#[derive(Debug, Default)]
struct Expectation {
    attempts: u32,
    retry_at: Timestamp,
    refusal: Option<String>,
}

impl ReconcileState {
    /// Clears the state if the replica set has changed.
    pub(crate) fn reset_if_changed(&mut self, replica_set: &CachedReplicaSet) {
        let subject = (
            replica_set.uid.clone(),
            replica_set.generation,
            replica_set.desired_revision().is_aborted(&replica_set.status),
        );
        if self.observed != subject {
            *self = Self { observed: subject, ..Self::default() };
        }
    }

    pub(crate) fn replica_set_uid(&self) -> &str {
        &self.observed.0
    }

    /// Call this before the write, since the watch event can arrive before the response. Returns the number of earlier
    /// attempts.
    pub(crate) fn expect_write(&mut self, work: &Key, now: Timestamp) -> u32 {
        let expectation = self.expectations.entry(work.clone()).or_default();
        expectation.retry_at = now + EXPECTATION_TIMEOUT;
        expectation.attempts = expectation.attempts.saturating_add(1);
        expectation.attempts - 1
    }

    pub(crate) fn record_refusal(&mut self, work: &Key, why: String, now: Timestamp) {
        let expectation = self.expectations.entry(work.clone()).or_default();
        (expectation.retry_at, expectation.refusal) = (now + RETRY.after(expectation.attempts), Some(why));
    }

    pub(crate) fn observe(&mut self, work: &Key) {
        self.expectations.remove(work);
    }

    /// Drops the expectations for writes that are no longer wanted.
    pub(crate) fn retain(&mut self, wanted: impl Fn(&Key) -> bool) {
        self.expectations.retain(|work, _| wanted(work));
    }

    pub(crate) fn is_due(&self, work: &Key, now: Timestamp) -> bool {
        self.expectations.get(work).is_none_or(|expectation| expectation.retry_at <= now)
    }

    pub(crate) fn next_retry(&self, now: Timestamp) -> Option<Timestamp> {
        let archiving = (self.lacks_archive || self.lacks_last_good).then(|| now + RETRY.limit);
        self.expectations.values().map(|expectation| expectation.retry_at).chain(archiving).min()
    }

    /// Why the last write to the work was refused.
    pub(crate) fn refusal(&self, work: &Key) -> Option<&str> {
        self.expectations.get(work)?.refusal.as_deref()
    }
}
