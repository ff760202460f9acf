//! The kind, the address and the content of an object on the managed cluster.

use std::fmt;
use std::sync::Arc;

use kube::api::ApiResource;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::work::{AppliedResource, ResourceIdentifier};
use windrose_controller::Key;

use super::{Error, Result};
use crate::json;

/// A kind that the cluster serves, in one version.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) name: String,
    pub(crate) plural: String,
    pub(crate) namespaced: bool,
    /// The kind has a status subresource, so some controller is expected to report on its objects.
    pub(crate) has_status: bool,
}

/// Kubernetes' own groups that end in `.k8s.io`, without that suffix. Others, such as `gateway.networking`,
/// are custom resources.
const BUILT_IN_GROUPS: [&str; 16] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "authentication",
    "authorization",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];

impl Kind {
    pub(crate) fn of<K: kube::Resource<DynamicType = ()>>(namespaced: bool) -> Arc<Self> {
        let ApiResource { group, version, kind, plural, .. } = ApiResource::erase::<K>(&());
        Arc::new(Self { group, version, name: kind, plural, namespaced, has_status: false })
    }

    pub(crate) fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }

    /// The group and the name, to match on.
    pub(crate) fn group_kind(&self) -> (&str, &str) {
        (&self.group, &self.name)
    }

    pub(crate) fn is_built_in(&self) -> bool {
        // The group of a custom resource must have a dot.
        !self.group.contains('.')
            || self.group.strip_suffix(".k8s.io").is_some_and(|group| BUILT_IN_GROUPS.contains(&group))
    }

    pub(crate) fn is_secret(&self) -> bool {
        self.group_kind() == ("", "Secret")
    }

    pub(super) fn resource(&self) -> ApiResource {
        let Self { group, version, name, plural, .. } = self.clone();
        ApiResource { group, version, api_version: self.api_version(), kind: name, plural }
    }
}

/// The address of an object, which may or may not exist.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TargetObject {
    pub(crate) kind: Arc<Kind>,
    pub(crate) key: Key,
}

impl TargetObject {
    pub(crate) fn new(kind: Arc<Kind>, namespace: &str, name: &str) -> Self {
        Self { key: Key::new(if kind.namespaced { namespace } else { "" }, name), kind }
    }

    pub(crate) fn id(&self) -> ResourceIdentifier {
        ResourceIdentifier {
            group: self.kind.group.clone(),
            resource: self.kind.plural.clone(),
            namespace: self.key.namespace.to_string(),
            name: self.key.name.to_string(),
        }
    }

    /// The object's entry in an AppliedManifestWork's inventory.
    pub(crate) fn inventory_entry(&self, uid: &str) -> AppliedResource {
        let ResourceIdentifier { group, resource, namespace, name } = self.id();
        AppliedResource {
            group,
            version: self.kind.version.clone(),
            resource,
            namespace,
            name,
            uid: uid.to_owned(),
        }
    }
}

/// Reads like "Deployment default/web".
impl fmt::Display for TargetObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.name, self.key)
    }
}

/// One version of an object on the cluster. It is kept as JSON text, which is a fraction of the size of a `Value`.
#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub(crate) struct LiveObject {
    pub(crate) uid: String,
    pub(crate) version: String,
    /// The object has the label that the agent's watches select.
    pub(super) labelled: bool,
    json: Box<RawValue>,
}

impl LiveObject {
    pub(crate) fn parse(&self, kind: &Kind) -> Result<Value> {
        let mut object = self.view()?;
        // The items of a list have no apiVersion and kind.
        json::set(&mut object, &["apiVersion"], kind.api_version().into());
        json::set(&mut object, &["kind"], kind.name.as_str().into());
        Ok(object)
    }

    /// The uid and resource version that make a write conditional on this version.
    pub(crate) fn preconditions(&self) -> (&str, &str) {
        (&self.uid, &self.version)
    }

    pub(crate) fn view<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.json.get()).map_err(|error| Error::unreadable(&error))
    }

    /// Resource versions are numbers on every server that stores in etcd. Other versions are assumed to arrive in
    /// order.
    pub(super) fn is_older_than(&self, other: &Self) -> bool {
        matches!((self.version.parse::<u128>(), other.version.parse()), (Ok(ours), Ok(theirs)) if ours < theirs)
    }
}

impl TryFrom<Box<RawValue>> for LiveObject {
    type Error = serde_json::Error;

    fn try_from(json: Box<RawValue>) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            metadata: Metadata,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Metadata {
            uid: String,
            resource_version: String,
            labels: Option<Labels>,
        }
        #[derive(Deserialize)]
        struct Labels {
            #[serde(rename = "windrose.dev/watched")]
            watched: Option<serde::de::IgnoredAny>,
        }

        let Metadata { uid, resource_version, labels } = serde_json::from_str::<Head>(json.get())?.metadata;
        let labelled = labels.is_some_and(|labels| labels.watched.is_some());
        Ok(Self { uid, version: resource_version, labelled, json })
    }
}

/// Leaves out the content, which may be a Secret's.
impl fmt::Debug for LiveObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Live").field("uid", &self.uid).field("version", &self.version).finish_non_exhaustive()
    }
}

#[cfg(test)]
impl Kind {
    /// Parses text such as "apps/v1 Deployment".
    pub(crate) fn named(words: &str) -> Arc<Self> {
        let (api_version, name) = words.split_once(' ').unwrap();
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let [group, version, name] = [group, version, name].map(str::to_owned);
        Arc::new(Self {
            group,
            version,
            plural: name.to_lowercase() + "s",
            name,
            namespaced: true,
            has_status: true,
        })
    }
}
