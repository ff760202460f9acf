//! Divides keys among the replicas of a service.
//!
//! Each replica renews a Lease, and watches those of the others. A key belongs to the replica with the highest
//! rendezvous hash for it, so a replica that comes or goes moves only its own keys. Replicas may disagree for a
//! moment: the division only saves work, and safety comes from the preconditions on every write.

mod lease;
mod tracker;

use std::fmt::Display;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::lease::{LeaseOptions, PeerLease};

/// The label on a replica's Lease. Its value names the service.
pub const REPLICA_LABEL: &str = "windrose.dev/replica-of";

/// One replica's view of which replica owns which key. Clones share the view.
#[derive(Clone, Debug)]
pub struct Peers(watch::Receiver<PeerSet>);

/// Whether this replica takes part in reconciling, and with which other replicas.
#[derive(Clone, Debug, Default, PartialEq)]
enum PeerSet {
    /// This replica has no valid Lease, so the others have taken over its keys.
    #[default]
    Inactive,
    /// Leader election is disabled, and this replica owns every key.
    Alone,
    Among {
        me: Arc<str>,
        others: Vec<Arc<str>>,
        /// When this replica must stop unless it has renewed its Lease. It is checked on every lookup, because a
        /// process that was suspended may run before any of its timers fires.
        until: Instant,
    },
}

impl PeerSet {
    /// Whether all keys must be enqueued again. Once the old `until` has passed, keys have been skipped as unowned,
    /// even if a renewal arrives before the timer that would have reported the lapse.
    fn reassigns_keys_from(&self, old: &Self) -> bool {
        match (old, self) {
            (Self::Among { others: old, until, .. }, Self::Among { others: new, .. }) => {
                old != new || *until <= Instant::now()
            }
            _ => old != self,
        }
    }
}

impl Peers {
    /// Whether this replica should reconcile the key now.
    pub fn owns(&self, key: &(impl Display + ?Sized)) -> bool {
        match &*self.0.borrow() {
            PeerSet::Inactive => false,
            PeerSet::Alone => true,
            PeerSet::Among { me, others, until } => {
                Instant::now() < *until
                    && (others.is_empty() || has_highest_score(me, others, &key.to_string()))
            }
        }
    }

    /// Returns when keys may have been reassigned since the last call on this clone.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

/// Whether `me` has the highest rendezvous hash for the key. Replicas of two releases run side by side during an
/// upgrade, so the score must never change.
fn has_highest_score(me: &str, others: &[Arc<str>], key: &str) -> bool {
    let score =
        |replica: &str| Sha256::new_with_prefix(replica).chain_update("/").chain_update(key).finalize();
    let mine = score(me);
    others.iter().all(|other| score(other) < mine)
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::Duration;

    use super::*;

    /// The replica `a`, and a function that sets which other replicas it sees for the next hour.
    pub(crate) fn replica() -> (Peers, impl Fn(&[&str])) {
        let (peer_set, view) = watch::channel(PeerSet::Inactive);
        let join = move |others: &[&str]| {
            let others = others.iter().map(|&name| name.into()).collect();
            peer_set.send_replace(PeerSet::Among { me: "a".into(), others, until: Instant::now() + HOUR });
        };
        (Peers(view), join)
    }

    const HOUR: Duration = Duration::from_secs(3600);

    fn owner(replicas: &[&'static str], key: usize) -> &'static str {
        let others = |me| {
            replicas
                .iter()
                .filter(|&&replica| replica != me)
                .map(|&replica| replica.into())
                .collect::<Vec<_>>()
        };
        let winners: Vec<_> =
            replicas.iter().filter(|&&me| has_highest_score(me, &others(me), &key.to_string())).collect();
        assert_eq!(winners.len(), 1);
        winners[0]
    }

    #[test]
    fn a_new_replica_takes_a_fair_share_and_moves_nothing_else() {
        let moves: Vec<_> =
            (0..3000).map(|key| (owner(&["a", "b"], key), owner(&["a", "b", "c"], key))).collect();
        assert!(moves.iter().all(|(before, after)| before == after || *after == "c"));
        for replica in ["a", "b", "c"] {
            let share = moves.iter().filter(|(_, after)| *after == replica).count();
            assert!((900..1100).contains(&share), "{replica} has {share}");
        }
    }

    #[test]
    fn the_split_is_the_same_in_every_release() {
        assert_eq!((0..12).map(|key| owner(&["a", "b", "c"], key)).collect::<String>(), "ccbbbbaacacc");
    }

    #[tokio::test(start_paused = true)]
    async fn a_replica_owns_nothing_outside_its_lease() {
        let (peers, join) = replica();
        assert!(!peers.owns("key"));
        join(&[]);
        assert!(peers.owns("key"));
        tokio::time::advance(HOUR).await;
        assert!(!peers.owns("key"));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_late_renewal_brings_the_keys_back() {
        let renewed = || PeerSet::Among { me: "a".into(), others: Vec::new(), until: Instant::now() + HOUR };
        let first = renewed();
        tokio::time::advance(HOUR / 2).await;
        assert!(!renewed().reassigns_keys_from(&first));
        tokio::time::advance(HOUR / 2).await;
        assert!(renewed().reassigns_keys_from(&first));
    }
}
