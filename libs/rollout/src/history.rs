//! Which revision a replica set serves: how one begins, becomes the last good one, or is aborted.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::{ReplicaSetStatus, RevisionRecord};

use crate::whole_seconds;

/// A failure that mends itself this soon, as when a work's CRD is not served yet, aborts nothing.
const ABORT_GRACE: SignedDuration = SignedDuration::from_secs(5);

/// What the spec asks for.
#[derive(Clone, Copy, Debug)]
pub struct Intent<'a> {
    pub revision: &'a str,
    /// The spec names this revision as aborted.
    pub aborts: bool,
    pub retry: Option<i64>,
}

/// What a pass has found of the spec's revision.
#[derive(Clone, Debug, PartialEq)]
pub enum Course {
    Open,
    /// It has been rolled out to the end, within the limits on failures.
    Settled,
    /// Failures call for an abort.
    Failing(String),
}

impl Intent<'_> {
    /// The last good revision cannot be aborted: there is nothing to go back from.
    pub fn is_aborted(self, status: &ReplicaSetStatus) -> bool {
        status.current_revision.as_deref() != Some(self.revision)
            && (self.aborts || (status.abort_cause.is_some() && !self.starts_afresh(status)))
    }

    /// Forgets what the status says of an earlier revision or attempt.
    pub fn begin(self, status: &mut ReplicaSetStatus, now: Timestamp) {
        let is_aborted = self.is_aborted(status);
        if self.starts_afresh(status) {
            (status.aborted_time, status.abort_cause, status.failing_since) = (None, None, None);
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
        (status.update_revision, status.observed_retry) = (Some(self.revision.to_owned()), self.retry);
    }

    /// Call after [`Intent::begin`], unless it is aborted. Returns when to look again.
    pub fn conclude(
        self,
        status: &mut ReplicaSetStatus,
        course: Course,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let failing_since = status.failing_since.take();
        match course {
            // Only what is stored can be gone back to.
            Course::Settled => {
                let record = status.history.last_mut().filter(|it| it.revision == self.revision)?;
                (record.completed, status.current_revision) = (true, Some(record.revision.clone()));
                None
            }
            Course::Failing(cause)
                if status.current_revision.as_ref().is_some_and(|it| it != self.revision) =>
            {
                let since = failing_since.unwrap_or(Time(whole_seconds(now)));
                let due = since.0.checked_add(ABORT_GRACE).ok().filter(|&due| due > now);
                match due {
                    Some(_) => status.failing_since = Some(since),
                    None => {
                        (status.aborted_time, status.abort_cause) =
                            (Some(Time(whole_seconds(now))), Some(cause));
                    }
                }
                due
            }
            Course::Failing(_) | Course::Open => None,
        }
    }

    /// The record that the history lacks for this revision. Store the revision before adding it.
    pub fn new_record(
        self,
        status: &ReplicaSetStatus,
        trace_id: String,
        now: Timestamp,
    ) -> Option<RevisionRecord> {
        let latest = status.history.last();
        latest.is_none_or(|it| it.revision != self.revision).then(|| RevisionRecord {
            number: latest.map_or(1, |it| it.number.saturating_add(1)),
            revision: self.revision.to_owned(),
            time: Time(whole_seconds(now)),
            trace_id,
            completed: status.history.iter().any(|it| it.revision == self.revision && it.completed),
            stored_under: None,
        })
    }

    fn starts_afresh(self, status: &ReplicaSetStatus) -> bool {
        status.update_revision.as_deref() != Some(self.revision)
            || self.retry > status.observed_retry.or(Some(0))
    }
}

/// Adds `new`, and keeps `limit` revisions beside the latest and the last good one.
pub fn remember(status: &mut ReplicaSetStatus, new: Option<&RevisionRecord>, limit: usize) {
    if let Some(new) = new {
        status.history.retain(|it| it.revision != new.revision);
        status.history.push(new.clone());
    }
    let latest = status.history.last().map(|it| it.number);
    let is_old = |it: &RevisionRecord| {
        Some(it.number) != latest && Some(&it.revision) != status.current_revision.as_ref()
    };
    let mut excess = status.history.iter().filter(|it| is_old(it)).count().saturating_sub(limit);
    status.history.retain(|it| {
        let goes = excess > 0 && is_old(it);
        excess -= usize::from(goes);
        !goes
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(revision: &str) -> Intent<'_> {
        Intent { revision, aborts: false, retry: None }
    }

    /// One pass. Returns whether the rollout is aborted after it.
    fn pass(status: &mut ReplicaSetStatus, intent: Intent<'_>, course: Course, second: i64) -> bool {
        let now = Timestamp::constant(second, 0);
        let record = intent.new_record(status, String::new(), now);
        intent.begin(status, now);
        remember(status, record.as_ref(), 1);
        if !intent.is_aborted(status) {
            intent.conclude(status, course, now);
        }
        assert_eq!(intent.is_aborted(status), status.aborted_time.is_some());
        status.aborted_time.is_some()
    }

    fn failing() -> Course {
        Course::Failing("it broke".to_owned())
    }

    #[test]
    fn only_a_lasting_failure_of_a_new_revision_aborts_and_only_until_it_is_retried() {
        let status = &mut ReplicaSetStatus::default();
        let retried = Intent { retry: Some(1), ..of("b") };
        for (intent, course, second, is_aborted) in [
            (of("a"), failing(), 0, false),
            (of("a"), failing(), 10, false),
            (of("a"), Course::Settled, 11, false),
            (of("a"), failing(), 12, false),
            (of("a"), failing(), 20, false),
            (of("b"), failing(), 30, false),
            (of("b"), Course::Open, 32, false),
            (of("b"), failing(), 36, false),
            (of("b"), failing(), 41, true),
            (of("b"), Course::Settled, 42, true),
            (retried, failing(), 50, false),
            (retried, failing(), 55, true),
            (of("b"), Course::Open, 56, true),
            (of("c"), Course::Open, 60, false),
            (Intent { aborts: true, ..of("c") }, Course::Settled, 61, true),
            (of("c"), Course::Settled, 62, false),
            (Intent { aborts: true, ..of("c") }, Course::Open, 63, false),
        ] {
            assert_eq!(pass(status, intent, course, second), is_aborted, "at {second}");
        }
    }

    #[test]
    fn the_history_keeps_the_last_good_revision_beyond_its_limit() {
        let status = &mut ReplicaSetStatus::default();
        pass(status, of("a"), Course::Settled, 0);
        for revision in ["b", "c", "d", "c"] {
            pass(status, of(revision), Course::Open, 0);
        }
        let kept: Vec<_> = status.history.iter().map(|it| (it.number, &*it.revision, it.completed)).collect();
        assert_eq!(kept, [(1, "a", true), (4, "d", false), (5, "c", false)]);
    }
}
