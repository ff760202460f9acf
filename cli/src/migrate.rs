//! `windrose migrate`. What to do is decided in [`windrose_takeover`].

mod actions;
mod survey;

use anyhow::{Result, anyhow, ensure};
use windrose_install::operator::InstallKind;
use windrose_takeover::{TakeoverStep, plan};

use crate::consent::ConsentOptions;
use crate::install::target::InstallTarget;
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Migrate {
    /// What to take over: the ClusterManager's hub, or the Klusterlets' agents
    #[arg(value_enum)]
    side: InstallKind,
    /// The image of the operator and of all that it installs [default: the one it has, or else this version's]
    #[arg(long)]
    image: Option<String>,
    #[command(flatten)]
    consent: ConsentOptions,
}

impl Migrate {
    pub(crate) async fn run(self) -> Result<()> {
        let target = self.consent.connect().await?;
        target.check_version(self.side)?;
        let steps = self.steps(&target).await?;
        if !steps.is_empty() {
            self.describe(&target, &steps).await?;
            if !self.consent.allows("Take it over?")? {
                return Ok(());
            }
            self.take_over(&target).await?;
        }
        output::line(format!("Windrose runs the {} on {}.", self.side.short_name(), target.server))
    }

    async fn steps(&self, target: &InstallTarget) -> Result<Vec<TakeoverStep>> {
        plan(&survey::take(target, self.side).await?, self.image.as_deref()).map_err(|reason| anyhow!(reason))
    }

    async fn describe(&self, target: &InstallTarget, steps: &[TakeoverStep]) -> Result<()> {
        output::line(format!("On {}, these steps are left:", target.server))?;
        for (number, step) in (1..).zip(steps) {
            output::line(format!("  {number}. {}", step.title))?;
            step.actions.iter().try_for_each(|action| output::line(format!("       {action}")))?;
        }
        let survey = survey::take(target, self.side).await?;
        let ignored = survey.installations.ignored_settings();
        if !ignored.is_empty() {
            output::line(format!("Windrose ignores {}.", ignored.join(", ")))?;
        }
        survey.installations.warnings().into_iter().try_for_each(output::line)?;
        if self.side == InstallKind::Hub {
            describe_permissions(target).await?;
        }
        output::line(format!(
            "The {} stays. Never delete it to remove OCM: that uninstalls the {}.",
            self.side.crd().spec.names.kind,
            self.side.short_name()
        ))
    }

    /// Plans each step from the cluster's current state, so an interrupted run can be repeated.
    async fn take_over(&self, target: &InstallTarget) -> Result<()> {
        let mut done = Vec::new();
        while let Some(TakeoverStep { title, actions, .. }) = self.steps(target).await?.into_iter().next() {
            ensure!(
                actions.is_empty() || !done.contains(&title),
                "the step \"{title}\" has been undone; suspend whatever keeps OCM installed, as GitOps or OLM \
                 does, and run this again"
            );
            for action in &actions {
                actions::perform(target, action, self.image.as_deref()).await?;
            }
            let pending = async || {
                Ok(self
                    .steps(target)
                    .await?
                    .into_iter()
                    .find(|step| step.title == title)
                    .map(|step| step.pending))
            };
            target.wait(pending).await?;
            output::line(format!("Done: {title}"))?;
            done.push(title);
        }
        Ok(())
    }
}

async fn describe_permissions(target: &InstallTarget) -> Result<()> {
    let as_admin = survey::rollouts_without_executor(target).await?;
    if !as_admin.is_empty() {
        output::line(
            "These rollouts keep running as administrator on the clusters. Once an author without execute-as \
             changes one, it runs as the team of its namespace:",
        )?;
        as_admin.iter().try_for_each(|name| output::line(format!("  {name}")))?;
    }
    output::line(
        "Whoever writes ManifestWorks with no executor, such as an add-on's own controller, will need execute-as on them.",
    )
}
