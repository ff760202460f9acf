//! Reads what a takeover's plan depends on.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::api::{ListParams, PartialObjectMeta};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use windrose_api::operator::{ClusterManager, Klusterlet};
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_controller::Objects;
use windrose_install::operator::Side;
use windrose_install::takeover::{Installations, Survey};

use crate::install::target::{Target, plain};

pub(super) async fn take(target: &Target, side: Side) -> Result<Survey> {
    let installations = match side {
        Side::Hub => Installations::Hubs(list::<ClusterManager, _>(target).await?),
        Side::Agent => Installations::Agents(list::<Klusterlet, _>(target).await?),
    };
    let namespaces = installations.namespaces();
    let workloads =
        windrose_operator::workloads(&target.client, namespaces.iter().map(String::as_str)).await?;
    let mut survey = Survey { installations, workloads, webhooks: BTreeSet::new(), has_replica_sets: false };
    if side == Side::Hub {
        let mutating = list::<MutatingWebhookConfiguration, PartialObjectMeta>(target).await?;
        let validating = list::<ValidatingWebhookConfiguration, PartialObjectMeta>(target).await?;
        survey.webhooks = mutating.iter().chain(&validating).map(ResourceExt::name_any).collect();
        let sets = Api::<ManifestWorkReplicaSet>::all(target.client.clone());
        let first = sets.list_metadata(&ListParams::default().limit(1)).await.map(|it| it.items);
        survey.has_replica_sets = !or_none(first).context("listing replica sets")?.is_empty();
    }
    Ok(survey)
}

async fn list<K: Resource<DynamicType = ()>, T: DeserializeOwned>(target: &Target) -> Result<Vec<T>> {
    let all = Objects::of::<K>(&target.client).list("", "").await;
    or_none(all).with_context(|| format!("listing {}", K::plural(&())))
}

/// A cluster that lacks a kind has none of it.
fn or_none<T>(listed: kube::Result<Vec<T>>) -> Result<Vec<T>> {
    match listed {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        listed => listed.map_err(plain),
    }
}
