//! The service account of each component, with its roles and bindings.

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use kube::ResourceExt;
use windrose_api::cluster::{ALL_AGENTS_GROUP, BOOTSTRAP_ACCOUNT, CLUSTERADM_ACCOUNT, CLUSTERADM_NAMESPACE};
use windrose_api::groups::RBAC;
use windrose_api::object::{Object, meta};
use windrose_api::operator::WorkPermissions;
use windrose_api::{HubService, revisions_namespace};

use crate::{cluster_agent, rules};

/// A ServiceAccount with the roles and bindings that give it its permissions.
#[derive(Clone, Debug)]
pub struct ServiceIdentity {
    pub account: ServiceAccount,
    /// Permissions in every namespace.
    pub cluster_wide: Option<(ClusterRole, ClusterRoleBinding)>,
    /// Permissions in single namespaces, the account's own first.
    pub namespaced: Vec<(Role, RoleBinding)>,
}

impl ServiceIdentity {
    /// For a hub service that runs in `namespace`.
    pub fn of_service(service: HubService, namespace: &str) -> Self {
        let mut identity = Self::new(
            &service.object_name(),
            namespace,
            rules::of_service(service),
            rules::in_own_namespace(service),
        )
        .with_namespaced_rules(&revisions_namespace(namespace), rules::on_revisions(service));
        // Whoever stores the bundles needs the agents to read them.
        if service == HubService::Fanout {
            identity.namespaced.push(bundle_readers(&revisions_namespace(namespace)));
        }
        identity
    }

    /// For the holders of join tokens, on the hub whose services run in `namespace`.
    pub fn of_bootstrap(namespace: &str) -> Self {
        Self::new(BOOTSTRAP_ACCOUNT, namespace, rules::of_bootstrap(), Vec::new())
    }

    /// For the holders of `clusteradm`'s tokens. Its role and binding have a name of ours, since a hub that Open Cluster
    /// Management installed may have a binding with the account's name, and a binding's role cannot change.
    pub fn of_clusteradm() -> Self {
        let account = ServiceAccount {
            metadata: meta(CLUSTERADM_NAMESPACE, CLUSTERADM_ACCOUNT),
            ..ServiceAccount::default()
        };
        Self::of_account(account)
            .with_cluster_wide_rules("windrose-clusteradm-bootstrap", rules::of_clusteradm())
    }

    /// For a work agent that uses a token instead of registering. It reaches its cluster's works only.
    pub fn of_agent_on_hub(cluster: &str) -> Self {
        Self::new("windrose-agent", cluster, Vec::new(), rules::of_agent_on_hub())
    }

    /// For an agent that runs in `namespace` on the cluster that it manages. It may apply any kind.
    pub fn of_agent_on_cluster(namespace: &str) -> Self {
        Self::new("windrose-agent", namespace, rules::of_agent_on_cluster(WorkPermissions::All), Vec::new())
    }

    /// Like [`Self::of_agent_on_cluster`], but with [`WorkPermissions::Restricted`].
    pub fn of_restricted_agent_on_cluster(namespace: &str) -> Self {
        let rules = rules::of_agent_on_cluster(WorkPermissions::Restricted);
        Self::new("windrose-agent", namespace, rules, Vec::new())
    }

    pub fn objects(&self) -> Vec<Object> {
        let mut objects = vec![Object::of(&self.account)];
        objects.extend(self.cluster_wide.iter().flat_map(|pair| [Object::of(&pair.0), Object::of(&pair.1)]));
        objects.extend(self.namespaced.iter().flat_map(|pair| [Object::of(&pair.0), Object::of(&pair.1)]));
        objects
    }

    pub fn new(
        name: &str,
        namespace: &str,
        cluster_wide: Vec<PolicyRule>,
        own_namespace_rules: Vec<PolicyRule>,
    ) -> Self {
        let account = ServiceAccount { metadata: meta(namespace, name), ..ServiceAccount::default() };
        Self::of_account(account)
            .with_cluster_wide_rules(name, cluster_wide)
            .with_namespaced_rules(namespace, own_namespace_rules)
    }

    fn of_account(account: ServiceAccount) -> Self {
        Self { account, cluster_wide: None, namespaced: Vec::new() }
    }

    fn with_cluster_wide_rules(mut self, name: &str, rules: Vec<PolicyRule>) -> Self {
        if !rules.is_empty() {
            let role = ClusterRole { metadata: meta("", name), rules: Some(rules), aggregation_rule: None };
            let binding = ClusterRoleBinding {
                metadata: meta("", name),
                role_ref: role_ref("ClusterRole", name),
                subjects: Some(vec![subject(&self.account)]),
            };
            self.cluster_wide = Some((role, binding));
        }
        self
    }

    fn with_namespaced_rules(mut self, namespace: &str, rules: Vec<PolicyRule>) -> Self {
        if !rules.is_empty() {
            let name = self.account.name_any();
            let role = Role { metadata: meta(namespace, &name), rules: Some(rules) };
            let subjects = Some(vec![subject(&self.account)]);
            let binding =
                RoleBinding { metadata: role.metadata.clone(), role_ref: role_ref("Role", &name), subjects };
            self.namespaced.push((role, binding));
        }
        self
    }
}

fn bundle_readers(namespace: &str) -> (Role, RoleBinding) {
    const NAME: &str = "windrose-bundle-reader";
    let role = Role { metadata: meta(namespace, NAME), rules: Some(cluster_agent::bundles()) };
    let agents = Subject {
        api_group: Some(RBAC.to_owned()),
        kind: "Group".to_owned(),
        name: ALL_AGENTS_GROUP.to_owned(),
        namespace: None,
    };
    let binding = RoleBinding {
        metadata: role.metadata.clone(),
        role_ref: role_ref("Role", NAME),
        subjects: Some(vec![agents]),
    };
    (role, binding)
}

pub(crate) fn role_ref(kind: &str, name: &str) -> RoleRef {
    RoleRef { api_group: RBAC.to_owned(), kind: kind.to_owned(), name: name.to_owned() }
}

pub(crate) fn subject(account: &ServiceAccount) -> Subject {
    Subject {
        kind: "ServiceAccount".to_owned(),
        name: account.name_any(),
        namespace: account.namespace(),
        api_group: None,
    }
}
