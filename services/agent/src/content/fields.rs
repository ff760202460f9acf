//! The names of the fields that a manifest declares, without their values.
//!
//! They are stored on the object, so that a later manifest can remove what it no longer declares. This is the
//! part of `kubectl apply`'s last-applied annotation that a merge needs, and it reveals no Secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::lists::Lists;
use crate::cluster::FIELD_MANAGER;
use crate::json;

/// The field managers of the agents that record no fields: our first release, and Open Cluster Management's.
const AGENT_MANAGERS: [&str; 4] = [FIELD_MANAGER, "work", "work-agent", "registration-operator"];
/// The API server lists these maps without their keys, as only one manager can own them.
const ATOMIC_MAPS: [&str; 2] = ["nodeSelector", "selector"];

/// A tree of map keys and, in a list that is merged, of its items' keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FieldSet(BTreeMap<String, FieldSet>);

impl FieldSet {
    pub(super) fn of(manifest: &Value, lists: Lists) -> Self {
        let mut fields = Self::below("", manifest, lists);
        fields.0.retain(|key, _| key != "apiVersion" && key != "kind");
        if let Some(metadata) = fields.0.get_mut("metadata") {
            metadata.0.retain(|key, _| key != "name" && key != "namespace");
        }
        fields
    }

    /// What an earlier agent or a Helm release wrote, by the object's `managedFields`. That includes defaults,
    /// which the server fills in again.
    pub(super) fn written_by_predecessor(live: &Value, lists: Lists) -> Self {
        let mut fields = Self::default();
        for entry in json::items(&live["metadata"]["managedFields"]) {
            let manager = json::text(&entry["manager"]);
            if entry["subresource"].is_null() && (manager == "helm" || AGENT_MANAGERS.contains(&manager)) {
                fields.add_managed("", &entry["fieldsV1"], live, lists);
            }
        }
        if let Some(metadata) = fields.0.get_mut("metadata") {
            metadata.0.retain(|key, _| key == "labels" || key == "annotations");
            // With these, the way back to Helm stays open.
            for keys in metadata.0.values_mut() {
                keys.0.retain(|key, _| {
                    !key.starts_with("meta.helm.sh/") && key != "app.kubernetes.io/managed-by"
                });
            }
        }
        fields
    }

    pub(super) fn only_metadata(mut self) -> Self {
        self.0.retain(|key, _| key == "metadata");
        self
    }

    /// What is declared below a key. Empty if the key is not in the set.
    pub(super) fn child(&self, key: &str) -> &Self {
        static EMPTY: FieldSet = FieldSet(BTreeMap::new());
        self.0.get(key).unwrap_or(&EMPTY)
    }

    pub(super) fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// `map` is the value of the field `name`, or an item of that list.
    fn below(name: &str, map: &Value, lists: Lists) -> Self {
        let child = |(key, value): (&String, &Value)| {
            let fields = match (value, lists.merge_key(name, key)) {
                (Value::Array(items), Some(merge_key)) => {
                    let fields = items.iter().map(|item| Self::below(key, item, lists));
                    Self(merge_key.of_items(items).into_iter().zip(fields).collect())
                }
                _ => Self::below(key, value, lists),
            };
            (key.clone(), fields)
        };
        Self(json::entries(map).filter(|(_, value)| !value.is_null()).map(child).collect())
    }

    /// `managed` is the part of a `fieldsV1` that describes `live`.
    fn add_managed(&mut self, name: &str, managed: &Value, live: &Value, lists: Lists) {
        for (key, managed) in json::entries(managed) {
            let Some(key) = key.strip_prefix("f:") else { continue };
            let value = &live[key];
            let lists_no_keys = json::entries(managed).next().is_none();
            match (value, lists.merge_key(name, key)) {
                (Value::Object(_), _) if lists_no_keys && ATOMIC_MAPS.contains(&key) => {
                    self.0.insert(key.to_owned(), Self::below(key, value, lists));
                }
                // It was created empty, and others have filled it.
                (Value::Object(entries), _) if lists_no_keys && !entries.is_empty() => {}
                (Value::Array(items), Some(merge_key)) => {
                    let list = self.0.entry(key.to_owned()).or_default();
                    for (item_key, item) in merge_key.of_items(items).into_iter().zip(items) {
                        if let Some(managed) = managed_item(managed, item) {
                            list.0.entry(item_key).or_default().add_managed(key, managed, item, lists);
                        }
                    }
                }
                _ => self.0.entry(key.to_owned()).or_default().add_managed(key, managed, value, lists),
            }
        }
    }
}

/// The part of a list's `fieldsV1` that describes one item. Its key is like `k:{"name":"web"}`.
fn managed_item<'a>(managed: &'a Value, item: &Value) -> Option<&'a Value> {
    let names_item = |key: &str| {
        let fields = key.strip_prefix("k:").and_then(|fields| serde_json::from_str(fields).ok());
        fields.is_some_and(|fields| json::entries(&fields).all(|(field, value)| item[field] == *value))
    };
    json::entries(managed).find(|(key, _)| names_item(key)).map(|(_, fields)| fields)
}
