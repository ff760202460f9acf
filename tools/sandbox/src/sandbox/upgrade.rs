//! Replaces the binary of a running sandbox, on the hub and on the clusters separately.

use std::path::Path;

use anyhow::Result;
use futures::future::try_join_all;
use windrose_api::crds;

use super::{Sandbox, gateway_backends};
use crate::Process;

impl Sandbox {
    /// Installs this build's CRDs on the hub, as the operator does, and then restarts from `binary` every
    /// replica that has been started.
    pub async fn upgrade_hub(&self, binary: &Path) -> Result<()> {
        self.hub.install_crds(&crds::hub()).await?;
        let replicas = self.slots.iter().filter_map(|slot| slot.process.get());
        try_join_all(replicas.map(|replica| restart_from(binary, replica))).await?;
        self.enforce_admission(&[]).await?;
        try_join_all(gateway_backends().map(|service| self.wait_for_gateway_discovery(service)))
            .await
            .map(drop)
    }

    /// Like [`Self::upgrade_hub`], for each cluster and its agent.
    pub async fn upgrade_agents(&self, binary: &Path) -> Result<()> {
        let upgrades = self.clusters.iter().zip(&self.agents).map(async |(cluster, agent)| {
            cluster.install_crds(&crds::agent()).await?;
            restart_from(binary, agent).await
        });
        try_join_all(upgrades).await.map(drop)
    }
}

async fn restart_from(binary: &Path, process: &Process) -> Result<()> {
    process.stop().await?;
    process.set_program(binary);
    process.restart().await
}
