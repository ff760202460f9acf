//! The permissions of Windrose's parts, its agents and its users. Nothing here does I/O.
//!
//! The operator and the sandbox install the same ones, so every integration test shows that they are enough.

mod identity;
pub mod member;
pub mod roles;
pub mod rules;

pub use identity::Identity;
