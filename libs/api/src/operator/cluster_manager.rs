use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    AuthType, FeatureGate, HOST_PATTERN, InstallationStatus, ResourceRequirement, ServerConfiguration,
    Tracing,
};
use crate::addon::{ComputeResources, NodePlacement};
use crate::work::WorkDriver;

/// The mode decides which cluster is the hub, and where its signer is kept.
const KEEPS_MODE: &str = "self.deployOption.mode == oldSelf.deployOption.mode";

/// How the hub is installed.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "operator.open-cluster-management.io",
    version = "v1",
    kind = "ClusterManager",
    doc = "An installation of a hub. Deleting it deletes the hub's works, and so their objects on every cluster.",
    status = "InstallationStatus",
    printcolumn(
        name = "Applied",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Applied")].status"#
    ),
    printcolumn(
        name = "Progressing",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Progressing")].status"#
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"deployOption": {"mode": "Default"}}, "x-kubernetes-validations" = [
    {"rule": KEEPS_MODE, "message": "deployOption.mode cannot change: the hub would lose its credentials"}
]))]
pub struct ClusterManagerSpec {
    /// The image of every service. By default it is the operator's own.
    pub image: Option<String>,
    /// The URL at which agents reach the hub's API server. By default it is that in kube-public/cluster-info.
    #[serde(rename = "hubURL")]
    #[schemars(pattern("^https://.+$"))]
    pub hub_url: Option<String>,
    /// The CA certificates of that URL, as PEM. By default they are those that the hub's pods trust.
    #[serde(rename = "hubCA")]
    pub hub_ca: Option<String>,
    /// How clients reach the gRPC API.
    pub gateway: Option<Gateway>,
    /// Runs the source service, which rolls apps out from Git. Without this, the hub fetches nothing.
    pub source: Option<SourceServiceSettings>,
    /// Settings by service: gateway, placement, fanout, status, addon, registration, webhook, broker, source, operator.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub services: BTreeMap<String, ServiceSettings>,
    /// Where the services send their spans.
    pub tracing: Option<Tracing>,
    /// Where the services run.
    #[serde(default)]
    pub deploy_option: HubDeployOption,
    /// The nodes that the services may run on.
    pub node_placement: Option<NodePlacement>,
    /// The resources of each service's container.
    pub resource_requirement: Option<ResourceRequirement>,
    /// Settings for joining clusters.
    pub registration_configuration: Option<HubRegistrationConfiguration>,
    /// Settings for works.
    #[serde(default)]
    pub work_configuration: HubWorkConfiguration,
    /// Settings for add-ons.
    pub add_on_manager_configuration: Option<FeatureGateConfiguration>,
    /// Settings for placement.
    pub placement_configuration: Option<FeatureGateConfiguration>,
    /// How agents reach the broker, which runs for the registration driver grpc and for direct delivery.
    pub server_configuration: Option<ServerConfiguration>,
    /// Ignored: see image.
    pub registration_image_pull_spec: Option<String>,
    /// Ignored: see image.
    pub work_image_pull_spec: Option<String>,
    /// Ignored: see image.
    pub placement_image_pull_spec: Option<String>,
    /// Ignored: see image.
    pub add_on_manager_image_pull_spec: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Gateway {
    /// Further names and addresses for the gateway's certificate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern(HOST_PATTERN)))]
    pub hosts: Vec<String>,
    /// The type of the gateway's Service.
    #[serde(default)]
    pub service_type: ServiceType,
}

/// How the source service is run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceServiceSettings {
    /// An image that has git, ssh and kustomize beside windrose.
    #[schemars(length(min = 1))]
    pub image: String,
    /// The networks that sources may be in beside the public internet, like 10.20.0.0/16.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(pattern("^[0-9a-fA-F:.]+/[0-9]{1,3}$")))]
    pub allowed_networks: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!(has(self.replicas) && has(self.autoscaling))", "message": "give replicas or autoscaling, not both"}
]))]
pub struct ServiceSettings {
    /// Keeps the Deployment at this many replicas. Without it, kubectl scale and autoscalers decide.
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
    /// Installs a HorizontalPodAutoscaler.
    pub autoscaling: Option<Autoscaling>,
    /// Replaces resourceRequirement for this service.
    pub resources: Option<ComputeResources>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Autoscaling {
    /// The fewest replicas.
    #[serde(default = "number::<1>")]
    #[schemars(range(min = 1))]
    pub min_replicas: i32,
    /// The most replicas.
    #[schemars(range(min = 1))]
    pub max_replicas: i32,
    /// The processor time to aim at for each replica, in thousandths of a core.
    #[serde(default = "number::<500>")]
    #[schemars(range(min = 1))]
    pub target_millicores: i32,
}

pub(super) fn number<const N: i32>() -> i32 {
    N
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HubDeployOption {
    /// Default runs the services on the hub. Hosted runs them beside the operator, for another cluster.
    #[serde(default)]
    pub mode: HubMode,
    /// For the mode Default.
    pub default: Option<DefaultHub>,
    /// For the mode Hosted.
    pub hosted: Option<HostedHub>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum HubMode {
    #[default]
    Default,
    Hosted,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DefaultHub {
    /// Settings of the one webhook.
    pub registration_webhook_configuration: Option<DefaultWebhook>,
    /// Used if registrationWebhookConfiguration is absent.
    pub work_webhook_configuration: Option<DefaultWebhook>,
    /// Used if both others are absent.
    pub addon_webhook_configuration: Option<DefaultWebhook>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DefaultWebhook {
    /// Where the webhook's pods listen.
    pub bind_configuration: Option<BindConfiguration>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostedHub {
    /// Settings of the one webhook.
    pub registration_webhook_configuration: Option<HostedWebhook>,
    /// Used if registrationWebhookConfiguration is absent.
    pub work_webhook_configuration: Option<HostedWebhook>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostedWebhook {
    /// The name, or the IPv4 or IPv6 address, at which the hub's API server reaches the webhook.
    #[schemars(pattern(HOST_PATTERN))]
    pub address: String,
    /// The port at that address.
    #[serde(default = "number::<443>")]
    #[schemars(range(max = 65535))]
    pub port: i32,
    /// Where the webhook's pods listen.
    pub bind_configuration: Option<BindConfiguration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BindConfiguration {
    /// For the API server's requests.
    #[serde(default = "number::<9443>")]
    #[schemars(range(max = 65535))]
    pub port: i32,
    /// For probes and metrics.
    #[serde(default = "number::<8000>")]
    #[schemars(range(max = 65535))]
    pub health_probe_port: i32,
    /// Ignored: metrics are on healthProbePort.
    #[serde(default = "number::<8080>")]
    #[schemars(range(max = 65535))]
    pub metrics_port: i32,
    /// Whether the pods use their node's network.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub host_network: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FeatureGateConfiguration {
    /// Optional features.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feature_gates: Vec<FeatureGate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HubWorkConfiguration {
    /// Optional features.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feature_gates: Vec<FeatureGate>,
    /// How replica sets reach the clusters: as ManifestWorks (kube), through the hub's own broker (broker), or
    /// through the one in the Secret work-driver-config (mqtt, grpc, with the feature gate CloudEventsDrivers).
    #[serde(default)]
    pub work_driver: WorkDriver,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HubRegistrationConfiguration {
    /// Optional features.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feature_gates: Vec<FeatureGate>,
    /// With the feature gate ManagedClusterAutoApproval, these users' new clusters are accepted automatically.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub auto_approve_users: Vec<String>,
    /// How agents may prove who they are. The driver grpc installs the broker, and awsirsa is ignored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["authType"]))]
    pub registration_drivers: Vec<HubDriver>,
    /// Ignored.
    pub importer_configuration: Option<ImporterConfiguration>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HubDriver {
    /// The driver.
    #[serde(default)]
    pub auth_type: AuthType,
    /// For csr.
    pub csr: Option<AutoApproval>,
    /// For grpc.
    pub grpc: Option<AutoApproval>,
    /// For awsirsa.
    pub awsirsa: Option<AwsAutoApproval>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AutoApproval {
    /// Replaces autoApproveUsers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub auto_approved_identities: Vec<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AwsAutoApproval {
    /// Patterns of the ARNs that are accepted automatically.
    pub auto_approved_identities: Option<Vec<String>>,
    /// The hub's ARN.
    pub hub_cluster_arn: Option<String>,
    /// Tags for AWS resources.
    pub tags: Option<Vec<String>>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ImporterConfiguration {
    /// What prepares an imported cluster's manifests.
    pub renderers: Option<Vec<String>>,
}
