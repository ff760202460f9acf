//! Which replica sets depend on which.

use std::collections::{BTreeSet, HashMap};

use windrose_controller::Key;
use windrose_hub_cache::CachedReplicaSet;

/// For each replica set, whether it exists or not, the replica sets that name it in `dependsOn`.
#[derive(Default)]
pub(crate) struct Dependents(HashMap<Key, BTreeSet<Key>>);

impl Dependents {
    pub(crate) fn update(
        &mut self,
        key: &Key,
        old: Option<&CachedReplicaSet>,
        new: Option<&CachedReplicaSet>,
    ) {
        let named = |replica_set: Option<&CachedReplicaSet>| -> Vec<_> {
            let names = replica_set.into_iter().flat_map(|replica_set| &replica_set.depends_on);
            names.map(|name| Key::new(key.namespace.clone(), name.clone())).collect()
        };
        for dependency in named(old) {
            if self
                .0
                .get_mut(&dependency)
                .is_some_and(|dependents| dependents.remove(key) && dependents.is_empty())
            {
                self.0.remove(&dependency);
            }
        }
        for dependency in named(new) {
            self.0.entry(dependency).or_default().insert(key.clone());
        }
    }

    pub(crate) fn of(&self, key: &Key) -> impl Iterator<Item = &Key> {
        self.0.get(key).into_iter().flatten()
    }
}
