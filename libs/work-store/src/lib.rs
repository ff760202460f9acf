//! Stores and reads works, so that a service need not know in which form they are kept.
//!
//! A **work** is what one replica set runs on one cluster. [`WorkStore`] has a backend for each
//! [`DeliveryMode`](windrose_api::work::DeliveryMode): `manifest_works` keeps a work as a ManifestWork, and `sharded`
//! as a **planned** work, which is an entry in a plan shard of [`windrose_shards`].
//!
//! A hub has both forms while its work driver changes. So every read covers both, a write to an existing work goes to
//! the backend that has it, and only a new work follows its replica set's delivery mode.

mod backend;
mod limit;
mod manifest_works;
mod read;
mod sharded;
mod store;
mod write;

pub use manifest_works::payload;
pub use read::{ClusterWork, PendingRelease, ReleaseConfirmation, ReleaseStage, StoreError, WorkEvent};
pub use store::{WorkList, WorkStore};
pub use write::{
    AccessUpdate, DesiredState, KeyedWorks, RolloutCache, WorkAccess, WorkChange, WorkWrite, WriteAttempt,
    WriteObserver,
};
