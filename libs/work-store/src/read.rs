//! What watches and reads return.

use serde_json::Value;
use windrose_api::work::DeliveryMode;
use windrose_controller::Key;

/// One event of a watch on works. A work's key has its cluster as the namespace.
#[derive(Debug)]
pub enum WorkEvent<T> {
    /// The work exists, with this content. It may be the same content as before.
    Seen(Key, T),
    /// The work exists, but cannot be parsed.
    Unreadable(Key),
    Gone(Key),
    /// One write has changed many works of a replica set, or only how they are stored.
    Batch {
        replica_set: Key,
        /// `None` for a work that is gone.
        works: Vec<(Key, Option<T>)>,
        /// While this is set, some works of the replica set cannot be read, and are reported as gone.
        read_error: Option<String>,
    },
    /// Every work of this delivery mode has been reported. Comes again after each relist.
    Synced(DeliveryMode),
}

/// A work with its spec, as the removal of its cluster sees it.
#[derive(Debug)]
pub struct ClusterWork {
    pub name: String,
    /// Its replica set, if it has one.
    pub owner: Option<Key>,
    /// Null if it cannot be rendered.
    pub spec: Value,
    /// [`WorkStore::release`](crate::WorkStore::release) would have it leave its objects on the cluster.
    pub is_releasable: bool,
    /// Its deletion waits for the cluster's agent.
    pub needs_agent: bool,
}

impl ClusterWork {
    /// Whether the spec already says to leave the objects on the cluster.
    pub fn has_orphan_policy(&self) -> bool {
        has_orphan_policy(&self.spec)
    }
}

pub(crate) fn has_orphan_policy(spec: &Value) -> bool {
    spec["deleteOption"]["propagationPolicy"] == "Orphan"
}

/// A work whose objects could still be deleted with it.
#[derive(Debug)]
pub struct PendingRelease {
    pub work: String,
    pub stage: ReleaseStage,
}

/// What the agent must report of a work that says to orphan its objects, before the work may be deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReleaseConfirmation {
    None,
    /// Any result for that version, from an agent that reads the delete option again when it removes the work.
    Observed,
    /// That it is applied, from an agent that takes its owner references off only as it applies each manifest.
    Applied,
}

impl ReleaseConfirmation {
    /// `applied` is the agent's result for the work's present version, if it has reported one.
    pub(crate) fn is_met_by(self, applied: Option<bool>) -> bool {
        match self {
            Self::None => true,
            Self::Observed => applied.is_some(),
            Self::Applied => applied == Some(true),
        }
    }
}

/// Who has to act next for a work to be released. The earlier stage is the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReleaseStage {
    /// Only fan-out may write the work. It releases it once the ManagedCluster has
    /// [`RELEASED_ANNOTATION`](windrose_hub_cache::ownership::RELEASED_ANNOTATION).
    AwaitsFanout,
    /// The work says to orphan its objects, and the agent has yet to apply that.
    AwaitsAgent,
}

/// The failure of a request that is made for an RPC's caller.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// A request for a ManifestWork has failed, perhaps for lack of the caller's permissions.
    #[error(transparent)]
    Api(#[from] kube::Error),
    /// A request with the service's own permissions has failed, which is no fault of the caller's.
    #[error("{0}")]
    Unavailable(String),
    /// The work exists, but its spec cannot be rendered.
    #[error("{0}")]
    NoSpec(String),
}
