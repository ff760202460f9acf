//! Whether an object has reached the state that it asks for, by the conventions of kstatus.
//!
//! This looks at the object alone. `diagnosis` adds what its pods and events say.

mod custom;
mod workloads;

use jiff::Timestamp;
use serde_json::Value;

use super::diagnosis::RelatedQuery;
use crate::cluster::Kind;
use crate::json;

/// An object's health. The text is the cause, worded to follow the object's name in a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ObjectHealth {
    Healthy,
    Progressing(String),
    Degraded(String),
}

/// An object's health, and what a reconcile needs to keep it up to date.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HealthAssessment {
    pub(crate) health: ObjectHealth,
    /// When the health changes even if the object does not.
    pub(crate) expires: Option<Timestamp>,
    /// Where to look for the cause. Only an object that is not healthy has this.
    pub(crate) related_query: Option<Box<RelatedQuery>>,
}

impl From<ObjectHealth> for HealthAssessment {
    fn from(health: ObjectHealth) -> Self {
        Self { health, expires: None, related_query: None }
    }
}

/// `None` for an object that has no notion of health. Being deleted does not count against an object that `has_ended`,
/// as it may clean up after itself.
pub(crate) fn assess(
    kind: &Kind,
    object: &Value,
    has_ended: bool,
    now: Timestamp,
) -> Option<HealthAssessment> {
    if !has_ended && !object["metadata"]["deletionTimestamp"].is_null() {
        return Some(ObjectHealth::Progressing("it is being deleted".to_owned()).into());
    }
    let mut assessment: HealthAssessment = match kind.group_kind() {
        ("apps", "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet")
        | ("", "ReplicationController")
            if count(object, "observedGeneration") < generation(object) =>
        {
            return Some(unobserved().into());
        }
        ("apps", "Deployment") => workloads::deployment(object, now),
        ("apps", "StatefulSet") => workloads::stateful_set(object).into(),
        ("apps", "DaemonSet") => workloads::daemon_set(object).into(),
        ("apps", "ReplicaSet") | ("", "ReplicationController") => workloads::replica_set(object).into(),
        ("batch", "Job") => workloads::job(object).into(),
        ("", "Pod") => workloads::pod(object).into(),
        ("", "PersistentVolumeClaim") => volume_claim(object).into(),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => crd(object).into(),
        _ => custom::assess(kind, object, now)?,
    };
    if assessment.health != ObjectHealth::Healthy {
        assessment.related_query = RelatedQuery::of(kind, object).map(Box::new);
    }
    Some(assessment)
}

fn volume_claim(object: &Value) -> ObjectHealth {
    match json::text(&object["status"]["phase"]) {
        "Bound" => ObjectHealth::Healthy,
        "Lost" => ObjectHealth::Degraded("it has lost its volume".to_owned()),
        _ => ObjectHealth::Progressing("it is not bound".to_owned()),
    }
}

fn crd(object: &Value) -> ObjectHealth {
    match condition(object, "NamesAccepted").filter(|accepted| accepted["status"] == "False") {
        Some(refused) => ObjectHealth::Degraded(format!("its names are refused: {}", cause(refused))),
        None if true_condition(object, "Established").is_some() => ObjectHealth::Healthy,
        None => ObjectHealth::Progressing("it is not established".to_owned()),
    }
}

fn unobserved() -> ObjectHealth {
    ObjectHealth::Progressing("its controller has not seen the latest change".to_owned())
}

/// Kubernetes leaves out a count that is zero.
fn count(object: &Value, field: &str) -> i64 {
    object["status"][field].as_i64().unwrap_or(0)
}

fn generation(object: &Value) -> i64 {
    object["metadata"]["generation"].as_i64().unwrap_or(0)
}

fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

/// When a field manager of the top-level `field` last wrote the object, to the second.
fn last_write(object: &Value, field: &str) -> Option<Timestamp> {
    let key = format!("f:{field}");
    let entries = json::items(&object["metadata"]["managedFields"]).iter();
    entries
        .filter(|entry| entry["fieldsV1"].get(&key).is_some())
        .filter_map(|entry| time(&entry["time"]))
        .max()
}

fn condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    json::items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == name)
}

/// The condition, if it is True.
pub(crate) fn true_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    condition(object, name).filter(|condition| condition["status"] == "True")
}

fn cause(condition: &Value) -> &str {
    let mut texts = ["message", "reason"].into_iter().map(|field| json::text(&condition[field]));
    texts.find(|text| !text.is_empty()).unwrap_or("no reason is given")
}

#[cfg(test)]
mod tests;
