//! A template add-on's identity on the hub, and the RBAC objects that give it its permissions.
//!
//! Both are derived from the template. A cluster's agent can write the instance's status, so no subject that is granted
//! anything is read from there.

use serde::Deserialize;
use serde_json::{Value, json};
use windrose_api::addon::{
    AddOnTemplateSpec, HubPermission, KubeClientDriver, PermissionType, Registration, RegistrationSubject,
    RegistrationType, RoleRef, SubjectIdentity, TemplateRegistration, cluster_group, token_account,
    token_user,
};
use windrose_api::cluster::{
    ADDON_NAME_LABEL, AgentIdentity, CLIENT_SIGNER, CLUSTER_NAME_LABEL, agent_subjects,
};
use windrose_api::{HubService, hash};
use windrose_controller::Key;

const RBAC: &str = "rbac.authorization.k8s.io";
/// Marks the RoleBindings of hub permissions.
pub(crate) const TEMPLATE_LABEL: &str = "open-cluster-management.io/addon-template-name";
/// Marks the objects that the token driver needs.
pub(crate) const TOKEN_LABEL: &str = "addon.open-cluster-management.io/token-infrastructure";
/// On the token driver's ServiceAccount: the agent that it was created for. The next agent gets a new account, which
/// ends the tokens of this one.
const AGENT_ANNOTATION: &str = "windrose.dev/issued-to";
const TOKEN_ADDON_LABEL: &str = "addon.open-cluster-management.io/name";

pub(crate) fn signer_of(registration: &TemplateRegistration) -> Result<&str, String> {
    match (registration.r#type, &registration.custom_signer) {
        (RegistrationType::KubeClient, _) => Ok(CLIENT_SIGNER),
        (RegistrationType::CustomSigner, Some(signer)) if signer.signer_name != CLIENT_SIGNER => {
            Ok(&signer.signer_name)
        }
        (_, Some(_)) => Err(format!("a registration for {CLIENT_SIGNER} must have the type KubeClient")),
        (_, None) => Err("a registration of the type CustomSigner has no customSigner".to_owned()),
    }
}

/// The group that only the certificates have which the cluster's present agent obtained for the add-on. Kubernetes
/// cannot revoke a certificate, so the add-on's permissions are bound to this group, and move with the agent's own.
fn group_under_agent(instance: &Key, identity: &AgentIdentity) -> Option<String> {
    let agent = identity.agent.as_ref()?;
    Some(format!("{}:issued-to:{agent}", cluster_group(&instance.namespace, &instance.name)))
}

/// The credentials that the cluster's agent should obtain.
pub(crate) fn registrations(
    template: &AddOnTemplateSpec,
    instance: &Key,
    agent: Option<&AgentIdentity>,
    driver: Option<KubeClientDriver>,
) -> Vec<Registration> {
    let Key { namespace: cluster, name: addon } = instance;
    let group = cluster_group(cluster, addon);
    let own = SubjectIdentity {
        user: format!("{group}:agent:{addon}-agent"),
        groups: vec![group, format!("system:open-cluster-management:addon:{addon}")],
    };
    let registration = |entry: &TemplateRegistration| {
        let plain = |identity| RegistrationSubject { identity, organization_unit: Vec::new() };
        let subject =
            match (entry.r#type, entry.custom_signer.as_ref().and_then(|signer| signer.subject.as_ref())) {
                (RegistrationType::KubeClient, _) if driver == Some(KubeClientDriver::Token) => {
                    plain(SubjectIdentity { user: token_user(cluster, addon), groups: Vec::new() })
                }
                (RegistrationType::KubeClient, _) => {
                    let mut identity = own.clone();
                    identity.groups.extend(agent.and_then(|agent| group_under_agent(instance, agent)));
                    plain(identity)
                }
                (RegistrationType::CustomSigner, subject) => {
                    subject.cloned().unwrap_or_else(|| plain(own.clone()))
                }
            };
        Some(Registration { signer_name: signer_of(entry).ok()?.to_owned(), subject: Some(subject) })
    };
    template.registration.iter().filter_map(registration).collect()
}

/// What an instance's RBAC object is for, which also decides its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum RbacPurpose {
    /// A RoleBinding for a hub permission.
    Permission,
    /// These three let the cluster's agent ask for the add-on's tokens.
    TokenAccount,
    TokenRole,
    TokenBinding,
}

/// A ServiceAccount, Role or RoleBinding that an instance should have.
#[derive(Clone, Debug)]
pub(crate) struct RbacObject {
    pub purpose: RbacPurpose,
    pub key: Key,
    pub object: Value,
}

/// What is kept of an existing ServiceAccount, Role or RoleBinding.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct CachedRbacObject {
    /// The instance that the object belongs to. `None` if it lacks an add-on's labels.
    pub instance: Option<Key>,
    /// We wrote the object, or the garbage collector will delete it with its owner. Otherwise other clusters may rely
    /// on it, and it must not be deleted.
    pub is_exclusive: bool,
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    /// The hash of what changes only by creating the object again: its `roleRef`, or its [`AGENT_ANNOTATION`].
    pub immutable: Box<str>,
    /// The hash of the other fields that we set.
    pub content: Box<str>,
}

impl From<Value> for CachedRbacObject {
    fn from(object: Value) -> Self {
        let meta = &object["metadata"];
        let labels = &object["metadata"]["labels"];
        let cluster = labels[CLUSTER_NAME_LABEL].as_str();
        let addon = match labels[TOKEN_LABEL].as_str() {
            Some("true") => labels[TOKEN_ADDON_LABEL].as_str(),
            _ => labels.get(TEMPLATE_LABEL).and(labels[ADDON_NAME_LABEL].as_str()),
        };
        let owner = &meta["ownerReferences"][0]["uid"];
        Self {
            instance: cluster
                .or(meta["namespace"].as_str())
                .zip(addon)
                .map(|(cluster, addon)| Key::new(cluster, addon)),
            is_exclusive: cluster.is_some() || !owner.is_null() || labels.get(TOKEN_LABEL).is_some(),
            uid: meta["uid"].as_str().unwrap_or_default().into(),
            resource_version: meta["resourceVersion"].as_str().unwrap_or_default().into(),
            immutable: hash::of_json(json!([object["roleRef"], meta["annotations"][AGENT_ANNOTATION]]))
                .into(),
            content: hash::of_json(json!([object["subjects"], object["rules"], owner])).into(),
        }
    }
}

/// Each role to bind, with the namespace to bind it in.
pub(crate) fn hub_permissions(
    template: &AddOnTemplateSpec,
    cluster: &str,
) -> Result<Vec<(String, RoleRef)>, String> {
    let clients = template
        .registration
        .iter()
        .filter(|registration| registration.r#type == RegistrationType::KubeClient);
    let wanted =
        clients.flat_map(|registration| &registration.kube_client).flat_map(|client| &client.hub_permissions);
    let permission = |permission: &HubPermission| match (
        permission.r#type,
        &permission.current_cluster,
        &permission.single_namespace,
    ) {
        (PermissionType::CurrentCluster, Some(current), _) => {
            let name = current.cluster_role_name.clone();
            Ok((
                cluster.to_owned(),
                RoleRef { api_group: RBAC.to_owned(), kind: "ClusterRole".to_owned(), name },
            ))
        }
        (PermissionType::SingleNamespace, _, Some(single)) => {
            Ok((single.namespace.clone(), RoleRef { api_group: RBAC.to_owned(), ..single.role_ref.clone() }))
        }
        (r#type, ..) => {
            Err(format!("a hub permission of the type {type:?} lacks the settings for that type"))
        }
    };
    wanted.map(permission).collect()
}

/// One binding for each permission, to this cluster's add-on alone.
pub(crate) fn bindings(
    permissions: &[(String, RoleRef)],
    instance: &Key,
    agent: Option<&AgentIdentity>,
    driver: Option<KubeClientDriver>,
    owner: &Value,
) -> Vec<RbacObject> {
    let Key { namespace: cluster, name: addon } = instance;
    let group = cluster_group(cluster, addon);
    let subjects = match (driver, agent) {
        (Some(KubeClientDriver::Token), _) => json!([subject("User", &token_user(cluster, addon))]),
        // The API server stores an empty list as none.
        (_, Some(agent)) => json!(group_under_agent(instance, agent).map(|group| [subject("Group", &group)])),
        (_, None) => {
            json!([subject("User", &format!("{group}:agent:{addon}-agent")), subject("Group", &group)])
        }
    };
    let mut objects: Vec<RbacObject> = Vec::new();
    for (namespace, role) in permissions {
        let is_cluster_namespace = **namespace == **cluster;
        let mut name = format!("open-cluster-management:{addon}:{}:agent", role.kind.to_lowercase());
        if !is_cluster_namespace || objects.iter().any(|other| *other.key.name == name) {
            name = format!("{name}:{cluster}:{}", &hash::of_bytes(&role.name)[..8]);
        }
        let mut object = json!({"roleRef": role, "subjects": subjects, "metadata": {
            "name": name, "labels": {ADDON_NAME_LABEL: addon, CLUSTER_NAME_LABEL: cluster,
                TEMPLATE_LABEL: ""}}});
        // The garbage collector treats an owner in another namespace as deleted.
        if is_cluster_namespace {
            object["metadata"]["ownerReferences"] = json!([owner]);
        }
        let key = Key::new(namespace.as_str(), name);
        if objects.iter().all(|other| other.key != key) {
            objects.push(RbacObject { purpose: RbacPurpose::Permission, key, object });
        }
    }
    objects
}

/// A ServiceAccount for the add-on, and the Role and RoleBinding that let the cluster's agent request its tokens,
/// directly or through the broker in `hub_namespace`.
pub(crate) fn token_infrastructure(
    instance: &Key,
    agent: Option<&AgentIdentity>,
    owner: &Value,
    hub_namespace: &str,
) -> Vec<RbacObject> {
    let Key { namespace: cluster, name: addon } = instance;
    let account = token_account(addon);
    let role = format!("{addon}-token-role");
    let rbac_object = |purpose, name: &str, mut object: Value| {
        let labels = json!({TOKEN_LABEL: "true", TOKEN_ADDON_LABEL: addon});
        object["metadata"] = json!({"name": name, "labels": labels, "ownerReferences": [owner]});
        RbacObject { purpose, key: Key::new(cluster.clone(), name), object }
    };
    let rule = json!({"apiGroups": [""], "resources": ["serviceaccounts/token"], "resourceNames": [account],
        "verbs": ["create"]});
    let mut subjects =
        Vec::from_iter(agent_subjects(cluster, agent).iter().map(|(kind, name)| subject(kind, name)));
    subjects.push(subject(
        "User",
        &format!("system:serviceaccount:{hub_namespace}:{}", HubService::Broker.object_name()),
    ));
    let mut service_account = rbac_object(RbacPurpose::TokenAccount, &account, json!({}));
    if let Some(AgentIdentity { agent, .. }) = agent {
        service_account.object["metadata"]["annotations"] =
            json!({AGENT_ANNOTATION: agent.as_deref().unwrap_or_default()});
    }
    vec![
        service_account,
        rbac_object(RbacPurpose::TokenRole, &role, json!({"rules": [rule]})),
        rbac_object(
            RbacPurpose::TokenBinding,
            &role,
            json!({"roleRef": {"apiGroup": RBAC, "kind": "Role", "name": role}, "subjects": subjects}),
        ),
    ]
}

fn subject(kind: &str, name: &str) -> Value {
    json!({"apiGroup": RBAC, "kind": kind, "name": name})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{key, read};

    const GROUP: &str = "system:open-cluster-management:cluster:c:addon:a";

    fn subjects(desired: &RbacObject) -> Vec<&Value> {
        desired.object["subjects"].as_array().unwrap().iter().map(|subject| &subject["name"]).collect()
    }

    #[test]
    fn a_permission_is_bound_to_one_clusters_add_on_under_a_name_of_its_own() {
        let role = |kind, name| read(&json!({"apiGroup": RBAC, "kind": kind, "name": name}));
        let permissions =
            [("c", "ClusterRole", "x"), ("c", "Role", "x"), ("c", "Role", "y"), ("n", "Role", "y")]
                .map(|(namespace, kind, name)| (namespace.to_owned(), role(kind, name)));
        let objects = bindings(&permissions, &key(), None, None, &json!("owner"));
        let expected = [
            ("c/open-cluster-management:a:clusterrole:agent", json!(["owner"])),
            ("c/open-cluster-management:a:role:agent", json!(["owner"])),
            ("c/open-cluster-management:a:role:agent:c:a1fce436", json!(["owner"])),
            ("n/open-cluster-management:a:role:agent:c:a1fce436", Value::Null),
        ];
        let labels = json!({"open-cluster-management.io/addon-name": "a", CLUSTER_NAME_LABEL: "c",
            "open-cluster-management.io/addon-template-name": ""});
        assert_eq!(objects.len(), expected.len());
        for (desired, (name, owners)) in objects.iter().zip(expected) {
            let metadata = &desired.object["metadata"];
            assert_eq!((&*desired.key.to_string(), &metadata["ownerReferences"]), (name, &owners));
            assert_eq!(metadata["labels"], labels);
            assert_eq!(subjects(desired), [&*format!("{GROUP}:agent:a-agent"), GROUP]);
        }
    }

    #[test]
    fn another_agent_gets_another_service_account() {
        let [first, second] = ["first", "second"].map(|agent| {
            let identity =
                AgentIdentity { agent: Some(agent.to_owned()), since: jiff::Timestamp::UNIX_EPOCH };
            let account = token_infrastructure(&key(), Some(&identity), &json!("owner"), "hub").remove(0);
            CachedRbacObject::from(account.object).immutable
        });
        assert_ne!(first, second);
    }

    #[test]
    fn only_the_clusters_agent_and_the_broker_may_ask_for_tokens() {
        let objects = token_infrastructure(&key(), None, &json!("owner"), "hub");
        assert!(objects.iter().map(|desired| desired.key.to_string()).eq([
            "c/a-agent",
            "c/a-token-role",
            "c/a-token-role"
        ]));
        let labels = json!({"addon.open-cluster-management.io/name": "a",
            "addon.open-cluster-management.io/token-infrastructure": "true"});
        assert!(objects.iter().all(|desired| desired.object["metadata"]["labels"] == labels));
        assert_eq!(objects[1].object["rules"][0]["resourceNames"], json!(["a-agent"]));
        let broker = "system:serviceaccount:hub:windrose-broker";
        assert_eq!(
            subjects(&objects[2]),
            ["system:open-cluster-management:c", "open-cluster-management:c", broker]
        );
    }
}
