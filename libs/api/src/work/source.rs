//! Where a replica set's manifests come from, if the hub fetches them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::HelmSettings;
use super::bundle::BUNDLE_NAME_PATTERN;

/// On a replica set that has a source: a new value makes the hub fetch at once.
pub const REFRESH_ANNOTATION: &str = "windrose.dev/refresh";
/// On a replica set: a new value makes the hub fetch for all that have its namespace and its `webhookSecretName`.
pub const PUSH_ANNOTATION: &str = "windrose.dev/source-pushed";
/// On a replica set: a value of `status.source.confirmation`, which lets that version roll out.
pub const CONFIRMATION_ANNOTATION: &str = "windrose.dev/source-confirmed";
/// On a replica set: the last version that was written into its template. Unlike a status, it survives a backup.
pub const DELIVERY_ANNOTATION: &str = "windrose.dev/source-delivery";

pub(super) const OBJECT_NAME_PATTERN: &str = "^[a-z0-9][-.a-z0-9]*$";
const NO_CREDENTIALS_RULE: &str = "!self.url.matches('^((https?|oci)://[^/]*|[a-z+]+://[^/]*:[^/]*)@')";
const NO_CREDENTIALS_MESSAGE: &str =
    "url must hold no credentials; put them in a Secret, and give secretName";

/// What the hub fetches and renders. It stores the result as a bundle, and names that in manifestWorkTemplate.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "[has(self.git), has(self.oci), has(self.helmRepository), has(self.upload)].exists_one(given, given)",
        "message": "give one of git, oci, helmRepository and upload"
    },
    {
        "rule": "!has(self.publicKeys) || size(self.publicKeys) == 0 || has(self.git) || has(self.oci)",
        "message": "only git and oci have signatures for publicKeys to verify"
    },
    {
        "rule": "!has(self.publicKeys) || self.publicKeys.all(key, !key.contains('PRIVATE KEY'))",
        "message": "publicKeys must have no private key"
    },
]))]
pub struct Source {
    /// A folder in a Git repository.
    pub git: Option<GitSource>,
    /// A chart or an artifact in an OCI registry.
    pub oci: Option<OciSource>,
    /// A chart in a Helm repository.
    pub helm_repository: Option<HelmRepositorySource>,
    /// The name of a local chart that `windrose deploy` has stored on the hub.
    #[schemars(pattern(BUNDLE_NAME_PATTERN))]
    pub upload: Option<String>,
    /// How a chart is rendered.
    pub helm: Option<HelmSettings>,
    /// The namespace of the objects that name none, and of a Helm release. Absent means the replica set's.
    #[schemars(pattern("^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"))]
    pub target_namespace: Option<String>,
    /// How often to look for a new version. Absent means 60.
    #[schemars(range(min = 5, max = 86_400))]
    pub interval_seconds: Option<u32>,
    /// A Secret in this namespace whose key token lets the webhook /webhooks/NAMESPACE/SECRET ask for a fetch.
    #[schemars(pattern(OBJECT_NAME_PATTERN), length(max = 253))]
    pub webhook_secret_name: Option<String>,
    /// If there are any, one of them must have signed the version: SSH or GPG keys for git, and cosign's for oci.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 50), inner(length(max = 65_536)))]
    pub public_keys: Vec<String>,
    /// Passes on fields that Kubernetes 1.34 does not have, where they would be refused as misspelt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_unknown_fields: bool,
}

/// A folder of manifests, a Kustomization or a chart, at one commit.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.ref) || !has(self.version)", "message": "give ref or version, and not both"},
    {"rule": NO_CREDENTIALS_RULE, "message": NO_CREDENTIALS_MESSAGE},
]))]
pub struct GitSource {
    /// Like https://example.com/shop.git, ssh://git@example.com/shop.git or git@example.com:shop.git.
    #[schemars(length(min = 1, max = 1024))]
    pub url: String,
    /// A branch, a tag or a whole commit hash. With neither this nor version, it is the default branch.
    #[schemars(length(min = 1, max = 200))]
    pub r#ref: Option<String>,
    /// A range of semantic versions, such as ~1.4. The tag with the highest version in it is used.
    #[schemars(length(min = 1, max = 200))]
    pub version: Option<String>,
    /// The folder or the file in the repository. Absent means all of it.
    #[schemars(length(max = 1024))]
    pub path: Option<String>,
    /// A Secret in this namespace with username and password, ca.crt, or identity and known_hosts.
    #[schemars(pattern(OBJECT_NAME_PATTERN), length(max = 253))]
    pub secret_name: Option<String>,
}

/// A chart, or an artifact that has manifests or a Kustomization.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": NO_CREDENTIALS_RULE, "message": NO_CREDENTIALS_MESSAGE}]))]
pub struct OciSource {
    /// Like oci://example.com/charts/shop. It may end in :TAG or @DIGEST.
    #[schemars(length(min = 1, max = 1024))]
    pub url: String,
    /// A range of semantic versions, for a URL with no tag. With neither, it is the tag latest or, if there is none, the
    /// highest version at the first fetch.
    #[schemars(length(min = 1, max = 200))]
    pub version: Option<String>,
    /// The folder or the file in the artifact. Absent means all of it.
    #[schemars(length(max = 1024))]
    pub path: Option<String>,
    /// A Secret in this namespace with username and password, .dockerconfigjson, or ca.crt.
    #[schemars(pattern(OBJECT_NAME_PATTERN), length(max = 253))]
    pub secret_name: Option<String>,
    /// The registry has no TLS. It must then be in a network that the hub's administrator has allowed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub plain_http: bool,
}

/// A chart in a repository that has an index.yaml.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": NO_CREDENTIALS_RULE, "message": NO_CREDENTIALS_MESSAGE}]))]
pub struct HelmRepositorySource {
    /// Like https://charts.example.com.
    #[schemars(length(min = 1, max = 1024))]
    pub url: String,
    /// The chart's name.
    #[schemars(length(min = 1, max = 250))]
    pub chart: String,
    /// A version or a range, such as ~1.4. Absent means the highest version at the first fetch.
    #[schemars(length(min = 1, max = 200))]
    pub version: Option<String>,
    /// A Secret in this namespace with username and password, or ca.crt.
    #[schemars(pattern(OBJECT_NAME_PATTERN), length(max = 253))]
    pub secret_name: Option<String>,
}

impl Source {
    /// As in `status.source.observedSource`.
    pub fn hash(&self) -> String {
        crate::hash::of_json(serde_json::json!(self))
    }

    /// `None` for an upload.
    pub fn url(&self) -> Option<&str> {
        let git = self.git.as_ref().map(|git| &*git.url);
        let oci = self.oci.as_ref().map(|oci| &*oci.url);
        git.or(oci).or(self.helm_repository.as_ref().map(|repository| &*repository.url))
    }

    /// The bundles that hold its uploaded chart and its encrypted values.
    pub fn bundle_names(&self) -> impl Iterator<Item = &str> {
        let layers = self.helm.iter().flat_map(|helm| &helm.values);
        layers.filter_map(|layer| layer.encrypted.as_deref()).chain(self.upload.as_deref())
    }
}

/// The hex digits of a commit's hash or a digest, also in a version such as `1.2.3@sha256:DIGITS`.
pub fn digits_of(version: &str) -> &str {
    version.rsplit(['@', ':']).next().unwrap_or(version)
}

/// The bundle in which a source keeps the credentials that its chart has generated. `delivery` is the value of
/// [`DELIVERY_ANNOTATION`].
pub fn credentials_bundle(delivery: &str) -> Option<String> {
    delivery.parse::<serde_json::Value>().ok()?["credentials"].as_str().map(str::to_owned)
}

/// The outcome of the last fetch.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceStatus {
    /// The generation that this is about.
    pub observed_generation: i64,
    /// A hash of the spec.source that this is about.
    pub observed_source: Option<String>,
    /// The value of the annotation windrose.dev/refresh that has been acted on.
    pub observed_refresh: Option<String>,
    /// Unless this is Ready, the template stays as it is.
    pub phase: SourcePhase,
    /// What the source points to, like main@COMMIT or 1.2.3@DIGEST. Absent if that is not known.
    pub latest: Option<String>,
    /// With NeedsConfirmation: the value to give the annotation windrose.dev/source-confirmed. It stands for the very
    /// files and values that were rendered.
    pub confirmation: Option<String>,
    /// Why the phase is not Ready, or else any warnings.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SourcePhase {
    #[default]
    Ready,
    Failed,
    NeedsConfirmation,
    /// The latest version was rolled out, and then undone.
    Undone,
}
