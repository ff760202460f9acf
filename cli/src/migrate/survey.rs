//! Reads what a takeover's plan depends on.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::api::{DynamicObject, PartialObjectMeta};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use windrose_api::operator::{ClusterManager, Klusterlet};
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_controller::{Key, Objects, simplify_api_error};
use windrose_install::operator::InstallKind;
use windrose_takeover::{ClusterSnapshot, Installations};

use crate::install::target::InstallTarget;

pub(super) async fn take(target: &InstallTarget, side: InstallKind) -> Result<ClusterSnapshot> {
    let installations = match side {
        InstallKind::Hub => Installations::Hubs(list::<ClusterManager, _>(target).await?),
        InstallKind::Agent => Installations::Agents(list::<Klusterlet, _>(target).await?),
    };
    let namespaces = installations.namespaces();
    let workloads =
        windrose_operator::observe_workloads(&target.client, namespaces.iter().map(String::as_str)).await?;
    let mut survey =
        ClusterSnapshot { installations, workloads, webhooks: BTreeSet::new(), has_replica_sets: false };
    if side == InstallKind::Hub {
        let mutating = list::<MutatingWebhookConfiguration, PartialObjectMeta>(target).await?;
        let validating = list::<ValidatingWebhookConfiguration, PartialObjectMeta>(target).await?;
        survey.webhooks = mutating.iter().chain(&validating).map(ResourceExt::name_any).collect();
        let replica_sets = Objects::of::<ManifestWorkReplicaSet>(&target.client);
        let all = replica_sets.empty_if_unserved(replica_sets.list_metadata("", "").await).await;
        survey.has_replica_sets =
            !all.map_err(simplify_api_error).context("listing replica sets")?.is_empty();
    }
    Ok(survey)
}

/// The replica sets that have no executor, and so run as administrator on the clusters.
pub(super) async fn rollouts_without_executor(target: &InstallTarget) -> Result<Vec<Key>> {
    let mut all = list::<ManifestWorkReplicaSet, DynamicObject>(target).await?;
    all.retain(|replica_set| replica_set.data["spec"]["manifestWorkTemplate"]["executor"].is_null());
    Ok(all.iter().map(|replica_set| Key::of(&replica_set.metadata)).collect())
}

async fn list<K: Resource<DynamicType = ()>, T: DeserializeOwned>(target: &InstallTarget) -> Result<Vec<T>> {
    let objects = Objects::of::<K>(&target.client);
    let all = objects.empty_if_unserved(objects.list("", "").await).await;
    all.map_err(simplify_api_error).with_context(|| format!("listing {}", K::plural(&())))
}
