//! The group `cluster.open-cluster-management.io`: clusters, their sets, and choosing among them.

mod connectivity;
mod decision;
mod managed_cluster;
mod placement;
mod profile;
mod registration;
mod set;

pub use connectivity::*;
pub use decision::*;
pub use managed_cluster::*;
pub use placement::*;
pub use profile::*;
pub use registration::*;
pub use set::*;

/// A label key, with its optional domain prefix.
const KEY_PATTERN: &str = r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$";
pub(crate) const NAMESPACE_PATTERN: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
