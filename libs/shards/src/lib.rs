//! Direct delivery's store: a few ConfigMaps for each replica set, in place of a ManifestWork on each cluster.
//!
//! Clusters are hashed into buckets, and a replica set has two shards for each bucket. Fan-out writes the
//! [`PlanShard`], which says what each cluster should run, and brokers write the [`StatusShard`]. Each revision that a
//! plan shard names is a [`RevisionTemplate`] in a Secret. [`ShardIndex`] joins the three into works that read like
//! ManifestWorks, and only [`ShardStore`] does I/O.

mod grouped;
mod index;
mod key;
mod on_delete;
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
pub use on_delete::OnDelete;
pub use plan::{PlanEditor, PlanEntry, PlanShard, WorkAssignment};
pub use shard::{Shard, ShardContent, StoredShard, UnreadableShard};
pub use status::{ClusterReport, ReportOrder, StatusShard};
pub use store::ShardStore;
pub use template::RevisionTemplate;
pub use work::PlannedWork;
