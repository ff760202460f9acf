//! Removes the objects that have left a work, once nothing that is still in it may need them.

use std::collections::HashSet;

use windrose_api::condition::Condition;
use windrose_api::work::{PRUNE_PENDING, WORK_RESTORED};

use super::WorkKey;
use super::apply::ApplyContext;
use super::removal_policy::RemovalPolicy;
use super::remove::RemovalParams;
use crate::applied_work::Inventory;
use crate::cluster::TargetObject;
use crate::status::{ApplyState, ManifestResult};

const NOT_PRUNED: &str = "ObjectsNotPruned";
/// The most objects that the condition names.
const MAX_NAMED: usize = 5;

impl ApplyContext<'_> {
    /// Returns the condition that says what is left to prune, and what that waits for.
    pub(super) async fn prune(&mut self, inventory: &mut Inventory) -> Option<Condition> {
        let removed_ids: Vec<_> =
            inventory.keys().filter(|id| !self.work_state.objects.contains_key(id)).cloned().collect();
        let spec = self.spec;
        let is_rollback = self.work.is_rollback();
        let wait_reason = self.prune_wait_reason();
        let current: HashSet<_> = self.observed_uids.iter().filter_map(|(_, uid)| uid.as_deref()).collect();
        let unresolved: Vec<_> = spec
            .manifests
            .iter()
            .zip(self.resolved)
            .filter(|(_, resolved)| resolved.target.is_err())
            .collect();
        let policy = |target: &TargetObject, uid: &str| {
            let id = target.id();
            let may_be_meant =
                unresolved.iter().any(|(manifest, _)| manifest.identity.may_refer_to(&id, &target.kind.name));
            match RemovalPolicy::from_spec(spec, target) {
                // Some kinds are served in two groups, and this is one object under its other name.
                _ if current.contains(uid) => RemovalPolicy::Forget,
                // Released at once, since an agent that knows no grants would delete it by its owner reference.
                _ if spec.check_grant(&id, &target.kind.name).is_err() => RemovalPolicy::Orphan,
                _ if may_be_meant => RemovalPolicy::Keep,
                policy if policy.deletes() && wait_reason.is_some() => RemovalPolicy::Keep,
                // A rollback restores an old spec, whose `allowDataLoss` was about another change.
                RemovalPolicy::Delete if !is_rollback && spec.allows_loss_of(&id, &target.kind.name) => {
                    RemovalPolicy::DeleteWithData
                }
                policy => policy,
            }
        };
        let key = WorkKey::Work(self.work.name.clone());
        let by_waves = self.work.runs_hooks(spec);
        let removal =
            RemovalParams { key: &key, owner: &self.applied_work.owner, policy, is_last: false, by_waves };
        let progress =
            self.reconciler.remove(&removal, removed_ids, inventory, self.work_state, self.requeue).await;
        self.counts.removed = progress.removed;
        let (reason, message) = match wait_reason.filter(|_| !progress.kept.is_empty()) {
            Some(until) => {
                let reason =
                    if self.applied_work.is_restored(self.work) { WORK_RESTORED } else { NOT_PRUNED };
                (reason, format!("{} not pruned until {until}", list_with_verb(&progress.kept)))
            }
            None => (NOT_PRUNED, progress.wait_reason?),
        };
        Some(Condition::new(PRUNE_PENDING, true, reason, message))
    }

    /// What pruning waits for. An app's old pods need their old ConfigMap until the new ones run.
    fn prune_wait_reason(&self) -> Option<&'static str> {
        if self.spec.force_prune {
            None
        } else if self.applied_work.is_restored(self.work) {
            Some("the work, which was restored from a backup, is changed")
        } else if self.work.app().is_some() {
            (!self.all_results(ManifestResult::is_ready)).then_some("the app is healthy")
        } else {
            (!self.all_results(|result| result.applied == ApplyState::Yes))
                .then_some("every manifest is applied")
        }
    }
}

/// Like `a is`, or `a, b and 3 more are`.
fn list_with_verb(objects: &[impl ToString]) -> String {
    let named = objects.iter().take(MAX_NAMED).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match objects.len() {
        1 => format!("{named} is"),
        ..=MAX_NAMED => format!("{named} are"),
        count => format!("{named} and {} more are", count - MAX_NAMED),
    }
}
