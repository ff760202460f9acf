//! Manifests, and an API server that is addressed by them.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::support::{Rest, eventually};

pub(crate) const WORK_API: &str = "work.open-cluster-management.io/v1";
pub(crate) const RBAC_API: &str = "rbac.authorization.k8s.io/v1";

/// An API server whose objects are addressed by a manifest's API version, kind, namespace and name.
pub(crate) struct Server(pub(crate) Rest);

impl Server {
    /// The live object, or null if there is none.
    pub(crate) async fn get(&self, object: &Value) -> Value {
        match self.0.get(&path(object)).await {
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404) => {
                Value::Null
            }
            found => found.unwrap(),
        }
    }

    pub(crate) async fn create(&self, object: &Value) -> Value {
        self.0.create(path(object).rsplit_once('/').unwrap().0, object.clone()).await
    }

    /// Applies a merge patch as the field manager `rival`.
    pub(crate) async fn merge(&self, object: &Value, patch: Value) -> Value {
        self.0.merge(&format!("{}?fieldManager=rival", path(object)), patch).await
    }

    pub(crate) async fn set_status(&self, object: &Value, status: Value) {
        self.0.merge(&format!("{}/status", path(object)), json!({"status": status})).await;
    }

    pub(crate) async fn delete(&self, object: &Value) {
        self.0.delete(&path(object)).await;
    }

    /// Waits for the object, or for null in its place, to pass the check.
    pub(crate) async fn until(&self, object: &Value, check: impl Fn(&Value) -> bool) -> Value {
        eventually(async || {
            let live = self.get(object).await;
            ensure!(check(&live), "{} is {live}", path(object));
            Ok(live)
        })
        .await
    }
}

fn path(object: &Value) -> String {
    let version = object["apiVersion"].as_str().unwrap();
    let metadata = &object["metadata"];
    let root = if version.contains('/') { "apis" } else { "api" };
    let scope = metadata["namespace"]
        .as_str()
        .map(|namespace| format!("/namespaces/{namespace}"))
        .unwrap_or_default();
    format!("/{root}/{version}{scope}/{}/{}", plural(object), metadata["name"].as_str().unwrap())
}

fn plural(object: &Value) -> String {
    let kind = object["kind"].as_str().unwrap().to_lowercase();
    if kind.ends_with('s') { kind + "es" } else { kind + "s" }
}

/// The `resourceIdentifier` of an object.
pub(crate) fn id(object: &Value) -> Value {
    let group = object["apiVersion"].as_str().unwrap().split_once('/').map_or("", |(group, _)| group);
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
    json!({"group": group, "resource": plural(object), "namespace": namespace,
           "name": object["metadata"]["name"]})
}

/// The part of a work's spec that gives each object these settings.
pub(crate) fn configured(objects: &[&Value], settings: &Value) -> Value {
    let config = |object: &&Value| with(settings, json!({"resourceIdentifier": id(object)}));
    json!({"manifestConfigs": objects.iter().map(config).collect::<Vec<_>>()})
}

pub(crate) fn strategy(object: &Value, name: &str) -> Value {
    configured(&[object], &json!({"updateStrategy": {"type": name}}))
}

pub(crate) fn server_side(object: &Value, settings: &Value) -> Value {
    configured(
        &[object],
        &json!({"updateStrategy": {"type": "ServerSideApply", "serverSideApply": settings}}),
    )
}

/// A copy with a merge patch applied.
pub(crate) fn with(object: &Value, patch: impl Into<Value>) -> Value {
    let mut patched = object.clone();
    json_patch::merge(&mut patched, &patch.into());
    patched
}

pub(crate) fn cluster_scoped(api_version: &str, kind: &str, name: &str, body: Value) -> Value {
    with(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}}), body)
}

/// The kind Widget, of any content, in the versions v1 and v2.
pub(crate) fn widget_definition(group: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions = ["v1", "v2"].map(|name| {
        json!({"name": name, "served": true, "storage": name == "v1", "schema": schema,
               "subresources": {"status": {}}})
    });
    let names = json!({"kind": "Widget", "plural": "widgets"});
    let spec = json!({"spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions}});
    cluster_scoped("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("widgets.{group}"), spec)
}

/// The patch that gives a Deployment or a Job this image.
pub(crate) fn image(image: &str) -> Value {
    // The server stores this quantity as "500m", and leaves out what is false.
    let container =
        json!({"name": "app", "image": image, "resources": {"limits": {"cpu": "0.5"}}, "tty": false});
    json!({"spec": {"template": {"spec": {"containers": [container]}}}})
}

pub(crate) fn annotated(object: &Value, annotations: impl Into<Value>) -> Value {
    with(object, json!({"metadata": {"annotations": annotations.into()}}))
}

/// The names of the Jobs that have started a pod in a namespace, in order. Their events outlive them.
pub(crate) async fn job_runs(cluster: &Rest, namespace: &str) -> anyhow::Result<String> {
    let selector = "fieldSelector=involvedObject.kind%3DJob,reason%3DSuccessfulCreate";
    let events = cluster.list(&format!("/api/v1/namespaces/{namespace}/events?{selector}")).await?;
    let mut jobs: Vec<_> = events.iter().map(|event| &event["involvedObject"]).collect();
    jobs.sort_by_key(|job| job["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap());
    jobs.dedup_by_key(|job| &job["uid"]);
    Ok(jobs.iter().map(|job| job["name"].as_str().unwrap()).collect::<Vec<_>>().join(" "))
}

pub(crate) fn uid(object: &Value) -> &str {
    object["metadata"]["uid"].as_str().unwrap()
}

pub(crate) fn owners(object: &Value) -> usize {
    assert!(!object.is_null(), "the object is gone");
    object["metadata"]["ownerReferences"].as_array().map_or(0, Vec::len)
}

/// A condition of the work's manifest at `position`, like `False Blocked: the message`. Empty if it has none.
pub(crate) fn manifest_condition(work: &Value, position: usize, name: &str) -> String {
    let all = work["status"]["resourceStatus"]["manifests"][position]["conditions"].as_array();
    let found = all.into_iter().flatten().find(|condition| condition["type"] == name);
    let text = |condition: &Value, field| condition[field].as_str().unwrap().to_owned();
    found
        .map(|condition| {
            format!(
                "{} {}: {}",
                text(condition, "status"),
                text(condition, "reason"),
                text(condition, "message")
            )
        })
        .unwrap_or_default()
}

pub(crate) fn feedback(work: &Value, position: usize) -> &Value {
    &work["status"]["resourceStatus"]["manifests"][position]["statusFeedback"]["values"]
}
