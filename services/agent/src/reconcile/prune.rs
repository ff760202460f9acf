//! Removes the objects that have left a work, once nothing that is still in it may need them.

use std::collections::HashSet;

use super::Subject;
use super::apply::Pass;
use super::disposal::Fate;
use super::remove::Removal;
use crate::cluster::Target;
use crate::record::Entries;
use crate::status::{Applied, Finding};

impl Pass<'_> {
    /// Returns what is left to prune, and what that waits for.
    pub(super) async fn prune(&mut self, entries: &mut Entries) -> Option<String> {
        let left: Vec<_> = entries.keys().filter(|id| !self.memory.slots.contains_key(id)).cloned().collect();
        let spec = self.spec;
        let is_rollback = self.work.is_rollback();
        let deferral = self.deferral();
        let current: HashSet<_> = self.found.iter().filter_map(|(_, uid)| uid.as_deref()).collect();
        let unplaced: Vec<_> =
            spec.manifests.iter().zip(self.placed).filter(|(_, placed)| placed.target.is_err()).collect();
        let fate = |target: &Target, uid: &str| {
            let id = target.id();
            let may_be_meant =
                unplaced.iter().any(|(manifest, _)| manifest.identity.may_mean(&id, &target.kind.name));
            match Fate::under(spec, target) {
                // Some kinds are served in two groups, and this is one object under its other name.
                _ if current.contains(uid) => Fate::Forget,
                _ if may_be_meant => Fate::Keep,
                fate if fate.deletes() && deferral.is_some() => Fate::Keep,
                // Going back restores an old spec, and with it an agreement that was about another change.
                Fate::Delete if !is_rollback && spec.allows_loss_of(&id, &target.kind.name) => {
                    Fate::DeleteWithData
                }
                fate => fate,
            }
        };
        let subject = Subject::Work(self.work.name.clone());
        let by_waves = self.work.runs_hooks(spec);
        let removal =
            Removal { subject: &subject, owner: &self.record.owner, fate, is_last: false, by_waves };
        let progress = self.agent.remove(&removal, left, entries, self.memory, self.alarm).await;
        self.tally.removed = progress.removed;
        let deferred = progress.kept.first().zip(deferral).map(|(first, until)| match progress.kept.len() {
            1 => format!("{first} is not pruned until {until}"),
            count => format!("{first} and {} more are not pruned until {until}", count - 1),
        });
        deferred.or(progress.obstacle)
    }

    /// What pruning waits for. An app's old pods need their old ConfigMap until the new ones run.
    fn deferral(&self) -> Option<&'static str> {
        let all = |test: fn(&Finding) -> bool| {
            self.findings.values().all(|finding| finding.as_ref().is_some_and(test))
        };
        if self.spec.force_prune {
            None
        } else if self.record.is_restored(self.work) {
            Some("the work, which was restored from a backup, is changed")
        } else if self.work.app().is_some() {
            (!all(Finding::is_ready)).then_some("the app is healthy")
        } else {
            (!all(|finding| finding.applied == Applied::Yes)).then_some("every manifest is applied")
        }
    }
}
