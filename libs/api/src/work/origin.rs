//! Where a replica set's revision came from.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// On a replica set: the [`RevisionOrigin`] of its spec, as JSON. Admission writes it.
pub const CHANGE_ANNOTATION: &str = "windrose.dev/change";
/// On a replica set: where its author says that the revision came from.
pub const SOURCE_ANNOTATION: &str = "windrose.dev/source";
/// On a replica set: why its author has made the revision. Deployments use the same annotation.
pub const MESSAGE_ANNOTATION: &str = "kubernetes.io/change-cause";

/// Who has made a revision, from what, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RevisionOrigin {
    /// The user, as the API server has authenticated them.
    pub author: String,
    /// The annotation windrose.dev/source or, without it, the field manager of the write.
    pub source: String,
    /// The annotation kubernetes.io/change-cause.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

impl RevisionOrigin {
    /// The limit on each field. A history of 100 revisions must fit in an annotation.
    pub const MAX_FIELD_BYTES: usize = 256;

    /// Cuts each text at the limit.
    pub fn new(author: &str, source: &str, message: &str) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(Self::MAX_FIELD_BYTES)].to_owned();
        Self { author: cut(author), source: cut(source), message: cut(message) }
    }
}
