//! Merges watch events and the responses to our own requests, which may arrive in either order.

use std::sync::Arc;

use tokio::time::Instant;

use super::Live;

/// The cached state of one object.
#[derive(Default)]
pub(super) struct Sighting {
    /// The last version seen. It is kept even when stale, as a deleted object's final state may matter.
    pub(super) object: Option<Arc<Live>>,
    pub(super) trust: Trust,
    /// Counts changes, to detect one that came between a request and its response.
    pub(super) revision: u64,
}

/// Whether a cached object can be used without asking the API server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Trust {
    /// The object has been neither fetched nor reported by the watch.
    #[default]
    Unknown,
    /// The cached version may be wrong, so the next read must ask the API server.
    Doubted,
    /// The cached version was current at this time.
    Fetched(Instant),
    /// The watch has reported this version, and so will report the next.
    Watched,
}

impl Sighting {
    /// Applies a watch event. Returns whether the object's works need a reconcile.
    pub(super) fn watched(&mut self, object: Arc<Live>) -> bool {
        match &self.object {
            Some(known) if known.version == object.version => {
                self.trust = Trust::Watched;
                return false;
            }
            // Either the watch lags, or the server was restored from a backup.
            Some(known) if object.is_older_than(known) => self.trust = Trust::Doubted,
            _ => (self.object, self.trust) = (Some(object), Trust::Watched),
        }
        self.revision += 1;
        true
    }

    /// Applies the response to a request that was sent at `revision`. Returns whether it changed anything.
    pub(super) fn answered(&mut self, revision: u64, response: Option<Arc<Live>>, now: Instant) -> bool {
        let is_newer =
            matches!((&self.object, &response), (Some(known), Some(response)) if known.is_older_than(response));
        if revision != self.revision && (self.trust == Trust::Doubted || !is_newer) {
            return false;
        }
        let changed =
            self.object.as_ref().map(|live| &live.version) != response.as_ref().map(|live| &live.version);
        if changed || self.trust != Trust::Watched {
            self.trust = Trust::Fetched(now);
        }
        self.object = response;
        self.revision += u64::from(changed);
        changed
    }

    pub(super) fn doubt(&mut self) {
        self.trust = Trust::Doubted;
        self.revision += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(version: u32) -> Arc<Live> {
        serde_json::from_str(&format!(r#"{{"metadata":{{"resourceVersion":"{version}"}}}}"#)).unwrap()
    }

    fn version(cached: &Sighting) -> &str {
        &cached.object.as_ref().unwrap().version
    }

    #[test]
    fn the_event_for_our_own_write_enqueues_nothing() {
        let mut cached = Sighting::default();
        assert!(cached.answered(0, Some(at(5)), Instant::now()));
        assert!(!cached.watched(at(5)));
        assert_eq!(cached.trust, Trust::Watched);
    }

    #[test]
    fn the_newer_of_an_answer_and_an_event_wins() {
        for (event, response) in [(6, 5), (5, 6)] {
            let mut cached = Sighting::default();
            cached.watched(at(event));
            cached.answered(0, Some(at(response)), Instant::now());
            assert_eq!(version(&cached), "6");
        }
    }

    #[test]
    fn an_answer_does_not_hide_a_deletion_that_overtook_it() {
        let mut cached = Sighting::default();
        cached.doubt();
        cached.answered(0, Some(at(5)), Instant::now());
        assert_eq!(cached.trust, Trust::Doubted);
    }

    #[test]
    fn the_server_settles_a_version_that_went_back() {
        let mut cached = Sighting::default();
        cached.watched(at(900));
        assert!(cached.watched(at(7)));
        assert_eq!(cached.trust, Trust::Doubted);
        cached.answered(cached.revision, Some(at(7)), Instant::now());
        assert_eq!(version(&cached), "7");
    }
}
