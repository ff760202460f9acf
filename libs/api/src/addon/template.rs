use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{ConfigName, RegistrationSubject, SIGNER_PATTERN};
use crate::work::ManifestWorkSpec;

/// What each cluster runs, and with which credentials.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "addon.open-cluster-management.io",
    version = "v1alpha1",
    kind = "AddOnTemplate",
    doc = "The manifests and credentials of an add-on that needs no manager of its own.",
    printcolumn(name = "Addon Name", type_ = "string", json_path = ".spec.addonName")
)]
#[serde(rename_all = "camelCase")]
pub struct AddOnTemplateSpec {
    /// The add-on that this is a version of.
    pub addon_name: String,
    /// The objects for each cluster. In their text, {{NAME}} stands for a variable.
    pub agent_spec: ManifestWorkSpec,
    /// The credentials that the add-on is given on each cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub registration: Vec<TemplateRegistration>,
    /// Makes a variable that is not defined an error. Otherwise it is empty, and the condition VariablesDefined names it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub strict_variables: bool,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateRegistration {
    /// KubeClient gives a kubeconfig for the hub. CustomSigner gives a certificate from your own CA.
    pub r#type: RegistrationType,
    /// Settings for KubeClient.
    pub kube_client: Option<KubeClient>,
    /// Settings for CustomSigner.
    pub custom_signer: Option<CustomSigner>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RegistrationType {
    KubeClient,
    CustomSigner,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubeClient {
    /// What the add-on may do on the hub.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hub_permissions: Vec<HubPermission>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HubPermission {
    /// Where the permissions apply.
    pub r#type: PermissionType,
    /// Permissions in the namespace of the add-on's own cluster.
    pub current_cluster: Option<CurrentCluster>,
    /// Permissions in one namespace that all clusters share.
    pub single_namespace: Option<SingleNamespace>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PermissionType {
    CurrentCluster,
    SingleNamespace,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CurrentCluster {
    /// The ClusterRole to bind.
    pub cluster_role_name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SingleNamespace {
    /// The namespace.
    pub namespace: String,
    /// The role to bind.
    pub role_ref: RoleRef,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RoleRef {
    /// rbac.authorization.k8s.io.
    pub api_group: String,
    /// Role or ClusterRole.
    pub kind: String,
    /// Its name.
    pub name: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CustomSigner {
    /// The signer, such as example.com/metrics.
    #[schemars(length(min = 5, max = 571), pattern(SIGNER_PATTERN))]
    pub signer_name: String,
    /// The TLS secret on the hub that holds the CA. With no namespace: the add-on service's.
    #[serde(rename = "signingCA")]
    pub signing_ca: ConfigName,
    /// Whom the certificate names. Without it: the add-on on its cluster.
    pub subject: Option<RegistrationSubject>,
}
