//! The kinds of Kubernetes' multicluster group that Windrose fills in or reads.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::ClusterVersion;
use crate::condition::Condition;

/// Who manages the cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "multicluster.x-k8s.io",
    version = "v1alpha1",
    kind = "ClusterProfile",
    doc = "A cluster that its namespace may use, in a form that does not depend on the fleet's manager.",
    namespaced,
    status = "ClusterProfileStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterProfileSpec {
    /// The manager that keeps this profile. It cannot be changed.
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "cannot be changed"}]))]
    pub cluster_manager: ProfileManager,
    /// The cluster's name for people.
    pub display_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ProfileManager {
    /// The manager's name.
    pub name: String,
}

/// What is known of the cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterProfileStatus {
    /// ControlPlaneHealthy and Joined.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The software that the cluster runs.
    pub version: Option<ClusterVersion>,
    /// The cluster's claims.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub properties: Vec<ProfileProperty>,
    /// Ways to reach the cluster. Other controllers set them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub access_providers: Vec<AccessProvider>,
    /// The earlier name of accessProviders.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub credential_providers: Vec<AccessProvider>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProfileProperty {
    /// The claim's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// Its value.
    #[schemars(length(min = 1, max = 1024))]
    pub value: String,
    /// When the value was last seen. Windrose leaves it out.
    pub last_observed_time: Option<Time>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AccessProvider {
    /// The plug-in that gives credentials.
    pub name: String,
    /// The API server, as in a kubeconfig.
    pub cluster: Option<KubeconfigCluster>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct KubeconfigCluster {
    /// Its URL.
    pub server: String,
    /// A file with the CA to trust.
    pub certificate_authority: Option<String>,
    /// The CA to trust, as PEM.
    #[schemars(extend("format" = "byte"))]
    pub certificate_authority_data: Option<String>,
    /// Asks for responses that are not compressed.
    pub disable_compression: Option<bool>,
    /// Accepts any certificate.
    pub insecure_skip_tls_verify: Option<bool>,
    /// The proxy to go through.
    pub proxy_url: Option<String>,
    /// The name to expect in its certificate.
    pub tls_server_name: Option<String>,
    /// Settings for the plug-in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extensions: Vec<KubeconfigExtension>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KubeconfigExtension {
    /// Whom it is for.
    pub name: String,
    /// Any object.
    #[schemars(schema_with = "any_object")]
    pub extension: Map<String, Value>,
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// The fact.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "about.k8s.io",
    version = "v1alpha1",
    kind = "ClusterProperty",
    plural = "clusterproperties",
    doc = "A fact about the cluster that holds it. It outranks a ClusterClaim of the same name.",
    status = "ClusterPropertyStatus",
    annotation("api-approved.kubernetes.io", "https://github.com/kubernetes/enhancements/pull/3084"),
    printcolumn(name = "Value", type_ = "string", json_path = ".spec.value"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ClusterPropertySpec {
    /// The value to report under the property's name.
    #[schemars(length(min = 1))]
    pub value: String,
}

/// It has no fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterPropertyStatus {}
