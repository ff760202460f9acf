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
mod rules;
pub mod takeover;
mod workload;

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use windrose_api::operator::WorkPermissions;

pub use crate::gates::Gates;
pub use crate::workload::{NAME_LABEL, PULL_SECRET, Surroundings, TLS_PROFILE};

/// The account whose tokens invitations carry, in the namespace of the hub's services.
pub const BOOTSTRAP_ACCOUNT: &str = "windrose-bootstrap";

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
    /// Rights in the account's own namespace.
    pub namespaced: Option<(Role, RoleBinding)>,
}

impl Identity {
    /// For a hub service that runs in `namespace`.
    pub fn of_service(service: Service, namespace: &str) -> Self {
        Self::new(&service.account(), namespace, rules::of_service(service), rules::at_home(service))
    }

    /// For the broker of the hub whose services run in `namespace`.
    pub fn of_broker(namespace: &str) -> Self {
        Self::new("windrose-broker", namespace, rules::of_broker(), rules::of_broker_at_home())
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

    fn new(name: &str, namespace: &str, cluster_wide: Vec<PolicyRule>, namespaced: Vec<PolicyRule>) -> Self {
        let global = ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() };
        let local = ObjectMeta { namespace: Some(namespace.to_owned()), ..global.clone() };
        let subjects = Some(vec![Subject {
            kind: "ServiceAccount".to_owned(),
            name: name.to_owned(),
            namespace: Some(namespace.to_owned()),
            api_group: None,
        }]);
        let role_ref = |kind: &str| RoleRef {
            api_group: "rbac.authorization.k8s.io".to_owned(),
            kind: kind.to_owned(),
            name: name.to_owned(),
        };
        Self {
            account: ServiceAccount { metadata: local.clone(), ..ServiceAccount::default() },
            cluster_wide: (!cluster_wide.is_empty()).then(|| {
                let role = ClusterRole {
                    metadata: global.clone(),
                    rules: Some(cluster_wide),
                    aggregation_rule: None,
                };
                let role_ref = role_ref("ClusterRole");
                (role, ClusterRoleBinding { metadata: global, role_ref, subjects: subjects.clone() })
            }),
            namespaced: (!namespaced.is_empty()).then(|| {
                let role = Role { metadata: local.clone(), rules: Some(namespaced) };
                (role, RoleBinding { metadata: local, role_ref: role_ref("Role"), subjects })
            }),
        }
    }
}
