//! The `ignoreFields` of a server-side apply.

use std::fmt::Write;

use md5::{Digest, Md5};
use serde_json::Value;
use windrose_api::work::{IgnoreCondition, IgnoreFields};
use windrose_expr::{jq, jsonpath, pointer};

use crate::json;

/// The manifest without the fields that are sent only at creation.
pub(super) fn strip(manifest: &Value, ignored: &[IgnoreFields]) -> Result<Value, String> {
    IgnoreFields::check_count(ignored)?;
    let mut stripped = manifest.clone();
    for fields in ignored.iter().filter(|fields| fields.condition == IgnoreCondition::OnSpokePresent) {
        for path in &fields.json_paths {
            // Open Cluster Management applies such a work all the same, and users may have one.
            if let Err(error) =
                jsonpath::RemovalPath::compile(path).and_then(|path| path.remove(&mut stripped))
            {
                tracing::warn!(path, %error, "a JSONPath in ignoreFields has no effect");
            }
        }
        for text in &fields.json_pointers {
            let pointer = pointer::Pointer::compile(text);
            pointer.map_err(|error| format!("JSON pointer {text:?}: {error}"))?.remove(&mut stripped);
        }
        for text in &fields.jq_path_expressions {
            let removed = jq::Deletion::compile(text).and_then(|deletion| deletion.remove(&mut stripped));
            removed.map_err(|error| format!("{error}, in the jq expression {text:?}"))?;
        }
    }
    Ok(stripped)
}

/// The hash that Open Cluster Management stores, so that either agent can take over from the other
/// without applying: the MD5 of the manifest as Go prints it.
pub(super) fn hash(stripped: &Value) -> String {
    let mut text = String::from("&{");
    go_format(stripped, &mut text);
    text.push('}');
    hex::encode(Md5::digest(text))
}

fn go_format(value: &Value, text: &mut String) {
    let mut list = |open: &str, items: Vec<(Option<&String>, &Value)>| {
        text.push_str(open);
        for (position, (key, item)) in items.into_iter().enumerate() {
            text.push_str(if position == 0 { "" } else { " " });
            text.extend(key.into_iter().flat_map(|key| [key, ":"]));
            go_format(item, text);
        }
        text.push(']');
    };
    match value {
        Value::Object(map) => {
            let mut entries: Vec<_> = map.iter().map(|(key, item)| (Some(key), item)).collect();
            entries.sort_by_key(|(key, _)| *key);
            list("map[", entries);
        }
        Value::Array(items) => list("[", items.iter().map(|item| (None, item)).collect()),
        Value::Null => text.push_str("<nil>"),
        Value::String(string) => text.push_str(string),
        Value::Bool(_) | Value::Number(_) => drop(write!(text, "{value}")),
    }
}

/// Puts back, with their live values, the ignored fields that our field manager still owns.
///
/// The server removes a field that its only manager stops sending. Without this, an ignored replica
/// count that no autoscaler has touched yet would fall to 1 at the second apply.
pub(super) fn keep_owned_fields(stripped: &mut Value, full: &Value, live: &Value, manager: &str) {
    let is_ours = |entry: &&Value| {
        entry["manager"] == manager && entry["operation"] == "Apply" && entry["subresource"].is_null()
    };
    if let Some(entry) = json::items(&live["metadata"]["managedFields"]).iter().find(is_ours) {
        restore(stripped, full, live, &entry["fieldsV1"]);
    }
}

/// `owned` is the part of our manager's field set that describes `live`.
fn restore(stripped: &mut Value, full: &Value, live: &Value, owned: &Value) {
    // An empty set stands for a value that is owned as a whole.
    let whole = json::entries(owned).next().is_none();
    match stripped {
        Value::Object(fields) => {
            for (key, declared) in json::entries(full) {
                let owned = if whole { Some(owned) } else { owned.get(format!("f:{key}")) };
                match (fields.get_mut(key), live.get(key), owned) {
                    (Some(field), Some(live), Some(owned)) => restore(field, declared, live, owned),
                    (None, Some(live), Some(_)) => drop(fields.insert(key.clone(), live.clone())),
                    _ => {}
                }
            }
        }
        Value::Array(items) if whole => {
            let full = json::items(full);
            let live = json::items(live);
            if items.len() == full.len() && full.len() == live.len() {
                items
                    .iter_mut()
                    .zip(full)
                    .zip(live)
                    .for_each(|((item, full), live)| restore(item, full, live, owned));
            }
        }
        Value::Array(items) => {
            for (key, owned) in json::entries(owned) {
                let Some(key) = key.strip_prefix("k:").and_then(|key| serde_json::from_str(key).ok()) else {
                    continue;
                };
                // A manifest may leave a part of the key to its default, such as a port's protocol.
                let has_key =
                    |item: &Value| json::entries(&key).all(|(k, v)| item.get(k).is_none_or(|own| own == v));
                let [declared, live] =
                    [full, live].map(|list| json::items(list).iter().find(|item| has_key(item)));
                match (items.iter_mut().find(|item| has_key(item)), declared, live) {
                    (Some(item), Some(declared), Some(live)) => restore(item, declared, live, owned),
                    (None, Some(_), Some(live)) => items.push(live.clone()),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}
