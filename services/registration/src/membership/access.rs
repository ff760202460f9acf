//! The namespace, roles and bindings that give a cluster's agent access to the hub. No I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, RoleBinding};
use kube::ResourceExt;
use kube::api::ApiResource;
use serde::Deserialize;
use serde_json::{Value, json};
use windrose_api::cluster::{
    ALL_AGENTS_GROUP, AgentIdentity, CLUSTER_NAME_LABEL, ManagedCluster, WINDROSE_AGENT_ANNOTATION,
    agent_subjects,
};
use windrose_api::hash;
use windrose_api::work::WORK_FINALIZER;
use windrose_controller::{Key, Preconditions};
use windrose_rbac::cluster_agent;

use super::SHARED_ROLES_KEY;
use crate::options::Settings;

const PREFIX: &str = "open-cluster-management:managedcluster";
const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AccessObjectKind {
    Namespace,
    ClusterRole,
    ClusterRoleBinding,
    RoleBinding,
}

impl AccessObjectKind {
    pub(crate) const ALL: [Self; 4] =
        [Self::Namespace, Self::ClusterRole, Self::ClusterRoleBinding, Self::RoleBinding];

    pub(crate) fn resource(self) -> ApiResource {
        match self {
            Self::Namespace => ApiResource::erase::<Namespace>(&()),
            Self::ClusterRole => ApiResource::erase::<ClusterRole>(&()),
            Self::ClusterRoleBinding => ApiResource::erase::<ClusterRoleBinding>(&()),
            Self::RoleBinding => ApiResource::erase::<RoleBinding>(&()),
        }
    }
}

/// The kind and the key of one access object.
#[derive(Clone, Debug)]
pub(super) struct AccessObjectRef {
    pub kind: AccessObjectKind,
    pub key: Key,
}

impl AccessObjectRef {
    fn cluster_scoped(kind: AccessObjectKind, owner: &str) -> Self {
        Self { kind, key: Key::new("", format!("{PREFIX}:{owner}")) }
    }

    pub(super) fn namespace(cluster: &str) -> Self {
        Self { kind: AccessObjectKind::Namespace, key: Key::new("", cluster) }
    }

    pub(super) fn registration_binding(cluster: &str) -> Self {
        Self {
            kind: AccessObjectKind::RoleBinding,
            key: Key::new(cluster, format!("{PREFIX}:{cluster}:registration")),
        }
    }

    pub(super) fn work_binding(cluster: &str) -> Self {
        Self {
            kind: AccessObjectKind::RoleBinding,
            key: Key::new(cluster, format!("{PREFIX}:{cluster}:work")),
        }
    }

    fn desired(self, cluster: &str, settings: &Settings, mut object: Value) -> DesiredAccessObject {
        let ApiResource { api_version, kind, .. } = self.kind.resource();
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
        object["metadata"] = json!({"name": self.key.name, "labels": labels(cluster, settings)});
        DesiredAccessObject { reference: self, object }
    }
}

impl fmt::Display for AccessObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {:?} {}", self.kind, self.key)
    }
}

/// An access object as it should be applied.
pub(super) struct DesiredAccessObject {
    pub reference: AccessObjectRef,
    pub object: Value,
}

pub(super) fn labels(cluster: &str, settings: &Settings) -> BTreeMap<String, String> {
    settings.labels.clone().into_iter().chain([(CLUSTER_NAME_LABEL.to_owned(), cluster.to_owned())]).collect()
}

/// The ClusterRoles that all agents share, and the one binding for all of them.
pub(super) fn shared(settings: &Settings) -> [DesiredAccessObject; 4] {
    // No cluster's name has a colon, so this name cannot collide. The binding is to the group of all agents, so that it
    // outlasts a cluster's own bindings.
    const WORK_CRD: &str = "work:crd";
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": format!("{PREFIX}:{WORK_CRD}")},
        "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": ALL_AGENTS_GROUP}],
    });
    [
        role("registration", SHARED_ROLES_KEY, &cluster_agent::registration(), settings),
        role("work", SHARED_ROLES_KEY, &cluster_agent::work(), settings),
        role(WORK_CRD, SHARED_ROLES_KEY, &cluster_agent::work_crd(), settings),
        AccessObjectRef::cluster_scoped(AccessObjectKind::ClusterRoleBinding, WORK_CRD).desired(
            SHARED_ROLES_KEY,
            settings,
            binding,
        ),
    ]
}

/// The objects of an accepted cluster, in the order to create them.
pub(super) fn accepted(cluster: &ManagedCluster, settings: &Settings) -> [DesiredAccessObject; 5] {
    let name = &cluster.name_any();
    let subjects = agent_subjects(name, AgentIdentity::of(&cluster.metadata).as_ref());
    let subjects: Value = subjects
        .into_iter()
        .map(|(kind, name)| json!({"apiGroup": RBAC, "kind": kind, "name": name}))
        .collect();
    let bind = |reference: AccessObjectRef, role: &str| {
        let role = json!({"apiGroup": RBAC, "kind": "ClusterRole", "name": format!("{PREFIX}:{role}")});
        reference.desired(name, settings, json!({"roleRef": role, "subjects": subjects}))
    };
    let mut work = bind(AccessObjectRef::work_binding(name), "work");
    // The agent must be able to remove its works before it loses its permissions.
    work.object["metadata"]["finalizers"] = json!([WORK_FINALIZER]);
    let lists_csrs = !cluster.annotations().contains_key(WINDROSE_AGENT_ANNOTATION);
    [
        AccessObjectRef::namespace(name).desired(name, settings, json!({})),
        role(name, name, &cluster_agent::cluster_wide(name, lists_csrs), settings),
        bind(AccessObjectRef::cluster_scoped(AccessObjectKind::ClusterRoleBinding, name), name),
        bind(AccessObjectRef::registration_binding(name), "registration"),
        work,
    ]
}

pub(super) fn denied(cluster: &str, settings: &Settings) -> DesiredAccessObject {
    role(cluster, cluster, &cluster_agent::denied(cluster), settings)
}

/// The objects that a removal deletes at once: all but the namespace, which stays, and the work binding, which goes
/// last.
pub(super) fn revocable(cluster: &str) -> [AccessObjectRef; 3] {
    let [binding, role] = [AccessObjectKind::ClusterRoleBinding, AccessObjectKind::ClusterRole]
        .map(|kind| AccessObjectRef::cluster_scoped(kind, cluster));
    [AccessObjectRef::registration_binding(cluster), binding, role]
}

fn role(name: &str, cluster: &str, rules: &[PolicyRule], settings: &Settings) -> DesiredAccessObject {
    AccessObjectRef::cluster_scoped(AccessObjectKind::ClusterRole, name).desired(
        cluster,
        settings,
        json!({"rules": rules}),
    )
}

/// An access object as it is on the hub: its metadata, and a hash of its content.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "RawAccessObject")]
pub(crate) struct CachedAccessObject(Arc<(AccessObjectMeta, String)>);

#[derive(Deserialize)]
struct RawAccessObject {
    metadata: AccessObjectMeta,
    #[serde(flatten)]
    content: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AccessObjectMeta {
    uid: String,
    resource_version: String,
    deletion_timestamp: Option<String>,
    finalizers: Vec<String>,
    labels: BTreeMap<String, String>,
}

impl From<RawAccessObject> for CachedAccessObject {
    fn from(RawAccessObject { metadata, content }: RawAccessObject) -> Self {
        Self(Arc::new((metadata, content_hash(&content))))
    }
}

fn content_hash(object: &Value) -> String {
    hash::of_json(json!([object["rules"], object["roleRef"], object["subjects"]]))
}

impl CachedAccessObject {
    fn meta(&self) -> &AccessObjectMeta {
        &self.0.0
    }

    pub(crate) fn cluster(&self) -> Option<Arc<str>> {
        self.meta().labels.get(CLUSTER_NAME_LABEL).map(|name| name.as_str().into())
    }

    pub(super) fn preconditions(&self) -> Preconditions<'_> {
        Preconditions { uid: &self.meta().uid, resource_version: &self.meta().resource_version }
    }

    pub(super) fn is_terminating(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    /// The other finalizers, or `None` if the object does not have [`WORK_FINALIZER`].
    pub(super) fn finalizers_without_ours(&self) -> Option<Vec<&String>> {
        let (ours, others): (Vec<_>, _) =
            self.meta().finalizers.iter().partition(|name| *name == WORK_FINALIZER);
        (!ours.is_empty()).then_some(others)
    }

    /// Whether the object needs no write. Extra labels and finalizers are allowed.
    pub(super) fn satisfies(&self, DesiredAccessObject { object, .. }: &DesiredAccessObject) -> bool {
        let mut labels = object["metadata"]["labels"].as_object().into_iter().flatten();
        self.0.1 == content_hash(object)
            && labels.all(|(key, value)| self.meta().labels.get(key).is_some_and(|actual| value == actual))
            && (object["metadata"]["finalizers"].is_null() || self.finalizers_without_ours().is_some())
    }
}
