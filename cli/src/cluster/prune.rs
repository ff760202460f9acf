//! `windrose cluster prune`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep};
use windrose_proto::v1::{self, Orphan};

use super::ClusterArgs;
use crate::client::{GatewayClient, rpc_error};
use crate::get::Listed;
use crate::output::{self, counted};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub(super) struct Prune {
    #[command(flatten)]
    target: ClusterArgs,
    /// The orphaned works to remove. Without any: all that the cluster reports
    #[arg(value_name = "WORK")]
    works: Vec<String>,
    /// Do not ask. It is needed where there is no terminal
    #[arg(short, long)]
    yes: bool,
    /// How long to wait until the agent has removed them. 0 waits for ever
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Prune {
    pub(super) async fn run(self) -> Result<()> {
        let (client, name, validate_only) = self.target.connect().await?;
        let mut orphans = reported_orphans(&client, &name).await?;
        if let Some(unknown) =
            self.works.iter().find(|work| orphans.iter().all(|orphan| orphan.work != **work))
        {
            bail!("{unknown} is no orphan on {name}; `windrose describe cluster {name}` lists them");
        }
        orphans.retain(|orphan| self.works.is_empty() || self.works.contains(&orphan.work));
        if orphans.is_empty() {
            return self.target.report("has no orphans");
        }
        output::table(ORPHAN_COLUMNS, orphans.iter().map(orphan_row))?;
        output::note("Their objects are deleted, except those that hold data or existed before.");
        let pruned = counted(orphans.len(), "orphan");
        if !validate_only && !self.yes {
            output::confirm(&format!("Remove {pruned} from {name}?"))?;
        }
        let ids: Vec<_> = orphans.into_iter().map(|orphan| orphan.id).collect();
        let request = v1::PruneClusterRequest { name, ids: ids.clone(), validate_only };
        client.clusters().prune_cluster(request).await.map_err(rpc_error)?;
        if !validate_only {
            self.wait(&client, &ids).await?;
        }
        self.target.report("pruned")
    }

    async fn wait(&self, client: &GatewayClient, ids: &[String]) -> Result<()> {
        let name = &self.target.name;
        let began = Instant::now();
        while let Some(left) =
            reported_orphans(client, name).await?.iter().find(|orphan| ids.contains(&orphan.id))
        {
            ensure!(
                self.timeout.is_zero() || began.elapsed() < self.timeout,
                "the agent of {name} has not removed {} yet; it has been asked to, and goes on",
                left.work
            );
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

async fn reported_orphans(client: &GatewayClient, cluster: &str) -> Result<Vec<Orphan>> {
    Ok(v1::Cluster::get(client, String::new(), cluster.to_owned()).await.map_err(rpc_error)?.orphans)
}

pub(crate) const ORPHAN_COLUMNS: &[&str] = &["WORK", "OBJECTS", "MISSING SINCE", "STATE"];

pub(crate) fn orphan_row(orphan: &Orphan) -> Vec<String> {
    let since = orphan.orphan_time.map(|time| time.to_string()).unwrap_or_default();
    let state = if orphan.removing { "Removing" } else { "Running" };
    vec![orphan.work.clone(), orphan.object_count.to_string(), since, state.to_owned()]
}
