//! The permissions of Windrose's hub components, agents and users. Nothing here does I/O.
//!
//! The operator and the sandbox install the same RBAC objects, so every integration test shows that they are enough.

pub mod cluster_agent;
mod identity;
pub mod roles;
pub mod rules;

pub use identity::ServiceIdentity;
