//! The RBAC by which a team acts on this cluster.
//!
//! Each role is bound to a group, and a team's executor is in the groups that its work's grant names. So the bindings
//! are the same for every team and give nothing to any account, and a grant that the hub withdraws leaves no permission
//! behind.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, RoleBinding};
use serde_json::{Value, json};
use windrose_api::groups::RBAC;
use windrose_api::work::{Grant, ResourceIdentifier, ServerSideApply};

use super::BINDING_TIMEOUT;
use crate::cluster::{ClusterApi, Discovery, Error, Kind, Result, TargetObject, WriteMode};

/// What a granted kind allows: these verbs, on its objects and on these of their subresources.
pub(super) const GRANTED_VERBS: [&str; 8] =
    ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];
pub(super) const GRANTED_SUBRESOURCES: [&str; 3] = ["", "/status", "/finalizers"];

/// A RoleBinding or ClusterRoleBinding for one role that a team's grant gives.
pub(super) struct TeamBinding {
    /// Empty for the whole cluster.
    namespace: String,
    /// `None` for Kubernetes' role `admin`.
    resource: Option<ResourceIdentifier>,
}

impl TeamBinding {
    /// The bindings that a team needs for `target`, which must be within the grant. A role or a binding may pass on any
    /// kind that the team is granted, so writing one takes all of those.
    pub(super) async fn needed_for(
        discovery: &Discovery,
        grant: &Grant,
        target: &TargetObject,
        writes_rbac: bool,
    ) -> Result<Vec<Self>> {
        let mut bindings = Self::for_target(grant, target);
        for granted in grant.kinds.iter().filter(|_| writes_rbac) {
            let kind = discovery.kind_in_any_version(granted, BINDING_TIMEOUT).await?;
            bindings.extend(kind.and_then(|kind| Self::for_kind(kind, &target.key.namespace)));
        }
        Ok(bindings)
    }

    fn for_target(grant: &Grant, target: &TargetObject) -> Vec<Self> {
        let id = scoped_id(target);
        let admin =
            (!id.namespace.is_empty()).then(|| Self { namespace: id.namespace.clone(), resource: None });
        let kind = grant
            .has_kind(&target.kind.group, &target.kind.name)
            .then(|| Self { namespace: id.namespace.clone(), resource: Some(id) });
        admin.into_iter().chain(kind).collect()
    }

    /// The binding by which a team holds a granted `kind` in `namespace`. `None` if the kind cannot be held there, as a
    /// namespaced one cannot on the whole cluster.
    pub(super) fn for_kind(kind: Arc<Kind>, namespace: &str) -> Option<Self> {
        let is_scoped = kind.namespaced || kind.group_kind() == ("", "Namespace");
        let id = scoped_id(&TargetObject::new(kind, namespace, namespace));
        (!is_scoped || !namespace.is_empty())
            .then(|| Self { namespace: id.namespace.clone(), resource: Some(id) })
    }

    /// The group that the role is bound to, which is also the binding's name.
    pub(super) fn group(&self) -> String {
        match &self.resource {
            None => format!("windrose:team:{}", self.namespace),
            Some(id) => format!("windrose:team:{}:{}", self.namespace, qualified_resource(id)),
        }
    }

    /// An object that the group may patch once the binding is effective.
    pub(super) fn probe(&self) -> ResourceIdentifier {
        self.resource.clone().unwrap_or_else(|| ResourceIdentifier {
            group: RBAC.to_owned(),
            resource: "rolebindings".to_owned(),
            namespace: self.namespace.clone(),
            name: self.group(),
        })
    }

    /// Creates the namespace too. An existing namespace keeps its own Pod Security level.
    pub(super) async fn create(&self, api: &ClusterApi) -> Result<()> {
        if !self.namespace.is_empty() {
            let labels = json!({"pod-security.kubernetes.io/enforce": "baseline"});
            let namespace = TargetObject::new(Kind::of::<Namespace>(false), "", &self.namespace);
            let body = json!({"metadata": {"name": self.namespace, "labels": labels}});
            match api.create(&namespace, &body, WriteMode::Write).await {
                Ok(_) | Err(Error::AlreadyExists) => {}
                Err(error) => return Err(error),
            }
        }
        let role = self
            .resource
            .as_ref()
            .map_or("admin".to_owned(), |id| format!("windrose:team-kind:{}", qualified_resource(id)));
        if let Some(id) = &self.resource {
            let resources = GRANTED_SUBRESOURCES.map(|subresource| format!("{}{subresource}", id.resource));
            let rules = json!([{"apiGroups": [id.group], "resources": resources, "verbs": GRANTED_VERBS}]);
            apply(
                api,
                &TargetObject::new(Kind::of::<ClusterRole>(false), "", &role),
                json!({"rules": rules}),
            )
            .await?;
        }
        let kind = match self.namespace.is_empty() {
            true => Kind::of::<ClusterRoleBinding>(false),
            false => Kind::of::<RoleBinding>(true),
        };
        let binding = json!({
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
            "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": self.group()}],
        });
        apply(api, &TargetObject::new(kind, &self.namespace, &self.group()), binding).await
    }
}

/// As in the API server's authorizer, a Namespace is inside itself.
pub(super) fn scoped_id(target: &TargetObject) -> ResourceIdentifier {
    let id = target.id();
    match target.kind.group_kind() {
        ("", "Namespace") => ResourceIdentifier { namespace: id.name.clone(), ..id },
        _ => id,
    }
}

fn qualified_resource(ResourceIdentifier { group, resource, .. }: &ResourceIdentifier) -> String {
    if group.is_empty() { resource.clone() } else { format!("{resource}.{group}") }
}

async fn apply(api: &ClusterApi, target: &TargetObject, mut body: Value) -> Result<()> {
    body["apiVersion"] = target.kind.api_version().into();
    body["kind"] = target.kind.name.as_str().into();
    body["metadata"] = json!({"name": target.key.name});
    let settings = ServerSideApply {
        field_manager: "windrose-teams".to_owned(),
        force: true,
        ..ServerSideApply::default()
    };
    api.apply(target, &body, &settings, WriteMode::Write).await.map(drop)
}
