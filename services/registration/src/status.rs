//! Reads and writes lists of conditions, which have other writers too.

use anyhow::Context;
use jiff::Timestamp;
use kube::{Client, Resource};
use serde_json::json;
use windrose_api::cluster::{AVAILABLE_MESSAGE, CLUSTER_AVAILABLE, ManagedCluster};
use windrose_api::condition::{Condition, Conditions};
use windrose_controller::{Key, Objects, Preconditions};

pub(crate) fn condition<'a>(cluster: &'a ManagedCluster, r#type: &str) -> Option<&'a Condition> {
    cluster.status.as_ref()?.conditions.get(r#type)
}

pub(crate) fn is_true(cluster: &ManagedCluster, r#type: &str) -> bool {
    condition(cluster, r#type).is_some_and(Condition::is_true)
}

/// Whether `status.agentFeatures` was left by an agent that one without these features has since replaced.
pub(crate) fn has_features_of_an_earlier_agent(cluster: &ManagedCluster) -> bool {
    cluster.status.as_ref().is_some_and(|status| !status.agent_features.is_empty())
        && condition(cluster, CLUSTER_AVAILABLE)
            .is_some_and(|available| available.is_true() && available.message != AVAILABLE_MESSAGE)
}

pub(crate) async fn set_on_cluster(
    client: &Client,
    cluster: &ManagedCluster,
    updates: impl IntoIterator<Item = Condition>,
) -> anyhow::Result<()> {
    set(client, cluster, cluster.status.as_ref().map(|status| &status.conditions), updates).await
}

/// Writes only if the conditions differ from `old`. On a conflict, the object's watch event enqueues it again.
pub(crate) async fn set<K: Resource<DynamicType = ()>>(
    client: &Client,
    object: &K,
    old: Option<&Conditions>,
    updates: impl IntoIterator<Item = Condition>,
) -> anyhow::Result<()> {
    let mut conditions = old.cloned().unwrap_or_default();
    updates.into_iter().for_each(|condition| conditions.set(condition, Timestamp::now()));
    if old.map_or(!conditions.is_empty(), |old| *old != conditions) {
        let key = Key::of(object.meta());
        let status = json!({"conditions": conditions});
        let written =
            Objects::of::<K>(client).merge_status(&key, Preconditions::of(object.meta()), status).await;
        let _ = written.context("writing the conditions")?;
    }
    Ok(())
}
