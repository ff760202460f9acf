//! Deletes the [earlier parts](windrose_api::work::is_part) of an app, once its own replica set has all its objects on
//! every cluster. The agents have moved each object to the app's work by then, and delete only what has left the app.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde::Deserialize;
use windrose_api::work::{Lifecycle, is_part};
use windrose_controller::{Key, Requeue};
use windrose_hub_cache::{CachedReplicaSet, CachedWork};
use windrose_rollout::Progress;

use super::client::ReplicaSetClient;
use crate::cache::Cache;

/// A change to a part's works does not enqueue the app's replica set.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

pub(super) async fn delete_replaced(
    cache: &Mutex<Cache>,
    client: &ReplicaSetClient,
    key: &Key,
    replica_set: &CachedReplicaSet,
) -> Result<Requeue> {
    let parts = replaced_parts(&cache.lock(), key, replica_set);
    if parts.is_empty() {
        return Ok(Requeue::OnChange);
    }
    // All or none: a part's objects may need those of another, such as their namespace.
    if parts.iter().all(|(part, _)| is_unused(&cache.lock(), part, key, replica_set)) {
        for (part, stored) in parts.iter().rev().filter(|(_, stored)| !stored.terminating) {
            client.delete(part, stored).await?;
        }
    }
    Ok(Requeue::After(RECHECK_INTERVAL))
}

/// The parts that still exist, if the replica set's revision replaces them and has been rolled out to the end. No
/// abort can then lead back to a revision that needs them.
fn replaced_parts(
    cache: &Cache,
    key: &Key,
    replica_set: &CachedReplicaSet,
) -> Vec<(Key, Arc<CachedReplicaSet>)> {
    #[derive(Deserialize)]
    struct Template {
        lifecycle: Lifecycle,
    }
    let is_own_part =
        |part: &Key, stored: &CachedReplicaSet| stored.is_earlier_part && is_part(&key.name, &part.name);
    let existing =
        cache.replica_sets.with_name_prefix(key).filter(|(part, stored)| is_own_part(part, stored));
    let mut parts: Vec<_> = existing.map(|(part, stored)| (part.clone(), stored.clone())).collect();
    let is_rolled_out = replica_set.status.current_revision.as_deref() == Some(&replica_set.revision_id);
    let revision = replica_set.content.as_ref().filter(|_| is_rolled_out && !parts.is_empty());
    let template =
        revision.and_then(|revision| serde_json::from_str::<Template>(revision.template.get()).ok());
    let replaced = template.map(|template| template.lifecycle.replaces_parts).unwrap_or_default();
    parts.retain(|(part, _)| replaced.iter().any(|name| **name == *part.name));
    parts
}

/// Whether every cluster that has the part runs the app's revision successfully. One that is offline, or whose agent
/// can get no such work, keeps the parts.
fn is_unused(cache: &Cache, part: &Key, app: &Key, replica_set: &CachedReplicaSet) -> bool {
    let replaces_it = |work: &CachedWork| {
        work.owner.as_ref() == Some(app)
            && work.revision == replica_set.revision_id
            && !work.terminating
            && matches!(work.progress, Progress::Succeeded { .. })
    };
    let mut copies = cache.works.of_replica_set(part).filter(|(_, work)| !work.terminating);
    copies.all(|(copy, _)| cache.works.on_cluster(&copy.namespace).any(|(_, work)| replaces_it(work)))
}
