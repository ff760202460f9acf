//! The events that carry a work's status to its source.

use std::sync::atomic::{AtomicI64, Ordering};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use windrose_api::condition::{Condition, Conditions};
use windrose_api::work::{
    APPLIED, AVAILABLE, DEGRADED, DELETING, ManifestStatus, ManifestWorkStatus, PROGRESSING, PRUNE_PENDING,
    ResourceStatus,
};

use super::{metadata, with_metadata};
use crate::event::{ORIGINAL_SOURCE, RESOURCE_ID, RESOURCE_VERSION};
use crate::{Action, DataType, Event, EventTooLarge, MalformedEvent};

/// Condition: the work's objects are gone, and the source may drop it.
pub const DELETED: &str = "Deleted";

/// Condition: the status of the work's manifests was too large to send, and is left out.
const STATUS_TRUNCATED: &str = "StatusTruncated";

const SEQUENCE: &str = "sequenceid";
const STATUS_HASH: &str = "statushash";
/// The start of Snowflake ids, in milliseconds since 1970.
const SNOWFLAKE_EPOCH: i64 = 1_288_834_974_657;

/// A work's status, as an agent sends it.
#[derive(Clone, Debug, PartialEq)]
pub struct StatusReport {
    pub uid: String,
    /// The generation of the spec that the agent has.
    pub generation: i64,
    pub metadata: ObjectMeta,
    /// The source that the work came from.
    pub source: String,
    /// Rises with each report of one agent.
    pub sequence: i64,
    pub status: ManifestWorkStatus,
}

/// The data of a [`StatusReport`] event, as it is on the wire.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StatusData {
    conditions: Option<Conditions>,
    resource_status: Option<Vec<ManifestStatus>>,
    /// A Windrose extension.
    #[serde(skip_serializing_if = "Option::is_none")]
    traceparent: Option<String>,
}

impl StatusReport {
    /// A sequence id later than any that this process has given.
    pub fn next_sequence() -> i64 {
        // The time in milliseconds, above a counter of 12 bits that carries into it.
        static LAST: AtomicI64 = AtomicI64::new(0);
        let now = (Timestamp::now().as_millisecond() - SNOWFLAKE_EPOCH) << 12;
        LAST.fetch_max(now, Ordering::Relaxed);
        let tick = LAST.fetch_add(1, Ordering::Relaxed);
        // Sources compare only the ids of one node, and every agent is node 1.
        (tick >> 12) << 22 | 1 << 12 | tick & 0xfff
    }

    pub fn event(&self, action: Action, agent: &str, cluster: &str) -> Event {
        let ManifestWorkStatus { conditions, resource_status, traceparent } = self.status.clone();
        let data = StatusData {
            conditions: Some(conditions),
            resource_status: Some(resource_status.manifests),
            traceparent,
        };
        with_metadata(Event::new(DataType::Works.status(action), agent, cluster), &self.metadata)
            .with_text(RESOURCE_ID, &self.uid)
            .with_integer(RESOURCE_VERSION, self.generation)
            .with_text(ORIGINAL_SOURCE, &self.source)
            .with_text(SEQUENCE, self.sequence.to_string())
            .with_text(STATUS_HASH, status_hash(&self.status))
            .with_data(&data)
    }

    pub fn of(event: &Event) -> Result<Self, MalformedEvent> {
        let mut data: Value = event.data()?;
        // Go writes an empty list as null.
        let manifests = data.get_mut("resourceStatus").and_then(Value::as_array_mut);
        for manifest in manifests.into_iter().flatten().filter_map(Value::as_object_mut) {
            manifest.retain(|_, value| !value.is_null());
        }
        let data: StatusData = serde_json::from_value(data)
            .map_err(|error| MalformedEvent::new(format_args!("the status cannot be read: {error}")))?;
        Ok(Self {
            uid: event.resource_id()?.to_owned(),
            generation: event.integer(RESOURCE_VERSION)?,
            metadata: metadata(event)?,
            source: event.text(ORIGINAL_SOURCE).unwrap_or_default().to_owned(),
            sequence: event.integer(SEQUENCE)?,
            status: ManifestWorkStatus {
                conditions: data.conditions.unwrap_or_default(),
                resource_status: ResourceStatus { manifests: data.resource_status.unwrap_or_default() },
                traceparent: data.traceparent,
            },
        })
    }

    /// The report with only the work's own conditions, and one that says `why`.
    #[must_use]
    pub fn truncated(mut self, why: &EventTooLarge) -> Self {
        let message = format!("the status of the manifests is left out: {why}");
        let condition = Condition::new(STATUS_TRUNCATED, true, "EventTooLarge", message);
        self.status.conditions.set(condition.observed(self.generation), Timestamp::now());
        self.status.resource_status = ResourceStatus::default();
        self.metadata.annotations = None;
        self
    }

    pub fn is_deleted(&self) -> bool {
        self.status.conditions.is_true(DELETED)
    }
}

/// Whether an agent owns this condition of a work. A report replaces such conditions, and leaves the others.
pub fn is_agent_condition(condition: &Condition) -> bool {
    condition.reason.starts_with("ConditionRule")
        || [APPLIED, AVAILABLE, PROGRESSING, DEGRADED, DELETING, PRUNE_PENDING, "Contested", STATUS_TRUNCATED]
            .contains(&&*condition.r#type)
}

/// The SHA-256 of the status as Go would write it: keys sorted, some empty fields kept, HTML escaped.
pub fn status_hash(status: &ManifestWorkStatus) -> String {
    let conditions = |conditions: &Conditions| {
        let unobserved = |condition: &Condition| Condition {
            observed_generation: condition.observed_generation.filter(|&generation| generation != 0),
            ..condition.clone()
        };
        (!conditions.is_empty()).then(|| conditions.iter().map(unobserved).collect::<Vec<_>>())
    };
    let manifest =
        |ManifestStatus { resource_meta: meta, conditions: own, status_feedback }: &ManifestStatus| {
            json!({
                "resourceMeta": {
                    "ordinal": meta.ordinal, "group": meta.group, "version": meta.version, "kind": meta.kind,
                    "resource": meta.resource, "name": meta.name, "namespace": meta.namespace,
                },
                "statusFeedback": status_feedback,
                "conditions": conditions(own),
            })
        };
    let mut value = json!({"resourceStatus": {}});
    if let Some(conditions) = conditions(&status.conditions) {
        value["conditions"] = json!(conditions);
    }
    if !status.resource_status.is_empty() {
        value["resourceStatus"]["manifests"] =
            status.resource_status.manifests.iter().map(manifest).collect();
    }
    value.sort_all_objects();
    let escape = |text: String, sign: char| text.replace(sign, &format!("\\u{:04x}", u32::from(sign)));
    hex::encode(Sha256::digest(
        ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(value.to_string(), escape),
    ))
}
