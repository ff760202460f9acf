//! Whether a live object needs a write. No I/O.

use std::collections::BTreeMap;

use serde_json::Value;
use windrose_api::hash;

/// The hash of what was last applied. It shows that a field has been dropped, which [`covers`] cannot.
pub(crate) const HASH_ANNOTATION: &str = "windrose.dev/applied-digest";

/// `body` as it is applied: with each of `labels` that it does not set itself, and with its hash.
pub(crate) fn with_labels_and_hash(mut body: Value, labels: &BTreeMap<String, String>) -> Value {
    for (key, value) in labels {
        if body["metadata"]["labels"][key].is_null() {
            body["metadata"]["labels"][key] = value.as_str().into();
        }
    }
    body["metadata"]["annotations"][HASH_ANNOTATION] = hash::of_json(body.clone()).into();
    body
}

/// Whether `live` has every value that `desired` sets. The type is skipped, as the items of a list have none.
pub(crate) fn is_up_to_date(live: &Value, desired: &Value) -> bool {
    let mut fields = desired.as_object().into_iter().flatten();
    fields.all(|(key, value)| key == "kind" || key == "apiVersion" || covers(&live[key], value))
}

/// A subset comparison, since the API server adds defaults and omits empty values.
fn covers(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Object(fields)) => fields.iter().all(|(key, value)| covers(&live[key], value)),
        (Value::Array(live), Value::Array(desired)) => {
            live.len() == desired.len()
                && live.iter().zip(desired).all(|(live, desired)| covers(live, desired))
        }
        (Value::Null, Value::Array(desired)) => desired.is_empty(),
        (Value::Number(live), Value::Number(desired)) => live.as_f64() == desired.as_f64(),
        _ => live == desired,
    }
}

/// The paths of the fields in which two objects differ. A list counts as one field.
pub(crate) fn differences(old: &Value, new: &Value) -> Vec<String> {
    let (Value::Object(before), Value::Object(after)) = (old, new) else { return Vec::new() };
    let keys = before.keys().chain(after.keys().filter(|key| !before.contains_key(*key)));
    let paths =
        keys.filter(|&key| old[key] != new[key]).flat_map(
            |key| match &differences(&old[key], &new[key])[..] {
                [] => vec![key.clone()],
                inner => inner.iter().map(|path| format!("{key}.{path}")).collect(),
            },
        );
    paths.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_need_no_write_and_edits_do() {
        let desired = json!({"kind": "K", "spec": {"n": 1.0, "none": [], "list": [{"a": "x"}]}});
        for (live, current) in [
            (json!({"n": 1, "list": [{"a": "x", "default": 1}], "other": 1}), true),
            (json!({"n": 2, "list": [{"a": "x"}]}), false),
            (json!({"n": 1, "list": [{"a": "x"}, {}]}), false),
            (json!({"n": 1, "list": [{"a": "x"}], "none": [1]}), false),
            (json!({"n": 1}), false),
        ] {
            assert_eq!(is_up_to_date(&json!({"spec": live}), &desired), current, "{live}");
        }
    }

    #[test]
    fn a_dropped_field_needs_a_write_and_a_synced_label_replaces_none() {
        let labels = [("a".to_owned(), "synced".to_owned())].into();
        let old = with_labels_and_hash(json!({"metadata": {"labels": {"a": "own"}}, "x": 1}), &labels);
        assert_eq!(old["metadata"]["labels"]["a"], "own");
        assert!(!is_up_to_date(
            &old,
            &with_labels_and_hash(json!({"metadata": {"labels": {"a": "own"}}}), &labels)
        ));
    }
}
