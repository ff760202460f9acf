//! Masks the values of Secrets in output, and detects masked output that is deployed again.

use serde_json::Value;

/// Replaces a secret value. It is not base64, so an API server refuses it as a Secret's `data`.
pub const MASK: &str = "(secret)";

/// kubectl keeps a copy of the whole object here, and exported manifests bring it along.
const LAST_APPLIED: &str = "/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration";
const DATA_FIELDS: [&str; 2] = ["data", "stringData"];

/// The text with [`MASK`] in place of each of the `secrets`. One that has another inside it must come before that.
pub fn mask_texts(text: &str, secrets: &[String]) -> String {
    let pieces = secrets.iter().fold(vec![text], |pieces, secret| {
        pieces.into_iter().flat_map(|piece| piece.split(secret.as_str())).collect()
    });
    pieces.join(MASK)
}

/// Masks the data of every Secret in `value` at any depth, the overrides that may patch a Secret, and the feedback
/// from a Secret. Returns whether anything was masked.
pub fn mask_secrets(value: &mut Value) -> bool {
    let mut is_masked = match value {
        Value::Array(items) => mask_each(items.iter_mut()),
        Value::Object(fields) => mask_each(fields.values_mut()),
        _ => return false,
    };
    if value["kind"] == "Secret" {
        is_masked |= mask_data(value);
    }
    if value["resourceMeta"]["kind"] == "Secret" {
        for feedback in items(value.pointer_mut("/statusFeedback/values")) {
            for field in ["/fieldValue/string", "/fieldValue/jsonRaw"] {
                is_masked |= feedback.pointer_mut(field).is_some_and(mask);
            }
        }
    }
    if value.get("manifestWorkTemplate").is_some_and(may_have_secret) {
        for patch in items(value.get_mut("overrides")) {
            is_masked |= mask_override(patch);
        }
    }
    for patch in items(value.pointer_mut("/bundle/customization/overrides")) {
        is_masked |= mask_override(patch);
    }
    if is_masked {
        value.pointer_mut(LAST_APPLIED).map(mask);
    }
    is_masked
}

/// Like [`mask_secrets`], for manifests that somebody may try to deploy. An API server accepts a mask as
/// `stringData`, so a Secret that is masked only there gets a mask in its `data` too.
pub fn mask_for_export(value: &mut Value) -> bool {
    fn make_undeployable(value: &mut Value) {
        if masked_field(value) == Some("stringData") {
            value["data"] = serde_json::json!({MASK: MASK});
        }
        match value {
            Value::Array(items) => items.iter_mut().for_each(make_undeployable),
            Value::Object(fields) => fields.values_mut().for_each(make_undeployable),
            _ => {}
        }
    }
    let is_masked = mask_secrets(value);
    make_undeployable(value);
    is_masked
}

/// The first field of a Secret that has a mask in place of a value.
pub fn masked_field(manifest: &Value) -> Option<&'static str> {
    let has_mask =
        |field: &&str| manifest[field].as_object().is_some_and(|map| map.values().any(|v| v == MASK));
    DATA_FIELDS.into_iter().filter(|_| manifest["kind"] == "Secret").find(has_mask)
}

fn may_have_secret(template: &Value) -> bool {
    let lists = [&template["workload"]["manifests"], &template["lifecycle"]["hooks"]];
    template["bundle"].is_object()
        || lists
            .into_iter()
            .filter_map(Value::as_array)
            .flatten()
            .any(|manifest| manifest["kind"] == "Secret")
}

/// Masks the data that an override may put into a Secret. Returns whether it has any.
pub fn mask_override(patch: &mut Value) -> bool {
    if patch["target"]["kind"].as_str().is_some_and(|kind| kind != "Secret") {
        return false;
    }
    let mut is_masked = patch.get_mut("mergePatch").is_some_and(mask_data);
    for operation in items(patch.get_mut("jsonPatch")) {
        let field = operation["path"].as_str().and_then(|path| path.split('/').nth(1));
        if field.is_some_and(|field| DATA_FIELDS.contains(&field)) {
            is_masked |= operation.get_mut("value").is_some_and(mask);
        }
    }
    is_masked
}

fn mask_data(secret: &mut Value) -> bool {
    DATA_FIELDS.into_iter().filter(|field| secret.get_mut(field).is_some_and(mask)).count() > 0
}

fn mask_each<'a>(values: impl Iterator<Item = &'a mut Value>) -> bool {
    values.map(mask_secrets).filter(|&is_masked| is_masked).count() > 0
}

/// Masks a value, or each value of a map. The keys stay.
fn mask(value: &mut Value) -> bool {
    match value {
        Value::Object(entries) => entries.values_mut().for_each(|entry| *entry = MASK.into()),
        other => *other = MASK.into(),
    }
    true
}

fn items(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_copy_of_a_value_is_left_and_other_objects_are_whole() {
        let copy = json!({"annotations": {"kubectl.kubernetes.io/last-applied-configuration": "hunter2"}});
        let manifests = json!([
            {"kind": "Secret", "metadata": copy, "stringData": {"a": "hunter2"}},
            {"kind": "ConfigMap", "data": {"a": "plain"}},
        ]);
        let overrides = json!([
            {"mergePatch": {"data": {"a": "hunter2"}}},
            {"target": {"kind": "Secret"}, "jsonPatch": [{"path": "/stringData/a", "value": "hunter2"}]},
            {"target": {"kind": "ConfigMap"}, "mergePatch": {"data": {"a": "plain"}}},
        ]);
        let feedback = json!({"values": [{"fieldValue": {"string": "hunter2"}}]});
        let mut rollout = json!({
            "metadata": copy,
            "spec": {"manifestWorkTemplate": {"workload": {"manifests": manifests}}, "overrides": overrides},
            "status": [{"resourceMeta": {"kind": "Secret"}, "statusFeedback": feedback}],
        });
        assert!(mask_for_export(&mut rollout));
        let text = rollout.to_string();
        assert_eq!([text.matches("hunter2").count(), text.matches("plain").count()], [0, 2], "{text}");
        assert_eq!(
            masked_field(&rollout["spec"]["manifestWorkTemplate"]["workload"]["manifests"][0]),
            Some("data")
        );
        assert!(!mask_secrets(&mut json!({"metadata": copy, "kind": "ConfigMap", "data": {"a": "b"}})));
    }
}
