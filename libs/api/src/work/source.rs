//! Where a replica set's manifests come from, if the hub fetches them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// On a replica set that has a source: a new value makes the hub fetch at once.
pub const REFRESH_ANNOTATION: &str = "windrose.dev/refresh";
/// On a replica set: a value of `status.source.confirmation`, which lets that commit roll out.
pub const CONFIRMATION_ANNOTATION: &str = "windrose.dev/source-confirmed";
/// On a replica set: the last commit that was written into its template. Unlike a status, it survives a backup.
pub const DELIVERY_ANNOTATION: &str = "windrose.dev/source-delivery";

/// What the hub fetches and renders. It stores the result as a bundle, and names that in manifestWorkTemplate.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    /// A folder in a Git repository.
    pub git: GitSource,
    /// The namespace of the objects that name none. Absent means the replica set's.
    #[schemars(pattern("^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"))]
    pub target_namespace: Option<String>,
    /// How often to look for a new commit. Absent means 60.
    #[schemars(range(min = 5, max = 86_400))]
    pub interval_seconds: Option<u32>,
    /// Passes on fields that Kubernetes 1.34 does not have, where they would be refused as misspelt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_unknown_fields: bool,
}

/// A folder of manifests, or a Kustomization, at one commit.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!has(self.ref) || !has(self.version)", "message": "give ref or version, and not both"},
    {
        "rule": "!self.url.matches('^(https?://[^/]*|[a-z+]+://[^/]*:[^/]*)@')",
        "message": "url must hold no credentials; put them in a Secret, and give secretName"
    },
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
    #[schemars(pattern("^[a-z0-9][-.a-z0-9]*$"), length(max = 253))]
    pub secret_name: Option<String>,
}

/// Whether the text is the whole SHA-1 hash of a commit.
pub fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The outcome of the last fetch.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SourceStatus {
    /// The generation that this is about.
    pub observed_generation: i64,
    /// The value of the annotation windrose.dev/refresh that has been acted on.
    pub observed_refresh: Option<String>,
    /// Unless this is Ready, the template stays as it is.
    pub phase: SourcePhase,
    /// The commit that the source points to. Absent if that is not known.
    pub commit: Option<String>,
    /// With NeedsConfirmation: the value to give the annotation windrose.dev/source-confirmed. It stands for the very
    /// objects that the commit has rendered to.
    pub confirmation: Option<String>,
    /// Why the phase is not Ready, or what was left out of the files.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SourcePhase {
    #[default]
    Ready,
    Failed,
    NeedsConfirmation,
    /// The commit was rolled out, and then undone.
    Undone,
}
