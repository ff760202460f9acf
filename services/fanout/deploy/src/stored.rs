//! What earlier calls left on the hub.

use kube::ResourceExt;
use kube::api::{DynamicObject, ObjectMeta};
use serde_json::Value;
use tonic::Status;
use windrose_api::work::PLACEMENT_ROLLED_OUT;

use crate::json::items;
use crate::parts::{Object, Part};
use crate::{APP_LABEL, LEFTOVERS_ANNOTATION, SPLIT_UNTIL_ANNOTATION, TARGET_ANNOTATION};

#[derive(Default)]
pub(crate) struct Stored {
    app: String,
    placement: Option<DynamicObject>,
    /// Each after those that it depends on.
    sets: Vec<DynamicObject>,
}

/// Refuses to take over a resource that only has the app's name.
pub(crate) fn require_ours(app: &str, kind: &str, metadata: Option<&ObjectMeta>) -> Result<(), Status> {
    let Some(metadata) = metadata else { return Ok(()) };
    if metadata.labels.as_ref().and_then(|labels| labels.get(APP_LABEL)).is_some_and(|it| it == app) {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "the {kind} {app} exists, and is no part of an app; choose another name, or label it \
         {APP_LABEL}={app} to have it replaced"
    )))
}

impl Stored {
    pub(crate) fn new(app: &str, placement: Option<DynamicObject>, mut unsorted: Vec<DynamicObject>) -> Self {
        unsorted.retain(|set| set.metadata.deletion_timestamp.is_none());
        unsorted.sort_by_key(|set| set.name_any() == app);
        let mut sets = Vec::new();
        while !unsorted.is_empty() {
            let is_free = |set: &DynamicObject| !unsorted.iter().any(|other| depends_on(set, other));
            // Only an edit by hand makes a cycle.
            let next = unsorted.iter().position(is_free).unwrap_or(0);
            sets.push(unsorted.remove(next));
        }
        Self { app: app.to_owned(), placement, sets }
    }

    /// False for a new app.
    pub(crate) fn exists(&self) -> bool {
        !self.sets.is_empty()
    }

    pub(crate) fn sets(&self) -> &[DynamicObject] {
        &self.sets
    }

    pub(crate) fn parts(&self) -> Vec<Part> {
        let part = |set: &DynamicObject| {
            let manifests = manifests(&set.data["spec"]["manifestWorkTemplate"]);
            let leftovers = set.annotations().get(LEFTOVERS_ANNOTATION).and_then(|it| it.parse().ok());
            let wanted = manifests.len().saturating_sub(leftovers.unwrap_or(0));
            let objects = (manifests.iter().enumerate())
                .map(|(index, it)| Object { is_leftover: index >= wanted, ..Object::new(it.clone()) });
            let hooks =
                deferred_hooks(&set.data["spec"]["manifestWorkTemplate"]).iter().cloned().map(Object::new);
            Part { name: set.name_any(), objects: objects.chain(hooks).collect() }
        };
        self.sets.iter().map(part).collect()
    }

    /// Whether every selected cluster runs every part as it is stored.
    pub(crate) fn is_complete(&self) -> bool {
        self.sets.iter().all(|set| {
            items(&set.data["status"]["conditions"]).iter().any(|it| {
                it["type"] == PLACEMENT_ROLLED_OUT
                    && it["status"] == "True"
                    && it["observedGeneration"].as_i64() == set.metadata.generation
            })
        })
    }

    /// 0 for a replica set that does not exist.
    pub(crate) fn generation_of(&self, name: &str) -> i64 {
        self.set(name).and_then(|set| set.metadata.generation).unwrap_or(0)
    }

    /// Null for a replica set that does not exist.
    pub(crate) fn spec_of(&self, name: &str) -> &Value {
        self.set(name).map_or(&Value::Null, |set| &set.data["spec"])
    }

    pub(crate) fn placement_generation(&self) -> i64 {
        self.placement.as_ref().and_then(|it| it.metadata.generation).unwrap_or(0)
    }

    pub(crate) fn placement_spec(&self) -> &Value {
        self.placement.as_ref().map_or(&Value::Null, |it| &it.data["spec"])
    }

    pub(crate) fn target_namespace(&self) -> Option<&str> {
        self.sets.last()?.annotations().get(TARGET_ANNOTATION).map(String::as_str)
    }

    /// For an app that is one part from now on: the number of its first revision that is the whole app.
    pub(crate) fn split_until(&self) -> Option<i64> {
        match &self.sets[..] {
            [] => None,
            [only] => split_until(only),
            [.., last] => items(&last.data["status"]["history"]).last()?["number"].as_i64(),
        }
    }

    fn set(&self, name: &str) -> Option<&DynamicObject> {
        self.sets.iter().find(|set| set.name_any() == name)
    }

    /// Those of the last part, which hold for the whole app.
    pub(crate) fn placement_references(&self) -> &[Value] {
        self.sets.last().map_or(&[], |set| items(&set.data["spec"]["placementRefs"]))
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

fn depends_on(set: &DynamicObject, other: &DynamicObject) -> bool {
    items(&set.data["spec"]["dependsOn"]).iter().any(|it| it["name"] == other.name_any())
}

pub(crate) fn split_until(set: &DynamicObject) -> Option<i64> {
    set.annotations().get(SPLIT_UNTIL_ANNOTATION)?.parse().ok()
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
        // x and y were put before a, and the call ended before it had told b.
        let sets: [(&str, &[&str]); 5] =
            [("app", &["a", "b"]), ("b", &["a"]), ("a", &["x", "y"]), ("y", &["x"]), ("x", &[])];
        let sets = sets.map(|(name, needs)| {
            let needs: Vec<_> = needs.iter().map(|it| json!({"name": it})).collect();
            json!({"metadata": {"name": name}, "spec": {"dependsOn": needs}})
        });
        let stored = Stored::new("app", None, serde_json::from_value(json!(sets)).unwrap());
        let names: Vec<_> = stored.parts().into_iter().map(|part| part.name).collect();
        assert_eq!(names, ["x", "y", "a", "b", "app"]);
    }
}
