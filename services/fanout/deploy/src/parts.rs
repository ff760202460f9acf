//! Which replica set carries which object.
//!
//! An app is a chain of parts. A cluster gets each only once it runs those before it, and the last part has
//! the app's name. Three rules keep a change from deleting what it should not:
//!
//! 1. An object stays in its part while it can, and only ever moves towards the front. So on each cluster
//!    its new part has adopted it before its old part lets go.
//! 2. No object comes after one of a later [`ApplyStage`], so no part waits for something that follows it.
//! 3. An object that leaves the app from an earlier part stays there as a leftover until the app is
//!    complete, since the old workloads may still use it.
//!
//! Only the last part runs hooks, so they stay there. An agent updates the other parts' objects after its pre hooks.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde_json::Value;
use windrose_api::hash;
use windrose_api::work::{Directives, ObjectReference};

/// The order in which kinds must be applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ApplyStage {
    /// A CRD or a Namespace, which other objects cannot be created without.
    Definition,
    /// Healthy as soon as it exists.
    Support,
    /// May need anything else in order to become healthy.
    Workload,
}

/// An object's group, kind, namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AppObjectId(pub [String; 4]);

impl AppObjectId {
    pub(crate) fn reference(&self) -> ObjectReference {
        let [group, kind, namespace, name] = self.0.clone();
        ObjectReference { group, kind, namespace, name }
    }
}

/// One manifest of an app.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AppObject {
    pub identity: AppObjectId,
    pub manifest: Value,
    pub directives: Directives,
    /// The size of the manifest as JSON, which is what the limit on a work counts.
    pub bytes: usize,
    /// The object has left the app, and stays in its part until the app's rollout is complete.
    pub is_leftover: bool,
}

/// The objects that one of an app's replica sets carries.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Part {
    pub name: String,
    /// Leftovers come last.
    pub objects: Vec<AppObject>,
}

/// How an app is split into parts.
#[derive(Debug)]
pub(crate) struct PartPlan {
    pub parts: Vec<Part>,
    /// The stored parts to delete.
    pub obsolete: Vec<String>,
    /// Planning again once the app is complete would remove something.
    pub has_leftovers: bool,
}

impl fmt::Display for AppObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self([_, kind, namespace, name]) = self;
        write!(f, "{kind} {namespace}{}{name}", if namespace.is_empty() { "" } else { "/" })
    }
}

impl AppObject {
    pub(crate) fn new(manifest: Value) -> Self {
        let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let group = text("/apiVersion").split_once('/').map_or("", |(group, _)| group);
        let identity = [group, text("/kind"), text("/metadata/namespace"), text("/metadata/name")];
        let identity = AppObjectId(identity.map(String::from));
        let bytes = manifest.to_string().len();
        Self { identity, bytes, directives: Directives::of_manifest(&manifest), manifest, is_leftover: false }
    }

    /// Whether this is a hook that must not be created on an install or an upgrade. It is stored apart from the
    /// manifests.
    pub(crate) fn is_deferred_hook(&self) -> bool {
        self.directives.hook.as_ref().is_some_and(|hook| !hook.runs_on_deploy())
    }

    /// Whether the object must stay in the app's last part, which alone runs hooks.
    fn stays_last(&self) -> bool {
        self.is_deferred_hook() || (self.directives.hook.is_some() && self.stage() != ApplyStage::Definition)
    }

    fn stage(&self) -> ApplyStage {
        let AppObjectId([group, kind, ..]) = &self.identity;
        match (group.as_str(), kind.as_str()) {
            ("apiextensions.k8s.io", _) | ("", "Namespace") => ApplyStage::Definition,
            ("rbac.authorization.k8s.io" | "scheduling.k8s.io" | "storage.k8s.io" | "node.k8s.io", _)
            | ("", "ConfigMap" | "Secret" | "Service" | "ServiceAccount" | "LimitRange" | "ResourceQuota") => {
                ApplyStage::Support
            }
            _ => ApplyStage::Workload,
        }
    }
}

impl Part {
    fn bytes(&self) -> usize {
        self.objects.iter().map(|object| object.bytes).sum()
    }
}

/// Splits the `wanted` objects into parts of at most `limit` bytes. `wanted` must not be empty, and no object may be
/// larger than `limit`. `is_complete` says that every cluster runs `stored`.
pub(crate) fn plan(
    app: &str,
    wanted: Vec<AppObject>,
    stored: &[Part],
    is_complete: bool,
    limit: usize,
) -> PartPlan {
    let positions: HashMap<_, usize> = wanted.iter().map(|object| object.identity.clone()).zip(0..).collect();
    let mut parts = keep_in_place(app, wanted, stored, is_complete);
    let were_not_empty: HashSet<_> =
        parts.iter().filter(|part| !part.objects.is_empty()).map(|part| part.name.clone()).collect();
    order_stages(&mut parts);
    split_oversized(app, &mut parts, limit);

    let is_obsolete = |part: &mut Part| {
        part.objects.is_empty() && is_complete && part.name != app && !were_not_empty.contains(&part.name)
    };
    let obsolete = parts.extract_if(.., is_obsolete).map(|part| part.name).collect();
    let has_leftovers = parts.iter().any(|part| {
        (part.objects.is_empty() && part.name != app) || part.objects.iter().any(|object| object.is_leftover)
    });
    // Whatever has moved, the same files must give the same parts again.
    for part in &mut parts {
        part.objects.sort_by_key(|object| {
            (object.is_leftover, object.stage(), positions.get(&object.identity).copied())
        });
    }
    fill_empty(&mut parts);
    PartPlan { parts, obsolete, has_leftovers }
}

/// Puts each object in the first part that has it, and new ones in the last.
fn keep_in_place(app: &str, wanted: Vec<AppObject>, stored: &[Part], is_complete: bool) -> Vec<Part> {
    let earlier: Vec<_> = stored.iter().filter(|part| part.name != app).collect();
    let names = earlier.iter().map(|part| part.name.as_str()).chain([app]);
    let mut parts: Vec<_> = names.map(|name| Part { name: name.to_owned(), objects: Vec::new() }).collect();
    let mut part_of = HashMap::new();
    for (index, part) in earlier.iter().enumerate() {
        for object in &part.objects {
            part_of.entry(&object.identity).or_insert(index);
        }
    }
    for object in wanted {
        let part_index =
            part_of.remove(&object.identity).filter(|_| !object.is_deferred_hook()).unwrap_or(earlier.len());
        parts[part_index].objects.push(object);
    }
    for unwanted in earlier.iter().flat_map(|part| &part.objects) {
        if let Some(part_index) = part_of.remove(&unwanted.identity)
            && !(unwanted.is_leftover && is_complete)
        {
            parts[part_index].objects.push(AppObject { is_leftover: true, ..unwanted.clone() });
        }
    }
    parts
}

/// Moves each object to the first part that has an object of a later [`ApplyStage`], if that part comes earlier.
fn order_stages(parts: &mut [Part]) {
    for stage in [ApplyStage::Support, ApplyStage::Definition] {
        let has_later_stage =
            |part: &Part| part.objects.iter().any(|object| !object.is_leftover && object.stage() > stage);
        let Some(first) = parts.iter().position(has_later_stage) else { continue };
        let Some((destination, later)) = parts[first..].split_first_mut() else { continue };
        for part in later {
            destination.objects.extend(part.objects.extract_if(.., |object| {
                !object.is_leftover && !object.stays_last() && object.stage() == stage
            }));
        }
    }
}

/// Moves objects out of each part that is too large, into the part before it or into a new one.
fn split_oversized(app: &str, parts: &mut Vec<Part>, limit: usize) {
    let mut index = parts.len();
    while index > 0 {
        index -= 1;
        if parts[index].bytes() <= limit {
            continue;
        }
        let mut overflow = Part { name: String::new(), objects: take_overflow(&mut parts[index], limit) };
        match parts[..index].last_mut().filter(|previous| previous.bytes() + overflow.bytes() <= limit) {
            Some(previous) => previous.objects.append(&mut overflow.objects),
            None => {
                overflow.name = new_name(app, &overflow, parts);
                parts.insert(index, overflow);
                index += 1;
            }
        }
    }
}

/// Takes the earliest stages out until a quarter of the part is free, so that it can grow for a while
/// without further moves. At least one object stays.
fn take_overflow(part: &mut Part, limit: usize) -> Vec<AppObject> {
    part.objects.sort_by_key(|object| (!object.is_leftover, object.stays_last(), object.stage()));
    let mut bytes = part.bytes();
    let mut count = 0;
    while bytes > limit / 4 * 3 && count + 1 < part.objects.len() {
        bytes -= part.objects[count].bytes;
        count += 1;
    }
    part.objects.drain(..count).collect()
}

/// The name of a new part. It is derived from the part's objects, so that two calls that race never create different
/// parts under one name.
fn new_name(app: &str, part: &Part, others: &[Part]) -> String {
    let mut seed: String = part.objects.iter().map(|object| object.identity.0.join("/") + "\n").collect();
    loop {
        seed = hash::of_bytes(seed);
        let name = format!("{app}-{}", &seed[..8]);
        if others.iter().all(|other| other.name != name) {
            return name;
        }
    }
}

/// A work cannot be empty, so an empty part that must stay gets a copy of a small object from another part.
fn fill_empty(parts: &mut [Part]) {
    for index in 0..parts.len() {
        if parts[index].objects.iter().all(AppObject::is_deferred_hook) {
            let smallest = |parts: &[Part]| {
                let objects =
                    parts.iter().flat_map(|part| &part.objects).filter(|object| !object.is_deferred_hook());
                objects.min_by_key(|object| (object.is_leftover, object.stage(), object.bytes)).cloned()
            };
            let shared = smallest(&parts[..index]).or_else(|| smallest(parts));
            parts[index].objects.extend(shared);
        }
    }
}
