//! One revision, fitted to each cluster of a fleet.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::split::divide;
use crate::{Facts, Inputs, Tailor, content_hash};

/// Why a cluster can get no work from a replica set.
pub const UNBOUND: &str = "it is in no cluster set bound to this namespace";

/// One cluster's work in brief. The work itself is rendered again when it is written. Plans store it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    pub inputs: Inputs,
    /// The [`content_hash`] of the work's spec.
    pub content: Arc<str>,
}

/// A fit, or why there can be no work.
type Outcome = Result<Arc<Fit>, Arc<str>>;

#[derive(Debug, Default)]
pub struct Fitting {
    by_cluster: HashMap<Arc<str>, Outcome>,
    by_inputs: HashMap<Inputs, Outcome>,
}

impl Fitting {
    /// A cluster that was left out counts as one that the set may not use.
    pub fn of(&self, cluster: &str) -> Result<&Arc<Fit>, &str> {
        let outcome = self.by_cluster.get(cluster).ok_or(UNBOUND)?;
        outcome.as_ref().map_err(|why| &**why)
    }
}

impl Tailor {
    /// Renders once for each distinct [`Inputs`] that `earlier`, a result of this tailor, does not have.
    /// `set` names the replica set, and breaks ties between clusters.
    ///
    /// A cluster that can get no work gets no replicas either, so the others run the whole total.
    pub fn fit(&self, set: &str, clusters: &[(Arc<str>, Arc<Facts>)], earlier: &Fitting) -> Fitting {
        let Fitting { mut by_cluster, mut by_inputs } = Fitting::default();
        let mut outcome_of = |inputs: Inputs| {
            let outcome = by_inputs.entry(inputs).or_insert_with_key(|inputs| {
                earlier.by_inputs.get(inputs).cloned().unwrap_or_else(|| {
                    let content = content_hash(self.render(inputs)?).into();
                    Ok(Arc::new(Fit { inputs: inputs.clone(), content }))
                })
            });
            outcome.clone()
        };
        let mut sharing = Vec::new();
        let mut weights = Vec::new();
        for (name, facts) in clusters {
            let weight = self.split.as_ref().map(|split| split.weight(name, facts));
            match (outcome_of(self.inputs(name, facts, 0)), weight) {
                (Ok(fit), Some(Ok(weight))) => {
                    weights.push((&**name, weight));
                    sharing.push((name, fit));
                }
                (Ok(_), Some(Err(why))) => _ = by_cluster.insert(name.clone(), Err(why.into())),
                (outcome, _) => _ = by_cluster.insert(name.clone(), outcome),
            }
        }
        let total = self.split.as_ref().map_or(0, |split| split.total);
        // Scaling everything to nothing is not what a mistake in the weights should do.
        let has_no_taker = total > 0 && weights.iter().all(|&(_, weight)| weight == 0);
        for ((name, fit), share) in sharing.into_iter().zip(divide(total, &weights, set)) {
            let outcome = match has_no_taker {
                true => Err("replicaSplit: no selected cluster has a weight above 0".into()),
                false => outcome_of(fit.inputs.with_share(share)),
            };
            by_cluster.insert(name.clone(), outcome);
        }
        Fitting { by_cluster, by_inputs }
    }
}
