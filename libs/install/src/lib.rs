//! The Kubernetes objects that install each part of Windrose. Nothing here does I/O.
//!
//! The operator applies them, and `k8s/` is generated from them.

pub mod agent;
mod supporting;
mod feature_gates;
pub mod hub;
#[cfg(test)]
mod kustomize;
pub mod operator;
mod workload;

pub use crate::feature_gates::Gates;
pub use crate::workload::{NAME_LABEL, PART_OF, PULL_SECRET, Surroundings, TLS_PROFILE};
