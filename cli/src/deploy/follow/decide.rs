//! Decides from the statuses of an app's parts whether the wait for the app is over. No I/O.

use windrose_proto::v1::{RolloutState, RolloutStatus};

use super::PartProgress;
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

/// `merged` is what [`merge`] makes of the `parts`, and `app` is how a suggested command names the app.
pub(super) fn decide(app: &str, parts: &[PartProgress], merged: &RolloutStatus) -> WaitDecision {
    let message = &merged.message;
    let unconfirmed = merged.blocked_removal.as_ref().filter(|blocked| blocked.gate.is_empty());
    match (merged.state(), unconfirmed) {
        (RolloutState::Deleting, _) => WaitDecision::Ended(DeployOutcome::Deleted, message.clone()),
        _ if parts.iter().any(PartProgress::is_overtaken) => WaitDecision::Ended(
            DeployOutcome::Overtaken,
            format!("another version has overtaken this one; see `windrose rollout history {app}`"),
        ),
        (RolloutState::Aborted, _) => WaitDecision::Ended(DeployOutcome::Aborted, message.clone()),
        _ if merged.is_rolled_out() => {
            WaitDecision::EndedIfScheduled(DeployOutcome::Complete, completion_message(merged))
        }
        (RolloutState::Failed | RolloutState::Degraded, _) => WaitDecision::EndedAfterGrace(
            DeployOutcome::Failed,
            format!(
                "it has failed: {message}\n{}, or see `windrose describe app {app}`",
                failure_hint(message)
            ),
        ),
        (RolloutState::Blocked, _) if merged.cluster_count == 0 => WaitDecision::EndedIfScheduled(
            DeployOutcome::Blocked,
            format!("it is stored, but no cluster is selected; `windrose explain placement {app}` says why"),
        ),
        (RolloutState::Blocked, _) => WaitDecision::EndedAfterGrace(
            DeployOutcome::Blocked,
            format!("it is stored, but blocked: {message}"),
        ),
        (RolloutState::Waiting, Some(blocked)) if merged.is_settled() => WaitDecision::EndedAfterGrace(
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
pub(super) fn timeout_outcome(merged: &RolloutStatus) -> DeployOutcome {
    match merged.state() {
        RolloutState::Waiting => DeployOutcome::Waiting,
        RolloutState::Paused => DeployOutcome::Paused,
        RolloutState::Blocked => DeployOutcome::Blocked,
        RolloutState::Failed | RolloutState::Degraded => DeployOutcome::Failed,
        _ => DeployOutcome::TimedOut,
    }
}

impl PartProgress {
    /// Compares revisions, since a pause or an approval raises the generation too.
    fn is_overtaken(&self) -> bool {
        let reported = self.status.as_ref().map(|status| &status.revision);
        reported.zip(self.revision.as_ref()).is_some_and(|(reported, deployed)| reported != deployed)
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

/// One status for the app: that of the part that most needs attention. Each group has the counts of the part that lags
/// most in that group.
pub(super) fn merge(parts: &[PartProgress]) -> RolloutStatus {
    let Some(all) = parts.iter().map(|part| part.status.as_ref()).collect::<Option<Vec<_>>>() else {
        return RolloutStatus {
            message: "the status service has not reported".to_owned(),
            ..Default::default()
        };
    };
    let urgency = |status: &RolloutStatus| match status.state() {
        RolloutState::Deleting | RolloutState::Aborted => 0,
        RolloutState::Failed if status.is_rolled_out() => 5,
        RolloutState::Failed | RolloutState::Degraded => 1,
        RolloutState::Blocked | RolloutState::Paused => 2,
        RolloutState::Progressing | RolloutState::Unspecified => 3,
        RolloutState::Waiting => 4,
        RolloutState::Complete => 6,
    };
    let mut merged = all.iter().copied().min_by_key(|status| urgency(status)).cloned().unwrap_or_default();
    for group in &mut merged.groups {
        let key = (group.placement.clone(), group.index);
        let others = all.iter().flat_map(|status| &status.groups);
        for other in others.filter(|other| other.placement == key.0 && other.index == key.1) {
            group.succeeded_count = group.succeeded_count.min(other.succeeded_count);
            group.progressing_count = group.progressing_count.max(other.progressing_count);
            group.failed_count = group.failed_count.max(other.failed_count);
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use windrose_proto::v1::{BlockedRemoval, GroupProgress};

    use super::super::progress_bar;
    use super::*;

    fn part(state: RolloutState, succeeded_count: i32, failed_count: i32) -> PartProgress {
        let group = GroupProgress { cluster_count: 3, succeeded_count, failed_count, ..Default::default() };
        let status = RolloutStatus {
            state: state.into(),
            cluster_count: 3,
            revision: "ours".into(),
            groups: vec![group],
            ..Default::default()
        };
        PartProgress { revision: Some("ours".into()), status: Some(status), ..PartProgress::default() }
    }

    fn with(state: RolloutState, edit: fn(&mut RolloutStatus)) -> PartProgress {
        let mut part = part(state, 3, 0);
        edit(part.status.as_mut().unwrap());
        part
    }

    #[test]
    fn an_app_is_only_as_far_as_its_slowest_part() {
        let complete = || part(RolloutState::Complete, 3, 0);
        let merged =
            merge(&[complete(), part(RolloutState::Waiting, 1, 0), part(RolloutState::Failed, 2, 1)]);
        assert_eq!(merged.state(), RolloutState::Failed);
        assert_eq!(progress_bar(&merged.groups[0], &merged.groups).text, "1/3 healthy, 1 failed");
        assert_eq!(merge(&[complete(), complete()]).state(), RolloutState::Complete);
        assert_ne!(
            merge(&[complete(), PartProgress { status: None, ..complete() }]).state(),
            RolloutState::Complete
        );
    }

    #[test]
    fn only_its_own_version_within_the_tolerated_failures_is_complete() {
        use RolloutState::{Complete, Degraded, Failed, Progressing, Waiting};
        let tolerated = || with(Failed, |status| status.revision_is_good = true);
        let blocked = with(Waiting, |status| status.blocked_removal = Some(BlockedRemoval::default()));
        for (parts, expected) in [
            (vec![with(Complete, |status| status.generation += 1)], Some(DeployOutcome::Complete)),
            (
                vec![with(Complete, |status| status.revision = "theirs".into())],
                Some(DeployOutcome::Overtaken),
            ),
            (vec![tolerated()], Some(DeployOutcome::Complete)),
            (vec![tolerated(), part(Progressing, 1, 0)], None),
            (vec![part(Failed, 2, 1)], Some(DeployOutcome::Failed)),
            (vec![with(Degraded, |status| status.revision_is_good = true)], Some(DeployOutcome::Failed)),
            (vec![blocked], Some(DeployOutcome::Blocked)),
            (vec![part(RolloutState::Blocked, 0, 0)], Some(DeployOutcome::Blocked)),
            (vec![part(Waiting, 1, 0)], None),
        ] {
            let outcome = match decide("shop", &parts, &merge(&parts)) {
                WaitDecision::Ended(outcome, _)
                | WaitDecision::EndedIfScheduled(outcome, _)
                | WaitDecision::EndedAfterGrace(outcome, _) => Some(outcome),
                WaitDecision::PausedOrWaiting | WaitDecision::InProgress => None,
            };
            assert_eq!(outcome, expected);
        }
    }
}
