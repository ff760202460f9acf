//! A revision that a plan shard names, and the work spec that it gives each cluster.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use windrose_api::work::Fault;
use windrose_render::{Revision, Tailor, content_hash};

use crate::{Content, Entry, OnDelete, Page, Stored};

/// The content of a revision Secret. Its renderer is compiled on first use.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Template {
    revision: Arc<Revision>,
    #[serde(skip)]
    tailor: OnceLock<Result<Tailor, String>>,
    #[serde(skip)]
    has_health_rule: OnceLock<bool>,
}

impl Content for Template {
    const KIND: &'static str = "revision";

    fn from_shard(shard: Page) -> Option<Arc<Stored<Self>>> {
        if let Page::Revision(_, _, stored) = shard { Some(stored) } else { None }
    }
}

impl Template {
    pub(crate) fn new(revision: Arc<Revision>) -> Self {
        Self { revision, tailor: OnceLock::new(), has_health_rule: OnceLock::new() }
    }

    pub fn has_health_rule(&self) -> bool {
        *self.has_health_rule.get_or_init(|| windrose_hub_cache::has_health_rule(&self.revision.template))
    }

    /// Renders the spec of the entry's work. Fails if the result differs from what fan-out has planned.
    pub fn spec(&self, entry: &Entry) -> Result<Arc<RawValue>, String> {
        let on_delete = entry.order.released.then_some(OnDelete::KeepWorkloads).or(entry.order.on_delete);
        let mut spec = match &entry.fit {
            None if on_delete.is_none() && entry.order.grant.is_none() => {
                return Ok(self.revision.template.clone());
            }
            None => serde_json::from_str(self.revision.template.get()).map_err(|error| error.to_string())?,
            Some(rendered) => self.tailor()?.render(&rendered.inputs)?,
        };
        if *content_hash(spec.clone()) != **entry.content() {
            return Err(format!("revision {} does not render to the planned spec", entry.order.revision));
        }
        if let (Some(on_delete), Value::Object(fields)) = (on_delete, &mut spec) {
            fields.insert("deleteOption".to_owned(), on_delete.delete_option());
        }
        if let (Some(grant), Some(Value::Object(executor))) = (&entry.order.grant, spec.get_mut("executor")) {
            executor.insert("grant".to_owned(), json!(grant));
        }
        to_raw_value(&spec).map(Arc::from).map_err(|error| error.to_string())
    }

    fn tailor(&self) -> Result<&Tailor, String> {
        let compile =
            || Tailor::new(&self.revision).map_err(|Fault { field, problem }| format!("{field}: {problem}"));
        self.tailor.get_or_init(compile).as_ref().map_err(String::clone)
    }
}
