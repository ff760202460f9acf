//! What the deletion of a replica set is to do with its objects, in place of what its template says.

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Overrides the `deleteOption` of every work when a replica set is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnDelete {
    KeepWorkloads,
    DeleteData,
}

impl OnDelete {
    /// Set on the replica set. This is not a field of the template, since a change to the template reaches clusters
    /// only as fast as the rollout strategy allows.
    pub const ANNOTATION: &str = "windrose.dev/on-delete";

    /// A misspelt value is an error, or it would delete the workloads that it was meant to keep.
    pub fn of(replica_set: &ObjectMeta) -> Result<Option<Self>, String> {
        let value =
            replica_set.annotations.as_ref().and_then(|annotations| annotations.get(Self::ANNOTATION));
        Option::deserialize(json!(value)).map_err(|error| format!("{}: {error}", Self::ANNOTATION))
    }

    /// The `deleteOption` that each work gets.
    pub fn delete_option(self) -> Value {
        json!({"propagationPolicy": if self == Self::KeepWorkloads { "Orphan" } else { "Foreground" }})
    }
}
