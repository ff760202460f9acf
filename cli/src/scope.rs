//! The hub and the namespace that a command is about.

use std::path::PathBuf;

use anyhow::Result;

use crate::client::{ConnectionOptions, GatewayClient};
use crate::files::{self, FileResource, NamespaceDefaults};
use crate::kind::Kind;

/// The connection flags, and `--namespace`.
#[derive(Debug, clap::Args)]
pub(crate) struct ScopeOptions {
    /// The namespace on the hub, or a work's cluster. Without it: the context's, or default
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl ScopeOptions {
    pub(crate) async fn connect(&self) -> Result<GatewayClient> {
        self.connection.connect().await
    }

    /// Empty if the kind belongs to a cluster, and none is named.
    pub(crate) fn namespace(&self, kind: Kind) -> Result<String> {
        Ok(self.namespaces()?.of(kind).to_owned())
    }

    pub(crate) fn read(&self, paths: &[PathBuf], is_recursive: bool) -> Result<Vec<FileResource>> {
        files::read(paths, is_recursive, &self.namespaces()?)
    }

    fn namespaces(&self) -> Result<NamespaceDefaults> {
        Ok(NamespaceDefaults {
            from_flag: self.namespace.clone(),
            from_context: self.connection.namespace()?,
        })
    }
}
