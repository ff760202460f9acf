//! The values that a work's rules read from its objects.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windrose_api::work::{FeedbackValue, FieldValue, FieldValueType, ManifestWorkStatus};

use crate::ObjectName;

/// Those of one object. Direct delivery stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feedback {
    object: ObjectName,
    values: Vec<FeedbackValue>,
}

/// One feedback value.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub object: ObjectName,
    pub value: FeedbackValue,
}

impl Feedback {
    /// For each object that has any.
    pub fn of(status: &ManifestWorkStatus) -> Vec<Self> {
        let manifests = status.resource_status.manifests.iter().filter(|it| !it.status_feedback.is_empty());
        manifests
            .map(|it| Self { object: (&it.resource_meta).into(), values: it.status_feedback.values.clone() })
            .collect()
    }

    pub fn readings(all: &[Self]) -> Box<[Reading]> {
        let values = all.iter().flat_map(|it| it.values.iter().map(|value| (&it.object, value)));
        values.map(|(object, value)| Reading { object: object.clone(), value: value.clone() }).collect()
    }

    /// As a JSON list, in the form that gates see.
    pub fn text(all: &[Self]) -> Option<Box<str>> {
        let objects = all.iter().map(|Self { object, values }| {
            let feedback: Value = values.iter().map(|it| (it.name.clone(), plain(&it.field_value))).collect();
            json!({"kind": object.kind, "namespace": object.namespace, "name": object.name,
                   "feedback": feedback})
        });
        (!all.is_empty()).then(|| objects.collect::<Value>().to_string().into())
    }
}

fn plain(FieldValue { r#type, integer, string, boolean, json_raw }: &FieldValue) -> Value {
    match r#type {
        FieldValueType::Integer => json!(integer),
        FieldValueType::String => json!(string),
        FieldValueType::Boolean => json!(boolean),
        FieldValueType::JsonRaw => json_raw.as_ref().and_then(|it| it.parse().ok()).unwrap_or_default(),
    }
}
