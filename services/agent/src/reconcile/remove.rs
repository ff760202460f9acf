//! Removes the objects that have left a work, or whose work has gone.

use std::cmp::Reverse;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use windrose_api::work::{Directives, ResourceIdentifier};

use super::disposal::{Departed, Disposal, Fate};
use super::pace::{Alarm, retry_after};
use super::runs::release_result;
use super::span::traced;
use super::{Agent, Memory, Subject};
use crate::cluster::{Result, Target, Tracked};
use crate::content::{Marks, Owner};
use crate::record::Entries;
use crate::work::rank;

/// How long the server may go on with a request whose sender has died or given up.
const REQUEST_LIFETIME: Duration = Duration::from_secs(60);

pub(super) struct Removal<'a, F> {
    pub(super) subject: &'a Subject,
    pub(super) owner: &'a Owner,
    /// Given the object and its recorded uid.
    pub(super) fate: F,
    /// The record goes next, and the garbage collector will take whatever turns up after that.
    pub(super) is_last: bool,
    /// The objects' sync waves count, the last one first.
    pub(super) by_waves: bool,
}

pub(super) struct Leaving {
    tracked: Tracked,
    since: Instant,
}

impl Leaving {
    pub(super) fn new(tracked: Tracked) -> Self {
        Self { tracked, since: Instant::now() }
    }
}

#[derive(Default)]
pub(super) struct Progress {
    /// How many objects were deleted or let go just now.
    pub(super) removed: i64,
    /// Why the first of those that linger does.
    pub(super) obstacle: Option<String>,
    /// The objects whose fate was to be kept.
    pub(super) kept: Vec<Target>,
}

/// An object that is to be deleted or let go.
struct Departure {
    id: ResourceIdentifier,
    uid: String,
    fate: Fate,
    leaving: Leaving,
    /// Deletion goes step by step, each after the objects of the one before are gone. `None` for an object
    /// that stays, which waits for nothing.
    step: Option<DeletionStep>,
}

/// The reverse of applying, so that an operator outlives its custom resources. Namespaces and CRDs come last
/// whatever their wave.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DeletionStep {
    is_container: bool,
    wave: Reverse<i32>,
    rank: Reverse<u8>,
}

enum Stage {
    Absent,
    Done,
    /// It is being deleted, and waits for this.
    Waiting(String),
}

impl Agent {
    /// Works on the objects in `left`, and takes those that are dealt with out of `entries`.
    pub(super) async fn remove(
        &self,
        removal: &Removal<'_, impl Fn(&Target, &str) -> Fate>,
        left: Vec<ResourceIdentifier>,
        entries: &mut Entries,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Progress {
        let mut progress = Progress::default();
        let mut unfinished_step = None;
        for Departure { id, uid, fate, leaving, step } in
            self.departures(removal, left, entries, memory, &mut progress, alarm).await
        {
            if unfinished_step.is_some() && step > unfinished_step {
                memory.leaving.insert(id, leaving);
                continue;
            }
            let Leaving { tracked, since } = leaving;
            let target = &tracked.target;
            let may_yet_appear = uid.is_empty() && !removal.is_last && since.elapsed() < REQUEST_LIFETIME;
            let obstacle = match self.dispose(&tracked, removal.owner, &uid, fate, &mut progress).await {
                Ok(Stage::Absent) if may_yet_appear => {
                    alarm.at(since + REQUEST_LIFETIME);
                    memory.leaving.insert(id, Leaving { tracked, since });
                    continue;
                }
                Ok(Stage::Absent | Stage::Done) => {
                    entries.remove(&id);
                    continue;
                }
                Ok(Stage::Waiting(cause)) => Some(format!("{target} {cause}")),
                Err(error) if error.is_stale() => {
                    alarm.within(retry_after(since.elapsed()));
                    None
                }
                Err(error) => {
                    tracing::warn!(object = %target, %error, "cannot remove");
                    self.discovery.learn_from(&error, &target.kind);
                    alarm.within(self.sync_interval);
                    Some(format!("cannot remove {target}: {error}"))
                }
            };
            progress.obstacle = progress.obstacle.or(obstacle);
            unfinished_step = unfinished_step.or(step);
            if !tracked.is_watched() {
                alarm.within(self.sync_interval);
            }
            memory.leaving.insert(id, Leaving { tracked, since });
        }
        progress
    }

    /// The objects in `left` that need a request, in the order of their steps.
    async fn departures(
        &self,
        removal: &Removal<'_, impl Fn(&Target, &str) -> Fate>,
        left: Vec<ResourceIdentifier>,
        entries: &mut Entries,
        memory: &mut Memory,
        progress: &mut Progress,
        alarm: &mut Alarm,
    ) -> Vec<Departure> {
        let mut departures = Vec::new();
        let mut watched = std::mem::take(&mut memory.leaving);
        for id in left {
            let Some(entry) = entries.get(&id) else { continue };
            let uid = entry.uid.clone();
            let target = match self.discovery.kind_of(entry).await {
                Ok(Some(kind)) => Target::new(kind, &id.namespace, &id.name),
                Ok(None) => {
                    entries.remove(&id);
                    continue;
                }
                Err(error) => {
                    progress.obstacle.get_or_insert(format!("cannot look up {}: {error}", id.resource));
                    alarm.within(self.sync_interval);
                    continue;
                }
            };
            let fate = (removal.fate)(&target, &uid);
            match fate {
                Fate::Forget => drop(entries.remove(&id)),
                Fate::Keep => progress.kept.extend((!uid.is_empty()).then_some(target)),
                Fate::Delete | Fate::DeleteWithData | Fate::Orphan => {
                    let leaving = match watched.remove(&id).filter(|leaving| leaving.tracked.target == target)
                    {
                        Some(leaving) => leaving,
                        None => Leaving::new(self.tracker.track(&target, false, removal.subject).await),
                    };
                    let step = DeletionStep::of(&leaving.tracked, removal.by_waves).await;
                    departures.push(Departure {
                        id,
                        uid,
                        fate,
                        leaving,
                        step: fate.deletes().then_some(step),
                    });
                }
            }
        }
        departures.sort_by_key(|departure| departure.step);
        departures
    }

    async fn dispose(
        &self,
        tracked: &Tracked,
        owner: &Owner,
        uid: &str,
        fate: Fate,
        progress: &mut Progress,
    ) -> Result<Stage> {
        let target = &tracked.target;
        let live = match release_result(self, tracked).await {
            Ok(Some(live)) => live,
            Ok(None) => return Ok(Stage::Absent),
            // It was announced, but an agent that may not read it did not get to write it either.
            Err(error) if error.has_code(403) && uid.is_empty() => return Ok(Stage::Done),
            Err(error) => return Err(error),
        };
        let object = live.parse(&target.kind)?;
        let other_works = self.other_works(owner, target, &live.uid);
        let departed =
            Departed { kind: &target.kind, object: &object, owner, recorded_uid: uid, other_works };
        let marks_to_leave = match departed.disposal(fate) {
            Disposal::Wait => return Ok(waiting(&object)),
            Disposal::Release(marks) => Some(marks),
            Disposal::DeleteIfUnused(marks) => self.is_in_use(target, &object).await.then_some(marks),
            Disposal::Delete => None,
        };
        if let Some(state) = marks_to_leave {
            if state != owner.marks_on(&object) {
                let request = self.api.merge(target, live.guard(), Marks { owner, state }.patch(&object));
                traced("release", target, tracked.write(request)).await?;
                progress.removed += 1;
            }
            return Ok(Stage::Done);
        }
        if fate != Fate::DeleteWithData {
            self.detach_claims(tracked, &live, &object).await?;
        }
        let deleted = traced("delete", target, self.api.delete(target, live.guard())).await;
        tracked.doubt();
        deleted?;
        tracing::info!(object = %target, "deleted");
        progress.removed += 1;
        let Some(live) = tracked.read().await? else { return Ok(Stage::Done) };
        Ok(waiting(&live.parse(&target.kind)?))
    }

    /// A Namespace or a CRD whose objects cannot all be listed counts as in use. Waiting for the listing would
    /// hold up the deletion for as long as some unrelated API is down.
    async fn is_in_use(&self, target: &Target, object: &Value) -> bool {
        match self.api.occupant(target, object).await {
            Ok(None) => return false,
            Ok(Some(occupant)) => tracing::info!(object = %target, occupant, "keeping it, as it is in use"),
            Err(error) => tracing::warn!(object = %target, %error, "keeping it, as it may be in use"),
        }
        true
    }
}

impl DeletionStep {
    async fn of(tracked: &Tracked, by_waves: bool) -> Self {
        let kind = &tracked.target.kind;
        let rank = rank(&kind.name);
        let live = if by_waves && rank > 0 { tracked.read().await.ok().flatten() } else { None };
        let directives =
            live.and_then(|live| live.parse(kind).ok()).map(|object| Directives::of_manifest(&object));
        // A hook's number is its weight.
        let wave =
            directives.filter(|directives| directives.hook.is_none()).map_or(0, |directives| directives.wave);
        Self { is_container: rank == 0, wave: Reverse(wave), rank: Reverse(rank) }
    }
}

fn waiting(object: &Value) -> Stage {
    Stage::Waiting(match &object["metadata"]["finalizers"] {
        Value::Null => "is terminating".to_owned(),
        finalizers => format!("waits for its finalizers {finalizers}"),
    })
}
