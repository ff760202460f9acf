//! The gateway over real sockets, in front of replicas whose every response the test decides.

mod balancing;
mod calls;
pub(crate) mod fixture;
mod limits;
mod tls;
mod web;
