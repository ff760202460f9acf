//! What a bundle holds.

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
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
    /// Secret values that a chart has put into other objects than Secrets. Whatever shows the objects masks these.
    #[serde(default, rename = "secretTexts", skip_serializing_if = "Vec::is_empty")]
    pub secret_texts: Vec<String>,
}

impl BundleContents {
    pub fn new(manifests: Vec<Box<RawValue>>, hooks: Vec<Box<RawValue>>) -> Self {
        Self { manifests, hooks, secret_texts: Vec::new() }
    }

    /// The objects of a work's spec or a template that names no bundle.
    pub fn of_inline(spec: &Value) -> serde_json::Result<Self> {
        let [manifests, hooks] = [&spec["workload"]["manifests"], &spec["lifecycle"]["hooks"]]
            .map(|list| list.as_array().into_iter().flatten().map(to_raw_value).collect::<Result<_, _>>());
        Ok(Self::new(manifests?, hooks?))
    }

    /// A bundle that stores a text for the hub itself. That goes into a Secret, which nothing ever shows.
    pub fn of_text(text: &str) -> Self {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "stringData": {"text": text}});
        Self::new(to_raw_value(&secret).into_iter().collect(), Vec::new())
    }

    /// What [`Self::of_text`] was given.
    pub fn text(&self) -> Option<String> {
        let secret: Value = self.manifests.first()?.get().parse().ok()?;
        secret["stringData"]["text"].as_str().map(str::to_owned)
    }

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
