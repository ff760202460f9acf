//! Keeps a copy of the hub's RBAC, and knows when it cannot be believed.

use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use kube::Client;
use parking_lot::RwLock;
use tokio::time::Instant;
use windrose_controller::{Change, Key, Watch};
use windrose_telemetry::Readiness;

use super::rbac::{Rbac, View};
use super::{Identity, Right};

/// How long a watch may fail before the copy is set aside. One that fails says so more often than this.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Policy(RwLock<State>);

#[derive(Default)]
struct State {
    rbac: Rbac,
    /// When anyone last may have lost a right.
    narrowed: Option<Instant>,
    /// The first and the latest of a run of failures.
    trouble: Option<(Instant, Instant)>,
}

type Setter = fn(&mut Rbac, Key, Option<View>) -> bool;

impl Policy {
    /// `listed` waits from this call for the first listings.
    pub(super) fn follow(&self, client: &Client, listed: &Readiness) -> impl Future + use<'_> {
        let watches: [(_, Setter); 4] = [
            (Watch::of::<ClusterRole>(client), Rbac::set_role),
            (Watch::of::<Role>(client), Rbac::set_role),
            (Watch::of::<ClusterRoleBinding>(client), Rbac::set_binding),
            (Watch::of::<RoleBinding>(client), Rbac::set_binding),
        ];
        join_all(watches.map(|(watch, set)| watch.feed(listed, move |change| self.index(change, set))))
    }

    pub(super) fn grants(&self, who: &Identity, cluster: &str, rights: &[Right]) -> bool {
        let state = self.0.read();
        !state.is_cut_off() && rights.iter().any(|it| state.rbac.grants(who, cluster, it))
    }

    /// Whether RBAC is known to grant still all that it did at that time.
    pub(super) fn has_stood_since(&self, time: Instant) -> bool {
        let state = self.0.read();
        !state.is_cut_off() && state.narrowed.is_none_or(|narrowed| narrowed < time)
    }

    pub(super) fn has_narrowed_since(&self, time: Instant) -> bool {
        self.0.read().narrowed.is_some_and(|narrowed| narrowed >= time)
    }

    fn index(&self, change: Change<View>, set: Setter) {
        let mut state = self.0.write();
        let now = Instant::now();
        let (key, view) = match change {
            Change::Seen(key, view) => (key, Some(view)),
            Change::Gone(key) | Change::Unreadable(key, _) => (key, None),
            Change::Interrupted(_) => {
                let ongoing = state.trouble.filter(|(_, latest)| now - *latest < PATIENCE);
                state.trouble = Some((ongoing.map_or(now, |(first, _)| first), now));
                return;
            }
            Change::Synced => return,
        };
        if set(&mut state.rbac, key, view) {
            state.narrowed = Some(now);
        }
    }
}

impl State {
    fn is_cut_off(&self) -> bool {
        self.trouble.is_some_and(|(first, latest)| latest - first > PATIENCE && latest.elapsed() < PATIENCE)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_copy_is_set_aside_while_a_watch_keeps_failing() {
        let policy = Policy::default();
        let began = Instant::now();
        let mut believed = Vec::new();
        for fails in [true, true, true, false, false] {
            if fails {
                policy.index(Change::Interrupted(kube::Error::TlsRequired), Rbac::set_role);
            }
            believed.push(policy.has_stood_since(began));
            advance(Duration::from_secs(40)).await;
        }
        assert_eq!(believed, [true, true, false, false, true]);
    }
}
