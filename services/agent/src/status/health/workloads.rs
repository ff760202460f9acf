//! The health of the kinds that run pods, once their controller has seen the latest change.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{HealthAssessment, ObjectHealth, cause, condition, count, last_write, time, true_condition};
use crate::json;

pub(super) fn deployment(object: &Value, now: Timestamp) -> HealthAssessment {
    let wanted = replicas(object);
    let updated = count(object, "updatedReplicas");
    let lacking = shortfall(updated, wanted, "replicas are updated")
        .or_else(|| shortfall(count(object, "readyReplicas"), wanted, "replicas are ready"))
        .or_else(|| old_replicas(count(object, "replicas") - updated))
        .or_else(|| shortfall(count(object, "availableReplicas"), wanted, "replicas are available"));
    let Some(lacking) = lacking else { return ObjectHealth::Healthy.into() };
    if object["spec"]["paused"] == true {
        return ObjectHealth::Progressing(format!("it is paused, and {lacking}")).into();
    }
    let deadline = missed_deadline(object);
    let is_overdue = deadline.is_some_and(|deadline| deadline <= now);
    let health = match (is_overdue, true_condition(object, "ReplicaFailure")) {
        (true, Some(failure)) => ObjectHealth::Degraded(format!("{lacking}: {}", cause(failure))),
        (true, None) => ObjectHealth::Degraded(format!("{lacking}, and its progress deadline has passed")),
        // A quota that is full during a surge is often free a moment later.
        (false, Some(failure)) => ObjectHealth::Progressing(format!("{lacking}: {}", cause(failure))),
        (false, None) => ObjectHealth::Progressing(lacking),
    };
    HealthAssessment { health, expires: deadline.filter(|_| !is_overdue), related_query: None }
}

/// From when the Deployment's `ProgressDeadlineExceeded` counts, if it has one.
///
/// After a rollback the controller leaves that condition as it is until something progresses. A condition from before
/// the last change is about the previous version, so the new version gets a deadline of its own.
fn missed_deadline(object: &Value) -> Option<Timestamp> {
    let missed =
        condition(object, "Progressing").filter(|found| found["reason"] == "ProgressDeadlineExceeded")?;
    match (time(&missed["lastUpdateTime"]), last_write(object, "spec")) {
        (Some(noticed), Some(changed)) if noticed <= changed => {
            let allowed = object["spec"]["progressDeadlineSeconds"].as_i64().unwrap_or(600);
            changed.checked_add(SignedDuration::from_secs(allowed.saturating_add(1))).ok()
        }
        _ => Some(Timestamp::UNIX_EPOCH),
    }
}

pub(super) fn stateful_set(object: &Value) -> ObjectHealth {
    let wanted = replicas(object);
    let strategy = &object["spec"]["updateStrategy"];
    let below_partition = match strategy["rollingUpdate"]["partition"].as_i64() {
        _ if strategy["type"] == "OnDelete" => wanted,
        partition => partition.unwrap_or(0),
    };
    let lacking = shortfall(count(object, "readyReplicas"), wanted, "replicas are ready")
        .or_else(|| {
            shortfall(count(object, "updatedReplicas"), wanted - below_partition, "replicas are updated")
        })
        .or_else(|| old_replicas(count(object, "replicas") - wanted))
        .or_else(|| shortfall(count(object, "availableReplicas"), wanted, "replicas are available"));
    lacking.map_or(ObjectHealth::Healthy, ObjectHealth::Progressing)
}

pub(super) fn daemon_set(object: &Value) -> ObjectHealth {
    let wanted = count(object, "desiredNumberScheduled");
    let to_update = if object["spec"]["updateStrategy"]["type"] == "OnDelete" { 0 } else { wanted };
    let lacking = shortfall(count(object, "updatedNumberScheduled"), to_update, "pods are updated")
        .or_else(|| shortfall(count(object, "numberReady"), wanted, "pods are ready"))
        .or_else(|| shortfall(count(object, "numberAvailable"), wanted, "pods are available"));
    lacking.map_or(ObjectHealth::Healthy, ObjectHealth::Progressing)
}

pub(super) fn replica_set(object: &Value) -> ObjectHealth {
    let wanted = replicas(object);
    let lacking = shortfall(count(object, "readyReplicas"), wanted, "replicas are ready")
        .or_else(|| old_replicas(count(object, "replicas") - wanted))
        .or_else(|| shortfall(count(object, "availableReplicas"), wanted, "replicas are available"));
    lacking.map_or(ObjectHealth::Healthy, ObjectHealth::Progressing)
}

pub(super) fn job(object: &Value) -> ObjectHealth {
    match true_condition(object, "Failed") {
        Some(failed) => ObjectHealth::Degraded(format!("it failed: {}", cause(failed))),
        None if true_condition(object, "Complete").is_some() || object["spec"]["suspend"] == true => {
            ObjectHealth::Healthy
        }
        None => ObjectHealth::Progressing("it has not finished".to_owned()),
    }
}

pub(super) fn pod(object: &Value) -> ObjectHealth {
    let status = &object["status"];
    match json::text(&status["phase"]) {
        "Succeeded" => ObjectHealth::Healthy,
        "Failed" if status["reason"].is_null() => ObjectHealth::Degraded("it failed".to_owned()),
        "Failed" => ObjectHealth::Degraded(format!("it failed: {}", cause(status))),
        _ if true_condition(object, "Ready").is_some() => ObjectHealth::Healthy,
        _ => ObjectHealth::Progressing("it is not ready".to_owned()),
    }
}

fn replicas(object: &Value) -> i64 {
    object["spec"]["replicas"].as_i64().unwrap_or(1)
}

fn shortfall(have: i64, wanted: i64, what: &str) -> Option<String> {
    (have < wanted).then(|| format!("{have} of {wanted} {what}"))
}

fn old_replicas(surplus: i64) -> Option<String> {
    (surplus > 0).then(|| format!("old replicas have yet to stop: {surplus}"))
}
