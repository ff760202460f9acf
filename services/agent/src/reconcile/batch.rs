//! Applies manifests in their order, and creates several objects at a time where the order cannot matter.

use std::collections::HashMap;

use futures::{StreamExt, stream};

use super::apply::ApplyContext;
use super::backoff::RequeueTimer;
use crate::cluster::Kind;
use crate::work::apply_rank;

/// More would only queue in the cluster's API server.
const CONCURRENT_CREATES: usize = 8;

impl ApplyContext<'_> {
    /// Gives each of these manifests its result. `positions` are in the order of [`apply_rank`].
    pub(super) async fn apply_in_order(&mut self, positions: &[usize]) {
        let manifests = &self.spec.manifests;
        let rank = |position: usize| apply_rank(&manifests[position].identity.kind);
        for same_rank in positions.chunk_by(|&a, &b| rank(a) == rank(b)) {
            if same_rank.len() > 1 && !self.can_complete {
                self.create_concurrently(same_rank).await;
            }
            for &position in same_rank {
                let result = self.apply_manifest(position, self.job_run(position)).await;
                self.results.insert(position, result);
            }
        }
    }

    /// Applies the manifests whose objects the inventory lists as yet to be written. That changes nothing in the
    /// AppliedManifestWork, so each can have a copy of it. Their states keep the outcomes for
    /// [`Self::apply_manifest`].
    async fn create_concurrently(&mut self, positions: &[usize]) {
        let new_object = |&position: &usize| {
            let target =
                self.resolved[position].target.as_ref().ok().filter(|target| is_independent(&target.kind))?;
            let is_new = self.applied_work.inventory.get(&target.id())?.uid.is_empty();
            is_new.then(|| (target.id(), self.task(position, target)))
        };
        let tasks: HashMap<_, _> = positions.iter().filter_map(new_object).collect();
        if tasks.len() < 2 {
            return;
        }
        let reconciler = self.reconciler;
        let applied_work = &self.applied_work;
        let creates: Vec<_> = (self.work_state.objects.iter_mut())
            .filter_map(|(id, object_state)| Some((object_state, tasks.get(id)?)))
            .map(|(object_state, task)| async move {
                object_state
                    .apply(reconciler, task, &mut applied_work.clone(), &mut RequeueTimer::default())
                    .await
                    .1
            })
            .collect();
        let effects: Vec<_> = stream::iter(creates).buffer_unordered(CONCURRENT_CREATES).collect().await;
        effects.into_iter().for_each(|effect| self.counts.add(effect));
    }
}

/// Whether no object of the kind needs another of its rank. These kinds are most of a large chart.
fn is_independent(kind: &Kind) -> bool {
    matches!(
        kind.group_kind(),
        ("", "ConfigMap" | "Secret") | ("apiextensions.k8s.io", "CustomResourceDefinition")
    )
}
