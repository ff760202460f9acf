//! Builds a work's status from the result of each manifest.

use std::collections::HashMap;

use jiff::Timestamp;
use windrose_api::condition::{Condition, ConditionStatus, Conditions};
use windrose_api::work::{
    APPLIED, AVAILABLE, COMPLETE, DEGRADED, DELETING, ManifestStatus, ManifestWorkStatus, PROGRESSING,
    ResourceMeta, ResourceStatus, STATUS_FEEDBACK_SYNCED, StatusFeedback,
};

use super::health::ObjectHealth;
use super::rules::is_from_rule;
use super::truncate::truncate_to_limit;
use super::{CONTESTED, Observation, summary};

/// The result of reconciling one manifest.
pub(crate) struct ManifestResult {
    pub(crate) meta: ResourceMeta,
    pub(crate) applied: ApplyState,
    pub(crate) presence: ObjectPresence,
    pub(crate) observation: Observation,
    /// A condition rule decides when the manifest is complete.
    pub(crate) has_completion_rule: bool,
    /// Describes a drift that keeps coming back: which field, and who changes it.
    pub(crate) repeated_drift: Option<String>,
}

/// The source of a manifest's `Applied` condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ApplyState {
    Yes,
    /// Something else must happen first, and the text says what.
    Waiting(String),
    Failed(String),
    BadIgnoreFields(String),
}

/// The source of a manifest's `Available` condition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ObjectPresence {
    Present,
    Absent,
    /// A hook that is not running, or a Job that has finished.
    NotNeeded,
    Unreadable(String),
    /// The manifest names no object that the cluster could have.
    Unresolved,
}

impl ManifestResult {
    /// The result for a manifest whose object was not read.
    pub(crate) fn new(meta: &ResourceMeta, applied: ApplyState, presence: ObjectPresence) -> Self {
        let observation = Observation::default();
        Self {
            meta: meta.clone(),
            applied,
            presence,
            observation,
            has_completion_rule: false,
            repeated_drift: None,
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.applied, ApplyState::Failed(_) | ApplyState::BadIgnoreFields(_))
    }

    /// Applied, present and healthy, by its condition rules where it has any.
    pub(crate) fn is_ready(&self) -> bool {
        let Observation { conditions, assessment, .. } = &self.observation;
        let rule = |name: &str| conditions.iter().find(|condition| condition.r#type == name);
        let is_healthy = match rule(PROGRESSING) {
            Some(progressing) => progressing.is_false(),
            None => {
                !rule(DEGRADED).is_some_and(Condition::is_true)
                    && assessment.as_ref().is_none_or(|assessment| assessment.health == ObjectHealth::Healthy)
            }
        };
        let is_there = matches!(self.presence, ObjectPresence::Present | ObjectPresence::NotNeeded)
            || rule(COMPLETE).is_some_and(Condition::is_true);
        self.applied == ApplyState::Yes && is_there && is_healthy
    }
}

/// The last reported status, with its manifests indexed by group, kind, namespace and name instead of by ordinal.
pub(crate) struct PreviousStatus<'a> {
    status: &'a ManifestWorkStatus,
    manifests: HashMap<[&'a str; 4], &'a ManifestStatus>,
}

impl<'a> PreviousStatus<'a> {
    pub(crate) fn new(status: &'a ManifestWorkStatus) -> Self {
        let manifests = status.resource_status.manifests.iter().rev();
        Self {
            status,
            manifests: manifests.map(|manifest| (identity(&manifest.resource_meta), manifest)).collect(),
        }
    }

    pub(crate) fn of(&self, meta: &ResourceMeta) -> Option<&'a ManifestStatus> {
        let manifests: &HashMap<[&str; 4], &'a ManifestStatus> = &self.manifests;
        manifests.get(&identity(meta)).copied()
    }

    pub(crate) fn is_applied(&self, generation: i64) -> bool {
        self.status.conditions.current(APPLIED, generation).is_some_and(Condition::is_true)
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.status.conditions.is_true(COMPLETE)
    }
}

fn identity(meta: &ResourceMeta) -> [&str; 4] {
    [&meta.group, &meta.kind, &meta.namespace, &meta.name]
}

/// The work's new status, equal to the previous one unless something has changed. `unpruned` is the condition
/// `PrunePending`.
pub(crate) fn report(
    previous: &PreviousStatus<'_>,
    generation: i64,
    results: Vec<ManifestResult>,
    unpruned: Option<Condition>,
    now: Timestamp,
) -> ManifestWorkStatus {
    let manifests =
        results.into_iter().map(|result| manifest_status(previous.of(&result.meta), generation, result, now));
    let mut manifests: Vec<_> = manifests.collect();
    let conditions = summary::of(&manifests).into_iter().chain(unpruned);
    let wanted = conditions.map(|condition| condition.observed(generation)).collect();
    truncate_to_limit(&mut manifests);
    ManifestWorkStatus {
        conditions: update(previous.status.conditions.clone(), wanted, now),
        resource_status: ResourceStatus { manifests },
        traceparent: previous.status.traceparent.clone(),
    }
}

/// The status of a work whose reconcile failed before any manifest was applied.
pub(crate) fn failed(
    previous: &ManifestWorkStatus,
    generation: i64,
    cause: &str,
    now: Timestamp,
) -> ManifestWorkStatus {
    let mut status = previous.clone();
    status.conditions.set(summary::not_applied(cause.to_owned()).observed(generation), now);
    status
}

/// The status of a work that is being deleted. `wait_reason` is what the deletion waits for.
pub(crate) fn deleting(
    previous: &ManifestWorkStatus,
    generation: i64,
    wait_reason: Option<&str>,
    now: Timestamp,
) -> ManifestWorkStatus {
    let mut status = previous.clone();
    let message = wait_reason.unwrap_or("the work's objects are being removed");
    status.conditions.set(Condition::new(DELETING, true, "WorkDeleting", message).observed(generation), now);
    status
}

fn manifest_status(
    previous: Option<&ManifestStatus>,
    generation: i64,
    result: ManifestResult,
    now: Timestamp,
) -> ManifestStatus {
    let ManifestResult { meta, applied, presence, observation, has_completion_rule, repeated_drift } = result;
    let Observation { values, conditions: observed, assessment } = observation;
    let mut old = previous.map(|status| status.conditions.clone()).unwrap_or_default();

    let failed = applied != ApplyState::Yes;
    let mut wanted = vec![applied_condition(applied).observed(generation)];
    // The hub reads from this transition time when the generation arrived.
    old.retain(|condition| condition.r#type != APPLIED || condition.observed_generation == Some(generation));
    if previous.is_some_and(|status| status.status_feedback.values != values) {
        old.retain(|condition| condition.r#type != STATUS_FEEDBACK_SYNCED);
    }
    // Of two conditions of one type the first counts, so a rule comes before what it can replace.
    let exists = presence == ObjectPresence::Present;
    for condition in observed.into_iter().filter(|condition| exists || condition.r#type != AVAILABLE) {
        wanted.push(if is_from_rule(&condition) { condition.observed(generation) } else { condition });
    }
    if has_completion_rule && failed {
        // Without this the other manifests could complete the work, and this one would never be tried again.
        let unknown = Condition::new(
            COMPLETE,
            ConditionStatus::Unknown,
            "ConditionRuleNotEvaluated",
            "it is not applied",
        );
        wanted.push(unknown.observed(generation));
    }
    let is_gone = presence == ObjectPresence::Absent;
    let has_ended = wanted.iter().any(|condition| condition.r#type == COMPLETE && condition.is_true());
    let health = assessment.map(|assessment| assessment.health).filter(|_| has_ended || !is_gone);
    wanted.extend(
        health
            .into_iter()
            .flat_map(|health| health_conditions(&meta, health))
            .map(|condition| condition.observed(generation)),
    );
    if is_gone && has_ended {
        // The object has deleted itself after completing. If an earlier agent saw how it ended, that result stays.
        let ending = old.iter().filter(|condition| [PROGRESSING, DEGRADED].contains(&&*condition.r#type));
        wanted.extend(ending.map(|condition| condition.clone().observed(generation)));
    }
    wanted.push(available_condition(presence));
    wanted.extend(
        repeated_drift
            .map(|drift| Condition::new(CONTESTED, true, "RepeatedDrift", format!("{meta}: {drift}"))),
    );
    ManifestStatus {
        resource_meta: meta,
        conditions: update(old, wanted, now),
        status_feedback: StatusFeedback { values },
    }
}

fn update(mut conditions: Conditions, wanted: Vec<Condition>, now: Timestamp) -> Conditions {
    conditions.retain(|old| wanted.iter().any(|new| new.r#type == old.r#type));
    let mut done = Vec::new();
    for condition in wanted {
        if !done.contains(&condition.r#type) {
            done.push(condition.r#type.clone());
            conditions.set(condition, now);
        }
    }
    conditions
}

fn applied_condition(applied: ApplyState) -> Condition {
    match applied {
        ApplyState::Yes => {
            Condition::new(APPLIED, true, "AppliedManifestComplete", "the manifest is applied")
        }
        ApplyState::Waiting(cause) => {
            Condition::new(APPLIED, ConditionStatus::Unknown, "AppliedManifestWaiting", cause)
        }
        ApplyState::Failed(cause) => Condition::new(APPLIED, false, "AppliedManifestFailed", cause),
        ApplyState::BadIgnoreFields(cause) => {
            Condition::new(APPLIED, false, "AppliedManifestSSAIgnoreFieldError", cause)
        }
    }
}

fn available_condition(presence: ObjectPresence) -> Condition {
    let unknown = ConditionStatus::Unknown;
    match presence {
        ObjectPresence::Present => Condition::new(AVAILABLE, true, "ResourceAvailable", "the object exists"),
        ObjectPresence::NotNeeded => {
            Condition::new(AVAILABLE, true, "ResourceAvailable", "the object is needed only while it runs")
        }
        ObjectPresence::Absent => {
            Condition::new(AVAILABLE, false, "ResourceNotAvailable", "the object does not exist")
        }
        ObjectPresence::Unreadable(cause) => {
            Condition::new(AVAILABLE, unknown, "FetchingResourceFailed", cause)
        }
        ObjectPresence::Unresolved => {
            Condition::new(AVAILABLE, unknown, "IncompleteResourceMeta", "the manifest names no known object")
        }
    }
}

fn health_conditions(meta: &ResourceMeta, health: ObjectHealth) -> [Condition; 2] {
    let (progressing, degraded, reason, message) = match health {
        ObjectHealth::Healthy => (false, false, "ResourceHealthy", format!("{meta} is healthy")),
        ObjectHealth::Progressing(cause) => (true, false, "ResourceProgressing", format!("{meta}: {cause}")),
        ObjectHealth::Degraded(cause) => (true, true, "ResourceDegraded", format!("{meta}: {cause}")),
    };
    let degraded_message = if degraded { message.as_str() } else { "" };
    [
        Condition::new(PROGRESSING, progressing, reason, &message),
        Condition::new(DEGRADED, degraded, reason, degraded_message),
    ]
}

#[cfg(test)]
mod tests;
