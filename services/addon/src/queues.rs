//! The work queue of each reconciler, and how long each debounces changes.

use std::time::Duration;

use windrose_controller::{Key, Queue};

use crate::cache::{Cache, Name};
use crate::signing::AddonCsr;
use crate::view::CachedAddon;

/// Reconciling an add-on reads all its instances, so their changes are debounced for longer in a larger fleet.
const DEBOUNCE_PER_INSTANCE: Duration = Duration::from_millis(1);
const MAX_DEBOUNCE: Duration = Duration::from_secs(1);
/// Add-ons tend to arrive together, and one write then labels the cluster for all of them.
const LABEL_DEBOUNCE_PER_CLUSTER: Duration = Duration::from_millis(20);
const MAX_LABEL_DEBOUNCE: Duration = Duration::from_secs(20);

/// The sending ends of the queues.
pub(crate) struct Queues {
    pub addons: Queue<Name>,
    pub instances: Queue<Key>,
    pub requests: Queue<Name>,
    pub clusters: Queue<Name>,
}

impl Queues {
    pub(crate) fn add_instance(&self, addon: &Name, cluster: &Name) {
        self.instances.add(Key::new(cluster.clone(), addon.clone()));
    }

    pub(crate) fn add_addons(&self, cache: &Cache, wanted: impl Fn(&CachedAddon) -> bool) {
        for (name, _) in cache.addons.iter().filter(|(_, addon)| wanted(addon)) {
            self.addons.add(name.clone());
        }
    }

    pub(crate) fn add_requests(&self, cache: &Cache, wanted: impl Fn(&AddonCsr) -> bool) {
        for (name, _) in cache.requests.iter().filter(|(_, request)| wanted(request)) {
            self.requests.add(name.clone());
        }
    }

    pub(crate) fn add_addon_debounced(&self, cache: &Cache, addon: &Name) {
        let debounce = scaled(DEBOUNCE_PER_INSTANCE, cache.instances.count_of_addon(addon));
        self.addons.add_within(addon.clone(), debounce.min(MAX_DEBOUNCE));
    }

    pub(crate) fn add_cluster_debounced(&self, cache: &Cache, cluster: &Name) {
        let debounce = scaled(LABEL_DEBOUNCE_PER_CLUSTER, cache.clusters.len());
        self.clusters.add_within(cluster.clone(), debounce.min(MAX_LABEL_DEBOUNCE));
    }
}

fn scaled(each: Duration, count: usize) -> Duration {
    each.saturating_mul(count.try_into().unwrap_or(u32::MAX))
}
