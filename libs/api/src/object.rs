//! A Kubernetes object of any kind, to be applied to a cluster or written to a file.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::core::v1::Namespace;
use kube::Resource;
use kube::api::{ApiResource, ObjectMeta};
use serde::Serialize;
use serde_json::{Value, json};

/// Marks a namespace that Windrose created; no other namespace is ever deleted. The value is the namespace's own
/// name, so the annotation has no effect if it is copied to another namespace.
pub const CREATED_ANNOTATION: &str = "windrose.dev/created-as";

/// An object's JSON, with the API resource that it belongs to.
#[derive(Clone, PartialEq)]
pub struct Object {
    pub resource: ApiResource,
    pub body: Value,
    /// For a Deployment whose `body` has no replicas: how many it starts with.
    pub initial_replicas: Option<i32>,
}

impl Object {
    pub fn of<K: Resource<DynamicType = ()> + Serialize>(object: &K) -> Self {
        Self { resource: ApiResource::erase::<K>(&()), body: json!(object), initial_replicas: None }
    }

    pub fn name(&self) -> &str {
        self.body["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// Empty for a cluster-scoped kind.
    pub fn namespace(&self) -> &str {
        self.body["metadata"]["namespace"].as_str().unwrap_or_default()
    }
}

/// Shows only the kind and the name, since the object may be a Secret.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.namespace().is_empty() { "" } else { "/" };
        write!(f, "{} {}{separator}{}", self.resource.kind, self.namespace(), self.name())
    }
}

/// Metadata with a name. An empty namespace means a cluster-scoped object.
pub fn meta(namespace: &str, name: &str) -> ObjectMeta {
    ObjectMeta {
        name: Some(name.to_owned()),
        namespace: (!namespace.is_empty()).then(|| namespace.to_owned()),
        ..ObjectMeta::default()
    }
}

pub fn namespace(name: &str, labels: &[(&str, &str)]) -> Object {
    let labels = (!labels.is_empty()).then(|| string_map(labels));
    Object::of(&Namespace { metadata: ObjectMeta { labels, ..meta("", name) }, ..Namespace::default() })
}

/// A namespace with [`CREATED_ANNOTATION`]. Only for a `create`: an apply would also mark a namespace that existed
/// before.
pub fn new_namespace(name: &str) -> Namespace {
    let annotations = Some(string_map(&[(CREATED_ANNOTATION, name)]));
    Namespace { metadata: ObjectMeta { annotations, ..meta("", name) }, ..Namespace::default() }
}

pub fn string_map(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
    entries.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}
