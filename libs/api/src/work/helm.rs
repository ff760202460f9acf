//! How the hub renders a source that is a Helm chart.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::TargetClusterSelector;
use super::bundle::BUNDLE_NAME_PATTERN;
use super::source::OBJECT_NAME_PATTERN;

/// What `helm template` is given beside the chart.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HelmSettings {
    /// Absent means the replica set's name.
    #[schemars(pattern(OBJECT_NAME_PATTERN), length(max = 53))]
    pub release_name: Option<String>,
    /// Each takes precedence over those before it. A string in them may have a {{values.NAME}} from clusterValues.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub values: Vec<HelmValues>,
    /// The APIs that the clusters have beside those of Kubernetes, such as monitoring.coreos.com/v1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200), inner(pattern("^[A-Za-z0-9][-./A-Za-z0-9]*$"), length(max = 300)))]
    pub api_versions: Vec<String>,
    /// Credentials for the chart's dependencies. Those of the source itself go only to its own host.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub repositories: Vec<DependencyRepository>,
    /// Ignores values.schema.json, as one that refers to a URL needs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skip_schema_validation: bool,
}

/// Some of a chart's values, for some of the clusters.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.inline), has(self.file), has(self.secret), has(self.configMap), has(self.encrypted)]\
             .exists_one(given, given)",
    "message": "give one of inline, file, secret, configMap and encrypted"
}]))]
pub struct HelmValues {
    /// What errors call these values.
    #[schemars(length(max = 1024))]
    pub name: Option<String>,
    /// The clusters that get them. Absent means all.
    pub cluster_selector: Option<TargetClusterSelector>,
    /// The text of a values file. Whoever may read the replica set can read it. It is no object, since Kubernetes would
    /// drop each null from one, and a null removes the chart's default.
    #[schemars(length(max = 262_144))]
    pub inline: Option<String>,
    /// A file in the source, from the chart's folder or, with a leading slash, from the top.
    #[schemars(length(min = 1, max = 1024))]
    pub file: Option<String>,
    /// A key of a Secret in this namespace.
    pub secret: Option<ValuesReference>,
    /// A key of a ConfigMap in this namespace.
    pub config_map: Option<ValuesReference>,
    /// The name of values that `windrose deploy` has stored on the hub, since they look like credentials.
    #[schemars(pattern(BUNDLE_NAME_PATTERN))]
    pub encrypted: Option<String>,
    /// If given, the text is this one value, such as image.tag. An inline one is read as by `helm --set`.
    #[schemars(length(min = 1, max = 1024))]
    pub target_path: Option<String>,
    /// With targetPath: an inline text is read as by `helm --set-string`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub as_string: bool,
}

/// A key that holds a values file, or one value.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ValuesReference {
    /// The object's name.
    #[schemars(pattern(OBJECT_NAME_PATTERN), length(max = 253))]
    pub name: String,
    /// Absent means values.yaml.
    #[schemars(length(min = 1, max = 253))]
    pub key: Option<String>,
}

/// The credentials for a repository or a registry that a chart's dependencies are in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DependencyRepository {
    /// As in Chart.yaml.
    #[schemars(length(min = 1, max = 1024))]
    pub url: String,
    /// A Secret in this namespace, as for a source.
    #[schemars(pattern(OBJECT_NAME_PATTERN), length(max = 253))]
    pub secret_name: String,
}
