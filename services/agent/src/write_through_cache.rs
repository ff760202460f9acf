//! A watch cache that also shows its owner's writes at once.

use std::collections::HashMap;
use std::sync::Arc;

/// Objects by name. Watch events for versions that we have since overwritten are ignored, so one write can follow
/// another without a read or a conflict in between.
pub(crate) struct WriteThroughCache<T>(HashMap<Arc<str>, VersionedEntry<T>>);

struct VersionedEntry<T> {
    object: Arc<T>,
    version: String,
    /// The versions that we overwrote. Our writes are conditional, so the watch reports no others before `version`.
    overwritten: Vec<String>,
    /// The watch has reported the object, and so will report its deletion.
    watched: bool,
}

impl<T> Default for WriteThroughCache<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> WriteThroughCache<T> {
    pub(crate) fn get(&self, name: &str) -> Option<&Arc<T>> {
        self.0.get(name).map(|entry| &entry.object)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &Arc<T>> {
        self.0.values().map(|entry| &entry.object)
    }

    /// Whether a version that the watch reports is one that we have not had yet.
    pub(crate) fn is_new_version(&mut self, name: &str, version: &str) -> bool {
        let Some(entry) = self.0.get_mut(name) else { return true };
        entry.watched = true;
        if entry.version == version {
            entry.overwritten = Vec::new();
            return false;
        }
        !entry.overwritten.iter().any(|old| old == version)
    }

    pub(crate) fn observe(&mut self, name: Arc<str>, version: String, object: Arc<T>) {
        self.0.insert(name, VersionedEntry { object, version, overwritten: Vec::new(), watched: true });
    }

    /// Records a write that turned `base` into `version`, or with no base, created the object. If the watch has
    /// reported a later version meanwhile, that version stays.
    pub(crate) fn record_write(
        &mut self,
        name: &Arc<str>,
        base: Option<&str>,
        version: String,
        object: Arc<T>,
    ) {
        match (self.0.get_mut(name), base) {
            (Some(entry), Some(base)) if entry.version == base => {
                entry.overwritten.push(std::mem::replace(&mut entry.version, version));
                entry.object = object;
            }
            (None, None) => {
                let entry = VersionedEntry { object, version, overwritten: Vec::new(), watched: false };
                self.0.insert(name.clone(), entry);
            }
            _ => {}
        }
    }

    /// After a relist, removes each object that we created and the watch has never reported. Such an object may have
    /// been deleted while the watch was down. If not, the watch is about to report it.
    pub(crate) fn remove_unwatched(&mut self) -> impl Iterator<Item = Arc<str>> {
        self.0.extract_if(|_, entry| !entry.watched).map(|(name, _)| name)
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_for_our_own_writes_are_not_new_versions() {
        let mut cache = WriteThroughCache::default();
        let name = Arc::from("a");
        cache.record_write(&name, None, "1".into(), Arc::new("created"));
        cache.record_write(&name, Some("1"), "2".into(), Arc::new("patched"));
        assert_eq!(["1", "2", "3"].map(|version| cache.is_new_version("a", version)), [false, false, true]);
        assert_eq!(**cache.get("a").unwrap(), "patched");
        assert!(cache.is_new_version("a", "1"), "a server restored from a backup may go back");
    }

    #[test]
    fn what_came_and_went_unseen_by_the_watch_does_not_outlive_a_listing() {
        let mut cache = WriteThroughCache::default();
        for name in ["listed", "gone"] {
            cache.record_write(&name.into(), None, "1".into(), Arc::new(name));
        }
        assert!(!cache.is_new_version("listed", "1"));
        assert_eq!(cache.remove_unwatched().collect::<Vec<_>>(), [Arc::from("gone")]);
        assert!(cache.get("listed").is_some() && cache.get("gone").is_none());
    }

    #[test]
    fn a_late_answer_does_not_undo_what_the_watch_has_seen() {
        let mut cache = WriteThroughCache::default();
        let name = Arc::<str>::from("a");
        cache.observe(name.clone(), "3".into(), Arc::new("edited"));
        cache.record_write(&name, Some("1"), "2".into(), Arc::new("patched"));
        assert_eq!(**cache.get("a").unwrap(), "edited");
        cache.remove("a");
        cache.record_write(&name, Some("3"), "4".into(), Arc::new("patched"));
        assert!(cache.get("a").is_none());
    }
}
