//! Which works of a deleted replica set may take the next step under its [`OnDelete`].
//!
//! Each work gets its `deleteOption` first, and is deleted only when its agent has reported on that. A deletion may
//! reach an agent without the spec, and the agent would then act on the old option.

use std::sync::Arc;

use windrose_controller::Key;
use windrose_hub_cache::{CachedWork, OnDelete};
use windrose_work_store::KeyedWorks;

use crate::cache::Cache;

/// The works whose agent has reported on their current spec. `None` if every work is being deleted.
pub(super) fn reported_works(cache: &Cache, replica_set: &Key, on_delete: OnDelete) -> Option<KeyedWorks> {
    let mut works = cache.works.of_replica_set(replica_set).filter(|(_, work)| !work.terminating).peekable();
    works.peek()?;
    let has_reported = |(key, work): &(&Key, &Arc<CachedWork>)| match cache.cluster(&key.namespace) {
        None => true,
        // Agents other than Windrose's orphan an object only once they have applied it.
        Some(facts) if on_delete == OnDelete::KeepWorkloads && !facts.keeps_data => work.flags.applied,
        Some(_) => work.flags.reported,
    };
    Some(works.filter(has_reported).map(|(key, work)| (key.clone(), work.clone())).collect())
}
