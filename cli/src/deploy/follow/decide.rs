//! Decides from the status of an app's rollout whether the wait for the app is over. No I/O.

use windrose_proto::v1::{RolloutState, RolloutStatus};

use crate::deploy::report::{DeployOutcome, completion_message};

/// Whether to stop waiting for an app, and if so with which outcome and message.
#[derive(Debug, PartialEq)]
pub(super) enum WaitDecision {
    Ended(DeployOutcome, String),
    /// Ended, unless the placement is about to select other clusters.
    EndedIfScheduled(DeployOutcome, String),
    /// Like `EndedIfScheduled`, but only once the state has lasted for the grace period.
    EndedAfterGrace(DeployOutcome, String),
    /// The rollout waits for a person or a rollout gate, and its message says which.
    PausedOrWaiting,
    InProgress,
}

/// `revision` is the deployed one, and `app` is how a suggested command names the app.
pub(super) fn decide(app: &str, revision: &str, status: &RolloutStatus) -> WaitDecision {
    let message = &status.message;
    let unconfirmed = status.blocked_removal.as_ref().filter(|blocked| blocked.gate.is_empty());
    match (status.state(), unconfirmed) {
        (RolloutState::Deleting, _) => WaitDecision::Ended(DeployOutcome::Deleted, message.clone()),
        // Not by generation, which a pause or an approval raises too.
        _ if status.revision != revision => WaitDecision::Ended(
            DeployOutcome::Overtaken,
            format!("another version has overtaken this one; see `windrose rollout history {app}`"),
        ),
        (RolloutState::Aborted, _) => WaitDecision::Ended(
            DeployOutcome::Aborted,
            format!(
                "{message}\nDeploy a fix, or try this version again with `windrose rollout resume {app}`"
            ),
        ),
        _ if status.is_rolled_out() => {
            WaitDecision::EndedIfScheduled(DeployOutcome::Complete, completion_message(status))
        }
        (RolloutState::Failed | RolloutState::Degraded, _) => WaitDecision::EndedAfterGrace(
            DeployOutcome::Failed,
            format!(
                "it has failed: {message}\n{}, or see `windrose describe app {app}`",
                failure_hint(message)
            ),
        ),
        (RolloutState::Blocked, _) if status.cluster_count == 0 => WaitDecision::EndedIfScheduled(
            DeployOutcome::Blocked,
            format!("it is stored, but no cluster is selected; `windrose explain placement {app}` says why"),
        ),
        (RolloutState::Blocked, _) => WaitDecision::EndedAfterGrace(
            DeployOutcome::Blocked,
            format!("it is stored, but blocked: {message}"),
        ),
        (RolloutState::Waiting, Some(blocked)) if status.is_settled() => WaitDecision::EndedAfterGrace(
            DeployOutcome::Blocked,
            format!(
                "{}\nSelect those clusters again, or run `windrose rollout confirm {app}`",
                blocked.message
            ),
        ),
        (RolloutState::Paused | RolloutState::Waiting, _) => WaitDecision::PausedOrWaiting,
        _ => WaitDecision::InProgress,
    }
}

/// The outcome of a wait that runs out of time in this state.
pub(super) fn timeout_outcome(status: &RolloutStatus) -> DeployOutcome {
    match status.state() {
        RolloutState::Waiting => DeployOutcome::Waiting,
        RolloutState::Paused => DeployOutcome::Paused,
        RolloutState::Blocked => DeployOutcome::Blocked,
        RolloutState::Failed | RolloutState::Degraded => DeployOutcome::Failed,
        _ => DeployOutcome::TimedOut,
    }
}

/// What to try after a rollout has failed with this message.
fn failure_hint(message: &str) -> &'static str {
    if message.contains(r#": namespaces ""#) {
        "Create the namespace, deploy with --create-namespace"
    } else if message.contains(" hook ") || message.contains(": Job ") {
        "Deploy a corrected version, add --retry to run it again"
    } else {
        "Deploy a corrected version"
    }
}

#[cfg(test)]
mod tests {
    use windrose_proto::v1::BlockedRemoval;

    use super::*;

    #[test]
    fn only_its_own_version_within_the_tolerated_failures_is_complete() {
        use RolloutState::{Blocked, Complete, Degraded, Failed, Progressing, Waiting};
        let at = |state: RolloutState| RolloutStatus {
            state: state.into(),
            cluster_count: 3,
            revision: "ours".into(),
            ..Default::default()
        };
        let good = |state| RolloutStatus { revision_is_good: true, ..at(state) };
        for (status, expected) in [
            (RolloutStatus { generation: 2, ..at(Complete) }, Some(DeployOutcome::Complete)),
            (RolloutStatus { revision: "theirs".into(), ..at(Complete) }, Some(DeployOutcome::Overtaken)),
            (good(Failed), Some(DeployOutcome::Complete)),
            (at(Progressing), None),
            (at(Failed), Some(DeployOutcome::Failed)),
            (good(Degraded), Some(DeployOutcome::Failed)),
            (
                RolloutStatus { blocked_removal: Some(BlockedRemoval::default()), ..at(Waiting) },
                Some(DeployOutcome::Blocked),
            ),
            (at(Blocked), Some(DeployOutcome::Blocked)),
            (at(Waiting), None),
        ] {
            let outcome = match decide("shop", "ours", &status) {
                WaitDecision::Ended(outcome, _)
                | WaitDecision::EndedIfScheduled(outcome, _)
                | WaitDecision::EndedAfterGrace(outcome, _) => Some(outcome),
                WaitDecision::PausedOrWaiting | WaitDecision::InProgress => None,
            };
            assert_eq!(outcome, expected);
        }
    }
}
