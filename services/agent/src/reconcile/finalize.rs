//! Removes a deleted work from the cluster: its objects first, and its AppliedManifestWork last.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::backoff::Alarm;
use super::removal_policy::Fate;
use super::remove::{Leaving, Removal};
use super::{Agent, Memory, Subject};
use crate::cluster::{Result, Target};
use crate::record::Record;
use crate::status;
use crate::work::{Spec, Work};

impl Agent {
    /// Kubernetes deletes every work when their namespace or their CRD is deleted. That is not a request to delete a
    /// workload, so such a work is released with its objects untouched. Returns whether it was released.
    pub(super) async fn release_if_deleted_in_bulk(
        &self,
        work: &Work,
        work_state: &Memory,
    ) -> anyhow::Result<bool> {
        let has_begun = work_state.deleting_since.is_some()
            || self
                .records
                .get(&Subject::Work(work.name.clone()))
                .is_some_and(|applied_work| applied_work.deleting);
        if has_begun || !self.hub.is_deleted_in_bulk(work).await? {
            return Ok(false);
        }
        tracing::warn!(
            work = &*work.name,
            "the work's namespace or CRD is being deleted; keeping its objects"
        );
        self.hub.report(work, self.hub.last_report(work));
        self.hub.release(work);
        Ok(true)
    }

    /// Removes a deleted work's objects, then its AppliedManifestWork, and then releases the work on the hub.
    pub(super) async fn finalize(
        &self,
        work: &Work,
        spec: &Spec,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> Result<()> {
        let report = |wait_reason: Option<&str>| {
            let status =
                status::deleting(&self.hub.last_report(work), work.generation, wait_reason, Timestamp::now());
            self.hub.report(work, Arc::new(status));
        };
        let key = Subject::Work(work.name.clone());
        let applied_work = match self.records.get(&key) {
            Some(applied_work) => Some(applied_work),
            None => self.records.fetch(&key).await?,
        };
        let Some(mut applied_work) = applied_work else {
            *work_state = Memory::default();
            report(None);
            self.hub.release(work);
            return Ok(());
        };
        let since = *work_state.deleting_since.get_or_insert_with(Instant::now);
        let wait_reason = async {
            if let Some(wait) = self.await_last_part(work, since, requeue) {
                return Ok(Some(wait));
            }
            if let Some(wait) =
                self.run_delete_hooks(work, spec, &mut applied_work, work_state, requeue).await?
            {
                return Ok(Some(wait));
            }
            let policy = |target: &Target, _: &str| Fate::under(spec, target);
            self.dissolve(&key, applied_work, (policy, work.runs_hooks(spec)), work_state, requeue).await
        };
        let wait_reason = wait_reason.await;
        report(
            wait_reason
                .clone()
                .unwrap_or_else(|error| (!error.is_stale()).then(|| error.to_string()))
                .as_deref(),
        );
        wait_reason.map(drop)
    }

    /// For an AppliedManifestWork that is deleted while its work exists: orphans the objects that the work still
    /// declares, for a new AppliedManifestWork to adopt.
    pub(super) async fn hand_over(
        &self,
        applied_work: Arc<Record>,
        spec: &Spec,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> Result<()> {
        let key = self.records.subject(applied_work.owner.name.clone());
        let policy = |target: &Target, _: &str| match spec.may_mean(&target.id(), &target.kind.name) {
            true => Fate::Orphan,
            false => Fate::under(spec, target),
        };
        self.dissolve(&key, applied_work, (policy, false), work_state, requeue).await.map(drop)
    }

    /// Removes the objects of an AppliedManifestWork, and then the AppliedManifestWork. Returns what the removal waits
    /// for.
    pub(super) async fn dissolve(
        &self,
        key: &Subject,
        applied_work: Arc<Record>,
        (policy, by_waves): (impl Fn(&Target, &str) -> Fate, bool),
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> Result<Option<String>> {
        work_state.leaving.extend(
            work_state.slots.drain().map(|(id, object_state)| (id, Leaving::new(object_state.tracked))),
        );
        work_state.unplaced = None;
        let applied_work = self.records.delete(applied_work).await?;
        let mut inventory = applied_work.inventory.clone();
        let all = applied_work.inventory.keys().cloned().collect();
        let removal =
            Removal { subject: key, owner: &applied_work.owner, fate: policy, is_last: true, by_waves };
        let progress = self.remove(&removal, all, &mut inventory, work_state, requeue).await;
        if inventory.is_empty() {
            self.records.release(&applied_work).await?;
        } else if progress.obstacle.is_some() {
            let eviction_start = applied_work.eviction_start;
            self.records.save(applied_work, &inventory, eviction_start).await?;
        }
        Ok(progress.obstacle)
    }
}
