//! What this service reads of a replica set, and the patch that delivers a version to it. No I/O.

use std::collections::BTreeSet;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windrose_api::cluster::placement_label_value;
use windrose_api::message::truncated_list;
use windrose_api::work::{
    BundleRef, CHANGE_ANNOTATION, CONFIRMATION_ANNOTATION, ClusterValue, DELIVERY_ANNOTATION, Dependency,
    Lifecycle, MESSAGE_ANNOTATION, PUSH_ANNOTATION, PlacementRef, REFRESH_ANNOTATION, RevisionOrigin,
    SOURCE_ANNOTATION, Source, SourceStatus, is_part,
};
use windrose_api::{HubService, TRACE_ANNOTATION, hash};
use windrose_controller::{Key, Preconditions};
use windrose_hub_cache::merge_patch;

use crate::fetch::{Location, LocationKind, SourceVersion};
use crate::rendering::{DeliveredVariant, Rendering, StoredRevision};

/// A replica set without its manifests.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "RawReplicaSet")]
pub(crate) struct SourcedReplicaSet {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub terminating: bool,
    pub source: Option<Source>,
    /// As [`windrose_hub_cache::Selections`] names them.
    pub placements: Vec<Key>,
    pub cluster_values: Vec<ClusterValue>,
    pub delivery: Option<Delivery>,
    pub refresh: Option<String>,
    pub pushed: Option<String>,
    /// The fingerprint of the rendering that may be delivered although it needs confirmation.
    pub confirmed: Option<String>,
    /// It is the last part of an app that version 0.1.0 has split.
    pub is_split: bool,
    pub status: Option<SourceStatus>,
}

/// The last version that was written into the template. [`DELIVERY_ANNOTATION`] has it as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Delivery {
    /// The hash of the source's location at that time.
    location: String,
    #[serde(flatten)]
    pub version: SourceVersion,
    /// The hash of the template's `bundle`.
    bundle: String,
    /// The hash of what about a cluster the version depends on.
    pub dimensions: String,
    pub variants: Vec<DeliveredVariant>,
    /// The name and a keyed hash of each of a chart's values.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    values: BTreeSet<(String, String)>,
    /// The bundle that has every credential which the app's chart has generated. Fan-out's collector reads this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub credentials: Option<String>,
}

/// A version that has been rendered and stored.
pub(crate) struct NewTemplate {
    pub delivery: Delivery,
    /// The `bundle` and the `workload.manifests`. `None` if the template has the same objects already.
    pub content: Option<(BundleRef, Vec<Value>)>,
    /// For the history, such as the first line of a commit's message.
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
    placement_refs: Vec<PlacementRef>,
    cluster_values: Vec<ClusterValue>,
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
        let namespace = metadata.namespace.unwrap_or_default();
        let to_key =
            |placement: &PlacementRef| Key::new(namespace.as_str(), placement_label_value(&placement.name));
        Self {
            placements: spec.placement_refs.iter().map(to_key).collect(),
            cluster_values: spec.cluster_values,
            pushed: annotations.remove(PUSH_ANNOTATION),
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

    /// Whether what has come of polling the `other` holds for this too, if the generation is the same.
    pub(crate) fn is_same_request(&self, other: &Self) -> bool {
        (&self.uid, &self.source, &self.refresh, &self.confirmed)
            == (&other.uid, &other.source, &other.refresh, &other.confirmed)
    }

    pub(crate) fn webhook_secret_name(&self) -> Option<&str> {
        self.source.as_ref()?.webhook_secret_name.as_deref()
    }

    /// The last delivery, unless the source has been pointed elsewhere since.
    pub(crate) fn delivery_from(&self, location: &Location) -> Option<&Delivery> {
        self.delivery.as_ref().filter(|delivery| delivery.location == location.hash())
    }

    /// A chart that is given no version stays at its first. Nobody has asked for its next major one.
    pub(crate) fn pinned(&self, location: &Location) -> Location {
        let is_open = location.kind != LocationKind::Git && location.range.is_none();
        let first = self
            .delivery_from(location)
            .filter(|_| is_open)
            .and_then(|delivery| delivery.version.r#ref.clone());
        Location { r#ref: location.r#ref.clone().or(first), ..location.clone() }
    }
}

impl Delivery {
    pub(crate) fn new(
        location: &Location,
        version: &SourceVersion,
        bundle: &BundleRef,
        rendering: &Rendering,
        credentials: Option<String>,
    ) -> Self {
        Self {
            values: rendering.values.clone(),
            credentials,
            location: location.hash(),
            version: version.clone(),
            bundle: hash::of_json(json!(bundle)),
            dimensions: hash::of_json(json!(rendering.dimensions)),
            variants: rendering.variants.iter().map(|variant| variant.record.clone()).collect(),
        }
    }

    /// For the history: why this is a new revision, if its version is that of the `last`.
    pub(crate) fn change_since(&self, last: &Self) -> Option<String> {
        let changed: BTreeSet<_> =
            self.values.symmetric_difference(&last.values).map(|(name, _)| name).collect();
        let is_rendered_again = |new: &DeliveredVariant| {
            last.variants.iter().any(|old| old.input == new.input && old.bundle != new.bundle)
        };
        (self.version == last.version).then(|| match changed.len() {
            0 if self.variants.iter().any(is_rendered_again) => "other settings".to_owned(),
            0 => "rendered for other clusters".to_owned(),
            count => format!("other values: {}", truncated_list(changed, 3, count)),
        })
    }

    /// False once an undo has replaced it.
    pub(crate) fn is_in(&self, revision: &StoredRevision) -> bool {
        revision.reference().is_some_and(|bundle| hash::of_json(json!(bundle)) == self.bundle)
    }
}

impl NewTemplate {
    /// The merge patch for a replica set that has this `template`. This service's writes bypass the webhook, so it
    /// records the revision's origin itself.
    pub(crate) fn patch(&self, template: &Value) -> Value {
        let mut new = template.as_object().cloned().unwrap_or_default();
        let is_first = template["workload"]["manifests"][0].is_null();
        if let Some((bundle, placeholders)) = &self.content {
            new.insert("workload".to_owned(), json!({"manifests": placeholders}));
            new.insert("bundle".to_owned(), json!(bundle));
        }
        if let Some(Value::Object(lifecycle)) = new.get_mut("lifecycle").filter(|_| self.content.is_some()) {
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
