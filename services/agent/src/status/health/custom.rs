//! The health of any other kind, by `observedGeneration` and the conditions `Ready`, `Reconciling` and `Stalled`.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{
    HealthAssessment, ObjectHealth, cause, condition, generation, last_write, time, true_condition,
    unobserved,
};
use crate::cluster::Kind;
use crate::json;

/// How long a custom resource's controller gets to report on a change. Many never do.
const CONTROLLER_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);
const STANDARD_CONDITIONS: [&str; 3] = ["Ready", "Reconciling", "Stalled"];

pub(super) fn assess(kind: &Kind, object: &Value, now: Timestamp) -> Option<HealthAssessment> {
    let observed = observed_generation(object);
    let has_conditions = STANDARD_CONDITIONS.iter().any(|name| condition(object, name).is_some());
    if !has_conditions && (kind.is_built_in() || (observed.is_none() && !kind.has_status)) {
        return None;
    }
    let health = match observed {
        Some(observed) if observed < generation(object) => return Some(unobserved().into()),
        _ => by_conditions(object),
    };
    let awaited = controller_deadline(object, now).filter(|_| kind.has_status && observed.is_none());
    // A new object has no earlier status, so any condition is about this spec.
    let has_answered = has_conditions
        && (generation(object) == 1 || last_write(object, "status") > last_write(object, "spec"));
    Some(match awaited {
        Some(deadline) if !has_answered => {
            let health = ObjectHealth::Progressing("its controller has not reported on it yet".to_owned());
            HealthAssessment { health, expires: Some(deadline), related_query: None }
        }
        _ => health.into(),
    })
}

/// The oldest generation that the status or one of its standard conditions is about.
fn observed_generation(object: &Value) -> Option<i64> {
    let conditions = json::items(&object["status"]["conditions"]).iter();
    let standard = conditions.filter(|found| STANDARD_CONDITIONS.iter().any(|name| found["type"] == *name));
    let ready_or_holding = standard.filter(|found| found["type"] == "Ready" || found["status"] == "True");
    ready_or_holding.chain([&object["status"]]).filter_map(|part| part["observedGeneration"].as_i64()).min()
}

/// `Ready` False also describes an object on its way up. Only `Stalled` says that waiting will not help.
fn by_conditions(object: &Value) -> ObjectHealth {
    let unready = condition(object, "Ready").filter(|ready| ready["status"] != "True");
    match (true_condition(object, "Stalled"), unready, true_condition(object, "Reconciling")) {
        (Some(stalled), ..) => ObjectHealth::Degraded(format!("it is stalled: {}", cause(stalled))),
        (None, Some(ready), _) => ObjectHealth::Progressing(format!("it is not ready: {}", cause(ready))),
        (None, None, Some(busy)) => ObjectHealth::Progressing(format!("it is reconciling: {}", cause(busy))),
        (None, None, None) => ObjectHealth::Healthy,
    }
}

/// Until when to wait for the controller. `None` once that time has passed, or if the cluster's clock is so far ahead
/// of ours that the wait would be long.
fn controller_deadline(object: &Value, now: Timestamp) -> Option<Timestamp> {
    let changed = last_write(object, "spec").or_else(|| time(&object["metadata"]["creationTimestamp"]))?;
    let deadline = changed.checked_add(CONTROLLER_TIMEOUT).ok()?;
    (now < deadline && deadline.duration_since(now) <= CONTROLLER_TIMEOUT * 2).then_some(deadline)
}
