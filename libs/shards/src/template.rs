//! A revision that a plan shard names, and the work spec that it gives each cluster.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use windrose_api::work::FieldError;
use windrose_bundle::BundleContents;
use windrose_hub_cache::OnDelete;
use windrose_render::{
    BundleForm, OpenBundle, RenderedWork, Renderer, Revision, bundled_spec, content_hash, expand,
};

use crate::{PlanEntry, Shard, ShardContent, StoredShard};

/// The content of a revision Secret. Its renderer is compiled on first use.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RevisionTemplate {
    revision: Arc<Revision>,
    #[serde(skip)]
    renderer: OnceLock<Result<Renderer, String>>,
    #[serde(skip)]
    has_health_rule: OnceLock<bool>,
    #[serde(skip)]
    bundle_name: OnceLock<Option<String>>,
    /// The contents of its bundles by name, once an agent that knows no bundles needs them.
    #[serde(skip)]
    contents: Mutex<HashMap<String, BundleContents>>,
}

impl ShardContent for RevisionTemplate {
    const KIND: &'static str = "revision";

    fn from_shard(shard: Shard) -> Option<Arc<StoredShard<Self>>> {
        if let Shard::Revision(_, _, stored) = shard { Some(stored) } else { None }
    }
}

impl RevisionTemplate {
    pub(crate) fn new(revision: Arc<Revision>) -> Self {
        let (renderer, has_health_rule, bundle_name, contents) = Default::default();
        Self { revision, renderer, has_health_rule, bundle_name, contents }
    }

    /// The name of the bundle of the entry's work, if it has one.
    pub(crate) fn bundle_name<'a>(&'a self, entry: &'a PlanEntry) -> Option<&'a str> {
        let only =
            || self.bundle_name.get_or_init(|| self.revision.bundle().map(|bundle| bundle.name)).as_deref();
        entry.rendered.as_ref().and_then(|rendered| rendered.variant()).or_else(only)
    }

    /// Until this is called, a work that should have the bundle's manifests inline only names the bundle.
    pub fn set_contents(&self, bundle: OpenBundle) {
        self.contents.lock().insert(bundle.name, bundle.contents);
    }

    pub(crate) fn has_contents(&self, bundle: &str) -> bool {
        self.contents.lock().contains_key(bundle)
    }

    pub fn has_health_rule(&self) -> bool {
        *self.has_health_rule.get_or_init(|| windrose_hub_cache::has_health_rule(&self.revision.template))
    }

    /// Renders the spec of the entry's work. Fails if the result differs from what fan-out has planned.
    pub fn spec(&self, entry: &PlanEntry) -> Result<Arc<RawValue>, String> {
        let on_delete =
            entry.assignment.released.then_some(OnDelete::KeepWorkloads).or(entry.assignment.on_delete);
        let mut spec = match &entry.rendered {
            None if on_delete.is_none() && entry.assignment.grant.is_none() => {
                return Ok(self.revision.template.clone());
            }
            None => serde_json::from_str(self.revision.template.get()).map_err(|error| error.to_string())?,
            Some(rendered) if rendered.bundle.is_some() => self.spec_with_bundle(rendered)?,
            Some(rendered) => self.renderer()?.render(&rendered.inputs)?,
        };
        let secrets = entry.rendered.as_ref().and_then(|rendered| rendered.secrets.as_ref());
        let hash = || {
            let hash = content_hash(spec.clone());
            secrets.map(|secrets| secrets.content_hash(&hash)).unwrap_or(hash)
        };
        // The hash of a work with a bundle covers the bundle's key, which is not read here.
        if self.bundle_name(entry).is_none() && *hash() != **entry.content_hash() {
            return Err(format!(
                "revision {} does not render to the planned spec",
                entry.assignment.revision
            ));
        }
        if let Some(secrets) = secrets {
            secrets.write_into(
                &mut spec,
                entry.secrets.as_ref().ok_or("the plan shard lacks the work's Secrets")?,
            );
        }
        if let (Some(on_delete), Value::Object(fields)) = (on_delete, &mut spec) {
            fields.insert("deleteOption".to_owned(), on_delete.delete_option());
        }
        if let Some(grant) = &entry.assignment.grant {
            grant.write_into(&mut spec);
        }
        to_raw_value(&spec).map(Arc::from).map_err(|error| error.to_string())
    }

    fn spec_with_bundle(&self, rendered: &RenderedWork) -> Result<Value, String> {
        let spec = bundled_spec(&self.revision, rendered)?;
        let name = spec["bundle"]["name"].as_str().filter(|_| rendered.bundle == Some(BundleForm::Inline));
        match name.and_then(|name| self.contents.lock().get(name).cloned()) {
            Some(contents) => expand(&spec, Some(contents), None)?
                .parse()
                .map_err(|_| "the bundle cannot be read".to_owned()),
            None => Ok(spec),
        }
    }

    fn renderer(&self) -> Result<&Renderer, String> {
        let compile = || {
            Renderer::new(&self.revision)
                .map_err(|FieldError { field, problem }| format!("{field}: {problem}"))
        };
        self.renderer.get_or_init(compile).as_ref().map_err(String::clone)
    }
}
