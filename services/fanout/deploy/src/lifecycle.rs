//! The settings in an app's `lifecycle`, and how long each outlasts the call that made it.

use std::collections::BTreeMap;

use serde_json::Value;
use windrose_api::hash;
use windrose_api::work::{AppPart, Lifecycle, ObjectReference};
use windrose_proto::v1::{DeployRequest, DeploySetting};

use crate::parts::{AppObject, Part};
use crate::request::is_unset;

/// All of `lifecycle` but the hooks and the part. `stored` is that of the app's last part.
pub(crate) fn settings(
    request: &DeployRequest,
    target: &str,
    stored: Option<&Lifecycle>,
    is_same_version: bool,
    allow_data_loss: Vec<ObjectReference>,
) -> Lifecycle {
    let stored = stored.cloned().unwrap_or_default();
    let creates_namespace = request.create_namespace
        || (stored.create_namespace.is_some() && !is_unset(request, DeploySetting::CreateNamespace));
    Lifecycle {
        hooks: Vec::new(),
        create_namespace: creates_namespace.then(|| target.to_owned()),
        force_prune: request.force_prune || (is_same_version && stored.force_prune),
        retry: if request.retry { Some(stored.retry.unwrap_or(0).saturating_add(1)) } else { stored.retry },
        take_ownership: request.take_ownership || (is_same_version && stored.take_ownership),
        allow_data_loss: if is_same_version { stored.allow_data_loss } else { allow_data_loss },
        part: None,
    }
}

/// The `lifecycle.part` of each part, or an empty list if no part has one. A stored version neither gains nor loses
/// these hashes, since that would run its hooks again.
pub(crate) fn part_hashes(parts: &[Part], stored: Option<&Lifecycle>, is_same_version: bool) -> Vec<AppPart> {
    let hash = |parts: &[Part]| hash::of_bytes(Value::from(manifests(parts)).to_string())[..16].to_owned();
    let stored = stored.and_then(|lifecycle| lifecycle.part.clone());
    match parts {
        [_] => Vec::from_iter(stored.filter(|_| is_same_version)),
        [earlier @ .., _] if stored.is_some() || !is_same_version => {
            let earlier: Vec<_> = earlier.chunks(1).map(hash).collect();
            let own = earlier.iter().map(|hash| AppPart { hash: hash.clone(), earlier: Vec::new() });
            own.chain([AppPart { hash: hash(parts), earlier: earlier.clone() }]).collect()
        }
        _ => Vec::new(),
    }
}

/// Whether the files are those that are stored.
pub(crate) fn is_same_version(parts: &[Part], stored: &[Part]) -> bool {
    manifests(parts) == manifests(stored)
}

/// The app's manifests, each once, in an order that does not depend on their parts.
fn manifests(parts: &[Part]) -> Vec<Value> {
    let objects = parts.iter().flat_map(|part| &part.objects).filter(|object| !object.is_leftover);
    let by_identity: BTreeMap<_, _> = objects.map(|object| (&object.identity.0, object)).collect();
    by_identity.into_values().map(as_stored).collect()
}

/// The manifest as it reads back from the hub. The hub drops what is empty in a manifest's metadata.
fn as_stored(object: &AppObject) -> Value {
    let mut manifest = object.manifest.clone();
    if let Some(Value::Object(metadata)) = manifest.get_mut("metadata") {
        metadata.retain(|_, value| !value.is_null() && value.as_object().is_none_or(|map| !map.is_empty()));
    }
    manifest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_last_part_lists_the_others_and_changes_with_any_of_them() {
        let hashes = |values: [&str; 2]| {
            let parts = [("a", values[0]), ("b", values[1])].map(|(name, value)| {
                let manifest =
                    json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": {"value": value}});
                Part { name: name.to_owned(), objects: vec![AppObject::new(manifest)] }
            });
            assert_eq!(part_hashes(&parts[..1], None, false), []);
            assert_eq!(part_hashes(&parts, None, true), []);
            let [first, last] = part_hashes(&parts, None, false).try_into().unwrap();
            assert_eq!(last.earlier, [first.hash.as_str()]);
            [first.hash, last.hash]
        };
        let before = hashes(["1", "1"]);
        let changes = |after: [String; 2]| [after[0] != before[0], after[1] != before[1]];
        assert_eq!([changes(hashes(["2", "1"])), changes(hashes(["1", "2"]))], [[true, true], [false, true]]);
    }

    #[test]
    fn forcing_lasts_for_one_version_and_the_rest_stays() {
        let lifecycle = json!({
            "createNamespace": "shop", "retry": 2,
            "forcePrune": true, "takeOwnership": true, "allowDataLoss": [{"kind": "Namespace", "name": "a"}],
        });
        let stored = serde_json::from_value(lifecycle.clone()).unwrap();
        let retrying = DeployRequest { retry: true, ..DeployRequest::default() };
        let unset = vec![DeploySetting::CreateNamespace.into()];
        for (request, is_same_version, expected) in [
            (DeployRequest::default(), true, lifecycle),
            (retrying, false, json!({"createNamespace": "shop", "retry": 3})),
            (DeployRequest { unset, ..DeployRequest::default() }, false, json!({"retry": 2})),
        ] {
            assert_eq!(
                json!(settings(&request, "shop", Some(&stored), is_same_version, Vec::new())),
                expected
            );
        }
        let new = settings(&DeployRequest::default(), "shop", None, false, Vec::new());
        assert_eq!(new, Lifecycle::default());
    }
}
