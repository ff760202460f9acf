//! The CloudEvents envelope, and its two encodings: protobuf for gRPC, and text properties for MQTT.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;
use windrose_proto::cloudevents::cloud_event_attribute_value::Attr;
use windrose_proto::cloudevents::{CloudEvent, CloudEventAttributeValue};

use crate::EventType;

const SPEC_VERSION: &str = "1.0";
const HEARTBEAT: &str = "io.open-cluster-management.cloudevents.heartbeat";
const PREFIX: &str = "ce-";
const CONTENT_TYPE: &str = "contenttype";
pub(crate) const JSON: &str = "application/json";

const CLUSTER: &str = "clustername";
pub(crate) const ORIGINAL_SOURCE: &str = "originalsource";
pub(crate) const RESOURCE_ID: &str = "resourceid";
pub(crate) const RESOURCE_VERSION: &str = "resourceversion";
pub(crate) const DELETION: &str = "deletiontimestamp";

/// Why an event cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct MalformedEvent(String);

impl MalformedEvent {
    pub fn new(why: impl fmt::Display) -> Self {
        Self(why.to_string())
    }
}

/// An event of CloudEvents 1.0 whose data, if any, is JSON.
#[derive(Clone, PartialEq)]
pub struct Event {
    pub kind: EventType,
    /// The id of the source or the agent that sent the event.
    pub source: String,
    id: String,
    /// Keyed by their names on the wire, which include the `ce-` prefix.
    attributes: BTreeMap<String, Attr>,
    pub(crate) data: Option<Bytes>,
}

/// Leaves out the data, which may hold Secrets.
impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {} for {:?}", self.kind, self.source, self.text(RESOURCE_ID))
    }
}

impl Event {
    /// An empty `cluster` addresses all clusters.
    pub fn new(kind: EventType, source: &str, cluster: &str) -> Self {
        let id = Uuid::new_v4().to_string();
        let attributes = BTreeMap::new();
        Self { kind, source: source.to_owned(), id, attributes, data: None }
            .with_time("time", Timestamp::now())
            .with_text(CLUSTER, cluster)
            .with_text(ORIGINAL_SOURCE, "")
    }

    /// The cluster that the event is about, according to its sender.
    pub fn cluster(&self) -> &str {
        self.text(CLUSTER).unwrap_or_default()
    }

    /// The uid of the object that the event is about.
    pub fn resource_id(&self) -> Result<&str, MalformedEvent> {
        self.text(RESOURCE_ID).filter(|id| !id.is_empty()).ok_or_else(|| missing(RESOURCE_ID))
    }

    /// Whether the event has a deletion timestamp. That attribute means deletion, whatever the action is.
    pub fn is_deletion(&self) -> bool {
        self.has(DELETION)
    }

    pub fn data<T: DeserializeOwned>(&self) -> Result<T, MalformedEvent> {
        let data = self.data.as_deref().ok_or_else(|| missing("data"))?;
        // serde's own message would quote the data.
        serde_json::from_slice(data).map_err(|error| {
            MalformedEvent::new(format_args!("the event's data cannot be read at column {}", error.column()))
        })
    }

    #[must_use]
    pub fn with_data(self, data: &impl Serialize) -> Self {
        // Serializing fails only for a map whose keys are not strings, and no event's data has one.
        Self { data: serde_json::to_vec(data).ok().map(Bytes::from), ..self }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.attribute(name).is_some()
    }

    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        match self.attribute(name)? {
            Attr::CeString(text) | Attr::CeUri(text) | Attr::CeUriRef(text) => Some(text),
            _ => None,
        }
    }

    pub(crate) fn integer(&self, name: &str) -> Result<i64, MalformedEvent> {
        match self.attribute(name) {
            Some(Attr::CeInteger(number)) => Ok((*number).into()),
            _ => self.text(name).and_then(|text| text.parse().ok()).ok_or_else(|| missing(name)),
        }
    }

    pub(crate) fn with_text(self, name: &str, text: impl Into<String>) -> Self {
        self.with(name, Attr::CeString(text.into()))
    }

    /// A number that is too large for a CloudEvents integer (32 bits) is sent as text.
    pub(crate) fn with_integer(self, name: &str, number: i64) -> Self {
        self.with(
            name,
            i32::try_from(number).map_or_else(|_| Attr::CeString(number.to_string()), Attr::CeInteger),
        )
    }

    pub(crate) fn with_time(self, name: &str, time: Timestamp) -> Self {
        let time = prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() };
        self.with(name, Attr::CeTimestamp(time))
    }

    fn with(mut self, name: &str, value: Attr) -> Self {
        self.attributes.insert(format!("{PREFIX}{name}"), value);
        self
    }

    fn attribute(&self, name: &str) -> Option<&Attr> {
        self.attributes.get(&format!("{PREFIX}{name}"))
    }

    /// An event that shows an agent that its stream is alive.
    pub fn heartbeat() -> CloudEvent {
        let id = Uuid::new_v4().to_string();
        let spec_version = SPEC_VERSION.to_owned();
        CloudEvent { id, spec_version, r#type: HEARTBEAT.to_owned(), ..CloudEvent::default() }
    }

    pub fn is_heartbeat(wire: &CloudEvent) -> bool {
        wire.r#type == HEARTBEAT
    }

    /// Every attribute as text, for a transport that has no types.
    pub(crate) fn properties(&self) -> Vec<(String, String)> {
        let required = [
            ("specversion", SPEC_VERSION.to_owned()),
            ("id", self.id.clone()),
            ("source", self.source.clone()),
            ("type", self.kind.to_string()),
        ];
        let as_text = |value: &Attr| match value {
            Attr::CeString(text) | Attr::CeUri(text) | Attr::CeUriRef(text) => Some(text.clone()),
            Attr::CeBoolean(flag) => Some(flag.to_string()),
            Attr::CeInteger(number) => Some(number.to_string()),
            Attr::CeTimestamp(time) => {
                Timestamp::new(time.seconds, time.nanos).ok().map(|timestamp| timestamp.to_string())
            }
            Attr::CeBytes(_) => None,
        };
        let others = self.attributes.iter().filter_map(|(name, value)| Some((name.clone(), as_text(value)?)));
        required.into_iter().map(|(name, text)| (format!("{PREFIX}{name}"), text)).chain(others).collect()
    }

    pub(crate) fn of_properties(
        properties: Vec<(String, String)>,
        data: Bytes,
    ) -> Result<Self, MalformedEvent> {
        let mut properties: BTreeMap<_, _> = properties.into_iter().collect();
        let [id, source, spec_version, r#type] = ["id", "source", "specversion", "type"]
            .map(|name| properties.remove(&format!("{PREFIX}{name}")).unwrap_or_default());
        let attributes =
            properties.into_iter().map(|(name, text)| (name, wrap(Attr::CeString(text)))).collect();
        CloudEvent { id, source, spec_version, r#type, attributes, binary_data: Some(data) }.try_into()
    }
}

pub(crate) fn missing(name: &str) -> MalformedEvent {
    MalformedEvent::new(format_args!("the event has no usable {name}"))
}

fn wrap(value: Attr) -> CloudEventAttributeValue {
    CloudEventAttributeValue { attr: Some(value) }
}

impl From<Event> for CloudEvent {
    fn from(Event { kind, source, id, attributes, data }: Event) -> Self {
        let content_type = data.is_some().then(|| (CONTENT_TYPE.to_owned(), Attr::CeString(JSON.to_owned())));
        Self {
            id,
            source,
            spec_version: SPEC_VERSION.to_owned(),
            r#type: kind.to_string(),
            attributes: attributes
                .into_iter()
                .chain(content_type)
                .map(|(name, value)| (name, wrap(value)))
                .collect(),
            binary_data: data,
        }
    }
}

impl TryFrom<CloudEvent> for Event {
    type Error = MalformedEvent;

    fn try_from(wire: CloudEvent) -> Result<Self, MalformedEvent> {
        if wire.spec_version != SPEC_VERSION {
            return Err(MalformedEvent::new("the event is not of CloudEvents 1.0"));
        }
        let ours = wire.attributes.into_iter().filter(|(name, _)| name.starts_with(PREFIX));
        Ok(Self {
            kind: wire.r#type.parse()?,
            source: wire.source,
            id: wire.id,
            attributes: ours.filter_map(|(name, value)| Some((name, value.attr?))).collect(),
            data: wire.binary_data.filter(|data| !data.is_empty()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Action, DataType};

    fn event() -> Event {
        Event::new(DataType::Works.spec(Action::Create), "kube", "edge")
            .with_integer(RESOURCE_VERSION, 7)
            .with_time(DELETION, Timestamp::from_second(86_400).unwrap())
            .with_data(&[1])
    }

    #[test]
    fn protobuf_has_prefixed_keys_and_typed_values() {
        let event = event();
        let mut wire = CloudEvent::from(event.clone());
        let keys =
            "ce-clustername ce-deletiontimestamp ce-originalsource ce-resourceversion ce-time contenttype";
        assert!(wire.attributes.keys().eq(keys.split(' ')));
        assert_eq!(wire.attributes["ce-resourceversion"].attr, Some(Attr::CeInteger(7)));
        assert!(matches!(wire.attributes["ce-time"].attr, Some(Attr::CeTimestamp(_))));
        assert!(matches!(wire.attributes["ce-deletiontimestamp"].attr, Some(Attr::CeTimestamp(_))));
        assert_eq!(wire.attributes["contenttype"].attr, Some(Attr::CeString("application/json".into())));
        assert!(wire.spec_version == "1.0" && Uuid::try_parse(&wire.id).is_ok());
        wire.attributes.insert("resourceid".into(), wrap(Attr::CeString("unprefixed".into())));
        assert_eq!(Event::try_from(wire).unwrap(), event);
        assert!(Event::try_from(Event::heartbeat()).is_err());
    }

    #[test]
    fn properties_are_text_and_read_like_the_typed_values() {
        let properties = event().properties();
        assert!(properties.contains(&("ce-deletiontimestamp".into(), "1970-01-02T00:00:00Z".into())));
        let read = Event::of_properties(properties, Bytes::new()).unwrap();
        assert_eq!(
            (read.cluster(), read.integer(RESOURCE_VERSION), read.is_deletion()),
            ("edge", Ok(7), true)
        );
        assert_eq!((read.source.as_str(), read.data), ("kube", None));
    }

    #[test]
    fn a_version_past_32_bits_travels_as_text() {
        let event = event().with_integer(RESOURCE_VERSION, 1 << 31);
        assert_eq!(
            (event.text(RESOURCE_VERSION), event.integer(RESOURCE_VERSION)),
            (Some("2147483648"), Ok(1 << 31))
        );
    }

    #[test]
    fn an_error_does_not_quote_the_data() {
        let error = event().with_data(&"hunter2").data::<u8>().unwrap_err();
        assert!(!error.to_string().contains("hunter2"), "{error}");
    }
}
