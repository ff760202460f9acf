//! Which revision a replica set serves: how one begins, becomes the last good one, or is aborted.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::{ReplicaSetStatus, RevisionHistoryEntry};

use crate::whole_seconds;

/// A failure that clears within this time, as when a work's CRD is not served yet, does not abort the rollout.
const ABORT_GRACE: SignedDuration = SignedDuration::from_secs(5);

/// The revision that a replica set's spec asks for, and whether the spec aborts or retries it.
#[derive(Clone, Copy, Debug)]
pub struct DesiredRevision<'a> {
    pub revision: &'a str,
    /// The spec names this revision as aborted.
    pub aborts: bool,
    pub retry: Option<i64>,
}

/// How far a reconcile has found the rollout of the spec's revision to be.
#[derive(Clone, Debug, PartialEq)]
pub enum RevisionProgress {
    InProgress,
    /// The revision has been rolled out to the end, within the limits on failures.
    Completed,
    /// Failures call for an abort.
    Failing(String),
}

impl DesiredRevision<'_> {
    /// The last good revision is never aborted, as an abort would only return to it.
    pub fn is_aborted(self, status: &ReplicaSetStatus) -> bool {
        status.current_revision.as_deref() != Some(self.revision)
            && (self.aborts || (status.abort_cause.is_some() && !self.is_new_attempt(status)))
    }

    /// Points the status at this revision, and clears what it says of an earlier revision or attempt.
    pub fn begin(self, status: &mut ReplicaSetStatus, now: Timestamp) {
        let is_aborted = self.is_aborted(status);
        if self.is_new_attempt(status) {
            status.aborted_time = None;
            status.abort_cause = None;
            status.failing_since = None;
            status.gates.clear();
            status.unrendered.clear();
        }
        if let Some(step) = &mut status.rollout
            && self.retry > status.observed_retry.or(Some(0))
        {
            step.failed.clear();
        }
        let aborted_time = status.aborted_time.take().unwrap_or(Time(whole_seconds(now)));
        status.aborted_time = is_aborted.then_some(aborted_time);
        status.update_revision = Some(self.revision.to_owned());
        status.observed_retry = self.retry;
    }

    /// Marks the revision as the last good one, or aborts it. Call after [`DesiredRevision::begin`], unless the rollout
    /// is aborted. Returns when to reconcile again.
    pub fn record_progress(
        self,
        status: &mut ReplicaSetStatus,
        progress: RevisionProgress,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let failing_since = status.failing_since.take();
        match progress {
            // Only a revision that is stored can be rolled back to.
            RevisionProgress::Completed => {
                let entry = status.history.last_mut().filter(|entry| entry.revision == self.revision)?;
                entry.completed = true;
                status.current_revision = Some(entry.revision.clone());
                None
            }
            RevisionProgress::Failing(cause)
                if status.current_revision.as_ref().is_some_and(|last_good| last_good != self.revision) =>
            {
                let since = failing_since.unwrap_or(Time(whole_seconds(now)));
                let due = since.0.checked_add(ABORT_GRACE).ok().filter(|&due| due > now);
                match due {
                    Some(_) => status.failing_since = Some(since),
                    None => {
                        status.aborted_time = Some(Time(whole_seconds(now)));
                        status.abort_cause = Some(cause);
                    }
                }
                due
            }
            RevisionProgress::Failing(_) | RevisionProgress::InProgress => None,
        }
    }

    /// The history entry to add for this revision, unless it is the latest already. Store the revision first.
    pub fn new_entry(
        self,
        status: &ReplicaSetStatus,
        trace_id: String,
        now: Timestamp,
    ) -> Option<RevisionHistoryEntry> {
        let latest = status.history.last();
        latest.is_none_or(|entry| entry.revision != self.revision).then(|| RevisionHistoryEntry {
            number: latest.map_or(1, |entry| entry.number.saturating_add(1)),
            revision: self.revision.to_owned(),
            time: Time(whole_seconds(now)),
            trace_id,
            completed: status.history.iter().any(|entry| entry.revision == self.revision && entry.completed),
            stored_under: None,
            origin: None,
        })
    }

    fn is_new_attempt(self, status: &ReplicaSetStatus) -> bool {
        status.update_revision.as_deref() != Some(self.revision)
            || self.retry > status.observed_retry.or(Some(0))
    }
}

/// The history entry of the last good revision.
pub fn last_good(status: &ReplicaSetStatus) -> Option<&RevisionHistoryEntry> {
    status.history.iter().find(|entry| Some(&entry.revision) == status.current_revision.as_ref())
}

/// Adds `new`, and keeps `limit` revisions beside the latest and the last good one.
pub fn add_and_prune(status: &mut ReplicaSetStatus, new: Option<&RevisionHistoryEntry>, limit: usize) {
    if let Some(new) = new {
        status.history.retain(|entry| entry.revision != new.revision);
        status.history.push(new.clone());
    }
    let latest = status.history.last().map(|entry| entry.number);
    let is_old = |entry: &RevisionHistoryEntry| {
        Some(entry.number) != latest && Some(&entry.revision) != status.current_revision.as_ref()
    };
    let mut excess = status.history.iter().filter(|entry| is_old(entry)).count().saturating_sub(limit);
    status.history.retain(|entry| {
        let is_pruned = excess > 0 && is_old(entry);
        excess -= usize::from(is_pruned);
        !is_pruned
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(revision: &str) -> DesiredRevision<'_> {
        DesiredRevision { revision, aborts: false, retry: None }
    }

    /// One reconcile. Returns whether the rollout is aborted after it.
    fn reconcile(
        status: &mut ReplicaSetStatus,
        desired: DesiredRevision<'_>,
        progress: RevisionProgress,
        second: i64,
    ) -> bool {
        let now = Timestamp::constant(second, 0);
        let entry = desired.new_entry(status, String::new(), now);
        desired.begin(status, now);
        add_and_prune(status, entry.as_ref(), 1);
        if !desired.is_aborted(status) {
            desired.record_progress(status, progress, now);
        }
        assert_eq!(desired.is_aborted(status), status.aborted_time.is_some());
        status.aborted_time.is_some()
    }

    fn failing() -> RevisionProgress {
        RevisionProgress::Failing("it broke".to_owned())
    }

    #[test]
    fn only_a_lasting_failure_of_a_new_revision_aborts_and_only_until_it_is_retried() {
        let status = &mut ReplicaSetStatus::default();
        let retried = DesiredRevision { retry: Some(1), ..of("b") };
        for (desired, progress, second, is_aborted) in [
            (of("a"), failing(), 0, false),
            (of("a"), failing(), 10, false),
            (of("a"), RevisionProgress::Completed, 11, false),
            (of("a"), failing(), 12, false),
            (of("a"), failing(), 20, false),
            (of("b"), failing(), 30, false),
            (of("b"), RevisionProgress::InProgress, 32, false),
            (of("b"), failing(), 36, false),
            (of("b"), failing(), 41, true),
            (of("b"), RevisionProgress::Completed, 42, true),
            (retried, failing(), 50, false),
            (retried, failing(), 55, true),
            (of("b"), RevisionProgress::InProgress, 56, true),
            (of("c"), RevisionProgress::InProgress, 60, false),
            (DesiredRevision { aborts: true, ..of("c") }, RevisionProgress::Completed, 61, true),
            (of("c"), RevisionProgress::Completed, 62, false),
            (DesiredRevision { aborts: true, ..of("c") }, RevisionProgress::InProgress, 63, false),
        ] {
            assert_eq!(reconcile(status, desired, progress, second), is_aborted, "at {second}");
        }
    }

    #[test]
    fn the_history_keeps_the_last_good_revision_beyond_its_limit() {
        let status = &mut ReplicaSetStatus::default();
        reconcile(status, of("a"), RevisionProgress::Completed, 0);
        for revision in ["b", "c", "d", "c"] {
            reconcile(status, of(revision), RevisionProgress::InProgress, 0);
        }
        let kept: Vec<_> =
            status.history.iter().map(|entry| (entry.number, &*entry.revision, entry.completed)).collect();
        assert_eq!(kept, [(1, "a", true), (4, "d", false), (5, "c", false)]);
    }
}
