//! Objects that several works declare.

use std::sync::Arc;

use serde_json::Value;
use windrose_api::work::{ResourceIdentifier, Retention, UpdateStrategyType};

use super::order::Order;
use super::{Agent, Subject};
use crate::cluster::Target;
use crate::content::Owner;
use crate::hub::Lookup;
use crate::record::Record;
use crate::work::Work;

/// What other works have to do with an object that one work gives up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum OtherWorks {
    None,
    /// They list it, and are giving it up too or only read it.
    List,
    Need,
}

impl Agent {
    pub(super) fn other_works(&self, owner: &Owner, target: &Target, uid: &str) -> OtherWorks {
        if self.contains_a_workload(owner, target) {
            return OtherWorks::Need;
        }
        let id = target.id();
        let interest = |record: Arc<Record>| {
            let needs_it = match self.live_work(&record) {
                _ if record.deleting => false,
                Some(work) if work.deleting => false,
                Some(work) => work.spec.as_ref().map_or(true, |spec| spec.writes(&id, &target.kind.name)),
                // The work is missing or on another hub, and its objects still run.
                None => record.uid_of(&id) == Some(uid),
            };
            if needs_it { OtherWorks::Need } else { OtherWorks::List }
        };
        self.records.others_listing(owner, &id).into_iter().map(interest).max().unwrap_or(OtherWorks::None)
    }

    /// Whether it is the Namespace or the CRD of an object that some work still wants, be it the one that gives
    /// it up. No agreement to lose data covers that object.
    fn contains_a_workload(&self, owner: &Owner, target: &Target) -> bool {
        let name = &*target.key.name;
        let contains = |id: &ResourceIdentifier| match target.kind.pair() {
            ("", "Namespace") => id.namespace == name,
            _ => name.split_once('.') == Some((&id.resource, &id.group)),
        };
        let wants_a_member = |record: Arc<Record>| {
            let mut members = record.entries.keys().filter(|id| contains(id));
            match self.live_work(&record) {
                _ if record.deleting => false,
                Some(work) if work.deleting => false,
                Some(work) => members.any(|id| work.spec.as_ref().map_or(true, |spec| spec.may_mean(id, ""))),
                None => record.owner != *owner && members.next().is_some(),
            }
        };
        Retention::of_kind(&target.kind.group, &target.kind.name) == Retention::KeepWhileInUse
            && self.records.all().into_iter().any(wants_a_member)
    }

    /// Whether a work of the present hub has applied the object.
    pub(super) fn is_adopted(&self, owner: &Owner, id: &ResourceIdentifier, uid: &str) -> bool {
        self.records.others_listing(owner, id).iter().any(|record| {
            let work = self.live_work(record).filter(|work| !work.deleting);
            let writes = work.is_some_and(|work| work.spec.as_ref().is_ok_and(|spec| !spec.only_reads(id)));
            writes && record.uid_of(id) == Some(uid)
        })
    }

    /// The work that had the object first, if its manifest differs. Of two that have shared the object, the
    /// older counts as the first.
    pub(super) fn conflicting_work(
        &self,
        order: &Order<'_>,
        record: &Record,
        target: &Target,
        object: Option<&Value>,
    ) -> Option<Arc<Work>> {
        let id = target.id();
        let has_object = |record: &Record| {
            record.uid_of(&id).is_some() || object.is_some_and(|object| record.owner.is_referenced_by(object))
        };
        let age = |record: &Record| (record.owner.created.clone(), record.owner.name.clone());
        let others = self.records.others_listing(&record.owner, &id);
        let earlier = others.iter().filter(|other| {
            !other.deleting && has_object(other) && (!has_object(record) || age(other) < age(record))
        });
        earlier.filter_map(|other| self.live_work(other)).find(|work| conflicts(order, work, target))
    }

    fn live_work(&self, record: &Record) -> Option<Arc<Work>> {
        let Subject::Work(name) = self.records.subject(record.owner.name.clone()) else { return None };
        let Lookup::Found(work) = self.hub.work(&name) else { return None };
        Some(work)
    }
}

fn conflicts(order: &Order<'_>, other: &Work, target: &Target) -> bool {
    let id = target.id();
    let Ok(spec) = &other.spec else { return false };
    let settings = spec.settings(&id);
    let keeps_content =
        |strategy| !matches!(strategy, UpdateStrategyType::ReadOnly | UpdateStrategyType::CreateOnly);
    // The API server arbitrates between field managers, field by field.
    let has_own_manager =
        order.settings.field_manager().is_some_and(|ours| Some(ours) != settings.field_manager());
    let manifest = spec.manifest_of(&id, &target.kind.name);
    !other.deleting
        && !order.work.is_sibling_of(other)
        && keeps_content(order.settings.strategy())
        && keeps_content(settings.strategy())
        && !has_own_manager
        && manifest.is_some_and(|manifest| manifest.digest() != order.manifest.digest())
}
