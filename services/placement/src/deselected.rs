//! The clusters that each placement has lately stopped selecting.
//!
//! A placement takes no new cluster that is offline. Without this list, a binding or a placement that is deleted and
//! put back during an outage would not get that cluster back, and its workloads would be removed.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::{SignedDuration, Timestamp};
use windrose_controller::Key;

use crate::cluster::ClusterName;

const RETENTION: SignedDuration = SignedDuration::from_hours(24);

/// By [`file_key`](crate::subject::file_key). It outlasts a placement, and every replica fills its own from the watch.
#[derive(Default)]
pub(crate) struct Deselected(HashMap<Key, Entry>);

#[derive(Default)]
struct Entry {
    clusters: Arc<HashSet<ClusterName>>,
    changed: Timestamp,
}

impl Deselected {
    pub(crate) fn add(&mut self, placement: Key, clusters: Vec<ClusterName>, now: Timestamp) {
        if clusters.is_empty() {
            return;
        }
        self.0.retain(|_, entry| entry.is_current(now));
        let entry = self.0.entry(placement).or_default();
        Arc::make_mut(&mut entry.clusters).extend(clusters);
        entry.changed = now;
    }

    pub(crate) fn of(&self, placement: &Key, now: Timestamp) -> Arc<HashSet<ClusterName>> {
        let current = self.0.get(placement).filter(|entry| entry.is_current(now));
        current.map(|entry| entry.clusters.clone()).unwrap_or_default()
    }
}

impl Entry {
    fn is_current(&self, now: Timestamp) -> bool {
        now.duration_since(self.changed) < RETENTION
    }
}
