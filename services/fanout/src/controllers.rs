//! The service's controllers, each with its own queue.

pub(crate) mod bundle_gc;
pub(crate) mod expiry;
pub(crate) mod migration;
pub(crate) mod replica_set;
