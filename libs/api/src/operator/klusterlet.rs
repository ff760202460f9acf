use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::cluster_manager::number;
use super::{AuthType, FeatureGate, HOST_PATTERN, InstallationStatus, ResourceRequirement, Tracing};
use crate::addon::NodePlacement;

const DURATION_PATTERN: &str = "^([0-9]+(s|m|h))+$";

// The agent's credentials are where its pods run, so no edit may move those.
const STAYS_HOSTED: &str = "(has(self.deployOption) && has(self.deployOption.mode) \
    && self.deployOption.mode in ['Hosted', 'SingletonHosted']) \
    == (has(oldSelf.deployOption) && has(oldSelf.deployOption.mode) \
    && oldSelf.deployOption.mode in ['Hosted', 'SingletonHosted'])";
const KEEPS_NAMESPACE: &str = "has(self.deployOption) && has(self.deployOption.mode) \
    && self.deployOption.mode in ['Hosted', 'SingletonHosted'] \
    || (has(self.__namespace__) ? self.__namespace__ : 'open-cluster-management-agent') \
    == (has(oldSelf.__namespace__) ? oldSelf.__namespace__ : 'open-cluster-management-agent')";

/// How the agent is installed.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "operator.open-cluster-management.io",
    version = "v1",
    kind = "Klusterlet",
    doc = "An installation of an agent. Deleting it leaves what the agent has applied.",
    status = "InstallationStatus",
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterName"),
    printcolumn(
        name = "Available",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Available")].status"#
    ),
    printcolumn(
        name = "Hub",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="HubConnectionDegraded")].reason"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {}, "x-kubernetes-validations" = [
    {"rule": STAYS_HOSTED, "message": "an agent cannot become hosted, or stop being so: it would lose its credentials"},
    {"rule": KEEPS_NAMESPACE, "message": "namespace cannot change: the agent would lose its credentials"}
]))]
pub struct KlusterletSpec {
    /// The agent's image. By default it is the operator's own.
    pub image: Option<String>,
    /// Where the agent sends its spans.
    pub tracing: Option<Tracing>,
    /// The cluster's name on the hub. Without it the agent makes one up.
    #[schemars(length(max = 63), pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub cluster_name: Option<String>,
    /// The agent's namespace on the managed cluster, by default open-cluster-management-agent.
    /// Only a hosted agent's can change.
    #[schemars(length(max = 57), pattern("^open-cluster-management-[-a-z0-9]*[a-z0-9]$"))]
    pub namespace: Option<String>,
    /// Where and in what form the agent runs.
    pub deploy_option: Option<AgentDeployOption>,
    /// Addresses of the cluster's API server, to be listed in its ManagedCluster.
    #[serde(rename = "externalServerURLs", default, skip_serializing_if = "Vec::is_empty")]
    pub external_server_urls: Vec<ServerUrl>,
    /// Resolves the hub's name without DNS.
    pub hub_api_server_host_alias: Option<HostAlias>,
    /// The nodes that the agent may run on.
    pub node_placement: Option<NodePlacement>,
    /// The priority class of the agent's pods.
    pub priority_class_name: Option<String>,
    /// The resources of each of the agent's containers.
    pub resource_requirement: Option<ResourceRequirement>,
    /// Settings of the component that joins the hub.
    pub registration_configuration: Option<AgentRegistrationConfiguration>,
    /// Settings of the component that applies works.
    pub work_configuration: Option<AgentWorkConfiguration>,
    /// Ignored: see image.
    pub image_pull_spec: Option<String>,
    /// Ignored: see image.
    pub registration_image_pull_spec: Option<String>,
    /// Ignored: see image.
    pub work_image_pull_spec: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AgentDeployOption {
    /// Default, Singleton (both components in one pod), Hosted (for another cluster) or SingletonHosted.
    pub mode: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServerUrl {
    /// An https URL.
    pub url: String,
    /// Ignored: the agent reports the CAs that it trusts itself.
    #[schemars(with = "Option<String>", extend("format" = "byte"))]
    pub ca_bundle: Option<ByteString>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostAlias {
    /// The name in the hub's URL.
    #[schemars(pattern(HOST_PATTERN))]
    pub hostname: String,
    /// Its IPv4 or IPv6 address.
    #[schemars(pattern("^[0-9A-Fa-f.:]+$"))]
    pub ip: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentRegistrationConfiguration {
    /// Optional features.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feature_gates: Vec<FeatureGate>,
    /// The lifetime to ask for in the agent's certificate: at least 3600, or 0 for the signer's default.
    pub client_cert_expiration_seconds: Option<i32>,
    /// For a new ManagedCluster. Only keys under agent.open-cluster-management.io are set.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cluster_annotations: BTreeMap<String, String>,
    /// Ignored: labels choose what runs on a cluster, so they are set on the hub.
    pub cluster_labels: Option<BTreeMap<String, String>>,
    /// Requests a second to the managed cluster.
    #[serde(rename = "kubeAPIQPS", default = "number::<50>")]
    pub kube_api_qps: i32,
    /// Requests at once to the managed cluster.
    #[serde(rename = "kubeAPIBurst", default = "number::<100>")]
    pub kube_api_burst: i32,
    /// With the feature gate MultipleHubs, the hubs to choose from.
    pub bootstrap_kube_configs: Option<BootstrapConfigs>,
    /// How the agent reaches the hub: csr through its API server, or grpc through its broker.
    pub registration_driver: Option<AgentDriver>,
    /// How add-ons prove who they are.
    pub add_on_kube_client_registration_driver: Option<AddonDriver>,
    /// Which claims are reported.
    pub cluster_claim_configuration: Option<ClusterClaimConfiguration>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BootstrapConfigs {
    /// Where the kubeconfigs are.
    #[serde(default)]
    pub r#type: BootstrapSource,
    /// For the type LocalSecrets.
    pub local_secrets_config: Option<LocalSecrets>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum BootstrapSource {
    #[default]
    None,
    LocalSecrets,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalSecrets {
    /// One Secret in the agent's namespace for each hub, in the order of preference.
    pub kube_config_secrets: Vec<SecretName>,
    /// How long a hub may be out of reach before another is chosen.
    #[serde(default = "number::<600>")]
    #[schemars(range(min = 180))]
    pub hub_connection_timeout_seconds: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretName {
    /// The Secret's name.
    pub name: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentDriver {
    /// The driver.
    #[serde(default)]
    pub auth_type: AuthType,
    /// For awsirsa.
    pub aws_irsa: Option<AwsIrsa>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AwsIrsa {
    /// The hub's ARN.
    pub hub_cluster_arn: String,
    /// The managed cluster's ARN.
    pub managed_cluster_arn: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AddonDriver {
    /// With a certificate, or with a service account's token.
    pub auth_type: Option<AddonAuthType>,
    /// For token.
    pub token: Option<TokenLifetime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AddonAuthType {
    Csr,
    Token,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TokenLifetime {
    /// At least 600, or 0 for a year.
    pub expiration_seconds: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterClaimConfiguration {
    /// How many claims are reported beside the reserved ones.
    #[serde(default = "number::<20>")]
    pub max_custom_cluster_claims: i32,
    /// Claims whose names end like this count as reserved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10), inner(length(min = 1, max = 64)))]
    pub reserved_cluster_claim_suffixes: Vec<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AgentWorkConfiguration {
    /// Optional features.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feature_gates: Vec<FeatureGate>,
    /// Requests a second to the managed cluster.
    #[serde(rename = "kubeAPIQPS", default = "number::<50>")]
    pub kube_api_qps: i32,
    /// Requests at once to the managed cluster.
    #[serde(rename = "kubeAPIBurst", default = "number::<100>")]
    pub kube_api_burst: i32,
    /// Requests a second to the hub.
    #[serde(rename = "hubKubeAPIQPS", default = "number::<50>")]
    pub hub_kube_api_qps: i32,
    /// Requests at once to the hub.
    #[serde(rename = "hubKubeAPIBurst", default = "number::<100>")]
    pub hub_kube_api_burst: i32,
    /// How long objects stay after their work has vanished from the hub, like 60m.
    #[schemars(pattern(DURATION_PATTERN))]
    pub applied_manifest_work_eviction_grace_period: Option<String>,
    /// How often an object is read when it cannot be watched, like 60s.
    #[schemars(pattern(DURATION_PATTERN))]
    pub status_sync_interval: Option<String>,
    /// What works may apply. All, the default, is any kind. Restricted is the common kinds of applications,
    /// and what ClusterRoles labelled open-cluster-management.io/aggregate-to-work=true add.
    pub permissions: Option<WorkPermissions>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum WorkPermissions {
    #[default]
    All,
    Restricted,
}
