//! How one work, or one cluster that lacks its work, is doing.

use jiff::{SignedDuration, Timestamp};
use windrose_controller::Key;
use windrose_fleet::{ObjectName, ReplicaSet, Work};
use windrose_proto::v1::{self, WorkState};
use windrose_rollout::Progress;
use windrose_serve::convert;

const NO_REPORT: &str = "no report within progressDeadline";
const DELETION_TIMEOUT: SignedDuration = SignedDuration::from_secs(45);

/// Borrows everything, so that only the rows of one page cost allocations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row<'a> {
    pub cluster: &'a str,
    pub work: &'a str,
    pub rollout: Option<&'a Key>,
    pub state: WorkState,
    pub cause: Option<Reason<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Reason<'a> {
    pub object: Option<&'a ObjectName>,
    pub message: &'a str,
}

impl<'a> Row<'a> {
    /// `set` is the work's replica set, if it has one.
    pub(super) fn of(key: &'a Key, work: &'a Work, set: Option<&ReplicaSet>, now: Timestamp) -> Self {
        let cause =
            work.cause.as_ref().map(|it| Reason { object: it.object.as_ref(), message: it.message() });
        let is_overdue = set.and_then(|set| deadline_of(work, set)).is_some_and(|deadline| deadline <= now);
        let (state, cause) = match work.progress {
            _ if work.terminating => (WorkState::Deleting, cause),
            _ if is_overdue => {
                (WorkState::Failed, cause.or(Some(Reason { object: None, message: NO_REPORT })))
            }
            Progress::Running { .. } => (WorkState::Progressing, cause),
            Progress::Succeeded { .. } => (WorkState::Succeeded, None),
            Progress::Failed => (WorkState::Failed, cause),
        };
        Self { cluster: &key.namespace, work: &key.name, rollout: work.owner.as_ref(), state, cause }
    }

    /// An empty list means every state.
    pub(crate) fn is_in(&self, states: &[i32]) -> bool {
        states.is_empty() || states.contains(&self.state.into())
    }

    pub(crate) fn to_message(self) -> v1::WorkStatus {
        v1::WorkStatus {
            cluster: self.cluster.to_owned(),
            work: self.work.to_owned(),
            rollout: self.rollout.map(convert::name),
            state: self.state.into(),
            cause: self.cause.map(Reason::to_message),
        }
    }
}

impl Reason<'_> {
    pub(crate) fn to_message(self) -> v1::Cause {
        v1::Cause { object: self.object.map(crate::works::object_name), message: self.message.to_owned() }
    }
}

/// Whether its agent has been waiting to delete something for longer than deletions take.
pub(crate) fn is_deletion_stuck(work: &Work, now: Timestamp) -> bool {
    let has_waited =
        matches!(work.progress, Progress::Running { since } if now.duration_since(since) > DELETION_TIMEOUT);
    work.terminating && work.cause.is_some() && has_waited
}

/// When a work that is under way counts as failed, if ever.
pub(crate) fn deadline_of(work: &Work, set: &ReplicaSet) -> Option<Timestamp> {
    let Progress::Running { since } = work.progress else { return None };
    let placement = set.placements.iter().find(|placement| placement.label == work.placement)?;
    placement.strategy.as_ref().ok()?.deadline_from(since)
}

/// The first `limit` rows, the failed ones first and then those under way.
pub(crate) fn most_urgent(mut rows: Vec<Row<'_>>, limit: u16) -> Vec<v1::WorkStatus> {
    rows.sort_by_key(|row| match row.state {
        WorkState::Failed | WorkState::Degraded => 0,
        WorkState::Progressing | WorkState::Deleting => 1,
        WorkState::Waiting | WorkState::Offline | WorkState::Kept => 2,
        WorkState::Succeeded | WorkState::Unspecified => 3,
    });
    rows.into_iter().take(limit.into()).map(Row::to_message).collect()
}
