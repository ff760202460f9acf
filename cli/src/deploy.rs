//! `windrose deploy`.

pub(crate) mod follow;
mod report;
mod strategy;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use windrose_proto::v1::{ClusterList, DeployRequest, DeployResponse, DeploySetting, ManifestFile};

use self::follow::AppWatcher;
use self::report::{DeployOutcome, DeployReport};
use self::strategy::{StrategyFlags, UnsetArg, proto_duration};
use crate::client::{GatewayClient, rpc_error};
use crate::kind::Kind;
use crate::output::{ProgressBars, counted};
use crate::scope::ScopeOptions;
use crate::{apply, files, output, removal};

const NAMESPACE_HELP: &str = "Where on the hub the app is kept. A cluster set must be bound to it. Without it: the context's, or default";

#[derive(Debug, clap::Args)]
#[command(mut_arg("namespace", |arg| arg.help(NAMESPACE_HELP)))]
pub(crate) struct Deploy {
    /// The app's name
    name: String,
    /// A YAML or JSON file, a folder of them, or - for standard input. May be given several times
    #[arg(short, long = "filename", value_name = "PATH", required = true)]
    files: Vec<PathBuf>,
    /// Read the folders inside a folder too
    #[arg(short = 'R', long)]
    recursive: bool,
    /// The clusters' labels, such as env=prod. Without it: as before, or for a new app every cluster
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<String>,
    /// The namespace on the clusters for objects that name none. Without it: as before, or else --namespace
    #[arg(long, value_name = "NS")]
    target_namespace: Option<String>,
    /// Create that namespace on the clusters that lack it, from now on. It is never deleted
    #[arg(long)]
    create_namespace: bool,
    /// Take the app off a cluster that has been unreachable or unavailable for this long. Without it: as before,
    /// or for a new app never
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    failover_after: Option<Duration>,
    /// Take these settings off the app. `predicates` and `placements` are those that were added by other means
    #[arg(long, value_enum, value_name = "SETTING,...", value_delimiter = ',')]
    unset: Vec<UnsetArg>,
    /// Let the app leave all its clusters, or more than a quarter of them
    #[arg(long)]
    confirm_removal: bool,
    /// Make objects that exist already the app's, so that they are deleted with it
    #[arg(long)]
    take_ownership: bool,
    /// Pass on fields that Kubernetes 1.34 does not have, where they would be refused as misspelt
    #[arg(long)]
    allow_unknown_fields: bool,
    /// Delete the claims, volumes, Namespaces and CRDs that leave the app now, with all that they hold
    #[arg(long)]
    allow_data_loss: bool,
    /// Delete what has left the app at once, and not only when the new version is healthy
    #[arg(long)]
    force_prune: bool,
    /// Run the hooks and Jobs that have failed again
    #[arg(long)]
    retry: bool,
    /// Say what would be done, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Return once the app is stored, and do not follow it
    #[arg(long)]
    no_wait: bool,
    /// Stop following after this long, such as 90s or 5m. 0 waits for ever. The rollout goes on
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print the outcome as JSON, and all else to standard error
    #[arg(short, long, value_enum, value_name = "FORMAT")]
    output: Option<DeployFormat>,
    #[command(flatten)]
    strategy: StrategyFlags,
    #[command(flatten)]
    scope: ScopeOptions,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum DeployFormat {
    Json,
}

impl Deploy {
    pub(crate) async fn run(self) -> Result<()> {
        let namespace = self.scope.namespace(Kind::App)?;
        let app = Kind::App.describe(&namespace, &self.name);
        let mut stored = None;
        let report = self.deploy(&namespace, &app, &mut stored).await;
        if self.output.is_some() {
            let failure = |error| DeployReport { message: format!("{error:#}"), ..DeployReport::default() };
            output::json(&match &report {
                Ok(report) => report.to_json(&namespace, &self.name, stored.as_ref()),
                Err(error) => failure(error).to_json(&namespace, &self.name, stored.as_ref()),
            })?;
        }
        let report = report?;
        ensure!(report.is_success(), "{app}: {}", report.message);
        if report.outcome == DeployOutcome::Complete {
            self.print_line(format!("{app} is {}", report.message))
        } else {
            Ok(())
        }
    }

    /// Leaves the hub's response in `stored`, even if following the app then fails.
    async fn deploy(
        &self,
        namespace: &str,
        app: &str,
        stored: &mut Option<DeployResponse>,
    ) -> Result<DeployReport> {
        let request = self.request(namespace)?;
        let client = self.scope.connect().await?;
        let response = stored.insert(send(&client, request.clone()).await.with_context(|| app.to_owned())?);
        self.print_summary(app, response)?;
        if self.dry_run || self.no_wait {
            let outcome = if self.dry_run { DeployOutcome::DryRun } else { DeployOutcome::Stored };
            return Ok(DeployReport { outcome, ..DeployReport::default() });
        }
        let watcher = AppWatcher { client: &client, namespace, name: &self.name, timeout: self.timeout };
        let follow = async |response: &DeployResponse| {
            let bars =
                if self.output.is_some() { ProgressBars::on_standard_error() } else { ProgressBars::new() };
            watcher.wait(Some(response), bars).await.with_context(|| app.to_owned())
        };
        let mut report = follow(response).await?;
        if self.confirm_removal && leaves_no_cluster(response) && report.outcome == DeployOutcome::Blocked {
            report.outcome = DeployOutcome::Complete;
            report.message = "being removed from all its clusters".to_owned();
            return Ok(report);
        }
        // A cluster that has failed or is offline may still need the leftovers. The next deploy removes them.
        let is_everywhere =
            report.status.as_ref().is_some_and(|status| status.succeeded_count == status.cluster_count);
        if !response.has_leftovers || report.outcome != DeployOutcome::Complete || !is_everywhere {
            return Ok(report);
        }
        self.print_line("removing what only the earlier version needed")?;
        let DeployRequest { namespace, name, files, allow_unknown_fields, .. } = request;
        let again =
            DeployRequest { namespace, name, files, allow_unknown_fields, ..DeployRequest::default() };
        follow(&send(&client, again).await.with_context(|| app.to_owned())?).await
    }

    fn print_summary(&self, app: &str, response: &DeployResponse) -> Result<()> {
        response.warnings.iter().for_each(|warning| output::note(format!("warning: {warning}")));
        response.pruned.iter().for_each(|pruned| removal::print_pruning(app, pruned));
        response.deselected.iter().for_each(|deselected| removal::print_cluster_removal(app, deselected));
        let mut summary = format!(
            "{app} {}: {}",
            apply::action_name(response.action()),
            counted(response.object_count, "object")
        );
        if response.rollouts.len() > 1 {
            summary += &format!(" in {} parts", response.rollouts.len());
        }
        self.print_line(if self.dry_run {
            format!("{summary} (dry run)")
        } else {
            format!("{summary}, trace {}", response.trace_id)
        })
    }

    /// Prints a line, to standard error if standard output is reserved for `-o json`.
    fn print_line(&self, text: impl AsRef<str>) -> Result<()> {
        if self.output.is_none() {
            return output::line(text);
        }
        output::note(text);
        Ok(())
    }

    fn request(&self, namespace: &str) -> Result<DeployRequest> {
        if !self.recursive {
            self.files.iter().try_for_each(|path| refuse_inner_folders(path))?;
        }
        let files = files::load(&self.files, self.recursive, files::SourceFile::parse_strict)?.into_iter();
        Ok(DeployRequest {
            namespace: namespace.to_owned(),
            name: self.name.clone(),
            files: files
                .map(|(source, _)| ManifestFile { name: source.name, content: source.text })
                .collect(),
            selector: self.selector.clone(),
            strategy: self.strategy.to_proto()?,
            unset: self.unset.iter().map(|&setting| DeploySetting::from(setting).into()).collect(),
            confirm_removal: self.confirm_removal,
            take_ownership: self.take_ownership,
            failover_after: proto_duration(self.failover_after)?,
            target_namespace: self.target_namespace.clone().unwrap_or_default(),
            allow_unknown_fields: self.allow_unknown_fields,
            allow_data_loss: self.allow_data_loss,
            create_namespace: self.create_namespace,
            force_prune: self.force_prune,
            retry: self.retry,
            validate_only: self.dry_run,
        })
    }
}

fn leaves_no_cluster(response: &DeployResponse) -> bool {
    let is_empty =
        |clusters: &Option<ClusterList>| clusters.as_ref().is_none_or(|clusters| clusters.count == 0);
    response
        .deselected
        .as_ref()
        .is_some_and(|removal| is_empty(&removal.remaining) && is_empty(&removal.blocked))
}

/// Objects in files that are not read would be pruned from the clusters, so a forgotten -R must be an error.
fn refuse_inner_folders(path: &Path) -> Result<()> {
    let mut entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    match entries.find(|entry| entry.path().is_dir() && !entry.file_name().to_string_lossy().starts_with('.'))
    {
        Some(inner) => bail!("{} would not be read; add -R, or name the files", inner.path().display()),
        None => Ok(()),
    }
}

async fn send(client: &GatewayClient, request: DeployRequest) -> Result<DeployResponse> {
    Ok(client.rollouts().deploy(request).await.map_err(rpc_error)?.into_inner())
}
