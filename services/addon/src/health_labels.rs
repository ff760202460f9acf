//! Shows the health of each add-on in a label of its cluster, where placements can select on it.

use anyhow::Context;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use windrose_api::cluster::ManagedCluster;
use windrose_api::condition::ConditionStatus;
use windrose_controller::Requeue;

use crate::cache::{Cache, Name};
use crate::view::{FEATURE_LABEL_PREFIX, StringMap, map_patch};

/// A label's name has at most 63 characters, including the prefix `addon-`.
const MAX_NAME_BYTES: usize = 63 - "addon-".len();

pub(crate) async fn reconcile(
    client: &Client,
    cache: &Mutex<Cache>,
    cluster: Name,
) -> anyhow::Result<Requeue> {
    let changes = {
        let cache = cache.lock();
        let Some(known) = cache.clusters.get(&cluster).filter(|known| !known.cluster.terminating) else {
            return Ok(Requeue::OnChange);
        };
        map_patch(&known.features, &features(&cache, &cluster))
    };
    if !changes.is_empty() {
        // The patch names only our own labels, and a stale one enqueues the cluster again, so it needs no precondition.
        let patch = kube::api::Patch::Merge(json!({"metadata": {"labels": changes}}));
        let clusters = kube::Api::<ManagedCluster>::all(client.clone());
        clusters
            .patch_metadata(&cluster, &Default::default(), &patch)
            .await
            .context("labelling the cluster")?;
    }
    Ok(Requeue::OnChange)
}

fn features(cache: &Cache, cluster: &str) -> StringMap {
    let labels = cache.instances.on_cluster(cluster).filter(|(addon, _)| addon.len() <= MAX_NAME_BYTES).map(
        |(addon, instance)| {
            let health = match instance.summary.available {
                ConditionStatus::True => "available",
                ConditionStatus::False => "unhealthy",
                ConditionStatus::Unknown => "unreachable",
            };
            (format!("{FEATURE_LABEL_PREFIX}{addon}"), health.to_owned())
        },
    );
    labels.collect()
}
