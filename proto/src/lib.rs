//! The gRPC API, compiled from `windrose/v1/*.proto`.

mod codec;

use std::sync::LazyLock;

use prost::Message;
use prost_types::FileDescriptorSet;

#[allow(clippy::all, clippy::pedantic, clippy::restriction, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("windrose.v1");
}

/// What the broker and its agents speak.
#[allow(clippy::all, clippy::pedantic, clippy::restriction, reason = "generated code")]
pub mod cloudevents {
    tonic::include_proto!("io.cloudevents.v1");
}

/// The encoded descriptors of every service and message, with their comments.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The largest answer that clients should accept: a full page of resources with their documents.
pub const MAX_ANSWER_BYTES: usize = 256 << 20;

/// Every RPC, as `windrose.v1.Service/Method`.
pub fn methods() -> &'static [String] {
    static METHODS: LazyLock<Vec<String>> = LazyLock::new(|| {
        let mut methods = Vec::new();
        for file in FileDescriptorSet::decode(DESCRIPTORS).unwrap_or_default().file {
            for service in &file.service {
                let prefix = format!("{}.{}", file.package(), service.name());
                methods.extend(service.method.iter().map(|method| format!("{prefix}/{}", method.name())));
            }
        }
        methods
    });
    &METHODS
}
