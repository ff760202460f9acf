//! The changes to an app that are refused, because they would delete or alter what nobody meant to.

use std::collections::HashMap;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;
use tonic::Status;
use windrose_proto::v1::{Removal, ResourceName};

use crate::json::items;
use crate::parts::{AppObject, Part};
use crate::removal::{ClusterImpact, RemovedObjects};
use crate::removal_checks::check_pruning;
use crate::specs::PlacementRef;
use crate::stored::{StoredApp, manifests, split_until};
use crate::{APP_LABEL, is_part};

/// The app that a replica set is a part of.
pub fn app_of(replica_set: &DynamicObject) -> Option<&str> {
    replica_set
        .labels()
        .get(APP_LABEL)
        .map(String::as_str)
        .filter(|app| is_part(app, &replica_set.name_any()))
}

/// The names of the parts that come before this replica set. The part that has the app's name comes after all others.
pub fn earlier_parts(replica_set: &DynamicObject) -> impl Iterator<Item = &str> {
    let names = items(&replica_set.data["spec"]["dependsOn"])
        .iter()
        .filter_map(|dependency| dependency["name"].as_str());
    names.filter(|name| app_of(replica_set).is_some_and(|app| is_part(app, name)))
}

/// Refuses to roll back one part of a split app. Objects move between the parts, so their earlier revisions add up to
/// no version of the app. Going back to one would delete what has moved into that part since.
pub fn check_abort(replica_set: &DynamicObject) -> Result<(), Status> {
    match app_of(replica_set) {
        Some(app) if replica_set.name_any() != app || earlier_parts(replica_set).next().is_some() => {
            Err(Status::failed_precondition(format!(
                "the app {app} is split into parts, and no part can be rolled back alone; deploy the earlier files \
                 instead. `windrose rollout pause {app}` stops all its parts"
            )))
        }
        _ => Ok(()),
    }
}

/// Checks an undo to the revision `number`, which has this `template`, as [`check_abort`] does and for data loss.
/// Returns what the undo prunes.
pub fn check_undo(
    replica_set: &DynamicObject,
    number: i64,
    template: &Value,
    impact: &ClusterImpact,
) -> Result<Option<Removal>, Status> {
    let pruned = missing_from(template, replica_set);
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

/// What an abort to this `template` prunes.
pub fn pruned_by_abort(
    replica_set: &DynamicObject,
    template: &Value,
    impact: &ClusterImpact,
) -> Option<Removal> {
    pruning(replica_set, &missing_from(template, replica_set), impact)
}

/// The replica set's objects that an earlier `template` does not have.
fn missing_from(template: &Value, replica_set: &DynamicObject) -> RemovedObjects {
    let objects = |template| manifests(template).iter().cloned().map(AppObject::new).collect::<Vec<_>>();
    RemovedObjects::pruned(
        &objects(&replica_set.data["spec"]["manifestWorkTemplate"]),
        &objects(template),
        template,
        false,
    )
}

fn pruning(replica_set: &DynamicObject, pruned: &RemovedObjects, impact: &ClusterImpact) -> Option<Removal> {
    let rollout =
        ResourceName { namespace: replica_set.namespace().unwrap_or_default(), name: replica_set.name_any() };
    (!pruned.is_empty()).then(|| impact.pruning(rollout, pruned))
}

/// Refuses a split that would quietly drop a setting of the app.
pub(crate) fn check_split(parts: &[Part], before: &[Part], stored: &StoredApp) -> Result<(), Status> {
    let aborts = |reference: &PlacementRef| {
        reference.rollout_strategy.as_ref().is_some_and(|strategy| strategy.failure_strategy.is_some())
    };
    if parts.len() > 1 && stored.placement_references().iter().any(aborts) {
        return Err(Status::failed_precondition(
            "the app needs several parts, and they cannot be rolled back together; remove its \
             failureStrategy, or deploy it as several apps",
        ));
    }
    if parts.iter().rev().skip(1).flat_map(|part| &part.objects).any(AppObject::is_deferred_hook) {
        return Err(Status::failed_precondition(
            "the app's hooks are too large for one work; deploy it as several apps",
        ));
    }
    let mut part_of = HashMap::new();
    for part in before.iter().rev() {
        part_of.extend(part.objects.iter().map(|object| (&object.identity, part.name.as_str())));
    }
    for (index, part) in parts.iter().enumerate() {
        for AppObject { identity, manifest, .. } in &part.objects {
            let is_later = |old_part: &&&str| parts[index + 1..].iter().any(|later| later.name == **old_part);
            let Some(old_part) = part_of.get(identity).filter(is_later) else { continue };
            let Some(spec) = stored.spec_of(old_part) else { continue };
            let mut customizations = spec.overrides.iter().flatten().chain(&spec.replica_split);
            if customizations.any(|customization| is_target(&customization["target"], manifest)) {
                return Err(Status::failed_precondition(format!(
                    "{identity} would move out of the rollout {old_part} to make room, and lose its override or \
                     replica split there; deploy the app as several apps"
                )));
            }
        }
    }
    Ok(())
}

fn is_target(target: &Value, manifest: &Value) -> bool {
    let metadata = &manifest["metadata"];
    [("apiVersion", manifest), ("kind", manifest), ("namespace", metadata), ("name", metadata)]
        .into_iter()
        .all(|(field, holder)| target[field].is_null() || target[field] == holder[field])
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

    fn replica_set(name: &str, mut spec: Value) -> DynamicObject {
        spec["manifestWorkTemplate"] = template(&["Namespace", "Secret"]);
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
            let replica_set = replica_set(name, json!({"dependsOn": [{"name": needs}]}));
            assert_says(check_undo(&replica_set, number, &template(&[kind]), &impact).map(drop), expected);
        }
    }

    #[test]
    fn an_undo_lists_what_an_agent_keeps() {
        let removal =
            check_undo(&replica_set("shop", json!({})), 3, &template(&["Secret"]), &ClusterImpact::default());
        let objects = removal.unwrap().unwrap().objects;
        assert_eq!((objects.len(), objects[0].fate()), (1, ObjectFate::DeletedIfEmpty));
    }

    #[test]
    fn a_split_drops_no_setting() {
        let part =
            |name: &str, kind| Part { name: name.into(), objects: vec![AppObject::new(manifest(kind))] };
        let parts = [part("shop-0123abcd", "Namespace"), part("shop", "Secret")];
        for (spec, expected) in [
            (json!({"overrides": [{"target": {"kind": "Secret", "name": "a"}}]}), "allowed"),
            (json!({"overrides": [{"mergePatch": {}}]}), "Namespace a would move out of the rollout shop"),
            (json!({"replicaSplit": {"target": {"kind": "Namespace"}}}), "would move"),
            (
                json!({"placementRefs": [{"name": "shop", "rolloutStrategy": {"failureStrategy": "AbortAll"}}]}),
                "together",
            ),
        ] {
            let stored = StoredApp::new("shop", None, vec![replica_set("shop", spec)]).unwrap();
            assert_says(check_split(&parts, &stored.parts(), &stored), expected);
        }
    }
}
