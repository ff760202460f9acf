//! Which replicas are alive, judged by their Leases. No I/O.
//!
//! A Lease is timed from when it was seen to change, on this process's clock, because its holder's clock may be
//! wrong.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::time::Instant;

use super::PeerSet;
use crate::{Preconditions, WatchEvent};

/// Tracks when this replica's Lease and those of the other replicas expire.
pub(super) struct PeerTracker {
    me: Arc<str>,
    /// The duration assumed for a Lease that states none.
    duration: Duration,
    is_synced: bool,
    /// When this replica must stop unless it has renewed its Lease. `None` while the Lease is not valid.
    until: Option<Instant>,
    others: BTreeMap<Arc<str>, PeerReplica>,
}

/// Another replica, as its Lease shows it.
pub(super) struct PeerReplica {
    pub uid: String,
    pub resource_version: String,
    duration: Duration,
    /// Until when the replica owns keys. `None` once that time has passed.
    owns_keys_until: Option<Instant>,
    /// From when its Lease may be deleted.
    expires: Instant,
}

impl PeerTracker {
    pub(super) fn new(me: Arc<str>, duration: Duration) -> Self {
        Self { me, duration, is_synced: false, until: None, others: BTreeMap::new() }
    }

    pub(super) fn update(&mut self, event: WatchEvent<Lease>, now: Instant, clock: Timestamp) {
        match event {
            WatchEvent::Seen(key, lease) if key.name != self.me => self.observe(key.name, &lease, now, clock),
            WatchEvent::Gone(key) => drop(self.others.remove(&key.name)),
            WatchEvent::Synced => self.is_synced = true,
            WatchEvent::Seen(..) | WatchEvent::Unreadable(..) | WatchEvent::Interrupted(_) => {}
        }
    }

    fn observe(&mut self, name: Arc<str>, lease: &Lease, now: Instant, clock: Timestamp) {
        let Preconditions { uid, resource_version } = Preconditions::of(&lease.metadata);
        if self.others.get(&name).is_some_and(|known| known.resource_version == resource_version) {
            return;
        }
        let spec = lease.spec.as_ref();
        let seconds = spec.and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        let duration = seconds.map_or(self.duration, Duration::from_secs);
        // The first list may show a Lease that was abandoned long ago. Only its `renewTime` says so, which is
        // evidence enough to take over its keys but not to delete it.
        let renewed = spec.and_then(|spec| spec.renew_time.as_ref()).filter(|_| !self.is_synced);
        let age = renewed.and_then(|time| clock.duration_since(time.0).try_into().ok()).unwrap_or_default();
        let replica = PeerReplica {
            uid: uid.to_owned(),
            resource_version: resource_version.to_owned(),
            duration,
            owns_keys_until: duration.checked_sub(age).map(|left| now + left),
            expires: now + duration,
        };
        self.others.insert(name, replica);
    }

    /// Records that this replica's own Lease was renewed, so that it may reconcile until `until`.
    pub(super) fn renew(&mut self, until: Instant, now: Instant) {
        if until <= now {
            return;
        }
        // Whatever made this replica's Lease lapse may also have hidden the others' renewals, so their Leases are
        // timed afresh.
        if self.until.replace(until).is_none() {
            for replica in self.others.values_mut().filter(|replica| replica.expires <= now) {
                replica.expires = now + replica.duration;
                replica.owns_keys_until = replica.owns_keys_until.map(|_| replica.expires);
            }
        }
    }

    /// Expires whatever is due at `now`. Returns the replicas whose Leases should be deleted.
    pub(super) fn advance(&mut self, now: Instant) -> Vec<(Arc<str>, PeerReplica)> {
        self.until.take_if(|until| *until <= now);
        if self.until.is_none() {
            return Vec::new();
        }
        for replica in self.others.values_mut() {
            replica.owns_keys_until.take_if(|until| *until <= now);
        }
        self.others.extract_if(.., |_, replica| replica.expires <= now).collect()
    }

    /// When [`PeerTracker::advance`] next has something to do.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let others = self.others.values().map(|replica| replica.owns_keys_until.unwrap_or(replica.expires));
        Some(others.fold(self.until?, Instant::min))
    }

    pub(super) fn peer_set(&self) -> PeerSet {
        let Some(until) = self.until.filter(|_| self.is_synced) else { return PeerSet::Inactive };
        let others = self.others.iter().filter(|(_, replica)| replica.owns_keys_until.is_some());
        PeerSet::Among { me: self.me.clone(), others: others.map(|(name, _)| name.clone()).collect(), until }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Key;

    /// A replica whose Leases last 12 s, and that stops 10 s after its last renewal.
    struct Case {
        tracker: PeerTracker,
        start: Instant,
    }

    impl Case {
        /// At second 0 it lists the Leases that were renewed at the given seconds.
        fn new(listed: &[(&str, i64)]) -> Self {
            let mut case =
                Self { tracker: PeerTracker::new("me".into(), Duration::ZERO), start: Instant::now() };
            listed.iter().for_each(|&(name, renewed)| case.see(0, name, renewed));
            case.tracker.update(WatchEvent::Synced, case.start, Timestamp::UNIX_EPOCH);
            case
        }

        fn at(&self, second: u64) -> Instant {
            self.start + Duration::from_secs(second)
        }

        fn see(&mut self, second: u64, name: &str, renewed: i64) {
            let time = format!("{:.6}", Timestamp::from_second(renewed).unwrap());
            let spec = json!({"leaseDurationSeconds": 12, "renewTime": time});
            let lease = json!({"metadata": {"resourceVersion": renewed.to_string()}, "spec": spec});
            let event = WatchEvent::Seen(Key::new("hub", name), serde_json::from_value(lease).unwrap());
            self.tracker.update(event, self.at(second), Timestamp::from_second(second as i64).unwrap());
        }

        /// Renews at `second`, and returns the others that have a share, and the Leases to delete.
        fn renew(&mut self, second: u64) -> (String, String) {
            let mut deleted = self.tracker.advance(self.at(second));
            self.tracker.renew(self.at(second + 10), self.at(second));
            deleted.extend(self.tracker.advance(self.at(second)));
            let PeerSet::Among { others, .. } = self.tracker.peer_set() else { panic!("it is out") };
            (others.concat(), deleted.into_iter().map(|(name, _)| name.to_string()).collect())
        }
    }

    #[test]
    fn a_silent_replica_loses_its_share_and_its_lease() {
        let mut case = Case::new(&[("me", 0), ("a", 0), ("b", 0)]);
        assert_eq!(case.tracker.peer_set(), PeerSet::Inactive);
        assert_eq!(case.renew(0), ("ab".into(), "".into()));
        case.see(8, "a", 8);
        // A relist shows the same version again.
        case.see(8, "b", 0);
        assert_eq!(case.renew(8), ("ab".into(), "".into()));
        assert_eq!(case.tracker.next_deadline(), Some(case.at(12)));
        assert_eq!(case.renew(12), ("a".into(), "b".into()));
    }

    #[test]
    fn an_old_lease_holds_up_nobody_and_a_wrong_clock_does_no_harm() {
        let mut case = Case::new(&[("a", -3600), ("b", -3600), ("c", -9), ("d", 3600)]);
        assert_eq!(case.renew(0), ("cd".into(), "".into()));
        case.see(2, "a", -3598);
        assert_eq!(case.renew(4), ("ad".into(), "".into()));
        assert_eq!(case.renew(12), ("a".into(), "bcd".into()));
    }

    #[test]
    fn a_replica_that_was_cut_off_blames_nobody_else() {
        let mut case = Case::new(&[("a", 0)]);
        case.renew(0);
        assert!(case.tracker.advance(case.at(60)).is_empty());
        assert_eq!((case.tracker.peer_set(), case.tracker.next_deadline()), (PeerSet::Inactive, None));
        // The response to a renewal that was sent before the process was suspended.
        case.tracker.renew(case.at(12), case.at(60));
        assert_eq!(case.tracker.peer_set(), PeerSet::Inactive);
        assert_eq!(case.renew(61), ("a".into(), "".into()));
        case.renew(70);
        assert_eq!(case.renew(73), ("".into(), "a".into()));
    }
}
