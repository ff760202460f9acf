//! Refuses the names, labels and annotations that every cluster would. The hub's API server does not see the objects of
//! a bundle, and knows no kind's rules for those that are inline.

use serde_json::Value;
use windrose_api::selector::{is_label_key, is_label_value};
use windrose_api::work::{FieldError, ObjectReference};

/// The API groups in which every kind's names are DNS subdomains. Those of others, such as RBAC's, may have colons.
const GROUPS_WITH_DNS_NAMES: [&str; 7] =
    ["", "apiextensions.k8s.io", "apps", "autoscaling", "batch", "networking.k8s.io", "storage.k8s.io"];
const MAX_ANNOTATION_BYTES: usize = 256 << 10;
const NOT_A_LABEL: &str = "must be up to 63 lower-case letters, digits and inner dashes";

pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_dns_word(text)
}

fn is_dns_word(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && !text.starts_with('-')
        && !text.ends_with('-')
}

/// Text with a placeholder passes, since only a cluster's value completes it.
pub(crate) fn check(manifest: &Value) -> Result<(), FieldError> {
    let fault =
        |field: &str, problem: String| Err(FieldError { field: format!("metadata.{field}"), problem });
    let is_final = |text: &str| !text.contains("{{");
    let object = ObjectReference::of(manifest);
    if !manifest["metadata"]["generateName"].as_str().unwrap_or_default().is_empty() {
        return fault("generateName", "cannot be used; give a name".to_owned());
    }
    if let Some(problem) = name_problem(&object).filter(|_| is_final(&object.name)) {
        return fault("name", format!("{:.80?} {problem}", object.name));
    }
    if !object.namespace.is_empty() && is_final(&object.namespace) && !is_dns_label(&object.namespace) {
        return fault("namespace", format!("{:.80?} {NOT_A_LABEL}", object.namespace));
    }
    let entries = |field: &str| {
        let entries = manifest["metadata"][field].as_object().into_iter().flatten();
        entries.map(|(key, value)| (key, value.as_str().unwrap_or_default()))
    };
    for (key, value) in entries("labels") {
        if !is_label_key(key) {
            return fault("labels", format!("{key:?} is not a valid key"));
        }
        if is_final(value) && !is_label_value(value) {
            return fault(
                "labels",
                format!("the value of {key} must be up to 63 letters, digits and inner `-_.`"),
            );
        }
    }
    if let Some((key, _)) = entries("annotations").find(|(key, _)| !is_label_key(&key.to_lowercase())) {
        return fault("annotations", format!("{key:?} is not a valid key"));
    }
    match entries("annotations").map(|(key, value)| key.len() + value.len()).sum::<usize>() {
        ..=MAX_ANNOTATION_BYTES => Ok(()),
        size => {
            fault("annotations", format!("come to {size} bytes, and the limit is {MAX_ANNOTATION_BYTES}"))
        }
    }
}

fn name_problem(ObjectReference { group, kind, name, .. }: &ObjectReference) -> Option<&'static str> {
    match (group.as_str(), kind.as_str()) {
        ("", "Namespace" | "Service") => (!is_dns_label(name)).then_some(NOT_A_LABEL),
        (group, kind) if GROUPS_WITH_DNS_NAMES.contains(&group) && kind != "IPAddress" => (name.len() > 253
            || !name.split('.').all(is_dns_word))
        .then_some("must be up to 253 lower-case letters, digits, inner dashes and dots"),
        _ => (matches!(name.as_str(), "." | "..") || name.contains(['/', '%']))
            .then_some("must have no / and no %"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_has_its_own_rule_for_names_and_all_share_those_for_labels() {
        for (api_version, kind, metadata, expected) in [
            ("apps/v1", "Deployment", json!({"name": "web.v2", "labels": {"a.io/b": ""}}), ""),
            ("apps/v1", "Deployment", json!({"name": "My_App"}), "metadata.name"),
            ("v1", "Service", json!({"name": "web.v2"}), "metadata.name"),
            ("v1", "ConfigMap", json!({"name": "web-{{values.region}}"}), ""),
            ("rbac.authorization.k8s.io/v1", "Role", json!({"name": "system:Reader"}), ""),
            ("example.com/v1", "Widget", json!({"name": "a/b"}), "metadata.name"),
            ("v1", "Secret", json!({"name": "a", "namespace": "Shop"}), "metadata.namespace"),
            ("v1", "Secret", json!({"name": "a", "generateName": "a-"}), "metadata.generateName"),
            ("v1", "Secret", json!({"name": "a", "labels": {"version": "1.0+build"}}), "metadata.labels"),
            ("v1", "Secret", json!({"name": "a", "annotations": {"Example.com/Key": "any text"}}), ""),
            ("v1", "Secret", json!({"name": "a", "annotations": {"a b": ""}}), "metadata.annotations"),
        ] {
            let manifest = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
            assert_eq!(
                check(&manifest).err().map(|fault| fault.field).unwrap_or_default(),
                expected,
                "{manifest}"
            );
        }
    }
}
