//! The ManagedClusterAddOns.

use std::collections::BTreeMap;
use std::sync::Arc;

use windrose_controller::Key;

use super::Name;
use crate::view::AddonInstance;

/// Every instance, by add-on and then by cluster. An instance's key has its cluster as the namespace and its add-on as
/// the name.
#[derive(Default)]
pub(crate) struct InstanceStore(BTreeMap<Name, BTreeMap<Name, Arc<AddonInstance>>>);

impl InstanceStore {
    pub(crate) fn get(&self, key: &Key) -> Option<&Arc<AddonInstance>> {
        self.find(&key.name, &key.namespace)
    }

    pub(crate) fn find(&self, addon: &str, cluster: &str) -> Option<&Arc<AddonInstance>> {
        self.0.get(addon)?.get(cluster)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Key, &Arc<AddonInstance>)> {
        self.0.iter().flat_map(|(addon, all)| {
            all.iter().map(move |(cluster, instance)| (Key::new(cluster.clone(), addon.clone()), instance))
        })
    }

    /// An add-on's instances with their clusters, sorted by cluster.
    pub(crate) fn of_addon(
        &self,
        addon: &str,
    ) -> impl Iterator<Item = (&Name, &Arc<AddonInstance>)> + use<'_> {
        self.0.get(addon).into_iter().flatten()
    }

    pub(crate) fn count_of_addon(&self, addon: &str) -> usize {
        self.0.get(addon).map_or(0, BTreeMap::len)
    }

    /// A cluster's instances with their add-ons.
    pub(crate) fn on_cluster<'a>(
        &'a self,
        cluster: &'a str,
    ) -> impl Iterator<Item = (&'a Name, &'a Arc<AddonInstance>)> {
        self.0.iter().filter_map(move |(addon, all)| Some((addon, all.get(cluster)?)))
    }

    /// Stores the instance, or removes it if `new` is `None`. Returns the one that it replaces.
    pub(crate) fn set(&mut self, key: &Key, new: Option<AddonInstance>) -> Option<Arc<AddonInstance>> {
        let all = self.0.entry(key.name.clone()).or_default();
        let old = match new {
            Some(new) => all.insert(key.namespace.clone(), Arc::new(new)),
            None => all.remove(&key.namespace),
        };
        if all.is_empty() {
            self.0.remove(&key.name);
        }
        old
    }
}
