//! Direct delivery's store: a few ConfigMaps for each replica set, in place of a ManifestWork on each cluster.
//!
//! Clusters are hashed into buckets, and a replica set has two shards for each bucket. Fan-out writes the
//! [`PlanShard`], which says what each cluster should run, and brokers write the [`StatusShard`]. Each revision that a
//! plan shard names is a [`RevisionTemplate`] in a Secret. [`ShardIndex`] joins the three into works that read like
//! ManifestWorks, and only [`ShardStore`] does I/O.

mod grouped;
mod index;
mod on_delete;
mod shard;
mod plan;
mod status;
mod key;
mod store;
mod template;
#[cfg(test)]
mod tests;
mod work;

pub use index::{News, Pages, SetPages};
pub use on_delete::OnDelete;
pub use shard::{Content, Damage, Page, Stored};
pub use plan::{Editor, Entry, Order, Plan};
pub use status::{Answer, Heard, Reports};
pub use key::{Slot, bucket_of, work_name};
pub use store::Store;
pub use template::Template;
pub use work::PlannedWork;
