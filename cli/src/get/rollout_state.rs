//! The column STATE of a rollout.

use std::fmt;

use windrose_api::work::{DEGRADED, DELETING, PLACEMENT_ROLLED_OUT, REMOVAL_BLOCKED, RolloutPhase};
use windrose_proto::v1::{Condition, ConditionStatus, Rollout, RolloutSource, SourcePhase};

use super::listed::{Listed, current_condition};

/// How a rollout is listed: by the phase that the hub has decided, unless something else matters more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ListedState<'a> {
    Phase(RolloutPhase),
    /// The reason that another controller has given, such as Open Cluster Management's.
    Foreign(&'a str),
    /// The hub has not reported on this generation.
    Pending,
    Degraded,
    RemovalBlocked,
    /// Its source cannot be fetched or rendered.
    SourceFailed,
    /// A version of its source needs confirmation.
    SourceWaiting,
    /// It is complete, at an earlier revision than that of its source.
    Undone,
    Deleting,
    /// The deletion does not finish.
    DeletionStuck,
}

impl<'a> ListedState<'a> {
    pub(crate) fn of(rollout: &'a Rollout) -> Self {
        Self::with_condition(rollout).0
    }

    /// The state, and the condition that explains it.
    pub(super) fn with_condition(rollout: &'a Rollout) -> (Self, Option<&'a Condition>) {
        let metadata = rollout.metadata();
        let current = |r#type| current_condition(&metadata, &rollout.conditions, r#type);
        let when_true = |r#type| current(r#type).filter(|found| found.status() == ConditionStatus::True);
        let degraded = when_true(DEGRADED);
        let blocked = when_true(REMOVAL_BLOCKED);
        let rolled_out = current(PLACEMENT_ROLLED_OUT);
        let source = rollout.source.as_ref().map(RolloutSource::phase);
        let state = match rolled_out {
            _ if metadata.delete_time.is_some() && degraded.is_some() => Self::DeletionStuck,
            _ if metadata.delete_time.is_some() => Self::Deleting,
            _ if degraded.is_some() => Self::Degraded,
            _ if blocked.is_some() => Self::RemovalBlocked,
            _ if source == Some(SourcePhase::Failed) => Self::SourceFailed,
            _ if source == Some(SourcePhase::NeedsConfirmation) => Self::SourceWaiting,
            Some(complete)
                if source == Some(SourcePhase::Undone) && complete.status() == ConditionStatus::True =>
            {
                Self::Undone
            }
            Some(Condition { reason, .. }) => {
                RolloutPhase::from_reason(reason).map_or(Self::Foreign(reason), Self::Phase)
            }
            None => Self::Pending,
        };
        (state, degraded.or(blocked).or(rolled_out))
    }
}

impl fmt::Display for ListedState<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Phase(phase) => phase.reason(),
            Self::Foreign(reason) => reason,
            Self::Pending => "Pending",
            Self::Degraded => DEGRADED,
            Self::RemovalBlocked => REMOVAL_BLOCKED,
            Self::SourceFailed => "SourceFailed",
            Self::SourceWaiting => "SourceWaiting",
            Self::Undone => "Undone",
            Self::Deleting => DELETING,
            Self::DeletionStuck => "DeletionStuck",
        })
    }
}
