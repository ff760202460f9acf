//! Takes a whole work off the cluster: its objects first, and its record last.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use super::pace::Alarm;
use super::remove::{Fate, Leaving, Removal};
use super::{Agent, Memory, Subject};
use crate::cluster::{Result, Target};
use crate::record::Record;
use crate::status;
use crate::work::{Spec, Work};

impl Agent {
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
            let fate = |target: &Target, _: &str| Fate::under(spec, &target.id());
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
        let fate = |target: &Target, _: &str| match target.id() {
            id if spec.may_mean(&id, &target.kind.name) => Fate::Orphan,
            id => Fate::under(spec, &id),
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
        let (mut entries, all) = (record.entries.clone(), record.entries.keys().cloned().collect());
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
