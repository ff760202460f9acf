//! What the gateway and the metrics need to know about each RPC.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost_types::FileDescriptorSet;
use prost_types::method_options::IdempotencyLevel;

static METHODS: LazyLock<HashMap<String, RpcMethod>> = LazyLock::new(methods_by_path);

/// One RPC of the API, as its descriptor defines it.
#[derive(Debug)]
pub struct RpcMethod {
    /// The RPC's full name, such as `windrose.v1.Service/Method`.
    pub name: String,
    /// Its `idempotency_level` is `NO_SIDE_EFFECTS`, so it is safe to retry.
    pub is_read_only: bool,
    /// The response is a stream of messages.
    pub is_server_streaming: bool,
}

impl RpcMethod {
    /// The RPC that a request's HTTP path names. `None` for a path that this release does not know.
    pub fn from_path(path: &str) -> Option<&'static Self> {
        METHODS.get(path)
    }

    /// Every RPC, in no particular order.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        METHODS.values()
    }
}

fn methods_by_path() -> HashMap<String, RpcMethod> {
    let mut methods = HashMap::new();
    for file in FileDescriptorSet::decode(crate::DESCRIPTORS).unwrap_or_default().file {
        for service in &file.service {
            for rpc in &service.method {
                let name = format!("{}.{}/{}", file.package(), service.name(), rpc.name());
                let is_read_only = rpc
                    .options
                    .as_ref()
                    .is_some_and(|options| options.idempotency_level() == IdempotencyLevel::NoSideEffects);
                methods.insert(
                    format!("/{name}"),
                    RpcMethod { name, is_read_only, is_server_streaming: rpc.server_streaming() },
                );
            }
        }
    }
    methods
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_read_counts_as_one() {
        for (path, is_read_only, is_server_streaming) in [
            ("StatusService/GetClusterStatus", true, false),
            ("StatusService/WatchWorks", true, true),
            ("RolloutService/ApplyRollout", false, false),
            ("ClusterService/RemoveCluster", false, false),
        ] {
            let method = RpcMethod::from_path(&format!("/windrose.v1.{path}")).unwrap();
            assert_eq!(
                (method.is_read_only, method.is_server_streaming),
                (is_read_only, is_server_streaming),
                "{path}"
            );
        }
        assert!(RpcMethod::from_path("/windrose.v1.StatusService/GetUnheardOf").is_none());
    }

    /// The gateway buffers a whole request before it forwards the call.
    #[test]
    fn no_rpc_streams_its_request() {
        let files = FileDescriptorSet::decode(crate::DESCRIPTORS).unwrap().file;
        let services =
            files.iter().filter(|file| file.package() == "windrose.v1").flat_map(|file| &file.service);
        for rpc in services.flat_map(|service| &service.method) {
            assert!(!rpc.client_streaming(), "{}", rpc.name());
        }
    }
}
