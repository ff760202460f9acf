//! Works by cluster and by replica set.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use windrose_controller::Key;

use crate::CachedWork;

/// Cached works, indexed by cluster and by replica set. A work's namespace is its cluster, so each iterator is sorted
/// by cluster and then by name.
#[derive(Debug)]
pub struct WorkIndex<T> {
    all: BTreeMap<Key, Arc<T>>,
    by_owner: HashMap<Key, BTreeMap<Key, Arc<T>>>,
}

impl<T> Default for WorkIndex<T> {
    fn default() -> Self {
        Self { all: BTreeMap::new(), by_owner: HashMap::new() }
    }
}

impl<T: AsRef<CachedWork>> WorkIndex<T> {
    /// Stores the work, or removes it if `work` is `None`. Returns the previous work.
    pub fn set(&mut self, key: &Key, work: Option<Arc<T>>) -> Option<Arc<T>> {
        let owner_of = |work: &Arc<T>| T::as_ref(work).owner.clone();
        let old = match &work {
            Some(work) => self.all.insert(key.clone(), work.clone()),
            None => self.all.remove(key),
        };
        if let Some(owner) = old.as_ref().and_then(owner_of)
            && let Some(works) = self.by_owner.get_mut(&owner)
        {
            works.remove(key);
            if works.is_empty() {
                self.by_owner.remove(&owner);
            }
        }
        if let Some((owner, work)) = work.as_ref().and_then(owner_of).zip(work) {
            self.by_owner.entry(owner).or_default().insert(key.clone(), work);
        }
        old
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<T>> {
        self.all.get(key)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Key, &Arc<T>)> {
        self.all.iter()
    }

    pub fn on_cluster<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = (&'a Key, &'a Arc<T>)> {
        self.all.range(Key::new(cluster, "")..).take_while(move |(key, _)| *key.namespace == *cluster)
    }

    pub fn of_replica_set(&self, replica_set: &Key) -> impl Iterator<Item = (&Key, &Arc<T>)> + use<'_, T> {
        self.by_owner.get(replica_set).into_iter().flatten()
    }

    /// The replica sets that have works.
    pub fn owners(&self) -> impl Iterator<Item = &Key> {
        self.by_owner.keys()
    }

    pub fn count_of_replica_set(&self, replica_set: &Key) -> usize {
        self.by_owner.get(replica_set).map_or(0, BTreeMap::len)
    }
}
