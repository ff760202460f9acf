//! The names of the fields that a manifest declares, without their values.
//!
//! They are stored on the object, so that a later manifest can remove what it no longer declares. This is the
//! part of `kubectl apply`'s last-applied annotation that a merge needs, and it reveals no Secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::lists::ListStrategy;
use super::marks::{OWNED_LABEL, WATCH_LABEL};
use crate::cluster::FIELD_MANAGER;
use crate::json;

/// The field managers of the agents that record no fields: our first release, and Open Cluster Management's.
pub(super) const AGENT_MANAGERS: [&str; 4] =
    [FIELD_MANAGER, "windrose-agent", "work", "registration-operator"];
/// The API server lists these maps without their keys, as only one manager can own them.
const ATOMIC_MAPS: [&str; 2] = ["nodeSelector", "selector"];

/// A tree of map keys and, in a list that is merged, of its items' keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct FieldSet {
    children: BTreeMap<String, FieldSet>,
    /// Another field manager is known to have written into this map.
    #[serde(skip)]
    pub(super) is_shared: bool,
}

/// The parts of an object's `managedFields` that describe one of its values.
struct ManagedFields<'a> {
    /// The entries of earlier agents and of Helm.
    predecessors: Vec<&'a Value>,
    others: Vec<&'a Value>,
}

impl FieldSet {
    pub(super) fn of(manifest: &Value, lists: ListStrategy) -> Self {
        let mut fields = Self::below("", manifest, lists);
        fields.children.retain(|key, _| !["apiVersion", "kind", "status"].contains(&key.as_str()));
        if let Some(metadata) = fields.children.get_mut("metadata") {
            metadata.children.retain(|key, _| key != "name" && key != "namespace");
        }
        fields
    }

    /// The fields that an earlier agent or a Helm release wrote, by the object's `managedFields`. They include
    /// defaults, which the server fills in again.
    pub(super) fn written_by_predecessor(live: &Value, lists: ListStrategy) -> Self {
        let mut managers = ManagedFields { predecessors: Vec::new(), others: Vec::new() };
        for entry in json::items(&live["metadata"]["managedFields"]) {
            let manager = json::text(&entry["manager"]);
            match entry["subresource"].is_null() && (manager == "helm" || AGENT_MANAGERS.contains(&manager)) {
                true => managers.predecessors.push(&entry["fieldsV1"]),
                false => managers.others.push(&entry["fieldsV1"]),
            }
        }
        let mut fields = Self::managed("", live, &managers, lists);
        fields.children.remove("status");
        if let Some(metadata) = fields.children.get_mut("metadata") {
            metadata.children.retain(|key, _| key == "labels" || key == "annotations");
            // Helm's labels and annotations stay, so that Helm can take the object back.
            let is_ownership_key = |key: &str| {
                key.starts_with("meta.helm.sh/")
                    || ["app.kubernetes.io/managed-by", WATCH_LABEL, OWNED_LABEL].contains(&key)
            };
            metadata
                .children
                .values_mut()
                .for_each(|keys| keys.children.retain(|key, _| !is_ownership_key(key)));
        }
        fields
    }

    pub(super) fn only_metadata(mut self) -> Self {
        self.children.retain(|key, _| key == "metadata");
        self
    }

    /// What is declared below a key. Empty if the key is not in the set.
    pub(super) fn child(&self, key: &str) -> &Self {
        static EMPTY: FieldSet = FieldSet { children: BTreeMap::new(), is_shared: false };
        self.children.get(key).unwrap_or(&EMPTY)
    }

    pub(super) fn contains(&self, key: &str) -> bool {
        self.children.contains_key(key)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.children.keys().map(String::as_str)
    }

    /// The fields of `map`, which is the value of the field `name`, or an item of that list.
    fn below(name: &str, map: &Value, lists: ListStrategy) -> Self {
        let child = |(key, value): (&String, &Value)| {
            let fields = match (value, lists.merge_key(name, key)) {
                (Value::Array(items), Some(merge_key)) => {
                    let fields = items.iter().map(|item| Self::below(key, item, lists));
                    merge_key.of_items(items).into_iter().zip(fields).collect()
                }
                _ => Self::below(key, value, lists),
            };
            (key.clone(), fields)
        };
        json::entries(map).filter(|(_, value)| !value.is_null()).map(child).collect()
    }

    /// Like [`Self::below`], but only the fields that the predecessors own.
    fn managed(name: &str, map: &Value, managers: &ManagedFields<'_>, lists: ListStrategy) -> Self {
        let child = |(key, value): (&String, &Value)| {
            let managers = managers.below(|fields| fields.get(format!("f:{key}")))?;
            let lists_no_keys =
                managers.predecessors.iter().all(|fields| json::entries(fields).next().is_none());
            let fields = match (value, lists.merge_key(name, key)) {
                (Value::Object(_), _) if lists_no_keys && ATOMIC_MAPS.contains(&key.as_str()) => {
                    Self::below(key, value, lists)
                }
                // The map was created empty, and others have filled it.
                (Value::Object(entries), _) if lists_no_keys && !entries.is_empty() => return None,
                (Value::Array(items), Some(merge_key)) => {
                    let owned = |(item_key, item)| {
                        let managers = managers.below(|fields| managed_item(fields, item))?;
                        Some((item_key, Self::managed(key, item, &managers, lists)))
                    };
                    merge_key.of_items(items).into_iter().zip(items).filter_map(owned).collect()
                }
                _ => Self::managed(key, value, &managers, lists),
            };
            Some((key.clone(), fields))
        };
        Self { is_shared: !managers.others.is_empty(), ..json::entries(map).filter_map(child).collect() }
    }
}

impl FromIterator<(String, FieldSet)> for FieldSet {
    fn from_iter<T: IntoIterator<Item = (String, FieldSet)>>(children: T) -> Self {
        Self { children: children.into_iter().collect(), is_shared: false }
    }
}

impl<'a> ManagedFields<'a> {
    /// Narrows to a part of the value. `None` if no predecessor owns anything in that part.
    fn below(&self, part: impl Fn(&'a Value) -> Option<&'a Value>) -> Option<Self> {
        let narrow = |all: &[&'a Value]| all.iter().copied().filter_map(&part).collect::<Vec<_>>();
        let predecessors = narrow(&self.predecessors);
        (!predecessors.is_empty()).then(|| Self { predecessors, others: narrow(&self.others) })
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
