//! The settings in an app's `lifecycle`, and how long each outlasts the call that made it.

use serde::Deserialize;
use serde_json::Value;
use windrose_api::work::{Lifecycle, ObjectReference};
use windrose_proto::v1::{DeployRequest, DeploySetting};

use crate::parts::{Object, Part};
use crate::request::is_unset;

/// All of `lifecycle` but the hooks. `stored` is the spec of the app's last part.
pub(crate) fn settings(
    request: &DeployRequest,
    target: &str,
    stored: &Value,
    is_same_version: bool,
    mut allow_data_loss: Vec<ObjectReference>,
) -> Lifecycle {
    let stored = &stored["manifestWorkTemplate"]["lifecycle"];
    let creates_namespace = request.create_namespace
        || (stored["createNamespace"].is_string() && !is_unset(request, DeploySetting::CreateNamespace));
    let retry = stored["retry"].as_i64();
    if is_same_version {
        allow_data_loss = Vec::deserialize(&stored["allowDataLoss"]).unwrap_or_default();
    }
    Lifecycle {
        hooks: Vec::new(),
        create_namespace: creates_namespace.then(|| target.to_owned()),
        force_prune: request.force_prune || (is_same_version && stored["forcePrune"] == true),
        retry: if request.retry { Some(retry.unwrap_or(0).saturating_add(1)) } else { retry },
        take_ownership: request.take_ownership || (is_same_version && stored["takeOwnership"] == true),
        allow_data_loss,
    }
}

/// Whether the files are those that are stored.
pub(crate) fn is_same_version(parts: &[Part], stored: &[Part]) -> bool {
    let manifests = |parts: &[Part]| {
        let mut objects: Vec<_> =
            parts.iter().flat_map(|part| &part.objects).filter(|object| !object.is_leftover).collect();
        objects.sort_by_key(|object| &object.identity.0);
        objects.into_iter().map(as_stored).collect::<Vec<_>>()
    };
    manifests(parts) == manifests(stored)
}

/// The hub drops what is empty in a manifest's metadata.
fn as_stored(object: &Object) -> Value {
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
    fn forcing_lasts_for_one_version_and_the_rest_stays() {
        let lifecycle = json!({
            "createNamespace": "shop", "retry": 2,
            "forcePrune": true, "takeOwnership": true, "allowDataLoss": [{"kind": "Namespace", "name": "a"}],
        });
        let stored = json!({"manifestWorkTemplate": {"lifecycle": lifecycle}});
        let retrying = DeployRequest { retry: true, ..DeployRequest::default() };
        let unset = vec![DeploySetting::CreateNamespace.into()];
        for (request, is_same_version, expected) in [
            (DeployRequest::default(), true, lifecycle),
            (retrying, false, json!({"createNamespace": "shop", "retry": 3})),
            (DeployRequest { unset, ..DeployRequest::default() }, false, json!({"retry": 2})),
        ] {
            assert_eq!(json!(settings(&request, "shop", &stored, is_same_version, Vec::new())), expected);
        }
        let new = settings(&DeployRequest::default(), "shop", &Value::Null, false, Vec::new());
        assert_eq!(new, Lifecycle::default());
    }
}
