//! The objects that a cluster's access consists of. No I/O.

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
    ALL_AGENTS_GROUP, AgentIdentity, CLUSTER_NAME_LABEL, ManagedCluster, OWN_AGENT_ANNOTATION, agent_subjects,
};
use windrose_api::digest;
use windrose_api::work::WORK_FINALIZER;
use windrose_controller::{Guard, Key};
use windrose_rbac::member;

use super::SHARED;
use crate::options::Settings;

const PREFIX: &str = "open-cluster-management:managedcluster";
const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Namespace,
    ClusterRole,
    ClusterRoleBinding,
    RoleBinding,
}

impl Kind {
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

/// Names one of the objects.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub kind: Kind,
    pub key: Key,
}

impl Part {
    fn global(kind: Kind, owner: &str) -> Self {
        Self { kind, key: Key::new("", format!("{PREFIX}:{owner}")) }
    }

    pub(super) fn namespace(cluster: &str) -> Self {
        Self { kind: Kind::Namespace, key: Key::new("", cluster) }
    }

    pub(super) fn registration_binding(cluster: &str) -> Self {
        Self { kind: Kind::RoleBinding, key: Key::new(cluster, format!("{PREFIX}:{cluster}:registration")) }
    }

    pub(super) fn work_binding(cluster: &str) -> Self {
        Self { kind: Kind::RoleBinding, key: Key::new(cluster, format!("{PREFIX}:{cluster}:work")) }
    }

    fn with(self, cluster: &str, settings: &Settings, mut object: Value) -> Wanted {
        let ApiResource { api_version, kind, .. } = self.kind.resource();
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
        object["metadata"] = json!({"name": self.key.name, "labels": labels(cluster, settings)});
        Wanted { part: self, object }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {:?} {}", self.kind, self.key)
    }
}

pub(super) struct Wanted {
    pub part: Part,
    pub object: Value,
}

pub(super) fn labels(cluster: &str, settings: &Settings) -> BTreeMap<String, String> {
    settings.labels.clone().into_iter().chain([(CLUSTER_NAME_LABEL.to_owned(), cluster.to_owned())]).collect()
}

pub(super) fn shared(settings: &Settings) -> [Wanted; 4] {
    // No cluster's name has a colon. The binding is to all agents, so that it outlasts a cluster's own.
    const WORK_CRD: &str = "work:crd";
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": format!("{PREFIX}:{WORK_CRD}")},
        "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": ALL_AGENTS_GROUP}],
    });
    [
        role("registration", SHARED, &member::registration(), settings),
        role("work", SHARED, &member::work(), settings),
        role(WORK_CRD, SHARED, &member::work_crd(), settings),
        Part::global(Kind::ClusterRoleBinding, WORK_CRD).with(SHARED, settings, binding),
    ]
}

/// In the order of their creation.
pub(super) fn accepted(cluster: &ManagedCluster, settings: &Settings) -> [Wanted; 5] {
    let name = &cluster.name_any();
    let subjects = agent_subjects(name, AgentIdentity::of(&cluster.metadata).as_ref());
    let subjects: Value = subjects
        .into_iter()
        .map(|(kind, name)| json!({"apiGroup": RBAC, "kind": kind, "name": name}))
        .collect();
    let bind = |reference: Part, role: &str| {
        let role = json!({"apiGroup": RBAC, "kind": "ClusterRole", "name": format!("{PREFIX}:{role}")});
        reference.with(name, settings, json!({"roleRef": role, "subjects": subjects}))
    };
    let mut work = bind(Part::work_binding(name), "work");
    // The agent must be able to remove its works before it loses its permissions.
    work.object["metadata"]["finalizers"] = json!([WORK_FINALIZER]);
    let lists_csrs = !cluster.annotations().contains_key(OWN_AGENT_ANNOTATION);
    [
        Part::namespace(name).with(name, settings, json!({})),
        role(name, name, &member::cluster_wide(name, lists_csrs), settings),
        bind(Part::global(Kind::ClusterRoleBinding, name), name),
        bind(Part::registration_binding(name), "registration"),
        work,
    ]
}

pub(super) fn denied(cluster: &str, settings: &Settings) -> Wanted {
    role(cluster, cluster, &member::denied(cluster), settings)
}

/// Everything but the namespace, which stays, and the work binding, which goes last.
pub(super) fn revocable(cluster: &str) -> [Part; 3] {
    let [binding, role] =
        [Kind::ClusterRoleBinding, Kind::ClusterRole].map(|kind| Part::global(kind, cluster));
    [Part::registration_binding(cluster), binding, role]
}

fn role(name: &str, cluster: &str, rules: &[PolicyRule], settings: &Settings) -> Wanted {
    Part::global(Kind::ClusterRole, name).with(cluster, settings, json!({"rules": rules}))
}

/// One of the objects as it is on the hub, with its content as a digest.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct Held(Arc<(Metadata, String)>);

#[derive(Deserialize)]
struct Wire {
    metadata: Metadata,
    #[serde(flatten)]
    content: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    resource_version: String,
    deletion_timestamp: Option<String>,
    finalizers: Vec<String>,
    labels: BTreeMap<String, String>,
}

impl From<Wire> for Held {
    fn from(Wire { metadata, content }: Wire) -> Self {
        Self(Arc::new((metadata, content_digest(&content))))
    }
}

fn content_digest(object: &Value) -> String {
    digest::of_json(json!([object["rules"], object["roleRef"], object["subjects"]]))
}

impl Held {
    fn meta(&self) -> &Metadata {
        &self.0.0
    }

    pub(crate) fn cluster(&self) -> Option<Arc<str>> {
        self.meta().labels.get(CLUSTER_NAME_LABEL).map(|name| name.as_str().into())
    }

    pub(super) fn guard(&self) -> Guard<'_> {
        Guard { uid: &self.meta().uid, resource_version: &self.meta().resource_version }
    }

    pub(super) fn is_terminating(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    /// `None` if it does not have ours.
    pub(super) fn finalizers_without_ours(&self) -> Option<Vec<&String>> {
        let (ours, others): (Vec<_>, _) = self.meta().finalizers.iter().partition(|name| *name == WORK_FINALIZER);
        (!ours.is_empty()).then_some(others)
    }

    /// Further labels and finalizers do no harm.
    pub(super) fn satisfies(&self, Wanted { object, .. }: &Wanted) -> bool {
        let mut labels = object["metadata"]["labels"].as_object().into_iter().flatten();
        self.0.1 == content_digest(object)
            && labels.all(|(key, value)| self.meta().labels.get(key).is_some_and(|actual| value == actual))
            && (object["metadata"]["finalizers"].is_null() || self.finalizers_without_ours().is_some())
    }
}
