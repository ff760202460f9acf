//! Decides which events to send to an agent, from the desired objects and what the agent already has. No I/O.
//!
//! - An object is *deliverable* once its source allows it to be sent: a ManifestWork when it has its finalizer, a
//!   planned work when its plan shard and its revision can be read, and any other object always.
//! - An object is *withheld* while it is neither deliverable nor being deleted. It is not sent, the agent keeps any
//!   copy that it has, and the feed asks the source to make it deliverable.
//! - A *request id* is what Windrose's agent names a resync request by. The last event of the response repeats it, so
//!   the agent knows that the response is complete.
//!
//! The [crate's documentation](crate) defines *planned work*, *plan shard*, *tombstone* and *resync*.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use windrose_cloudevents::Action;
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::work::is_derived;

use crate::source::{ObjectVersion, Payload, SourceObject};

/// The objects that the agent is believed to have, by uid.
#[derive(Clone, Default)]
pub(super) struct AgentInventory {
    entries: HashMap<Arc<str>, KnownObject>,
    /// The version for which each work's status has been requested. Windrose's agent responds with a resync too, so
    /// requesting it twice would loop for ever.
    status_requested: HashMap<Arc<str>, i64>,
    /// Whether the agent is Windrose's, and not Open Cluster Management's.
    pub is_windrose: bool,
}

/// One object that the agent has.
#[derive(Clone)]
struct KnownObject {
    version: i64,
    /// `None` if the agent has not said, and this feed has not sent that version.
    change_hash: Option<u64>,
    /// `None` if the object is known only from the list in a resync request.
    sent: Option<LastSent>,
}

/// What this feed last sent for an object.
#[derive(Clone)]
struct LastSent {
    name: Arc<str>,
    /// The event was the deletion of a work, so the removal that follows need not be sent.
    is_work_deletion: bool,
}

/// One event that a feed has yet to send.
pub(super) enum SendStep {
    /// Sends an object. `is_new` is set if the agent cannot have had this version before.
    Send { desired: Arc<SourceObject>, action: Action, form: WorkForm, is_new: bool },
    /// Tells the agent that the source does not have this object, or this version of it.
    Remove { uid: Arc<str>, name: Option<Arc<str>>, version: i64, action: Action },
    /// Asks the agent to report on these works again, since the source lacks their status.
    RequestStatus { uids: Vec<Arc<str>> },
    /// Marks the end of the response to the resync request with this id.
    End { request_id: String },
}

/// The form in which a work is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum WorkForm {
    Plain,
    /// With the status, which an agent that has restarted no longer knows.
    WithStatus,
    /// The work as it was just before its deletion. Agents other than Windrose's read no spec from a deletion, and
    /// the last spec may say to keep the objects.
    BeforeDeletion,
}

/// Which cached objects must be verified against the API server before a plan is followed. If stale, they could make
/// the agent delete or roll back what it should keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum VerifyScope {
    #[default]
    None,
    /// Only the planned works: those that direct delivery stores in plan shards.
    Planned,
    All,
}

/// The events that bring an agent up to date.
#[derive(Default)]
pub(super) struct SendPlan {
    pub steps: Vec<SendStep>,
    /// The objects that cannot be sent until the source has made them deliverable.
    pub withheld: Vec<Arc<SourceObject>>,
    pub verify: VerifyScope,
    /// What the agent has once the steps are sent.
    pub agent: AgentInventory,
}

impl AgentInventory {
    /// Assumes that the agent has `objects`. For an agent that has sent no resync request, and gets only later
    /// changes.
    pub(super) fn assuming(objects: &[Arc<SourceObject>]) -> Self {
        let entries = objects
            .iter()
            .filter(|desired| desired.is_deliverable)
            .map(|desired| (desired.version.uid.clone(), KnownObject::of(desired)));
        Self { entries: entries.collect(), ..Self::default() }
    }

    /// Plans the events that give the agent `objects`. `status_lost` says that the source has just lost the status of
    /// some work.
    pub(super) fn plan(
        &self,
        objects: &[Arc<SourceObject>],
        resync: Option<&SpecResync>,
        status_lost: bool,
    ) -> SendPlan {
        let mut plan = SendPlan::default();
        plan.agent.is_windrose = resync.map_or(self.is_windrose, |request| request.request_id.is_some());
        let mut unmatched =
            resync.map_or_else(|| self.entries.clone(), |request| self.with_list(request, objects));
        // An agent that lists nothing may have restarted, with its objects still there.
        let is_in_doubt =
            |request: &SpecResync| request.confirm || (request.known.is_empty() && !objects.is_empty());
        plan.verify_if(resync.is_some_and(is_in_doubt), VerifyScope::All);

        let action = |action| if resync.is_some() { Action::ResyncResponse } else { action };
        let mut unreported = Vec::new();
        for desired in objects {
            let ObjectVersion { uid, number: version, .. } = &desired.version;
            let before = unmatched.remove(uid);
            let was_asked = self.status_requested.get(uid) == Some(version);
            let is_asked =
                !was_asked && (resync.is_some() || status_lost) && is_unreported(desired, before.as_ref());
            unreported.extend(is_asked.then(|| uid.clone()));
            plan.agent.status_requested.extend((was_asked || is_asked).then(|| (uid.clone(), *version)));
            // A withheld work needs no verification yet: it is checked again when it is sent.
            let may_be_stale = before.as_ref().is_some_and(|known| known.may_be_ahead_of(desired));
            plan.verify_if(may_be_stale && (resync.is_some() || !is_withheld(desired)), VerifyScope::All);
            plan.add_object(desired, before, action);
        }
        plan.steps.extend((!unreported.is_empty()).then_some(SendStep::RequestStatus { uids: unreported }));
        for (uid, known) in unmatched {
            plan.add_removal(uid, known, action(Action::Delete));
        }
        if let Some(request) = resync {
            plan.end_response_to(request);
        }
        plan
    }

    /// What the agent has, given the list in its resync request.
    ///
    /// That list replaces what is known of the desired objects. The other known objects stay: they were in transit
    /// while the agent made its list, and have been removed since.
    fn with_list(
        &self,
        request: &SpecResync,
        objects: &[Arc<SourceObject>],
    ) -> HashMap<Arc<str>, KnownObject> {
        let mut entries = self.entries.clone();
        for desired in objects {
            entries.remove(&desired.version.uid);
        }
        entries.extend(request.known.iter().map(|listed| {
            let earlier =
                self.entries.get(listed.id.as_str()).filter(|known| known.version == listed.version);
            let change_hash = listed.change_hash.or(earlier.and_then(|known| known.change_hash));
            (listed.id.as_str().into(), KnownObject { version: listed.version, change_hash, sent: None })
        }));
        entries
    }
}

/// Whether the source lacks the agent's report on the version that the agent has.
fn is_unreported(desired: &SourceObject, known: Option<&KnownObject>) -> bool {
    let agent_version = known.map_or(0, |known| known.version);
    // An agent can be ahead of a plan shard that was restored from a backup, and only its report shows that.
    (desired.lacks_status && agent_version >= desired.version.number)
        || (desired.is_planned() && agent_version > desired.version.number)
}

impl SendPlan {
    fn verify_if(&mut self, is_risky: bool, scope: VerifyScope) {
        self.verify = self.verify.max(if is_risky { scope } else { VerifyScope::None });
    }

    /// Adds the event for an object that the agent has and the source does not.
    fn add_removal(&mut self, uid: Arc<str>, KnownObject { version, sent, .. }: KnownObject, action: Action) {
        // A deleted planned work stays in its plan shard as a tombstone, so one that merely vanished means a lost
        // shard. An agent that is not Windrose's would delete it at once.
        let must_not_be_removed = !self.agent.is_windrose && is_derived(&uid);
        if must_not_be_removed || sent.as_ref().is_some_and(|sent| sent.is_work_deletion) {
            return;
        }
        // Removals go first, or an agent could apply one to a successor of the same name.
        self.steps.insert(0, SendStep::Remove { uid, name: sent.map(|sent| sent.name), version, action });
        self.verify = VerifyScope::All;
    }

    fn end_response_to(&mut self, request: &SpecResync) {
        self.steps.extend(request.request_id.clone().map(|request_id| SendStep::End { request_id }));
        if request.confirm && !self.withheld.is_empty() {
            // The agent would act on a list that lacks the withheld objects. Without the end marker, it asks again.
            self.steps.retain(|step| matches!(step, SendStep::Send { .. } | SendStep::RequestStatus { .. }));
        }
    }

    /// Adds the events for one desired object, of which the agent has the version `before`.
    fn add_object(
        &mut self,
        desired: &Arc<SourceObject>,
        before: Option<KnownObject>,
        action: impl Fn(Action) -> Action,
    ) {
        let ObjectVersion { ref uid, number: version, deleting } = desired.version;
        let mut agent_version = before.as_ref().map_or(0, |entry| entry.version);
        if is_withheld(desired) {
            self.withheld.push(desired.clone());
            self.agent.entries.extend(before.map(|entry| (uid.clone(), entry)));
            return;
        }
        self.agent.entries.insert(uid.clone(), KnownObject::of(desired));
        // The API server has been restored from a snapshot. An agent accepts no earlier version until it has dropped
        // its own.
        let is_restored =
            self.agent.is_windrose && agent_version > version && desired.work_metadata().is_some();
        if is_restored {
            let name = Some(desired.name.clone());
            self.steps.push(SendStep::Remove {
                uid: uid.clone(),
                name,
                version: agent_version,
                action: action(Action::Delete),
            });
            agent_version = 0;
        }
        let differs = |known: &KnownObject| known.change_hash.is_some_and(|hash| hash != desired.change_hash);
        let has_changed = match &before {
            Some(known) if known.sent.is_some() => differs(known),
            Some(known) if known.version == version && differs(known) => true,
            // The agent has cleaned up, and the work waits for someone else's finalizer.
            None if self.agent.is_windrose && is_released(desired) => false,
            _ => deleting || version == 0 || version > agent_version,
        };
        if !has_changed {
            return;
        }
        self.verify_if(deleting, if desired.is_planned() { VerifyScope::Planned } else { VerifyScope::All });
        let action = action(if before.is_some() { Action::Update } else { Action::Create });
        // An agent that has restarted lists nothing, but has reported on the works that it had.
        let is_new = version > agent_version
            && !deleting
            && (agent_version > 0 || before.is_none() && !is_reported(desired));
        let mut send =
            |form| self.steps.push(SendStep::Send { desired: desired.clone(), action, form, is_new });
        // Deleting raises the generation by one.
        if KnownObject::is_work_deletion(desired)
            && !self.agent.is_windrose
            && agent_version > 0
            && agent_version < version - 1
        {
            send(WorkForm::BeforeDeletion);
        }
        send(if self.agent.is_windrose && agent_version == 0 {
            WorkForm::WithStatus
        } else {
            WorkForm::Plain
        });
    }
}

fn is_withheld(desired: &SourceObject) -> bool {
    !desired.is_deliverable && !desired.version.deleting
}

fn is_released(desired: &SourceObject) -> bool {
    desired.version.deleting && !desired.is_deliverable && desired.work_metadata().is_some()
}

fn is_reported(desired: &SourceObject) -> bool {
    matches!(&desired.payload, Payload::Work(work) if work.status.is_some())
}

impl KnownObject {
    /// Whether the source's cache may be behind the agent. A listed object with no version could be at any.
    fn may_be_ahead_of(&self, desired: &SourceObject) -> bool {
        (self.sent.is_none() && self.version == 0) || self.version > desired.version.number
    }

    fn of(desired: &SourceObject) -> Self {
        let sent = LastSent { name: desired.name.clone(), is_work_deletion: Self::is_work_deletion(desired) };
        Self { version: desired.version.number, change_hash: Some(desired.change_hash), sent: Some(sent) }
    }

    fn is_work_deletion(desired: &SourceObject) -> bool {
        desired.version.deleting && matches!(desired.payload, Payload::Work(_) | Payload::Planned(_))
    }
}

/// Whether the cached objects `now` are at least as recent as the read `live` from the API server. `before` is the
/// cache from when that read began: an object that has appeared since is newer than the read.
pub(super) fn has_caught_up(
    before: &[Arc<SourceObject>],
    live: &[ObjectVersion],
    now: &[Arc<SourceObject>],
) -> bool {
    let mut cached: HashMap<_, _> =
        now.iter().map(|desired| (&desired.version.uid, &desired.version)).collect();
    let has_all = live.iter().all(|live| {
        cached
            .remove(&live.uid)
            .is_some_and(|version| version.number >= live.number && version.deleting >= live.deleting)
    });
    let old: HashSet<_> = before.iter().map(|desired| &desired.version.uid).collect();
    has_all && cached.iter().all(|(uid, version)| !old.contains(uid) && !version.deleting)
}
