//! Rolls the manifests' conditions up into the work's.

use std::collections::BTreeMap;

use windrose_api::condition::ConditionStatus::{False, True, Unknown};
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_api::work::{APPLIED, AVAILABLE, DEGRADED, ManifestStatus, PROGRESSING};

use super::CONTESTED;
use super::rules::is_from_rule;

/// Health conditions use this reason too. Open Cluster Management's agent removes only the work conditions that have
/// it. With any other reason a stale `Degraded` would outlive a change of agent, and their hub would wait for ever.
const AGGREGATED: &str = "ConditionRulesAggregated";

pub(super) fn of(manifests: &[ManifestStatus]) -> Vec<Condition> {
    let mut by_rules = BTreeMap::<&str, Vec<&Condition>>::new();
    for condition in manifests
        .iter()
        .flat_map(|manifest| manifest.conditions.iter())
        .filter(|condition| is_from_rule(condition))
    {
        by_rules.entry(&condition.r#type).or_default().push(condition);
    }
    by_rules.remove(AVAILABLE);
    let mut ruled: BTreeMap<_, _> =
        by_rules.into_iter().map(|(name, all)| (name, of_rules(name, &all))).collect();

    let has_progress_rule = ruled.contains_key(PROGRESSING);
    let degraded = health(manifests, DEGRADED, ruled.remove(DEGRADED));
    let mut progressing = health(manifests, PROGRESSING, ruled.remove(PROGRESSING));
    // To a hub, Progressing False means success whatever Degraded says.
    if let Some(degraded) = degraded.as_ref().filter(|condition| condition.is_true() && !has_progress_rule) {
        progressing = Some(Condition::new(PROGRESSING, true, AGGREGATED, &degraded.message));
    }
    let contested = first_true(manifests, CONTESTED).filter(|_| !ruled.contains_key(CONTESTED));
    let own = [Some(applied(manifests)), Some(available(manifests)), progressing, degraded, contested];
    own.into_iter().flatten().chain(ruled.into_values()).collect()
}

pub(super) fn not_applied(cause: String) -> Condition {
    Condition::new(APPLIED, false, "AppliedManifestWorkFailed", cause)
}

fn applied(manifests: &[ManifestStatus]) -> Condition {
    let first_with = |status| {
        let mut causes = manifests.iter().filter_map(|manifest| {
            let applied = manifest.conditions.get(APPLIED).filter(|applied| applied.status == status)?;
            Some((&manifest.resource_meta, &applied.message))
        });
        let (object, cause) = causes.next()?;
        Some(and_more(&format!("{object}: {cause}"), causes.count()))
    };
    match (first_with(False), first_with(Unknown)) {
        (Some(failure), _) => not_applied(failure),
        (None, Some(wait)) => Condition::new(APPLIED, Unknown, "AppliedManifestWorkWaiting", wait),
        (None, None) => {
            Condition::new(APPLIED, true, "AppliedManifestWorkComplete", "every manifest is applied")
        }
    }
}

fn available(manifests: &[ManifestStatus]) -> Condition {
    let count = |status| {
        manifests
            .iter()
            .filter(|manifest| {
                manifest.conditions.get(AVAILABLE).is_some_and(|condition| condition.status == status)
            })
            .count()
    };
    let (status, reason, message) = match (count(False), count(Unknown), manifests.len()) {
        (_, _, 0) => (Unknown, "ResourcesStatusUnknown", "the work has no manifests".to_owned()),
        (0, 0, _) => (True, "ResourcesAvailable", "every object is available".to_owned()),
        (0, unknown, all) => {
            (Unknown, "ResourcesStatusUnknown", format!("{unknown} of {all} objects cannot be read"))
        }
        (missing, _, all) => {
            (False, "ResourcesNotAvailable", format!("{missing} of {all} objects are not available"))
        }
    };
    Condition::new(AVAILABLE, status, reason, message)
}

fn of_rules(name: &str, all: &[&Condition]) -> Condition {
    let precedence: [ConditionStatus; 3] =
        if name == PROGRESSING { [True, Unknown, False] } else { [False, Unknown, True] };
    let status =
        precedence.into_iter().find(|status| all.iter().any(|condition| condition.status == *status));
    let message = match all {
        [only] if !only.message.is_empty() => only.message.clone(),
        _ => format!("combined from {} manifests", all.len()),
    };
    Condition::new(name, status.unwrap_or(Unknown), AGGREGATED, message)
}

/// An unhealthy object that has no rule counts, whatever the rules of the others say.
fn health(manifests: &[ManifestStatus], name: &str, ruled: Option<Condition>) -> Option<Condition> {
    let healthy = || {
        let applies = manifests.iter().any(|manifest| manifest.conditions.get(name).is_some());
        let message = if name == DEGRADED { "no object is failing" } else { "every object is healthy" };
        applies.then(|| Condition::new(name, false, AGGREGATED, message))
    };
    let unhealthy =
        first_true(manifests, name).map(|condition| Condition { reason: AGGREGATED.to_owned(), ..condition });
    unhealthy.or(ruled).or_else(healthy)
}

/// The first manifest's condition that is True and that no rule set.
fn first_true(manifests: &[ManifestStatus], name: &str) -> Option<Condition> {
    let all = manifests.iter().filter_map(|manifest| manifest.conditions.get(name));
    let mut true_conditions = all.filter(|condition| condition.is_true() && !is_from_rule(condition));
    let first = true_conditions.next()?;
    Some(Condition::new(name, true, &first.reason, and_more(&first.message, true_conditions.count())))
}

fn and_more(first: &str, others: usize) -> String {
    if others == 0 { first.to_owned() } else { format!("{first} (and {others} more)") }
}
