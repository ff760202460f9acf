//! Open Cluster Management acts on the same resources, so nothing of ours may run beside its counterpart.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use windrose_controller::{Objects, plain};
use windrose_install::operator::Side;
use windrose_takeover::Workloads;

use crate::operator::read;

pub(crate) async fn check_no_other_operator(client: &Client, install_kind: Side) -> Result<()> {
    let (namespace, name) = install_kind.other_operator();
    let other = read::<Deployment>(client, namespace, name).await?;
    ensure!(
        other.and_then(|deployment| deployment.spec?.replicas).unwrap_or_default() == 0,
        "Open Cluster Management's operator runs on that cluster, as the Deployment {namespace}/{name}"
    );
    Ok(())
}

/// The Deployments are read first, so a pod cannot slip between the two reads.
pub async fn workloads<'a>(
    client: &Client,
    namespaces: impl IntoIterator<Item = &'a str>,
) -> Result<Workloads> {
    let mut found = Workloads::default();
    for namespace in namespaces {
        let deployments = Objects::of::<Deployment>(client).list(namespace, "").await.map_err(plain);
        found.deployments.extend::<Vec<_>>(
            deployments.with_context(|| format!("listing the Deployments in {namespace}"))?,
        );
        let pods = Objects::of::<Pod>(client).list(namespace, "").await.map_err(plain);
        found.pods.extend::<Vec<_>>(pods.with_context(|| format!("listing the pods in {namespace}"))?);
    }
    Ok(found)
}
