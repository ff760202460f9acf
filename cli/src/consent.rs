//! The options of a command that says what it would do to a cluster, and asks before it does.

use anyhow::Result;

use crate::install::target::{InstallTarget, TargetOptions};
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct ConsentOptions {
    /// Say what would be done, and stop
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    target: TargetOptions,
}

impl ConsentOptions {
    pub(crate) async fn connect(&self) -> Result<InstallTarget> {
        self.target.connect().await
    }

    /// Whether to go ahead: false in a dry run. A question that is not answered with yes is an error.
    pub(crate) fn allows(&self, question: &str) -> Result<bool> {
        if !self.dry_run && !self.yes {
            output::confirm(question)?;
        }
        Ok(!self.dry_run)
    }
}
