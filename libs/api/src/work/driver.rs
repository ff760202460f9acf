//! The ways by which works travel from the hub to the clusters.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DeliveryMode;

/// How works reach the agents: as ManifestWorks, through an external MQTT or gRPC server, or from the hub's own broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkDriver {
    #[default]
    Kube,
    Mqtt,
    Grpc,
    Broker,
}

impl WorkDriver {
    pub const ALL: [Self; 4] = [Self::Kube, Self::Mqtt, Self::Grpc, Self::Broker];

    /// The driver's name in specs and flags.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kube => "kube",
            Self::Mqtt => "mqtt",
            Self::Grpc => "grpc",
            Self::Broker => "broker",
        }
    }

    /// How the works of a replica set that is created under this driver are stored.
    pub fn delivery(self) -> DeliveryMode {
        match self {
            Self::Kube => DeliveryMode::ManifestWorks,
            Self::Mqtt | Self::Grpc | Self::Broker => DeliveryMode::Direct,
        }
    }

    /// Whether the hub's broker dials another server, which a configuration file describes.
    pub fn uses_external_server(self) -> bool {
        match self {
            Self::Mqtt | Self::Grpc => true,
            Self::Kube | Self::Broker => false,
        }
    }

    /// Parses the name of one of the `supported` drivers. The error lists them.
    pub fn parse_among(name: &str, supported: &[Self]) -> Result<Self, String> {
        supported.iter().copied().find(|driver| driver.name() == name).ok_or_else(|| {
            // Open Cluster Management has this driver.
            let name = if name == "pubsub" { "pubsub (Google Pub/Sub)" } else { name };
            let names: Vec<_> = supported.iter().map(|driver| driver.name()).collect();
            format!("the driver {name} is not supported; use one of {}", names.join(", "))
        })
    }
}

impl FromStr for WorkDriver {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::parse_among(name, &Self::ALL)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn flags_and_the_crd_have_the_same_drivers() {
        let schema = schemars::schema_for!(WorkDriver).to_value();
        assert_eq!(schema["enum"], json!(WorkDriver::ALL.map(WorkDriver::name)));
    }

    #[test]
    fn an_unsupported_driver_is_named_beside_the_supported() {
        for (name, expected) in [
            ("mqtt", Ok(WorkDriver::Mqtt)),
            ("broker", Err("the driver broker is not supported; use one of kube, mqtt")),
            ("pubsub", Err("the driver pubsub (Google Pub/Sub) is not supported; use one of kube, mqtt")),
        ] {
            let parsed = WorkDriver::parse_among(name, &[WorkDriver::Kube, WorkDriver::Mqtt]);
            assert_eq!(parsed, expected.map_err(str::to_owned));
        }
    }
}
