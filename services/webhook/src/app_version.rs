//! Takes off an app what belonged to its previous version. No I/O.
//!
//! `kubectl apply` and GitOps controllers remove only the fields that they have set themselves. What `deploy` has set
//! for one version would otherwise stay for all later ones.

use serde_json::Value;
use windrose_api::work::{APP_LABEL, BundleRef, Lifecycle};

use crate::change::API_FIELD_MANAGER;

const TEMPLATE: &str = "/spec/manifestWorkTemplate";

/// If the write changes an app's objects, removes the bundle and the one-version fields that it has left as they were.
pub(crate) fn drop_outdated_fields(new: &mut Value, old: &Value, field_manager: &str) {
    let is_app = new["metadata"]["labels"][APP_LABEL].is_string();
    let (Some(Value::Object(template)), Some(old)) = (new.pointer_mut(TEMPLATE), old.pointer(TEMPLATE))
    else {
        return;
    };
    let is_same_workload = template.get("workload") == old.get("workload");
    let is_same_bundle = template.get("bundle") == old.get("bundle");
    if !is_app || (is_same_workload && is_same_bundle) {
        return;
    }
    let manifests = template.get("workload").and_then(|workload| workload["manifests"].as_array());
    if is_same_bundle
        && manifests.is_some_and(|all| !all.is_empty() && !all.iter().any(BundleRef::is_placeholder))
    {
        template.remove("bundle");
    }
    // `deploy` states these anew with each write.
    if field_manager != API_FIELD_MANAGER
        && let Some(Value::Object(lifecycle)) = template.get_mut("lifecycle")
    {
        lifecycle.retain(|field, value| {
            !Lifecycle::ONE_VERSION_FIELDS.contains(&field.as_str()) || *value != old["lifecycle"][field]
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn new_objects_end_what_the_write_has_left_of_the_previous_version() {
        let app = |template: &Value| json!({"metadata": {"labels": {APP_LABEL: "a"}}, "spec": {"manifestWorkTemplate": template}});
        let [placeholders, inline] = [json!(BundleRef::placeholders([])), json!([{"kind": "ConfigMap"}])]
            .map(|all| json!({"manifests": all}));
        let lifecycle = json!({"forcePrune": true, "retry": 1});
        let old = json!({"workload": placeholders, "bundle": {"name": "1"}, "lifecycle": lifecycle});
        let changed = |patch: Value| {
            let mut template = old.clone();
            json_patch::merge(&mut template, &patch);
            template
        };
        let ended = json!({"forcePrune": null});
        for (patch, manager, expected) in [
            (json!({"executor": {}}), "kubectl", json!({"executor": {}})),
            (json!({"bundle": {"name": "2"}}), "windrose", json!({"bundle": {"name": "2"}})),
            (
                json!({"bundle": {"name": "2"}}),
                "kubectl",
                json!({"bundle": {"name": "2"}, "lifecycle": ended}),
            ),
            (
                json!({"workload": inline}),
                "kubectl",
                json!({"workload": inline, "bundle": null, "lifecycle": ended}),
            ),
        ] {
            let mut new = app(&changed(patch));
            drop_outdated_fields(&mut new, &app(&old), manager);
            assert_eq!(new, app(&changed(expected)));
        }
    }
}
