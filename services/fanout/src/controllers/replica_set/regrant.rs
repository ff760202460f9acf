//! Keeps the grant in a team's works up to date. This is separate from the rollout, since no pause, rollout gate or
//! broken placement may delay revoking a grant.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use windrose_api::work::Grant;
use windrose_controller::Key;
use windrose_hub_cache::CachedWork;

use crate::direct::by_shard;
use crate::payload;
use crate::controllers::replica_set::Reconciler;

/// A work whose grant is out of date, with the grant that it should have.
struct OutdatedGrant {
    key: Key,
    work: Arc<CachedWork>,
    grant: Arc<Grant>,
}

impl Reconciler {
    /// A conflict needs no retry, since the change to the work triggers another reconcile.
    pub(crate) async fn update_grants(&self, replica_set: &Key) -> Result<()> {
        let (planned, stored) =
            self.outdated_grants(replica_set).into_iter().partition(|found| found.work.is_planned);
        for (shard_key, works) in by_shard(replica_set, planned, |found: &OutdatedGrant| &found.key.namespace)
        {
            let edited = self.edit_plan(&shard_key, |editor| {
                for OutdatedGrant { key, work, grant } in &works {
                    if editor
                        .get(&key.namespace)
                        .is_some_and(|entry| entry.assignment.generation == work.generation)
                    {
                        editor.set_grant(&key.namespace, grant);
                    }
                }
            });
            edited.await.context("changing a team's grant in a plan shard")?;
        }
        let failure = Mutex::new(Ok(()));
        let patch = async |OutdatedGrant { key, work, grant }| {
            if let Err(error) = self.writer.works.patch(&key, &payload::regrant(&work, &grant)).await {
                *failure.lock() = Err(error).with_context(|| format!("changing the grant in the work {key}"));
            }
        };
        self.writer.for_each(stored, &patch).await;
        failure.into_inner()
    }

    fn outdated_grants(&self, replica_set: &Key) -> Vec<OutdatedGrant> {
        let cache = self.cache.lock();
        let mut resolver = cache.grant_resolver(&replica_set.namespace);
        let outdated = |(key, work): (&Key, &Arc<CachedWork>)| {
            let hash = work.grant_hash.as_deref().filter(|_| !work.terminating)?;
            let grant = resolver.replacement_for(hash, cache.cluster(&key.namespace)?)?;
            Some(OutdatedGrant { key: key.clone(), work: work.clone(), grant })
        };
        cache.works.of_replica_set(replica_set).filter_map(outdated).collect()
    }
}
