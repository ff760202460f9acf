//! Objects that several works declare.

use std::sync::Arc;

use serde_json::Value;
use windrose_api::work::{ResourceIdentifier, Retention, UpdateStrategyType};

use super::task::ApplyTask;
use super::{Reconciler, WorkKey};
use crate::applied_work::AppliedWork;
use crate::cluster::TargetObject;
use crate::content::Owner;
use crate::hub::WorkLookup;
use crate::work::Work;

/// How other works use an object that one work no longer applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum OtherWorksUse {
    None,
    /// Another inventory lists the object, but that work is removing it too or only reads it.
    List,
    /// Another work still needs the object.
    Need,
}

impl Reconciler {
    pub(super) fn other_works(&self, owner: &Owner, target: &TargetObject, uid: &str) -> OtherWorksUse {
        if self.contains_a_workload(owner, target) {
            return OtherWorksUse::Need;
        }
        let id = target.id();
        let usage = |applied_work: Arc<AppliedWork>| {
            let needs_object = match self.live_work(&applied_work) {
                _ if applied_work.deleting => false,
                Some(work) if work.deleting => false,
                Some(work) => work.spec.as_ref().map_or(true, |spec| spec.writes(&id, &target.kind.name)),
                // The work is missing or on another hub, and its objects still run.
                None => applied_work.uid_of(&id) == Some(uid),
            };
            if needs_object { OtherWorksUse::Need } else { OtherWorksUse::List }
        };
        self.applied_works
            .others_listing(owner, &id)
            .into_iter()
            .map(usage)
            .max()
            .unwrap_or(OtherWorksUse::None)
    }

    /// Whether `target` is the Namespace or the CRD of an object that some work still wants, including the work that
    /// removes `target`. No consent to data loss covers that object.
    fn contains_a_workload(&self, owner: &Owner, target: &TargetObject) -> bool {
        let name = &*target.key.name;
        let contains = |id: &ResourceIdentifier| match target.kind.group_kind() {
            ("", "Namespace") => id.namespace == name,
            _ => name.split_once('.') == Some((&id.resource, &id.group)),
        };
        let wants_a_member = |applied_work: Arc<AppliedWork>| {
            let mut members = applied_work.inventory.keys().filter(|id| contains(id));
            match self.live_work(&applied_work) {
                _ if applied_work.deleting => false,
                Some(work) if work.deleting => false,
                Some(work) => {
                    members.any(|id| work.spec.as_ref().map_or(true, |spec| spec.may_refer_to(id, "")))
                }
                None => applied_work.owner != *owner && members.next().is_some(),
            }
        };
        Retention::of_kind(&target.kind.group, &target.kind.name) == Retention::KeepWhileInUse
            && self.applied_works.all().into_iter().any(wants_a_member)
    }

    /// Whether a work of the present hub has applied the object.
    pub(super) fn is_adopted(&self, owner: &Owner, id: &ResourceIdentifier, uid: &str) -> bool {
        self.applied_works.others_listing(owner, id).iter().any(|applied_work| {
            let work = self.live_work(applied_work).filter(|work| !work.deleting);
            let writes = work.is_some_and(|work| work.spec.as_ref().is_ok_and(|spec| !spec.only_reads(id)));
            writes && applied_work.uid_of(id) == Some(uid)
        })
    }

    /// The work that has the object with a different manifest, and keeps it. `is_applied` says that the task's
    /// manifest was applied before, so that a write would only repair the object.
    pub(super) fn conflicting_work(
        &self,
        task: &ApplyTask<'_>,
        is_applied: bool,
        applied_work: &AppliedWork,
        target: &TargetObject,
        object: Option<&Value>,
    ) -> Option<Arc<Work>> {
        let id = target.id();
        let has_object = |applied_work: &AppliedWork| {
            applied_work.uid_of(&id).is_some()
                || object.is_some_and(|object| applied_work.owner.is_referenced_by(object))
        };
        let age = |applied_work: &AppliedWork| {
            (applied_work.owner.created.clone(), applied_work.owner.name.clone())
        };
        let keeps_object = |other: &AppliedWork, other_work: &Work| {
            !has_object(applied_work)
                || match (task.work.is_of_a_team(), other_work.is_of_a_team()) {
                    (false, false) => age(other) < age(applied_work),
                    (false, true) => false,
                    (true, false) => true,
                    // Otherwise the older of two rollouts could change an object behind the other's approval gate.
                    (true, true) => !is_applied,
                }
        };
        let others = self.applied_works.others_listing(&applied_work.owner, &id);
        others.iter().filter(|other| !other.deleting && has_object(other)).find_map(|other| {
            self.live_work(other).filter(|work| keeps_object(other, work) && conflicts(task, work, target))
        })
    }

    fn live_work(&self, applied_work: &AppliedWork) -> Option<Arc<Work>> {
        let WorkKey::Work(name) = self.applied_works.key_of(applied_work.owner.name.clone()) else {
            return None;
        };
        let WorkLookup::Found(work) = self.hub.work(&name) else { return None };
        Some(self.bundles.expanded(work))
    }

    /// Whether `work` is an earlier part of an app whose own work declares the object now. The two would otherwise
    /// revert each other's writes until the hub has deleted the part.
    pub(super) fn has_moved_out_of(&self, work: &Work, target: &TargetObject) -> bool {
        let declares_it = |whole: Arc<Work>| {
            let spec = &self.bundles.expanded(whole).spec;
            spec.as_ref().map_or(true, |spec| spec.manifest_of(&target.id(), &target.kind.name).is_some())
        };
        let is_whole =
            |other: &Arc<Work>| other.is_of_same_app(work) && !other.is_earlier_part() && !other.deleting;
        work.is_earlier_part() && self.hub.works().into_iter().filter(is_whole).any(declares_it)
    }
}

fn conflicts(task: &ApplyTask<'_>, other: &Work, target: &TargetObject) -> bool {
    let id = target.id();
    let is_rival = !other.deleting && !task.work.may_take_objects_of(other);
    // A work whose manifests are not known, as before its bundle is loaded, keeps what it has.
    let Ok(spec) = &other.spec else { return is_rival };
    let settings = spec.settings(&id);
    let is_team = task.work.is_of_a_team();
    let overwrites =
        !matches!(task.settings.strategy(), UpdateStrategyType::ReadOnly | UpdateStrategyType::CreateOnly);
    let other_keeps_content = match settings.strategy() {
        UpdateStrategyType::ReadOnly => false,
        UpdateStrategyType::CreateOnly => is_team,
        _ => true,
    };
    // The API server arbitrates between field managers, field by field. A team could force its way past a gate so.
    let has_own_manager =
        !is_team && task.settings.field_manager().is_some_and(|ours| Some(ours) != settings.field_manager());
    let manifest = spec.manifest_of(&id, &target.kind.name);
    is_rival
        && overwrites
        && other_keeps_content
        && !has_own_manager
        && manifest.is_some_and(|manifest| manifest.content_hash() != task.manifest.content_hash())
}
