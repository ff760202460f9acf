//! Takes out of a manifest what must not be sent as it is.

use serde_json::Value;

use super::marks::{OWNED_LABEL, WATCH_LABEL};
use crate::cluster::Kind;
use crate::json;

/// A manifest that was copied from a cluster has these, and they would be refused or misread.
pub(super) const SERVER_METADATA: [&str; 7] = [
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

/// Go clients write `creationTimestamp: null` into every template, and each apply of it counts as a change.
pub(super) fn drop_null_creation_times(value: &mut Value) {
    if value["metadata"].get("creationTimestamp").is_some_and(Value::is_null) {
        json::remove(value, &["metadata", "creationTimestamp"]);
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(drop_null_creation_times),
        Value::Array(items) => items.iter_mut().for_each(drop_null_creation_times),
        _ => {}
    }
}

pub(super) fn clean(body: &mut Value, kind: &Kind) {
    for field in SERVER_METADATA.into_iter().chain((!kind.namespaced).then_some("namespace")) {
        json::remove(body, &["metadata", field]);
    }
    for label in [WATCH_LABEL, OWNED_LABEL] {
        json::remove(body, &["metadata", "labels", label]);
    }
}

/// Takes out the label and annotation keys that end in a dash. As with `kubectl label`, `tier-` asks for the removal of
/// `tier`.
pub(super) fn take_removed_keys(body: &mut Value) -> Vec<(&'static str, String)> {
    let mut unwanted = Vec::new();
    for field in ["labels", "annotations"] {
        let map = body.get_mut("metadata").and_then(|metadata| metadata.get_mut(field)?.as_object_mut());
        let Some(map) = map else { continue };
        let keys: Vec<_> = map.keys().filter_map(|key| Some(key.strip_suffix('-')?.to_owned())).collect();
        map.retain(|key, _| !key.ends_with('-') && !keys.contains(key));
        unwanted.extend(keys.into_iter().map(|key| (field, key)));
    }
    unwanted
}
