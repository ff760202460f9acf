//! Tells watch events for a placement's own writes from other changes, and detects a stale cache.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::decisions::Pages;

/// How long a watch may take to show a write before the PlacementDecisions are read from the API server.
const ECHO_PATIENCE: SignedDuration = SignedDuration::from_secs(1);

/// How a reconcile left the placement and its PlacementDecisions.
#[derive(Debug, Default)]
pub(crate) struct LastPass {
    pub version_before: String,
    pub version_after: String,
    /// The version of each PlacementDecision. `None` after a reconcile that was interrupted.
    pub pages: Option<BTreeMap<Arc<str>, String>>,
    pub ended: Timestamp,
    pub recheck: Timestamp,
}

/// Whether a placement is reconciled now, and where its PlacementDecisions are read from.
#[derive(Debug, PartialEq)]
pub(crate) enum Start {
    /// Unless something changes sooner.
    NotBefore(Timestamp),
    FromCache,
    FromLivePages,
}

impl LastPass {
    /// `dirty` says that a cluster or a cluster set has changed in a way that matters to the placement.
    pub(crate) fn next(&self, version: &str, cached: &Pages, dirty: bool, now: Timestamp) -> Start {
        let timeout_from = |time: Timestamp| time.checked_add(ECHO_PATIENCE).unwrap_or(time);
        let Some(decisions) = &self.pages else { return Start::FromLivePages };
        let is_cache_current =
            decisions.iter().eq(cached.iter().map(|(name, decision)| (name, &decision.version)));
        if version == self.version_before && version != self.version_after {
            Start::NotBefore(timeout_from(now))
        } else if !is_cache_current {
            let deadline = timeout_from(self.ended);
            if (self.ended..deadline).contains(&now) {
                Start::NotBefore(deadline)
            } else {
                Start::FromLivePages
            }
        } else if dirty || version != self.version_after || now >= self.recheck {
            Start::FromCache
        } else {
            Start::NotBefore(self.recheck)
        }
    }
}
