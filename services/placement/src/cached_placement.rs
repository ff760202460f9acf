//! A Placement, as the scheduler holds it.

use std::sync::Arc;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::cluster::{
    PLACEMENT_MISCONFIGURED, PlacementStatus, SCHEDULING_DISABLED_ANNOTATION, placement_label_value,
};
use windrose_controller::{Key, Preconditions};
use windrose_telemetry::TraceParent;

use crate::checkpoint::SelectionCheckpoint;
use crate::policy::{CelCache, Misconfiguration, SchedulingPolicy};

/// A Placement with untyped spec and status, so that one whose spec cannot be read still gets a condition.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct RawPlacement {
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl RawPlacement {
    pub(crate) fn has_uid(&self, uid: &str) -> bool {
        self.metadata.uid.as_deref().unwrap_or_default() == uid
    }
}

/// A Placement with its spec compiled.
#[derive(Debug)]
pub(crate) struct CachedPlacement {
    pub key: Key,
    pub uid: String,
    pub version: String,
    pub generation: i64,
    created: Timestamp,
    pub checkpoint: Option<SelectionCheckpoint>,
    pub trace: TraceParent,
    /// Why the placement and its decisions are left as they are, if so.
    pub skip_reason: Option<&'static str>,
    pub spec: Arc<CompiledSpec>,
    pub status: PlacementStatus,
}

/// A placement's spec, compiled once for each generation.
#[derive(Debug)]
pub(crate) struct CompiledSpec {
    pub cluster_sets: Vec<String>,
    pub policy: Result<SchedulingPolicy, Misconfiguration>,
    pub cel_cache: Arc<Mutex<CelCache>>,
}

impl CompiledSpec {
    pub(crate) fn allows_cluster_set(&self, name: &str) -> bool {
        self.cluster_sets.is_empty() || self.cluster_sets.iter().any(|named| named == name)
    }
}

/// The key of a placement and its PlacementDecisions in the cache. Their label has a long name only in hashed form.
pub(crate) fn cache_key(placement: &Key) -> Key {
    Key::new(placement.namespace.clone(), placement_label_value(&placement.name))
}

impl CachedPlacement {
    /// Takes the compiled spec from `earlier` if that is of the same generation.
    pub(crate) fn new(RawPlacement { metadata, spec, status }: RawPlacement, earlier: Option<&Self>) -> Self {
        let uid = metadata.uid.clone().unwrap_or_default();
        let generation = metadata.generation.unwrap_or(1);
        let annotation = |name| metadata.annotations.as_ref()?.get(name).map(String::as_str);
        let compile = || CompiledSpec {
            cluster_sets: Vec::deserialize(&spec["clusterSets"]).unwrap_or_default(),
            policy: SchedulingPolicy::compile(&spec),
            cel_cache: Arc::default(),
        };
        Self {
            key: Key::of(&metadata),
            version: metadata.resource_version.clone().unwrap_or_default(),
            created: metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default(),
            checkpoint: SelectionCheckpoint::read(&metadata),
            trace: TraceParent::of_generation(annotation(TRACE_ANNOTATION), &uid, generation),
            skip_reason: match annotation(SCHEDULING_DISABLED_ANNOTATION) {
                _ if metadata.deletion_timestamp.is_some() => Some("it is being deleted"),
                Some("true") => Some("an annotation leaves it to another scheduler"),
                _ => None,
            },
            spec: earlier
                .filter(|earlier| earlier.uid == uid && earlier.generation == generation)
                .map_or_else(|| Arc::new(compile()), |earlier| earlier.spec.clone()),
            status: serde_json::from_value(status).unwrap_or_default(),
            uid,
            generation,
        }
    }

    pub(crate) fn preconditions(&self) -> Preconditions<'_> {
        Preconditions { uid: &self.uid, resource_version: &self.version }
    }

    /// The checkpoint, while a restore may still bring its clusters back.
    pub(crate) fn restoring(&self, now: Timestamp) -> Option<&SelectionCheckpoint> {
        self.checkpoint.as_ref().filter(|checkpoint| checkpoint.is_restoring(&self.uid, self.created, now))
    }

    /// Whether the status has not observed this generation yet.
    pub(crate) fn has_unobserved_generation(&self) -> bool {
        self.status.conditions.current(PLACEMENT_MISCONFIGURED, self.generation).is_none()
    }
}
