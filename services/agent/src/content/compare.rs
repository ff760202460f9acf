//! Compares the fields that a manifest declares, and no others.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

use crate::json;

/// A hash of the values that an object has in the declared fields. It is never stored.
///
/// The server and its webhooks rewrite values ("0.5" becomes "500m"), so an object is compared with
/// the fingerprint of our last write, not with the manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fingerprint(u64);

impl Fingerprint {
    pub(super) fn new(declared: &Value, live: &Value, extra: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        hash_declared(declared, live, &mut hasher);
        extra.hash(&mut hasher);
        Self(hasher.finish())
    }
}

fn hash_declared(declared: &Value, live: &Value, hasher: &mut DefaultHasher) {
    match (declared, live) {
        (Value::Null, _) => {}
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().for_each(|(key, field)| hash_declared(field, &live[key], hasher));
        }
        (Value::Array(declared), Value::Array(live)) if declared.len() == live.len() => {
            declared.iter().zip(live).for_each(|(declared, live)| hash_declared(declared, live, hasher));
        }
        // With items added or removed, positions no longer say which item is which.
        _ => live.hash(hasher),
    }
}

/// The keys that lead to the first declared value that `live` lacks, as far as the first list.
pub(super) fn difference<'a>(declared: &'a Value, live: &Value) -> Option<Vec<&'a str>> {
    let same = match declared {
        Value::Null => true,
        // An empty map, such as `emptyDir: {}`, only has to exist.
        Value::Object(fields) if fields.is_empty() => live.is_object(),
        Value::Object(fields) => {
            return fields.iter().find_map(|(key, field)| {
                let mut path = difference(field, &live[key])?;
                path.insert(0, key);
                Some(path)
            });
        }
        Value::Array(declared) => {
            let live = json::items(live);
            declared.len() == live.len() && declared.iter().zip(live).all(|(a, b)| difference(a, b).is_none())
        }
        scalar => scalar == live,
    };
    (!same).then(Vec::new)
}

/// Writes the declared values into `live`. Maps keep their other keys, and so do the items of a list that
/// has the declared names in order. Other lists are replaced.
pub(super) fn overlay(live: &mut Value, declared: &Value) {
    match (live, declared) {
        (_, Value::Null) => {}
        (Value::Object(live), Value::Object(fields)) => {
            for (key, field) in fields.iter().filter(|(_, field)| !field.is_null()) {
                overlay(live.entry(key).or_insert(Value::Null), field);
            }
        }
        (Value::Array(live), Value::Array(items)) if have_same_names(live, items) => {
            live.iter_mut().zip(items).for_each(|(live, item)| overlay(live, item));
        }
        (live, _) => *live = declared.clone(),
    }
}

fn have_same_names(a: &[Value], b: &[Value]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a["name"].is_string() && a["name"] == b["name"])
}

/// The field manager, other than `ours`, that last wrote the field at `path`.
pub(super) fn manager_of<'a>(live: &'a Value, path: &[&str], ours: &str) -> Option<&'a str> {
    let owns = |entry: &&Value| {
        entry["manager"] != ours
            && path
                .iter()
                .try_fold(&entry["fieldsV1"], |fields, key| fields.get(format!("f:{key}")))
                .is_some()
    };
    let owners = json::items(&live["metadata"]["managedFields"]).iter().filter(owns);
    owners.max_by_key(|entry| json::text(&entry["time"]))?["manager"].as_str()
}
