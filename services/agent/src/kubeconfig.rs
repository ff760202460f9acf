//! Which hub a kubeconfig is for.

use anyhow::Context;
use kube::config::{Cluster, Kubeconfig};

/// The cluster of a kubeconfig's current context, exactly as written.
pub(crate) struct CurrentContextCluster<'a> {
    pub name: &'a str,
    pub server: &'a str,
    pub cluster: &'a Cluster,
}

impl<'a> CurrentContextCluster<'a> {
    pub(crate) fn of(config: &'a Kubeconfig) -> anyhow::Result<Self> {
        let find = || {
            let context =
                config.contexts.iter().find(|named| Some(&named.name) == config.current_context.as_ref())?;
            let name = &context.context.as_ref()?.cluster;
            let cluster = config.clusters.iter().find(|named| named.name == *name)?.cluster.as_ref()?;
            Some(Self { name, server: cluster.server.as_ref()?, cluster })
        };
        find().context("the kubeconfig's current context has no server")
    }
}
