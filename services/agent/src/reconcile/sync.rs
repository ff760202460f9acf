//! Keeps one object in sync with its manifest, with no request while nothing changes.

use std::sync::Arc;

use serde_json::Value;
use tokio::time::Instant;
use windrose_api::work::UpdateStrategyType;

use super::Reconciler;
use super::action::{self, ApplyHistory, SyncAction};
use super::backoff::{RepairBackoff, RequeueTimer};
use super::failure::ApplyError;
use super::object_state::{ApplyEffect, ObjectState};
use super::task::{ApplyTask, hash_of};
use super::write::ObjectWriter;
use crate::applied_work::AppliedWork;
use crate::cluster::{Error, LiveObject, TargetObject};
use crate::content::{DesiredObject, Fingerprint, MarkState, OwnershipMarks};

/// The object as it was when it last matched its [`ApplyTask`].
pub(super) struct LastSync {
    pub(super) content_hash: u64,
    marks_hash: u64,
    is_owned: bool,
    uid: String,
    resource_version: String,
    fingerprint: Fingerprint,
}

/// A live object, and the write that it needs.
struct ExistingObject {
    live: Arc<LiveObject>,
    object: Value,
    action: SyncAction,
    marks: MarkState,
}

impl ObjectState {
    /// Syncs only the owner reference and the labels, for an object that is read-only or has finished. The garbage
    /// collector must still not delete it against the work's delete option.
    pub(super) async fn sync_marks(
        &self,
        reconciler: &Reconciler,
        task: &ApplyTask<'_>,
        applied_work: &mut Arc<AppliedWork>,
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
            let marks = OwnershipMarks { owner: &owner, state };
            ObjectWriter { reconciler, task, applied_work, tracked: &self.tracked, marks }
                .mark(&live, &object)
                .await?;
        }
        Ok(())
    }

    /// Creates, updates or repairs the object. `recreate` says that an existing object must be replaced. A write needs
    /// the executor's permission to be no older than `started`.
    pub(super) async fn sync_content(
        &mut self,
        reconciler: &Reconciler,
        task: &ApplyTask<'_>,
        recreate: bool,
        applied_work: &mut Arc<AppliedWork>,
        requeue: &mut RequeueTimer,
        started: Instant,
    ) -> Result<ApplyEffect, ApplyError> {
        let target = self.tracked.target.clone();
        let owner = applied_work.owner.clone();
        let content_hash = task.content_hash();
        let marks_hash = hash_of((&owner.uid, task.is_deleted_with_work, task.takes_ownership));
        let recorded_uid = applied_work.uid_of(&target.id()).unwrap_or_default().to_owned();

        // Most objects of a new work are new, and trying to create one tells as much as looking for it.
        // A server-side apply cannot be told to fail on an object that exists.
        let assumes_absent = self.tracked.is_unknown()
            && recorded_uid.is_empty()
            && task.settings.strategy() != UpdateStrategyType::ServerSideApply;
        let live = if assumes_absent { None } else { self.tracked.read().await? };
        let current_sync =
            self.last_sync.as_ref().filter(|last_sync| last_sync.content_hash == content_hash && !recreate);
        let is_same_task = current_sync.is_some_and(|last_sync| last_sync.marks_hash == marks_hash);
        if is_same_task
            && current_sync.map(|last_sync| &last_sync.resource_version)
                == live.as_ref().map(|live| &live.version)
        {
            return Ok(ApplyEffect::None);
        }

        let desired = task.desired(&target).await?;
        let assess = |live: Arc<LiveObject>| {
            let history = match current_sync {
                Some(current_sync) if current_sync.uid == live.uid => {
                    ApplyHistory::Seen(current_sync.fingerprint)
                }
                None if task.is_reported_applied && recorded_uid == live.uid => ApplyHistory::Reported,
                _ => ApplyHistory::None,
            };
            let object = live.parse(&target.kind)?;
            // Someone may have replaced the labels of an object that is known to be ours.
            let was_owned = self.last_sync.as_ref().is_some_and(|last| last.is_owned && last.uid == live.uid);
            let state = task.marks(recreate || was_owned || owner.marks_on(&object).owned);
            let action = match recreate {
                true => SyncAction::Recreate,
                false => action::decide(&desired, &object, OwnershipMarks { owner: &owner, state }, history),
            };
            Ok::<_, Error>(ExistingObject { action, live, object, marks: state })
        };
        let mut found = live.map(assess).transpose()?;
        let mut keeps_schema = false;
        if let Some(found) = &mut found
            && found.action != SyncAction::None
            && reconciler.is_crd_in_use_during_rollback(task, &target, &found.object).await
        {
            found.action = SyncAction::None;
            keeps_schema = true;
        }
        let needs_a_write = found.as_ref().is_none_or(|found| found.action != SyncAction::None);
        if needs_a_write && reconciler.has_moved_out_of(task.work, &target) {
            // The part must write again if the app's work is rolled back.
            requeue.within(reconciler.sync_interval);
            return Ok(ApplyEffect::None);
        }
        let object = found.as_ref().map(|found| &found.object);
        let is_applied = current_sync.is_some() || (self.last_sync.is_none() && task.is_reported_applied);
        if needs_a_write
            && !assumes_absent
            && let Some(first) = reconciler.conflicting_work(task, is_applied, applied_work, &target, object)
        {
            return Err(ApplyError::Conflict(first.display_name()));
        }
        // The hub knows only the passwords that it has given out, so neither a confirmation nor an undo covers these.
        let is_adopted = |found: &&ExistingObject| {
            found.live.uid != recorded_uid
                || found.object["metadata"]["creationTimestamp"].as_str() < Some(&*owner.created)
        };
        let overwritten =
            found.as_ref().filter(is_adopted).map(|found| desired.overwritten_keys(&found.object));
        if let Some(keys) = overwritten.filter(|keys| needs_a_write && !keys.is_empty()) {
            return Err(ApplyError::Generated(keys));
        }
        let drift = (is_same_task && needs_a_write).then(|| describe_drift(&desired, found.as_ref()));
        if let Some(due) =
            drift.as_ref().and_then(|drift| self.repair_backoff.record_drift(drift, Instant::now()))
        {
            requeue.at(due);
            return Ok(ApplyEffect::None);
        }
        if needs_a_write {
            self.authorize(reconciler, task, started.elapsed()).await?;
        }

        let state = found.as_ref().map_or_else(|| task.marks(true), |found| found.marks);
        let marks = OwnershipMarks { owner: &owner, state };
        let writer = ObjectWriter { reconciler, task, applied_work, tracked: &self.tracked, marks };
        let (live, object) = self.write(writer, &desired, found.as_ref(), assumes_absent).await?;
        if let Some(field) = desired.dropped_field(&object).filter(|_| !keeps_schema) {
            // Each retry is then a dry run, until the server would keep the field.
            self.last_sync = None;
            return Err(ApplyError::Dropped(field));
        }
        let effect = match found {
            None => ApplyEffect::Created,
            Some(found) if found.live.version == live.version => ApplyEffect::None,
            Some(_) => ApplyEffect::Updated,
        };
        if !is_same_task {
            self.repair_backoff = RepairBackoff::default();
        } else if let Some(drift) = drift.filter(|_| effect != ApplyEffect::None) {
            tracing::info!(object = %target, drift, "repaired");
            self.repair_backoff.record_repair(Instant::now());
        }
        self.last_sync = Some(LastSync {
            content_hash,
            marks_hash,
            is_owned: state.owned,
            uid: live.uid.clone(),
            resource_version: live.version.clone(),
            fingerprint: desired.fingerprint(&object),
        });
        Ok(effect)
    }

    /// Returns the object as it is afterwards.
    async fn write(
        &self,
        mut writer: ObjectWriter<'_>,
        desired: &DesiredObject,
        found: Option<&ExistingObject>,
        assumes_absent: bool,
    ) -> Result<(Arc<LiveObject>, Value), ApplyError> {
        let mut live = match found {
            None => match writer.create(desired).await {
                // If the object exists, a quota or a port conflict may reject the create before its name does.
                Err(Error::Refused { .. })
                    if assumes_absent && matches!(self.tracked.read().await, Ok(Some(_))) =>
                {
                    return Err(Error::AlreadyExists.into());
                }
                created => created?,
            },
            Some(ExistingObject { live, object, action: SyncAction::Update(change), .. }) => {
                writer.update(desired, *change, live, object).await?
            }
            Some(ExistingObject { object, action: SyncAction::Recreate, .. }) => {
                writer.recreate(desired, object).await?
            }
            Some(ExistingObject { live, object, action: SyncAction::Repair(_), .. })
                if self.last_sync.is_some() || writer.would_repair(desired, object).await =>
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

impl Reconciler {
    /// An older schema would prune the fields that stored objects have gained, and may lack their storage version.
    async fn is_crd_in_use_during_rollback(
        &self,
        task: &ApplyTask<'_>,
        target: &TargetObject,
        object: &Value,
    ) -> bool {
        task.work.is_rollback()
            && target.kind.group_kind() == ("apiextensions.k8s.io", "CustomResourceDefinition")
            && self.is_in_use(target, object).await
    }
}

/// What has drifted, and which field manager changed it.
fn describe_drift(desired: &DesiredObject, found: Option<&ExistingObject>) -> String {
    let Some(ExistingObject { object, action, .. }) = found else { return "it was deleted".to_owned() };
    match action {
        SyncAction::Repair(field) => match desired.other_manager_of(object, field) {
            Some(manager) => format!("{} was changed by the field manager {manager}", field.join(".")),
            None => format!("{} was removed, or changed by another work", field.join(".")),
        },
        SyncAction::Mark | SyncAction::None => "its owner reference or its label was removed".to_owned(),
        SyncAction::Update(_) | SyncAction::Recreate => "it was replaced".to_owned(),
    }
}
