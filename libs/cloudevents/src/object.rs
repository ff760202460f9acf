//! Every data type but works: the event carries the whole Kubernetes object.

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
    // An object that is terminating keeps its data, which tells it from one that is gone.
    match field("deletionTimestamp").parse() {
        Ok(time) => event.with_time(DELETION, time),
        Err(_) => event,
    }
}

/// Says that the object no longer exists.
pub fn removal(kind: EventType, source: &str, cluster: &str, uid: &str) -> Event {
    Event::new(kind, source, cluster).with_text(RESOURCE_ID, uid).with_time(DELETION, Timestamp::now())
}

pub fn is_removal(event: &Event) -> bool {
    event.deletes() && event.data.is_none()
}
