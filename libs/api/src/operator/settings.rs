//! What a ClusterManager and a Klusterlet have in common.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::addon::ComputeResources;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FeatureGate {
    /// The feature gate's name.
    pub feature: String,
    /// Whether it is on.
    #[serde(default)]
    pub mode: FeatureGateMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum FeatureGateMode {
    Enable,
    #[default]
    Disable,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceRequirement {
    /// Default requests 2m and 16Mi, BestEffort nothing, and ResourceRequirement what is given here.
    #[serde(default)]
    pub r#type: ResourceClass,
    /// For the type ResourceRequirement.
    pub resource_requirements: Option<ComputeResources>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ResourceClass {
    #[default]
    Default,
    BestEffort,
    ResourceRequirement,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tracing {
    /// A collector of OTLP over gRPC, like http://jaeger.windrose-observability.svc:4317. With https:// or as a
    /// bare host:port, it is reached over TLS.
    #[schemars(pattern("^(https?://.+|[^/ ]+)$"))]
    pub endpoint: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AuthType {
    #[default]
    Csr,
    AwsIrsa,
    Grpc,
}
