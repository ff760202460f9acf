//! The settings in an app's `lifecycle`, and how long each outlasts the call that made it.

use windrose_api::work::{Lifecycle, ObjectReference};
use windrose_proto::v1::{DeployRequest, DeploySetting};

use crate::request::is_unset;

/// Hooks are not among them, since an app that has any is stored in a bundle.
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
        replaces_parts: if is_same_version { stored.replaces_parts } else { Vec::new() },
    }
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
