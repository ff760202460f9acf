//! Shares keys out among the replicas of a service.
//!
//! Each replica keeps a Lease, and watches those of the others. A key belongs to the replica that
//! scores highest for it, so a replica that comes or goes moves only its own share. Replicas may
//! disagree for a moment: the split saves work, and safety comes from the guards on every write.

mod presence;
mod roster;

use std::fmt::Display;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::presence::{LeaseOptions, Presence};

/// On a replica's Lease. Its value names the service.
pub const REPLICA_LABEL: &str = "windrose.dev/replica-of";

/// One replica's view of who reconciles what. Clones share it.
#[derive(Clone, Debug)]
pub struct Peers(watch::Receiver<Split>);

#[derive(Clone, Debug, Default, PartialEq)]
enum Split {
    /// This replica has no Lease in force, so the others have shared its keys out.
    #[default]
    Out,
    /// It takes every key without asking.
    Alone,
    Among {
        me: Arc<str>,
        others: Vec<Arc<str>>,
        /// A process that was paused must see that this has passed before any of its timers has run.
        until: Instant,
    },
}

impl Split {
    /// Whether keys must be looked at again. Once `until` has passed they have been turned away, even if
    /// a renewal is heard of before the timer that would have said so.
    fn moves_keys_from(&self, old: &Self) -> bool {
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
            Split::Out => false,
            Split::Alone => true,
            Split::Among { me, others, until } => {
                Instant::now() < *until && (others.is_empty() || wins(me, others, &key.to_string()))
            }
        }
    }

    /// Returns when keys may have changed hands since the last call on this clone.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

/// Replicas of two releases run side by side during an upgrade, so the score must never change.
fn wins(me: &str, others: &[Arc<str>], key: &str) -> bool {
    let score =
        |replica: &str| Sha256::new_with_prefix(replica).chain_update("/").chain_update(key).finalize();
    let mine = score(me);
    others.iter().all(|other| score(other) < mine)
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::Duration;

    use super::*;

    /// The replica `a`, and a way to say which others it sees for the next hour.
    pub(crate) fn replica() -> (Peers, impl Fn(&[&str])) {
        let (split, view) = watch::channel(Split::Out);
        let join = move |others: &[&str]| {
            let others = others.iter().map(|&name| name.into()).collect();
            split.send_replace(Split::Among { me: "a".into(), others, until: Instant::now() + HOUR });
        };
        (Peers(view), join)
    }

    const HOUR: Duration = Duration::from_secs(3600);

    fn owner(replicas: &[&'static str], key: usize) -> &'static str {
        let others = |me| replicas.iter().filter(|&&it| it != me).map(|&it| it.into()).collect::<Vec<_>>();
        let winners: Vec<_> =
            replicas.iter().filter(|&&me| wins(me, &others(me), &key.to_string())).collect();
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
        let renewed = || Split::Among { me: "a".into(), others: Vec::new(), until: Instant::now() + HOUR };
        let first = renewed();
        tokio::time::advance(HOUR / 2).await;
        assert!(!renewed().moves_keys_from(&first));
        tokio::time::advance(HOUR / 2).await;
        assert!(renewed().moves_keys_from(&first));
    }
}
