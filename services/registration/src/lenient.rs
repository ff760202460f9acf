//! Parses a ManagedCluster even if its agent has written invalid values to it. No I/O.
//!
//! The API server accepts times and base64 that Windrose's types reject. If that made a cluster unreadable, it could no
//! longer be denied, removed or marked unreachable.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use windrose_api::cluster::{
    ManagedCluster, ManagedClusterSpec, ManagedClusterStatus, ManagedNamespaceStatus,
};
use windrose_api::condition::Condition;

/// A ManagedCluster without the fields and entries that may fail to parse.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct LenientCluster(pub ManagedCluster);

impl TryFrom<Value> for LenientCluster {
    type Error = serde_json::Error;

    fn try_from(mut object: Value) -> serde_json::Result<Self> {
        let mut take = |field| object.get_mut(field).map(Value::take).unwrap_or_default();
        Ok(Self(ManagedCluster {
            metadata: without(take("metadata"), "managedFields")?,
            spec: spec(take("spec"))?,
            status: status(take("status")),
        }))
    }
}

/// Parses the spec without the client configs, which the hub has no use for.
pub(crate) fn spec(spec: Value) -> serde_json::Result<ManagedClusterSpec> {
    without(spec, "managedClusterClientConfigs")
}

/// Parses the status without the entries that cannot be read. The hub's next write drops them.
pub(crate) fn status(mut status: Value) -> Option<ManagedClusterStatus> {
    keep_readable::<Condition>(&mut status, "conditions");
    keep_readable::<ManagedNamespaceStatus>(&mut status, "managedNamespaces");
    serde_json::from_value(status).ok()
}

fn keep_readable<T: DeserializeOwned>(object: &mut Value, field: &str) {
    if let Some(Value::Array(entries)) = object.get_mut(field) {
        entries.retain(|entry| T::deserialize(entry).is_ok());
    }
}

fn without<T: DeserializeOwned>(mut object: Value, field: &str) -> serde_json::Result<T> {
    if let Some(fields) = object.as_object_mut() {
        fields.remove(field);
    }
    serde_json::from_value(object)
}
