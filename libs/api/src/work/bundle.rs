//! How a template or a work names a bundle, which holds its manifests in their place.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::{ClusterValue, TargetClusterSelector};

/// The name of a bundle, on the objects that store it, and on the works and revision Secrets that need it.
pub const BUNDLE_LABEL: &str = "windrose.dev/bundle";
/// On a revision Secret that has [`BundleVariants`]: the names of all its bundles, separated by commas.
pub const VARIANTS_ANNOTATION: &str = "windrose.dev/bundle-variants";

pub(super) const BUNDLE_NAME_PATTERN: &str = "^[0-9a-f]{32}$";
const PLACEHOLDER_KIND: &str = "WindroseBundle";

/// A bundle on the hub, which has the manifests and the hooks. `windrose deploy` stores it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BundleRef {
    /// The bundle's name. A replica set can use only the bundles of its own namespace.
    #[schemars(pattern(BUNDLE_NAME_PATTERN))]
    pub name: String,
    /// The bundle has hooks that run on a deletion, so an agent needs it to delete the work.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_delete_hooks: bool,
    /// In a template whose chart depends on the clusters: the bundle for each of them. `name` is then the first.
    pub variants: Option<Box<BundleVariants>>,
    /// The hub namespace that stores the bundle. The hub sets it in each ManifestWork.
    pub storage_namespace: Option<String>,
    /// The bundle's key, for the cluster's agent alone. The hub sets it in each work.
    pub sealed_key: Option<SealedKey>,
    /// The cluster's overrides, values and share of replicas, for its agent to apply. The hub sets it in each work.
    #[schemars(extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub customization: Option<Value>,
}

/// The bundles that one chart has been rendered to. Each has a key of its own, so a cluster cannot read another's values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BundleVariants {
    /// What about a cluster the chart depends on.
    pub depends_on: VariantDimensions,
    /// One for each distinct input among the clusters.
    #[schemars(length(min = 1, max = BundleVariants::MAX))]
    pub bundles: Vec<BundleVariant>,
}

/// What about a cluster a chart depends on. The default is nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VariantDimensions {
    /// The selectors of its values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub selectors: Vec<TargetClusterSelector>,
    /// The clusterValues that its values use.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<ClusterValue>,
    /// It reads the version of Kubernetes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kubernetes_version: bool,
}

/// The bundle of the clusters that have one input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BundleVariant {
    /// What the chart was rendered for.
    pub input: VariantInput,
    /// The bundle's name.
    #[schemars(pattern(BUNDLE_NAME_PATTERN))]
    pub name: String,
    /// The bundle has hooks that run on a deletion.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_delete_hooks: bool,
}

/// All that a chart sees of one cluster.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VariantInput {
    /// The positions of the selectors that match it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub selectors: Vec<usize>,
    /// Its text for each of the clusterValues that it has.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, String>,
    /// Its minor version and its distribution, like v1.34.0-eks. The bundle serves later minor versions too.
    pub kubernetes_version: Option<String>,
}

impl BundleVariants {
    /// The most inputs that a chart is rendered for.
    pub const MAX: usize = 50;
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

    /// The name of each of its bundles, once.
    pub fn names(&self) -> BTreeSet<&str> {
        let variants = self.variants.iter().flat_map(|variants| &variants.bundles);
        variants.map(|variant| &*variant.name).chain([&*self.name]).collect()
    }

    /// The reference for a work that gets the variant with this name.
    #[must_use]
    pub fn to_variant(&self, name: &str) -> Self {
        let mut variants = self.variants.iter().flat_map(|variants| &variants.bundles);
        let variant = variants.find(|variant| variant.name == name);
        let has_delete_hooks = variant.map_or(self.has_delete_hooks, |variant| variant.has_delete_hooks);
        Self { name: name.to_owned(), has_delete_hooks, ..Self::default() }
    }

    /// Marks a revision Secret, so that the collector of bundles need not read it.
    pub fn mark_as_needed_by(&self, metadata: &mut ObjectMeta) {
        metadata.labels.get_or_insert_default().insert(BUNDLE_LABEL.to_owned(), self.name.clone());
        if self.variants.is_some() {
            let names = Vec::from_iter(self.names()).join(",");
            metadata.annotations.get_or_insert_default().insert(VARIANTS_ANNOTATION.to_owned(), names);
        }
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
