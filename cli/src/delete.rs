//! `windrose delete`.

mod wait;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tonic::{Code, Status};
use windrose_proto::v1::{self, DeleteRolloutRequest, Removal};

use crate::client::{GatewayClient, rpc_error};
use crate::get::Listed;
use crate::kind::{Kind, ResourceArg, ResourceArgParser};
use crate::scope::ScopeOptions;
use crate::{app, output, removal};

#[derive(Debug, clap::Args)]
pub(crate) struct Delete {
    /// What to delete. KIND/NAME works too
    #[arg(value_parser = ResourceArgParser, required_unless_present = "files")]
    kind: Option<ResourceArg>,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Delete what this file or folder holds, or with - what standard input does. May be given several times
    #[arg(short, long = "filename", value_name = "PATH", conflicts_with = "kind")]
    files: Vec<PathBuf>,
    /// Read the folders inside a folder too
    #[arg(short = 'R', long, requires = "files")]
    recursive: bool,
    /// For apps and rollouts: leave every object running on the clusters
    #[arg(long, conflicts_with = "allow_data_loss")]
    keep_workloads: bool,
    /// For apps and rollouts: delete claims, volumes, Namespaces and CRDs too, with all that they hold
    #[arg(long)]
    allow_data_loss: bool,
    /// Return only once it is gone, from the clusters too
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long. 0 waits for ever. The deletion goes on
    #[arg(long, value_name = "DURATION", default_value = "5m", requires = "wait", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    scope: ScopeOptions,
}

/// One resource or app to delete.
struct DeleteTarget {
    kind: Kind,
    namespace: String,
    name: String,
}

impl DeleteTarget {
    fn describe(&self) -> String {
        self.kind.describe(&self.namespace, &self.name)
    }
}

impl Delete {
    /// Checks every target before it deletes the first. Deletes the targets that exist, and fails afterwards if any was
    /// not found.
    pub(crate) async fn run(self) -> Result<()> {
        let targets = self.targets()?;
        self.check(&targets)?;
        let client = self.scope.connect().await?;
        let mut absent = Vec::new();
        let mut present = Vec::new();
        for target in targets {
            match self.delete(&client, &target, true).await {
                Ok(removal) => {
                    removal.inspect(|removal| removal::print_cluster_removal(&target.describe(), removal));
                    present.push(target);
                }
                Err(status) if status.code() == Code::NotFound => absent.push(target.describe()),
                Err(status) => return Err(rpc_error(status)).context(target.describe()),
            }
        }
        for target in &present {
            if !self.dry_run {
                // An earlier target may have taken this one with it.
                let deleted = app::existing(self.delete(&client, target, false).await);
                deleted.map_err(rpc_error).with_context(|| target.describe())?;
            }
            output::line(format!(
                "{} deleted{}",
                target.describe(),
                if self.dry_run { " (dry run)" } else { "" }
            ))?;
        }
        if self.wait && !self.dry_run {
            wait::until_gone(&client, &present, self.timeout).await?;
        }
        ensure!(absent.is_empty(), "not found: {}", absent.join(", "));
        Ok(())
    }

    /// Refuses an option that a target would ignore: the deletion could remove workloads that the option was meant to
    /// keep.
    fn check(&self, targets: &[DeleteTarget]) -> Result<()> {
        let has_option = self.keep_workloads || self.allow_data_loss;
        let has_rollout = targets.iter().any(|target| matches!(target.kind, Kind::App | Kind::Rollout));
        for target in targets {
            if let Some(way) = target.kind.other_way_to_delete() {
                bail!("{}: {way}", target.describe());
            }
            let ignores_option =
                matches!(target.kind, Kind::Work | Kind::ClusterManagementAddon | Kind::ManagedClusterAddon);
            ensure!(
                !has_option || (has_rollout && !ignores_option),
                "{}: --keep-workloads and --allow-data-loss are only for apps and rollouts",
                target.describe()
            );
        }
        Ok(())
    }

    /// Returns what is removed from the clusters, for the kinds that have objects there.
    async fn delete(
        &self,
        client: &GatewayClient,
        target: &DeleteTarget,
        validate_only: bool,
    ) -> Result<Option<Removal>, Status> {
        let DeleteTarget { kind, namespace, name } = target;
        let request = DeleteRolloutRequest {
            namespace: namespace.clone(),
            name: name.clone(),
            validate_only,
            keep_workloads: self.keep_workloads,
            allow_data_loss: self.allow_data_loss,
            foreground: self.wait,
        };
        match kind {
            Kind::App => app::delete(client, &request).await,
            Kind::Rollout => Ok(client.rollouts().delete_rollout(request).await?.into_inner().removal),
            _ => {
                kind.delete(client, namespace.clone(), name.clone(), validate_only).await?;
                Ok(if *kind == Kind::Work && validate_only {
                    removal_of_work(client, target).await
                } else {
                    None
                })
            }
        }
    }

    /// The targets in the order of deletion: rollouts before their placements.
    fn targets(&self) -> Result<Vec<DeleteTarget>> {
        let Some(subject) = &self.kind else {
            let resources = self.scope.read(&self.files, self.recursive)?.into_iter().rev();
            let targets = resources.map(|read| DeleteTarget {
                kind: read.kind,
                namespace: read.namespace,
                name: read.name,
            });
            return Ok(targets.collect());
        };
        let kind = subject.kind;
        let names = subject.names(&self.names)?;
        ensure!(!names.is_empty(), "name the {kind} to delete");
        let namespace = self.scope.namespace(kind)?;
        ensure!(!namespace.is_empty(), "name the {kind}'s namespace with --namespace");
        Ok(names.into_iter().map(|name| DeleteTarget { kind, namespace: namespace.clone(), name }).collect())
    }
}

/// `None` for a caller who may not read the work. A cluster that cannot be read counts as unprotected.
async fn removal_of_work(
    client: &GatewayClient,
    DeleteTarget { namespace: cluster, name, .. }: &DeleteTarget,
) -> Option<Removal> {
    let work = v1::Work::get(client, cluster.clone(), name.clone()).await.ok()?;
    let work: serde_json::Value = work.document.parse().ok()?;
    let managed = v1::Cluster::get(client, String::new(), cluster.clone()).await;
    let leaving = windrose_deploy::ClusterNames::from([cluster.clone()]);
    let footprint = windrose_deploy::ClusterImpact {
        unprotected: if managed.is_ok_and(|managed| managed.keeps_data) {
            [].into()
        } else {
            leaving.clone()
        },
        leaving,
        ..Default::default()
    };
    Some(
        footprint.removal(
            v1::ResourceName::default(),
            &windrose_deploy::RemovedObjects::of_template(&work["spec"]),
        ),
    )
}
