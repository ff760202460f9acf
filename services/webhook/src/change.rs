//! Records who has changed what a replica set's clusters run. No I/O.

use serde_json::Value;
use windrose_api::work::{
    CHANGE_ANNOTATION, MESSAGE_ANNOTATION, ManifestWorkReplicaSetSpec, RevisionOrigin, SOURCE_ANNOTATION,
};

use crate::app_version::drop_outdated_fields;
use crate::source::keep_delivered;

/// The field manager of `deploy` and `apply`, which give the source and the message anew with each write.
pub(crate) const API_FIELD_MANAGER: &str = "windrose";

/// The replica set with its [`CHANGE_ANNOTATION`]: a new one for a new revision, and otherwise the one that it had.
pub(crate) fn record(new: &Value, old: &Value, user: &str, field_manager: &str) -> Value {
    let mut recorded = new.clone();
    keep_delivered(&mut recorded, old);
    drop_outdated_fields(&mut recorded, old, field_manager);
    let annotation =
        |object: &Value, key: &str| object["metadata"]["annotations"][key].as_str().map(str::to_owned);
    let is_new_revision = !ManifestWorkReplicaSetSpec::is_same_revision(&old["spec"], &recorded["spec"]);
    // An edit leaves the last change's annotations in place, and they are not about the edit.
    let given = |key| {
        annotation(new, key)
            .filter(|text| !text.is_empty())
            .filter(|text| field_manager == API_FIELD_MANAGER || Some(text) != annotation(old, key).as_ref())
    };
    let origin = if is_new_revision {
        let source = given(SOURCE_ANNOTATION).unwrap_or_else(|| field_manager.to_owned());
        serde_json::to_string(&RevisionOrigin::new(
            user,
            &source,
            &given(MESSAGE_ANNOTATION).unwrap_or_default(),
        ))
        .ok()
    } else {
        annotation(old, CHANGE_ANNOTATION)
    };
    if let Some(Value::Object(metadata)) = recorded.get_mut("metadata") {
        let mut annotations =
            metadata.get("annotations").and_then(Value::as_object).cloned().unwrap_or_default();
        annotations.remove(CHANGE_ANNOTATION);
        annotations.extend(origin.map(|origin| (CHANGE_ANNOTATION.to_owned(), origin.into())));
        metadata.insert("annotations".to_owned(), annotations.into());
    }
    recorded
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_new_revision_gets_a_new_author_and_none_can_be_claimed() {
        let replica_set = |template: u8, message: &str, origin: &str| {
            let annotations = json!({MESSAGE_ANNOTATION: message, CHANGE_ANNOTATION: origin});
            json!({"metadata": {"annotations": annotations}, "spec": {"manifestWorkTemplate": template}})
        };
        let old = replica_set(1, "first", "stored");
        for (new, manager, expected) in [
            (replica_set(1, "second", "claimed"), "kubectl", "stored"),
            (
                replica_set(2, "second", "claimed"),
                "kubectl",
                r#"{"author":"user","source":"kubectl","message":"second"}"#,
            ),
            (replica_set(2, "first", "stored"), "kubectl", r#"{"author":"user","source":"kubectl"}"#),
            (
                replica_set(2, "first", "stored"),
                "windrose",
                r#"{"author":"user","source":"windrose","message":"first"}"#,
            ),
        ] {
            assert_eq!(
                record(&new, &old, "user", manager)["metadata"]["annotations"][CHANGE_ANNOTATION],
                expected
            );
        }
    }
}
