//! The group `operator.open-cluster-management.io`: an installation of a hub or of an agent.

mod cluster_manager;
mod feature_gates;
mod klusterlet;
mod server;
mod settings;
mod status;

pub use cluster_manager::*;
pub use feature_gates::*;
pub use klusterlet::*;
pub use server::*;
pub use settings::*;
pub use status::*;

/// A host name, or an IPv4 or IPv6 address.
const HOST_PATTERN: &str = "^[A-Za-z0-9:]([-A-Za-z0-9.:]*[A-Za-z0-9:])?$";
