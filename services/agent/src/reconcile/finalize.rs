//! Takes a whole work off the cluster: its objects first, and its record last.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::disposal::Fate;
use super::pace::Alarm;
use super::remove::{Leaving, Removal};
use super::{Agent, Memory, Subject};
use crate::cluster::{Result, Target};
use crate::record::Record;
use crate::status;
use crate::work::{Spec, Work};

impl Agent {
    /// Kubernetes deletes every work when their namespace or their CRD is deleted. That is no request to delete
    /// a workload, so such a work is let go with its objects untouched. Returns whether it was.
    pub(super) async fn release_if_deleted_in_bulk(
        &self,
        work: &Work,
        memory: &Memory,
    ) -> anyhow::Result<bool> {
        let has_begun = memory.deleting_since.is_some()
            || self.records.get(&Subject::Work(work.name.clone())).is_some_and(|record| record.deleting);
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

    /// Removes a deleted work's objects, then its record, and then lets the hub drop it.
    pub(super) async fn finalize(
        &self,
        work: &Work,
        spec: &Spec,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Result<()> {
        let report = |obstacle: Option<&str>| {
            let status =
                status::deleting(&self.hub.last_report(work), work.generation, obstacle, Timestamp::now());
            self.hub.report(work, Arc::new(status));
        };
        let subject = Subject::Work(work.name.clone());
        let record = match self.records.get(&subject) {
            Some(record) => Some(record),
            None => self.records.fetch(&subject).await?,
        };
        let Some(mut record) = record else {
            *memory = Memory::default();
            report(None);
            self.hub.release(work);
            return Ok(());
        };
        let since = *memory.deleting_since.get_or_insert_with(Instant::now);
        let obstacle = async {
            if let Some(wait) = self.await_last_part(work, since, alarm) {
                return Ok(Some(wait));
            }
            if let Some(wait) = self.run_delete_hooks(work, spec, &mut record, memory, alarm).await? {
                return Ok(Some(wait));
            }
            let fate = |target: &Target, _: &str| Fate::under(spec, target);
            self.dissolve(&subject, record, (fate, work.runs_hooks(spec)), memory, alarm).await
        };
        let obstacle = obstacle.await;
        report(
            obstacle
                .clone()
                .unwrap_or_else(|error| (!error.is_stale()).then(|| error.to_string()))
                .as_deref(),
        );
        obstacle.map(drop)
    }

    /// Frees the objects of a record that is being deleted under its work, for a new record to adopt.
    pub(super) async fn hand_over(
        &self,
        record: Arc<Record>,
        spec: &Spec,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Result<()> {
        let subject = self.records.subject(record.owner.name.clone());
        let fate = |target: &Target, _: &str| match spec.may_mean(&target.id(), &target.kind.name) {
            true => Fate::Orphan,
            false => Fate::under(spec, target),
        };
        self.dissolve(&subject, record, (fate, false), memory, alarm).await.map(drop)
    }

    /// Removes the objects of a record, and then the record. Returns what that waits for.
    pub(super) async fn dissolve(
        &self,
        subject: &Subject,
        record: Arc<Record>,
        (fate, by_waves): (impl Fn(&Target, &str) -> Fate, bool),
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Result<Option<String>> {
        memory.leaving.extend(memory.slots.drain().map(|(id, slot)| (id, Leaving::new(slot.tracked))));
        memory.unplaced = None;
        let record = self.records.delete(record).await?;
        let mut entries = record.entries.clone();
        let all = record.entries.keys().cloned().collect();
        let removal = Removal { subject, owner: &record.owner, fate, is_last: true, by_waves };
        let progress = self.remove(&removal, all, &mut entries, memory, alarm).await;
        if entries.is_empty() {
            self.records.release(&record).await?;
        } else if progress.obstacle.is_some() {
            let eviction_start = record.eviction_start;
            self.records.save(record, &entries, eviction_start).await?;
        }
        Ok(progress.obstacle)
    }
}
