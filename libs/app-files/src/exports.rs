//! Takes out of a `kubectl get -o yaml` export what its cluster put in, and no other cluster could use.
//!
//! A file that is no export is left as it is. An export keeps whatever its last-applied configuration or
//! its managed fields show that its author chose.

use serde_json::{Value, json};
use windrose_document::Export;

/// Fields that a cluster fills in unless the author does.
const CLUSTER_ASSIGNED_FIELDS: [(&str, &str); 6] = [
    ("Service", "clusterIP"),
    ("Service", "clusterIPs"),
    ("Service", "healthCheckNodePort"),
    ("Service", "ipFamilies"),
    ("Pod", "nodeName"),
    ("Namespace", "finalizers"),
];
/// The labels, annotations and finalizers that Kubernetes' controllers and Windrose's agent add for their own use.
const CONTROLLER_KEYS: [&str; 16] = [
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

/// Cleans the manifest, and returns the dropped fields that the author may have chosen all the same, as by editing the
/// export.
pub(crate) fn clean(manifest: &mut Value, export: &Export) -> Vec<&'static str> {
    let declared = DeclaredFields(export);
    let mut dropped = Vec::new();
    let text = |field: &str| manifest[field].as_str().unwrap_or_default();
    let is_built_in = ["v1", "batch/v1", "rbac.authorization.k8s.io/v1"].contains(&text("apiVersion"));
    let kind = if is_built_in { text("kind").to_owned() } else { String::new() };

    // This is what makes a Service headless.
    let is_headless = manifest["spec"]["clusterIP"] == "None";
    for (_, field) in CLUSTER_ASSIGNED_FIELDS.into_iter().filter(|assigned| assigned.0 == kind) {
        let stays = declared.has(field) || (is_headless && field == "clusterIP");
        if !stays && remove(manifest, "/spec", field) && !["clusterIPs", "finalizers"].contains(&field) {
            dropped.push(field);
        }
    }
    let is_bound_by_controller = !manifest["metadata"]["annotations"][BOUND_BY_CONTROLLER].is_null();
    match kind.as_str() {
        "Service" => dropped.extend(remove_node_ports(manifest, &declared).then_some("nodePort")),
        "PersistentVolumeClaim" => {
            if is_bound_by_controller {
                remove(manifest, "/spec", "volumeName");
            }
            // The class may be one cluster's default. If nothing shows what the author declared, it stays: a wrong
            // class fails visibly.
            let is_assigned = declared.exists() && !declared.has("storageClassName");
            if is_assigned && remove(manifest, "/spec", "storageClassName") {
                dropped.push("storageClassName");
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
    for pointer in ["/metadata/annotations", "/metadata/finalizers", "/metadata/labels"] {
        remove_all(manifest, pointer, &CONTROLLER_KEYS);
    }
    dropped
}

/// The fields that an export's author has declared, according to its last-applied configuration and managed fields.
struct DeclaredFields<'a>(&'a Export);

impl DeclaredFields<'_> {
    fn exists(&self) -> bool {
        self.0.last_applied.is_object() || !self.0.managed_fields.is_empty()
    }

    fn managed_specs(&self) -> impl Iterator<Item = &Value> {
        self.0.managed_fields.iter().map(|entry| &entry["fieldsV1"]["f:spec"])
    }

    /// Whether the author has declared this field of the spec.
    fn has(&self, field: &str) -> bool {
        !self.0.last_applied["spec"][field].is_null()
            || self.managed_specs().any(|spec| spec[format!("f:{field}")].is_object())
    }

    fn has_node_port(&self, port: &Value) -> bool {
        let key = format!("k:{}", json!({"port": port["port"], "protocol": port["protocol"]}));
        let mut applied = self.0.last_applied["spec"]["ports"].as_array().into_iter().flatten();
        applied.any(|applied_port| applied_port["nodePort"] == port["nodePort"])
            || self.managed_specs().any(|spec| spec["f:ports"][&key]["f:nodePort"].is_object())
    }
}

/// Removes the node ports that the author has not declared, and returns whether there were any.
fn remove_node_ports(service: &mut Value, declared: &DeclaredFields<'_>) -> bool {
    let mut has_removed = false;
    for port in service.pointer_mut("/spec/ports").and_then(Value::as_array_mut).into_iter().flatten() {
        has_removed |= !declared.has_node_port(port) && remove(port, "", "nodePort");
    }
    has_removed
}

/// Removes `field` from the map at the JSON `pointer`, and returns whether the field was there.
fn remove(manifest: &mut Value, pointer: &str, field: &str) -> bool {
    manifest
        .pointer_mut(pointer)
        .and_then(Value::as_object_mut)
        .is_some_and(|fields| fields.remove(field).is_some())
}

/// Removes keys from the map, or items from the list, at the JSON `pointer`, and the map or list too if that empties
/// it.
fn remove_all(manifest: &mut Value, pointer: &str, names: &[&str]) {
    let is_empty = match manifest.pointer_mut(pointer) {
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
    if let Some((parent, field)) = pointer.rsplit_once('/').filter(|_| is_empty) {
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
        for (kind, metadata, spec, expected, dropped) in [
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
            assert_eq!(clean(&mut document.value, &document.export.unwrap()).join(" "), dropped);
            assert_eq!(document.value, read(kind, "", expected).value);
        }
        assert_eq!(read("Service", "creationTimestamp: null", service).export, None);
    }
}
