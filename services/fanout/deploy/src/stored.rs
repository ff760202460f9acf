//! What earlier deploys of an app left on the hub.

use kube::ResourceExt;
use kube::api::{DynamicObject, ObjectMeta};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::Status;
use windrose_api::work::{Lifecycle, PLACEMENT_ROLLED_OUT};

use crate::json::items;
use crate::parts::{AppObject, Part};
use crate::specs::{DecisionGroup, PlacementRef, PlacementSpec, ReplicaSetSpec, RolloutStrategy};
use crate::{APP_LABEL, LEFTOVERS_ANNOTATION, SPLIT_UNTIL_ANNOTATION, TARGET_NAMESPACE_ANNOTATION};

/// An app's placement and replica sets, as they are on the hub.
#[derive(Default)]
pub(crate) struct StoredApp {
    app: String,
    placement: Option<Stored<PlacementSpec>>,
    /// Sorted so that each replica set comes after its dependencies.
    replica_sets: Vec<Stored<ReplicaSetSpec>>,
}

/// A resource as it was read, and its parsed spec.
struct Stored<Spec> {
    object: DynamicObject,
    spec: Spec,
}

impl<Spec: DeserializeOwned> Stored<Spec> {
    fn parse(kind: &str, object: DynamicObject) -> Result<Self, Status> {
        let spec = Spec::deserialize(&object.data["spec"]).map_err(|error| {
            Status::failed_precondition(format!(
                "cannot read the spec of the {kind} {}: {error}",
                object.name_any()
            ))
        })?;
        Ok(Self { object, spec })
    }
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
    pub(crate) fn new(
        app: &str,
        placement: Option<DynamicObject>,
        replica_sets: Vec<DynamicObject>,
    ) -> Result<Self, Status> {
        let placement = placement.map(|placement| Stored::parse("placement", placement)).transpose()?;
        let live =
            replica_sets.into_iter().filter(|replica_set| replica_set.metadata.deletion_timestamp.is_none());
        let mut unsorted =
            live.map(|replica_set| Stored::parse("rollout", replica_set)).collect::<Result<Vec<_>, _>>()?;
        unsorted.sort_by_key(|replica_set| replica_set.object.name_any() == app);
        let mut replica_sets = Vec::new();
        while !unsorted.is_empty() {
            let is_free = |replica_set: &Stored<ReplicaSetSpec>| {
                !unsorted.iter().any(|other| depends_on(&replica_set.spec, &other.object))
            };
            // Only an edit by hand makes a cycle.
            let next = unsorted.iter().position(is_free).unwrap_or(0);
            replica_sets.push(unsorted.remove(next));
        }
        Ok(Self { app: app.to_owned(), placement, replica_sets })
    }

    /// False for a new app.
    pub(crate) fn exists(&self) -> bool {
        !self.replica_sets.is_empty()
    }

    pub(crate) fn replica_sets(&self) -> impl Iterator<Item = &DynamicObject> {
        self.replica_sets.iter().map(|replica_set| &replica_set.object)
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
        self.replica_sets().map(part).collect()
    }

    /// Whether every selected cluster runs every part as it is stored.
    pub(crate) fn is_complete(&self) -> bool {
        self.replica_sets().all(|replica_set| {
            items(&replica_set.data["status"]["conditions"]).iter().any(|condition| {
                condition["type"] == PLACEMENT_ROLLED_OUT
                    && condition["status"] == "True"
                    && condition["observedGeneration"].as_i64() == replica_set.metadata.generation
            })
        })
    }

    /// 0 for a replica set that does not exist.
    pub(crate) fn generation_of(&self, name: &str) -> i64 {
        self.replica_set(name).and_then(|replica_set| replica_set.object.metadata.generation).unwrap_or(0)
    }

    pub(crate) fn spec_of(&self, name: &str) -> Option<&ReplicaSetSpec> {
        self.replica_set(name).map(|replica_set| &replica_set.spec)
    }

    /// The template of the part that has the app's name, as JSON. Null for a new app.
    pub(crate) fn template(&self) -> &Value {
        self.replica_set(&self.app)
            .map_or(&Value::Null, |last| &last.object.data["spec"]["manifestWorkTemplate"])
    }

    /// The `lifecycle` of the part that has the app's name.
    pub(crate) fn lifecycle(&self) -> Option<&Lifecycle> {
        self.spec_of(&self.app)?.manifest_work_template.as_ref()?.lifecycle.as_ref()
    }

    pub(crate) fn placement_generation(&self) -> i64 {
        self.placement.as_ref().and_then(|placement| placement.object.metadata.generation).unwrap_or(0)
    }

    pub(crate) fn placement_spec(&self) -> Option<&PlacementSpec> {
        self.placement.as_ref().map(|placement| &placement.spec)
    }

    pub(crate) fn target_namespace(&self) -> Option<&str> {
        self.replica_sets.last()?.object.annotations().get(TARGET_NAMESPACE_ANNOTATION).map(String::as_str)
    }

    /// For an app that is one part from now on: the number of its first revision that is the whole app.
    pub(crate) fn split_until(&self) -> Option<i64> {
        match &self.replica_sets[..] {
            [] => None,
            [only] => split_until(&only.object),
            [.., last] => items(&last.object.data["status"]["history"]).last()?["number"].as_i64(),
        }
    }

    fn replica_set(&self, name: &str) -> Option<&Stored<ReplicaSetSpec>> {
        self.replica_sets.iter().find(|replica_set| replica_set.object.name_any() == name)
    }

    /// The `placementRefs` of the last part, which apply to the whole app.
    pub(crate) fn placement_references(&self) -> &[PlacementRef] {
        self.replica_sets.last().map_or(&[], |replica_set| &replica_set.spec.placement_refs)
    }

    /// The rollout strategy of the app's own placement.
    pub(crate) fn strategy(&self) -> Option<&RolloutStrategy> {
        let own = self.placement_references().iter().find(|reference| reference.name == self.app);
        own?.rollout_strategy.as_ref()
    }

    pub(crate) fn decision_groups(&self) -> &[DecisionGroup] {
        let strategy =
            self.placement_spec().and_then(|spec| spec.decision_strategy.as_ref()?.group_strategy.as_ref());
        strategy.and_then(|strategy| strategy.decision_groups.as_deref()).unwrap_or_default()
    }
}

fn depends_on(spec: &ReplicaSetSpec, other: &DynamicObject) -> bool {
    spec.depends_on.iter().any(|dependency| dependency.name == other.name_any())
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
        let stored =
            StoredApp::new("app", None, serde_json::from_value(json!(replica_sets)).unwrap()).unwrap();
        let names: Vec<_> = stored.parts().into_iter().map(|part| part.name).collect();
        assert_eq!(names, ["x", "y", "a", "b", "app"]);
    }
}
