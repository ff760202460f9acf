use std::sync::OnceLock;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::hash;
use windrose_api::work::{DirectiveAnnotations, Directives, Hook, ResourceIdentifier};

/// One object of a work. It is kept as text, a fraction of the size of its tree.
pub(crate) struct Manifest {
    pub(crate) identity: ManifestIdentity,
    pub(crate) version: String,
    pub(crate) directives: Directives,
    json: Box<RawValue>,
    content_hash: OnceLock<String>,
}

/// The group, kind, namespace and name as a manifest writes them. A missing one is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ManifestIdentity {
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
            identity: ManifestIdentity { group: group.to_owned(), kind, namespace, name },
            version: version.to_owned(),
            directives: Directives::new(&metadata.annotations.unwrap_or_default()),
            json,
            content_hash: OnceLock::new(),
        }
    }

    /// The hook that the manifest's annotations declare. Whether it runs as one depends on [`super::Work::runs_hooks`].
    pub(crate) fn hook(&self) -> Option<&Hook> {
        self.directives.hook.as_ref()
    }

    /// Independent of the JSON's key order and whitespace.
    pub(crate) fn content_hash(&self) -> &str {
        self.content_hash.get_or_init(|| hash::of_json(self.parse().unwrap_or_default()))
    }

    pub(crate) fn text(&self) -> &str {
        self.json.get()
    }

    pub(crate) fn parse(&self) -> Result<Value, String> {
        serde_json::from_str(self.text()).map_err(|error| format!("the manifest cannot be read: {error}"))
    }

    /// Why the manifest names no object, if so.
    pub(crate) fn validation_error(&self) -> Option<&'static str> {
        let ManifestIdentity { kind, namespace, name, .. } = &self.identity;
        let is_segment = |text: &str| !matches!(text, "." | "..") && !text.contains(['/', '%']);
        if self.version.is_empty() || kind.is_empty() {
            Some("the manifest needs an apiVersion and a kind")
        } else if name.is_empty() {
            Some("the manifest needs a metadata.name")
        } else if ![&self.identity.group, &self.version, namespace, name]
            .into_iter()
            .all(|segment| is_segment(segment))
        {
            Some("the apiVersion, namespace or name is not valid")
        } else {
            None
        }
    }

    /// Whether this is the CustomResourceDefinition of the kind of `other`.
    pub(crate) fn defines(&self, other: &ManifestIdentity) -> bool {
        self.identity.kind == "CustomResourceDefinition"
            && self.identity.name.split_once('.').is_some_and(|(_, group)| group == other.group)
            && self.parse().is_ok_and(|crd| crd["spec"]["names"]["kind"] == other.kind)
    }
}

impl ManifestIdentity {
    /// Whether this names the object. The namespace is ignored for a cluster-scoped kind.
    pub(crate) fn names(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        self.name == id.name
            && self.kind == kind
            && self.group == id.group
            && (id.namespace.is_empty() || self.namespace == id.namespace)
    }

    /// Whether this identity, which could not be resolved on the cluster, may be a misspelling of the object's.
    pub(crate) fn may_refer_to(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        let matches = |ours: &str, theirs: &str| ours.is_empty() || theirs.is_empty() || ours == theirs;
        matches(&self.name, &id.name)
            && matches(&self.namespace, &id.namespace)
            && (matches(&self.kind, kind) || self.group == id.group)
    }
}
