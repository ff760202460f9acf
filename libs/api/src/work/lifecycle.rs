use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

/// On an app's placement, replica sets and works: the app's name. An agent runs the hooks and sync waves of a
/// work that has it, and prunes that work only while it is healthy.
pub const APP_LABEL: &str = "windrose.dev/app";
/// On the works of an earlier part: see [`is_part`]. They run no hooks, and are deleted after the app's own work.
pub const EARLIER_PART_LABEL: &str = "windrose.dev/earlier-part";
/// On a work whose spec was written by an undo or an abort.
pub const ROLLBACK_LABEL: &str = "windrose.dev/rollback";

/// What an agent does around applying the manifests. Open Cluster Management's agent ignores it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    /// Hooks that run only on a deletion, a rollback or a failure. They are kept apart from the workload,
    /// because an agent that knows no hooks would create them at once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("items" = {
        "type": "object",
        "x-kubernetes-embedded-resource": true,
        "x-kubernetes-preserve-unknown-fields": true,
    }))]
    pub hooks: Vec<Value>,
    /// A namespace to create first if it is missing. It is never deleted.
    #[schemars(length(min = 1, max = 63))]
    pub create_namespace: Option<String>,
    /// Deletes the objects that have left the workload at once, even if the others fail to apply or are
    /// not healthy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force_prune: bool,
    /// Raise this to run the hooks and Jobs that have failed again.
    #[schemars(range(min = 0))]
    pub retry: Option<i64>,
    /// Makes the objects that existed before they were first applied the work's own, so that they are deleted
    /// with it. Otherwise they are updated, and stay.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub take_ownership: bool,
    /// Objects to prune although they hold data or other objects, or have a keep annotation. The list has no
    /// effect on the deletion of the work, which an explicit deleteOption governs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_data_loss: Vec<ObjectReference>,
    /// The replica sets into which version 0.1.0 has split the app. The hub deletes them once every cluster runs this
    /// revision in their place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaces_parts: Vec<String>,
}

impl Lifecycle {
    /// The fields that hold until the app's objects change.
    pub const ONE_VERSION_FIELDS: [&str; 3] = ["allowDataLoss", "forcePrune", "takeOwnership"];
}

/// Version 0.1.0 has split a large app into several replica sets, its parts. The last has the app's name, and depends
/// on the earlier ones. This says whether a replica set is named like a part of `app`.
pub fn is_part(app: &str, replica_set: &str) -> bool {
    let hash = replica_set.strip_prefix(app).and_then(|rest| rest.strip_prefix('-'));
    replica_set == app
        || hash.is_some_and(|hash| hash.len() == 8 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// An object on the cluster, as its manifest names it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ObjectReference {
    /// The API group. Empty for the core group.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// The kind, such as PersistentVolumeClaim.
    pub kind: String,
    /// The namespace. Empty for a kind that has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name.
    pub name: String,
}

impl ObjectReference {
    pub fn of(manifest: &Value) -> Self {
        let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        Self {
            group: text("/apiVersion").split_once('/').map_or("", |(group, _)| group).to_owned(),
            kind: text("/kind").to_owned(),
            namespace: text("/metadata/namespace").to_owned(),
            name: text("/metadata/name").to_owned(),
        }
    }
}
