//! JSON merge patches.

use serde_json::{Map, Value};

/// The JSON merge patch that turns `old` into `new`. Outside lists, `new` must hold no null.
pub fn between(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return new.clone() };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|&(key, value)| old.get(key) != Some(value));
    let changed =
        changed.map(|(key, value)| (key.clone(), between(old.get(key).unwrap_or(&Value::Null), value)));
    removed.chain(changed).collect::<Map<_, _>>().into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn the_patch_names_only_what_differs() {
        let old = json!({"same": 1, "gone": 2, "inner": {"same": 1, "list": [1], "gone": []}});
        let new = json!({"same": 1, "inner": {"same": 1, "list": [1, null]}, "new": {"a": 1}});
        let expected = json!({"gone": null, "inner": {"list": [1, null], "gone": null}, "new": {"a": 1}});
        assert_eq!(super::between(&old, &new), expected);
    }
}
