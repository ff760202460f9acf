//! A ManifestWork without its manifests.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use windrose_api::TRACE_ANNOTATION;
use windrose_api::work::{
    DEGRADED, FeedbackValue, FieldValue, FieldValueType, ManifestWorkSpec, ManifestWorkStatus, PROGRESSING,
    REPLICA_SET_LABEL, WORK_PLACEMENT_LABEL,
};
use windrose_controller::Key;
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use crate::outcome::Report;
use crate::{Cause, Flags, ObjectName, ownership};

/// Fan-out creates a work within moments of starting its cluster.
const CREATION_LAG: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    pub generation: i64,
    pub terminating: bool,
    /// The replica set that its labels name.
    pub owner: Option<Key>,
    /// The value of its placement label.
    pub placement: Arc<str>,
    /// The revision of its spec. Empty for a work of no replica set.
    pub revision: Arc<str>,
    /// The hash of its spec. It is the revision too, unless that is tailored to each cluster.
    pub content: Arc<str>,
    /// The uid and generation of the replica set that wrote it, unless it was merely adopted.
    pub written_by: Option<(Box<str>, i64)>,
    /// It was created long after it was written, as when a hub is restored from a backup.
    pub is_copy: bool,
    /// It must stay as it is until it is deleted.
    pub is_released: bool,
    pub has_annotations: bool,
    pub started: Timestamp,
    pub progress: Progress,
    pub cause: Option<Box<Cause>>,
    pub flags: Flags,
    /// For gates: a JSON list of the objects that have feedback values. Text is its smallest form. `None`
    /// for a work of no replica set, and in a [`WorkReport`].
    pub feedback: Option<Box<str>>,
}

/// One feedback value.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub object: ObjectName,
    pub value: FeedbackValue,
}

/// A work, with what only the status service keeps.
#[derive(Clone, Debug)]
pub struct WorkReport {
    pub work: Work,
    pub feedback: Box<[Reading]>,
    /// The span in which the agent applied it or, failing that, the one in which it was written.
    pub trace: TraceParent,
}

impl AsRef<Work> for Work {
    fn as_ref(&self) -> &Work {
        self
    }
}

impl AsRef<Work> for WorkReport {
    fn as_ref(&self) -> &Work {
        &self.work
    }
}

impl<'de> Deserialize<'de> for Work {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let wire = Wire::deserialize(deserializer)?;
        let status = wire.status();
        let work = wire.work(&status);
        // Until the agent has answered, the values are those of an earlier generation.
        let feedback = status
            .ok()
            .filter(|_| work.owner.is_some() && work.flags.reported)
            .and_then(|it| feedback_text(&it));
        Ok(Self { feedback, ..work })
    }
}

impl<'de> Deserialize<'de> for WorkReport {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let wire = Wire::deserialize(deserializer)?;
        let (meta, status) = (&wire.metadata, wire.status());
        let work = wire.work(&status);
        let status = status.unwrap_or_default();
        let applied_in =
            status.traceparent.and_then(|stamp| TraceParent::from_stamp(&stamp, meta.generation));
        let trace = applied_in.unwrap_or_else(|| {
            TraceParent::of_generation(meta.annotation(TRACE_ANNOTATION), meta.uid, meta.generation)
        });
        let feedback = status.resource_status.manifests.into_iter().flat_map(|manifest| {
            let values = manifest.status_feedback.values.into_iter();
            values.map(move |value| Reading { object: ObjectName::from(&manifest.resource_meta), value })
        });
        Ok(Self { work, feedback: feedback.collect(), trace })
    }
}

fn feedback_text(status: &ManifestWorkStatus) -> Option<Box<str>> {
    let plain = |FieldValue { r#type, integer, string, boolean, json_raw }: &FieldValue| match r#type {
        FieldValueType::Integer => json!(integer),
        FieldValueType::String => json!(string),
        FieldValueType::Boolean => json!(boolean),
        FieldValueType::JsonRaw => json_raw.as_ref().and_then(|it| it.parse().ok()).unwrap_or_default(),
    };
    let objects =
        status.resource_status.manifests.iter().filter(|it| !it.status_feedback.is_empty()).map(|it| {
            let (meta, values) = (&it.resource_meta, it.status_feedback.values.iter());
            let feedback: Value =
                values.map(|value| (value.name.clone(), plain(&value.field_value))).collect();
            json!({"kind": meta.kind, "namespace": meta.namespace, "name": meta.name, "feedback": feedback})
        });
    let objects: Vec<_> = objects.collect();
    (!objects.is_empty()).then(|| Value::from(objects).to_string().into())
}

/// The spec is parsed only on the rare occasions when it is needed.
#[derive(Deserialize)]
struct Wire<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
    spec: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata<'a> {
    uid: &'a str,
    resource_version: &'a str,
    generation: i64,
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<&'a str>,
    /// Keys and label values have no character that JSON escapes, so they can be borrowed.
    #[serde(default)]
    labels: HashMap<&'a str, &'a str>,
    #[serde(default)]
    annotations: HashMap<&'a str, &'a RawValue>,
}

impl Metadata<'_> {
    /// `None` for a value with escapes, which none of ours has.
    fn annotation(&self, key: &str) -> Option<&str> {
        serde_json::from_str(self.annotations.get(key)?.get()).ok()
    }
}

impl Wire<'_> {
    fn status(&self) -> serde_json::Result<ManifestWorkStatus> {
        self.status
            .map_or_else(|| Ok(ManifestWorkStatus::default()), |status| serde_json::from_str(status.get()))
    }

    /// A status that cannot be read leaves a work that can still be updated and deleted.
    fn work(&self, status: &serde_json::Result<ManifestWorkStatus>) -> Work {
        let meta = &self.metadata;
        let owner = meta.labels.get(REPLICA_SET_LABEL);
        let owner =
            owner.and_then(|label| ownership::owner(label, meta.annotation(ownership::SET_ANNOTATION)));
        let started = meta.annotation(ownership::STARTED_ANNOTATION).and_then(|time| time.parse().ok());
        let started = started.unwrap_or(meta.creation_timestamp);
        let (flags, (progress, cause)) = match status {
            Ok(status) => {
                let report = Report { status, generation: meta.generation, started };
                (report.flags(), report.outcome(|| self.has_health_rule()))
            }
            Err(error) => {
                let cause = Cause::new(None, &format!("its status cannot be read: {error}"));
                (Flags::default(), (Progress::Running { since: started }, Some(cause)))
            }
        };
        let set_generation =
            meta.annotation(ownership::SET_GENERATION_ANNOTATION).and_then(|it| it.parse().ok());
        let (revision, content) = if owner.is_some() { self.hashes() } else { Default::default() };
        Work {
            uid: meta.uid.into(),
            resource_version: meta.resource_version.into(),
            generation: meta.generation,
            terminating: meta.deletion_timestamp.is_some(),
            placement: meta.labels.get(WORK_PLACEMENT_LABEL).copied().unwrap_or_default().into(),
            revision,
            content,
            owner,
            written_by: meta.annotation(ownership::SET_UID_ANNOTATION).map(Box::from).zip(set_generation),
            is_copy: meta.creation_timestamp.duration_since(started) > CREATION_LAG,
            is_released: meta.annotations.contains_key(ownership::RELEASED_ANNOTATION),
            has_annotations: !meta.annotations.is_empty(),
            started,
            progress,
            cause: cause.map(Box::new),
            flags,
            feedback: None,
        }
    }

    /// The revision and the content.
    fn hashes(&self) -> (Arc<str>, Arc<str>) {
        let stamp = self.metadata.annotation(ownership::REVISION_ANNOTATION);
        let (revision, content): (Arc<str>, _) =
            match stamp.and_then(|stamp| ownership::stamped_revision(stamp, self.metadata.generation)) {
                Some((revision, content)) => (revision.into(), content),
                None => (ownership::revision(self.spec.unwrap_or(RawValue::NULL)).into(), None),
            };
        (revision.clone(), content.map_or(revision, Arc::from))
    }

    fn has_health_rule(&self) -> bool {
        // Most works have no rule at all, and a search for the word is far cheaper than parsing.
        let Some(spec) = self.spec.map(RawValue::get).filter(|spec| spec.contains("conditionRules")) else {
            return false;
        };
        serde_json::from_str::<ManifestWorkSpec>(spec).map_or(true, |spec| {
            let mut rules = spec.manifest_configs.iter().flat_map(|config| &config.condition_rules);
            rules.any(|rule| [PROGRESSING, DEGRADED].contains(&rule.condition.as_str()))
        })
    }
}
