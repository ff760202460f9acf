//! Keeps the grant in a team's works up to date, and the sealed keys in works that have any. This is separate from
//! the rollout: no pause, rollout gate or broken placement may delay revoking a grant, or keep a rebuilt cluster from
//! opening the works that it has.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use windrose_api::work::SealedContent;
use windrose_controller::Key;
use windrose_hub_cache::{BundleStore, CachedWork};
use windrose_render::BundleSupport;
use windrose_work_store::{AccessUpdate, WorkAccess, WorkStore};

use crate::cache::Cache;

/// A work whose cluster's agent has another public key by now, with that key.
type StaleSeal = (Key, Arc<CachedWork>, Box<str>);

/// A conflict needs no retry, since the change to the work triggers another reconcile.
pub(super) async fn update(
    cache: &Mutex<Cache>,
    works: &WorkStore,
    bundles: &BundleStore,
    replica_set: &Key,
) -> Result<()> {
    let grants = outdated_grants(&cache.lock(), replica_set);
    works.set_access(replica_set, grants).await?;
    let stale = stale_seals(&cache.lock(), replica_set);
    for ((content, name), stale) in stale {
        let bundle_key = match content {
            SealedContent::Bundle => bundles.key(&replica_set.namespace, &name).await?,
            SealedContent::Secrets => bundles.naming_key().await?.key_of(&replica_set.namespace, &name),
        };
        let reseal = |(key, work, recipient): StaleSeal| {
            Some(AccessUpdate {
                key,
                work,
                access: WorkAccess::SealedKey(content, bundle_key.seal_to(&recipient)?),
            })
        };
        works.set_access(replica_set, stale.into_iter().filter_map(reseal).collect()).await?;
    }
    Ok(())
}

fn outdated_grants(cache: &Cache, replica_set: &Key) -> Vec<AccessUpdate> {
    let mut resolver = cache.grant_resolver(&replica_set.namespace);
    let outdated = |(key, work): (&Key, &Arc<CachedWork>)| {
        let hash = work.grant_hash.as_deref().filter(|_| !work.terminating)?;
        let grant = resolver.replacement_for(hash, cache.cluster(&key.namespace)?)?;
        Some(AccessUpdate { key: key.clone(), work: work.clone(), access: WorkAccess::Grant(grant) })
    };
    cache.works.of_replica_set(replica_set).filter_map(outdated).collect()
}

/// By what the key opens, and its name. A write to a work outdates the next, so each work is listed once.
fn stale_seals(cache: &Cache, replica_set: &Key) -> BTreeMap<(SealedContent, Box<str>), Vec<StaleSeal>> {
    let mut stale = BTreeMap::<_, Vec<_>>::new();
    for (key, work) in cache.works.of_replica_set(replica_set).filter(|(_, work)| !work.terminating) {
        if work.sealed().next().is_some()
            && let Some(BundleSupport::Key(recipient)) =
                cache.cluster(&key.namespace).map(|facts| &facts.bundle_support)
            && let Some((content, bundle)) = work.sealed().find(|(_, bundle)| bundle.recipient != *recipient)
        {
            let seal = (key.clone(), work.clone(), recipient.clone());
            stale.entry((content, bundle.name.clone())).or_default().push(seal);
        }
    }
    stale
}
