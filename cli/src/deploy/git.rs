//! The flags of `windrose deploy` that give an app a Git source.

use std::time::Duration;

use anyhow::Result;
use windrose_proto::v1::{DeployGitSource, GitSource};

use super::strategy::proto_duration;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Git source")]
pub(super) struct GitFlags {
    /// Have the hub roll out each new commit of this repository, in place of files
    #[arg(long, value_name = "URL", conflicts_with_all = ["files", "diff", "message", "source"])]
    git: Option<String>,
    /// The branch, the tag or the whole hash of a commit. Without it: as before, or the default branch
    #[arg(long = "ref", value_name = "NAME", requires = "git")]
    r#ref: Option<String>,
    /// Use the tag with the highest semantic version in this range, such as ~1.4
    #[arg(long, value_name = "RANGE", requires = "git", conflicts_with = "ref")]
    version: Option<String>,
    /// The folder of manifests, or the Kustomization. Without it: as before, or the whole repository
    #[arg(long, value_name = "PATH", requires = "git")]
    path: Option<String>,
    /// The Secret in the app's hub namespace that has the credentials. Without it: as before for the same URL
    #[arg(long, value_name = "NAME", requires = "git")]
    git_secret: Option<String>,
    /// How often to look for a new commit. Without it: as before, or every minute
    #[arg(long, value_name = "DURATION", requires = "git", value_parser = humantime::parse_duration)]
    interval: Option<Duration>,
}

impl GitFlags {
    /// `None` without `--git`.
    pub(super) fn to_proto(&self) -> Result<Option<DeployGitSource>> {
        let Some(url) = self.git.clone() else { return Ok(None) };
        let [r#ref, version, path, secret_name] = [&self.r#ref, &self.version, &self.path, &self.git_secret]
            .map(|flag| flag.clone().unwrap_or_default());
        let git = Some(GitSource { url, r#ref, version, path, secret_name });
        Ok(Some(DeployGitSource { git, interval: proto_duration(self.interval)? }))
    }

    pub(super) fn is_given(&self) -> bool {
        self.git.is_some()
    }
}
