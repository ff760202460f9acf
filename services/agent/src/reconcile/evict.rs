//! Handles the objects of a work that the hub no longer has. They keep running and are reported as orphaned. They are
//! deleted only if the user has set a grace period or deletes the AppliedManifestWork.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use tokio::time::Instant;
use windrose_api::work::AppliedManifestWork;
use windrose_controller::Objects;

use super::backoff::RequeueTimer;
use super::removal_policy::RemovalPolicy;
use super::remove::RemovalParams;
use super::{Reconciler, WorkKey, WorkState};
use crate::applied_work::AppliedWork;
use crate::cluster::{Result, TargetObject};

/// A work that is back within this time, such as one that is being replaced, is not reported as orphaned.
const REPORT_AFTER: Duration = Duration::from_secs(10);

/// Where a missing work is in its eviction grace period.
#[derive(Debug, PartialEq, Eq)]
enum EvictionState {
    Never,
    Start,
    Wait(Duration),
    Due,
}

fn eviction_state(grace: Option<Duration>, start: Option<Timestamp>, now: Timestamp) -> EvictionState {
    match (grace, start) {
        (None, _) => EvictionState::Never,
        (Some(_), None) => EvictionState::Start,
        (Some(grace), Some(start)) => {
            let elapsed = Duration::try_from(now.duration_since(start)).unwrap_or_default();
            if elapsed < grace { EvictionState::Wait(grace - elapsed) } else { EvictionState::Due }
        }
    }
}

impl Reconciler {
    pub(super) async fn evict(
        &self,
        key: &WorkKey,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> anyhow::Result<()> {
        (work_state.objects, work_state.unresolved, work_state.deleting_since) = Default::default();
        let Some(mut applied_work) =
            self.applied_works.get(key).filter(|applied_work| self.applied_works.is_ours(applied_work))
        else {
            *work_state = WorkState::default();
            return Ok(());
        };
        let is_of_other_hub = matches!(key, WorkKey::OtherHub(_));
        if is_of_other_hub && !applied_work.deleting {
            applied_work = self.release_adopted(key, applied_work, work_state, requeue).await?;
        }
        let now = Timestamp::now();
        // The new hub's AppliedManifestWork has copied from this one which Jobs and hooks have run.
        let has_successor = || {
            self.applied_works
                .get(&WorkKey::Work(applied_work.spec.manifest_work_name.as_str().into()))
                .is_some()
        };
        let is_due = applied_work.deleting
            || (is_of_other_hub && applied_work.inventory.is_empty() && has_successor());
        match if is_due {
            EvictionState::Due
        } else {
            eviction_state(self.eviction_grace, applied_work.eviction_start, now)
        } {
            // A grace period that is set later starts from its beginning.
            EvictionState::Never => {
                applied_work = self
                    .applied_works
                    .save_inventory(applied_work.clone(), &applied_work.inventory, None)
                    .await?;
            }
            EvictionState::Wait(left) => requeue.within(left),
            EvictionState::Start => {
                self.confirm_missing(key).await?;
                tracing::warn!(subject = %key, "the hub does not have this work; its grace period starts");
                applied_work = self
                    .applied_works
                    .save_inventory(applied_work.clone(), &applied_work.inventory, Some(now))
                    .await?;
                requeue.within(Duration::ZERO);
            }
            EvictionState::Due => return self.remove_orphan(key, applied_work, work_state, requeue).await,
        }
        let report_at = *work_state.missing_since.get_or_insert_with(Instant::now) + REPORT_AFTER;
        if Instant::now() < report_at {
            requeue.at(report_at);
        } else if !applied_work.is_orphaned {
            self.confirm_missing(key).await?;
            tracing::warn!(subject = %key, "the hub does not have this work; its objects keep running");
            self.applied_works.mark_orphaned(&applied_work, &self.cluster_name, now).await?;
        }
        Ok(())
    }

    /// After a change of hub, the old AppliedManifestWork releases each object that a work of the new hub has applied.
    /// Its owner reference would otherwise keep that work from ever deleting the object.
    async fn release_adopted(
        &self,
        key: &WorkKey,
        applied_work: Arc<AppliedWork>,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Result<Arc<AppliedWork>> {
        requeue.within(self.sync_interval);
        let mut inventory = applied_work.inventory.clone();
        let adopted =
            inventory.iter().filter(|(id, entry)| self.is_adopted(&applied_work.owner, id, &entry.uid));
        let adopted = adopted.map(|(id, _)| id.clone()).collect();
        let policy = |_: &TargetObject, _: &str| RemovalPolicy::Orphan;
        let removal =
            RemovalParams { key, owner: &applied_work.owner, policy, is_last: false, by_waves: false };
        self.remove(&removal, adopted, &mut inventory, work_state, requeue).await;
        self.applied_works.save_inventory(applied_work.clone(), &inventory, applied_work.eviction_start).await
    }

    async fn remove_orphan(
        &self,
        key: &WorkKey,
        applied_work: Arc<AppliedWork>,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> anyhow::Result<()> {
        self.confirm_missing(key).await?;
        // Deleting the CRD deletes every AppliedManifestWork, and is not a request to delete their objects.
        let is_requested = !Objects::of::<AppliedManifestWork>(self.api.client()).is_crd_deleted().await?;
        // After a change of hub, a work of the new hub may not have adopted the object yet.
        let works = self.hub.works();
        let policy = |target: &TargetObject, _: &str| {
            let id = target.id();
            let mut specs =
                works.iter().filter(|work| !work.deleting).filter_map(|work| work.spec.as_ref().ok());
            let is_declared = specs.any(|spec| spec.writes(&id, &target.kind.name));
            if is_declared || !is_requested {
                RemovalPolicy::Orphan
            } else {
                RemovalPolicy::without_spec(target)
            }
        };
        self.delete_applied_work(key, applied_work, (policy, false), work_state, requeue).await?;
        Ok(())
    }

    /// A disconnected watch would not show that the work is back, so this asks the hub directly.
    async fn confirm_missing(&self, key: &WorkKey) -> anyhow::Result<()> {
        let exists = self.hub.has(key.name()).await?;
        ensure!(
            !exists || matches!(key, WorkKey::OtherHub(_)),
            "the hub has the work {key}, but the watch has not reported it yet"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grace_period_runs_from_the_recorded_time() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let minute = Duration::from_secs(60);
        for (grace, start, expected) in [
            (None, Some(at(0)), EvictionState::Never),
            (Some(minute), None, EvictionState::Start),
            (Some(minute), Some(at(970)), EvictionState::Wait(minute / 2)),
            (Some(minute), Some(at(940)), EvictionState::Due),
            (Some(minute), Some(at(5000)), EvictionState::Wait(minute)),
        ] {
            assert_eq!(eviction_state(grace, start, at(1000)), expected);
        }
    }
}
