//! `windrose cluster remove`.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};
use tonic::Code;
use windrose_proto::v1::{GetClusterRequest, RemoveClusterRequest, Workload};

use super::ClusterArgs;
use crate::client::{GatewayClient, rpc_error};
use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub(super) struct Remove {
    #[command(flatten)]
    target: ClusterArgs,
    /// Leave the workloads running on the cluster. Add-ons go all the same
    #[arg(long)]
    keep_workloads: bool,
    /// Do not wait for the agent, as for a cluster that is dead. What it has not removed stays there
    #[arg(long)]
    force: bool,
    /// Do not ask. It is needed where there is no terminal
    #[arg(short, long)]
    yes: bool,
    /// How long to wait until the cluster is gone. 0 waits for ever
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Remove {
    pub(super) async fn run(self) -> Result<()> {
        let (client, name, dry_run) = self.target.connect().await?;
        let keep_workloads = self.keep_workloads;
        let force = self.force;
        let remove = async |validate_only| {
            let request = RemoveClusterRequest { name: name.clone(), keep_workloads, force, validate_only };
            anyhow::Ok(
                client.clusters().remove_cluster(request).await.map_err(rpc_error)?.into_inner().workloads,
            )
        };
        let workloads = remove(true).await?;
        match workloads.is_empty() {
            true => output::line(format!("cluster {name} has no workloads"))?,
            false => output::table(
                &["WORK", "ROLLOUT", "FATE", "OBJECTS"],
                workloads.iter().map(|workload| self.row(workload)),
            )?,
        }
        if !dry_run {
            let removed_count = workloads.iter().filter(|workload| !workload.kept).count();
            if !self.yes {
                output::confirm(&format!("Remove {name} and {removed_count} of its workloads?"))?;
            }
            remove(false).await?;
            self.wait(&client).await?;
        }
        self.target.report("removed")
    }

    fn row(&self, Workload { work, rollout, objects, kept }: &Workload) -> Vec<String> {
        let fate = match (kept, self.force) {
            (true, _) => "stays",
            (false, true) => "goes, if the agent is alive",
            (false, false) => "goes",
        };
        let rollout = rollout
            .as_ref()
            .map_or("-".to_owned(), |rollout| format!("{}/{}", rollout.namespace, rollout.name));
        vec![
            work.clone(),
            rollout,
            fate.to_owned(),
            objects.iter().map(output::object).collect::<Vec<_>>().join(", "),
        ]
    }

    async fn wait(&self, client: &GatewayClient) -> Result<()> {
        let name = &self.target.name;
        let began = Instant::now();
        loop {
            let cluster = match client.clusters().get_cluster(GetClusterRequest { name: name.clone() }).await
            {
                Err(status) if status.code() == Code::NotFound => return Ok(()),
                response => response.map_err(rpc_error)?.into_inner().cluster.unwrap_or_default(),
            };
            if cluster.metadata.is_some_and(|meta| meta.delete_time.is_none()) {
                // The cluster is gone, and a new one has taken its name.
                return Ok(());
            }
            if !self.timeout.is_zero() && began.elapsed() > self.timeout {
                bail!(
                    "{name} is still being removed ({}); if its agent is dead, add --force",
                    cluster.message
                );
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
