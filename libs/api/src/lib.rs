//! The Kubernetes resources that Windrose reads and writes, and the CRDs generated from them.
//!
//! Groups, kinds, fields and defaults are those of Open Cluster Management. The doc comments on
//! fields become the descriptions that `kubectl explain` shows. Nothing here does I/O.

#![allow(clippy::duplicated_attributes, reason = "it takes two printer columns of one type for a repeat")]

pub mod addon;
pub mod amount;
pub mod cluster;
pub mod condition;
pub mod crds;
pub mod groups;
pub mod hash;
pub mod message;
pub mod object;
pub mod operator;
pub mod selector;
mod service;
pub mod work;

pub use service::HubService;

/// The annotation that carries a trace across a watch. It names the generation it belongs to.
pub const TRACE_ANNOTATION: &str = "windrose.dev/traceparent";

/// The label on the shards of direct delivery, which are ConfigMaps. Its value is `plan` or `status`.
pub const SHARD_LABEL: &str = "windrose.dev/page";

/// The namespace of the revision Secrets, for a hub whose services run in `hub_namespace`. It is separate because the
/// services that read revisions must not read the hub's own keys.
pub fn revisions_namespace(hub_namespace: &str) -> String {
    format!("{hub_namespace}-revisions")
}
