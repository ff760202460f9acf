//! What a work's manifests must satisfy beyond the schema.

use std::collections::HashMap;

use serde_json::Value;

use super::{BundleRef, Directives, MASK, masked_field};

/// The most JSON that the manifests of one work may come to, unless the hub is set otherwise.
pub const MAX_MANIFEST_BYTES: usize = 512_000;

/// A validation error: which field is invalid, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldError {
    /// The field's path, which for a work starts inside its spec.
    pub field: String,
    pub problem: String,
}

fn manifests_error(path: &str, problem: String) -> Result<(), FieldError> {
    Err(FieldError { field: format!("workload.manifests{path}"), problem })
}

fn manifests(spec: &Value) -> &[Value] {
    spec["workload"]["manifests"].as_array().map_or(&[], Vec::as_slice)
}

/// Checks that the manifests and hooks in a work's spec come to at most `limit` bytes of JSON.
pub fn check_size(spec: &Value, limit: usize) -> Result<(), FieldError> {
    let hooks = spec["lifecycle"]["hooks"].as_array().into_iter().flatten();
    match manifests(spec).iter().chain(hooks).map(|manifest| manifest.to_string().len()).sum::<usize>() {
        size if size > limit => {
            manifests_error("", format!("come to {size} bytes, and the limit is {limit}"))
        }
        _ => Ok(()),
    }
}

/// Checks the spec of a work, or the template of a replica set.
pub fn check_manifests(spec: &Value) -> Result<(), FieldError> {
    let manifests = manifests(spec);
    if manifests.is_empty() {
        return manifests_error("", "must hold at least one manifest".to_owned());
    }
    if spec["bundle"].is_object() {
        return check_beside_bundle(spec);
    }
    let mut seen = HashMap::new();
    for (index, manifest) in manifests.iter().enumerate() {
        if spec["sealedSecrets"].is_object() && BundleRef::is_placeholder(manifest) {
            continue;
        }
        let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        if !text("/metadata/generateName").is_empty() {
            return manifests_error(
                &format!("[{index}].metadata.generateName"),
                "cannot be used; give a name".to_owned(),
            );
        }
        if text("/metadata/name").is_empty() {
            return manifests_error(&format!("[{index}].metadata.name"), "must not be empty".to_owned());
        }
        if let Some(field) = masked_field(manifest) {
            return manifests_error(&format!("[{index}].{field}"), masked_value_message());
        }
        let identity = ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"].map(text);
        if let Some(first) = seen.insert(identity, index) {
            return manifests_error(&format!("[{index}]"), format!("is the same object as manifest {first}"));
        }
    }
    let mut hooks = spec["lifecycle"]["hooks"].as_array().into_iter().flatten();
    match hooks.position(|hook| Directives::of_manifest(hook).hook.is_none()) {
        Some(index) => Err(FieldError {
            field: format!("lifecycle.hooks[{index}]"),
            problem: "must have the annotation helm.sh/hook or argocd.argoproj.io/hook".to_owned(),
        }),
        None => Ok(()),
    }
}

/// Whether a replica set's source has yet to give its template any manifest. `spec` is the replica set's.
pub fn awaits_source(spec: &Value) -> bool {
    spec["source"].is_object() && manifests(&spec["manifestWorkTemplate"]).is_empty()
}

/// An agent would ignore any object that a spec lists beside its bundle.
fn check_beside_bundle(spec: &Value) -> Result<(), FieldError> {
    let problem = "cannot be given beside a bundle; add it to the app's files, and deploy them".to_owned();
    match manifests(spec).iter().position(|manifest| !BundleRef::is_placeholder(manifest)) {
        Some(index) => manifests_error(&format!("[{index}]"), problem),
        None if spec["lifecycle"]["hooks"][0].is_object() => {
            Err(FieldError { field: "lifecycle.hooks[0]".to_owned(), problem })
        }
        None => Ok(()),
    }
}

/// The error message for a manifest that has a [`masked_field`].
pub fn masked_value_message() -> String {
    format!("has the mask {MASK} in place of a value; deploy the original, or `windrose get --show-secrets`")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_placeholders_stand_beside_a_bundle() {
        let mut spec =
            json!({"bundle": {"name": "a"}, "workload": {"manifests": BundleRef::placeholders(["apps"])}});
        assert_eq!(check_manifests(&spec), Ok(()));
        spec["lifecycle"] = json!({"hooks": [{}]});
        assert_eq!(check_manifests(&spec).unwrap_err().field, "lifecycle.hooks[0]");
        spec["workload"]["manifests"][1] = json!({"kind": "ConfigMap", "metadata": {"name": "a"}});
        assert_eq!(check_manifests(&spec).unwrap_err().field, "workload.manifests[1]");
    }

    #[test]
    fn each_fault_names_its_field() {
        let named = |metadata: Value| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        let good = named(json!({"name": "a"}));
        let large = named(json!({"name": "a", "annotations": {"a": "x".repeat(MAX_MANIFEST_BYTES)}}));
        for (manifests, expected) in [
            (json!([good, named(json!({"name": "a", "namespace": "other"}))]), None),
            (json!([]), Some("workload.manifests: must hold at least one manifest")),
            (json!([large]), Some("workload.manifests: come to 512085 bytes, and the limit is 512000")),
            (json!([good, named(json!({}))]), Some("workload.manifests[1].metadata.name: must not be empty")),
            (json!([good, good]), Some("workload.manifests[1]: is the same object as manifest 0")),
            (
                json!([named(json!({"name": "a", "generateName": "a-"}))]),
                Some("workload.manifests[0].metadata.generateName: cannot be used; give a name"),
            ),
        ] {
            let spec = json!({"workload": {"manifests": manifests}});
            let error = check_size(&spec, MAX_MANIFEST_BYTES).and(check_manifests(&spec)).err();
            assert_eq!(error.map(|error| format!("{}: {}", error.field, error.problem)).as_deref(), expected);
        }
    }
}
