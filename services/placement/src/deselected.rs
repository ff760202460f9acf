//! The clusters that each placement has lately stopped selecting.
//!
//! A placement takes no new cluster that is offline. Without this list, a binding or a placement that is deleted and
//! put back during an outage would not get that cluster back, and its workloads would be removed. A placement with
//! `numberOfClusters` that is put back would also choose afresh.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::{SignedDuration, Timestamp};
use windrose_controller::Key;

use crate::cluster::ClusterName;

const RETENTION: SignedDuration = SignedDuration::from_hours(24);

/// The recently deselected clusters of each placement, by [`cache_key`](crate::cached_placement::cache_key). An entry
/// outlasts its placement, and every replica fills its own from the watch.
#[derive(Default)]
pub(crate) struct Deselected(HashMap<Key, DeselectedEntry>);

#[derive(Default)]
struct DeselectedEntry {
    clusters: Arc<HashSet<ClusterName>>,
    /// The checkpoint of a placement that has been deleted.
    last_choice: Vec<ClusterName>,
    changed: Timestamp,
}

impl Deselected {
    pub(crate) fn add(&mut self, placement: Key, clusters: Vec<ClusterName>, now: Timestamp) {
        if !clusters.is_empty() {
            Arc::make_mut(&mut self.edit(placement, now).clusters).extend(clusters);
        }
    }

    pub(crate) fn set_last_choice(&mut self, placement: Key, clusters: Vec<ClusterName>, now: Timestamp) {
        self.edit(placement, now).last_choice = clusters;
    }

    pub(crate) fn of(&self, placement: &Key, now: Timestamp) -> Arc<HashSet<ClusterName>> {
        self.get(placement, now).map(|entry| entry.clusters.clone()).unwrap_or_default()
    }

    pub(crate) fn last_choice(&self, placement: &Key, now: Timestamp) -> &[ClusterName] {
        self.get(placement, now).map_or(&[], |entry| &entry.last_choice)
    }

    fn get(&self, placement: &Key, now: Timestamp) -> Option<&DeselectedEntry> {
        self.0.get(placement).filter(|entry| entry.is_current(now))
    }

    fn edit(&mut self, placement: Key, now: Timestamp) -> &mut DeselectedEntry {
        self.0.retain(|_, entry| entry.is_current(now));
        let entry = self.0.entry(placement).or_default();
        entry.changed = now;
        entry
    }
}

impl DeselectedEntry {
    fn is_current(&self, now: Timestamp) -> bool {
        now.duration_since(self.changed) < RETENTION
    }
}
