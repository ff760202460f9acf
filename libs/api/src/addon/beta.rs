//! `v1beta1` of the two kinds whose versions differ. These types only give the CRDs their schema.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AddOnConfig, CommonAddOnSpec, CommonAddOnStatus, ConfigReference, DefaultConfigReference,
    InstallProgression, KubeClientDriver, SIGNER_PATTERN, SubjectIdentity,
};
use crate::condition::Conditions;
use crate::work::RemovalStatus;

/// How the add-on is configured, and where it is installed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "addon.open-cluster-management.io",
    version = "v1beta1",
    kind = "ClusterManagementAddOn",
    doc = "An add-on of the fleet. Each cluster that runs it has a ManagedClusterAddOn of the same name.",
    status = "ClusterManagementAddOnStatus",
    printcolumn(name = "Display Name", type_ = "string", json_path = ".spec.addOnMeta.displayName")
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterManagementAddOnSpec {
    #[serde(flatten)]
    install: CommonAddOnSpec,
    /// The configs for clusters that are given no others. Listing addontemplates makes it a template
    /// add-on. The name __reserved_no_default__ lists a kind without a default.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["group", "resource"]))]
    default_configs: Option<Vec<AddOnConfig>>,
}

/// The configs in force, and how far each placement has come.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterManagementAddOnStatus {
    /// The default configs.
    default_config_references: Option<Vec<DefaultConfigReference>>,
    /// One entry for each placement.
    install_progressions: Option<Vec<InstallProgression>>,
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    conditions: Conditions,
    /// The recent and the blocked removals.
    removal: Option<RemovalStatus>,
}

/// What is special about the add-on on this cluster.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "addon.open-cluster-management.io",
    version = "v1beta1",
    kind = "ManagedClusterAddOn",
    doc = "An add-on on one cluster. It has the add-on's name, and its namespace is the cluster's name.",
    namespaced,
    status = "ManagedClusterAddOnStatus",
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
pub struct ManagedClusterAddOnSpec {
    /// Configs for this cluster. They replace the placement's and the defaults of their kinds.
    configs: Option<Vec<AddOnConfig>>,
}

/// What the hub, the add-on's manager and the cluster's agent report.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManagedClusterAddOnStatus {
    #[serde(flatten)]
    state: CommonAddOnStatus,
    /// The configs that the cluster has been given.
    config_references: Option<Vec<ConfigReference>>,
    /// The credentials that the cluster's agent obtains for the add-on.
    registrations: Option<Vec<Registration>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Registration {
    /// Which of the fields beside this one is set.
    r#type: RegistrationType,
    /// Credentials for the hub's API.
    kube_client: Option<KubeClient>,
    /// A certificate from another signer.
    custom_signer: Option<CustomSigner>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum RegistrationType {
    KubeClient,
    CustomSigner,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
struct KubeClient {
    /// How the cluster's agent obtains them.
    driver: Option<KubeClientDriver>,
    /// Whom they name.
    subject: Option<SubjectIdentity>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct CustomSigner {
    /// Who signs the certificate.
    #[schemars(length(min = 5, max = 571), pattern(SIGNER_PATTERN))]
    signer_name: String,
    /// Whom it names.
    subject: Option<Subject>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Subject {
    #[serde(flatten)]
    identity: SubjectIdentity,
    /// The organizational units.
    organization_units: Option<Vec<String>>,
}
