//! Whether a commit may replace a template's objects. No I/O.

use std::collections::HashSet;

use serde_json::{Value, json};
use windrose_api::message::truncated_list;
use windrose_api::work::Retention;
use windrose_app_files::{AppObject, AppObjectId};
use windrose_bundle::BundleContents;
use windrose_render::{Renderer, Revision};

const NAMED_OBJECTS: usize = 5;
/// kustomize ends the name of a ConfigMap or a Secret that it generates with a dash and this many characters of a hash.
const HASH_SUFFIX_LENGTH: usize = 10;

/// Why going from the `current` objects to the `new` ones needs confirmation, if it does.
///
/// Our own agents keep the objects that hold data. The hub cannot rely on that, since a cluster may have another agent,
/// and a template may say to delete them.
pub(crate) fn reason_to_confirm(current: &[AppObject], new: &[AppObject]) -> Option<String> {
    let dropped = dropped(current, new);
    let count = current.iter().filter(|object| object.directives.hook.is_none()).count();
    let named = |objects: &[&AppObject]| {
        let names: Vec<_> = objects.iter().map(|object| object.identity.to_string()).collect();
        truncated_list(&names, NAMED_OBJECTS, names.len())
    };
    let holds_data = |object: &&AppObject| {
        let AppObjectId([group, kind, ..]) = &object.identity;
        Retention::of_kind(group, kind) != Retention::Delete
    };
    let with_data: Vec<_> = dropped.iter().copied().filter(holds_data).collect();
    if dropped.len() * 2 > count {
        Some(format!("it drops {} of the app's {count} objects: {}", dropped.len(), named(&dropped)))
    } else {
        (!with_data.is_empty()).then(|| format!("it drops what may hold data: {}", named(&with_data)))
    }
}

pub(crate) fn drops_any(current: &[AppObject], new: &[AppObject]) -> bool {
    !dropped(current, new).is_empty()
}

/// Refuses objects that the overrides and values in a replica set's `spec` do not fit. They would block its rollout.
pub(crate) fn check_customization(spec: &Value, contents: &BundleContents) -> Result<(), String> {
    let mut spec = spec.clone();
    spec["manifestWorkTemplate"] = json!({});
    let revision: Revision = serde_json::from_str(&spec.to_string()).map_err(|error| error.to_string())?;
    if revision.is_uniform() {
        return Ok(());
    }
    let checked = Renderer::of_bundle(&revision, contents).and_then(|renderer| renderer.check_growth());
    checked.map_err(|fault| format!("it does not fit the rollout's spec.{}: {}", fault.field, fault.problem))
}

fn dropped<'a>(current: &'a [AppObject], new: &[AppObject]) -> Vec<&'a AppObject> {
    let staying: HashSet<_> = new.iter().map(|object| without_hash(&object.identity)).collect();
    let is_dropped = |object: &&AppObject| {
        object.directives.hook.is_none() && !staying.contains(&without_hash(&object.identity))
    };
    current.iter().filter(is_dropped).collect()
}

/// A generated object that only gets a new hash does not count as dropped.
fn without_hash(AppObjectId([group, kind, namespace, name]): &AppObjectId) -> [&str; 4] {
    let is_generated = |(_, suffix): &(&str, &str)| {
        group.is_empty()
            && matches!(kind.as_str(), "ConfigMap" | "Secret")
            && suffix.len() == HASH_SUFFIX_LENGTH
    };
    [group, kind, namespace, name.rsplit_once('-').filter(is_generated).map_or(name, |(stem, _)| stem)]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Words like `Service/web`.
    fn objects(words: &str) -> Vec<AppObject> {
        let object = |(kind, name)| {
            AppObject::new(json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}))
        };
        words.split_whitespace().map(|word| object(word.split_once('/').unwrap())).collect()
    }

    #[test]
    fn dropping_most_objects_or_any_data_needs_confirmation() {
        for (current, new, expected) in [
            ("", "Pod/a", None),
            ("Pod/a Pod/b", "Pod/a", None),
            (
                "Pod/a Pod/b Pod/c",
                "Pod/a Pod/x Pod/y Pod/z",
                Some("it drops 2 of the app's 3 objects: Pod b, Pod c"),
            ),
            (
                "Pod/a Secret/s-2t5ck9g4hb ConfigMap/c-2t5ck9g4hb",
                "Pod/a Secret/s-7bm8f9hk66 ConfigMap/c-7bm8f9hk66",
                None,
            ),
            (
                "Pod/a Pod/b PersistentVolumeClaim/db",
                "Pod/a Pod/b",
                Some("it drops what may hold data: PersistentVolumeClaim db"),
            ),
        ] {
            assert_eq!(reason_to_confirm(&objects(current), &objects(new)).as_deref(), expected);
        }
    }
}
