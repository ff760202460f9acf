//! One object of an app.

use std::fmt;

use serde_json::Value;
use windrose_api::work::{Directives, ObjectReference};

/// An object's group, kind, namespace and name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AppObjectId(pub [String; 4]);

/// One manifest of an app.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AppObject {
    pub identity: AppObjectId,
    /// The manifest, or only its [outline](windrose_bundle::outline).
    pub manifest: Value,
    pub directives: Directives,
}

impl AppObjectId {
    pub(crate) fn reference(&self) -> ObjectReference {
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
    pub(crate) fn new(manifest: Value) -> Self {
        let ObjectReference { group, kind, namespace, name } = ObjectReference::of(&manifest);
        let identity = AppObjectId([group, kind, namespace, name]);
        Self { identity, directives: Directives::of_manifest(&manifest), manifest }
    }

    /// Whether this is a hook that must not be created on an install or an upgrade. It is stored apart from the
    /// manifests.
    pub(crate) fn is_deferred_hook(&self) -> bool {
        self.directives.hook.as_ref().is_some_and(|hook| !hook.runs_on_deploy())
    }
}
