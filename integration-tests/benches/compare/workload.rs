//! What both products are given.

use jiff::Timestamp;
use kube::Resource;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use windrose_api::work::ManifestWork;

/// Where the workload's objects go, and the placement and the replica sets too.
pub(crate) const HOME: &str = "default";
/// The size of the payload in each ConfigMap.
const SETTINGS_BYTES: usize = 1000;

/// `namespace` is `None` for a kind that has none.
pub(crate) fn object<K: Resource<DynamicType = ()>>(
    namespace: Option<&str>,
    name: &str,
    mut body: Value,
) -> Value {
    body["apiVersion"] = K::api_version(&()).into();
    body["kind"] = K::kind(&()).into();
    body["metadata"]["name"] = name.into();
    if let Some(namespace) = namespace {
        body["metadata"]["namespace"] = namespace.into();
    }
    body
}

/// An application's ConfigMap and Deployment, and a second ConfigMap. Only the first differs by release.
pub(crate) fn application(name: &str, release: &str) -> [Value; 3] {
    let settings = |name: &str, release: &str| {
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": HOME, "name": name},
               "data": {"release": release, "settings": "s".repeat(SETTINGS_BYTES)}})
    };
    let labels = json!({"app": name});
    let container = json!({"name": "shop", "image": "shop:1"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"namespace": HOME, "name": name},
        "spec": {"replicas": 2, "selector": {"matchLabels": labels}, "template": pod},
    });
    [settings(name, release), deployment, settings(&format!("{name}-defaults"), "any")]
}

pub(crate) fn template(name: &str, release: &str) -> Value {
    json!({"workload": {"manifests": application(name, release)}})
}

pub(crate) fn work(cluster: &str, name: &str) -> Value {
    object::<ManifestWork>(Some(cluster), name, json!({"spec": template(name, "1")}))
}

/// A patch that gives the first generation of an object these conditions.
pub(crate) fn conditions(all: &[(&str, &str)]) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    let condition = |(name, status): &(&str, &str)| {
        json!({"type": name, "status": status, "reason": "Simulated", "message": "",
               "observedGeneration": 1, "lastTransitionTime": now})
    };
    json!({"status": {"conditions": all.iter().map(condition).collect::<Vec<_>>()}})
}

pub(crate) fn is_available(work: &DynamicObject) -> bool {
    let mut conditions = work.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Available" && condition["status"] == "True")
}
