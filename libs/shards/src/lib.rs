//! Direct delivery's store: a few ConfigMaps for each replica set, in place of a ManifestWork on each cluster.
//!
//! Clusters are hashed into buckets, and a replica set has two shards for each bucket. Fan-out writes the
//! [`PlanShard`], which says what each cluster should run, and brokers write the [`StatusShard`]. Each revision that a
//! plan shard names is a [`RevisionTemplate`] in a Secret. [`ShardIndex`] joins the three into works that read like
//! ManifestWorks, and only [`ShardStore`] does I/O. The broker uses this crate, and every other service goes through
//! `windrose-work-store`.
//!
//! # Terms
//!
//! - **Work**: what one replica set runs on one cluster. A **planned** work ([`PlannedWork`]) is an entry in a plan
//!   shard, and has no object of its own on the hub.
//! - **Revision**: one version of a replica set's template, with its overrides, values and replica split. In a
//!   [`WorkAssignment`], `revision` is only its id, which is a hash of those.
//! - **Content hash**: the hash of one cluster's spec. It equals the revision's id unless the revision is rendered for
//!   each cluster. A [`StoredShard`]'s `content` is something else: the shard's parsed data.
//! - **Tombstone**: the entry of a deleted work, which stays until its agent has cleaned up.
//! - **Part**: the end of a shard's name, which is its bucket or, for a revision Secret, the revision's id.
//! - **Grant**: the namespaces and kinds that a team may use on a cluster. A team is a namespace on the hub.

mod grouped;
mod index;
mod key;
mod plan;
mod shard;
mod status;
mod store;
mod template;
#[cfg(test)]
mod tests;
mod work;

pub use index::{IndexChange, RolloutShards, ShardIndex};
pub use key::{ShardKey, bucket_of, work_name};
pub use plan::{PlanEditor, PlanEntry, PlanShard, WorkAssignment};
pub use shard::{Shard, ShardContent, StoredShard, UnreadableShard};
pub use status::{ClusterReport, ReportOrder, StatusShard};
pub use store::ShardStore;
pub use template::RevisionTemplate;
pub use work::PlannedWork;
