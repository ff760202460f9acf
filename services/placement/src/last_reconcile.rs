//! Tells watch events for a placement's own writes from other changes, and detects a stale cache.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::decisions::StoredDecisions;

/// How long a watch may take to show a write before the PlacementDecisions are read from the API server.
const CACHE_SYNC_TIMEOUT: SignedDuration = SignedDuration::from_secs(1);

/// How a reconcile left the placement and its PlacementDecisions.
#[derive(Debug, Default)]
pub(crate) struct LastReconcile {
    pub version_before: String,
    pub version_after: String,
    /// The version of each PlacementDecision. `None` after a reconcile that was interrupted.
    pub decisions: Option<BTreeMap<Arc<str>, String>>,
    pub ended: Timestamp,
    pub recheck: Timestamp,
}

/// Whether a placement is reconciled now, and where its PlacementDecisions are read from.
#[derive(Debug, PartialEq)]
pub(crate) enum ReconcileStart {
    /// Unless something changes sooner.
    NotBefore(Timestamp),
    FromCache,
    FromLiveDecisions,
}

impl LastReconcile {
    /// `dirty` says that a cluster or a cluster set has changed in a way that matters to the placement.
    pub(crate) fn next(
        &self,
        version: &str,
        cached: &StoredDecisions,
        dirty: bool,
        now: Timestamp,
    ) -> ReconcileStart {
        let timeout_from = |time: Timestamp| time.checked_add(CACHE_SYNC_TIMEOUT).unwrap_or(time);
        let Some(decisions) = &self.decisions else { return ReconcileStart::FromLiveDecisions };
        let is_cache_current =
            decisions.iter().eq(cached.iter().map(|(name, decision)| (name, &decision.version)));
        if version == self.version_before && version != self.version_after {
            ReconcileStart::NotBefore(timeout_from(now))
        } else if !is_cache_current {
            let deadline = timeout_from(self.ended);
            if (self.ended..deadline).contains(&now) {
                ReconcileStart::NotBefore(deadline)
            } else {
                ReconcileStart::FromLiveDecisions
            }
        } else if dirty || version != self.version_after || now >= self.recheck {
            ReconcileStart::FromCache
        } else {
            ReconcileStart::NotBefore(self.recheck)
        }
    }
}
