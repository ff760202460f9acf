//! The state of one work, or of a selected cluster that has no work yet.

use jiff::{SignedDuration, Timestamp};
use windrose_api::cluster::Connectivity;
use windrose_controller::Key;
use windrose_grpc_server::convert;
use windrose_hub_cache::{CachedReplicaSet, CachedWork, ObjectName};
use windrose_proto::v1::{self, WorkState};
use windrose_rollout::Progress;

const NO_REPORT: &str = "no report within progressDeadline";
const OFFLINE: &str = "the cluster is unreachable or unavailable";
const DELETION_UNCONFIRMED: &str = "its agent has not confirmed the deletion";
const NO_ROLLOUT: &str = "its rollout is not on the hub; restore or deploy that again, which adopts the work";
const DELETION_TIMEOUT: SignedDuration = SignedDuration::from_secs(45);
/// A pod that is replaced, or a workload that scales, is healthy again within this time.
const RECOVERY_TIME: SignedDuration = SignedDuration::from_secs(30);
/// An agent's first report comes within this time, so a work that starts progressing later must have been healthy
/// before.
const FIRST_REPORT_TIME: SignedDuration = SignedDuration::from_mins(1);

/// One line of a status response: a work or a cluster, its state, and the cause. It borrows everything, so that only
/// the rows of the requested page cost allocations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StatusRow<'a> {
    pub cluster: &'a str,
    pub work: &'a str,
    pub rollout: Option<&'a Key>,
    pub state: WorkState,
    pub cause: Option<RowCause<'a>>,
}

/// Why a row is in its state, and the object on the cluster that is to blame, if any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RowCause<'a> {
    pub object: Option<&'a ObjectName>,
    pub message: &'a str,
}

impl<'a> StatusRow<'a> {
    /// `set` is the work's replica set, if it has one.
    pub(super) fn of(
        key: &'a Key,
        work: &'a CachedWork,
        replica_set: Option<&CachedReplicaSet>,
        connectivity: Connectivity,
        now: Timestamp,
    ) -> Self {
        let cause = work
            .cause
            .as_ref()
            .map(|cause| RowCause { object: cause.object.as_ref(), message: cause.message() });
        let has_passed = |time: fn(&CachedWork, &CachedReplicaSet, Connectivity) -> Option<Timestamp>| {
            replica_set
                .and_then(|replica_set| time(work, replica_set, connectivity))
                .is_some_and(|time| time <= now)
        };
        let (state, cause) = match work.progress {
            _ if work.terminating && connectivity.is_offline() => (WorkState::Deleting, Some(OFFLINE.into())),
            _ if is_deletion_stuck(work, now) => {
                (WorkState::Deleting, cause.or(Some(DELETION_UNCONFIRMED.into())))
            }
            _ if work.terminating => (WorkState::Deleting, cause),
            Progress::Failed => (WorkState::Failed, cause),
            _ if connectivity.is_offline() => (WorkState::Offline, Some(OFFLINE.into())),
            Progress::Succeeded { .. } => (WorkState::Succeeded, cause),
            Progress::Running { .. } if has_passed(deadline_of) => {
                (WorkState::Failed, cause.or(Some(NO_REPORT.into())))
            }
            Progress::Running { .. } if has_passed(degraded_from) => (WorkState::Degraded, cause),
            Progress::Running { .. } => (WorkState::Progressing, cause),
        };
        let lacks_rollout = work.owner.is_some() && replica_set.is_none() && !work.terminating;
        let cause = if lacks_rollout && state != WorkState::Failed { Some(NO_ROLLOUT.into()) } else { cause };
        Self { cluster: &key.namespace, work: &key.name, rollout: work.owner.as_ref(), state, cause }
    }

    /// For a selected cluster that has no work.
    pub(super) fn without_work(cluster: &'a str, rollout: &'a Key, connectivity: Connectivity) -> Self {
        let (state, cause) = if connectivity.is_offline() {
            (WorkState::Offline, Some(OFFLINE.into()))
        } else {
            (WorkState::Waiting, None)
        };
        Self { cluster, work: "", rollout: Some(rollout), state, cause }
    }

    pub(super) fn lacks_rollout(&self) -> bool {
        self.cause == Some(NO_ROLLOUT.into())
    }

    /// Whether the row is in one of `states`. An empty list means every state.
    pub(crate) fn is_in(&self, states: &[i32]) -> bool {
        states.is_empty() || states.contains(&self.state.into())
    }

    pub(crate) fn to_message(self) -> v1::WorkStatus {
        v1::WorkStatus {
            cluster: self.cluster.to_owned(),
            work: self.work.to_owned(),
            rollout: self.rollout.map(convert::name),
            state: self.state.into(),
            cause: self.cause.map(RowCause::to_message),
        }
    }
}

impl<'a> From<&'a str> for RowCause<'a> {
    fn from(message: &'a str) -> Self {
        Self { object: None, message }
    }
}

impl RowCause<'_> {
    pub(crate) fn to_message(self) -> v1::Cause {
        v1::Cause { object: self.object.map(crate::works::object_name), message: self.message.to_owned() }
    }
}

/// Whether the work's deletion has taken longer than [`DELETION_TIMEOUT`].
pub(crate) fn is_deletion_stuck(work: &CachedWork, now: Timestamp) -> bool {
    stuck_from(work).is_some_and(|time| time <= now)
}

/// When time alone will next change the work's state.
pub(crate) fn next_change(
    work: &CachedWork,
    replica_set: &CachedReplicaSet,
    connectivity: Connectivity,
    now: Timestamp,
) -> Option<Timestamp> {
    let times = [
        stuck_from(work),
        deadline_of(work, replica_set, connectivity),
        degraded_from(work, replica_set, connectivity),
    ];
    times.into_iter().flatten().filter(|&time| time > now).min()
}

fn stuck_from(work: &CachedWork) -> Option<Timestamp> {
    work.deletion_time?.checked_add(DELETION_TIMEOUT).ok()
}

/// When a progressing work counts as failed, if ever.
fn deadline_of(
    work: &CachedWork,
    replica_set: &CachedReplicaSet,
    connectivity: Connectivity,
) -> Option<Timestamp> {
    let Progress::Running { since } = work.progress else { return None };
    let placement = replica_set.placements.iter().find(|placement| placement.label == work.placement)?;
    placement.strategy.as_ref().ok()?.deadline_from(connectivity.count_from(since))
}

/// When a work that was healthy, and is progressing again, counts as degraded. One that has yet to become healthy,
/// as on a cluster that has just joined, never does.
fn degraded_from(
    work: &CachedWork,
    replica_set: &CachedReplicaSet,
    connectivity: Connectivity,
) -> Option<Timestamp> {
    let (Progress::Running { since }, Some(_)) = (work.progress, &work.cause) else { return None };
    let is_good = replica_set.status.current_revision.as_deref() == Some(&work.revision);
    let healthy_at = if work.revision == replica_set.revision_id {
        replica_set.completed_time()
    } else {
        replica_set.status.history.last().filter(|_| is_good).map(|next_revision| next_revision.time.0)
    };
    let is_late = since.duration_since(connectivity.count_from(work.started)) > FIRST_REPORT_TIME;
    let was_healthy = healthy_at.is_some_and(|time| work.started <= time) || (is_good && is_late);
    connectivity.count_from(since).checked_add(RECOVERY_TIME).ok().filter(|_| was_healthy)
}

/// The first `limit` rows, the failed ones first and then the progressing ones.
pub(crate) fn most_urgent(mut rows: Vec<StatusRow<'_>>, limit: u16) -> Vec<v1::WorkStatus> {
    rows.sort_by_key(|row| match row.state {
        WorkState::Failed | WorkState::Degraded => 0,
        WorkState::Progressing | WorkState::Deleting => 1,
        WorkState::Waiting | WorkState::Offline | WorkState::Kept => 2,
        WorkState::Succeeded | WorkState::Unspecified => 3,
    });
    rows.into_iter().take(limit.into()).map(StatusRow::to_message).collect()
}
