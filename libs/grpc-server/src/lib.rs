//! gRPC serving with the caller's own Kubernetes rights.
//!
//! A service gets a [`Host`]. Its handlers turn each request into a [`Caller`], and then either act
//! on Kubernetes with the caller's token ([`Resources`]) or check an [`Access`] before they answer
//! from memory. No service trusts the gateway or impersonates anyone.

mod access;
mod apply;
mod body;
mod caller;
pub mod convert;
mod deadline;
pub mod errors;
mod host;
pub mod join_token;
mod listener;
mod outbox;
pub mod paging;
mod resources;
mod rpc_span;
mod shared_reads;
mod streams;
pub mod tls;
mod trace;

pub use access::Access;
pub use apply::{Applied, Validate, one_document};
pub use body::intercept;
pub use caller::{Caller, Callers, bearer_token};
pub use deadline::Deadline;
pub use host::{Host, HostOptions};
pub use listener::{Handler, ListenOptions, Listener, VERSION_HEADER, bind, reflection, supervised};
pub use resources::{ResourceChange, Resources, Stored};
pub use shared_reads::SharedReads;
pub use streams::{Answer, Answers};
pub use trace::trace_of;
