//! A placement's two conditions.

use windrose_api::cluster::{PLACEMENT_MISCONFIGURED, PLACEMENT_SATISFIED};
use windrose_api::condition::Condition;

use crate::filter::SchedulingSnapshot;
use crate::policy::Misconfiguration;

const TOO_FEW: &str = "NotAllDecisionsScheduled";

/// `outcome` is the number of clusters selected.
pub(crate) fn for_outcome(
    snapshot: &SchedulingSnapshot,
    outcome: Result<usize, &Misconfiguration>,
) -> [Condition; 2] {
    let misconfigured = match outcome {
        Ok(_) => Condition::new(PLACEMENT_MISCONFIGURED, false, "Succeedconfigured", "The spec is valid"),
        Err(invalid) => Condition::new(PLACEMENT_MISCONFIGURED, true, "Misconfigured", invalid.to_string()),
    };
    let satisfied = match shortfall(snapshot, outcome) {
        Some((reason, message)) => Condition::new(PLACEMENT_SATISFIED, false, reason, message),
        None => {
            Condition::new(PLACEMENT_SATISFIED, true, "AllDecisionsScheduled", "All clusters are scheduled")
        }
    };
    [misconfigured, satisfied].map(|condition| condition.observed(snapshot.placement.generation))
}

/// For a placement whose PlacementDecisions the API server refuses.
pub(crate) fn write_failed(generation: i64, cause: &str) -> Condition {
    Condition::new(PLACEMENT_SATISFIED, false, TOO_FEW, cause).observed(generation)
}

fn shortfall(
    snapshot: &SchedulingSnapshot,
    outcome: Result<usize, &Misconfiguration>,
) -> Option<(&'static str, String)> {
    let SchedulingSnapshot { placement, scope, .. } = snapshot;
    let namespace = &placement.key.namespace;
    let name = &placement.key.name;
    let wanted = snapshot.policy().ok().and_then(|policy| policy.wanted);
    let advice = || format!("`windrose explain placement {name} -n {namespace}` says why");
    Some(match (outcome, wanted) {
        _ if !scope.has_bindings => (
            "NoManagedClusterSetBindings",
            format!(
                "No ManagedClusterSetBinding in the namespace {namespace} names a cluster set that exists"
            ),
        ),
        _ if scope.cluster_sets.is_empty() => (
            "NoIntersection",
            format!(
                "None of the cluster sets {} is bound to the namespace {namespace}",
                placement.spec.cluster_sets.join(", ")
            ),
        ),
        (Ok(0) | Err(_), _) if scope.check().is_ok() && !snapshot.has_candidates() => {
            let cluster_sets: Vec<_> = scope.cluster_sets.iter().map(|(name, _)| &**name).collect();
            (
                "AllManagedClusterSetsEmpty",
                format!("There is no cluster in the cluster sets {}", cluster_sets.join(", ")),
            )
        }
        (Err(invalid), _) => (TOO_FEW, format!("The last decisions stand, because of {invalid}")),
        (Ok(0), _) => ("NoManagedClusterMatched", format!("No cluster is selected; {}", advice())),
        (Ok(count), Some(wanted)) if count < wanted => {
            (TOO_FEW, format!("{count} of {wanted} clusters are selected; {}", advice()))
        }
        (Ok(_), _) => return None,
    })
}
