//! Keeps one object in sync with its manifest, with no request while nothing changes.

use std::sync::Arc;

use serde_json::Value;
use tokio::time::Instant;
use windrose_api::work::UpdateStrategyType;

use super::Agent;
use super::action::{self, History, Upkeep};
use super::backoff::{Alarm, Contest};
use super::failure::Trouble;
use super::object_state::{Effect, Slot};
use super::task::{Order, digest};
use super::write::Writer;
use crate::cluster::{Error, Live};
use crate::content::{Desired, Fingerprint, MarkState, Marks};
use crate::record::Record;

/// The object as it was when it last matched its [`ApplyTask`].
pub(super) struct Settled {
    pub(super) content: u64,
    marks: u64,
    is_owned: bool,
    uid: String,
    version: String,
    fingerprint: Fingerprint,
}

/// A live object, and the write that it needs.
struct Found {
    live: Arc<Live>,
    object: Value,
    upkeep: Upkeep,
    marks: MarkState,
}

impl Slot {
    /// Syncs only the owner reference and the labels, for an object that is read-only or has finished. The garbage
    /// collector must still not delete it against the work's delete option.
    pub(super) async fn keep_marks(
        &self,
        reconciler: &Agent,
        task: &Order<'_>,
        applied_work: &mut Arc<Record>,
    ) -> Result<(), Error> {
        let target = &self.tracked.target;
        let Some(entry) = applied_work.inventory.get(&target.id()) else { return Ok(()) };
        let Some(live) = self.tracked.read().await? else { return Ok(()) };
        let object = live.parse(&target.kind)?;
        let owner = applied_work.owner.clone();
        let found = owner.marks_on(&object);
        let state = match task.is_read_only() {
            true if found.referenced => {
                MarkState { referenced: false, watched: found.watched && owner.shares(&object), ..found }
            }
            // An object that this work has never written is not adopted now.
            false if found.referenced || (live.uid == entry.uid && found.watched) => task.marks(found.owned),
            _ => found,
        };
        if state != found {
            let marks = Marks { owner: &owner, state };
            Writer { agent: reconciler, order: task, record: applied_work, tracked: &self.tracked, marks }
                .mark(&live, &object)
                .await?;
        }
        Ok(())
    }

    /// Creates, updates or repairs the object. `recreate` says that an existing object must be replaced. A write needs
    /// the executor's permission to be no older than `started`.
    pub(super) async fn keep_content(
        &mut self,
        reconciler: &Agent,
        task: &Order<'_>,
        recreate: bool,
        applied_work: &mut Arc<Record>,
        requeue: &mut Alarm,
        started: Instant,
    ) -> Result<Effect, Trouble> {
        let target = self.tracked.target.clone();
        let owner = applied_work.owner.clone();
        let content_hash = task.content();
        let marks_hash = digest((&owner.uid, task.goes_with_work, task.takes_ownership));
        let recorded_uid = applied_work.uid_of(&target.id()).unwrap_or_default().to_owned();

        // Most objects of a new work are new, and trying to create one tells as much as looking for it.
        // A server-side apply cannot be told to fail on an object that exists.
        let assumes_absent = self.tracked.is_unknown()
            && recorded_uid.is_empty()
            && task.settings.strategy() != UpdateStrategyType::ServerSideApply;
        let live = if assumes_absent { None } else { self.tracked.read().await? };
        let current_sync =
            self.settled.as_ref().filter(|last_sync| last_sync.content == content_hash && !recreate);
        let is_same_task = current_sync.is_some_and(|last_sync| last_sync.marks == marks_hash);
        if is_same_task
            && current_sync.map(|last_sync| &last_sync.version) == live.as_ref().map(|live| &live.version)
        {
            return Ok(Effect::None);
        }

        let desired = task.desired(&target).await?;
        let assess = |live: Arc<Live>| {
            let history = match current_sync {
                Some(current_sync) if current_sync.uid == live.uid => History::Seen(current_sync.fingerprint),
                None if task.reported && recorded_uid == live.uid => History::Reported,
                _ => History::None,
            };
            let object = live.parse(&target.kind)?;
            // Someone may have replaced the labels of an object that is known to be ours.
            let was_owned = self.settled.as_ref().is_some_and(|last| last.is_owned && last.uid == live.uid);
            let state = task.marks(recreate || was_owned || owner.marks_on(&object).owned);
            let action = match recreate {
                true => Upkeep::Recreate,
                false => action::upkeep(&desired, &object, Marks { owner: &owner, state }, history),
            };
            Ok::<_, Error>(Found { upkeep: action, live, object, marks: state })
        };
        let found = live.map(assess).transpose()?;
        let needs_a_write = found.as_ref().is_none_or(|found| found.upkeep != Upkeep::None);
        let object = found.as_ref().map(|found| &found.object);
        if needs_a_write
            && !assumes_absent
            && let Some(first) = reconciler.conflicting_work(task, applied_work, &target, object)
        {
            return Err(Trouble::Conflict(first.title()));
        }
        let drift = (is_same_task && needs_a_write).then(|| describe(&desired, found.as_ref()));
        if let Some(due) = drift.as_ref().and_then(|drift| self.contest.drifted(drift, Instant::now())) {
            requeue.at(due);
            return Ok(Effect::None);
        }
        if needs_a_write {
            self.permit(reconciler, task, started.elapsed()).await?;
        }

        let state = found.as_ref().map_or_else(|| task.marks(true), |found| found.marks);
        let marks = Marks { owner: &owner, state };
        let writer =
            Writer { agent: reconciler, order: task, record: applied_work, tracked: &self.tracked, marks };
        let (live, object) = self.write(writer, &desired, found.as_ref(), assumes_absent).await?;
        if let Some(field) = desired.dropped_field(&object) {
            // Each retry is then a dry run, until the server would keep the field.
            self.settled = None;
            return Err(Trouble::Dropped(field));
        }
        let effect = match found {
            None => Effect::Created,
            Some(found) if found.live.version == live.version => Effect::None,
            Some(_) => Effect::Updated,
        };
        if !is_same_task {
            self.contest = Contest::default();
        } else if let Some(drift) = drift.filter(|_| effect != Effect::None) {
            tracing::info!(object = %target, drift, "repaired");
            self.contest.repaired(Instant::now());
        }
        self.settled = Some(Settled {
            content: content_hash,
            marks: marks_hash,
            is_owned: state.owned,
            uid: live.uid.clone(),
            version: live.version.clone(),
            fingerprint: desired.fingerprint(&object),
        });
        Ok(effect)
    }

    /// Returns the object as it is afterwards.
    async fn write(
        &self,
        mut writer: Writer<'_>,
        desired: &Desired,
        found: Option<&Found>,
        assumes_absent: bool,
    ) -> Result<(Arc<Live>, Value), Trouble> {
        let mut live = match found {
            None => match writer.create(desired).await {
                // If the object exists, a quota or a port conflict may reject the create before its name does.
                Err(Error::Refused { .. })
                    if assumes_absent && matches!(self.tracked.read().await, Ok(Some(_))) =>
                {
                    return Err(Error::Exists.into());
                }
                created => created?,
            },
            Some(Found { live, object, upkeep: Upkeep::Update(change), .. }) => {
                writer.update(desired, *change, live, object).await?
            }
            Some(Found { object, upkeep: Upkeep::Recreate, .. }) => writer.recreate(desired, object).await?,
            Some(Found { live, object, upkeep: Upkeep::Repair(_), .. })
                if self.settled.is_some() || writer.would_repair(desired, object).await =>
            {
                writer.repair(desired, live, object).await?
            }
            Some(found) => found.live.clone(),
        };
        let mut object = live.parse(&self.tracked.target.kind)?;
        // Also after a server-side apply, which cannot remove an owner that a patch has added.
        if writer.marks.owner.marks_on(&object) != writer.marks.state {
            live = writer.mark(&live, &object).await?;
            object = live.parse(&self.tracked.target.kind)?;
        }
        Ok((live, object))
    }
}

/// What has drifted, and which field manager changed it.
fn describe(desired: &Desired, found: Option<&Found>) -> String {
    let Some(Found { object, upkeep: action, .. }) = found else { return "it was deleted".to_owned() };
    match action {
        Upkeep::Repair(field) => match desired.rival(object, field) {
            Some(manager) => format!("{} was changed by the field manager {manager}", field.join(".")),
            None => format!("{} was removed, or changed by another work", field.join(".")),
        },
        Upkeep::Mark | Upkeep::None => "its owner reference or its label was removed".to_owned(),
        Upkeep::Update(_) | Upkeep::Recreate => "it was replaced".to_owned(),
    }
}
