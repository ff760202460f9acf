//! Compact views of the hub's objects that more than one service reads.
//!
//! Each view keeps what decisions need and drops the rest while parsing. Because fan-out and status
//! share them, the two cannot disagree on which cluster is selected or which work has succeeded.
//!
//! # Terms
//!
//! - **Replica set**, or rollout: a ManifestWorkReplicaSet.
//! - **Work**: a ManifestWork, or its equivalent under direct delivery. [`CachedWork`] stands for both.
//! - **Revision**: one version of a replica set's template, with its overrides, values and replica split.
//!   [`CachedReplicaSet::content`] holds those. Its id is their hash, and a `revision` that is a string is that id.
//! - **Content hash**: the hash of one work's spec, without its grant. It equals the id of a **uniform** revision,
//!   which is one that is not rendered for each cluster.
//! - **Last good** revision: the one that was last rolled out to the end, which is `status.currentRevision`.
//! - **Grant**: the namespaces and kinds that a team may use on a cluster. A team is a namespace on the hub.
//! - **Part**: one of the replica sets of an app that version 0.1.0 has split, since it was too large for one work.

mod archive;
mod blocked_removals;
mod bundle_store;
mod checkpoint;
mod cluster_sets;
mod feedback;
mod index;
pub mod merge_patch;
mod on_delete;
mod outcome;
pub mod ownership;
mod replica_set;
mod revision_secrets;
mod selection;
mod work;

pub use archive::RevisionArchive;
pub use blocked_removals::BlockedRemovals;
pub use bundle_store::{
    BUNDLE_OWNER_LABEL, BundleStore, BundleStoreError, UNUSED_SINCE_ANNOTATION, read_chunk,
};
pub use checkpoint::Checkpoint;
pub use cluster_sets::{ClusterSetRule, ClusterSets};
pub use feedback::{Feedback, ObjectFeedbackValue};
pub use index::WorkIndex;
pub use on_delete::OnDelete;
pub use outcome::{Cause, ObjectName, TrueConditions, WorkOutcome, has_health_rule};
pub use replica_set::{CachedReplicaSet, ParsedPlacementRef, ReplicaSetCache};
pub use revision_secrets::RevisionSecrets;
pub use selection::{CachedDecision, DecisionConsistency, PlacementState, Selection, Selections, Targets};
pub use work::{CachedWork, SealedBundle, WorkReport};
