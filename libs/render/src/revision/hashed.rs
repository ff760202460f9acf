//! The JSON that a revision's id is the hash of.
//!
//! A changed id rolls every cluster out again, so this form is written out here, and does not follow the API
//! types' `Serialize`. Each pattern names every field: one that is added does not compile until it is listed.
//! List it so that it is null, and so left out, wherever it is unset or has its default.

use serde::Serialize;
use serde_json::{Value, json};
use windrose_api::selector::{LabelSelector, Requirement};
use windrose_api::work::{
    ClusterValue, ClusterWeight, ManifestTarget, Override, PatchOperation, ReplicaSplit, SecretRef,
    SecretTarget, TargetClaimSelector, TargetClusterSelector,
};

use crate::Revision;

/// A further field of [`Revision`] may be appended to the list only where it is set.
pub(crate) fn revision(
    Revision { template: _, overrides, values, secret_refs, split }: &Revision,
    template: &str,
) -> Value {
    let overrides: Vec<_> = overrides.iter().map(cluster_override).collect();
    let values: Vec<_> = values.iter().map(cluster_value).collect();
    let mut fields =
        vec![json!(template), json!(overrides), json!(values), json!(split.as_ref().map(replica_split))];
    fields.extend(unless_empty(secret_refs.iter().map(secret_ref)).map(|all| json!({"secretRefs": all})));
    fields.into()
}

fn cluster_override(Override { cluster_selector, target, merge_patch, json_patch }: &Override) -> Value {
    without_nulls(json!({
        "clusterSelector": cluster_selector.as_ref().map(cluster_choice),
        "target": target.as_ref().map(manifest_target),
        "mergePatch": merge_patch,
        "jsonPatch": unless_empty(json_patch.iter().map(patch_operation)),
    }))
}

fn patch_operation(PatchOperation { op, path, from, value }: &PatchOperation) -> Value {
    without_nulls(json!({"op": op, "path": path, "from": from, "value": value}))
}

fn cluster_value(ClusterValue { name, from, secret_name, key, r#type, default }: &ClusterValue) -> Value {
    let key = (!key.is_empty()).then_some(key);
    without_nulls(
        json!({"name": name, "from": from, "secretName": secret_name, "key": key, "type": r#type, "default": default}),
    )
}

fn secret_ref(SecretRef { name, target: SecretTarget { namespace, name: target } }: &SecretRef) -> Value {
    without_nulls(json!({"name": name, "targetNamespace": namespace, "targetName": target}))
}

fn replica_split(ReplicaSplit { total, target, path, weights, by_allocatable }: &ReplicaSplit) -> Value {
    without_nulls(json!({
        "total": total,
        "target": manifest_target(target),
        "path": path,
        "weights": unless_empty(weights.iter().map(cluster_weight)),
        "byAllocatable": by_allocatable,
    }))
}

fn cluster_weight(ClusterWeight { cluster_selector, weight }: &ClusterWeight) -> Value {
    without_nulls(json!({"clusterSelector": cluster_selector.as_ref().map(cluster_choice), "weight": weight}))
}

fn manifest_target(ManifestTarget { api_version, kind, namespace, name }: &ManifestTarget) -> Value {
    without_nulls(json!({"apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name}))
}

fn cluster_choice(
    TargetClusterSelector { label_selector, claim_selector, names }: &TargetClusterSelector,
) -> Value {
    without_nulls(json!({
        "labelSelector": label_selector.as_ref().map(labels),
        "claimSelector": claim_selector.as_ref().map(claims),
        "names": unless_empty(names),
    }))
}

fn labels(LabelSelector { match_labels, match_expressions }: &LabelSelector) -> Value {
    without_nulls(json!({
        "matchLabels": (!match_labels.is_empty()).then_some(match_labels),
        "matchExpressions": unless_empty(match_expressions.iter().map(requirement)),
    }))
}

fn claims(TargetClaimSelector { match_expressions }: &TargetClaimSelector) -> Value {
    without_nulls(json!({"matchExpressions": unless_empty(match_expressions.iter().map(requirement))}))
}

fn requirement(Requirement { key, operator, values }: &Requirement) -> Value {
    without_nulls(json!({"key": key, "operator": operator, "values": unless_empty(values)}))
}

fn unless_empty<T: Serialize>(items: impl IntoIterator<Item = T>) -> Option<Vec<T>> {
    Some(Vec::from_iter(items)).filter(|items| !items.is_empty())
}

/// Only the object's own fields: a null inside a merge patch means something.
fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
