//! The status feedback of a work: the values that its feedback rules read from its objects.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windrose_api::work::{FeedbackValue, FieldValue, FieldValueType, MASK, ManifestWorkStatus};

use crate::ObjectName;

/// The feedback values of one object. Direct delivery stores this type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feedback {
    object: ObjectName,
    values: Vec<FeedbackValue>,
}

/// One feedback value, with the object that it was read from.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectFeedbackValue {
    pub object: ObjectName,
    pub value: FeedbackValue,
}

impl Feedback {
    /// The feedback of each object that has any. Text from a Secret is masked, since feedback is stored and shown.
    pub fn of(status: &ManifestWorkStatus) -> Vec<Self> {
        let manifests = status.resource_status.manifests.iter();
        let feedback = manifests.filter(|manifest| !manifest.status_feedback.is_empty()).map(|manifest| {
            let mut values = manifest.status_feedback.values.clone();
            if manifest.resource_meta.kind == "Secret" {
                values.iter_mut().for_each(|value| mask(&mut value.field_value));
            }
            Self { object: (&manifest.resource_meta).into(), values }
        });
        feedback.collect()
    }

    /// Flattens the feedback into single values, each with its object.
    pub fn readings(all: &[Self]) -> Box<[ObjectFeedbackValue]> {
        let values =
            all.iter().flat_map(|feedback| feedback.values.iter().map(|value| (&feedback.object, value)));
        values
            .map(|(object, value)| ObjectFeedbackValue { object: object.clone(), value: value.clone() })
            .collect()
    }

    /// The feedback as a JSON list, in the form that rollout gates' checks see. `None` if there is none.
    pub fn json_list(all: &[Self]) -> Option<Box<str>> {
        let objects = all.iter().map(|Self { object, values }| {
            let feedback: Value =
                values.iter().map(|value| (value.name.clone(), json_value(&value.field_value))).collect();
            json!({"kind": object.kind, "namespace": object.namespace, "name": object.name,
                   "feedback": feedback})
        });
        (!all.is_empty()).then(|| objects.collect::<Value>().to_string().into())
    }
}

fn mask(value: &mut FieldValue) {
    if value.string.is_some() || value.json_raw.is_some() {
        value.r#type = FieldValueType::String;
        value.string = Some(MASK.to_owned());
        value.json_raw = None;
    }
}

fn json_value(FieldValue { r#type, integer, string, boolean, json_raw }: &FieldValue) -> Value {
    match r#type {
        FieldValueType::Integer => json!(integer),
        FieldValueType::String => json!(string),
        FieldValueType::Boolean => json!(boolean),
        FieldValueType::JsonRaw => json_raw.as_ref().and_then(|raw| raw.parse().ok()).unwrap_or_default(),
    }
}
