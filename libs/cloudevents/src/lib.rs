//! Works and their status as CloudEvents, over gRPC and MQTT, in Open Cluster Management's format.
//!
//! An [`Event`] is the envelope, [`work`] and [`object`] define its content, and [`resync`] is how the two sides catch
//! up after a disconnect. Those modules do no I/O. A [`DriverConfig`], read from a [`config`] file, carries the
//! events of either [`PeerRole`].
//!
//! What Windrose adds to the protocol is in attributes and fields that other peers ignore.
//!
//! # Terms
//!
//! - A *source*, such as the hub, sends specs. An *agent* applies them on its cluster, and sends status.
//! - A *work* is a ManifestWork, whether or not its source stores it as a Kubernetes object. A *delivery* carries one
//!   version of it to the agent, with its spec. A *report* carries its status back.
//! - A *resync* is one side's request for what it has missed: specs for an agent, status for a source.
//! - A *request id* names an agent's resync request. A Windrose source repeats it in the event that ends the
//!   response, so the agent knows that the response is complete.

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

pub use driver::{DriverConfig, EventTooLarge, Inbox, PeerRole, Publisher, RECONNECT};
pub use event::{Event, MalformedEvent};
pub use grpc::{
    CA_BUNDLE_HEADER, CONNECT_DEADLINE, GrpcClient, MARKS_ENDS_HEADER, SUBSCRIPTION_HEADER, Subscription,
    to_grpc_status, to_kube_status,
};
pub use kind::{Action, DataType, EventType, Subresource};

/// The id of the source that serves the hub's own objects.
pub const HUB_SOURCE: &str = "kube";
/// The source id of a hub that connects out to an MQTT broker or a gRPC server.
pub const OUTBOUND_SOURCE: &str = "mwrsctrl";
