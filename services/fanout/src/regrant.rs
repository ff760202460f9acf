//! Keeps the grant in a team's works up to date. No pause, gate or broken placement may hold back a withdrawal, so
//! this is no part of the rollout.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use windrose_api::work::Grant;
use windrose_controller::Key;
use windrose_hub_cache::Work;

use crate::direct::by_slot;
use crate::reconcile::Reconciler;
use crate::render;

struct Outdated {
    key: Key,
    work: Arc<Work>,
    grant: Arc<Grant>,
}

impl Reconciler {
    /// A write that finds the work changed is left to the reconcile which that change brings.
    pub(crate) async fn regrant(&self, set: &Key) -> Result<()> {
        let (planned, stored) =
            self.outdated_grants(set).into_iter().partition(|found| found.work.is_planned);
        for (slot, works) in by_slot(set, planned, |found: &Outdated| &found.key.namespace) {
            let edited = self.edit_plan(&slot, |editor| {
                for Outdated { key, work, grant } in &works {
                    if editor
                        .get(&key.namespace)
                        .is_some_and(|entry| entry.order.generation == work.generation)
                    {
                        editor.set_grant(&key.namespace, grant);
                    }
                }
            });
            edited.await.context("changing a team's grant in the plan")?;
        }
        let failure = Mutex::new(Ok(()));
        let patch = async |Outdated { key, work, grant }| {
            if let Err(error) = self.writer.works.patch(&key, &render::regrant(&work, &grant)).await {
                *failure.lock() = Err(error).with_context(|| format!("changing the grant in the work {key}"));
            }
        };
        self.writer.for_each(stored, &patch).await;
        failure.into_inner()
    }

    /// A work on a cluster that is no longer bound to the team keeps its grant, which it needs to remove its objects.
    fn outdated_grants(&self, set: &Key) -> Vec<Outdated> {
        let cache = self.cache.lock();
        let mut grantor = cache.grantor(&set.namespace);
        let outdated = |(key, work): (&Key, &Arc<Work>)| {
            let digest = work.grant.as_deref().filter(|_| !work.terminating)?;
            let grant =
                grantor.on(cache.cluster(&key.namespace)?).filter(|grant| grant.digest() != digest)?;
            Some(Outdated { key: key.clone(), work: work.clone(), grant })
        };
        cache.works.of_set(set).filter_map(outdated).collect()
    }
}
