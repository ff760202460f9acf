//! The phase of a rollout, and how it is stored in a condition.

use std::fmt;

use super::{PLACEMENT_ROLLED_OUT, ReplicaSetStatus};
use crate::condition::Condition;

/// Where a rollout stands. The controller that drives the rollout decides it, and everyone else reads it.
///
/// The phases are ordered from the most severe. A rollout is in the first phase that applies to any part of it, and so
/// is complete only if all of it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RolloutPhase {
    /// The clusters are kept at the last good revision, and not at that of the spec.
    Aborted,
    /// Failed clusters keep the rollout from going on, or from being complete.
    Failed,
    /// The rollout cannot go on until its spec or a placement is corrected.
    Blocked,
    /// The rollout is paused by `spec.paused`.
    Paused,
    /// The rollout waits for a rollout gate, an approval or another replica set.
    Waiting,
    Progressing,
    /// Every selected cluster that is online runs the spec's revision successfully.
    Complete,
}

impl RolloutPhase {
    const ALL: [Self; 7] = [
        Self::Aborted,
        Self::Failed,
        Self::Blocked,
        Self::Paused,
        Self::Waiting,
        Self::Progressing,
        Self::Complete,
    ];

    /// The phase as a condition's reason. These are stored, and must never change.
    pub const fn reason(self) -> &'static str {
        match self {
            Self::Aborted => "Aborted",
            Self::Failed => "Failed",
            Self::Blocked => "Blocked",
            Self::Paused => "Paused",
            Self::Waiting => "Waiting",
            Self::Progressing => "Progressing",
            Self::Complete => "Complete",
        }
    }

    /// `None` for a reason that another controller has written, such as Open Cluster Management's.
    pub fn from_reason(reason: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|phase| phase.reason() == reason)
    }

    /// The condition [`PLACEMENT_ROLLED_OUT`] of a replica set in this phase.
    pub fn to_condition(self, message: impl Into<String>) -> Condition {
        Condition::new(PLACEMENT_ROLLED_OUT, self == Self::Complete, self.reason(), message)
    }

    /// The inverse of [`RolloutPhase::to_condition`]. An unknown reason says only that the rollout has not ended.
    pub fn of(condition: &Condition) -> Self {
        Self::from_reason(&condition.reason).unwrap_or(Self::Progressing)
    }
}

impl fmt::Display for RolloutPhase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason())
    }
}

impl ReplicaSetStatus {
    /// The rollout's phase with its message, if fan-out has decided it for this generation.
    pub fn phase(&self, generation: i64) -> Option<(RolloutPhase, &str)> {
        let condition = self.conditions.current(PLACEMENT_ROLLED_OUT, generation)?;
        Some((RolloutPhase::of(condition), &condition.message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_phase_is_stored_under_its_released_reason_and_reads_back() {
        let conditions = RolloutPhase::ALL.map(|phase| phase.to_condition(""));
        let stored = conditions.each_ref().map(|condition| (condition.reason.as_str(), condition.is_true()));
        assert_eq!(
            stored,
            [
                ("Aborted", false),
                ("Failed", false),
                ("Blocked", false),
                ("Paused", false),
                ("Waiting", false),
                ("Progressing", false),
                ("Complete", true)
            ]
        );
        assert_eq!(conditions.each_ref().map(RolloutPhase::of), RolloutPhase::ALL);
    }
}
