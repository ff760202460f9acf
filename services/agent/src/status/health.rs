//! Whether an object has reached the state that it asks for, by the conventions of its kind.

use serde_json::Value;

use crate::cluster::Kind;
use crate::json;

/// A container that waits for one of these reasons will not start unaided.
const STUCK: [&str; 5] = [
    "CrashLoopBackOff",
    "ImagePullBackOff",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
];

/// With the cause, in words that follow the object's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Healthy,
    Progressing(String),
    Degraded(String),
}

/// `None` for an object that has no notion of health. One that `has_ended` may clean up after itself.
pub(super) fn of(kind: &Kind, object: &Value, has_ended: bool) -> Option<Health> {
    let (assess, is_observed): (fn(&Value) -> Health, bool) = match kind.pair() {
        ("apps", "Deployment") => (deployment, true),
        ("apps", "StatefulSet") => (stateful_set, true),
        ("apps", "DaemonSet") => (daemon_set, true),
        ("batch", "Job") => (job, false),
        ("", "Pod") => (pod, false),
        ("", "PersistentVolumeClaim") => (claim, false),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => (definition, false),
        _ if condition(object, "Ready").is_some() => (ready, object["status"]["observedGeneration"].is_i64()),
        _ => return None,
    };
    Some(if !has_ended && !object["metadata"]["deletionTimestamp"].is_null() {
        Health::Progressing("it is being deleted".to_owned())
    } else if is_observed && count(object, "observedGeneration") < generation(object) {
        unobserved()
    } else {
        assess(object)
    })
}

fn deployment(object: &Value) -> Health {
    let (wanted, updated) = (replicas(object), count(object, "updatedReplicas"));
    let lacking = short(updated, wanted, "replicas are updated")
        .or_else(|| short(count(object, "readyReplicas"), wanted, "replicas are ready"))
        .or_else(|| old(count(object, "replicas") - updated))
        .or_else(|| short(count(object, "availableReplicas"), wanted, "replicas are available"));
    let Some(lacking) = lacking else { return Health::Healthy };
    let overdue = condition(object, "Progressing").filter(|it| it["reason"] == "ProgressDeadlineExceeded");
    match (overdue, holding(object, "ReplicaFailure")) {
        (Some(_), Some(failure)) => Health::Degraded(format!("{lacking}: {}", cause(failure))),
        (Some(_), None) => Health::Degraded(format!("{lacking}, and its progress deadline has passed")),
        // A quota that is full during a surge is often free a moment later.
        (None, Some(failure)) => Health::Progressing(format!("{lacking}: {}", cause(failure))),
        (None, None) => Health::Progressing(lacking),
    }
}

fn stateful_set(object: &Value) -> Health {
    let (wanted, strategy) = (replicas(object), &object["spec"]["updateStrategy"]);
    let held_back = match strategy["rollingUpdate"]["partition"].as_i64() {
        _ if strategy["type"] == "OnDelete" => wanted,
        partition => partition.unwrap_or(0),
    };
    let lacking = short(count(object, "readyReplicas"), wanted, "replicas are ready")
        .or_else(|| short(count(object, "updatedReplicas"), wanted - held_back, "replicas are updated"))
        .or_else(|| old(count(object, "replicas") - wanted))
        .or_else(|| short(count(object, "availableReplicas"), wanted, "replicas are available"));
    lacking.map_or(Health::Healthy, Health::Progressing)
}

fn daemon_set(object: &Value) -> Health {
    let wanted = count(object, "desiredNumberScheduled");
    let to_update = if object["spec"]["updateStrategy"]["type"] == "OnDelete" { 0 } else { wanted };
    let lacking = short(count(object, "updatedNumberScheduled"), to_update, "pods are updated")
        .or_else(|| short(count(object, "numberReady"), wanted, "pods are ready"))
        .or_else(|| short(count(object, "numberAvailable"), wanted, "pods are available"));
    lacking.map_or(Health::Healthy, Health::Progressing)
}

fn job(object: &Value) -> Health {
    match holding(object, "Failed") {
        Some(failed) => Health::Degraded(format!("it failed: {}", cause(failed))),
        None if holding(object, "Complete").is_some() || object["spec"]["suspend"] == true => Health::Healthy,
        None => Health::Progressing("it has not finished".to_owned()),
    }
}

fn pod(object: &Value) -> Health {
    let status = &object["status"];
    let mut containers =
        ["initContainerStatuses", "containerStatuses"].iter().flat_map(|it| json::items(&status[it]));
    let stuck = containers.find_map(|container| {
        let reason = json::text(&container["state"]["waiting"]["reason"]);
        STUCK
            .contains(&reason)
            .then(|| format!("container {} is in {reason}", json::text(&container["name"])))
    });
    match (json::text(&status["phase"]), stuck) {
        ("Succeeded", _) => Health::Healthy,
        ("Failed", _) if status["reason"].is_null() => Health::Degraded("it failed".to_owned()),
        ("Failed", _) => Health::Degraded(format!("it failed: {}", cause(status))),
        (_, Some(stuck)) => Health::Degraded(stuck),
        _ if holding(object, "Ready").is_some() => Health::Healthy,
        _ => Health::Progressing(
            match condition(object, "PodScheduled").filter(|it| it["status"] == "False") {
                Some(unscheduled) => format!("it is not scheduled: {}", cause(unscheduled)),
                None => "it is not ready".to_owned(),
            },
        ),
    }
}

fn claim(object: &Value) -> Health {
    match json::text(&object["status"]["phase"]) {
        "Bound" => Health::Healthy,
        "Lost" => Health::Degraded("it has lost its volume".to_owned()),
        _ => Health::Progressing("it is not bound".to_owned()),
    }
}

fn definition(object: &Value) -> Health {
    match condition(object, "NamesAccepted").filter(|it| it["status"] == "False") {
        Some(refused) => Health::Degraded(format!("its names are refused: {}", cause(refused))),
        None if holding(object, "Established").is_some() => Health::Healthy,
        None => Health::Progressing("it is not established".to_owned()),
    }
}

/// `Ready` False also describes an object on its way up. Only `Stalled` says that waiting will not help.
fn ready(object: &Value) -> Health {
    let ready = condition(object, "Ready").unwrap_or(&Value::Null);
    if ready["observedGeneration"].as_i64().is_some_and(|seen| seen < generation(object)) {
        return unobserved();
    }
    match (holding(object, "Stalled"), holding(object, "Reconciling")) {
        (Some(stalled), _) => Health::Degraded(format!("it is stalled: {}", cause(stalled))),
        _ if ready["status"] != "True" => Health::Progressing(format!("it is not ready: {}", cause(ready))),
        (None, Some(busy)) => Health::Progressing(format!("it is reconciling: {}", cause(busy))),
        (None, None) => Health::Healthy,
    }
}

fn unobserved() -> Health {
    Health::Progressing("its controller has not seen the latest change".to_owned())
}

fn short(have: i64, wanted: i64, what: &str) -> Option<String> {
    (have < wanted).then(|| format!("{have} of {wanted} {what}"))
}

fn old(surplus: i64) -> Option<String> {
    (surplus > 0).then(|| format!("old replicas have yet to stop: {surplus}"))
}

/// Kubernetes leaves out a count that is zero.
fn count(object: &Value, field: &str) -> i64 {
    object["status"][field].as_i64().unwrap_or(0)
}

fn replicas(object: &Value) -> i64 {
    object["spec"]["replicas"].as_i64().unwrap_or(1)
}

fn generation(object: &Value) -> i64 {
    object["metadata"]["generation"].as_i64().unwrap_or(0)
}

fn condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    json::items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == name)
}

/// The condition, if it is True.
pub(super) fn holding<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    condition(object, name).filter(|condition| condition["status"] == "True")
}

fn cause(condition: &Value) -> &str {
    let mut texts = ["message", "reason"].into_iter().map(|field| json::text(&condition[field]));
    texts.find(|text| !text.is_empty()).unwrap_or("no reason is given")
}

#[cfg(test)]
mod tests;
