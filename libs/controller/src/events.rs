use k8s_openapi::api::events::v1::Event;
use kube::api::ApiResource;
use kube::{Client, Resource};
use serde_json::json;

use crate::{ErrorExt, Key, Objects};

/// The API server refuses an Event with a longer note.
const MAX_NOTE_BYTES: usize = 1024;

/// Writes the Events that `kubectl describe` shows. One that cannot be written is logged and dropped.
///
/// Call it on a change, not on every reconcile. kube's recorder would fold repeats, but it also
/// folds a new cause into the note of an old one.
#[derive(Clone)]
pub struct Events {
    events: Objects,
    reporter: String,
}

impl Events {
    pub fn new(client: &Client, service: &str) -> Self {
        Self { events: Objects::of::<Event>(client), reporter: format!("windrose-{service}") }
    }

    pub async fn normal<K: Resource<DynamicType = ()>>(
        &self,
        key: &Key,
        uid: &str,
        reason: &str,
        note: &str,
    ) {
        self.publish(ApiResource::erase::<K>(&()), "Normal", key, uid, reason, note).await;
    }

    pub async fn warning<K: Resource<DynamicType = ()>>(
        &self,
        key: &Key,
        uid: &str,
        reason: &str,
        note: &str,
    ) {
        self.publish(ApiResource::erase::<K>(&()), "Warning", key, uid, reason, note).await;
    }

    async fn publish(
        &self,
        resource: ApiResource,
        severity: &str,
        key: &Key,
        uid: &str,
        reason: &str,
        note: &str,
    ) {
        let event = json!({
            "metadata": {"generateName": format!("{}-", resource.kind.to_lowercase())},
            "eventTime": format!("{:.6}", jiff::Timestamp::now()),
            "type": severity,
            "reason": reason,
            "action": "Reconcile",
            "note": note[..note.floor_char_boundary(MAX_NOTE_BYTES)],
            "reportingController": self.reporter,
            "reportingInstance": self.reporter,
            "regarding": {
                "apiVersion": resource.api_version,
                "kind": resource.kind,
                "namespace": key.namespace,
                "name": key.name,
                "uid": uid,
            },
        });
        let namespace = if key.namespace.is_empty() { "default" } else { &key.namespace };
        if let Err(error) = self.events.create(namespace, &event).await {
            tracing::warn!(reason, error = error.one_line(), "cannot write an Event");
        }
    }
}
