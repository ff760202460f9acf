//! The metric `windrose_removals_blocked`.

use std::collections::HashSet;
use std::sync::LazyLock;

use prometheus_client::metrics::gauge::Gauge;
use windrose_api::condition::Conditions;
use windrose_api::work::REMOVAL_BLOCKED;
use windrose_controller::Key;
use windrose_telemetry::metrics;

static BLOCKED: LazyLock<Gauge> = LazyLock::new(|| {
    metrics::register("removals_blocked", "Rollouts or add-ons whose removal from clusters is blocked")
});

/// The objects that have the condition `RemovalBlocked`. Every replica counts them all.
#[derive(Debug, Default)]
pub struct BlockedRemovals(HashSet<Key>);

impl BlockedRemovals {
    /// `conditions` is `None` for an object that is gone.
    pub fn update(&mut self, key: &Key, conditions: Option<&Conditions>) {
        if conditions.is_some_and(|conditions| conditions.is_true(REMOVAL_BLOCKED)) {
            self.0.insert(key.clone());
        } else {
            self.0.remove(key);
        }
        BLOCKED.set(self.0.len().try_into().unwrap_or(i64::MAX));
    }
}
