//! What the gateway must know about each RPC.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost_types::FileDescriptorSet;

/// An RPC whose name begins with one of these words changes nothing.
const READING_VERBS: [&str; 6] = ["Get", "List", "Watch", "Diff", "Explain", "Render"];

/// The default is the cautious view, taken of an RPC that only a newer service knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Method {
    pub only_reads: bool,
    /// It answers with any number of messages.
    pub streams: bool,
}

impl Method {
    pub(crate) fn at(path: &str) -> Self {
        static METHODS: LazyLock<HashMap<String, Method>> = LazyLock::new(describe);
        METHODS.get(path).copied().unwrap_or_default()
    }
}

fn describe() -> HashMap<String, Method> {
    let mut methods = HashMap::new();
    for file in FileDescriptorSet::decode(windrose_proto::DESCRIPTORS).unwrap_or_default().file {
        for service in &file.service {
            for rpc in &service.method {
                let path = format!("/{}.{}/{}", file.package(), service.name(), rpc.name());
                let only_reads = READING_VERBS.iter().any(|verb| rpc.name().starts_with(verb));
                methods.insert(path, Method { only_reads, streams: rpc.server_streaming() });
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
        for (path, only_reads, streams) in [
            ("StatusService/GetClusterStatus", true, false),
            ("StatusService/WatchWorks", true, true),
            ("RolloutService/ApplyRollout", false, false),
            ("ClusterService/RemoveCluster", false, false),
            ("StatusService/GetUnheardOf", false, false),
        ] {
            assert_eq!(Method::at(&format!("/windrose.v1.{path}")), Method { only_reads, streams }, "{path}");
        }
    }

    /// The gateway reads a request whole before it sends it on.
    #[test]
    fn no_rpc_streams_its_request() {
        let files = FileDescriptorSet::decode(windrose_proto::DESCRIPTORS).unwrap().file;
        let services = files.iter().filter(|it| it.package() == "windrose.v1").flat_map(|it| &it.service);
        for rpc in services.flat_map(|it| &it.method) {
            assert!(!rpc.client_streaming(), "{}", rpc.name());
        }
    }
}
