//! Renders one revision for many clusters.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use windrose_api::work::SealedKey;

use crate::split::divide;
use crate::{BundleForm, ClusterFacts, RenderInputs, Renderer, WorkSecrets, content_hash};

/// The error for a cluster that the replica set's namespace may not use.
pub const UNBOUND_MESSAGE: &str = "it is in no cluster set bound to this namespace";

/// The inputs and the hash of one cluster's work. The spec is rendered again when it is written. Plan shards store this
/// type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RenderedWork {
    pub inputs: RenderInputs,
    /// The [`content_hash`] of the work's spec.
    pub content: Arc<str>,
    /// Set if the revision's manifests are in a bundle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bundle: Option<BundleForm>,
    /// Set if the revision refers to Secrets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<WorkSecrets>,
}

/// A cluster's work, or why it cannot be rendered.
pub(crate) type RenderResult = Result<Arc<RenderedWork>, Arc<str>>;

/// The result of rendering one revision for each of its target clusters.
#[derive(Debug, Default)]
pub struct RenderedWorks {
    by_cluster: HashMap<Arc<str>, RenderResult>,
    by_inputs: HashMap<RenderInputs, RenderResult>,
}

impl RenderedWork {
    /// The name of its bundle, if its revision has variants.
    pub fn variant(&self) -> Option<&str> {
        self.inputs.variant.as_deref()
    }

    pub fn sealed_key(&self) -> Option<&SealedKey> {
        let Some(BundleForm::Sealed(key)) = &self.bundle else { return None };
        Some(key)
    }
}

impl RenderedWorks {
    /// A cluster that was not rendered counts as one that the replica set may not use.
    pub fn of(&self, cluster: &str) -> Result<&Arc<RenderedWork>, &str> {
        let outcome = self.by_cluster.get(cluster).ok_or(UNBOUND_MESSAGE)?;
        outcome.as_ref().map_err(|why| &**why)
    }

    pub(crate) fn set(&mut self, cluster: &Arc<str>, outcome: RenderResult) {
        self.by_cluster.insert(cluster.clone(), outcome);
    }
}

impl Renderer {
    /// Renders once for each distinct [`RenderInputs`] that is not in `earlier`, a previous result of this renderer.
    /// `replica_set` is the replica set's name, which breaks ties between clusters.
    ///
    /// A cluster whose work cannot be rendered gets no replicas, so the others run the whole total.
    pub fn render_all(
        &self,
        replica_set: &str,
        clusters: &[(Arc<str>, Arc<ClusterFacts>)],
        earlier: &RenderedWorks,
    ) -> RenderedWorks {
        let RenderedWorks { mut by_cluster, mut by_inputs } = RenderedWorks::default();
        let mut outcome_of = |inputs: RenderInputs| {
            let outcome = by_inputs.entry(inputs).or_insert_with_key(|inputs| {
                earlier.by_inputs.get(inputs).cloned().unwrap_or_else(|| {
                    let content = content_hash(self.render(inputs)?).into();
                    Ok(Arc::new(RenderedWork {
                        inputs: inputs.clone(),
                        content,
                        bundle: None,
                        secrets: None,
                    }))
                })
            });
            outcome.clone()
        };
        let mut sharing = Vec::new();
        let mut weights = Vec::new();
        for (name, facts) in clusters {
            let weight = self.split.as_ref().map(|split| split.weight(name, facts));
            match (self.inputs(name, facts).map_err(Arc::from).and_then(&mut outcome_of), weight) {
                (Ok(work), Some(Ok(weight))) => {
                    weights.push((&**name, weight));
                    sharing.push((name, work));
                }
                (Ok(_), Some(Err(why))) => _ = by_cluster.insert(name.clone(), Err(why.into())),
                (outcome, _) => _ = by_cluster.insert(name.clone(), outcome),
            }
        }
        let total = self.split.as_ref().map_or(0, |split| split.total);
        // A mistake in the weights must not scale every cluster to zero.
        let all_weights_are_zero = total > 0 && weights.iter().all(|&(_, weight)| weight == 0);
        for ((name, work), share) in sharing.into_iter().zip(divide(total, &weights, replica_set)) {
            let outcome = match all_weights_are_zero {
                true => Err("replicaSplit: no selected cluster has a weight above 0".into()),
                false => outcome_of(work.inputs.with_share(share)),
            };
            by_cluster.insert(name.clone(), outcome);
        }
        RenderedWorks { by_cluster, by_inputs }
    }
}
