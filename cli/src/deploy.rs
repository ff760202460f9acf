//! `windrose deploy`.

pub(crate) mod follow;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use windrose_proto::v1::{
    DeployGroup, DeployPace, DeployRequest, DeployResponse, DeployStrategy, ManifestFile,
};

use crate::client::{Client, refusal};
use crate::kind::Kind;
use crate::output::counted;
use crate::scope::Scope;
use crate::{apply, files, output};

const NAMESPACE_HELP: &str = "Where on the hub the app is kept. A cluster set must be bound to it. Without it: the context's, or default";

#[derive(Debug, clap::Args)]
#[command(mut_arg("namespace", |it| it.help(NAMESPACE_HELP)))]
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
    /// Take the app off a cluster that has been unreachable or unavailable for this long. Without it: never
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    failover_after: Option<Duration>,
    /// Pass on fields that Kubernetes 1.34 does not have, where they would be refused as misspelt
    #[arg(long)]
    allow_unknown_fields: bool,
    /// Let a Namespace, CRD or volume leave the app, which deletes all that it holds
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
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    scope: Scope,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Pace")]
struct Pace {
    /// Without it: as before, with all its settings, or for a new app all
    #[arg(long, value_enum)]
    strategy: Option<Strategy>,
    /// The labels of the clusters that go first, and of which none may fail
    #[arg(long, value_name = "LABELS", requires = "strategy")]
    canary: Option<String>,
    /// A group of clusters. May be given several times, in order; the other clusters come last
    #[arg(long = "group", value_name = "NAME:LABELS", requires = "strategy", value_parser = group)]
    groups: Vec<DeployGroup>,
    /// For progressive: how many clusters at a time [default: 1]
    #[arg(long, value_name = "N|N%", requires = "strategy")]
    max_concurrency: Option<String>,
    /// How many clusters may fail before no more are started [default: 0]
    #[arg(long, value_name = "N|N%", requires = "strategy")]
    max_failures: Option<String>,
    /// How long a cluster must be healthy before the next one starts
    #[arg(long, value_name = "DURATION", requires = "strategy", value_parser = humantime::parse_duration)]
    min_success_time: Option<Duration>,
    /// A cluster that is not healthy by then has failed
    #[arg(long, value_name = "DURATION", requires = "strategy", value_parser = humantime::parse_duration)]
    progress_deadline: Option<Duration>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Strategy {
    /// Every cluster at once
    All,
    /// A few clusters at a time
    Progressive,
    /// One group at a time
    PerGroup,
}

impl Deploy {
    pub(crate) async fn run(self) -> Result<()> {
        let namespace = self.scope.namespace(Kind::App)?;
        let (request, app) = (self.request(&namespace)?, Kind::App.describe(&namespace, &self.name));
        let client = self.scope.connect().await?;
        let answer = send(&client, request.clone()).await.with_context(|| app.clone())?;
        for warning in &answer.warnings {
            output::note(format!("warning: {warning}"));
        }
        let mut summary =
            format!("{app} {}: {}", apply::spell(answer.action()), counted(answer.object_count, "object"));
        if answer.rollouts.len() > 1 {
            summary += &format!(" in {} parts", answer.rollouts.len());
        }
        if self.dry_run {
            return output::line(format!("{summary} (dry run)"));
        }
        output::line(format!("{summary}, trace {}", answer.trace_id))?;
        if self.no_wait {
            return Ok(());
        }
        let follow = async || follow::until_complete(&client, &namespace, &self.name, self.timeout).await;
        let mut outcome = follow().await.with_context(|| app.clone())?;
        // If someone else has deployed meanwhile, sending these files again would undo that.
        if answer.has_leftovers && !outcome.was_overtaken {
            output::line("removing what only the earlier version needed")?;
            send(&client, DeployRequest { selector: None, strategy: None, retry: false, ..request })
                .await
                .with_context(|| app.clone())?;
            outcome = follow().await.with_context(|| app.clone())?;
        }
        if outcome.was_overtaken {
            output::note("warning: someone else has changed the app meanwhile");
        }
        output::line(format!("{app} is complete on {}", counted(outcome.cluster_count, "cluster")))
    }

    fn request(&self, namespace: &str) -> Result<DeployRequest> {
        if !self.recursive {
            self.files.iter().try_for_each(|path| refuse_inner_folders(path))?;
        }
        let files = files::load(&self.files, self.recursive, files::Source::read_whole)?.into_iter();
        Ok(DeployRequest {
            namespace: namespace.to_owned(),
            name: self.name.clone(),
            files: files.map(|(it, _)| ManifestFile { name: it.name, content: it.text }).collect(),
            selector: self.selector.clone(),
            strategy: self.pace.strategy.map(|strategy| self.pace.message(strategy)).transpose()?,
            failover_after: duration(self.failover_after)?,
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

impl Pace {
    fn message(&self, strategy: Strategy) -> Result<DeployStrategy> {
        let pace = match strategy {
            Strategy::All => DeployPace::All,
            Strategy::Progressive => DeployPace::Progressive,
            Strategy::PerGroup => DeployPace::PerGroup,
        };
        let canary = self.canary.clone().map(|selector| DeployGroup {
            name: "canary".to_owned(),
            selector,
            mandatory: true,
        });
        Ok(DeployStrategy {
            pace: pace.into(),
            max_concurrency: self.max_concurrency.clone().unwrap_or_default(),
            max_failures: self.max_failures.clone().unwrap_or_default(),
            min_success_time: duration(self.min_success_time)?,
            progress_deadline: duration(self.progress_deadline)?,
            groups: canary.into_iter().chain(self.groups.clone()).collect(),
        })
    }
}

/// What is not read is deleted from the clusters, so a forgotten -R must not pass.
fn refuse_inner_folders(path: &Path) -> Result<()> {
    let mut entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    match entries.find(|it| it.path().is_dir() && !it.file_name().to_string_lossy().starts_with('.')) {
        Some(inner) => bail!("{} would not be read; add -R, or name the files", inner.path().display()),
        None => Ok(()),
    }
}

async fn send(client: &Client, request: DeployRequest) -> Result<DeployResponse> {
    Ok(client.rollouts().deploy(request).await.map_err(refusal)?.into_inner())
}

fn duration<T: TryFrom<Duration>>(given: Option<Duration>) -> Result<Option<T>> {
    given.map(|it| it.try_into().ok().context("a duration is too long")).transpose()
}

fn group(text: &str) -> Result<DeployGroup, &'static str> {
    let (name, selector) = text.split_once(':').ok_or("write NAME:LABELS, such as europe:region=eu")?;
    Ok(DeployGroup { name: name.to_owned(), selector: selector.to_owned(), mandatory: false })
}
