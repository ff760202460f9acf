//! Works and their status as CloudEvents, over gRPC and MQTT, in Open Cluster Management's format.
//!
//! A *source* sends specs and an *agent* sends status. An [`Event`] is the envelope, [`work`] and [`object`] define its
//! content, and [`resync`] is how the two sides catch up after a disconnect. Those modules do no I/O. A [`Driver`],
//! read from a [`config`] file, carries the events of either [`PeerRole`].
//!
//! What Windrose adds to the protocol is in attributes and fields that other peers ignore.

pub mod config;
mod driver;
mod event;
mod grpc;
mod kind;
mod mqtt;
pub mod object;
pub mod resync;
#[cfg(test)]
mod wire_tests;
pub mod work;

pub use driver::{Driver, Inbox, Publisher, RECONNECT, Role};
pub use event::{Event, Malformed};
pub use grpc::{
    AUTHORITIES_HEADER, CONNECT_DEADLINE, Grpc, MARKS_ENDS_HEADER, SUBSCRIPTION_HEADER, Subscription,
    refusal, refusal_in,
};
pub use kind::{Action, DataType, EventType, Part};

/// The id of the source that serves the hub's own objects.
pub const HUB_SOURCE: &str = "kube";
/// The source id of a hub that connects out to an MQTT broker or a gRPC server.
pub const OUTBOUND_SOURCE: &str = "mwrsctrl";
