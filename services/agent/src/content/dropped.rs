//! Finds a declared field that the API server has accepted and not stored, as it does with the fields of a
//! disabled feature gate.

use serde_json::Value;

use crate::json;

/// Their keys are not API fields, and admission webhooks edit them.
const FREE_FORM_MAPS: [&str; 7] =
    ["metadata", "data", "binaryData", "limits", "requests", "nodeSelector", "selector"];
/// The server clears these where the type of a Service, or its session affinity, gives them no meaning.
const CLEARED_WHEN_UNUSED: [&str; 2] = ["sessionAffinityConfig", "internalTrafficPolicy"];

/// The path of the first field that has a value in `declared` and is missing from `stored`.
pub(super) fn dropped_field(declared: &Value, stored: &Value) -> Option<String> {
    match (declared, stored) {
        (Value::Object(fields), Value::Object(_)) => fields.iter().find_map(|(key, value)| {
            if FREE_FORM_MAPS.contains(&key.as_str()) || CLEARED_WHEN_UNUSED.contains(&key.as_str()) {
                None
            } else if stored[key].is_null() {
                is_non_zero(key, value).then(|| format!(".{key}"))
            } else {
                dropped_field(value, &stored[key]).map(|path| format!(".{key}{path}"))
            }
        }),
        (Value::Array(declared), Value::Array(stored)) if declared.len() == stored.len() => {
            let mut items = declared.iter().zip(stored).enumerate();
            items.find_map(|(index, (declared, stored))| {
                let is_same_item = declared["name"] == stored["name"];
                dropped_field(declared, stored)
                    .filter(|_| is_same_item)
                    .map(|path| format!("[{index}]{path}"))
            })
        }
        _ => None,
    }
}

/// The server leaves out most fields that have their zero value.
fn is_non_zero(key: &str, value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag || key == "hostUsers",
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(_) => json::entries(value).any(|(key, value)| is_non_zero(key, value)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_missing_field_with_a_value_is_dropped() {
        let stored = json!({"containers": [{"name": "web", "resources": {"limits": {"memory": "1Gi"}}}]});
        let container = |fields: Value| json!({"containers": [fields]});
        for (declared, expected) in [
            (json!({"hostNetwork": false, "priority": 0, "volumes": [], "affinity": {"a": {}}}), None),
            (json!({"hostUsers": false}), Some(".hostUsers")),
            (container(json!({"name": "web", "resources": {"limits": {"cpu": 1}}})), None),
            (
                container(json!({"name": "web", "lifecycle": {"stopSignal": "SIGINT"}})),
                Some(".containers[0].lifecycle"),
            ),
            (container(json!({"name": "other", "tty": true})), None),
        ] {
            assert_eq!(dropped_field(&declared, &stored).as_deref(), expected, "{declared}");
        }
    }
}
