//! What this service reads of a replica set, and the patch that delivers a commit to it. No I/O.

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windrose_api::work::{
    BundleRef, CHANGE_ANNOTATION, CONFIRMATION_ANNOTATION, DELIVERY_ANNOTATION, Dependency, GitSource,
    Lifecycle, MESSAGE_ANNOTATION, REFRESH_ANNOTATION, RevisionOrigin, SOURCE_ANNOTATION, Source,
    SourceStatus, is_part,
};
use windrose_api::{HubService, TRACE_ANNOTATION, hash};
use windrose_controller::Preconditions;
use windrose_hub_cache::merge_patch;

use crate::git::GitVersion;

/// A replica set without its manifests.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "RawReplicaSet")]
pub(crate) struct SourcedReplicaSet {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub terminating: bool,
    pub source: Option<Source>,
    pub delivery: Option<Delivery>,
    pub refresh: Option<String>,
    /// The name of the bundle that may be delivered although it needs confirmation.
    pub confirmed: Option<String>,
    /// It is the last part of an app that version 0.1.0 has split.
    pub is_split: bool,
    pub status: Option<SourceStatus>,
}

/// The last commit that was written into the template. [`DELIVERY_ANNOTATION`] has it as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Delivery {
    /// The [`location_of`] the source at that time.
    pub location: String,
    #[serde(flatten)]
    pub version: GitVersion,
    pub bundle: String,
}

/// A commit that has been rendered and stored.
pub(crate) struct NewTemplate {
    pub delivery: Delivery,
    pub bundle: BundleRef,
    pub placeholders: Vec<Value>,
    /// The first line of the commit's message.
    pub subject: String,
    /// The trace context for the new generation.
    pub trace_stamp: Option<String>,
}

#[derive(Deserialize)]
struct RawReplicaSet {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    source: Option<Source>,
    depends_on: Vec<Dependency>,
}

#[derive(Default, Deserialize)]
struct Status {
    source: Option<SourceStatus>,
}

impl From<RawReplicaSet> for SourcedReplicaSet {
    fn from(RawReplicaSet { metadata, spec, status }: RawReplicaSet) -> Self {
        let mut annotations = metadata.annotations.unwrap_or_default();
        let name = metadata.name.unwrap_or_default();
        Self {
            uid: metadata.uid.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            terminating: metadata.deletion_timestamp.is_some(),
            source: spec.source,
            delivery: annotations.get(DELIVERY_ANNOTATION).and_then(|json| serde_json::from_str(json).ok()),
            refresh: annotations.remove(REFRESH_ANNOTATION),
            confirmed: annotations.remove(CONFIRMATION_ANNOTATION),
            is_split: spec.depends_on.iter().any(|dependency| is_part(&name, &dependency.name)),
            status: status.source,
        }
    }
}

impl SourcedReplicaSet {
    pub(crate) fn preconditions(&self) -> Preconditions<'_> {
        Preconditions { uid: &self.uid, resource_version: &self.resource_version }
    }

    /// The last delivery, unless the source has been pointed elsewhere since.
    pub(crate) fn delivery_from(&self, source: &GitSource) -> Option<&Delivery> {
        self.delivery.as_ref().filter(|delivery| delivery.location == location_of(source))
    }
}

/// A hash of what a source points at. New credentials do not change it.
pub(crate) fn location_of(GitSource { url, r#ref, version, path, secret_name: _ }: &GitSource) -> String {
    hash::of_json(json!([url, r#ref, version, path]))
}

impl NewTemplate {
    /// The merge patch for a replica set that has this `template`. This service's writes bypass the webhook, so it
    /// records the revision's origin itself.
    pub(crate) fn patch(&self, template: &Value) -> Value {
        let mut new = template.as_object().cloned().unwrap_or_default();
        let is_first = template["workload"]["manifests"][0].is_null();
        new.insert("workload".to_owned(), json!({"manifests": self.placeholders}));
        new.insert("bundle".to_owned(), json!(self.bundle));
        if let Some(Value::Object(lifecycle)) = new.get_mut("lifecycle") {
            // What was given for one version ends with it. Before the first, it is meant for that.
            lifecycle.retain(|field, _| {
                field != "hooks" && (is_first || !Lifecycle::ONE_VERSION_FIELDS.contains(&field.as_str()))
            });
        }
        new.retain(|field, value| field != "lifecycle" || *value != json!({}));
        let origin = RevisionOrigin::new(
            &HubService::Source.object_name(),
            &self.delivery.version.to_string(),
            &self.subject,
        );
        let annotations = json!({
            DELIVERY_ANNOTATION: json!(self.delivery).to_string(),
            CONFIRMATION_ANNOTATION: null,
            CHANGE_ANNOTATION: json!(origin).to_string(),
            SOURCE_ANNOTATION: origin.source,
            MESSAGE_ANNOTATION: origin.message,
            TRACE_ANNOTATION: self.trace_stamp,
        });
        let old = if template.is_object() { template } else { &json!({}) };
        let spec =
            json!({"manifestWorkTemplate": merge_patch::between(old, &new.into()), "rollbackRevision": null});
        json!({"metadata": {"annotations": annotations}, "spec": spec})
    }
}
