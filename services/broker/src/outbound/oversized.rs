//! What becomes of a work whose event is too large for the external server. No I/O.

use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::condition::Condition;
use windrose_api::work::{APPLIED, ManifestWorkStatus};
use windrose_cloudevents::work::{Delivery, StatusReport, WorkPresence};
use windrose_cloudevents::{Event, EventTooLarge, OUTBOUND_SOURCE, resync};

/// The event without what the agent can do without: the stored status and, in a deletion, all but its hooks.
pub(super) fn smaller(event: &Event, is_for_windrose: bool) -> Option<Event> {
    let mut work = Delivery::of(event).ok()?;
    let had_status = work.status.take().is_some();
    if work.presence == WorkPresence::Terminating {
        let spec = work.spec?;
        // Other agents read no spec from a deletion, and may have missed the one that says to keep the objects.
        if !is_for_windrose && spec.orphans_objects() {
            return None;
        }
        work.spec = Some(Arc::new(spec.with_only_delete_hooks()));
    } else if !had_status {
        return None;
    }
    let smaller = work.event(event.kind.action, &event.source, event.cluster());
    Some(resync::with_change_hash(smaller, resync::change_hash(event)?))
}

/// The report that the hub makes in the agent's place. Any of the agent's own on this generation has a later sequence id.
pub(super) fn failure(work: Delivery, why: &EventTooLarge, since: Timestamp) -> StatusReport {
    let Delivery { uid, generation, metadata, .. } = work;
    let message = format!("the work is too large to send to the cluster: {why}");
    let mut status = ManifestWorkStatus::default();
    status
        .conditions
        .set(Condition::new(APPLIED, false, "EventTooLarge", message).observed(generation), since);
    StatusReport { uid, generation, metadata, source: OUTBOUND_SOURCE.to_owned(), sequence: 0, status }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use serde_json::value::RawValue;
    use windrose_cloudevents::Action;
    use windrose_cloudevents::work::WireSpec;

    use super::*;

    #[test]
    fn only_a_deletion_goes_without_its_manifests_and_never_without_its_policy_or_its_hooks() {
        let hook = json!({"metadata": {"annotations": {"helm.sh/hook": "pre-upgrade,pre-delete"}}});
        let spec =
            json!({"workload": {"manifests": [{}, hook]}, "deleteOption": {"propagationPolicy": "Orphan"}});
        let spec = Arc::new(WireSpec::of_spec(&spec.to_string()).unwrap());
        for (presence, has_status, is_for_windrose, manifests) in [
            (WorkPresence::Live, false, true, None),
            (WorkPresence::Live, true, true, Some(2)),
            (WorkPresence::Terminating, false, true, Some(1)),
            (WorkPresence::Terminating, false, false, None),
        ] {
            let status = has_status.then(|| RawValue::from_string("{}".into()).unwrap().into());
            let work =
                Delivery { presence, status, spec: Some(spec.clone()), ..Delivery::vanished("u", None, 1) };
            let event = resync::with_change_hash(work.event(Action::Update, "s", "c"), 1);
            let sent = smaller(&event, is_for_windrose).map(|event| Delivery::of(&event).unwrap());
            assert!(sent.iter().all(|work| work.status.is_none()));
            let spec = sent.and_then(|work| work.spec);
            assert!(spec.iter().all(|spec| spec.orphans_objects()));
            assert_eq!(spec.map(|spec| spec.manifests().len()), manifests, "{presence:?}");
        }
    }
}
