//! The Kubernetes objects that install each component of Windrose. Nothing here does I/O.
//!
//! The operator applies them, and `k8s/` is generated from them.

pub mod agent;
mod feature_gates;
pub mod hub;
#[cfg(test)]
mod kustomize;
pub mod operator;
mod supporting;
mod version;
mod workload;

pub use crate::feature_gates::FeatureGateSet;
pub use crate::workload::{NAME_LABEL, OperatorEnvironment, PART_OF, PULL_SECRET, TLS_PROFILE};
