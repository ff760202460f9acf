//! Finds Open Cluster Management's operator and workloads. They act on the same resources as Windrose's, so the two
//! must never run side by side.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use windrose_controller::{Objects, simplify_api_error};
use windrose_install::operator::InstallKind;
use windrose_takeover::ObservedWorkloads;

use crate::operator::read;

pub(crate) async fn check_no_ocm_operator(client: &Client, install_kind: InstallKind) -> Result<()> {
    let (namespace, name) = install_kind.ocm_operator();
    let other = read::<Deployment>(client, namespace, name).await?;
    ensure!(
        other.and_then(|deployment| deployment.spec?.replicas).unwrap_or_default() == 0,
        "Open Cluster Management's operator runs on that cluster, as the Deployment {namespace}/{name}"
    );
    Ok(())
}

/// The Deployments are read before the pods, so that a pod of a Deployment that stops in between is not missed.
pub async fn observe_workloads<'a>(
    client: &Client,
    namespaces: impl IntoIterator<Item = &'a str>,
) -> Result<ObservedWorkloads> {
    let mut found = ObservedWorkloads::default();
    for namespace in namespaces {
        let deployments =
            Objects::of::<Deployment>(client).list(namespace, "").await.map_err(simplify_api_error);
        found.deployments.extend::<Vec<_>>(
            deployments.with_context(|| format!("listing the Deployments in {namespace}"))?,
        );
        let pods = Objects::of::<Pod>(client).list(namespace, "").await.map_err(simplify_api_error);
        found.pods.extend::<Vec<_>>(pods.with_context(|| format!("listing the pods in {namespace}"))?);
    }
    Ok(found)
}
