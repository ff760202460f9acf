//! `windrose version`, and the health checks that it rests on.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use tonic::Code;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use windrose_api::HubService;
use windrose_grpc_server::VERSION_HEADER;

use crate::client::{ConnectionOptions, dial};
use crate::output;

pub(crate) const CLIENT_VERSION: &str = env!("CARGO_PKG_VERSION");
const PROBE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, clap::Args)]
pub(crate) struct Version {
    /// Print the client's only, and ask no hub
    #[arg(long)]
    client: bool,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// What the gateway reports about one service.
pub(crate) enum ServiceHealth {
    /// With the version of the replica that answered.
    Serving(String),
    Down,
    /// The gateway has no backend for the service.
    Absent,
}

impl Version {
    pub(crate) async fn run(self) -> Result<()> {
        let print = |name: &str, version: &str| output::line(format!("{name:14}{version}"));
        print("client", CLIENT_VERSION)?;
        let Some(hub) = (if self.client { None } else { self.connection.hub()? }) else { return Ok(()) };
        for (name, health) in probe(&dial(&hub).await?).await {
            match health {
                ServiceHealth::Serving(version) => print(name, &version)?,
                ServiceHealth::Down => print(name, "not serving")?,
                ServiceHealth::Absent => {}
            }
        }
        Ok(())
    }
}

/// Asks the gateway about itself and about each service. This needs no token.
pub(crate) async fn probe(channel: &Channel) -> Vec<(&'static str, ServiceHealth)> {
    // In gRPC's health protocol, the empty name stands for the server itself.
    let services = [(HubService::Gateway, "")].into_iter().chain(HubService::backends());
    let checks = services.map(async |(service, grpc_service)| {
        let mut client = HealthClient::new(channel.clone());
        let check = client.check(HealthCheckRequest { service: grpc_service.to_owned() });
        let health = match tokio::time::timeout(PROBE_TIMEOUT, check).await {
            Ok(Ok(response)) if response.get_ref().status() == ServingStatus::Serving => {
                let version = response.metadata().get(VERSION_HEADER).and_then(|header| header.to_str().ok());
                ServiceHealth::Serving(version.unwrap_or("unknown").to_owned())
            }
            Ok(Err(status)) if status.code() == Code::NotFound => ServiceHealth::Absent,
            _ => ServiceHealth::Down,
        };
        (service.name(), health)
    });
    join_all(checks).await
}
