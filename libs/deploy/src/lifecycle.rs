//! The settings in an app's `lifecycle`, and how long each outlasts the call that made it.

use serde_json::Value;
use windrose_api::work::Lifecycle;
use windrose_proto::v1::DeployRequest;

use crate::parts::{Object, Part};

/// All of `lifecycle` but the hooks. `stored` is the spec of the app's last part.
pub(crate) fn settings(
    request: &DeployRequest,
    target: &str,
    stored: &Value,
    is_same_version: bool,
) -> Lifecycle {
    let stored = &stored["manifestWorkTemplate"]["lifecycle"];
    let creates_namespace = request.create_namespace || stored["createNamespace"].is_string();
    let retry = stored["retry"].as_i64();
    Lifecycle {
        hooks: Vec::new(),
        create_namespace: creates_namespace.then(|| target.to_owned()),
        force_prune: request.force_prune || (is_same_version && stored["forcePrune"] == true),
        retry: if request.retry { Some(retry.unwrap_or(0).saturating_add(1)) } else { retry },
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
        let lifecycle = json!({"createNamespace": "old", "forcePrune": true, "retry": 2});
        let stored = json!({"manifestWorkTemplate": {"lifecycle": lifecycle}});
        let retrying = DeployRequest { retry: true, ..DeployRequest::default() };
        for (request, is_same_version, expected) in [
            (
                &DeployRequest::default(),
                true,
                json!({"createNamespace": "shop", "forcePrune": true, "retry": 2}),
            ),
            (&retrying, false, json!({"createNamespace": "shop", "retry": 3})),
        ] {
            assert_eq!(json!(settings(request, "shop", &stored, is_same_version)), expected);
        }
        assert_eq!(settings(&DeployRequest::default(), "shop", &Value::Null, false), Lifecycle::default());
    }
}
