//! gRPC serving with the caller's own Kubernetes permissions.
//!
//! A service gets a [`ServiceRuntime`]. Its handlers turn each request into a [`Caller`], and then either act on
//! Kubernetes with the caller's token ([`Resources`]) or check a [`Permission`] before they respond from a cache. No
//! service trusts the gateway or impersonates anyone.

mod apply;
mod body;
mod caller;
pub mod convert;
mod deadline;
pub mod errors;
pub mod join_token;
mod listener;
pub mod paging;
mod permission;
mod resources;
mod rpc_span;
mod runtime;
mod shared_reads;
mod streams;
pub mod tls;
mod trace;
mod write_batching;

pub use apply::{ApplyResult, PendingApply, Validate, parse_single_document};
pub use body::intercept;
pub use caller::{Caller, Callers, bearer_token};
pub use deadline::Deadline;
pub use listener::{Handler, ListenOptions, Listener, VERSION_HEADER, bind, reflection, with_middleware};
pub use permission::Permission;
pub use resources::{ResourceChange, Resources, StoredResource};
pub use runtime::{ServiceOptions, ServiceRuntime};
pub use shared_reads::SharedReads;
pub use streams::{ResponseStream, RpcResult};
pub use trace::trace_of;
