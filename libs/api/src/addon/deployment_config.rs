use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ResourceClaim, Toleration};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

const QUANTITY_PATTERN: &str = r"^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$";

/// The settings.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "addon.open-cluster-management.io",
    version = "v1alpha1",
    kind = "AddOnDeploymentConfig",
    doc = "Settings that adapt an add-on to some clusters.",
    namespaced
)]
#[serde(rename_all = "camelCase")]
pub struct AddOnDeploymentConfigSpec {
    /// The namespace for all of the add-on's objects. An empty string keeps the template's, and so does the default.
    #[serde(default = "super::default_install_namespace")]
    #[schemars(length(max = 63), pattern("^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$"))]
    pub agent_install_namespace: String,
    /// Values for the template's variables.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub customized_variables: Vec<Variable>,
    /// The nodes that the add-on's pods may run on.
    pub node_placement: Option<NodePlacement>,
    /// Where images are pulled from. The last entry that matches wins.
    pub registries: Option<Vec<ImageMirror>>,
    /// The proxy that the add-on's pods use.
    pub proxy_config: Option<ProxyConfig>,
    /// Resources for the add-on's containers. The last entry that matches wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["containerID"]))]
    pub resource_requirements: Vec<ContainerResources>,
    /// For template add-ons: lays these settings over those of the config that this one would replace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inherit: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Variable {
    /// The name.
    #[schemars(length(max = 255), pattern("^[a-zA-Z_][_a-zA-Z0-9]*$"))]
    pub name: String,
    /// The value.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 1024))]
    pub value: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePlacement {
    /// Replaces the pods' node selector.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// Replaces the pods' tolerations.
    pub tolerations: Option<Vec<Toleration>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ImageMirror {
    /// The start of the images to replace. Empty stands for all but the last segment of any image.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub source: String,
    /// What replaces it.
    pub mirror: String,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProxyConfig {
    /// The proxy for HTTP.
    pub http_proxy: Option<String>,
    /// The proxy for HTTPS.
    pub https_proxy: Option<String>,
    /// Hosts to reach directly, separated by commas.
    pub no_proxy: Option<String>,
    /// PEM certificates to verify the proxy with.
    #[schemars(with = "Option<String>", extend("format" = "byte"))]
    pub ca_bundle: Option<ByteString>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ContainerResources {
    /// Like deployments:name:container. A * stands for a whole part.
    #[serde(rename = "containerID")]
    #[schemars(pattern(r"^(deployments|daemonsets|statefulsets|replicasets|jobs|cronjobs|pods|\*):.+:.+$"))]
    pub container_id: String,
    /// Replaces the container's resources.
    pub resources: ComputeResources,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ComputeResources {
    /// What the container is sure to get.
    pub requests: Option<BTreeMap<String, Quantity>>,
    /// The most that it may use.
    pub limits: Option<BTreeMap<String, Quantity>>,
    /// The pod's resource claims that it uses.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub claims: Option<Vec<ResourceClaim>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("pattern" = QUANTITY_PATTERN))]
pub struct Quantity(IntOrString);
