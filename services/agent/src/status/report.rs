//! Turns what was found about each manifest into the work's status.

use std::collections::HashMap;

use jiff::Timestamp;
use windrose_api::condition::{Condition, ConditionStatus, Conditions};
use windrose_api::work::{
    APPLIED, AVAILABLE, COMPLETE, DEGRADED, DELETING, ManifestStatus, ManifestWorkStatus, PROGRESSING,
    ResourceMeta, ResourceStatus, STATUS_FEEDBACK_SYNCED, StatusFeedback,
};

use super::fit::fit;
use super::health::Health;
use super::rules::is_from_rule;
use super::{CONTESTED, Observation, summary};

/// The reason of [`Applied::Deferred`].
pub(crate) const DEFERRED: &str = "AppliedManifestDeferred";

/// The state of one manifest.
pub(crate) struct Finding {
    pub(crate) meta: ResourceMeta,
    pub(crate) applied: Applied,
    pub(crate) presence: Presence,
    pub(crate) observation: Observation,
    /// A rule will say when it is complete.
    pub(crate) completes: bool,
    /// Who keeps changing what.
    pub(crate) contest: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Applied {
    Yes,
    /// It is in an earlier part of a split app. The hub must take it for applied, or the last part would never come.
    Deferred,
    /// Something else must happen first, and this says what.
    Waiting(String),
    Failed(String),
    BadIgnoreFields(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Present,
    Absent,
    /// A hook that is not running, or a Job that has finished.
    NotNeeded,
    /// It is yet to be created, as [`Applied::Deferred`] says.
    Deferred,
    Unreadable(String),
    /// The manifest names no object that the cluster could have.
    Unplaced,
}

impl Finding {
    /// A finding about a manifest whose object was not looked at.
    pub(crate) fn new(meta: &ResourceMeta, applied: Applied, presence: Presence) -> Self {
        let observation = Observation::default();
        Self { meta: meta.clone(), applied, presence, observation, completes: false, contest: None }
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.applied, Applied::Failed(_) | Applied::BadIgnoreFields(_))
    }

    /// Applied, present and healthy, by its condition rules where it has any.
    pub(crate) fn is_ready(&self) -> bool {
        let Observation { conditions, assessment, .. } = &self.observation;
        let rule = |name: &str| conditions.iter().find(|condition| condition.r#type == name);
        let is_healthy = match rule(PROGRESSING) {
            Some(progressing) => progressing.is_false(),
            None => {
                !rule(DEGRADED).is_some_and(Condition::is_true)
                    && assessment.as_ref().is_none_or(|assessment| assessment.health == Health::Healthy)
            }
        };
        let is_there = matches!(self.presence, Presence::Present | Presence::NotNeeded)
            || rule(COMPLETE).is_some_and(Condition::is_true);
        self.applied == Applied::Yes && is_there && is_healthy
    }
}

/// The last report, with its manifests found by what they are and not by where they stood.
pub(crate) struct Previous<'a> {
    status: &'a ManifestWorkStatus,
    manifests: HashMap<[&'a str; 4], &'a ManifestStatus>,
}

impl<'a> Previous<'a> {
    pub(crate) fn new(status: &'a ManifestWorkStatus) -> Self {
        let manifests = status.resource_status.manifests.iter().rev();
        Self { status, manifests: manifests.map(|it| (identity(&it.resource_meta), it)).collect() }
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

/// Equal to the previous status unless something has changed. `unpruned` is the condition `PrunePending`.
pub(crate) fn report(
    previous: &Previous<'_>,
    generation: i64,
    findings: Vec<Finding>,
    unpruned: Option<Condition>,
    now: Timestamp,
) -> ManifestWorkStatus {
    let manifests = findings.into_iter().map(|it| manifest(previous.of(&it.meta), generation, it, now));
    let mut manifests: Vec<_> = manifests.collect();
    let conditions = summary::of(&manifests).into_iter().chain(unpruned);
    let wanted = conditions.map(|condition| condition.observed(generation)).collect();
    fit(&mut manifests);
    ManifestWorkStatus {
        conditions: update(previous.status.conditions.clone(), wanted, now),
        resource_status: ResourceStatus { manifests },
        traceparent: previous.status.traceparent.clone(),
    }
}

/// The status of a work that could not be started on.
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

/// `obstacle` is what the deletion waits for.
pub(crate) fn deleting(
    previous: &ManifestWorkStatus,
    generation: i64,
    obstacle: Option<&str>,
    now: Timestamp,
) -> ManifestWorkStatus {
    let mut status = previous.clone();
    let message = obstacle.unwrap_or("the work's objects are being removed");
    status.conditions.set(Condition::new(DELETING, true, "WorkDeleting", message).observed(generation), now);
    status
}

fn manifest(
    previous: Option<&ManifestStatus>,
    generation: i64,
    finding: Finding,
    now: Timestamp,
) -> ManifestStatus {
    let Finding { meta, applied, presence, observation, completes, contest } = finding;
    let Observation { values, conditions: observed, assessment } = observation;
    let mut old = previous.map(|it| it.conditions.clone()).unwrap_or_default();

    let failed = applied != Applied::Yes;
    let mut wanted = vec![applied_condition(applied).observed(generation)];
    // The hub reads from this transition time when the generation arrived.
    old.retain(|it| it.r#type != APPLIED || it.observed_generation == Some(generation));
    if previous.is_some_and(|it| it.status_feedback.values != values) {
        old.retain(|it| it.r#type != STATUS_FEEDBACK_SYNCED);
    }
    // Of two conditions of one type the first counts, so a rule comes before what it can replace.
    let exists = presence == Presence::Present;
    for condition in observed.into_iter().filter(|it| exists || it.r#type != AVAILABLE) {
        wanted.push(if is_from_rule(&condition) { condition.observed(generation) } else { condition });
    }
    if completes && failed {
        // Or the other manifests could complete the work, and this one would never be tried again.
        let unknown = Condition::new(
            COMPLETE,
            ConditionStatus::Unknown,
            "ConditionRuleNotEvaluated",
            "it is not applied",
        );
        wanted.push(unknown.observed(generation));
    }
    let is_gone = presence == Presence::Absent;
    let has_ended = wanted.iter().any(|it| it.r#type == COMPLETE && it.is_true());
    let health = assessment.map(|assessment| assessment.health).filter(|_| has_ended || !is_gone);
    wanted.extend(
        health.into_iter().flat_map(|it| health_conditions(&meta, it)).map(|it| it.observed(generation)),
    );
    if is_gone && has_ended {
        // It has cleaned up after itself. If an earlier agent saw how it ended, that stands.
        let ending = old.iter().filter(|it| [PROGRESSING, DEGRADED].contains(&&*it.r#type));
        wanted.extend(ending.map(|it| it.clone().observed(generation)));
    }
    wanted.push(available_condition(presence));
    wanted
        .extend(contest.map(|it| Condition::new(CONTESTED, true, "RepeatedDrift", format!("{meta}: {it}"))));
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

fn applied_condition(applied: Applied) -> Condition {
    match applied {
        Applied::Yes => Condition::new(APPLIED, true, "AppliedManifestComplete", "the manifest is applied"),
        Applied::Deferred => {
            Condition::new(APPLIED, true, DEFERRED, "the manifest is applied with the app's last part")
        }
        Applied::Waiting(cause) => {
            Condition::new(APPLIED, ConditionStatus::Unknown, "AppliedManifestWaiting", cause)
        }
        Applied::Failed(cause) => Condition::new(APPLIED, false, "AppliedManifestFailed", cause),
        Applied::BadIgnoreFields(cause) => {
            Condition::new(APPLIED, false, "AppliedManifestSSAIgnoreFieldError", cause)
        }
    }
}

fn available_condition(presence: Presence) -> Condition {
    let unknown = ConditionStatus::Unknown;
    match presence {
        Presence::Present => Condition::new(AVAILABLE, true, "ResourceAvailable", "the object exists"),
        Presence::NotNeeded => {
            Condition::new(AVAILABLE, true, "ResourceAvailable", "the object is needed only while it runs")
        }
        Presence::Deferred => Condition::new(AVAILABLE, true, DEFERRED, "the object is not needed yet"),
        Presence::Absent => {
            Condition::new(AVAILABLE, false, "ResourceNotAvailable", "the object does not exist")
        }
        Presence::Unreadable(cause) => Condition::new(AVAILABLE, unknown, "FetchingResourceFailed", cause),
        Presence::Unplaced => {
            Condition::new(AVAILABLE, unknown, "IncompleteResourceMeta", "the manifest names no known object")
        }
    }
}

fn health_conditions(meta: &ResourceMeta, health: Health) -> [Condition; 2] {
    let (progressing, degraded, reason, message) = match health {
        Health::Healthy => (false, false, "ResourceHealthy", format!("{meta} is healthy")),
        Health::Progressing(cause) => (true, false, "ResourceProgressing", format!("{meta}: {cause}")),
        Health::Degraded(cause) => (true, true, "ResourceDegraded", format!("{meta}: {cause}")),
    };
    let harm = if degraded { message.as_str() } else { "" };
    [
        Condition::new(PROGRESSING, progressing, reason, &message),
        Condition::new(DEGRADED, degraded, reason, harm),
    ]
}

#[cfg(test)]
mod tests;
