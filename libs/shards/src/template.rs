//! A revision that a plan shard names, and the work spec that it gives each cluster.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use windrose_api::work::FieldError;
use windrose_hub_cache::OnDelete;
use windrose_render::{Renderer, Revision, content_hash};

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
}

impl ShardContent for RevisionTemplate {
    const KIND: &'static str = "revision";

    fn from_shard(shard: Shard) -> Option<Arc<StoredShard<Self>>> {
        if let Shard::Revision(_, _, stored) = shard { Some(stored) } else { None }
    }
}

impl RevisionTemplate {
    pub(crate) fn new(revision: Arc<Revision>) -> Self {
        Self { revision, renderer: OnceLock::new(), has_health_rule: OnceLock::new() }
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
            Some(rendered) => self.renderer()?.render(&rendered.inputs)?,
        };
        if *content_hash(spec.clone()) != **entry.content_hash() {
            return Err(format!(
                "revision {} does not render to the planned spec",
                entry.assignment.revision
            ));
        }
        if let (Some(on_delete), Value::Object(fields)) = (on_delete, &mut spec) {
            fields.insert("deleteOption".to_owned(), on_delete.delete_option());
        }
        if let Some(grant) = &entry.assignment.grant {
            grant.write_into(&mut spec);
        }
        to_raw_value(&spec).map(Arc::from).map_err(|error| error.to_string())
    }

    fn renderer(&self) -> Result<&Renderer, String> {
        let compile = || {
            Renderer::new(&self.revision)
                .map_err(|FieldError { field, problem }| format!("{field}: {problem}"))
        };
        self.renderer.get_or_init(compile).as_ref().map_err(String::clone)
    }
}
