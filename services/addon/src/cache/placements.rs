//! The Placements, and what they select.

use std::collections::HashMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use windrose_api::cluster::placement_label_value;
use windrose_controller::{Key, WatchEvent};
use windrose_hub_cache::Selections;

use crate::view::CachedPlacement;

/// Each Placement's selection, and the size of its decision groups.
#[derive(Default)]
pub(crate) struct PlacementStore {
    pub selections: Selections,
    /// `clustersPerDecisionGroup`, which is the default of a progressive rollout's `maxConcurrency`.
    pub group_sizes: HashMap<Key, IntOrString>,
}

impl PlacementStore {
    /// Returns the placement if it has changed, with its name as a label value.
    pub(crate) fn update(&mut self, change: WatchEvent<CachedPlacement>, now: Timestamp) -> Option<Key> {
        let mut resized = None;
        let change = match change {
            WatchEvent::Seen(key, CachedPlacement { state, group_size }) => {
                if self.group_sizes.remove(&key) != group_size {
                    resized = Some(Key::new(key.namespace.clone(), placement_label_value(&key.name)));
                }
                self.group_sizes.extend(group_size.map(|size| (key.clone(), size)));
                WatchEvent::Seen(key, state)
            }
            WatchEvent::Gone(key) => {
                self.group_sizes.remove(&key);
                WatchEvent::Gone(key)
            }
            WatchEvent::Unreadable(key, error) => WatchEvent::Unreadable(key, error),
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return None,
        };
        self.selections.update_placement(change, now).or(resized)
    }
}
