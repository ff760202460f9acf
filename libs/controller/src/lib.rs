//! The building blocks of every Windrose controller.
//!
//! A [`Watch`] feeds events into the controller's own index, which keeps only what its decisions need. The index
//! enqueues keys in a [`Queue`], whose [`QueueRunner`] calls the reconciler. kube's `Controller` is not used because it
//! requires a store of whole objects. [`Peers`] says which replica owns which key, and [`Expectations`] which writes
//! the watch has yet to show.

mod backoff;
mod client;
mod errors;
mod events;
mod expectations;
mod feature_gates;
mod flags;
mod key;
mod kubeconfig;
mod namespace_contents;
mod objects;
mod peers;
mod queue;
mod queue_metrics;
mod rate_limit;
mod share;
mod transport;
mod watch;

pub use backoff::Backoff;
pub use client::{connect, connect_with};
pub use errors::{ErrorExt, root_cause, simplify_api_error};
pub use events::Events;
pub use expectations::Expectations;
pub use feature_gates::FeatureGates;
pub use flags::{RateLimitOptions, parse_period, parse_qps};
pub use key::Key;
pub use kubeconfig::{config_of, load_config};
pub use namespace_contents::{is_namespace_default, namespaced_kinds};
pub use objects::{Objects, Preconditions, WriteOutcome};
pub use peers::{LeaseOptions, PeerLease, Peers, REPLICA_LABEL};
pub use queue::{Queue, QueueRunner, Requeue};
pub use rate_limit::RateLimit;
pub use share::SharedRunner;
pub use transport::connect_http1;
pub use watch::{Watch, WatchEvent};
