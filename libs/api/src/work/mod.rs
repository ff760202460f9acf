//! The group `work.open-cluster-management.io`: what runs on a cluster, and rolling it out to many.

mod admission;
mod applied;
mod config;
mod directives;
mod driver;
mod lifecycle;
mod manifest_work;
mod masking;
mod per_cluster;
mod removal;
mod replica_set;
mod retention;
mod safeguards;
mod status;
mod strategy;
mod team;

pub use admission::*;
pub use applied::*;
pub use config::*;
pub use directives::*;
pub use driver::*;
pub use lifecycle::*;
pub use manifest_work::*;
pub use masking::*;
pub use per_cluster::*;
pub use removal::*;
pub use replica_set::*;
pub use retention::*;
pub use safeguards::*;
pub use status::*;
pub use strategy::*;
pub use team::*;
