//! Events of every data type except works. They carry the whole Kubernetes object.

use jiff::Timestamp;
use serde_json::Value;

use crate::event::{DELETION, RESOURCE_ID, RESOURCE_VERSION};
use crate::{Event, EventType};

pub fn event(kind: EventType, source: &str, cluster: &str, object: &Value) -> Event {
    let field = |name: &str| object["metadata"][name].as_str().unwrap_or_default();
    let event = Event::new(kind, source, cluster).with_text(RESOURCE_ID, field("uid")).with_data(object);
    let event = match field("resourceVersion") {
        "" => event,
        version => event.with_text(RESOURCE_VERSION, version),
    };
    // The event for a terminating object has data, and the event for one that is gone has none.
    match field("deletionTimestamp").parse() {
        Ok(time) => event.with_time(DELETION, time),
        Err(_) => event,
    }
}

/// An event which says that the object no longer exists.
pub fn removal(kind: EventType, source: &str, cluster: &str, uid: &str) -> Event {
    Event::new(kind, source, cluster).with_text(RESOURCE_ID, uid).with_time(DELETION, Timestamp::now())
}

pub fn is_removal(event: &Event) -> bool {
    event.is_deletion() && event.data.is_none()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Action, DataType};

    #[test]
    fn an_object_travels_whole_until_it_is_gone() {
        let kind = DataType::Clusters.spec(Action::Update);
        for deleted in [None, Some("2026-01-01T00:00:00Z")] {
            let object =
                json!({"metadata": {"uid": "u", "resourceVersion": "12", "deletionTimestamp": deleted}});
            let event = event(kind, "kube", "a", &object);
            assert_eq!((event.resource_id(), event.text(RESOURCE_VERSION)), (Ok("u"), Some("12")));
            assert_eq!((event.data(), event.is_deletion()), (Ok(object), deleted.is_some()));
            assert!(!is_removal(&event));
        }
        assert!(is_removal(&removal(kind, "kube", "a", "u")));
    }
}
