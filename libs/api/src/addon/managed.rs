use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    AddOnConfig, AddOnMeta, ConfigCoordinates, ConfigKind, ConfigName, ConfigVersion, SIGNER_PATTERN,
};
use crate::condition::Conditions;

/// What is special about the add-on on this cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "addon.open-cluster-management.io",
    version = "v1alpha1",
    kind = "ManagedClusterAddOn",
    doc = "An add-on on one cluster. It has the add-on's name, and its namespace is the cluster's name.",
    namespaced,
    status = "ManagedClusterAddOnStatus",
    shortname = "mca",
    shortname = "mcas",
    printcolumn(
        name = "Available",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Available")].status"#
    ),
    printcolumn(
        name = "Degraded",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Degraded")].status"#
    ),
    printcolumn(
        name = "Progressing",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Progressing")].status"#
    )
)]
#[serde(rename_all = "camelCase")]
pub struct ManagedClusterAddOnSpec {
    /// Where the agent puts the add-on's credentials while status.namespace is empty.
    #[serde(default = "super::default_install_namespace")]
    #[schemars(length(max = 63), pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub install_namespace: String,
    /// Configs for this cluster. They replace the placement's and the defaults of their kinds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub configs: Vec<AddOnConfig>,
}

/// What the hub, the add-on's manager and the cluster's agent report.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManagedClusterAddOnStatus {
    #[serde(flatten)]
    pub state: CommonAddOnStatus,
    /// The configs that the cluster has been given.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub config_references: Vec<NamedConfigReference>,
    /// The credentials that the cluster's agent obtains for the add-on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub registrations: Vec<Registration>,
    /// How the cluster's agent obtains credentials for the hub's API.
    pub kube_client_driver: Option<KubeClientDriver>,
    /// Kept for compatibility. It has no effect.
    pub add_on_configuration: Option<ConfigCoordinates>,
}

/// The part of the status that both versions share.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommonAddOnStatus {
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The namespace on the cluster in which the add-on runs and finds its credentials.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The kinds of config that the add-on's manager understands.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["group", "resource"]))]
    pub supported_configs: Vec<ConfigKind>,
    /// Who sets the condition Available.
    pub health_check: Option<HealthCheck>,
    /// The add-on's display name and description.
    pub add_on_meta: Option<AddOnMeta>,
    /// Objects that help to understand the add-on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub related_objects: Vec<RelatedObject>,
    /// When the cluster was given its configs.
    #[serde(rename = "turn")]
    pub rollout_start: Option<ConfigRolloutStart>,
}

/// When a rollout gave a cluster its configs, and from which version of the ClusterManagementAddOn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigRolloutStart {
    /// The cluster's start time. progressDeadline counts from here.
    pub since: Time,
    /// The uid of the ClusterManagementAddOn that the configs came from.
    pub add_on_uid: String,
    /// The generation of that object. Configs from an earlier one never replace these.
    pub add_on_generation: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct HealthCheck {
    /// Lease: the cluster's agent, from a Lease that has the add-on's name. Customized: the add-on's manager.
    #[serde(default)]
    pub mode: HealthMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HealthMode {
    #[default]
    Lease,
    Customized,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RelatedObject {
    /// The API group.
    pub group: String,
    /// The lower-case plural of the kind.
    pub resource: String,
    /// The namespace.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name.
    pub name: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigReference {
    #[serde(flatten)]
    pub kind: ConfigKind,
    /// The config that the cluster should run.
    pub desired_config: Option<ConfigVersion>,
    /// The config that it last ran successfully.
    pub last_applied_config: Option<ConfigVersion>,
    /// The generation of the config that was last seen.
    pub last_observed_generation: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamedConfigReference {
    #[serde(flatten)]
    pub reference: ConfigReference,
    #[serde(flatten)]
    pub name: ConfigName,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Registration {
    /// Who signs the certificate. kubernetes.io/kube-apiserver-client gives access to the hub's API.
    #[schemars(length(min = 5, max = 571), pattern(SIGNER_PATTERN))]
    pub signer_name: String,
    /// Whom the certificate names.
    pub subject: Option<RegistrationSubject>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RegistrationSubject {
    #[serde(flatten)]
    pub identity: SubjectIdentity,
    /// The organizational units.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub organization_unit: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SubjectIdentity {
    /// The user, which is a certificate's common name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub user: String,
    /// The groups, which are a certificate's organizations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KubeClientDriver {
    Csr,
    Token,
}
