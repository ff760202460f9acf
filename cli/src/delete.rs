//! `windrose delete`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tonic::Code;

use crate::client::refusal;
use crate::kind::{Kind, Subject, SubjectParser};
use crate::output;
use crate::scope::Scope;

#[derive(Debug, clap::Args)]
pub(crate) struct Delete {
    /// What to delete. KIND/NAME works too
    #[arg(value_parser = SubjectParser, required_unless_present = "files")]
    kind: Option<Subject>,
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Delete what this file or folder holds, or with - what standard input does. May be given several times
    #[arg(short, long = "filename", value_name = "PATH", conflicts_with = "kind")]
    files: Vec<PathBuf>,
    /// Read the folders inside a folder too
    #[arg(short = 'R', long, requires = "files")]
    recursive: bool,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    scope: Scope,
}

impl Delete {
    /// Deletes whatever exists, and fails afterwards if something did not.
    pub(crate) async fn run(self) -> Result<()> {
        let targets = self.targets()?;
        for (kind, namespace, name) in &targets {
            if let Some(way) = kind.other_way_to_delete() {
                bail!("{}: {way}", kind.describe(namespace, name));
            }
        }
        let client = self.scope.connect().await?;
        let mut absent = Vec::new();
        for (kind, namespace, name) in targets {
            let target = kind.describe(&namespace, &name);
            match kind.delete(&client, namespace, name, self.dry_run).await {
                Ok(()) => {
                    output::line(format!(
                        "{target} deleted{}",
                        if self.dry_run { " (dry run)" } else { "" }
                    ))?;
                }
                Err(status) if status.code() == Code::NotFound => absent.push(target),
                Err(status) => return Err(refusal(status)).context(target),
            }
        }
        ensure!(absent.is_empty(), "not found: {}", absent.join(", "));
        Ok(())
    }

    /// Rollouts go before their placements.
    fn targets(&self) -> Result<Vec<(Kind, String, String)>> {
        let Some(subject) = &self.kind else {
            let resources = self.scope.read(&self.files, self.recursive)?;
            return Ok(resources.into_iter().rev().map(|it| (it.kind, it.namespace, it.name)).collect());
        };
        let (kind, names) = (subject.kind, subject.names(&self.names)?);
        ensure!(!names.is_empty(), "name the {kind} to delete");
        let namespace = self.scope.namespace(kind)?;
        ensure!(!namespace.is_empty(), "name the {kind}'s namespace with --namespace");
        Ok(names.into_iter().map(|name| (kind, namespace.clone(), name)).collect())
    }
}
