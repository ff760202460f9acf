//! The events about works: specs from a source, and status from an agent.

mod bundle;
mod delivery;
mod report;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use uuid::Uuid;

pub use self::bundle::{SliceRequest, SliceResponse};
pub use self::delivery::{Delivery, WireSpec, WorkPresence};
pub use self::report::{DELETED, StatusReport, is_agent_condition, status_hash};
use crate::{Event, MalformedEvent};

const METADATA: &str = "metadata";
const LOG_TRACING: &str = "logtracing";
const LOGGING_PREFIX: &str = "logging.open-cluster-management.io/";
/// A property of an MQTT packet holds less than 64 KiB, where annotations may hold 256.
const MAX_METADATA_BYTES: usize = 60_000;

/// The uid of a work that is not stored as a Kubernetes object. Every replica of its source derives the same one.
pub fn derived_uid(source: &str, cluster: &str, name: &str) -> String {
    let identity = format!("{source}-manifestworks.work.open-cluster-management.io-{cluster}-{name}");
    Uuid::new_v5(&Uuid::NAMESPACE_OID, identity.as_bytes()).to_string()
}

/// Whether `uid` is a [`derived_uid`], and so stays the same when a work is recreated. Kubernetes assigns random uids.
pub fn is_derived(uid: &str) -> bool {
    Uuid::try_parse(uid).is_ok_and(|uuid| uuid.get_version_num() == 5)
}

fn with_metadata(event: Event, metadata: &ObjectMeta) -> Event {
    let text = |metadata: &ObjectMeta| serde_json::to_string(metadata).unwrap_or_default();
    let mut json = text(metadata);
    let mut annotations = metadata.annotations.clone().unwrap_or_default();
    if json.len() > MAX_METADATA_BYTES {
        // The annotations that affect behaviour are all short.
        annotations.retain(|_, value| value.len() <= 256);
        json = text(&ObjectMeta { annotations: Some(annotations.clone()), ..metadata.clone() });
    }
    annotations.retain(|key, _| key.starts_with(LOGGING_PREFIX));
    event
        .with_text(METADATA, json)
        .with_text(LOG_TRACING, serde_json::to_string(&annotations).unwrap_or_default())
}

/// The work's metadata. Empty if the event has none.
fn metadata(event: &Event) -> Result<ObjectMeta, MalformedEvent> {
    let mut metadata: ObjectMeta = serde_json::from_str(event.text(METADATA).unwrap_or("{}"))
        .map_err(|error| MalformedEvent::new(format_args!("the event's metadata cannot be read: {error}")))?;
    let logging =
        event.text(LOG_TRACING).and_then(|json| serde_json::from_str::<BTreeMap<String, String>>(json).ok());
    for (key, value) in logging.into_iter().flatten().filter(|(key, _)| key.starts_with(LOGGING_PREFIX)) {
        metadata.annotations.get_or_insert_default().insert(key, value);
    }
    Ok(metadata)
}

#[cfg(test)]
mod tests;
