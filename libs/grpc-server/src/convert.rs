//! From Kubernetes' types to the API's messages.

use jiff::Timestamp;
use kube::api::ObjectMeta;
use windrose_api::condition::{ConditionStatus, Conditions};
use windrose_controller::Key;
use windrose_proto::v1;

pub fn conditions(conditions: &Conditions) -> Vec<v1::Condition> {
    let convert = |condition: &windrose_api::condition::Condition| v1::Condition {
        r#type: condition.r#type.clone(),
        status: match condition.status {
            ConditionStatus::True => v1::ConditionStatus::True,
            ConditionStatus::False => v1::ConditionStatus::False,
            ConditionStatus::Unknown => v1::ConditionStatus::Unknown,
        }
        .into(),
        reason: condition.reason.clone(),
        message: condition.message.clone(),
        observed_generation: condition.observed_generation.unwrap_or_default(),
        transition_time: Some(time(condition.last_transition_time)),
    };
    conditions.iter().map(convert).collect()
}

pub fn name(key: &Key) -> v1::ResourceName {
    v1::ResourceName { namespace: key.namespace.to_string(), name: key.name.to_string() }
}

/// A count, for an `int32` field.
pub fn count(count: usize) -> i32 {
    i32::try_from(count).unwrap_or(i32::MAX)
}

pub(crate) fn metadata(meta: ObjectMeta) -> v1::Metadata {
    v1::Metadata {
        namespace: meta.namespace.unwrap_or_default(),
        name: meta.name.unwrap_or_default(),
        uid: meta.uid.unwrap_or_default(),
        generation: meta.generation.unwrap_or_default(),
        labels: meta.labels.unwrap_or_default(),
        create_time: meta.creation_timestamp.map(|stamp| time(stamp.0)),
        delete_time: meta.deletion_timestamp.map(|stamp| time(stamp.0)),
    }
}

/// Kubernetes keeps whole seconds.
pub fn time(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: 0 }
}
