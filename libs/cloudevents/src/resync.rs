//! How two peers catch up. No events are buffered for a disconnected peer, so each asks for a resync after subscribing.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::event::missing;
use crate::{Action, DataType, Event, MalformedEvent};

const REQUEST_ID: &str = "windroseticket";
const CONFIRM: &str = "windroseconfirm";

/// An agent's request for every object whose version differs from the one that it has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpecResync {
    pub known: Vec<KnownVersion>,
    /// An id for this request. A Windrose source repeats it in an event that marks the end of the response.
    pub request_id: Option<String>,
    /// Asks a Windrose source to check with its store first, as the agent may delete objects based on the response.
    pub confirm: bool,
}

/// The version of one object that an agent already has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownVersion {
    #[serde(rename = "resourceID")]
    pub id: String,
    /// A work's generation, or another object's resource version. With 0 the object is always sent.
    #[serde(rename = "resourceVersion")]
    pub version: i64,
}

/// The data of a [`SpecResync`] event, as it is on the wire.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SpecResyncData {
    resource_versions: Option<Vec<KnownVersion>>,
}

impl SpecResync {
    /// A request with a random id.
    pub fn new(known: Vec<KnownVersion>, confirm: bool) -> Self {
        Self { known, request_id: Some(Uuid::new_v4().to_string()), confirm }
    }

    pub fn event(&self, data: DataType, agent: &str, cluster: &str) -> Event {
        let mut event = Event::new(data.spec(Action::Resync), agent, cluster)
            .with_data(&SpecResyncData { resource_versions: Some(self.known.clone()) });
        for (name, value) in
            [(REQUEST_ID, self.request_id.as_deref()), (CONFIRM, self.confirm.then_some("true"))]
        {
            if let Some(value) = value {
                event = event.with_text(name, value);
            }
        }
        event
    }

    pub fn of(event: &Event) -> Result<Self, MalformedEvent> {
        Ok(Self {
            known: event.data::<SpecResyncData>()?.resource_versions.unwrap_or_default(),
            request_id: event.text(REQUEST_ID).map(str::to_owned),
            confirm: event.has(CONFIRM),
        })
    }
}

/// The event that marks the end of the response to the request with this id.
pub fn end(data: DataType, source: &str, cluster: &str, request_id: &str) -> Event {
    Event::new(data.spec(Action::ResyncEnd), source, cluster).with_text(REQUEST_ID, request_id)
}

/// The id of the request that an [`end`] belongs to.
pub fn request_id(event: &Event) -> Result<&str, MalformedEvent> {
    event.text(REQUEST_ID).ok_or_else(|| missing(REQUEST_ID))
}

/// A source's request for the status of each work whose status hash differs. An empty list asks for all works.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatusResync {
    #[serde(rename = "statusHashes", default)]
    hashes: Option<Vec<KnownStatus>>,
}

/// The hash of the status that a source already has for one work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct KnownStatus {
    #[serde(rename = "resourceID")]
    id: String,
    #[serde(rename = "statusHash")]
    hash: String,
}

impl StatusResync {
    /// `known` has pairs of a work's uid and its status hash.
    pub fn new(known: impl IntoIterator<Item = (String, String)>) -> Self {
        Self { hashes: Some(known.into_iter().map(|(id, hash)| KnownStatus { id, hash }).collect()) }
    }

    /// An empty `cluster` addresses all clusters.
    pub fn event(&self, source: &str, cluster: &str) -> Event {
        Event::new(DataType::Works.status(Action::Resync), source, cluster).with_data(self)
    }

    pub fn asks_for(&self, id: &str, hash: impl Fn() -> String) -> bool {
        let known = self.hashes.as_deref().unwrap_or_default();
        known.is_empty() || known.iter().any(|status| status.id == id && status.hash != hash())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_request_for_specs_lists_numeric_versions() {
        let request = SpecResync::new(vec![KnownVersion { id: "a".into(), version: 2 }], true);
        let event = request.event(DataType::Works, "agent", "edge");
        let expected = json!({"resourceVersions": [{"resourceID": "a", "resourceVersion": 2}]});
        assert_eq!(event.data::<Value>().unwrap(), expected);
        assert_eq!(SpecResync::of(&event).unwrap(), request);
        assert_eq!(event.text(crate::event::ORIGINAL_SOURCE), Some(""));

        let foreign = Event::new(event.kind, "agent", "edge").with_data(&json!({"resourceVersions": null}));
        assert_eq!(SpecResync::of(&foreign).unwrap(), SpecResync::default());
    }

    #[test]
    fn status_is_asked_for_if_it_is_listed_and_differs_or_if_nothing_is_listed() {
        let event = StatusResync::new([("a".into(), "1".into())]).event("s", "");
        assert_eq!(event.data(), Ok(json!({"statusHashes": [{"resourceID": "a", "statusHash": "1"}]})));
        let request: StatusResync = event.data().unwrap();
        let asks = |id, hash: &str| request.asks_for(id, || hash.to_owned());
        assert_eq!([asks("a", "1"), asks("a", "2"), asks("b", "2")], [false, true, false]);
        assert!(StatusResync::new([]).asks_for("b", String::new));
    }
}
