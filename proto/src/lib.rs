//! The gRPC API, compiled from `windrose/v1/*.proto`.

mod codec;
mod method;
mod rollout_status;

pub use method::RpcMethod;

#[allow(clippy::all, clippy::pedantic, clippy::restriction, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("windrose.v1");
}

/// The CloudEvents protocol between the broker and its agents.
#[allow(clippy::all, clippy::pedantic, clippy::restriction, reason = "generated code")]
pub mod cloudevents {
    tonic::include_proto!("io.cloudevents.v1");
}

/// The encoded descriptors of every service and message, with their comments.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The largest response that clients should accept: a full page of resources with their documents.
pub const MAX_RESPONSE_BYTES: usize = 256 << 20;
