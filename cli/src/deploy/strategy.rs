//! The flags of `windrose deploy` that set its rollout strategy, and those that unset a setting.

use std::time::Duration;

use anyhow::{Context, Result};
use windrose_proto::v1::{DeployGroup, DeployPace, DeploySetting, DeployStrategy};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Strategy (a flag that is left out keeps its value)")]
pub(super) struct StrategyFlags {
    /// For a new app: all
    #[arg(long, value_enum)]
    strategy: Option<StrategyArg>,
    /// The labels of the clusters that go first, and of which none may fail
    #[arg(long, value_name = "LABELS")]
    canary: Option<String>,
    /// How long the canary must stay healthy before the others start. For a new canary: 15s
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    canary_soak: Option<Duration>,
    /// For per-group: a group of clusters. May be given several times, in order; the other clusters come last
    #[arg(long = "group", value_name = "NAME:LABELS", value_parser = parse_group)]
    groups: Vec<DeployGroup>,
    /// For progressive: how many clusters at a time. At first: 1
    #[arg(long, value_name = "N|N%")]
    max_concurrency: Option<String>,
    /// How many clusters may fail before no more are started, and the command fails. At first: 0
    #[arg(long, value_name = "N|N%")]
    max_failures: Option<String>,
    /// How long each cluster must be healthy before the next one starts
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    min_success_time: Option<Duration>,
    /// A cluster that is not healthy by then has failed. For a new app: 10m
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    progress_deadline: Option<Duration>,
    /// Return every cluster to the last good revision once the rollout has failed
    #[arg(long)]
    auto_rollback: bool,
    /// Wait for `rollout approve` after these groups. The canary's is named canary
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',')]
    approve_after: Vec<String>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum StrategyArg {
    /// Every cluster at once
    All,
    /// A few clusters at a time
    Progressive,
    /// One group at a time
    PerGroup,
}

/// What `--unset` takes.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum UnsetArg {
    Canary,
    #[value(alias = "group")]
    Groups,
    MaxConcurrency,
    MaxFailures,
    MinSuccessTime,
    ProgressDeadline,
    FailoverAfter,
    CreateNamespace,
    Predicates,
    Placements,
    AutoRollback,
    ApproveAfter,
    Values,
    Secrets,
    Source,
    Helm,
    PublicKeys,
}

impl StrategyFlags {
    /// `None` if no flag is given.
    pub(super) fn to_proto(&self) -> Result<Option<DeployStrategy>> {
        let pace = match self.strategy {
            None => DeployPace::Unspecified,
            Some(StrategyArg::All) => DeployPace::All,
            Some(StrategyArg::Progressive) => DeployPace::Progressive,
            Some(StrategyArg::PerGroup) => DeployPace::PerGroup,
        };
        let canary = self.canary.clone().map(|selector| DeployGroup {
            name: "canary".to_owned(),
            selector,
            mandatory: true,
        });
        let message = DeployStrategy {
            pace: pace.into(),
            max_concurrency: self.max_concurrency.clone().unwrap_or_default(),
            max_failures: self.max_failures.clone().unwrap_or_default(),
            min_success_time: proto_duration(self.min_success_time)?,
            progress_deadline: proto_duration(self.progress_deadline)?,
            canary_soak: proto_duration(self.canary_soak)?,
            auto_rollback: self.auto_rollback,
            approve_after: self.approve_after.clone(),
            groups: canary.into_iter().chain(self.groups.clone()).collect(),
        };
        Ok((message != DeployStrategy::default()).then_some(message))
    }
}

impl From<UnsetArg> for DeploySetting {
    fn from(setting: UnsetArg) -> Self {
        match setting {
            UnsetArg::Canary => Self::Canary,
            UnsetArg::Groups => Self::Groups,
            UnsetArg::MaxConcurrency => Self::MaxConcurrency,
            UnsetArg::MaxFailures => Self::MaxFailures,
            UnsetArg::MinSuccessTime => Self::MinSuccessTime,
            UnsetArg::ProgressDeadline => Self::ProgressDeadline,
            UnsetArg::FailoverAfter => Self::FailoverAfter,
            UnsetArg::CreateNamespace => Self::CreateNamespace,
            UnsetArg::Predicates => Self::Predicates,
            UnsetArg::Placements => Self::Placements,
            UnsetArg::AutoRollback => Self::AutoRollback,
            UnsetArg::ApproveAfter => Self::ApproveAfter,
            UnsetArg::Values => Self::Values,
            UnsetArg::Secrets => Self::Secrets,
            UnsetArg::Source => Self::Source,
            UnsetArg::Helm => Self::Helm,
            UnsetArg::PublicKeys => Self::PublicKeys,
        }
    }
}

pub(super) fn proto_duration<T: TryFrom<Duration>>(given: Option<Duration>) -> Result<Option<T>> {
    given.map(|duration| duration.try_into().ok().context("a duration is too long")).transpose()
}

fn parse_group(text: &str) -> Result<DeployGroup, &'static str> {
    let (name, selector) = text.split_once(':').ok_or("write NAME:LABELS, such as europe:region=eu")?;
    Ok(DeployGroup { name: name.to_owned(), selector: selector.to_owned(), mandatory: false })
}
