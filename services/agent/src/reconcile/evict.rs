//! Removes, after a grace period, what was applied for a work that the hub no longer has.

use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;

use super::pace::Alarm;
use super::remove::Fate;
use super::{Agent, Memory, Subject};
use crate::cluster::Target;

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
        let Some(record) = self.records.get(subject).filter(|record| self.records.is_ours(record)) else {
            memory.leaving.clear();
            return Ok(());
        };
        let now = Timestamp::now();
        match if record.deleting {
            Stage::Due
        } else {
            stage(self.eviction_grace, record.eviction_start, now)
        } {
            Stage::Never => {}
            Stage::Wait(left) => alarm.within(left),
            Stage::Start => {
                self.confirm_missing(subject).await?;
                tracing::warn!(%subject, "the hub does not have this work; its grace period starts");
                self.records.save(record.clone(), &record.entries, Some(now)).await?;
                alarm.within(Duration::ZERO);
            }
            Stage::Due => {
                self.confirm_missing(subject).await?;
                // After a change of hub, a work of the new one may not have got to adopting the object.
                let works = self.hub.works();
                let fate = |target: &Target, _: &str| {
                    let mut specs =
                        works.iter().filter(|it| !it.deleting).filter_map(|it| it.spec.as_ref().ok());
                    let id = target.id();
                    if specs.any(|spec| spec.writes(&id, &target.kind.name)) {
                        Fate::Orphan
                    } else {
                        Fate::Delete
                    }
                };
                self.dissolve(subject, record, (fate, false), memory, alarm).await?;
            }
        }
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
        let (at, minute) = (|second| Timestamp::from_second(second).unwrap(), Duration::from_secs(60));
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
