//! The works that have arrived as CloudEvents, each with the status to report. No I/O.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::condition::Condition;
use windrose_api::selector::is_label_value;
use windrose_api::work::{MAX_MANIFEST_BYTES, ManifestWorkStatus};
use windrose_cloudevents::DataType;
use windrose_cloudevents::resync::KnownVersion;
use windrose_cloudevents::work::{DELETED, Delivery, StatusReport, WireSpec, WorkPresence, is_derived};

use crate::delivered_work::DeliveredWork;
use crate::status;
use crate::work::{Work, WorkSpec, hub_namespace_of, version_of};

const SOURCE_LABEL: &str = "cloudevents.open-cluster-management.io/originalsource";
const DATA_TYPE_ANNOTATION: &str = "cloudevents.open-cluster-management.io/datatype";

/// The received works, by name.
#[derive(Default)]
pub(super) struct ReceivedWorks(pub HashMap<Arc<str>, ReceivedWork>);

/// The latest version of a work that its source has sent, and the agent's status for it.
pub(super) struct ReceivedWork {
    pub work: Arc<Work>,
    metadata: ObjectMeta,
    pub status: Arc<ManifestWorkStatus>,
    pub send_state: SendState,
    /// The work's objects are gone, and the source is to be told so.
    pub is_released: bool,
    /// The hash that the source sent with this version.
    pub change_hash: Option<u64>,
    /// The sequence id of the latest report, once that has left.
    pub published: Option<i64>,
}

/// Whether a work's status has been sent to its source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SendState {
    /// The status is from an earlier run of the agent.
    Restored,
    Unsent,
    Sent,
}

/// A work without a name goes by its uid.
pub(super) fn name_of(delivery: &Delivery) -> Arc<str> {
    delivery.metadata.name.as_deref().filter(|name| !name.is_empty()).unwrap_or(&delivery.uid).into()
}

impl ReceivedWorks {
    /// Stores a live or terminating work, unless a later version is cached. Returns whether it was stored.
    pub(super) fn insert(
        &mut self,
        delivery: Delivery,
        source: &str,
        saved_work: Option<&DeliveredWork>,
    ) -> bool {
        let name = name_of(&delivery);
        let deleting = delivery.presence != WorkPresence::Live;
        if self.0.get(&name).is_some_and(|received| received.is_later_than(&delivery)) {
            return false;
        }
        let before = self.0.remove(&name).filter(|received| received.work.uid == delivery.uid);
        // A uid that is derived from the name is the same for a work that was deleted and has come back.
        let is_back = !deleting && before.as_ref().is_some_and(|received| received.work.deleting);
        let (before, saved_work) = if is_back { (None, None) } else { (before, saved_work) };
        let Delivery { uid, generation, mut metadata, spec, status, .. } = delivery;
        let spec = match (spec, &before) {
            (Some(spec), _) => parse_spec(&spec, deleting),
            (None, Some(received)) if received.work.spec.is_ok() => received.work.spec.clone(),
            // Objects that are to stay have no owner, so removing the rest needs no spec.
            (None, _) => WorkSpec::parse("{}").map(Arc::new),
        };
        if is_label_value(source) {
            metadata.labels.get_or_insert_default().insert(SOURCE_LABEL.to_owned(), source.to_owned());
        }
        let annotations = metadata.annotations.get_or_insert_default();
        annotations.insert(DATA_TYPE_ANNOTATION.to_owned(), DataType::Works.name().to_owned());
        let trace = annotations.get(TRACE_ANNOTATION).cloned();
        let version = version_of(&uid, generation, annotations);
        let hub_namespace = hub_namespace_of(annotations);
        let published = before.as_ref().and_then(|received| received.published);
        let (status, send_state) = match before {
            Some(received) => (received.status, received.send_state),
            None => {
                let mut stored: ManifestWorkStatus =
                    status.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default();
                stored.conditions.retain(status::is_ours);
                let saved = saved_work
                    .filter(|delivered| delivered.uid == uid)
                    .and_then(|delivered| delivered.more_complete_than(&stored));
                (Arc::new(saved.cloned().unwrap_or(stored)), SendState::Restored)
            }
        };
        let labels = metadata.labels.clone().unwrap_or_default();
        let source = Some(source.into());
        let work = Work {
            name: name.clone(),
            uid,
            generation,
            version,
            labels,
            hub_namespace,
            trace,
            deleting,
            has_finalizer: true,
            source,
            spec,
        };
        self.0.insert(
            name,
            ReceivedWork {
                work: Arc::new(work),
                metadata,
                status,
                send_state,
                is_released: false,
                change_hash: None,
                published,
            },
        );
        true
    }

    pub(super) fn get_mut(&mut self, work: &Work) -> Option<&mut ReceivedWork> {
        let received = self.0.get_mut(&work.name);
        received
            .filter(|received| received.work.uid == work.uid && (received.work.deleting || !work.deleting))
    }
}

impl ReceivedWork {
    fn is_later_than(&self, delivery: &Delivery) -> bool {
        if self.work.uid != delivery.uid {
            let created =
                self.metadata.creation_timestamp.as_ref().zip(delivery.metadata.creation_timestamp.as_ref());
            return created.is_some_and(|(ours, theirs)| ours > theirs);
        }
        let is_older = delivery.generation != 0 && delivery.generation < self.work.generation;
        let is_deleted = self.work.deleting && delivery.generation <= self.work.generation;
        match delivery.presence {
            WorkPresence::Live => is_older || is_deleted,
            // A late deletion, from before the work was recreated with the same uid. Only Windrose sends a spec with a
            // deletion, and its generations keep rising.
            _ => is_older && delivery.spec.is_some() && is_derived(&delivery.uid),
        }
    }

    /// The work's entry in a resync request.
    pub(super) fn known_version(&self, lists_report: bool) -> KnownVersion {
        KnownVersion {
            id: self.work.uid.clone(),
            version: self.work.generation,
            change_hash: self.change_hash,
            last_report: self.published.filter(|_| lists_report && self.send_state == SendState::Sent),
        }
    }

    pub(super) fn report(&self) -> StatusReport {
        let Work { uid, generation, source, .. } = &*self.work;
        let mut status = (*self.status).clone();
        if self.is_released {
            let deleted = Condition::new(DELETED, true, "ManifestsDeleted", "the work's objects are gone");
            status.conditions.set(deleted.observed(*generation), Timestamp::now());
        }
        StatusReport {
            uid: uid.clone(),
            generation: *generation,
            metadata: self.metadata.clone(),
            source: source.as_deref().unwrap_or_default().to_owned(),
            sequence: StatusReport::next_sequence(),
            status,
        }
    }
}

/// Validates the spec too: an event passes no admission control, and an empty work would remove every object.
fn parse_spec(spec: &WireSpec, deleting: bool) -> Result<Arc<WorkSpec>, String> {
    match spec.manifests().iter().map(|manifest| manifest.get().len()).sum() {
        0 if !deleting => Err("the work has no manifests".to_owned()),
        size if !deleting && size > MAX_MANIFEST_BYTES => {
            Err(format!("the manifests come to {size} bytes, and the limit is {MAX_MANIFEST_BYTES}"))
        }
        _ => WorkSpec::parse(&spec.to_spec()).map(Arc::new),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Written like `a2`: a uid, with later letters created later, and a generation. `-` deletes it.
    fn delivery(word: &str) -> Delivery {
        let uid = &word[..1];
        let deleting = word.ends_with('-');
        let created = Timestamp::from_second(word.as_bytes()[0].into()).unwrap();
        let json = json!({"workload": {"manifests": [{"kind": word}]}}).to_string();
        Delivery {
            metadata: serde_json::from_value(json!({"name": "w", "creationTimestamp": created})).unwrap(),
            presence: if deleting { WorkPresence::Terminating } else { WorkPresence::Live },
            spec: (!deleting).then(|| WireSpec::of_spec(&json).unwrap().into()),
            ..Delivery::vanished(uid, None, word[1..2].parse().unwrap())
        }
    }

    #[test]
    fn nothing_is_turned_back_by_a_late_event() {
        for (first, second, is_taken) in [
            ("b2", "b3", true),
            ("b2", "b2", true),
            ("b2", "b0", true),
            ("b2", "b1", false),
            ("b2", "b1-", true),
            ("b2-", "b2", false),
            ("b2-", "b3", true),
            ("b2-", "c1", true),
            ("b2", "a9-", false),
        ] {
            let mut works = ReceivedWorks::default();
            assert!(works.insert(delivery(first), "s", None));
            assert_eq!(works.insert(delivery(second), "s", None), is_taken, "{first} {second}");
        }
    }

    #[test]
    fn a_work_that_comes_back_is_not_released_with_its_former_self() {
        let mut works = ReceivedWorks::default();
        works.insert(delivery("a2-"), "s", None);
        let deleted = works.0["w"].work.clone();
        works.get_mut(&deleted).unwrap().is_released = true;
        works.insert(delivery("a3"), "s", None);
        assert!(works.get_mut(&deleted).is_none() && !works.0["w"].report().is_deleted());
    }

    #[test]
    fn a_late_deletion_spares_a_planned_work_that_has_come_back() {
        let planned = windrose_cloudevents::work::derived_uid("s", "c", "w");
        for (uid, word, has_spec, is_taken) in [
            (&*planned, "a2-", true, false),
            (&*planned, "a4-", true, true),
            (&*planned, "a2-", false, true),
            ("restored", "a2-", true, true),
        ] {
            let mut works = ReceivedWorks::default();
            works.insert(Delivery { uid: uid.into(), ..delivery("a3") }, "s", None);
            let deletion = Delivery { uid: uid.into(), spec: has_spec.then(Arc::default), ..delivery(word) };
            assert_eq!(works.insert(deletion, "s", None), is_taken, "{uid} {word} {has_spec}");
        }
    }

    #[test]
    fn a_deletion_keeps_the_last_spec_and_an_empty_work_is_not_applied() {
        let mut works = ReceivedWorks::default();
        let mut manifests = |delivery| {
            works.insert(delivery, "s", None);
            works.0["w"].work.spec.clone().map(|spec| spec.manifests.len())
        };
        assert_eq!([manifests(delivery("a1")), manifests(delivery("a2-"))], [Ok(1), Ok(1)]);
        assert!(manifests(Delivery { spec: Some(Arc::default()), ..delivery("b1") }).is_err());
        assert_eq!(manifests(delivery("b2-")), Ok(0));
    }

    #[test]
    fn manifests_past_the_limit_are_not_applied() {
        for (size, is_applied) in [(512_000, true), (512_001, false)] {
            let manifest = json!({"kind": "x".repeat(size - r#"{"kind":""}"#.len())});
            let spec =
                WireSpec::of_spec(&json!({"workload": {"manifests": [manifest]}}).to_string()).unwrap();
            assert_eq!(parse_spec(&spec, false).is_ok(), is_applied);
        }
    }

    #[test]
    fn an_update_keeps_the_status() {
        let mut works = ReceivedWorks::default();
        works.insert(delivery("a1"), "s", None);
        let status = works.0["w"].status.clone();
        works.insert(delivery("a2"), "s", None);
        assert!(Arc::ptr_eq(&works.0["w"].status, &status));
    }
}
