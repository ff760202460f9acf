//! `windrose deploy`.

pub(crate) mod follow;
mod local;
mod preview;
mod report;
mod source;
mod strategy;
mod values;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use windrose_proto::v1::{
    ClusterList, DeployRequest, DeployResponse, DeploySecret, DeploySetting, DeployValue, ManifestFile,
};

use self::follow::AppWatcher;
use self::report::{DeployOutcome, DeployReport};
use self::source::SourceFlags;
use self::strategy::{StrategyFlags, UnsetArg, proto_duration};
use self::values::{parse_secret, parse_value, removed};
use crate::client::{GatewayClient, rpc_error};
use crate::diff_output::DiffFormat;
use crate::kind::Kind;
use crate::output::{ProgressBars, counted};
use crate::scope::ScopeOptions;
use crate::{apply, files, output, removal};

const CONFLICT_RETRIES: usize = 3;
const NAMESPACE_HELP: &str = "Where on the hub the app is kept. A cluster set must be bound to it. Without it: the context's, or default";

#[derive(Debug, clap::Args)]
#[command(mut_arg("namespace", |arg| arg.help(NAMESPACE_HELP)))]
pub(crate) struct Deploy {
    /// The app's name
    name: String,
    /// A YAML or JSON file, a folder of them, a Kustomization, a chart, or - for standard input. May be given several times
    #[arg(short, long = "filename", value_name = "PATH")]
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
    /// What stands in for {{values.NAME}}: name, label:KEY[:DEFAULT], claim:NAME[:DEFAULT], or secret:NAME:KEY for a
    /// Secret in the app's hub namespace. May be given several times
    #[arg(long = "value", value_name = "NAME=SOURCE", value_parser = parse_value)]
    values: Vec<DeployValue>,
    /// Give each cluster a copy of this Secret in the app's hub namespace, from now on, or with NAME- no longer. May be given several times
    #[arg(long = "secret", value_name = "NAME[=[NAMESPACE/]TARGET]", value_parser = parse_secret)]
    secrets: Vec<DeploySecret>,
    /// A file with the app's Placement, its ManifestWorkReplicaSet or both, each with only the fields to set
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// For the history: why the change is made
    #[arg(short, long, value_name = "TEXT")]
    message: Option<String>,
    /// For the history: where the files came from, such as a commit
    #[arg(long, value_name = "TEXT", default_value = "windrose deploy")]
    source: String,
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
    /// Show what would change on which clusters, and in which waves. Writes nothing
    #[arg(long, conflicts_with = "print")]
    diff: bool,
    /// With --diff: exit with 3 if there is a difference
    #[arg(long, requires = "diff")]
    exit_code: bool,
    /// Print the placement and the rollout, to be committed and applied. Stores only the app's bundle, if it has one
    #[arg(long, conflicts_with = "output")]
    print: bool,
    /// Return once the app is stored, and do not follow it
    #[arg(long)]
    no_wait: bool,
    /// Stop following after this long, such as 90s or 5m. 0 waits for ever. The rollout goes on
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Print the outcome as JSON, and all else to standard error. Markdown is for --diff
    #[arg(short, long, value_enum, value_name = "FORMAT", requires_if("markdown", "diff"))]
    output: Option<DiffFormat>,
    #[command(flatten)]
    strategy: StrategyFlags,
    #[command(flatten)]
    scope: ScopeOptions,
    #[command(flatten)]
    app_source: SourceFlags,
}

impl Deploy {
    pub(crate) async fn run(self) -> Result<()> {
        let namespace = self.scope.namespace(Kind::App)?;
        let app = Kind::App.describe(&namespace, &self.name);
        if self.diff {
            return self.print_diff(&namespace, &app).await;
        }
        if self.print {
            return self.print_resources(&namespace, &app).await;
        }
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
        let has_source = request.files.is_empty();
        let client = self.scope.connect().await?;
        let response = stored.insert(send(&client, request).await.with_context(|| app.to_owned())?);
        self.print_summary(app, response, has_source)?;
        if self.dry_run || self.no_wait {
            let outcome = if self.dry_run { DeployOutcome::DryRun } else { DeployOutcome::Stored };
            return Ok(DeployReport { outcome, ..DeployReport::default() });
        }
        if has_source {
            let rollout = crate::source::refresh(&client, namespace, &self.name, self.timeout).await;
            let rollout = rollout.with_context(|| format!("{app} is stored"))?;
            self.print_line(format!(
                "  fetched {}",
                crate::source::describe_version(&rollout.source.unwrap_or_default())
            ))?;
            response.revisions = vec![rollout.update_revision];
        }
        let watcher = AppWatcher { client: &client, namespace, name: &self.name, timeout: self.timeout };
        let bars =
            if self.output.is_some() { ProgressBars::on_standard_error() } else { ProgressBars::new() };
        let mut report = watcher.wait(response, bars).await.with_context(|| app.to_owned())?;
        if let Some(status) = report.status.as_ref().filter(|_| has_source) {
            response.trace_id.clone_from(&status.trace_id);
            self.print_line(format!("  trace {}", status.trace_id))?;
        }
        if self.confirm_removal && leaves_no_cluster(response) && report.outcome == DeployOutcome::Blocked {
            report.outcome = DeployOutcome::Complete;
            report.message = "being removed from all its clusters".to_owned();
        }
        Ok(report)
    }

    fn print_summary(&self, app: &str, response: &DeployResponse, has_source: bool) -> Result<()> {
        print_warnings(app, response);
        let mut summary = format!("{app} {}", apply::action_name(response.action()));
        // A source's objects and their trace come with the fetch.
        if !has_source {
            summary += &format!(": {}", counted(response.object_count, "object"));
        }
        match (self.dry_run, has_source) {
            (true, true) => summary += " (dry run, which fetches nothing)",
            (true, false) => summary += " (dry run)",
            (false, true) => {}
            (false, false) => summary += &format!(", trace {}", response.trace_id),
        }
        self.print_line(summary)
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
        let chart = local::chart(&self.files);
        let app_source = self.app_source.to_proto(chart)?;
        if app_source.is_some() {
            ensure!(
                !self.diff,
                "--diff cannot show what the hub has yet to render; use --dry-run, or a canary"
            );
            ensure!(self.message.is_none(), "--message is for files; the history has a source's own version");
        }
        if let Some(path) = &self.settings {
            ensure!(!path.is_dir(), "--settings takes one file, and {} is a folder", path.display());
        }
        Ok(DeployRequest {
            namespace: namespace.to_owned(),
            name: self.name.clone(),
            files: if chart.is_some() { Vec::new() } else { self.read_app_files()? },
            settings: read_files(self.settings.as_slice(), false)?.pop(),
            app_source,
            values: self.values.clone(),
            secrets: self.secrets.iter().filter(|secret| removed(secret).is_none()).cloned().collect(),
            removed_secrets: self.secrets.iter().filter_map(removed).map(str::to_owned).collect(),
            source: self.source.clone(),
            message: self.message.clone().unwrap_or_default(),
            store_bundle_only: self.print,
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
            validate_only: self.dry_run || self.diff,
        })
    }

    fn read_app_files(&self) -> Result<Vec<ManifestFile>> {
        let (kustomizations, others): (Vec<_>, Vec<_>) =
            self.files.iter().cloned().partition(|path| local::is_kustomization(path));
        if !self.recursive {
            others.iter().try_for_each(|path| refuse_inner_folders(path))?;
        }
        let mut files = read_files(&others, self.recursive)?;
        for folder in &kustomizations {
            files.push(local::build(folder)?);
        }
        Ok(files)
    }
}

/// Prints to standard error.
fn print_warnings(app: &str, response: &DeployResponse) {
    response.warnings.iter().for_each(|warning| output::note(format!("warning: {warning}")));
    response.pruned.iter().for_each(|pruned| removal::print_pruning(app, pruned));
    response.deselected.iter().for_each(|deselected| removal::print_cluster_removal(app, deselected));
}

fn read_files(paths: &[PathBuf], is_recursive: bool) -> Result<Vec<ManifestFile>> {
    let files = files::load(paths, is_recursive, files::SourceFile::check_strict)?.into_iter();
    Ok(files.map(|(source, _)| ManifestFile { name: source.name, content: source.text }).collect())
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

/// The source service writes to the same rollout. A deploy with no files changes only what its flags give, so it can
/// be repeated.
async fn send(client: &GatewayClient, request: DeployRequest) -> Result<DeployResponse> {
    for _ in 0..if request.files.is_empty() { CONFLICT_RETRIES } else { 0 } {
        match client.rollouts().deploy(request.clone()).await {
            Err(conflict) if conflict.code() == tonic::Code::Aborted => {}
            outcome => return Ok(outcome.map_err(rpc_error)?.into_inner()),
        }
    }
    Ok(client.rollouts().deploy(request).await.map_err(rpc_error)?.into_inner())
}
