//! Compact views of the hub's objects that more than one service reads.
//!
//! Each view keeps what decisions need and drops the rest while parsing. Because fan-out and status
//! share them, the two cannot disagree on which cluster is selected or which work has succeeded.

mod blocked_removals;
mod checkpoint;
mod cluster_sets;
mod feedback;
mod index;
pub mod merge_patch;
mod outcome;
pub mod ownership;
mod replica_set;
mod revision_secrets;
mod selection;
mod work;

pub use blocked_removals::BlockedRemovals;
pub use checkpoint::Checkpoint;
pub use cluster_sets::{ClusterSetRule, ClusterSets};
pub use feedback::{Feedback, ObjectFeedbackValue};
pub use index::WorkIndex;
pub use outcome::{Cause, ObjectName, TrueConditions, WorkOutcome, has_health_rule};
pub use replica_set::{CachedReplicaSet, ParsedPlacementRef, ReplicaSetCache};
pub use revision_secrets::RevisionSecrets;
pub use selection::{CachedDecision, DecisionConsistency, PlacementState, Selection, Selections, Targets};
pub use work::{CachedWork, WorkReport};
