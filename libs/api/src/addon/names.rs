//! The names by which the hub, a cluster's agent and an add-on's own manager know each other.

use crate::cluster::CLIENT_SIGNER;

pub const GROUP: &str = "addon.open-cluster-management.io";
pub const ALPHA: &str = "addon.open-cluster-management.io/v1alpha1";
pub const BETA: &str = "addon.open-cluster-management.io/v1beta1";

/// Where an add-on runs unless something says otherwise.
pub const DEFAULT_INSTALL_NAMESPACE: &str = "open-cluster-management-agent-addon";
/// On a ManagedClusterAddOn: the cluster that runs its agent in place of the managed one.
pub const HOSTING_CLUSTER_ANNOTATION: &str = "addon.open-cluster-management.io/hosting-cluster-name";
/// Lets a ManagedClusterAddOn that is deleted with its CRD or its namespace leave its works behind.
pub const KEEP_WORKS_FINALIZER: &str = "windrose.dev/keep-works";

/// Condition: the add-on's agent works.
pub const AVAILABLE: &str = "Available";
/// Condition: the cluster has been given the configs that it should have.
pub const CONFIGURED: &str = "Configured";
/// Condition: the cluster is being updated to its configs.
pub const PROGRESSING: &str = "Progressing";
/// Condition: the add-on's works are applied.
pub const MANIFEST_APPLIED: &str = "ManifestApplied";
/// Condition, present only while False: the template names a variable that has no value.
pub const VARIABLES_DEFINED: &str = "VariablesDefined";
/// Condition: the add-on has its permissions on the hub.
pub const REGISTRATION_APPLIED: &str = "RegistrationApplied";
/// Condition: the add-on's service account exists. Agents read its uid from the message.
pub const TOKEN_INFRASTRUCTURE_READY: &str = "TokenInfrastructureReady";

/// The group that only this add-on on this cluster is in.
pub fn cluster_group(cluster: &str, addon: &str) -> String {
    format!("system:open-cluster-management:cluster:{cluster}:addon:{addon}")
}

/// The service account, in the cluster's namespace on the hub, behind the add-on's tokens.
pub fn token_account(addon: &str) -> String {
    format!("{addon}-agent")
}

pub fn token_user(cluster: &str, addon: &str) -> String {
    format!("system:serviceaccount:{cluster}:{}", token_account(addon))
}

/// The secret on the cluster that holds what this signer issued.
pub fn secret_name(addon: &str, signer: &str) -> String {
    match signer {
        CLIENT_SIGNER => format!("{addon}-hub-kubeconfig"),
        _ => format!("{addon}-{}-client-cert", signer.replace('/', "-")),
    }
}

/// The one host name in the add-on's certificates.
pub fn dns_name(addon: &str) -> String {
    format!("{addon}.{GROUP}")
}
