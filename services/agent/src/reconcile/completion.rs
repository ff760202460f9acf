//! Works whose condition rules say when a manifest is `Complete`, after which it is not written again.

use std::collections::HashSet;

use super::apply::ApplyContext;
use super::task::ApplyTask;
use crate::applied_manifests::AppliedManifests;
use crate::status::{ApplyState, ManifestResult};

const WORK_COMPLETE: &str =
    "the work is Complete, so this is not applied until its finished manifests are replaced";
const OBJECT_FINISHED: &str =
    "it has finished, so this change is not applied; give it a new name to run it again";
const NOT_REMOVED: &str = "it has finished, so nothing leaves the work until it is replaced";

/// Which of a work's manifests are `Complete` by their condition rules.
#[derive(Default)]
pub(super) struct Completion {
    /// The positions of the manifests that had finished when the reconcile began.
    pub(super) finished: HashSet<usize>,
    /// The whole work has finished.
    pub(super) is_complete: bool,
}

impl ApplyContext<'_> {
    pub(super) async fn find_completion(&mut self) -> Completion {
        let mut finished = HashSet::new();
        let mut has_unfinished = false;
        for position in 0..self.resolved.len() {
            match self.has_finished(position).await {
                Some(true) => drop(finished.insert(position)),
                Some(false) => has_unfinished = true,
                None => {}
            }
        }
        let is_complete = self.previous.is_complete() && !finished.is_empty() && !has_unfinished;
        Completion { finished, is_complete }
    }

    /// Whether the manifest is `Complete`. `None` if no condition rule says.
    pub(super) async fn has_finished(&mut self, position: usize) -> Option<bool> {
        let target = self.resolved[position].target.as_ref().ok().filter(|_| self.can_complete)?;
        let task = self.task(position, target);
        let id = target.id();
        let object_state = self.work_state.objects.get_mut(&id).filter(|_| task.can_complete())?;
        let recorded =
            self.applied_work.inventory.get(&id).map(|entry| &entry.uid).filter(|uid| !uid.is_empty());
        // An object that this work has never applied has not completed for it.
        if recorded.is_none() && object_state.observation.is_complete() != Some(true) {
            return None;
        }
        object_state.observe(self.reconciler, &task).await;
        object_state.observation.is_complete()
    }

    /// For an object that is no longer written: applied if this is the manifest that it last got, and failed otherwise.
    pub(super) fn applied_when_finished(
        &self,
        task: &ApplyTask<'_>,
        is_synced: bool,
        has_finished: bool,
    ) -> ApplyState {
        let applied_manifests = self.applied_work.applied_manifests.as_ref();
        let was_applied = task.is_reported_applied
            || is_synced
            || applied_manifests.map_or(!self.completion.is_complete, |applied_manifests| {
                applied_manifests.contains(task.manifest)
            });
        match (was_applied, has_finished) {
            (false, false) => ApplyState::Failed(WORK_COMPLETE.to_owned()),
            (false, true) => ApplyState::Failed(OBJECT_FINISHED.to_owned()),
            (true, _) => ApplyState::Yes,
        }
    }

    /// The manifest that each object has last got, after this reconcile. A complete work prunes nothing, and a manifest
    /// that has left it has no status of its own, so the finished manifests report that failure.
    pub(super) fn update_applied_manifests(&mut self) -> AppliedManifests {
        let mut applied_manifests = self.applied_work.applied_manifests.clone().unwrap_or_default();
        if !self.completion.is_complete {
            applied_manifests.retain(&self.spec.manifests);
        }
        for (position, _) in self.results.iter().filter(|(_, result)| is_applied(result)) {
            applied_manifests.add(&self.spec.manifests[*position]);
        }
        if applied_manifests.has_objects_outside(&self.spec.manifests)
            && !self.previous.is_applied(self.work.generation)
            && self.results.values().all(is_applied)
        {
            for position in &self.completion.finished {
                if let Some(Some(result)) = self.results.get_mut(position) {
                    result.applied = ApplyState::Failed(NOT_REMOVED.to_owned());
                }
            }
        }
        applied_manifests
    }
}

fn is_applied(result: &Option<ManifestResult>) -> bool {
    result.as_ref().is_some_and(|result| result.applied == ApplyState::Yes)
}
