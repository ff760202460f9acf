//! The names by which the hub and a cluster's agent know each other. All of them are stored.

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

/// On what the hub and the agent create for one cluster.
pub const CLUSTER_NAME_LABEL: &str = "open-cluster-management.io/cluster-name";
/// On the signing requests and works of an add-on.
pub const ADDON_NAME_LABEL: &str = "open-cluster-management.io/addon-name";
/// The annotations of its ManagedCluster that an agent may set.
pub const AGENT_ANNOTATION_PREFIX: &str = "agent.open-cluster-management.io";
/// On a signing request and its cluster: the agent is Windrose's, which never lists signing requests.
pub const WINDROSE_AGENT_ANNOTATION: &str = "windrose.dev/agent";
/// Set to `true` on a ManagedCluster, it lets the cluster's deletion delete its workloads. Otherwise they stay.
pub const REMOVE_WORKLOADS_ANNOTATION: &str = "windrose.dev/remove-workloads";
/// On a ManagedCluster: the ids of the orphaned works that its agent is to remove, with commas between them.
pub const REMOVE_ORPHANS_ANNOTATION: &str = "windrose.dev/remove-orphans";
/// In `status.agentFeatures`: the agent follows [`Retention`](crate::work::Retention).
pub const KEEPS_DATA_FEATURE: &str = "KeepsData";
/// In `status.agentFeatures`: the agent keeps a team's works within their [`Grant`](crate::work::Grant).
pub const TEAMS_FEATURE: &str = "Teams";
/// In `status.agentFeatures`: the agent fetches and opens the bundle that a [`BundleRef`](crate::work::BundleRef) names.
pub const BUNDLES_FEATURE: &str = "Bundles";
/// The message of a true `Available` condition from an agent that writes `status.agentFeatures`. Any other agent leaves
/// that field as it finds it, so the hub removes the field when it sees another message.
pub const AVAILABLE_MESSAGE: &str = "the cluster's API server answers its agent";
/// On a ManagedCluster: its [`AgentIdentity`], as JSON.
pub const AGENT_IDENTITY_ANNOTATION: &str = "windrose.dev/agent-identity";
/// On the ConfigMaps and Secrets that the registration service keeps in the hub's namespace. The value says what each
/// is for.
pub const REGISTRATION_LABEL: &str = "windrose.dev/registration";
/// The ServiceAccount, in the hub's namespace, whose tokens are embedded in join tokens.
pub const BOOTSTRAP_ACCOUNT: &str = "windrose-bootstrap";
/// The ServiceAccount that `clusteradm get token` asks a token of, and whose requests `clusteradm accept` approves.
pub const CLUSTERADM_ACCOUNT: &str = "agent-registration-bootstrap";
pub const CLUSTERADM_NAMESPACE: &str = "open-cluster-management";

/// The API group of the permissions to accept a cluster and to renew its certificate.
pub const REGISTER_GROUP: &str = "register.open-cluster-management.io";
pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client";
/// The signer of the certificates that the broker accepts.
pub const GRPC_SIGNER: &str = "open-cluster-management.io/grpc";
/// On a signing request that the broker has made: the user who asked it to.
pub const REQUESTER_ANNOTATION: &str = "open-cluster-management.io/csr-user";
/// The group that every agent is in.
pub const ALL_AGENTS_GROUP: &str = "system:open-cluster-management:managed-clusters";
/// A cluster of one of these names would share its group, or its role, with every other.
pub const RESERVED_CLUSTER_NAMES: [&str; 3] = ["managed-clusters", "registration", "work"];
/// The Lease that serves as the agent's heartbeat, in the cluster's namespace.
pub const CLUSTER_LEASE: &str = "managed-cluster-lease";

/// Condition, set by the hub.
pub const CLUSTER_ACCEPTED: &str = "HubAcceptedManagedCluster";
/// Condition, set by the agent once it is accepted.
pub const CLUSTER_JOINED: &str = "ManagedClusterJoined";
/// Condition. The agent sets True and False, and the hub Unknown.
pub const CLUSTER_AVAILABLE: &str = "ManagedClusterConditionAvailable";
/// Condition, set by the hub from the times in the lease.
pub const CLOCK_SYNCED: &str = "ManagedClusterConditionClockSynced";

pub const UNREACHABLE_TAINT: &str = "cluster.open-cluster-management.io/unreachable";
pub const UNAVAILABLE_TAINT: &str = "cluster.open-cluster-management.io/unavailable";

/// The one agent that has a cluster's permissions. Kubernetes cannot revoke a certificate, so they are bound to its
/// user, and move to the next agent that is approved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentIdentity {
    /// `None` from the cluster's removal until another agent is approved.
    pub agent: Option<String>,
    pub since: Timestamp,
}

impl AgentIdentity {
    pub fn of(object: &ObjectMeta) -> Option<Self> {
        serde_json::from_str(object.annotations.as_ref()?.get(AGENT_IDENTITY_ANNOTATION)?).ok()
    }

    pub fn annotation(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// The group in the certificates of the cluster's agents.
pub fn agent_group(cluster: &str) -> String {
    format!("system:open-cluster-management:{cluster}")
}

/// Both groups that get the cluster's permissions. The second is for identities that cannot be `system:`.
pub fn agent_groups(cluster: &str) -> [String; 2] {
    [agent_group(cluster), format!("open-cluster-management:{cluster}")]
}

/// The kind and name of each RBAC subject that gets the cluster's permissions. Until the hub has seen an agent
/// approved, as for a cluster that joined an earlier hub, that is every certificate for the cluster.
pub fn agent_subjects(cluster: &str, identity: Option<&AgentIdentity>) -> Vec<(&'static str, String)> {
    let [certified, other] = agent_groups(cluster);
    let certified = match identity {
        Some(identity) => identity.agent.as_ref().map(|agent| ("User", agent_user(cluster, agent))),
        None => Some(("Group", certified)),
    };
    certified.into_iter().chain([("Group", other)]).collect()
}

/// The user in one agent's certificate.
pub fn agent_user(cluster: &str, agent: &str) -> String {
    format!("{}:{agent}", agent_group(cluster))
}

/// Checks that a cluster may have this name. The error is the reason, to follow "the cluster's name".
pub fn check_cluster_name(name: &str) -> Result<(), &'static str> {
    let is_label = name.len() <= 63
        && name.trim_matches('-') == name
        && name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-');
    match name {
        _ if name.is_empty() || !is_label => {
            Err("must be a namespace's name: 1 to 63 lower-case letters, digits and inner dashes")
        }
        _ if RESERVED_CLUSTER_NAMES.contains(&name) => {
            Err("is the name of a group or role that all agents share")
        }
        _ => Ok(()),
    }
}

/// The duration for `leaseDurationSeconds`. Zero or less means the default.
pub fn lease_duration(seconds: i32) -> std::time::Duration {
    std::time::Duration::from_secs(u64::try_from(seconds).ok().filter(|&seconds| seconds > 0).unwrap_or(60))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_is_named_like_a_namespace_and_not_like_what_agents_share() {
        for name in ["a", "0-a", &"a".repeat(63)] {
            assert_eq!(check_cluster_name(name), Ok(()));
        }
        for name in ["", "A", "a.b", "-a", "a-", "a:b", &"a".repeat(64), "managed-clusters", "work"] {
            assert!(check_cluster_name(name).is_err(), "{name}");
        }
    }
}
