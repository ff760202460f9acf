//! Where a built-in kind needs more than a plain merge or replacement.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use windrose_api::work::Retention;

use crate::cluster::Kind;
use crate::json;

const DEFAULT_CLASS: &[&str] = &["metadata", "annotations", "storageclass.kubernetes.io/is-default-class"];
const JOB_LABELS: [&str; 4] =
    ["controller-uid", "job-name", "batch.kubernetes.io/controller-uid", "batch.kubernetes.io/job-name"];

/// The cluster fills in many fields of these kinds, so even the Update strategy merges them.
pub(super) fn is_never_replaced(kind: &Kind) -> bool {
    matches!(kind.group_kind(), ("", "Namespace" | "ServiceAccount" | "Pod"))
}

/// Whether an object of the kind can be deleted and created again, with the same content, at no loss.
pub(crate) fn is_recreatable(kind: &Kind) -> bool {
    matches!(
        kind.group_kind(),
        ("", "Secret" | "ConfigMap")
            | ("rbac.authorization.k8s.io", "RoleBinding" | "ClusterRoleBinding")
            | ("storage.k8s.io", "StorageClass" | "CSIDriver")
            | ("scheduling.k8s.io", "PriorityClass")
            | ("networking.k8s.io", "IngressClass")
            | ("node.k8s.io", "RuntimeClass")
    )
}

/// Whether deleting an object of the kind deletes data, or other objects.
pub(crate) fn holds_data(kind: &Kind) -> bool {
    Retention::of_kind(&kind.group, &kind.name) != Retention::Delete
}

/// Whether a field of `spec` may change, for the kinds whose validation error names only `spec` as a whole.
pub(super) fn is_mutable(kind: &Kind, field: &str) -> bool {
    match kind.group_kind() {
        ("apps", "StatefulSet") => {
            !matches!(field, "selector" | "serviceName" | "volumeClaimTemplates" | "podManagementPolicy")
        }
        ("", "Pod") => matches!(field, "tolerations" | "activeDeadlineSeconds"),
        _ => false,
    }
}

/// Moves a Secret's `stringData` into `data`, as the server will. Returns a key that has two values.
pub(super) fn fold_string_data(secret: &mut Value) -> Option<String> {
    let strings = json::remove(secret, &["stringData"])?;
    let mut clash = None;
    for (key, value) in json::entries(&strings) {
        // Anything but text is left for the server to refuse.
        let encoded = value.as_str().map_or_else(|| value.clone(), |text| STANDARD.encode(text).into());
        if secret["data"].get(key).is_some_and(|other| *other != encoded) {
            clash = Some(key.clone());
        }
        json::set(secret, &["data", key], encoded);
    }
    clash
}

/// The server gives a Job or a ReplicationController with no labels those of its pods, which our own label would
/// prevent.
pub(super) fn default_labels(kind: &Kind, body: &mut Value) {
    let inherited = &body["spec"]["template"]["metadata"]["labels"];
    if matches!(kind.group_kind(), ("batch", "Job") | ("", "ReplicationController"))
        && json::entries(&body["metadata"]["labels"]).next().is_none()
        && inherited.is_object()
    {
        let inherited = inherited.clone();
        json::set(body, &["metadata", "labels"], inherited);
    }
}

/// Removes from `declared` the fields that the cluster's controllers manage.
pub(super) fn remove_cluster_managed(kind: &Kind, declared: &mut Value, live: &Value) {
    match kind.group_kind() {
        ("rbac.authorization.k8s.io", "ClusterRole") if declared["aggregationRule"].is_object() => {
            json::remove(declared, &["rules"]);
        }
        _ => for_each_ca_bundle(kind, declared, live, |config, _| {
            // Kubebuilder's placeholder is an encoded newline.
            if config["caBundle"] == "" || config["caBundle"] == "Cg==" {
                json::remove(config, &["caBundle"]);
            }
        }),
    }
}

/// Under the Update strategy, the cluster decides which StorageClass is its default.
pub(super) fn keep_default_class(declared: &mut Value, live: &Value) {
    let chosen = json::get(live, DEFAULT_CLASS);
    if !chosen.is_null() && !json::get(declared, DEFAULT_CLASS).is_null() {
        json::set(declared, DEFAULT_CLASS, chosen.clone());
    }
}

/// Istio and the Prometheus operator declare `failurePolicy: Ignore`, and make it `Fail` once their webhook
/// runs. Undoing that would turn their validation off.
pub(super) fn keep_enforced_webhooks(declared: &mut Value, live: &Value) {
    for webhook in declared.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
        let mut live = json::items(&live["webhooks"]).iter();
        if live.any(|live| live["name"] == webhook["name"] && live["failurePolicy"] == "Fail") {
            json::remove(webhook, &["failurePolicy"]);
        }
    }
}

/// Copies into `next` what the cluster has added to `live` and must not lose, unless `next` sets it.
pub(super) fn carry_over(kind: &Kind, next: &mut Value, live: &Value) {
    let is_on = |field: &str, key: &str| next["metadata"][field][key] == "true";
    let paths: Vec<Vec<&str>> = match kind.group_kind() {
        ("", "ConfigMap") => {
            let injected = [
                (is_on("labels", "config.openshift.io/inject-trusted-cabundle"), "ca-bundle.crt"),
                (is_on("annotations", "service.beta.openshift.io/inject-cabundle"), "service-ca.crt"),
            ];
            injected.into_iter().filter(|(on, _)| *on).map(|(_, key)| vec!["data", key]).collect()
        }
        ("", "Secret") if next["type"] == "kubernetes.io/service-account-token" => {
            json::entries(&live["data"]).map(|(key, _)| vec!["data", key]).collect()
        }
        ("", "Service") if next["spec"]["type"] == "LoadBalancer" => vec![vec!["spec", "loadBalancerClass"]],
        ("", "PersistentVolume") => vec![vec!["spec", "claimRef"]],
        ("", "PersistentVolumeClaim") => vec![vec!["spec", "volumeName"], vec!["spec", "storageClassName"]],
        // If the manifest leaves `replicas` out, an autoscaler manages it. The server would set it to 1.
        ("apps", "Deployment" | "StatefulSet" | "ReplicaSet") | ("", "ReplicationController") => {
            vec![vec!["spec", "replicas"]]
        }
        ("batch", "Job") => {
            let labels = JOB_LABELS.map(|label| vec!["spec", "template", "metadata", "labels", label]);
            labels.into_iter().chain([vec!["spec", "selector"]]).collect()
        }
        ("rbac.authorization.k8s.io", "ClusterRole") if next["aggregationRule"].is_object() => {
            vec![vec!["rules"]]
        }
        _ => Vec::new(),
    };
    paths.iter().for_each(|path| copy_if_unset(next, live, path));
    for_each_ca_bundle(kind, next, live, |config, live| copy_if_unset(config, live, &["caBundle"]));
}

fn copy_if_unset(next: &mut Value, live: &Value, path: &[&str]) {
    let value = json::get(live, path);
    if json::get(next, path).is_null() && !value.is_null() {
        json::set(next, path, value.clone());
    }
}

/// Visits each map that a controller may inject a `caBundle` into, with its counterpart in `live`.
fn for_each_ca_bundle(
    kind: &Kind,
    object: &mut Value,
    live: &Value,
    mut visit: impl FnMut(&mut Value, &Value),
) {
    let mut visit_at = |object: &mut Value, live: &Value, pointer: &str| {
        if let Some(config) = object.pointer_mut(pointer) {
            visit(config, live.pointer(pointer).unwrap_or(&Value::Null));
        }
    };
    match kind.group_kind() {
        (
            "admissionregistration.k8s.io",
            "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration",
        ) => {
            for webhook in object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
                let same =
                    json::items(&live["webhooks"]).iter().find(|other| other["name"] == webhook["name"]);
                visit_at(webhook, same.unwrap_or(&Value::Null), "/clientConfig");
            }
        }
        ("apiextensions.k8s.io", "CustomResourceDefinition") => {
            visit_at(object, live, "/spec/conversion/webhook/clientConfig");
        }
        ("apiregistration.k8s.io", "APIService") if object["spec"]["insecureSkipTLSVerify"] != true => {
            visit_at(object, live, "/spec");
        }
        _ => {}
    }
}
