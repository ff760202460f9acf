//! The gateway over real sockets, in front of replicas whose every answer the test decides.

mod balancing;
mod calls;
mod limits;
pub(crate) mod rig;
mod tls;
mod web;
