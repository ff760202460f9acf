//! The request bodies that create and patch ManifestWorks. No I/O, so a simulation can send them to a model of the hub.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use kube::Resource;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use windrose_api::TRACE_ANNOTATION;
use windrose_api::work::{
    BUNDLE_LABEL, ManifestWork, SEALED_SECRETS_LABEL, SealedContent, WORK_PLACEMENT_LABEL,
};
use windrose_controller::Key;
use windrose_hub_cache::{CachedReplicaSet, CachedWork, ownership};
use windrose_render::RenderedRevision;
use windrose_telemetry::TraceParent;

use crate::{DesiredState, WorkAccess};

/// The ManifestWork that one cluster should have, from which a create or an update is built.
pub struct DesiredWork<'a> {
    replica_set_key: &'a Key,
    replica_set: &'a CachedReplicaSet,
    revision: &'a str,
    content_hash: &'a str,
    spec: Arc<RawValue>,
    /// The hash of the grant in the spec.
    grant: Option<String>,
    /// The name of the bundle, if the spec has its sealed key.
    bundle: Option<&'a str>,
    /// The name of the spec's `sealedSecrets`.
    secrets: Option<&'a str>,
    placement: &'a str,
    started: Timestamp,
    trace: Option<TraceParent>,
}

/// The body of the request that creates a ManifestWork.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NewWork<'a> {
    api_version: String,
    kind: String,
    metadata: Value,
    spec: &'a RawValue,
}

/// One operation of a JSON patch. `Spec` carries the work's spec as JSON text, so that it need not be parsed.
#[derive(Serialize)]
#[serde(untagged)]
enum JsonPatchOperation<'a> {
    Spec { op: &'static str, path: &'static str, value: &'a RawValue },
    Other(Value),
}

impl<'a> DesiredWork<'a> {
    /// Renders the cluster's spec.
    pub fn new(
        DesiredState { key, replica_set, .. }: DesiredState<'a>,
        rendered: &'a RenderedRevision,
        cluster: &str,
        (placement, started): (&'a str, Timestamp),
        trace: Option<TraceParent>,
    ) -> Result<Self, String> {
        let content = rendered.content_hash(cluster)?;
        let spec = rendered.spec(cluster)?;
        let grant = rendered.grant(cluster)?.map(|grant| grant.content_hash());
        let is_sealed = rendered.rendered_work(cluster)?.is_some_and(|work| work.sealed_key().is_some());
        Ok(Self {
            bundle: rendered.bundle_name(cluster).filter(|_| is_sealed),
            secrets: rendered.secrets(cluster).map(|(secrets, _)| &*secrets.name),
            replica_set_key: key,
            replica_set,
            revision: &rendered.id,
            content_hash: content,
            spec,
            grant,
            placement,
            started,
            trace,
        })
    }

    pub fn new_work(&self, name: &str) -> impl Serialize {
        NewWork {
            api_version: ManifestWork::api_version(&()).into_owned(),
            kind: ManifestWork::kind(&()).into_owned(),
            metadata: json!({"name": name, "labels": self.labels(), "annotations": self.annotations(1)}),
            spec: &self.spec,
        }
    }

    /// A JSON patch from `old` to this work. It tests the generation and not the resource version, so it conflicts with
    /// a newer template, but not with a report from the agent.
    pub fn update(&self, old: &CachedWork) -> impl Serialize {
        // A key is sealed anew for each revision, and differs each time.
        let is_changed = *old.content_hash != *self.content_hash
            || old.grant_hash.as_deref() != self.grant.as_deref()
            || self.bundle.or(self.secrets).is_some();
        let mut annotations = self.annotations(old.generation + i64::from(is_changed));
        if old.grant_hash.is_some() {
            annotations.entry(ownership::GRANT_ANNOTATION).or_default();
        }
        let mut operations = preconditions(old);
        operations.push(add("/metadata/labels", &self.labels()));
        if old.has_annotations {
            operations.extend(annotations.iter().map(|(key, value)| add(&path("annotations", key), value)));
        } else {
            operations.push(add("/metadata/annotations", &annotations));
        }
        let spec = JsonPatchOperation::Spec { op: "add", path: "/spec", value: &self.spec };
        operations.into_iter().map(JsonPatchOperation::Other).chain([spec]).collect::<Vec<_>>()
    }

    fn labels(&self) -> BTreeMap<String, String> {
        let mut inherited = self.replica_set.work_labels();
        for (label, name) in [(BUNDLE_LABEL, self.bundle), (SEALED_SECRETS_LABEL, self.secrets)] {
            inherited.extend(name.map(|name| (label.to_owned(), name.to_owned())));
        }
        ownership::labels(self.replica_set_key, &inherited, self.placement, self.revision)
    }

    fn annotations(&self, work_generation: i64) -> BTreeMap<&'static str, String> {
        let fixed = [
            (ownership::REPLICA_SET_ANNOTATION, self.replica_set_key.to_string()),
            (ownership::REPLICA_SET_UID_ANNOTATION, self.replica_set.uid.clone()),
            (ownership::REPLICA_SET_GENERATION_ANNOTATION, self.replica_set.generation.to_string()),
            (
                ownership::REVISION_ANNOTATION,
                ownership::revision_stamp(self.revision, self.content_hash, work_generation),
            ),
            (ownership::STARTED_ANNOTATION, self.started.to_string()),
        ];
        fixed
            .into_iter()
            .chain(self.grant.clone().map(|hash| (ownership::GRANT_ANNOTATION, hash)))
            .chain(self.trace.map(|trace| (TRACE_ANNOTATION, trace.stamp(work_generation))))
            .collect()
    }
}

/// A JSON patch that moves a work to another placement, or claims it for a replica set that has a new uid.
pub fn relabel(old: &CachedWork, placement: &str, set_uid: &str) -> impl Serialize {
    let mut operations = preconditions(old);
    operations.push(add(&path("labels", WORK_PLACEMENT_LABEL), &placement));
    if old.is_restored(set_uid) {
        operations.push(add(&path("annotations", ownership::REPLICA_SET_UID_ANNOTATION), &set_uid));
    }
    operations
}

/// A JSON patch that gives a work another grant or sealed key, and leaves it at its revision.
pub(super) fn set_access(old: &CachedWork, access: &WorkAccess) -> impl Serialize {
    let stamp = ownership::revision_stamp(&old.revision, &old.content_hash, old.generation + 1);
    let mut operations = preconditions(old);
    match access {
        WorkAccess::Grant(grant) => operations.extend([
            add("/spec/executor/grant", grant),
            add(&path("annotations", ownership::GRANT_ANNOTATION), &grant.content_hash()),
        ]),
        WorkAccess::SealedKey(SealedContent::Bundle, key) => {
            operations.push(add("/spec/bundle/sealedKey", key));
        }
        WorkAccess::SealedKey(SealedContent::Secrets, key) => {
            operations.push(add("/spec/sealedSecrets/sealedKey", key));
        }
    }
    operations.push(add(&path("annotations", ownership::REVISION_ANNOTATION), &stamp));
    operations
}

fn preconditions(old: &CachedWork) -> Vec<Value> {
    vec![
        json!({"op": "test", "path": "/metadata/uid", "value": old.uid}),
        json!({"op": "test", "path": "/metadata/generation", "value": old.generation}),
    ]
}

fn add(path: &str, value: &impl Serialize) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

fn path(map: &str, key: &str) -> String {
    format!("/metadata/{map}/{}", key.replace('/', "~1"))
}
