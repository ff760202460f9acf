//! `windrose source`, and the wait for a source's fetch.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tonic::Code;
use windrose_api::work::digits_of;
use windrose_proto::v1::{ConfirmSourceRequest, RefreshSourceRequest, Rollout, RolloutSource, SourcePhase};

use crate::client::{GatewayClient, is_transient, rpc_error};
use crate::get::{Listed, ListedState};
use crate::kind::Kind;
use crate::output;
use crate::scope::ScopeOptions;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How many digits of a commit's hash or a digest are shown.
const SHORT_DIGITS: usize = 10;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Fetch an app's source now, and say what has come of it
    Refresh(SourceOptions),
    /// Let a version roll out that drops most of an app, changes a generated password or has a rewritten history
    Confirm {
        #[command(flatten)]
        options: SourceOptions,
        /// The digits that `describe app` gives. They stand for the very files and values that wait
        confirmation: String,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct SourceOptions {
    /// The app or the rollout
    name: String,
    /// Stop waiting for the fetch after this long. 0 waits for ever
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    scope: ScopeOptions,
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        let (Self::Refresh(options) | Self::Confirm { options, .. }) = &self;
        let namespace = options.scope.namespace(Kind::Rollout)?;
        let subject = Kind::Rollout.describe(&namespace, &options.name);
        let client = options.scope.connect().await?;
        if let Self::Confirm { confirmation, .. } = &self {
            let request = ConfirmSourceRequest {
                namespace: namespace.clone(),
                name: options.name.clone(),
                confirmation: confirmation.clone(),
            };
            client
                .sources()
                .confirm_source(request)
                .await
                .map_err(source_error)
                .with_context(|| subject.clone())?;
        }
        let rollout = refresh(&client, &namespace, &options.name, options.timeout).await;
        let source = rollout.with_context(|| subject.clone())?.source.unwrap_or_default();
        output::line(format!("{subject} has {}", describe_version(&source)))
    }
}

/// Has the hub fetch the source, and returns the rollout once `fanout` has seen the outcome. Fails unless the rollout has
/// the latest version. A `timeout` of zero means no limit.
pub(crate) async fn refresh(
    client: &GatewayClient,
    namespace: &str,
    name: &str,
    timeout: Duration,
) -> Result<Rollout> {
    let request = RefreshSourceRequest { namespace: namespace.to_owned(), name: name.to_owned() };
    let refresh = client.sources().refresh_source(request).await.map_err(source_error)?.into_inner().refresh;
    let fetched = async {
        loop {
            match Rollout::get(client, namespace.to_owned(), name.to_owned()).await {
                Ok(rollout) if is_fetched(&rollout, &refresh) => return Ok(rollout),
                Err(error) if !is_transient(&error) => return Err(rpc_error(error)),
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    };
    let rollout = tokio::select! {
        rollout = fetched => rollout?,
        () = tokio::time::sleep(timeout), if !timeout.is_zero() => {
            return Err(anyhow!("its source is not fetched after {}, and the hub goes on", humantime::format_duration(timeout)));
        }
    };
    if let Some(problem) = problem(&rollout) {
        return Err(anyhow!(problem));
    }
    let warnings = rollout
        .source
        .iter()
        .flat_map(|source| source.message.split("; "))
        .filter(|message| !message.is_empty());
    warnings.for_each(|warning| output::note(format!("warning: {warning}")));
    Ok(rollout)
}

/// Someone else's later refresh counts too. Their values sort by time.
fn is_fetched(rollout: &Rollout, refresh: &str) -> bool {
    let is_observed = |source: &RolloutSource| {
        source.phase() != SourcePhase::Unspecified && *source.observed_refresh >= *refresh
    };
    rollout.source.as_ref().is_none_or(is_observed) && ListedState::of(rollout) != ListedState::Pending
}

/// Why the rollout does not have its source's latest version, and what to do about it.
pub(crate) fn problem(rollout: &Rollout) -> Option<String> {
    let source = rollout.source.as_ref()?;
    let metadata = rollout.metadata();
    let latest = short_version(&source.latest);
    let message = &source.message;
    match source.phase() {
        SourcePhase::Failed if latest.is_empty() => Some(format!("its source cannot be fetched: {message}")),
        SourcePhase::Failed => Some(format!("{latest} cannot be rolled out: {message}")),
        SourcePhase::NeedsConfirmation => Some(format!(
            "{latest} waits, since {message}; if that is meant, run `windrose source confirm {} {} -n {}`",
            metadata.name,
            short_version(&source.confirmation),
            metadata.namespace
        )),
        SourcePhase::Undone => Some(format!("{latest} has been undone, and {message}")),
        SourcePhase::Ready | SourcePhase::Unspecified => None,
    }
}

/// The version in the template, and a later one that has changed nothing.
pub(crate) fn describe_version(RolloutSource { version, latest, .. }: &RolloutSource) -> String {
    match version == latest {
        true => short_version(version).to_owned(),
        false => format!("{}, whose objects are those of {}", short_version(latest), short_version(version)),
    }
}

/// Like `main@0123456789`.
pub(crate) fn short_version(version: &str) -> &str {
    version.get(..version.len() - digits_of(version).len() + SHORT_DIGITS).unwrap_or(version)
}

fn source_error(status: tonic::Status) -> anyhow::Error {
    match status.code() {
        Code::Unimplemented => anyhow!("the hub does not run the source service, so nothing fetches it"),
        _ => rpc_error(status),
    }
}
