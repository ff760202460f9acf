//! Works whose condition rules say when a manifest is `Complete`, after which it is not written again.

use std::collections::HashSet;

use super::apply::Pass;
use super::task::Order;
use crate::given::Given;
use crate::status::{Applied, Finding};

const WITHHELD: &str =
    "the work is Complete, so this is not applied until its finished manifests are replaced";
const FINISHED: &str = "it has finished, so this change is not applied; give it a new name to run it again";
const NOT_REMOVED: &str = "it has finished, so nothing leaves the work until it is replaced";

/// Which of a work's manifests are `Complete` by their condition rules.
#[derive(Default)]
pub(super) struct Completion {
    /// The positions of the manifests that had finished when the reconcile began.
    pub(super) finished: HashSet<usize>,
    /// The whole work has finished.
    pub(super) is_complete: bool,
}

impl Pass<'_> {
    pub(super) async fn find_completion(&mut self) -> Completion {
        let mut finished = HashSet::new();
        let mut has_unfinished = false;
        for position in 0..self.placed.len() {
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
        let target = self.placed[position].target.as_ref().ok().filter(|_| self.can_complete)?;
        let task = self.order(position, target);
        let id = target.id();
        let object_state = self.memory.slots.get_mut(&id).filter(|_| task.can_complete())?;
        let recorded = self.record.inventory.get(&id).map(|entry| &entry.uid).filter(|uid| !uid.is_empty());
        // An object that this work has never applied has not completed for it.
        if recorded.is_none() && object_state.observation.is_complete() != Some(true) {
            return None;
        }
        object_state.observe(self.agent, &task).await;
        object_state.observation.is_complete()
    }

    /// For an object that is no longer written: applied if this is the manifest that it last got, and failed otherwise.
    pub(super) fn frozen_verdict(&self, task: &Order<'_>, is_synced: bool, has_finished: bool) -> Applied {
        let applied_manifests = self.record.applied_manifests.as_ref();
        let was_applied = task.reported
            || is_synced
            || applied_manifests.map_or(!self.completion.is_complete, |applied_manifests| {
                applied_manifests.has(task.manifest)
            });
        match (was_applied, has_finished) {
            (false, false) => Applied::Failed(WITHHELD.to_owned()),
            (false, true) => Applied::Failed(FINISHED.to_owned()),
            (true, _) => Applied::Yes,
        }
    }

    /// The manifest that each object has last got, after this reconcile. A complete work prunes nothing, and a manifest
    /// that has left it has no status of its own, so the finished manifests report that failure.
    pub(super) fn settle_given(&mut self) -> Given {
        let mut applied_manifests = self.record.applied_manifests.clone().unwrap_or_default();
        if !self.completion.is_complete {
            applied_manifests.keep_only(&self.spec.manifests);
        }
        for (position, _) in self.findings.iter().filter(|(_, result)| is_applied(result)) {
            applied_manifests.add(&self.spec.manifests[*position]);
        }
        if applied_manifests.exceeds(&self.spec.manifests)
            && !self.previous.is_applied(self.work.generation)
            && self.findings.values().all(is_applied)
        {
            for position in &self.completion.finished {
                if let Some(Some(result)) = self.findings.get_mut(position) {
                    result.applied = Applied::Failed(NOT_REMOVED.to_owned());
                }
            }
        }
        applied_manifests
    }
}

fn is_applied(result: &Option<Finding>) -> bool {
    result.as_ref().is_some_and(|result| result.applied == Applied::Yes)
}
