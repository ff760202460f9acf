//! Removes the objects that have left a work, once nothing that is still in it may need them.

use std::collections::HashSet;

use windrose_api::condition::Condition;
use windrose_api::work::{PRUNE_PENDING, WORK_RESTORED};

use super::Subject;
use super::apply::Pass;
use super::removal_policy::Fate;
use super::remove::Removal;
use crate::cluster::Target;
use crate::record::Entries;
use crate::status::{Applied, Finding};

const NOT_PRUNED: &str = "ObjectsNotPruned";
/// The most objects that the condition names.
const MAX_NAMED: usize = 5;

impl Pass<'_> {
    /// Returns the condition that says what is left to prune, and what that waits for.
    pub(super) async fn prune(&mut self, inventory: &mut Entries) -> Option<Condition> {
        let removed_ids: Vec<_> =
            inventory.keys().filter(|id| !self.memory.slots.contains_key(id)).cloned().collect();
        let spec = self.spec;
        let is_rollback = self.work.is_rollback();
        let wait_reason = self.deferral();
        let current: HashSet<_> = self.found.iter().filter_map(|(_, uid)| uid.as_deref()).collect();
        let unresolved: Vec<_> =
            spec.manifests.iter().zip(self.placed).filter(|(_, resolved)| resolved.target.is_err()).collect();
        let policy = |target: &Target, uid: &str| {
            let id = target.id();
            let may_be_meant =
                unresolved.iter().any(|(manifest, _)| manifest.identity.may_mean(&id, &target.kind.name));
            match Fate::under(spec, target) {
                // Some kinds are served in two groups, and this is one object under its other name.
                _ if current.contains(uid) => Fate::Forget,
                _ if may_be_meant => Fate::Keep,
                policy if policy.deletes() && wait_reason.is_some() => Fate::Keep,
                // A rollback restores an old spec, whose `allowDataLoss` was about another change.
                Fate::Delete if !is_rollback && spec.allows_loss_of(&id, &target.kind.name) => {
                    Fate::DeleteWithData
                }
                policy => policy,
            }
        };
        let key = Subject::Work(self.work.name.clone());
        let by_waves = self.work.runs_hooks(spec);
        let removal =
            Removal { subject: &key, owner: &self.record.owner, fate: policy, is_last: false, by_waves };
        let progress = self.agent.remove(&removal, removed_ids, inventory, self.memory, self.alarm).await;
        self.tally.removed = progress.removed;
        let (reason, message) = match wait_reason.filter(|_| !progress.kept.is_empty()) {
            Some(until) => {
                let reason = if self.record.is_restored(self.work) { WORK_RESTORED } else { NOT_PRUNED };
                (reason, format!("{} not pruned until {until}", subject_of(&progress.kept)))
            }
            None => (NOT_PRUNED, progress.obstacle?),
        };
        Some(Condition::new(PRUNE_PENDING, true, reason, message))
    }

    /// What pruning waits for. An app's old pods need their old ConfigMap until the new ones run.
    fn deferral(&self) -> Option<&'static str> {
        if self.spec.force_prune {
            None
        } else if self.record.is_restored(self.work) {
            Some("the work, which was restored from a backup, is changed")
        } else if self.work.app().is_some() {
            (!self.all_findings(Finding::is_ready)).then_some("the app is healthy")
        } else {
            (!self.all_findings(|result| result.applied == Applied::Yes))
                .then_some("every manifest is applied")
        }
    }
}

/// Like `a is`, or `a, b and 3 more are`.
fn subject_of(objects: &[impl ToString]) -> String {
    let named = objects.iter().take(MAX_NAMED).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match objects.len() {
        1 => format!("{named} is"),
        ..=MAX_NAMED => format!("{named} are"),
        count => format!("{named} and {} more are", count - MAX_NAMED),
    }
}
