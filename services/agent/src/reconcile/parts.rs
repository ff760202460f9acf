//! Changes the parts of a split app in one operation.
//!
//! The earlier parts reach a cluster first, and only create missing namespaces and CRDs, which a hook may need. The
//! last part then runs its pre hooks, waits while the others apply their objects, and applies its own. So neither a
//! failed pre hook nor a failed canary elsewhere changes the version that runs.

use std::sync::Arc;

use super::Subject;
use super::apply::Pass;
use super::stages::is_prerequisite;
use crate::cluster::Result;
use crate::lifecycle::Stage;
use crate::record::Record;
use crate::status::{Applied, Finding, Presence};
use crate::work::{Spec, Work};

impl<'a> Pass<'a> {
    /// Whether this is an earlier part, whose last part has not arrived or has pre hooks left to run.
    pub(super) fn awaits_last_part(&self) -> bool {
        let Some(hash) = self.unapplied_part() else { return false };
        let has_run_pre_hooks = |work: &Work, spec: &Spec| {
            let applied_work = self.record_of(work);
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
    pub(super) async fn converge_or_defer(&mut self, position: usize) -> Option<Finding> {
        let resolved = &self.placed[position];
        let deferred = |presence| Some(Finding::new(&resolved.meta, Applied::Deferred, presence));
        let Ok(target) = &resolved.target else {
            // The manifest's kind may come with a CRD that is deferred too.
            self.memory.unplaced = None;
            return deferred(Presence::Deferred);
        };
        let content_hash = self.order(position, target).content();
        let object_state = self.memory.slots.get_mut(&target.id())?;
        if object_state.settled.as_ref().is_none_or(|last_sync| last_sync.content != content_hash) {
            match object_state.presence().await {
                Presence::Absent if is_prerequisite(&target.kind) => {}
                Presence::Absent => return deferred(Presence::Deferred),
                Presence::Present => return deferred(Presence::Present),
                unreadable => {
                    self.alarm.within(self.agent.sync_interval);
                    return deferred(unreadable);
                }
            }
        }
        self.converge(position, self.job_run(position)).await
    }

    /// Enqueues the last part once this earlier part is applied and healthy.
    pub(super) async fn finish_part(&mut self) -> Result<()> {
        if let Some(hash) = self.unapplied_part().filter(|_| self.all_findings(Finding::is_ready)) {
            self.agent.records.note_applied_part(&mut self.record, hash).await?;
            let last = self.other_parts().filter(|(work, _)| !work.is_earlier_part());
            last.for_each(|(work, _)| self.agent.queue.add(Subject::Work(work.name.clone())));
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
                && self.record_of(&work).is_none_or(|applied_work| applied_work.applied_part.as_ref() != hash)
            {
                self.agent.queue.add(Subject::Work(work.name.clone()));
                unfinished = unfinished.max(Some(work.name.clone()));
            }
        }
        unfinished
    }

    /// The hash of this work, if it is an earlier part that has yet to be applied in full.
    fn unapplied_part(&self) -> Option<&'a String> {
        let part = self.spec.part.as_ref().filter(|_| self.work.is_earlier_part())?;
        Some(&part.hash).filter(|&hash| self.record.applied_part.as_ref() != Some(hash))
    }

    fn other_parts(&self) -> impl Iterator<Item = (Arc<Work>, Arc<Spec>)> {
        let is_other_part = |work: &Arc<Work>| {
            work.is_of_same_app(self.work) && work.name != self.work.name && !work.deleting
        };
        let works = self.agent.hub.works().into_iter().filter(is_other_part);
        works.filter_map(|work| work.spec.clone().ok().map(|spec| (work, spec)))
    }

    fn record_of(&self, work: &Work) -> Option<Arc<Record>> {
        self.agent.records.get(&Subject::Work(work.name.clone()))
    }
}
