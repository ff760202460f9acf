//! Changes the parts of a split app in one operation.
//!
//! The earlier parts reach a cluster first, and only create missing namespaces and CRDs, which a hook may need. The
//! last part then runs its pre hooks, waits while the others apply their objects, and applies its own. So neither a
//! failed pre hook nor a failed canary elsewhere changes the version that runs.

use std::sync::Arc;

use super::WorkKey;
use super::apply::ApplyContext;
use super::stages::is_prerequisite;
use crate::applied_work::AppliedWork;
use crate::cluster::Result;
use crate::lifecycle::Stage;
use crate::status::{ApplyState, ManifestResult, ObjectPresence};
use crate::work::{Work, WorkSpec};

impl<'a> ApplyContext<'a> {
    /// Whether this is an earlier part, whose last part has not arrived or has pre hooks left to run.
    pub(super) fn awaits_last_part(&self) -> bool {
        let Some(hash) = self.unapplied_part() else { return false };
        let has_run_pre_hooks = |work: &Work, spec: &WorkSpec| {
            let applied_work = self.applied_work_of(work);
            let operation = applied_work.as_ref().and_then(|applied_work| applied_work.operation.as_ref());
            operation.is_some_and(|operation| {
                operation.version == spec.version() && operation.stage > Stage::PreHooks
            })
        };
        !self
            .other_parts()
            .any(|(work, spec)| spec.earlier_parts().contains(hash) && has_run_pre_hooks(&work, &spec))
    }

    /// Like [`ApplyContext::apply_manifest`], but it writes nothing of this version except a missing namespace or CRD.
    pub(super) async fn apply_or_defer(&mut self, position: usize) -> Option<ManifestResult> {
        let resolved = &self.resolved[position];
        let deferred = |presence| Some(ManifestResult::new(&resolved.meta, ApplyState::Deferred, presence));
        let Ok(target) = &resolved.target else {
            // The manifest's kind may come with a CRD that is deferred too.
            self.work_state.unresolved = None;
            return deferred(ObjectPresence::Deferred);
        };
        let content_hash = self.task(position, target).content_hash();
        let object_state = self.work_state.objects.get_mut(&target.id())?;
        if object_state.last_sync.as_ref().is_none_or(|last_sync| last_sync.content_hash != content_hash) {
            match object_state.presence().await {
                ObjectPresence::Absent if is_prerequisite(&target.kind) => {}
                ObjectPresence::Absent => return deferred(ObjectPresence::Deferred),
                ObjectPresence::Present => return deferred(ObjectPresence::Present),
                unreadable => {
                    self.requeue.within(self.reconciler.sync_interval);
                    return deferred(unreadable);
                }
            }
        }
        self.apply_manifest(position, self.job_run(position)).await
    }

    /// Enqueues the last part once this earlier part is applied and healthy.
    pub(super) async fn finish_part(&mut self) -> Result<()> {
        if let Some(hash) = self.unapplied_part().filter(|_| self.all_results(ManifestResult::is_ready)) {
            self.reconciler.applied_works.save_applied_part(&mut self.applied_work, hash).await?;
            let last = self.other_parts().filter(|(work, _)| !work.is_earlier_part());
            last.for_each(|(work, _)| self.reconciler.queue.add(WorkKey::Work(work.name.clone())));
        }
        Ok(())
    }

    /// Enqueues the earlier parts that have yet to update their objects, and returns the name of one of them. A part
    /// that has been replaced by a later version is not waited for.
    pub(super) fn update_earlier_parts(&self) -> Option<Arc<str>> {
        let mut unfinished = None;
        for (work, spec) in self.other_parts() {
            let hash = spec.part.as_ref().map(|part| &part.hash);
            if hash.is_some_and(|hash| self.spec.earlier_parts().contains(hash))
                && self
                    .applied_work_of(&work)
                    .is_none_or(|applied_work| applied_work.applied_part.as_ref() != hash)
            {
                self.reconciler.queue.add(WorkKey::Work(work.name.clone()));
                unfinished = unfinished.max(Some(work.name.clone()));
            }
        }
        unfinished
    }

    /// The hash of this work, if it is an earlier part that has yet to be applied in full.
    fn unapplied_part(&self) -> Option<&'a String> {
        let part = self.spec.part.as_ref().filter(|_| self.work.is_earlier_part())?;
        Some(&part.hash).filter(|&hash| self.applied_work.applied_part.as_ref() != Some(hash))
    }

    fn other_parts(&self) -> impl Iterator<Item = (Arc<Work>, Arc<WorkSpec>)> {
        let is_other_part = |work: &Arc<Work>| {
            work.is_of_same_app(self.work) && work.name != self.work.name && !work.deleting
        };
        let works = self.reconciler.hub.works().into_iter().filter(is_other_part);
        works.filter_map(|work| work.spec.clone().ok().map(|spec| (work, spec)))
    }

    fn applied_work_of(&self, work: &Work) -> Option<Arc<AppliedWork>> {
        self.reconciler.applied_works.get(&WorkKey::Work(work.name.clone()))
    }
}
