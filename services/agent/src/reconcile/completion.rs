//! Works whose condition rules say when a manifest is `Complete`, after which it is not written again.

use std::collections::HashSet;

use super::apply::Pass;
use super::order::Order;
use crate::given::Given;
use crate::status::{Applied, Finding};

const WITHHELD: &str =
    "the work is Complete, so this is not applied until its finished manifests are replaced";
const FINISHED: &str = "it has finished, so this change is not applied; give it a new name to run it again";
const NOT_REMOVED: &str = "it has finished, so nothing leaves the work until it is replaced";

#[derive(Default)]
pub(super) struct Completion {
    /// The positions of the manifests that had run to their end when the reconcile began.
    pub(super) finished: HashSet<usize>,
    /// The whole work has.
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

    /// Whether the manifest has run to its end. `None` if no rule says.
    pub(super) async fn has_finished(&mut self, position: usize) -> Option<bool> {
        let target = self.placed[position].target.as_ref().ok().filter(|_| self.can_complete)?;
        let order = self.order(position, target);
        let id = target.id();
        let slot = self.memory.slots.get_mut(&id).filter(|_| order.can_complete())?;
        let recorded = self.record.entries.get(&id).map(|entry| &entry.uid).filter(|uid| !uid.is_empty());
        // An object that this work has never applied has not completed for it.
        if recorded.is_none() && slot.observation.is_complete() != Some(true) {
            return None;
        }
        slot.observe(self.agent, &order).await;
        slot.observation.is_complete()
    }

    /// Whether a manifest that is no longer written is the one that its object was given.
    pub(super) fn frozen_verdict(&self, order: &Order<'_>, is_settled: bool, has_finished: bool) -> Applied {
        let given = self.record.given.as_ref();
        let was_given = order.reported
            || is_settled
            || given.map_or(!self.completion.is_complete, |given| given.has(order.manifest));
        match (was_given, has_finished) {
            (false, false) => Applied::Failed(WITHHELD.to_owned()),
            (false, true) => Applied::Failed(FINISHED.to_owned()),
            (true, _) => Applied::Yes,
        }
    }

    /// What the objects have been given after this reconcile. A complete work lets go of none, and a manifest
    /// that has left it has no status of its own, so those that keep it fail in its place.
    pub(super) fn settle_given(&mut self) -> Given {
        let mut given = self.record.given.clone().unwrap_or_default();
        if !self.completion.is_complete {
            given.keep_only(&self.spec.manifests);
        }
        for (position, _) in self.findings.iter().filter(|(_, finding)| is_applied(finding)) {
            given.add(&self.spec.manifests[*position]);
        }
        if given.exceeds(&self.spec.manifests)
            && !self.previous.is_applied(self.work.generation)
            && self.findings.values().all(is_applied)
        {
            for position in &self.completion.finished {
                if let Some(Some(finding)) = self.findings.get_mut(position) {
                    finding.applied = Applied::Failed(NOT_REMOVED.to_owned());
                }
            }
        }
        given
    }
}

fn is_applied(finding: &Option<Finding>) -> bool {
    finding.as_ref().is_some_and(|finding| finding.applied == Applied::Yes)
}
