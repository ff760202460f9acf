//! The hub and the namespace that a command is about.

use std::path::PathBuf;

use anyhow::Result;

use crate::client::{Client, Connection};
use crate::files::{self, Namespaces, Resource};
use crate::kind::Kind;

/// The connection flags, and `--namespace`.
#[derive(Debug, clap::Args)]
pub(crate) struct Scope {
    /// The namespace on the hub, or a work's cluster. Without it: the context's, or default
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Scope {
    pub(crate) async fn connect(&self) -> Result<Client> {
        self.connection.connect().await
    }

    /// Empty if the kind belongs to a cluster, and none is named.
    pub(crate) fn namespace(&self, kind: Kind) -> Result<String> {
        Ok(self.namespaces()?.of(kind).to_owned())
    }

    pub(crate) fn read(&self, paths: &[PathBuf], is_recursive: bool) -> Result<Vec<Resource>> {
        files::read(paths, is_recursive, &self.namespaces()?)
    }

    fn namespaces(&self) -> Result<Namespaces> {
        Ok(Namespaces { asked: self.namespace.clone(), usual: self.connection.namespace()? })
    }
}
