//! Looks after the objects of a work that the hub no longer has. They keep running and are reported, and go only
//! if the user has set a grace period or deletes the AppliedManifestWork.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use tokio::time::Instant;
use windrose_api::work::AppliedManifestWork;
use windrose_controller::Objects;

use super::disposal::Fate;
use super::pace::Alarm;
use super::remove::Removal;
use super::{Agent, Memory, Subject};
use crate::cluster::{Result, Target};
use crate::record::Record;

/// A work that is back within this time, as one that is being replaced, is not reported.
const REPORT_AFTER: Duration = Duration::from_secs(10);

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
        subject: &Subject,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> anyhow::Result<()> {
        (memory.slots, memory.unplaced, memory.deleting_since) = Default::default();
        let Some(mut record) = self.records.get(subject).filter(|record| self.records.is_ours(record)) else {
            *memory = Memory::default();
            return Ok(());
        };
        let is_of_other_hub = matches!(subject, Subject::OtherHub(_));
        if is_of_other_hub && !record.deleting {
            record = self.release_adopted(subject, record, memory, alarm).await?;
        }
        let now = Timestamp::now();
        // Its successor has copied from it which Jobs and hooks have run.
        let has_successor =
            || self.records.get(&Subject::Work(record.spec.manifest_work_name.as_str().into())).is_some();
        let is_due = record.deleting || (is_of_other_hub && record.entries.is_empty() && has_successor());
        match if is_due { Stage::Due } else { stage(self.eviction_grace, record.eviction_start, now) } {
            // A grace period that is set later starts from its beginning.
            Stage::Never => record = self.records.save(record.clone(), &record.entries, None).await?,
            Stage::Wait(left) => alarm.within(left),
            Stage::Start => {
                self.confirm_missing(subject).await?;
                tracing::warn!(%subject, "the hub does not have this work; its grace period starts");
                record = self.records.save(record.clone(), &record.entries, Some(now)).await?;
                alarm.within(Duration::ZERO);
            }
            Stage::Due => return self.remove_orphan(subject, record, memory, alarm).await,
        }
        let report_at = *memory.missing_since.get_or_insert_with(Instant::now) + REPORT_AFTER;
        if Instant::now() < report_at {
            alarm.at(report_at);
        } else if !record.is_orphaned {
            self.confirm_missing(subject).await?;
            tracing::warn!(%subject, "the hub does not have this work; its objects keep running");
            self.records.mark_orphaned(&record, &self.cluster_name, now).await?;
        }
        Ok(())
    }

    /// After a change of hub, the old record gives up each object that a work of the new hub has applied.
    /// Its owner reference would otherwise keep that work from ever deleting the object.
    async fn release_adopted(
        &self,
        subject: &Subject,
        record: Arc<Record>,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Result<Arc<Record>> {
        alarm.within(self.sync_interval);
        let mut entries = record.entries.clone();
        let adopted = entries.iter().filter(|(id, entry)| self.is_adopted(&record.owner, id, &entry.uid));
        let adopted = adopted.map(|(id, _)| id.clone()).collect();
        let fate = |_: &Target, _: &str| Fate::Orphan;
        let removal = Removal { subject, owner: &record.owner, fate, is_last: false, by_waves: false };
        self.remove(&removal, adopted, &mut entries, memory, alarm).await;
        self.records.save(record.clone(), &entries, record.eviction_start).await
    }

    async fn remove_orphan(
        &self,
        subject: &Subject,
        record: Arc<Record>,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> anyhow::Result<()> {
        self.confirm_missing(subject).await?;
        // Deleting the CRD deletes every record, and asks for the removal of none.
        let is_requested = !Objects::of::<AppliedManifestWork>(self.api.client()).is_crd_deleted().await?;
        // After a change of hub, a work of the new one may not have got to adopting the object.
        let works = self.hub.works();
        let fate = |target: &Target, _: &str| {
            let id = target.id();
            let mut specs =
                works.iter().filter(|work| !work.deleting).filter_map(|work| work.spec.as_ref().ok());
            let is_declared = specs.any(|spec| spec.writes(&id, &target.kind.name));
            if is_declared || !is_requested { Fate::Orphan } else { Fate::without_spec(target) }
        };
        self.dissolve(subject, record, (fate, false), memory, alarm).await?;
        Ok(())
    }

    /// A watch that has been cut off does not know that the work is back, so the hub itself must answer.
    async fn confirm_missing(&self, subject: &Subject) -> anyhow::Result<()> {
        let exists = self.hub.has(subject.name()).await?;
        ensure!(!exists || matches!(subject, Subject::OtherHub(_)), "the watch has yet to report the work");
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
