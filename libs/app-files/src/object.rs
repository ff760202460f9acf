//! One object of an app.

use std::fmt;

use serde_json::Value;
use windrose_api::work::{Directives, ObjectReference, Retention};

/// An object's group, kind, namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AppObjectId(pub [String; 4]);

/// One manifest of an app.
#[derive(Clone, Debug, PartialEq)]
pub struct AppObject {
    pub identity: AppObjectId,
    /// The manifest, or only its [outline](windrose_bundle::outline).
    pub manifest: Value,
    pub directives: Directives,
}

impl AppObjectId {
    pub fn reference(&self) -> ObjectReference {
        let [group, kind, namespace, name] = self.0.clone();
        ObjectReference { group, kind, namespace, name }
    }
}

impl fmt::Display for AppObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self([_, kind, namespace, name]) = self;
        write!(f, "{kind} {namespace}{}{name}", if namespace.is_empty() { "" } else { "/" })
    }
}

impl AppObject {
    pub fn new(manifest: Value) -> Self {
        let ObjectReference { group, kind, namespace, name } = ObjectReference::of(&manifest);
        let identity = AppObjectId([group, kind, namespace, name]);
        Self { identity, directives: Directives::of_manifest(&manifest), manifest }
    }

    /// Whether this is a hook that must not be created on an install or an upgrade. It is stored apart from the
    /// manifests.
    pub fn is_deferred_hook(&self) -> bool {
        self.directives.hook.as_ref().is_some_and(|hook| !hook.runs_on_deploy())
    }

    /// Whether deleting this object, a Namespace or a CRD, deletes `other` too.
    pub fn contains(&self, other: &Self) -> bool {
        let AppObjectId([group, kind, namespace, _]) = &other.identity;
        let spec = &self.manifest["spec"];
        match self.identity.0.each_ref().map(String::as_str) {
            ["", "Namespace", _, name] => name == namespace,
            ["apiextensions.k8s.io", ..] => spec["group"] == *group && spec["names"]["kind"] == *kind,
            _ => false,
        }
    }

    pub fn retention(&self) -> Retention {
        let AppObjectId([group, kind, ..]) = &self.identity;
        Retention::of(group, kind, &self.directives)
    }
}
