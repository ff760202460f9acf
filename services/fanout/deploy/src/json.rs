//! Reads JSON whose shape is not known.

use serde_json::Value;

/// Empty for anything but a list.
pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
