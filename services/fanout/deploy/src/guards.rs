//! The changes to an app that are refused, because they would delete or alter what nobody meant to.

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;
use tonic::Status;
use windrose_api::work::is_part;
use windrose_app_files::AppObject;
use windrose_proto::v1::{Removal, ResourceName};

use crate::APP_LABEL;
use crate::json::items;
use crate::removal::{ClusterImpact, RemovedObjects};
use crate::removal_checks::check_pruning;
use crate::stored::{manifests, split_until};

/// The app that a replica set belongs to. `None` for a copy that only has the app's label.
pub fn app_of(replica_set: &DynamicObject) -> Option<&str> {
    replica_set
        .labels()
        .get(APP_LABEL)
        .map(String::as_str)
        .filter(|app| is_part(app, &replica_set.name_any()))
}

/// The names of the [earlier parts](is_part) that this replica set depends on, or is replacing.
pub fn earlier_parts(replica_set: &DynamicObject) -> impl Iterator<Item = &str> {
    let replaced = items(&replica_set.data["spec"]["manifestWorkTemplate"]["lifecycle"]["replacesParts"]);
    required_parts(replica_set).chain(replaced.iter().filter_map(Value::as_str))
}

fn required_parts(replica_set: &DynamicObject) -> impl Iterator<Item = &str> {
    let names = items(&replica_set.data["spec"]["dependsOn"])
        .iter()
        .filter_map(|dependency| dependency["name"].as_str());
    names.filter(|name| app_of(replica_set).is_some_and(|app| is_part(app, name)))
}

/// Refuses to roll back one part of a split app. Objects move between the parts, so their earlier revisions add up to
/// no version of the app. Going back to one would delete what has moved into that part since.
pub fn check_abort(replica_set: &DynamicObject) -> Result<(), Status> {
    match app_of(replica_set) {
        Some(app) if replica_set.name_any() != app || required_parts(replica_set).next().is_some() => {
            Err(Status::failed_precondition(format!(
                "the app {app} is split into parts, and no part can be rolled back alone; deploy the earlier files \
                 instead. `windrose rollout pause {app}` stops all its parts"
            )))
        }
        _ => Ok(()),
    }
}

/// Checks an undo to the revision `number`, as [`check_abort`] does and for data loss. Returns what the undo prunes.
/// `current` is the replica set's template and `template` that revision's, each with the objects of its bundle.
pub fn check_undo(
    replica_set: &DynamicObject,
    number: i64,
    (current, template): (&Value, &Value),
    impact: &ClusterImpact,
) -> Result<Option<Removal>, Status> {
    let pruned = missing_from(template, current);
    if let Some(app) = app_of(replica_set) {
        check_abort(replica_set)?;
        if split_until(replica_set).is_some_and(|first_whole| number < first_whole) {
            return Err(Status::failed_precondition(format!(
                "revision {number} may be only one part of the app {app}, which has been split; deploy the \
                 earlier files"
            )));
        }
        check_pruning(impact, &pruned, "deploy the earlier files with --allow-data-loss")?;
    }
    Ok(pruning(replica_set, &pruned, impact))
}

/// What an abort prunes. The templates are as for [`check_undo`].
pub fn pruned_by_abort(
    replica_set: &DynamicObject,
    (current, template): (&Value, &Value),
    impact: &ClusterImpact,
) -> Option<Removal> {
    pruning(replica_set, &missing_from(template, current), impact)
}

/// The objects of the `current` template that an earlier `template` does not have.
fn missing_from(template: &Value, current: &Value) -> RemovedObjects {
    let objects = |template| manifests(template).iter().cloned().map(AppObject::new).collect::<Vec<_>>();
    RemovedObjects::pruned(&objects(current), &objects(template), template, false)
}

fn pruning(replica_set: &DynamicObject, pruned: &RemovedObjects, impact: &ClusterImpact) -> Option<Removal> {
    let rollout =
        ResourceName { namespace: replica_set.namespace().unwrap_or_default(), name: replica_set.name_any() };
    (!pruned.is_empty()).then(|| impact.pruning(rollout, pruned))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windrose_proto::v1::ObjectFate;

    use super::*;
    use crate::SPLIT_UNTIL_ANNOTATION;

    fn manifest(kind: &str) -> Value {
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}})
    }

    fn template(kinds: &[&str]) -> Value {
        json!({"workload": {"manifests": kinds.iter().map(|kind| manifest(kind)).collect::<Vec<_>>()}})
    }

    fn current() -> Value {
        template(&["Namespace", "Secret"])
    }

    fn replica_set(name: &str, spec: &Value) -> DynamicObject {
        let annotations = json!({SPLIT_UNTIL_ANNOTATION: "3"});
        let metadata = json!({"name": name, "labels": {APP_LABEL: "shop"}, "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    #[track_caller]
    fn assert_says(outcome: Result<(), Status>, expected: &str) {
        let message = outcome.map_or_else(|status| status.message().to_owned(), |()| "allowed".to_owned());
        assert!(message.contains(expected), "{message}");
    }

    #[test]
    fn an_app_goes_back_only_as_a_whole_and_with_its_data() {
        let old = crate::ClusterNames::from(["old".to_owned()]);
        let impact = ClusterImpact { staying: old.clone(), unprotected: old, ..ClusterImpact::default() };
        for (name, needs, number, kind, expected) in [
            ("shop", "database", 3, "Namespace", "allowed"),
            ("shop", "database", 3, "Secret", "would delete Namespace a, with all the data inside, from old"),
            ("shop", "database", 2, "Namespace", "revision 2 may be only one part"),
            ("shop", "shop-0123abcd", 3, "Namespace", "is split into parts"),
            ("shop-0123abcd", "database", 3, "Namespace", "is split into parts"),
            ("shop-copy", "shop-0123abcd", 1, "Secret", "allowed"),
        ] {
            let replica_set = replica_set(name, &json!({"dependsOn": [{"name": needs}]}));
            assert_says(
                check_undo(&replica_set, number, (&current(), &template(&[kind])), &impact).map(drop),
                expected,
            );
        }
    }

    #[test]
    fn an_undo_lists_what_an_agent_keeps() {
        let removal = check_undo(
            &replica_set("shop", &json!({})),
            3,
            (&current(), &template(&["Secret"])),
            &ClusterImpact::default(),
        );
        let objects = removal.unwrap().unwrap().objects;
        assert_eq!((objects.len(), objects[0].fate()), (1, ObjectFate::DeletedIfEmpty));
    }
}
