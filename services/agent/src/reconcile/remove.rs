//! Removes the objects that have left a work, or whose work has gone.

use std::cmp::Reverse;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use windrose_api::work::{Directives, ResourceIdentifier};

use super::backoff::{RequeueTimer, retry_after};
use super::removal_policy::{RemovalAction, RemovalCandidate, RemovalPolicy};
use super::runs::release_job;
use super::span::traced;
use super::{Reconciler, WorkKey, WorkState};
use crate::applied_work::Inventory;
use crate::cluster::{Result, TargetObject, TrackedObject};
use crate::content::{Owner, OwnershipMarks};
use crate::work::apply_rank;

/// How long the server may go on with a request whose sender has died or given up.
const REQUEST_LIFETIME: Duration = Duration::from_secs(60);

/// Which work's objects are removed, and how.
pub(super) struct RemovalParams<'a, F> {
    pub(super) key: &'a WorkKey,
    pub(super) owner: &'a Owner,
    /// Chooses the policy for an object, given its uid in the inventory.
    pub(super) policy: F,
    /// The AppliedManifestWork is deleted next, and the garbage collector will delete any object that appears later.
    pub(super) is_last: bool,
    /// Delete in the reverse order of the objects' sync waves.
    pub(super) by_waves: bool,
}

/// An object that is still tracked because its removal has not finished.
pub(super) struct PendingRemoval {
    tracked: TrackedObject,
    since: Instant,
}

impl PendingRemoval {
    pub(super) fn new(tracked: TrackedObject) -> Self {
        Self { tracked, since: Instant::now() }
    }
}

/// The outcome of one attempt to remove objects.
#[derive(Default)]
pub(super) struct RemovalProgress {
    /// How many objects this attempt has deleted or orphaned.
    pub(super) removed: i64,
    /// Why the first of the remaining objects is not removed yet.
    pub(super) wait_reason: Option<String>,
    /// The objects whose policy is [`RemovalPolicy::Keep`].
    pub(super) kept: Vec<TargetObject>,
}

/// An object that is to be deleted or orphaned.
struct RemovalTask {
    id: ResourceIdentifier,
    uid: String,
    policy: RemovalPolicy,
    pending: PendingRemoval,
    /// Deletion goes step by step, each after the objects of the one before are gone. `None` for an object
    /// that stays, which waits for nothing.
    step: Option<DeletionStep>,
}

/// The order of deletion. It is the reverse of applying, so that an operator outlives its custom resources. Namespaces
/// and CRDs come last whatever their wave.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DeletionStep {
    is_container: bool,
    wave: Reverse<i32>,
    rank: Reverse<u8>,
}

/// How far the removal of one object has got.
enum RemovalOutcome {
    Absent,
    Done,
    /// The object is terminating, and the text says what it waits for.
    Waiting(String),
}

impl Reconciler {
    /// Deletes or orphans the objects in `ids`, and takes those that are done out of `inventory`.
    pub(super) async fn remove(
        &self,
        removal: &RemovalParams<'_, impl Fn(&TargetObject, &str) -> RemovalPolicy>,
        ids: Vec<ResourceIdentifier>,
        inventory: &mut Inventory,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> RemovalProgress {
        let mut progress = RemovalProgress::default();
        let mut unfinished_step = None;
        for RemovalTask { id, uid, policy, pending, step } in
            self.removal_tasks(removal, ids, inventory, work_state, &mut progress, requeue).await
        {
            if unfinished_step.is_some() && step > unfinished_step {
                work_state.pending_removals.insert(id, pending);
                continue;
            }
            let PendingRemoval { tracked, since } = pending;
            let target = &tracked.target;
            let may_yet_appear = uid.is_empty() && !removal.is_last && since.elapsed() < REQUEST_LIFETIME;
            let wait_reason =
                match self.remove_object(&tracked, removal.owner, &uid, policy, &mut progress).await {
                    Ok(RemovalOutcome::Absent) if may_yet_appear => {
                        requeue.at(since + REQUEST_LIFETIME);
                        work_state.pending_removals.insert(id, PendingRemoval { tracked, since });
                        continue;
                    }
                    Ok(RemovalOutcome::Absent | RemovalOutcome::Done) => {
                        inventory.remove(&id);
                        continue;
                    }
                    Ok(RemovalOutcome::Waiting(cause)) => Some(format!("{target} {cause}")),
                    Err(error) if error.is_stale() => {
                        requeue.within(retry_after(since.elapsed()));
                        None
                    }
                    Err(error) => {
                        tracing::warn!(object = %target, %error, "cannot remove the object");
                        self.discovery.invalidate_on(&error, &target.kind);
                        requeue.within(self.sync_interval);
                        Some(format!("cannot remove {target}: {error}"))
                    }
                };
            progress.wait_reason = progress.wait_reason.or(wait_reason);
            unfinished_step = unfinished_step.or(step);
            if !tracked.is_watched() {
                requeue.within(self.sync_interval);
            }
            work_state.pending_removals.insert(id, PendingRemoval { tracked, since });
        }
        progress
    }

    /// The objects in `ids` that need a request, in the order of their steps.
    async fn removal_tasks(
        &self,
        removal: &RemovalParams<'_, impl Fn(&TargetObject, &str) -> RemovalPolicy>,
        ids: Vec<ResourceIdentifier>,
        inventory: &mut Inventory,
        work_state: &mut WorkState,
        progress: &mut RemovalProgress,
        requeue: &mut RequeueTimer,
    ) -> Vec<RemovalTask> {
        let mut tasks = Vec::new();
        let mut watched = std::mem::take(&mut work_state.pending_removals);
        for id in ids {
            let Some(entry) = inventory.get(&id) else { continue };
            let uid = entry.uid.clone();
            let target = match self.discovery.kind_of(entry).await {
                Ok(Some(kind)) => TargetObject::new(kind, &id.namespace, &id.name),
                Ok(None) => {
                    inventory.remove(&id);
                    continue;
                }
                Err(error) => {
                    progress.wait_reason.get_or_insert(format!("cannot look up {}: {error}", id.resource));
                    requeue.within(self.sync_interval);
                    continue;
                }
            };
            let policy = (removal.policy)(&target, &uid);
            match policy {
                RemovalPolicy::Forget => drop(inventory.remove(&id)),
                RemovalPolicy::Keep => progress.kept.extend((!uid.is_empty()).then_some(target)),
                RemovalPolicy::Delete | RemovalPolicy::DeleteWithData | RemovalPolicy::Orphan => {
                    let pending = match watched.remove(&id).filter(|pending| pending.tracked.target == target)
                    {
                        Some(pending) => pending,
                        None => PendingRemoval::new(self.tracker.track(&target, false, removal.key).await),
                    };
                    let step = DeletionStep::of(&pending.tracked, removal.by_waves).await;
                    tasks.push(RemovalTask {
                        id,
                        uid,
                        policy,
                        pending,
                        step: policy.deletes().then_some(step),
                    });
                }
            }
        }
        tasks.sort_by_key(|task| task.step);
        tasks
    }

    async fn remove_object(
        &self,
        tracked: &TrackedObject,
        owner: &Owner,
        uid: &str,
        policy: RemovalPolicy,
        progress: &mut RemovalProgress,
    ) -> Result<RemovalOutcome> {
        let target = &tracked.target;
        let live = match release_job(self, tracked).await {
            Ok(Some(live)) => live,
            Ok(None) => return Ok(RemovalOutcome::Absent),
            // The object is in the inventory without a uid, and an agent that may not read it never wrote it either.
            Err(error) if error.has_code(403) && uid.is_empty() => return Ok(RemovalOutcome::Done),
            Err(error) => return Err(error),
        };
        let object = live.parse(&target.kind)?;
        let other_works = self.other_works(owner, target, &live.uid);
        let candidate =
            RemovalCandidate { kind: &target.kind, object: &object, owner, recorded_uid: uid, other_works };
        let marks_to_leave = match candidate.action(policy) {
            RemovalAction::Wait => return Ok(waiting(&object)),
            RemovalAction::Release(marks) => Some(marks),
            RemovalAction::DeleteIfUnused(marks) => self.is_in_use(target, &object).await.then_some(marks),
            RemovalAction::Delete => None,
        };
        if let Some(state) = marks_to_leave {
            if state != owner.marks_on(&object) {
                let request = self.api.merge(
                    target,
                    live.preconditions(),
                    OwnershipMarks { owner, state }.patch(&object),
                );
                traced("release", target, tracked.write(request)).await?;
                progress.removed += 1;
            }
            return Ok(RemovalOutcome::Done);
        }
        if policy != RemovalPolicy::DeleteWithData {
            self.detach_claims(tracked, &live, &object).await?;
        }
        let deleted = traced("delete", target, self.api.delete(target, live.preconditions())).await;
        tracked.invalidate();
        deleted?;
        tracing::info!(object = %target, "deleted");
        progress.removed += 1;
        let Some(live) = tracked.read().await? else { return Ok(RemovalOutcome::Done) };
        Ok(waiting(&live.parse(&target.kind)?))
    }

    /// A Namespace or a CRD whose objects cannot all be listed counts as in use. Waiting for the list would block the
    /// deletion for as long as some unrelated API is down.
    pub(super) async fn is_in_use(&self, target: &TargetObject, object: &Value) -> bool {
        match self.api.find_contained_object(target, object).await {
            Ok(None) => return false,
            Ok(Some(occupant)) => {
                tracing::info!(object = %target, occupant, "keeping the object, as it is in use");
            }
            Err(error) => tracing::warn!(object = %target, %error, "keeping the object, as it may be in use"),
        }
        true
    }
}

impl DeletionStep {
    async fn of(tracked: &TrackedObject, by_waves: bool) -> Self {
        let kind = &tracked.target.kind;
        let rank = apply_rank(&kind.name);
        let live = if by_waves && rank > 0 { tracked.read().await.ok().flatten() } else { None };
        let directives =
            live.and_then(|live| live.parse(kind).ok()).map(|object| Directives::of_manifest(&object));
        // For a hook, `wave` is its weight.
        let wave =
            directives.filter(|directives| directives.hook.is_none()).map_or(0, |directives| directives.wave);
        Self { is_container: rank == 0, wave: Reverse(wave), rank: Reverse(rank) }
    }
}

fn waiting(object: &Value) -> RemovalOutcome {
    RemovalOutcome::Waiting(match &object["metadata"]["finalizers"] {
        Value::Null => "is terminating".to_owned(),
        finalizers => format!("waits for its finalizers {finalizers}"),
    })
}
