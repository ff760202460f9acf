//! Running counts of one replica set's works. A report updates them in constant time.

use std::collections::HashMap;
use std::sync::Arc;

use windrose_api::work::ReplicaSetSummary;
use windrose_hub_cache::CachedWork;

/// The counts of a replica set's works by revision and placement label, so that a new template needs no recount.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct WorkCounts(HashMap<(Arc<str>, Arc<str>), ReplicaSetSummary>);

impl WorkCounts {
    pub(crate) fn add(&mut self, work: &CachedWork) {
        self.count(work, 1);
    }

    pub(crate) fn remove(&mut self, work: &CachedWork) {
        self.count(work, -1);
    }

    /// The counts of the works with this revision and placement label.
    pub(crate) fn of(&self, revision: &Arc<str>, placement: &Arc<str>) -> ReplicaSetSummary {
        self.0.get(&(revision.clone(), placement.clone())).copied().unwrap_or_default()
    }

    fn count(&mut self, work: &CachedWork, sign: i64) {
        if work.terminating {
            return;
        }
        let key = (work.revision.clone(), work.placement.clone());
        let counts = self.0.entry(key.clone()).or_default();
        let flags = work.flags;
        for (count, applies) in [
            (&mut counts.total, true),
            (&mut counts.updated, flags.reported),
            (&mut counts.applied, flags.applied),
            (&mut counts.available, flags.available),
            (&mut counts.progressing, flags.progressing),
            (&mut counts.degraded, flags.degraded),
        ] {
            *count += sign * i64::from(applies);
        }
        if counts.total == 0 {
            self.0.remove(&key);
        }
    }
}
