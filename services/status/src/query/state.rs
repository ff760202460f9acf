//! A rollout's state in the gRPC API: the phase that fanout has decided, with what only this service knows.

use windrose_api::work::RolloutPhase;
use windrose_hub_cache::{CachedReplicaSet, Targets};
use windrose_proto::v1::{RolloutState, RolloutStatus};

/// The state and its message. `counts` are the counts that the response shows beside them.
pub(super) fn rollout_state<'a>(
    replica_set: &'a CachedReplicaSet,
    targets: &Targets,
    counts: &RolloutStatus,
) -> (RolloutState, &'a str) {
    if replica_set.terminating {
        return (RolloutState::Deleting, "the rollout is being deleted");
    }
    let Some((phase, message)) = replica_set.status.phase(replica_set.generation) else {
        return (RolloutState::Progressing, "waiting for the fanout service to observe this generation");
    };
    let state = match phase {
        RolloutPhase::Complete if contradicts_completion(targets, counts) => {
            return (RolloutState::Progressing, "waiting for the fanout service to see a change");
        }
        RolloutPhase::Complete => RolloutState::Complete,
        // An automatic abort is pending. A client that waits for the rollout should see the abort, and not give up
        // before it.
        RolloutPhase::Failed if replica_set.status.failing_since.is_some() => RolloutState::Progressing,
        RolloutPhase::Failed => RolloutState::Failed,
        RolloutPhase::Aborted => RolloutState::Aborted,
        RolloutPhase::Blocked => RolloutState::Blocked,
        RolloutPhase::Paused => RolloutState::Paused,
        RolloutPhase::Waiting => RolloutState::Waiting,
        RolloutPhase::Progressing => RolloutState::Progressing,
    };
    (state, message)
}

/// Whether this service has seen a change that fanout has not, or the reverse. A response must not say Complete beside
/// counts that deny it.
fn contradicts_completion(targets: &Targets, counts: &RolloutStatus) -> bool {
    counts.succeeded_count == 0
        || counts.succeeded_count + counts.offline_count != counts.cluster_count
        || !targets.is_consistent()
}
