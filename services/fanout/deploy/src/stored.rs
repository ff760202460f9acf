//! What earlier deploys of an app left on the hub.

use kube::ResourceExt;
use kube::api::{DynamicObject, ObjectMeta};
use serde_json::Value;
use tonic::Status;
use windrose_api::work::PLACEMENT_ROLLED_OUT;

use crate::json::items;
use crate::parts::{AppObject, Part};
use crate::{APP_LABEL, LEFTOVERS_ANNOTATION, SPLIT_UNTIL_ANNOTATION, TARGET_NAMESPACE_ANNOTATION};

/// An app's placement and replica sets, as they are on the hub.
#[derive(Default)]
pub(crate) struct StoredApp {
    app: String,
    placement: Option<DynamicObject>,
    /// Sorted so that each replica set comes after its dependencies.
    replica_sets: Vec<DynamicObject>,
}

/// Refuses to take over a resource that only has the app's name.
pub(crate) fn require_ours(app: &str, kind: &str, metadata: Option<&ObjectMeta>) -> Result<(), Status> {
    let Some(metadata) = metadata else { return Ok(()) };
    if metadata.labels.as_ref().and_then(|labels| labels.get(APP_LABEL)).is_some_and(|owner| owner == app) {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "the {kind} {app} exists, and is no part of an app; choose another name, or label it \
         {APP_LABEL}={app} to have it replaced"
    )))
}

impl StoredApp {
    pub(crate) fn new(app: &str, placement: Option<DynamicObject>, mut unsorted: Vec<DynamicObject>) -> Self {
        unsorted.retain(|replica_set| replica_set.metadata.deletion_timestamp.is_none());
        unsorted.sort_by_key(|replica_set| replica_set.name_any() == app);
        let mut replica_sets = Vec::new();
        while !unsorted.is_empty() {
            let is_free =
                |replica_set: &DynamicObject| !unsorted.iter().any(|other| depends_on(replica_set, other));
            // Only an edit by hand makes a cycle.
            let next = unsorted.iter().position(is_free).unwrap_or(0);
            replica_sets.push(unsorted.remove(next));
        }
        Self { app: app.to_owned(), placement, replica_sets }
    }

    /// False for a new app.
    pub(crate) fn exists(&self) -> bool {
        !self.replica_sets.is_empty()
    }

    pub(crate) fn replica_sets(&self) -> &[DynamicObject] {
        &self.replica_sets
    }

    pub(crate) fn parts(&self) -> Vec<Part> {
        let part = |replica_set: &DynamicObject| {
            let manifests = manifests(&replica_set.data["spec"]["manifestWorkTemplate"]);
            let leftovers =
                replica_set.annotations().get(LEFTOVERS_ANNOTATION).and_then(|count| count.parse().ok());
            let wanted = manifests.len().saturating_sub(leftovers.unwrap_or(0));
            let objects = (manifests.iter().enumerate()).map(|(index, manifest)| AppObject {
                is_leftover: index >= wanted,
                ..AppObject::new(manifest.clone())
            });
            let hooks = deferred_hooks(&replica_set.data["spec"]["manifestWorkTemplate"])
                .iter()
                .cloned()
                .map(AppObject::new);
            Part { name: replica_set.name_any(), objects: objects.chain(hooks).collect() }
        };
        self.replica_sets.iter().map(part).collect()
    }

    /// Whether every selected cluster runs every part as it is stored.
    pub(crate) fn is_complete(&self) -> bool {
        self.replica_sets.iter().all(|replica_set| {
            items(&replica_set.data["status"]["conditions"]).iter().any(|condition| {
                condition["type"] == PLACEMENT_ROLLED_OUT
                    && condition["status"] == "True"
                    && condition["observedGeneration"].as_i64() == replica_set.metadata.generation
            })
        })
    }

    /// 0 for a replica set that does not exist.
    pub(crate) fn generation_of(&self, name: &str) -> i64 {
        self.replica_set(name).and_then(|replica_set| replica_set.metadata.generation).unwrap_or(0)
    }

    /// Null for a replica set that does not exist.
    pub(crate) fn spec_of(&self, name: &str) -> &Value {
        self.replica_set(name).map_or(&Value::Null, |replica_set| &replica_set.data["spec"])
    }

    pub(crate) fn placement_generation(&self) -> i64 {
        self.placement.as_ref().and_then(|placement| placement.metadata.generation).unwrap_or(0)
    }

    pub(crate) fn placement_spec(&self) -> &Value {
        self.placement.as_ref().map_or(&Value::Null, |placement| &placement.data["spec"])
    }

    pub(crate) fn target_namespace(&self) -> Option<&str> {
        self.replica_sets.last()?.annotations().get(TARGET_NAMESPACE_ANNOTATION).map(String::as_str)
    }

    /// For an app that is one part from now on: the number of its first revision that is the whole app.
    pub(crate) fn split_until(&self) -> Option<i64> {
        match &self.replica_sets[..] {
            [] => None,
            [only] => split_until(only),
            [.., last] => items(&last.data["status"]["history"]).last()?["number"].as_i64(),
        }
    }

    fn replica_set(&self, name: &str) -> Option<&DynamicObject> {
        self.replica_sets.iter().find(|replica_set| replica_set.name_any() == name)
    }

    /// The `placementRefs` of the last part, which apply to the whole app.
    pub(crate) fn placement_references(&self) -> &[Value] {
        self.replica_sets.last().map_or(&[], |replica_set| items(&replica_set.data["spec"]["placementRefs"]))
    }

    /// The rollout strategy of the app's own placement, or null.
    pub(crate) fn strategy(&self) -> Value {
        let own = self.placement_references().iter().find(|reference| reference["name"] == *self.app);
        own.map_or(Value::Null, |reference| reference["rolloutStrategy"].clone())
    }

    pub(crate) fn decision_groups(&self) -> &[Value] {
        items(&self.placement_spec()["decisionStrategy"]["groupStrategy"]["decisionGroups"])
    }
}

fn depends_on(replica_set: &DynamicObject, other: &DynamicObject) -> bool {
    items(&replica_set.data["spec"]["dependsOn"])
        .iter()
        .any(|dependency| dependency["name"] == other.name_any())
}

pub(crate) fn split_until(replica_set: &DynamicObject) -> Option<i64> {
    replica_set.annotations().get(SPLIT_UNTIL_ANNOTATION)?.parse().ok()
}

pub(crate) fn manifests(template: &Value) -> &[Value] {
    items(&template["workload"]["manifests"])
}

pub(crate) fn deferred_hooks(template: &Value) -> &[Value] {
    items(&template["lifecycle"]["hooks"])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_parts_keep_their_order_after_a_call_that_was_cut_short() {
        // x and y were put before a, and the call ended before it had updated b.
        let replica_sets: [(&str, &[&str]); 5] =
            [("app", &["a", "b"]), ("b", &["a"]), ("a", &["x", "y"]), ("y", &["x"]), ("x", &[])];
        let replica_sets = replica_sets.map(|(name, needs)| {
            let needs: Vec<_> = needs.iter().map(|dependency| json!({"name": dependency})).collect();
            json!({"metadata": {"name": name}, "spec": {"dependsOn": needs}})
        });
        let stored = StoredApp::new("app", None, serde_json::from_value(json!(replica_sets)).unwrap());
        let names: Vec<_> = stored.parts().into_iter().map(|part| part.name).collect();
        assert_eq!(names, ["x", "y", "a", "b", "app"]);
    }
}
