//! How two peers catch up. No events are buffered for a disconnected peer, so each asks for a resync after subscribing.
//! A third party's server may also drop events for a connected peer, so behind one they resync on a [`ResyncSchedule`].

mod parts;
mod schedule;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::parts::ResyncParts;
pub use self::schedule::ResyncSchedule;
use crate::event::missing;
use crate::{Action, DataType, Event, MalformedEvent};

const REQUEST_ID: &str = "windroseticket";
const CONFIRM: &str = "windroseconfirm";
const CHANGE_HASH: &str = "windrosechange";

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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownVersion {
    #[serde(rename = "resourceID")]
    pub id: String,
    /// A work's generation, or another object's resource version. With 0 the object is always sent.
    #[serde(rename = "resourceVersion")]
    pub version: i64,
    /// The [`change_hash`] that came with the work. Labels and annotations change it, and not the version.
    #[serde(rename = "windroseChange", skip_serializing_if = "Option::is_none")]
    pub change_hash: Option<u64>,
    /// The sequence id of the agent's latest report on the work, if that has been sent and may have been lost.
    #[serde(rename = "windroseReport", skip_serializing_if = "Option::is_none")]
    pub last_report: Option<i64>,
}

impl KnownVersion {
    pub fn new(id: impl Into<String>, version: i64) -> Self {
        Self { id: id.into(), version, ..Self::default() }
    }
}

/// Marks a work's event with a hash that differs whenever the agent should get the work again.
pub fn with_change_hash(event: Event, hash: u64) -> Event {
    event.with_text(CHANGE_HASH, hash.to_string())
}

pub fn change_hash(event: &Event) -> Option<u64> {
    event.text(CHANGE_HASH)?.parse().ok()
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

    /// Asks for these works whatever their status, as no status has an empty hash.
    pub fn for_works(uids: impl IntoIterator<Item = String>) -> Self {
        Self::new(uids.into_iter().map(|uid| (uid, String::new())))
    }

    pub fn uids(&self) -> impl Iterator<Item = &str> {
        self.hashes.iter().flatten().map(|status| status.id.as_str())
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
        let request = SpecResync::new(vec![KnownVersion::new("a", 2)], true);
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
