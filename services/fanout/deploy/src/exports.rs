//! Takes out of a `kubectl get -o yaml` export what its cluster put in, and no other cluster could use.
//!
//! A file that is no export is left as it is. An export keeps whatever its last-applied configuration or
//! its managed fields show that its author chose.

use serde_json::{Value, json};
use windrose_document::Export;

/// Fields that a cluster fills in unless the author does.
const ASSIGNED: [(&str, &str); 6] = [
    ("Service", "clusterIP"),
    ("Service", "clusterIPs"),
    ("Service", "healthCheckNodePort"),
    ("Service", "ipFamilies"),
    ("Pod", "nodeName"),
    ("Namespace", "finalizers"),
];
/// The labels, annotations and finalizers with which Kubernetes' controllers and our agent keep their books.
const MARKS: [&str; 16] = [
    "batch.kubernetes.io/job-tracking",
    "deployment.kubernetes.io/revision",
    "deprecated.daemonset.template.generation",
    "kubernetes.io/metadata.name",
    "kubernetes.io/pv-protection",
    "kubernetes.io/pvc-protection",
    "kubernetes.io/service-account.uid",
    "pv.kubernetes.io/bind-completed",
    BOUND_BY_CONTROLLER,
    "service.kubernetes.io/load-balancer-cleanup",
    "volume.beta.kubernetes.io/storage-provisioner",
    "volume.kubernetes.io/selected-node",
    "volume.kubernetes.io/storage-provisioner",
    "volume.kubernetes.io/storage-resizer",
    "windrose.dev/manifest-digest",
    "windrose.dev/watched",
];
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
const JOB_LABELS: [&str; 4] =
    ["batch.kubernetes.io/controller-uid", "batch.kubernetes.io/job-name", "controller-uid", "job-name"];

/// Returns the dropped fields that the author may have chosen all the same, as by editing the export.
pub(crate) fn clean(manifest: &mut Value, export: &Export) -> Vec<&'static str> {
    let record = Record(export);
    let mut guesses = Vec::new();
    let text = |field: &str| manifest[field].as_str().unwrap_or_default();
    let is_built_in = ["v1", "batch/v1", "rbac.authorization.k8s.io/v1"].contains(&text("apiVersion"));
    let kind = if is_built_in { text("kind").to_owned() } else { String::new() };

    // This is what makes a Service headless.
    let is_headless = manifest["spec"]["clusterIP"] == "None";
    for (_, field) in ASSIGNED.into_iter().filter(|it| it.0 == kind) {
        let stays = record.has(field) || (is_headless && field == "clusterIP");
        if !stays && remove(manifest, "/spec", field) && !["clusterIPs", "finalizers"].contains(&field) {
            guesses.push(field);
        }
    }
    let is_bound_by_controller = !manifest["metadata"]["annotations"][BOUND_BY_CONTROLLER].is_null();
    match kind.as_str() {
        "Service" => guesses.extend(remove_node_ports(manifest, &record).then_some("nodePort")),
        "PersistentVolumeClaim" => {
            if is_bound_by_controller {
                remove(manifest, "/spec", "volumeName");
            }
            // The default class of one cluster. With no record it stays: a wrong class fails in the open.
            let is_assigned = record.exists() && !record.has("storageClassName");
            if is_assigned && remove(manifest, "/spec", "storageClassName") {
                guesses.push("storageClassName");
            }
        }
        "PersistentVolume" if is_bound_by_controller => _ = remove(manifest, "/spec", "claimRef"),
        "PersistentVolume" => remove_all(manifest, "/spec/claimRef", &["uid", "resourceVersion"]),
        "Job" if manifest["spec"]["manualSelector"] != true => {
            remove(manifest, "/spec", "selector");
            remove_all(manifest, "/metadata/labels", &JOB_LABELS);
            remove_all(manifest, "/spec/template/metadata/labels", &JOB_LABELS);
        }
        "Secret" if manifest["type"] == "kubernetes.io/service-account-token" => {
            remove_all(manifest, "/data", &["ca.crt", "namespace", "token"]);
        }
        "ClusterRole" if manifest["aggregationRule"].is_object() => _ = remove(manifest, "", "rules"),
        _ => {}
    }
    for holder in ["/metadata/annotations", "/metadata/finalizers", "/metadata/labels"] {
        remove_all(manifest, holder, &MARKS);
    }
    guesses
}

/// What the author has declared.
struct Record<'a>(&'a Export);

impl Record<'_> {
    fn exists(&self) -> bool {
        self.0.last_applied.is_object() || !self.0.managed_fields.is_empty()
    }

    fn managed_specs(&self) -> impl Iterator<Item = &Value> {
        self.0.managed_fields.iter().map(|it| &it["fieldsV1"]["f:spec"])
    }

    /// `field` is one of the spec.
    fn has(&self, field: &str) -> bool {
        !self.0.last_applied["spec"][field].is_null()
            || self.managed_specs().any(|spec| spec[format!("f:{field}")].is_object())
    }

    fn has_node_port(&self, port: &Value) -> bool {
        let key = format!("k:{}", json!({"port": port["port"], "protocol": port["protocol"]}));
        let mut applied = self.0.last_applied["spec"]["ports"].as_array().into_iter().flatten();
        applied.any(|it| it["nodePort"] == port["nodePort"])
            || self.managed_specs().any(|spec| spec["f:ports"][&key]["f:nodePort"].is_object())
    }
}

/// Returns whether it removed any.
fn remove_node_ports(service: &mut Value, record: &Record<'_>) -> bool {
    let mut has_removed = false;
    for port in service.pointer_mut("/spec/ports").and_then(Value::as_array_mut).into_iter().flatten() {
        has_removed |= !record.has_node_port(port) && remove(port, "", "nodePort");
    }
    has_removed
}

/// Returns whether it was there.
fn remove(manifest: &mut Value, holder: &str, field: &str) -> bool {
    manifest.pointer_mut(holder).and_then(Value::as_object_mut).is_some_and(|it| it.remove(field).is_some())
}

/// Removes keys from a map or items from a list, and the holder too if that empties it.
fn remove_all(manifest: &mut Value, holder: &str, names: &[&str]) {
    let is_empty = match manifest.pointer_mut(holder) {
        Some(Value::Object(fields)) => {
            fields.retain(|key, _| !names.contains(&key.as_str()));
            fields.is_empty()
        }
        Some(Value::Array(items)) => {
            items.retain(|item| names.iter().all(|name| item != name));
            items.is_empty()
        }
        _ => false,
    };
    if let Some((parent, field)) = holder.rsplit_once('/').filter(|_| is_empty) {
        remove(manifest, parent, field);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(kind: &str, metadata: &str, spec: &str) -> windrose_document::Document {
        let text = format!("apiVersion: v1\nkind: {kind}\nmetadata: {{name: a, {metadata}}}\nspec: {spec}");
        windrose_document::parse(&text).unwrap().remove(0)
    }

    #[test]
    fn an_export_keeps_only_what_its_author_chose() {
        let service = "{clusterIP: 10.0.0.9, clusterIPs: [10.0.0.9], ports: [{port: 80, nodePort: 30080}]}";
        let applied = r#"annotations: {kubectl.kubernetes.io/last-applied-configuration:
            '{"spec": {"clusterIP": "10.0.0.9"}}'}"#;
        let bound = "annotations: {pv.kubernetes.io/bound-by-controller: 'yes'}, \
                     finalizers: [kubernetes.io/pvc-protection]";
        let claim = "{volumeName: v, storageClassName: fast}";
        for (kind, metadata, spec, expected, guesses) in [
            ("Service", "", service, "{ports: [{port: 80}]}", "clusterIP nodePort"),
            ("Service", applied, service, "{clusterIP: 10.0.0.9, ports: [{port: 80}]}", "nodePort"),
            ("PersistentVolumeClaim", applied, claim, "{volumeName: v}", "storageClassName"),
            ("Service", "", "{clusterIP: None, clusterIPs: [None]}", "{clusterIP: None}", ""),
            ("PersistentVolumeClaim", bound, claim, "{storageClassName: fast}", ""),
            ("PersistentVolumeClaim", "", claim, claim, ""),
            ("PersistentVolume", "", "{claimRef: {name: c, uid: u}}", "{claimRef: {name: c}}", ""),
            ("Widget", "", service, service, ""),
        ] {
            let mut document = read(kind, &format!("uid: u, {metadata}"), spec);
            assert_eq!(clean(&mut document.value, &document.export.unwrap()).join(" "), guesses);
            assert_eq!(document.value, read(kind, "", expected).value);
        }
        assert_eq!(read("Service", "creationTimestamp: null", service).export, None);
    }
}
