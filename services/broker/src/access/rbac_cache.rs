//! Caches the hub's RBAC objects, and detects when that cache cannot be trusted.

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

/// How long a watch may keep failing before the cache counts as stale. A failing watch reports errors more often than
/// this.
const PATIENCE: Duration = Duration::from_secs(60);

/// The hub's roles and bindings, fed by watches. It grants nothing while it is stale.
#[derive(Default)]
pub(super) struct Policy(RwLock<State>);

#[derive(Default)]
struct State {
    rbac: Rbac,
    /// The last time that anyone may have lost a permission.
    narrowed: Option<Instant>,
    /// The times of the first and the latest error in a run of watch failures.
    trouble: Option<(Instant, Instant)>,
}

type Setter = fn(&mut Rbac, Key, Option<View>) -> bool;

impl Policy {
    /// Runs the watches. `synced` is unready from this call until their initial lists are cached.
    pub(super) fn follow(&self, client: &Client, synced: &Readiness) -> impl Future + use<'_> {
        let watches: [(_, Setter); 4] = [
            (Watch::of::<ClusterRole>(client), Rbac::set_role),
            (Watch::of::<Role>(client), Rbac::set_role),
            (Watch::of::<ClusterRoleBinding>(client), Rbac::set_binding),
            (Watch::of::<RoleBinding>(client), Rbac::set_binding),
        ];
        join_all(watches.map(|(watch, setter)| watch.feed(synced, move |event| self.index(event, setter))))
    }

    pub(super) fn grants(&self, identity: &Identity, cluster: &str, permissions: &[Right]) -> bool {
        let state = self.0.read();
        !state.is_cut_off()
            && permissions.iter().any(|permission| state.rbac.grants(identity, cluster, permission))
    }

    /// Whether RBAC is known to have revoked nothing since `time`.
    pub(super) fn has_stood_since(&self, time: Instant) -> bool {
        let state = self.0.read();
        !state.is_cut_off() && state.narrowed.is_none_or(|revoked| revoked < time)
    }

    pub(super) fn has_narrowed_since(&self, time: Instant) -> bool {
        self.0.read().narrowed.is_some_and(|revoked| revoked >= time)
    }

    fn index(&self, event: Change<View>, setter: Setter) {
        let mut state = self.0.write();
        let now = Instant::now();
        let (key, object) = match event {
            Change::Seen(key, object) => (key, Some(object)),
            Change::Gone(key) | Change::Unreadable(key, _) => (key, None),
            Change::Interrupted(_) => {
                let ongoing = state.trouble.filter(|(_, latest)| now - *latest < PATIENCE);
                state.trouble = Some((ongoing.map_or(now, |(first, _)| first), now));
                return;
            }
            Change::Synced => return,
        };
        if setter(&mut state.rbac, key, object) {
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
    async fn the_cache_is_stale_while_a_watch_keeps_failing() {
        let cache = Policy::default();
        let began = Instant::now();
        let mut trusted = Vec::new();
        for fails in [true, true, true, false, false] {
            if fails {
                cache.index(Change::Interrupted(kube::Error::TlsRequired), Rbac::set_role);
            }
            trusted.push(cache.has_stood_since(began));
            advance(Duration::from_secs(40)).await;
        }
        assert_eq!(trusted, [true, true, false, false, true]);
    }
}
