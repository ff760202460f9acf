//! A ManifestWorkReplicaSet with its template left as text.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::value::RawValue;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::cluster::placement_label_value;
use windrose_api::work::{CascadeDeletionPolicy, PlacementRef, ReplicaSetStatus};
use windrose_controller::{Change, Guard, Key};
use windrose_rollout::{InvalidStrategy, Strategy};
use windrose_telemetry::TraceParent;

use crate::ownership;

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct ReplicaSet {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub terminating: bool,
    pub finalizers: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// The trace of this generation.
    pub trace: TraceParent,
    /// As it is stored, so that fields we do not know reach the works. `None` if it has no manifest.
    pub template: Option<Arc<RawValue>>,
    pub revision: Arc<str>,
    /// Each placement once, in the order of the spec.
    pub placements: Vec<PlacementUse>,
    pub cascade: CascadeDeletionPolicy,
    pub status: ReplicaSetStatus,
}

#[derive(Clone, Debug)]
pub struct PlacementUse {
    pub name: String,
    /// How labels spell the name.
    pub label: Arc<str>,
    pub strategy: Result<Strategy, InvalidStrategy>,
}

impl ReplicaSet {
    pub fn guard(&self) -> Guard<'_> {
        Guard { uid: &self.uid, resource_version: &self.resource_version }
    }
}

#[derive(Deserialize)]
struct Wire {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: ReplicaSetStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    manifest_work_template: Option<Box<RawValue>>,
    placement_refs: Vec<PlacementRef>,
    cascade_deletion_policy: CascadeDeletionPolicy,
}

impl From<Wire> for ReplicaSet {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let (uid, generation) = (metadata.uid.unwrap_or_default(), metadata.generation.unwrap_or_default());
        let stamp = metadata.annotations.as_ref().and_then(|annotations| annotations.get(TRACE_ANNOTATION));
        let mut placements: Vec<PlacementUse> = Vec::new();
        for PlacementRef { name, rollout_strategy } in spec.placement_refs {
            if placements.iter().all(|earlier| earlier.name != name) {
                let (label, strategy) =
                    (placement_label_value(&name).into(), Strategy::parse(&rollout_strategy.pace));
                placements.push(PlacementUse { name, label, strategy });
            }
        }
        Self {
            trace: TraceParent::of_generation(stamp.map(String::as_str), &uid, generation),
            uid,
            resource_version: metadata.resource_version.unwrap_or_default(),
            generation,
            terminating: metadata.deletion_timestamp.is_some(),
            finalizers: metadata.finalizers.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            revision: ownership::revision(spec.manifest_work_template.as_deref().unwrap_or(RawValue::NULL))
                .into(),
            template: spec.manifest_work_template.filter(|template| has_manifests(template)).map(Arc::from),
            placements,
            cascade: spec.cascade_deletion_policy,
            status,
        }
    }
}

fn has_manifests(template: &RawValue) -> bool {
    #[derive(Deserialize)]
    struct Template {
        workload: Workload,
    }
    #[derive(Deserialize)]
    struct Workload {
        manifests: Vec<serde::de::IgnoredAny>,
    }
    serde_json::from_str::<Template>(template.get())
        .is_ok_and(|template| !template.workload.manifests.is_empty())
}

/// The replica sets that can be read.
#[derive(Debug, Default)]
pub struct ReplicaSets(BTreeMap<Key, Arc<ReplicaSet>>);

impl ReplicaSets {
    /// Returns the set that the change is about. A set that is missing here may still exist: only
    /// a live read shows that it does not.
    pub fn update(&mut self, change: Change<ReplicaSet>) -> Option<Key> {
        match change {
            Change::Seen(key, set) => {
                self.0.insert(key.clone(), Arc::new(set));
                Some(key)
            }
            Change::Unreadable(key, _) | Change::Gone(key) => {
                self.0.remove(&key);
                Some(key)
            }
            Change::Synced | Change::Interrupted(_) => None,
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<ReplicaSet>> {
        self.0.get(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.keys()
    }

    pub fn in_namespace<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = (&'a Key, &'a Arc<ReplicaSet>)> {
        self.0.range(Key::new(namespace, "")..).take_while(move |(key, _)| *key.namespace == *namespace)
    }

    /// The sets that use a placement, which is named as [`crate::Selections`] names it.
    pub fn using<'a>(&'a self, placement: &'a Key) -> impl Iterator<Item = &'a Key> {
        let uses = |set: &ReplicaSet| set.placements.iter().any(|it| it.label == placement.name);
        self.in_namespace(&placement.namespace).filter(move |(_, set)| uses(set)).map(|(key, _)| key)
    }
}
