//! The parts that every Windrose controller is made of.
//!
//! A [`Watch`] feeds changes into the controller's own index, which keeps only what its decisions
//! need. The index marks keys in a [`Queue`], and the queue calls the reconciler. kube's `Controller`
//! is not used because it requires a store of whole objects. [`Peers`] say which replica has which key.

mod backoff;
mod client;
mod contents;
mod errors;
mod events;
mod flags;
mod gates;
mod key;
mod meter;
mod objects;
mod peers;
mod queue;
mod rate_limit;
mod share;
mod transport;
mod watch;

pub use backoff::Backoff;
pub use client::{connect, connect_with, load_config};
pub use contents::{is_namespace_default, namespaced_kinds};
pub use errors::{plain, root_cause};
pub use events::Events;
pub use flags::{RateOptions, period, rate};
pub use gates::FeatureGates;
pub use key::Key;
pub use objects::{Guard, Objects, Outcome};
pub use peers::{LeaseOptions, Peers, Presence, REPLICA_LABEL};
pub use queue::{Next, Queue, Runner};
pub use rate_limit::RateLimit;
pub use share::Shared;
pub use watch::{Change, Watch};
