//! Handles the objects of a work that the hub no longer has. They keep running and are reported as orphaned. They are
//! deleted only if the user has set a grace period or deletes the AppliedManifestWork.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use tokio::time::Instant;
use windrose_api::work::AppliedManifestWork;
use windrose_controller::Objects;

use super::backoff::Alarm;
use super::removal_policy::Fate;
use super::remove::Removal;
use super::{Agent, Memory, Subject};
use crate::cluster::{Result, Target};
use crate::record::Record;

/// A work that is back within this time, such as one that is being replaced, is not reported as orphaned.
const REPORT_AFTER: Duration = Duration::from_secs(10);

/// Where a missing work is in its eviction grace period.
#[derive(Debug, PartialEq, Eq)]
enum Stage {
    Never,
    Start,
    Wait(Duration),
    Due,
}

fn stage(grace: Option<Duration>, start: Option<Timestamp>, now: Timestamp) -> Stage {
    match (grace, start) {
        (None, _) => Stage::Never,
        (Some(_), None) => Stage::Start,
        (Some(grace), Some(start)) => {
            let elapsed = Duration::try_from(now.duration_since(start)).unwrap_or_default();
            if elapsed < grace { Stage::Wait(grace - elapsed) } else { Stage::Due }
        }
    }
}

impl Agent {
    pub(super) async fn evict(
        &self,
        key: &Subject,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> anyhow::Result<()> {
        (work_state.slots, work_state.unplaced, work_state.deleting_since) = Default::default();
        let Some(mut applied_work) =
            self.records.get(key).filter(|applied_work| self.records.is_ours(applied_work))
        else {
            *work_state = Memory::default();
            return Ok(());
        };
        let is_of_other_hub = matches!(key, Subject::OtherHub(_));
        if is_of_other_hub && !applied_work.deleting {
            applied_work = self.release_adopted(key, applied_work, work_state, requeue).await?;
        }
        let now = Timestamp::now();
        // The new hub's AppliedManifestWork has copied from this one which Jobs and hooks have run.
        let has_successor = || {
            self.records.get(&Subject::Work(applied_work.spec.manifest_work_name.as_str().into())).is_some()
        };
        let is_due = applied_work.deleting
            || (is_of_other_hub && applied_work.inventory.is_empty() && has_successor());
        match if is_due { Stage::Due } else { stage(self.eviction_grace, applied_work.eviction_start, now) } {
            // A grace period that is set later starts from its beginning.
            Stage::Never => {
                applied_work = self.records.save(applied_work.clone(), &applied_work.inventory, None).await?
            }
            Stage::Wait(left) => requeue.within(left),
            Stage::Start => {
                self.confirm_missing(key).await?;
                tracing::warn!(subject = %key, "the hub does not have this work; its grace period starts");
                applied_work =
                    self.records.save(applied_work.clone(), &applied_work.inventory, Some(now)).await?;
                requeue.within(Duration::ZERO);
            }
            Stage::Due => return self.remove_orphan(key, applied_work, work_state, requeue).await,
        }
        let report_at = *work_state.missing_since.get_or_insert_with(Instant::now) + REPORT_AFTER;
        if Instant::now() < report_at {
            requeue.at(report_at);
        } else if !applied_work.is_orphaned {
            self.confirm_missing(key).await?;
            tracing::warn!(subject = %key, "the hub does not have this work; its objects keep running");
            self.records.mark_orphaned(&applied_work, &self.cluster_name, now).await?;
        }
        Ok(())
    }

    /// After a change of hub, the old AppliedManifestWork releases each object that a work of the new hub has applied.
    /// Its owner reference would otherwise keep that work from ever deleting the object.
    async fn release_adopted(
        &self,
        key: &Subject,
        applied_work: Arc<Record>,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> Result<Arc<Record>> {
        requeue.within(self.sync_interval);
        let mut inventory = applied_work.inventory.clone();
        let adopted =
            inventory.iter().filter(|(id, entry)| self.is_adopted(&applied_work.owner, id, &entry.uid));
        let adopted = adopted.map(|(id, _)| id.clone()).collect();
        let policy = |_: &Target, _: &str| Fate::Orphan;
        let removal = Removal {
            subject: key,
            owner: &applied_work.owner,
            fate: policy,
            is_last: false,
            by_waves: false,
        };
        self.remove(&removal, adopted, &mut inventory, work_state, requeue).await;
        self.records.save(applied_work.clone(), &inventory, applied_work.eviction_start).await
    }

    async fn remove_orphan(
        &self,
        key: &Subject,
        applied_work: Arc<Record>,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> anyhow::Result<()> {
        self.confirm_missing(key).await?;
        // Deleting the CRD deletes every AppliedManifestWork, and is not a request to delete their objects.
        let is_requested = !Objects::of::<AppliedManifestWork>(self.api.client()).is_crd_deleted().await?;
        // After a change of hub, a work of the new hub may not have adopted the object yet.
        let works = self.hub.works();
        let policy = |target: &Target, _: &str| {
            let id = target.id();
            let mut specs =
                works.iter().filter(|work| !work.deleting).filter_map(|work| work.spec.as_ref().ok());
            let is_declared = specs.any(|spec| spec.writes(&id, &target.kind.name));
            if is_declared || !is_requested { Fate::Orphan } else { Fate::without_spec(target) }
        };
        self.dissolve(key, applied_work, (policy, false), work_state, requeue).await?;
        Ok(())
    }

    /// A disconnected watch would not show that the work is back, so this asks the hub directly.
    async fn confirm_missing(&self, key: &Subject) -> anyhow::Result<()> {
        let exists = self.hub.has(key.name()).await?;
        ensure!(
            !exists || matches!(key, Subject::OtherHub(_)),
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
            (None, Some(at(0)), Stage::Never),
            (Some(minute), None, Stage::Start),
            (Some(minute), Some(at(970)), Stage::Wait(minute / 2)),
            (Some(minute), Some(at(940)), Stage::Due),
            (Some(minute), Some(at(5000)), Stage::Wait(minute)),
        ] {
            assert_eq!(stage(grace, start, at(1000)), expected);
        }
    }
}
