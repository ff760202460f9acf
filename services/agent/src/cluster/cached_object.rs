//! Merges watch events and the responses to our own requests, which may arrive in either order.

use std::sync::Arc;

use tokio::time::Instant;

use super::LiveObject;

/// The cached state of one object.
#[derive(Default)]
pub(super) struct CachedObject {
    /// The last version seen. It is kept even when stale, as a deleted object's final state may matter.
    pub(super) object: Option<Arc<LiveObject>>,
    pub(super) freshness: Freshness,
    /// Counts changes, to detect one that came between a request and its response.
    pub(super) revision: u64,
}

/// Whether a cached object can be used without asking the API server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Freshness {
    /// The object has been neither fetched nor reported by the watch.
    #[default]
    Unknown,
    /// The cached version may be wrong, so the next read must ask the API server.
    Stale,
    /// The cached version was current at this time.
    Fetched(Instant),
    /// The watch has reported this version, and so will report the next.
    Watched,
}

impl CachedObject {
    /// Applies a watch event. Returns whether the object's works need a reconcile.
    pub(super) fn on_watch_event(&mut self, object: Arc<LiveObject>) -> bool {
        match &self.object {
            Some(known) if known.version == object.version => {
                self.freshness = Freshness::Watched;
                return false;
            }
            // Either the watch lags, or the server was restored from a backup.
            Some(known) if object.is_older_than(known) => self.freshness = Freshness::Stale,
            _ => (self.object, self.freshness) = (Some(object), Freshness::Watched),
        }
        self.revision += 1;
        true
    }

    /// Applies the response to a request that was sent at `revision`. Returns whether it changed anything.
    pub(super) fn on_response(
        &mut self,
        revision: u64,
        response: Option<Arc<LiveObject>>,
        now: Instant,
    ) -> bool {
        let is_newer = matches!((&self.object, &response), (Some(known), Some(response)) if known.is_older_than(response));
        if revision != self.revision && (self.freshness == Freshness::Stale || !is_newer) {
            return false;
        }
        let changed =
            self.object.as_ref().map(|live| &live.version) != response.as_ref().map(|live| &live.version);
        if changed || self.freshness != Freshness::Watched {
            self.freshness = Freshness::Fetched(now);
        }
        self.object = response;
        self.revision += u64::from(changed);
        changed
    }

    pub(super) fn invalidate(&mut self) {
        self.freshness = Freshness::Stale;
        self.revision += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(version: u32) -> Arc<LiveObject> {
        serde_json::from_str(&format!(r#"{{"metadata":{{"resourceVersion":"{version}"}}}}"#)).unwrap()
    }

    fn version(cached: &CachedObject) -> &str {
        &cached.object.as_ref().unwrap().version
    }

    #[test]
    fn the_event_for_our_own_write_enqueues_nothing() {
        let mut cached = CachedObject::default();
        assert!(cached.on_response(0, Some(at(5)), Instant::now()));
        assert!(!cached.on_watch_event(at(5)));
        assert_eq!(cached.freshness, Freshness::Watched);
    }

    #[test]
    fn the_newer_of_an_answer_and_an_event_wins() {
        for (event, response) in [(6, 5), (5, 6)] {
            let mut cached = CachedObject::default();
            cached.on_watch_event(at(event));
            cached.on_response(0, Some(at(response)), Instant::now());
            assert_eq!(version(&cached), "6");
        }
    }

    #[test]
    fn an_answer_does_not_hide_a_deletion_that_overtook_it() {
        let mut cached = CachedObject::default();
        cached.invalidate();
        cached.on_response(0, Some(at(5)), Instant::now());
        assert_eq!(cached.freshness, Freshness::Stale);
    }

    #[test]
    fn the_server_settles_a_version_that_went_back() {
        let mut cached = CachedObject::default();
        cached.on_watch_event(at(900));
        assert!(cached.on_watch_event(at(7)));
        assert_eq!(cached.freshness, Freshness::Stale);
        cached.on_response(cached.revision, Some(at(7)), Instant::now());
        assert_eq!(version(&cached), "7");
    }
}
