//! How a replica set refers to the Secrets in its hub namespace, and how a work carries them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::SealedKey;

/// On a ManifestWork that has `spec.sealedSecrets`: their name.
pub const SEALED_SECRETS_LABEL: &str = "windrose.dev/sealed-secrets";
/// The schema of a referenced Secret's name: a DNS subdomain, in which placeholders may stand.
pub(super) const SECRET_NAME_PATTERN: &str = r"^([a-z0-9.-]|\{\{ *values\.[A-Za-z0-9_-]+ *\}\})+$";

/// A Secret in the replica set's namespace, which each cluster gets a copy of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The Secret's name on the hub. With a {{values.NAME}} from the cluster's name or labels, clusters get different
    /// Secrets.
    #[schemars(pattern(SECRET_NAME_PATTERN), length(max = 253))]
    pub name: String,
    /// The Secret on the cluster. If the template has it too, it gets the hub's keys in addition to its own.
    pub target: SecretTarget,
}

/// The name of a Secret on a cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretTarget {
    /// The namespace on the cluster.
    #[schemars(pattern(SECRET_NAME_PATTERN), length(max = 253))]
    pub namespace: String,
    /// Absent means the name that it has on the hub.
    #[schemars(pattern(SECRET_NAME_PATTERN), length(max = 253))]
    pub name: Option<String>,
}

impl SecretRef {
    /// The namespace and the name on the cluster.
    pub fn target(&self) -> [&str; 2] {
        [&self.target.namespace, self.target.name.as_ref().unwrap_or(&self.name)]
    }

    pub fn is_target(&self, manifest: &Value) -> bool {
        let [namespace, name] = self.target();
        let metadata = &manifest["metadata"];
        manifest["apiVersion"] == "v1"
            && manifest["kind"] == "Secret"
            && metadata["namespace"] == namespace
            && metadata["name"] == name
    }

    /// A Secret with no data for each of the targets that is not among a template's `manifests`.
    pub fn missing_targets<'a>(
        references: &[Self],
        manifests: impl IntoIterator<Item = &'a Value>,
    ) -> Vec<Value> {
        let mut missing: Vec<_> = references.iter().collect();
        for manifest in manifests {
            missing.retain(|reference| !reference.is_target(manifest));
        }
        missing.into_iter().map(Self::empty_target).collect()
    }

    fn empty_target(&self) -> Value {
        let [namespace, name] = self.target();
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": name}})
    }
}

/// The Secrets of one work that have data from the hub's Secrets, as a small bundle inside the work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SealedSecrets {
    /// The bundle's name, which changes with its contents.
    pub name: String,
    /// The encrypted bundle, in base64.
    pub data: String,
    /// The bundle's key, for the cluster's agent alone.
    pub sealed_key: SealedKey,
}

impl SealedSecrets {
    /// Those in a work's spec.
    pub fn of(spec: &Value) -> Option<Self> {
        Self::deserialize(&spec["sealedSecrets"]).ok()
    }
}

/// What a sealed key in a work opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SealedContent {
    /// `spec.bundle`.
    Bundle,
    /// `spec.sealedSecrets`.
    Secrets,
}
