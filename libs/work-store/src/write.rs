//! The writes that a rollout asks for, and what the store needs from its caller to make them.

use std::sync::Arc;

use jiff::Timestamp;
use tracing::Span;
use windrose_api::work::{DeliveryMode, Grant, SealedContent, SealedKey};
use windrose_controller::Key;
use windrose_hub_cache::{CachedReplicaSet, CachedWork};
use windrose_render::{ClusterFacts, RenderedRevision};
use windrose_telemetry::TraceParent;

/// Cached works, each with its key.
pub type KeyedWorks = Vec<(Key, Arc<CachedWork>)>;

/// A write to one work.
#[derive(Debug)]
pub struct WorkWrite {
    pub work: Key,
    pub change: WorkChange,
}

/// How a work changes. `old` is the cached work that the decision is based on.
#[derive(Debug)]
pub enum WorkChange {
    Create {
        placement: Arc<str>,
        started: Timestamp,
        /// The work gets the last good revision, and not the one that is being rolled out.
        is_last_good: bool,
    },
    Update {
        placement: Arc<str>,
        started: Timestamp,
        old: Arc<CachedWork>,
    },
    /// The spec stays, but the cluster now follows another placement's strategy, or the replica set has a new uid.
    Relabel {
        placement: Arc<str>,
        old: Arc<CachedWork>,
    },
    Delete {
        old: Arc<CachedWork>,
    },
}

impl WorkChange {
    pub fn old(&self) -> Option<&CachedWork> {
        match self {
            Self::Create { .. } => None,
            Self::Update { old, .. } | Self::Relabel { old, .. } | Self::Delete { old } => Some(old),
        }
    }
}

/// The replica set and the revisions that [`WorkWrite`]s take their content from.
#[derive(Clone, Copy)]
pub struct DesiredState<'a> {
    pub key: &'a Key,
    pub replica_set: &'a CachedReplicaSet,
    /// Where new works go.
    pub delivery: DeliveryMode,
    /// The revision that the clusters should run, or why it cannot be determined.
    pub revision: Result<&'a RenderedRevision, &'a str>,
    pub last_good: Option<&'a RenderedRevision>,
}

impl<'a> DesiredState<'a> {
    /// The revision that a change delivers.
    pub fn revision_for(self, change: &WorkChange) -> Result<&'a RenderedRevision, &'a str> {
        match (change, self.last_good) {
            (WorkChange::Create { is_last_good: true, .. }, Some(last_good)) => Ok(last_good),
            _ => self.revision,
        }
    }
}

/// A work whose access is out of date. Setting that right is no rollout.
pub struct AccessUpdate {
    pub key: Key,
    pub work: Arc<CachedWork>,
    pub access: WorkAccess,
}

/// What a work may touch, or what lets its agent read it.
pub enum WorkAccess {
    Grant(Arc<Grant>),
    SealedKey(SealedContent, SealedKey),
}

/// Observes each request that [`WorkStore::apply`](crate::WorkStore::apply) sends. One request may carry many writes.
pub trait WriteObserver {
    /// Called just before the request. Returns an attempt for each write, or `None` to skip the request.
    fn begin(&self, writes: &[WorkWrite]) -> Option<Vec<WriteAttempt>>;

    /// Called if the request fails. Returns the span that shows the failure, unless an earlier attempt has one.
    fn refused(&self, writes: &[WorkWrite], attempts: Vec<WriteAttempt>, refusal: &str) -> Option<Span>;
}

/// A write to a work that is about to be sent.
pub struct WriteAttempt {
    /// How many times this write has been tried before.
    pub earlier_attempts: u32,
    pub span: Span,
    /// The trace context to store on the work, for its agent to continue.
    pub traceparent: Option<TraceParent>,
}

/// What [`WorkStore::maintain`](crate::WorkStore::maintain) reads from its caller's cache.
pub trait RolloutCache {
    fn replica_set(&self, key: &Key) -> Option<&Arc<CachedReplicaSet>>;

    fn cluster(&self, name: &str) -> Option<&ClusterFacts>;

    /// The revisions that the replica set may deliver next.
    fn deliverable_revisions(&self, replica_set: &Key) -> Vec<Arc<RenderedRevision>>;
}
