//! How the broker is exposed.

use k8s_openapi::ByteString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::FeatureGate;

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServerConfiguration {
    /// Ignored: see image.
    pub image_pull_spec: Option<String>,
    /// Ignored.
    pub feature_gates: Option<Vec<FeatureGate>>,
    /// How agents reach the server.
    pub endpoints_exposure: Option<Vec<EndpointExposure>>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EndpointExposure {
    /// What the endpoint is for.
    pub usage: Option<String>,
    /// Which of the two endpoints is used.
    #[serde(default)]
    pub protocol: Protocol,
    /// For gRPC.
    pub grpc: Option<Endpoint>,
    /// Ignored.
    pub https: Option<Endpoint>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Grpc,
    Https,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    /// Which of the three addresses is used.
    #[serde(default)]
    pub r#type: EndpointType,
    /// A fixed name.
    pub hostname: Option<EndpointAddress>,
    /// A load balancer.
    pub load_balancer: Option<EndpointAddress>,
    /// An OpenShift route, which you create.
    pub route: Option<EndpointAddress>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum EndpointType {
    #[default]
    Hostname,
    LoadBalancer,
    Route,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EndpointAddress {
    /// A name or an address for the broker's certificate.
    pub host: Option<String>,
    /// Ignored: the hub's own signer issues the broker's certificate.
    #[schemars(with = "Option<String>", extend("format" = "byte"))]
    pub ca_bundle: Option<ByteString>,
}
