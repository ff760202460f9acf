//! Removes a deleted work from the cluster: its objects first, and its AppliedManifestWork last.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::backoff::RequeueTimer;
use super::removal_policy::RemovalPolicy;
use super::remove::{PendingRemoval, RemovalParams};
use super::{Reconciler, WorkKey, WorkState};
use crate::applied_work::AppliedWork;
use crate::cluster::{Result, TargetObject};
use crate::status;
use crate::work::{Work, WorkSpec};

impl Reconciler {
    /// Kubernetes deletes every work when their namespace or their CRD is deleted. That is not a request to delete a
    /// workload, so such a work is released with its objects untouched. Returns whether it was released.
    pub(super) async fn release_if_deleted_in_bulk(
        &self,
        work: &Work,
        work_state: &WorkState,
    ) -> anyhow::Result<bool> {
        let has_begun = work_state.deleting_since.is_some()
            || self
                .applied_works
                .get(&WorkKey::Work(work.name.clone()))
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
        spec: &WorkSpec,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Result<()> {
        let report = |wait_reason: Option<&str>| {
            let status =
                status::deleting(&self.hub.last_report(work), work.generation, wait_reason, Timestamp::now());
            self.hub.report(work, Arc::new(status));
        };
        let key = WorkKey::Work(work.name.clone());
        let applied_work = match self.applied_works.get(&key) {
            Some(applied_work) => Some(applied_work),
            None => self.applied_works.fetch(&key).await?,
        };
        let Some(mut applied_work) = applied_work else {
            *work_state = WorkState::default();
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
            let policy = |target: &TargetObject, _: &str| RemovalPolicy::from_spec(spec, target);
            self.delete_applied_work(&key, applied_work, (policy, work.runs_hooks(spec)), work_state, requeue)
                .await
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
    pub(super) async fn release_for_adoption(
        &self,
        applied_work: Arc<AppliedWork>,
        spec: &WorkSpec,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Result<()> {
        let key = self.applied_works.key_of(applied_work.owner.name.clone());
        let policy = |target: &TargetObject, _: &str| match spec.may_refer_to(&target.id(), &target.kind.name)
        {
            true => RemovalPolicy::Orphan,
            false => RemovalPolicy::from_spec(spec, target),
        };
        self.delete_applied_work(&key, applied_work, (policy, false), work_state, requeue).await.map(drop)
    }

    /// Removes the objects of an AppliedManifestWork, and then the AppliedManifestWork. Returns what the removal waits
    /// for.
    pub(super) async fn delete_applied_work(
        &self,
        key: &WorkKey,
        applied_work: Arc<AppliedWork>,
        (policy, by_waves): (impl Fn(&TargetObject, &str) -> RemovalPolicy, bool),
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Result<Option<String>> {
        work_state.pending_removals.extend(
            work_state
                .objects
                .drain()
                .map(|(id, object_state)| (id, PendingRemoval::new(object_state.tracked))),
        );
        work_state.unresolved = None;
        let applied_work = self.applied_works.delete(applied_work).await?;
        let mut inventory = applied_work.inventory.clone();
        let all = applied_work.inventory.keys().cloned().collect();
        let removal = RemovalParams { key, owner: &applied_work.owner, policy, is_last: true, by_waves };
        let progress = self.remove(&removal, all, &mut inventory, work_state, requeue).await;
        if inventory.is_empty() {
            self.applied_works.remove_finalizer(&applied_work).await?;
        } else if progress.wait_reason.is_some() {
            let eviction_start = applied_work.eviction_start;
            self.applied_works.save_inventory(applied_work, &inventory, eviction_start).await?;
        }
        Ok(progress.wait_reason)
    }
}
