//! Caches the hub's RBAC objects, and detects when that cache cannot be trusted.

use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use kube::Client;
use parking_lot::RwLock;
use tokio::time::Instant;
use windrose_controller::{Key, Watch, WatchEvent};
use windrose_telemetry::Readiness;

use super::rbac::{RbacIndex, RbacView};
use super::{AgentPermission, CallerIdentity};

/// How long a watch may keep failing before the cache counts as stale. A failing watch reports errors more often than
/// this.
const MAX_WATCH_OUTAGE: Duration = Duration::from_secs(60);

/// The hub's roles and bindings, fed by watches. It grants nothing while it is stale.
#[derive(Default)]
pub(super) struct RbacCache(RwLock<RbacCacheState>);

#[derive(Default)]
struct RbacCacheState {
    rbac: RbacIndex,
    /// The last time that anyone may have lost a permission.
    last_revocation: Option<Instant>,
    /// The times of the first and the latest error in a run of watch failures.
    watch_failures: Option<(Instant, Instant)>,
}

/// Stores or removes one role or binding in the index.
type Setter = fn(&mut RbacIndex, Key, Option<RbacView>) -> bool;

impl RbacCache {
    /// Runs the watches. `synced` is unready from this call until their initial lists are cached.
    pub(super) fn run(&self, client: &Client, synced: &Readiness) -> impl Future + use<'_> {
        let watches: [(_, Setter); 4] = [
            (Watch::of::<ClusterRole>(client), RbacIndex::set_role),
            (Watch::of::<Role>(client), RbacIndex::set_role),
            (Watch::of::<ClusterRoleBinding>(client), RbacIndex::set_binding),
            (Watch::of::<RoleBinding>(client), RbacIndex::set_binding),
        ];
        join_all(watches.map(|(watch, setter)| watch.feed(synced, move |event| self.index(event, setter))))
    }

    pub(super) fn grants(
        &self,
        identity: &CallerIdentity,
        cluster: &str,
        permissions: &[AgentPermission],
    ) -> bool {
        let state = self.0.read();
        !state.is_stale()
            && permissions.iter().any(|permission| state.rbac.grants(identity, cluster, permission))
    }

    /// Whether RBAC is known to have revoked nothing since `time`.
    pub(super) fn has_revoked_nothing_since(&self, time: Instant) -> bool {
        let state = self.0.read();
        !state.is_stale() && state.last_revocation.is_none_or(|revoked| revoked < time)
    }

    pub(super) fn has_revoked_since(&self, time: Instant) -> bool {
        self.0.read().last_revocation.is_some_and(|revoked| revoked >= time)
    }

    fn index(&self, event: WatchEvent<RbacView>, setter: Setter) {
        let mut state = self.0.write();
        let now = Instant::now();
        let (key, object) = match event {
            WatchEvent::Seen(key, object) => (key, Some(object)),
            WatchEvent::Gone(key) | WatchEvent::Unreadable(key, _) => (key, None),
            WatchEvent::Interrupted(_) => {
                let ongoing = state.watch_failures.filter(|(_, latest)| now - *latest < MAX_WATCH_OUTAGE);
                state.watch_failures = Some((ongoing.map_or(now, |(first, _)| first), now));
                return;
            }
            WatchEvent::Synced => return,
        };
        if setter(&mut state.rbac, key, object) {
            state.last_revocation = Some(now);
        }
    }
}

impl RbacCacheState {
    fn is_stale(&self) -> bool {
        self.watch_failures.is_some_and(|(first, latest)| {
            latest - first > MAX_WATCH_OUTAGE && latest.elapsed() < MAX_WATCH_OUTAGE
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_cache_is_stale_while_a_watch_keeps_failing() {
        let cache = RbacCache::default();
        let began = Instant::now();
        let mut trusted = Vec::new();
        for fails in [true, true, true, false, false] {
            if fails {
                cache.index(WatchEvent::Interrupted(kube::Error::TlsRequired), RbacIndex::set_role);
            }
            trusted.push(cache.has_revoked_nothing_since(began));
            advance(Duration::from_secs(40)).await;
        }
        assert_eq!(trusted, [true, true, false, false, true]);
    }
}
