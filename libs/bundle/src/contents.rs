//! What a bundle holds.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use windrose_api::work::Directives;

/// The two lists of a work's spec that a bundle replaces. Each manifest is kept as text, a fraction of the size of its
/// tree.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BundleContents {
    /// `workload.manifests`.
    pub manifests: Vec<Box<RawValue>>,
    /// `lifecycle.hooks`.
    pub hooks: Vec<Box<RawValue>>,
}

impl BundleContents {
    /// The manifests, and then the hooks.
    pub fn all(&self) -> impl Iterator<Item = &RawValue> {
        self.manifests.iter().chain(&self.hooks).map(AsRef::as_ref)
    }

    /// The size of all objects as JSON.
    pub fn bytes(&self) -> usize {
        self.all().map(|manifest| manifest.get().len()).sum()
    }

    pub fn has_hooks(&self) -> bool {
        self.all().any(|manifest| Directives::of_manifest(&outline(manifest)).hook.is_some())
    }

    /// Puts the [`outline`] of each object into `spec`, in place of the bundle that it names.
    pub fn outline_into(&self, spec: &mut Value) {
        let outlines =
            |list: &[Box<RawValue>]| list.iter().map(|manifest| outline(manifest)).collect::<Value>();
        let Value::Object(fields) = spec else { return };
        fields.remove("bundle");
        fields.insert("workload".to_owned(), json!({"manifests": outlines(&self.manifests)}));
        if let Value::Object(lifecycle) = fields.entry("lifecycle").or_insert_with(|| json!({})) {
            lifecycle.insert("hooks".to_owned(), outlines(&self.hooks));
        }
    }
}

impl PartialEq for BundleContents {
    fn eq(&self, other: &Self) -> bool {
        self.manifests.len() == other.manifests.len()
            && self.all().map(RawValue::get).eq(other.all().map(RawValue::get))
    }
}

/// Leaves out the manifests, which may be Secrets.
impl std::fmt::Debug for BundleContents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} manifests and {} hooks", self.manifests.len(), self.hooks.len())
    }
}

/// What identifies an object and decides whether it may be deleted: its type, its metadata and, for a CRD, the kind
/// that it defines.
pub fn outline(manifest: &RawValue) -> Value {
    #[derive(Default, Serialize, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Head {
        api_version: String,
        kind: String,
        metadata: Map<String, Value>,
    }
    #[derive(Deserialize)]
    struct Definition {
        spec: DefinedKind,
    }
    #[derive(Serialize, Deserialize)]
    struct DefinedKind {
        group: String,
        names: Value,
    }

    let head: Head = serde_json::from_str(manifest.get()).unwrap_or_default();
    let mut outline = json!(head);
    if head.kind == "CustomResourceDefinition"
        && let Ok(Definition { spec }) = serde_json::from_str(manifest.get())
    {
        outline["spec"] = json!(spec);
    }
    outline
}
