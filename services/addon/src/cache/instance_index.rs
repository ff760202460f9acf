//! An index of objects by the instance that they belong to.

use std::collections::HashMap;

use windrose_controller::Key;

/// Objects of type `T` with keys of type `K`, grouped by their instance.
pub(crate) struct InstanceIndex<K, T> {
    owners: HashMap<K, Key>,
    objects: HashMap<Key, Vec<(K, T)>>,
}

impl<K, T> Default for InstanceIndex<K, T> {
    fn default() -> Self {
        Self { owners: HashMap::new(), objects: HashMap::new() }
    }
}

impl<K: Clone + Ord + std::hash::Hash, T> InstanceIndex<K, T> {
    pub(crate) fn of(&self, instance: &Key) -> &[(K, T)] {
        self.objects.get(instance).map_or(&[], Vec::as_slice)
    }

    /// The instances that have any object.
    pub(crate) fn instances(&self) -> impl Iterator<Item = &Key> {
        self.objects.keys()
    }

    /// Stores the object under its instance, or removes it if `new` is `None`. Returns the instances that are affected.
    pub(crate) fn set(&mut self, key: K, new: Option<(Key, T)>) -> Vec<Key> {
        let mut concerned = Vec::from_iter(self.owners.remove(&key));
        if let Some(old) = concerned.first()
            && let Some(objects) = self.objects.get_mut(old)
        {
            objects.retain(|(other, _)| *other != key);
            if objects.is_empty() {
                self.objects.remove(old);
            }
        }
        if let Some((instance, object)) = new {
            let objects = self.objects.entry(instance.clone()).or_default();
            objects.reserve_exact(1);
            objects.insert(objects.partition_point(|(other, _)| *other < key), (key.clone(), object));
            self.owners.insert(key, instance.clone());
            concerned.push(instance);
        }
        concerned.dedup();
        concerned
    }
}
