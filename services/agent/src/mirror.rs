//! A watched collection that also shows its keeper's own writes at once.

use std::collections::HashMap;
use std::sync::Arc;

/// Objects by name. A watch that is still reporting versions that we have since overwritten does not
/// turn it back, so one write can follow another without a read or a conflict in between.
pub(crate) struct Mirror<T>(HashMap<Arc<str>, Entry<T>>);

struct Entry<T> {
    object: Arc<T>,
    version: String,
    /// Our writes are conditional, so these are all the versions between the watch and `version`.
    overwritten: Vec<String>,
    /// The watch has reported the object, and so will report its end.
    watched: bool,
}

impl<T> Default for Mirror<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Mirror<T> {
    pub(crate) fn get(&self, name: &str) -> Option<&Arc<T>> {
        self.0.get(name).map(|entry| &entry.object)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &Arc<T>> {
        self.0.values().map(|entry| &entry.object)
    }

    /// Whether a version that the watch reports is one that we have not had yet.
    pub(crate) fn is_news(&mut self, name: &str, version: &str) -> bool {
        let Some(entry) = self.0.get_mut(name) else { return true };
        entry.watched = true;
        if entry.version == version {
            entry.overwritten = Vec::new();
            return false;
        }
        !entry.overwritten.iter().any(|old| old == version)
    }

    pub(crate) fn observe(&mut self, name: Arc<str>, version: String, object: Arc<T>) {
        self.0.insert(name, Entry { object, version, overwritten: Vec::new(), watched: true });
    }

    /// Notes a write that turned `base` into `version`, or with no base, created the object. If the
    /// watch has moved on meanwhile, it knows best.
    pub(crate) fn wrote(&mut self, name: &Arc<str>, base: Option<&str>, version: String, object: Arc<T>) {
        match (self.0.get_mut(name), base) {
            (Some(entry), Some(base)) if entry.version == base => {
                entry.overwritten.push(std::mem::replace(&mut entry.version, version));
                entry.object = object;
            }
            (None, None) => {
                let entry = Entry { object, version, overwritten: Vec::new(), watched: false };
                self.0.insert(name.clone(), entry);
            }
            _ => {}
        }
    }

    /// After a listing, takes out what we created and the watch has never reported. It may have gone
    /// while the watch was away. If not, the watch is about to report it.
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
    fn echoes_of_our_writes_are_not_news() {
        let mut mirror = Mirror::default();
        let name = Arc::from("a");
        mirror.wrote(&name, None, "1".into(), Arc::new("created"));
        mirror.wrote(&name, Some("1"), "2".into(), Arc::new("patched"));
        assert_eq!(["1", "2", "3"].map(|version| mirror.is_news("a", version)), [false, false, true]);
        assert_eq!(**mirror.get("a").unwrap(), "patched");
        assert!(mirror.is_news("a", "1"), "a server restored from a backup may go back");
    }

    #[test]
    fn what_came_and_went_unseen_by_the_watch_does_not_outlive_a_listing() {
        let mut mirror = Mirror::default();
        for name in ["listed", "gone"] {
            mirror.wrote(&name.into(), None, "1".into(), Arc::new(name));
        }
        assert!(!mirror.is_news("listed", "1"));
        assert_eq!(mirror.remove_unwatched().collect::<Vec<_>>(), [Arc::from("gone")]);
        assert!(mirror.get("listed").is_some() && mirror.get("gone").is_none());
    }

    #[test]
    fn a_late_answer_does_not_undo_what_the_watch_has_seen() {
        let mut mirror = Mirror::default();
        let name = Arc::<str>::from("a");
        mirror.observe(name.clone(), "3".into(), Arc::new("edited"));
        mirror.wrote(&name, Some("1"), "2".into(), Arc::new("patched"));
        assert_eq!(**mirror.get("a").unwrap(), "edited");
        mirror.remove("a");
        mirror.wrote(&name, Some("3"), "4".into(), Arc::new("patched"));
        assert!(mirror.get("a").is_none());
    }
}
