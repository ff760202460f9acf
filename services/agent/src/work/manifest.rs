use std::sync::OnceLock;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::digest;
use windrose_api::work::{DirectiveAnnotations, Directives, Hook, ResourceIdentifier};

/// One object of a work. It is kept as text, a fraction of the size of its tree.
pub(crate) struct Manifest {
    pub(crate) identity: Identity,
    pub(crate) version: String,
    pub(crate) directives: Directives,
    json: Box<RawValue>,
    digest: OnceLock<String>,
}

/// Which object a manifest is about, in its own words. What it does not say is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) group: String,
    pub(crate) kind: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl Manifest {
    pub(crate) fn new(json: Box<RawValue>) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Head {
            api_version: String,
            kind: String,
            metadata: Metadata,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Metadata {
            namespace: Option<String>,
            name: Option<String>,
            annotations: Option<DirectiveAnnotations>,
        }

        let Head { api_version, kind, metadata } = serde_json::from_str(json.get()).unwrap_or_default();
        let (group, version) = api_version.split_once('/').unwrap_or(("", &api_version));
        let namespace = metadata.namespace.unwrap_or_default();
        let name = metadata.name.unwrap_or_default();
        Self {
            identity: Identity { group: group.to_owned(), kind, namespace, name },
            version: version.to_owned(),
            directives: Directives::new(&metadata.annotations.unwrap_or_default()),
            json,
            digest: OnceLock::new(),
        }
    }

    /// What its annotations say. Only in an app is it run as a hook.
    pub(crate) fn hook(&self) -> Option<&Hook> {
        self.directives.hook.as_ref()
    }

    /// The same however its JSON is spelt.
    pub(crate) fn digest(&self) -> &str {
        self.digest.get_or_init(|| digest::of_json(self.parse().unwrap_or_default()))
    }

    pub(crate) fn text(&self) -> &str {
        self.json.get()
    }

    pub(crate) fn parse(&self) -> Result<Value, String> {
        serde_json::from_str(self.text()).map_err(|error| format!("the manifest cannot be read: {error}"))
    }

    /// Why the manifest names no object, if so.
    pub(crate) fn defect(&self) -> Option<&'static str> {
        let Identity { kind, namespace, name, .. } = &self.identity;
        let is_segment = |text: &str| !matches!(text, "." | "..") && !text.contains(['/', '%']);
        if self.version.is_empty() || kind.is_empty() {
            Some("the manifest needs an apiVersion and a kind")
        } else if name.is_empty() {
            Some("the manifest needs a metadata.name")
        } else if ![&self.identity.group, &self.version, namespace, name]
            .into_iter()
            .all(|part| is_segment(part))
        {
            Some("the apiVersion, namespace or name is not valid")
        } else {
            None
        }
    }

    /// Whether this is the CustomResourceDefinition of a kind.
    pub(crate) fn defines(&self, other: &Identity) -> bool {
        self.identity.kind == "CustomResourceDefinition"
            && self.identity.name.split_once('.').is_some_and(|(_, group)| group == other.group)
            && self.parse().is_ok_and(|crd| crd["spec"]["names"]["kind"] == other.kind)
    }
}

impl Identity {
    /// Whether this names the object, which is of this kind. A kind without namespaces ignores ours.
    pub(crate) fn names(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        self.name == id.name
            && self.kind == kind
            && self.group == id.group
            && (id.namespace.is_empty() || self.namespace == id.namespace)
    }

    /// Whether this, which the cluster cannot place, may be a misspelling of the object.
    pub(crate) fn may_mean(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        let fits = |ours: &str, theirs: &str| ours.is_empty() || theirs.is_empty() || ours == theirs;
        fits(&self.name, &id.name)
            && fits(&self.namespace, &id.namespace)
            && (fits(&self.kind, kind) || self.group == id.group)
    }
}
