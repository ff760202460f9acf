//! Keeps the grant in a team's works up to date. This is separate from the rollout, since no pause, rollout gate or
//! broken placement may delay revoking a grant.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use windrose_controller::Key;
use windrose_hub_cache::CachedWork;
use windrose_work_store::{GrantUpdate, WorkStore};

use crate::cache::Cache;

/// A conflict needs no retry, since the change to the work triggers another reconcile.
pub(super) async fn update_grants(cache: &Mutex<Cache>, works: &WorkStore, replica_set: &Key) -> Result<()> {
    let updates = outdated_grants(&cache.lock(), replica_set);
    works.set_grants(replica_set, updates).await
}

fn outdated_grants(cache: &Cache, replica_set: &Key) -> Vec<GrantUpdate> {
    let mut resolver = cache.grant_resolver(&replica_set.namespace);
    let outdated = |(key, work): (&Key, &Arc<CachedWork>)| {
        let hash = work.grant_hash.as_deref().filter(|_| !work.terminating)?;
        let grant = resolver.replacement_for(hash, cache.cluster(&key.namespace)?)?;
        Some(GrantUpdate { key: key.clone(), work: work.clone(), grant })
    };
    cache.works.of_replica_set(replica_set).filter_map(outdated).collect()
}
