//! Edits stored resources as JSON, so that fields which this version does not know survive.

use serde_json::Value;

/// Empty for anything but a list.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A copy of a stored object to edit, or an empty one, so that what someone has added to the app by other means stays.
pub(crate) fn editable(stored: &Value) -> Value {
    Value::Object(stored.as_object().cloned().unwrap_or_default())
}

/// Removes null fields, at the top level only, so that manifests stay as they are.
pub(crate) fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
