//! How a template or a work names a bundle, which holds its manifests in their place.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

/// The name of a bundle, on the objects that store it, and on the works and revision Secrets that need it.
pub const BUNDLE_LABEL: &str = "windrose.dev/bundle";

const PLACEHOLDER_KIND: &str = "WindroseBundle";

/// A bundle on the hub, which has the manifests and the hooks. `windrose deploy` stores it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BundleRef {
    /// The bundle's name. A replica set can use only the bundles of its own namespace.
    #[schemars(pattern("^[0-9a-f]{32}$"))]
    pub name: String,
    /// The bundle has hooks that run on a deletion, so an agent needs it to delete the work.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_delete_hooks: bool,
    /// The hub namespace that stores the bundle. The hub sets it in each ManifestWork.
    pub storage_namespace: Option<String>,
    /// The bundle's key, for the cluster's agent alone. The hub sets it in each work.
    pub sealed_key: Option<SealedKey>,
    /// The cluster's overrides, values and share of replicas, for its agent to apply. The hub sets it in each work.
    #[schemars(extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub customization: Option<Value>,
}

/// A bundle's key, encrypted for one agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SealedKey {
    /// The agent's public key, as in its ManagedCluster's status.agentPublicKey.
    pub recipient: String,
    /// The encrypted key, in base64.
    pub ciphertext: String,
}

impl BundleRef {
    /// The bundle that a work's spec or a template names.
    pub fn of(spec: &Value) -> Option<Self> {
        Self::deserialize(&spec["bundle"]).ok()
    }

    /// The manifests that stand beside a bundle, for an app whose objects are in these API groups.
    ///
    /// An agent that knows no bundles must not read the work as empty, or it would prune every object. Open Cluster
    /// Management's prunes nothing while a manifest's kind is unknown. Version 0.1.0 of ours keeps the objects in the
    /// API group of a manifest that has no name.
    pub fn placeholders<'a>(groups: impl IntoIterator<Item = &'a str>) -> Vec<Value> {
        let groups: BTreeSet<_> = groups.into_iter().chain([""]).collect();
        groups.into_iter().map(Self::placeholder).collect()
    }

    /// One of the [`Self::placeholders`].
    pub fn placeholder(group: &str) -> Value {
        let slash = if group.is_empty() { "" } else { "/" };
        json!({"apiVersion": format!("{group}{slash}v0"), "kind": PLACEHOLDER_KIND})
    }

    pub fn is_placeholder(manifest: &Value) -> bool {
        manifest["kind"] == PLACEHOLDER_KIND
    }
}
