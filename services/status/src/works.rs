//! Validates ManifestWorks, and converts them to gRPC messages.

use serde_json::Value;
use tonic::Status;
use windrose_api::work::{FieldValue, FieldValueType, ManifestStatus, ManifestWork, check_manifests};
use windrose_grpc_server::{Resources, StoredResource, convert, errors};
use windrose_hub_cache::ObjectName;
use windrose_proto::v1;
use windrose_render::check_config_limits;

pub(crate) const WORKS: Resources<ManifestWork, v1::Work> = Resources::new(to_message);

pub(crate) fn validate(work: &Value) -> Result<(), Status> {
    check_manifests(&work["spec"])
        .and_then(|()| check_config_limits(&work["spec"]))
        .map_err(|error| errors::invalid(&format!("spec.{}", error.field), error.problem))
}

/// A work that names no cluster would go to the namespace `default`, which no agent reads.
pub(crate) fn require_cluster(document: &str, cluster: &str) -> Result<(), Status> {
    let lacks_namespace = |parsed: &windrose_document::Document| {
        parsed.value["metadata"]["namespace"].as_str().is_none_or(str::is_empty)
    };
    match cluster.is_empty()
        && windrose_document::parse(document).is_ok_and(|resources| resources.iter().any(lacks_namespace))
    {
        true => Err(errors::invalid("metadata.namespace", "must name the work's cluster")),
        false => Ok(()),
    }
}

fn to_message(stored: StoredResource) -> v1::Work {
    let manifests: Vec<ManifestStatus> = stored.field("/status/resourceStatus/manifests");
    let manifests = manifests.into_iter().map(|manifest| v1::ManifestStatus {
        object: Some(object_name(&ObjectName::from(&manifest.resource_meta))),
        conditions: convert::conditions(&manifest.conditions),
        feedback: (manifest.status_feedback.values.into_iter())
            .map(|value| (value.name, feedback_value(value.field_value)))
            .collect(),
    });
    v1::Work {
        conditions: convert::conditions(&stored.field("/status/conditions")),
        manifests: manifests.collect(),
        metadata: stored.metadata,
        document: stored.document,
    }
}

pub(crate) fn object_name(ObjectName { group, kind, namespace, name }: &ObjectName) -> v1::ObjectName {
    let [group, kind, namespace, name] = [group, kind, namespace, name].map(ToString::to_string);
    v1::ObjectName { group, kind, namespace, name }
}

pub(crate) fn feedback_value(field: FieldValue) -> v1::FeedbackValue {
    use v1::feedback_value::Value::{Boolean, Integer, Json, Text};
    let value = match field.r#type {
        FieldValueType::Integer => field.integer.map(Integer),
        FieldValueType::String => field.string.map(Text),
        FieldValueType::Boolean => field.boolean.map(Boolean),
        FieldValueType::JsonRaw => field.json_raw.map(Json),
    };
    v1::FeedbackValue { value }
}
