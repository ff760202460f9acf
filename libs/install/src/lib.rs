//! The Kubernetes objects that install each part of Windrose. Nothing here does I/O.
//!
//! The operator and `k8s/` are made from them. The sandbox installs the same identities and rights,
//! so every integration test shows that they are enough.

pub mod admission;
pub mod agent;
mod companions;
mod gates;
pub mod hub;
#[cfg(test)]
mod kustomize;
pub mod member;
pub mod object;
pub mod operator;
pub mod roles;
mod rules;
pub mod takeover;
mod workload;

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use kube::ResourceExt;
use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, BROKER_ACCOUNT};
use windrose_api::operator::WorkPermissions;
use windrose_api::revisions_namespace;

pub use crate::gates::Gates;
use crate::object::meta;
pub use crate::workload::{NAME_LABEL, PULL_SECRET, Surroundings, TLS_PROFILE};

/// A hub service that talks to Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    Placement,
    Fanout,
    Status,
    Addon,
    Registration,
    Webhook,
}

impl Service {
    pub const ALL: [Self; 6] =
        [Self::Placement, Self::Fanout, Self::Status, Self::Addon, Self::Registration, Self::Webhook];

    /// The word after `windrose serve`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Placement => "placement",
            Self::Fanout => "fanout",
            Self::Status => "status",
            Self::Addon => "addon",
            Self::Registration => "registration",
            Self::Webhook => "webhook",
        }
    }

    /// The name of its ServiceAccount.
    pub fn account(self) -> String {
        format!("windrose-{}", self.name())
    }
}

/// A service account and what it may do.
#[derive(Clone, Debug)]
pub struct Identity {
    pub account: ServiceAccount,
    /// Rights in every namespace.
    pub cluster_wide: Option<(ClusterRole, ClusterRoleBinding)>,
    /// Permissions in single namespaces, the account's own first.
    pub namespaced: Vec<(Role, RoleBinding)>,
}

impl Identity {
    /// For a hub service that runs in `namespace`.
    pub fn of_service(service: Service, namespace: &str) -> Self {
        Self::new(&service.account(), namespace, rules::of_service(service), rules::at_home(service))
            .within(&revisions_namespace(namespace), rules::on_revisions(service))
    }

    /// For the broker of the hub whose services run in `namespace`.
    pub fn of_broker(namespace: &str) -> Self {
        Self::new(BROKER_ACCOUNT, namespace, rules::of_broker(), rules::of_broker_at_home())
            .within(&revisions_namespace(namespace), rules::of_broker_on_revisions())
    }

    /// For whoever holds an invitation to the hub whose services run in `namespace`.
    pub fn of_bootstrap(namespace: &str) -> Self {
        Self::new(BOOTSTRAP_ACCOUNT, namespace, rules::of_bootstrap(), Vec::new())
    }

    /// For a work agent that uses a token instead of registering. It reaches its cluster's works only.
    pub fn of_agent_on_hub(cluster: &str) -> Self {
        Self::new("windrose-agent", cluster, Vec::new(), rules::of_agent_on_hub())
    }

    /// For an agent that runs in `namespace` on the cluster that it manages. It may apply any kind.
    pub fn of_agent_on_cluster(namespace: &str) -> Self {
        Self::new("windrose-agent", namespace, rules::of_agent_on_cluster(WorkPermissions::All), Vec::new())
    }

    /// The same with [`WorkPermissions::Restricted`].
    pub fn of_restricted_agent_on_cluster(namespace: &str) -> Self {
        let rules = rules::of_agent_on_cluster(WorkPermissions::Restricted);
        Self::new("windrose-agent", namespace, rules, Vec::new())
    }

    fn new(name: &str, namespace: &str, cluster_wide: Vec<PolicyRule>, at_home: Vec<PolicyRule>) -> Self {
        let account = ServiceAccount { metadata: meta(namespace, name), ..ServiceAccount::default() };
        let mut identity = Self { account, cluster_wide: None, namespaced: Vec::new() };
        if !cluster_wide.is_empty() {
            let role =
                ClusterRole { metadata: meta("", name), rules: Some(cluster_wide), aggregation_rule: None };
            let binding = ClusterRoleBinding {
                metadata: meta("", name),
                role_ref: role_ref("ClusterRole", name),
                subjects: Some(vec![subject(&identity.account)]),
            };
            identity.cluster_wide = Some((role, binding));
        }
        identity.within(namespace, at_home)
    }

    fn within(mut self, namespace: &str, rules: Vec<PolicyRule>) -> Self {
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

fn role_ref(kind: &str, name: &str) -> RoleRef {
    RoleRef { api_group: rules::RBAC.to_owned(), kind: kind.to_owned(), name: name.to_owned() }
}

fn subject(account: &ServiceAccount) -> Subject {
    Subject {
        kind: "ServiceAccount".to_owned(),
        name: account.name_any(),
        namespace: account.namespace(),
        api_group: None,
    }
}
