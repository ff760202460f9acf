//! A ManagedClusterAddOn.

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use windrose_api::TRACE_ANNOTATION;
use windrose_api::addon::{
    ALPHA, AVAILABLE, AddOnConfig, CONFIGURED, HOSTING_CLUSTER_ANNOTATION, KEEP_WORKS_FINALIZER,
    ManagedClusterAddOnSpec, ManagedClusterAddOnStatus, PROGRESSING,
};
use windrose_api::condition::ConditionStatus;
use windrose_controller::Preconditions;
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use super::{
    ANNOTATION_PREFIX, COPIED_ANNOTATION, CachedAddon, CachedCluster, StringMap, map_patch, with_prefix,
};
use crate::configs;
use crate::instance::{COMPLETED, FAILED};

/// What is kept of a ManagedClusterAddOn: one add-on on one cluster.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawInstance")]
pub(crate) struct AddonInstance {
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    pub generation: i64,
    pub terminating: bool,
    pub finalizers: Vec<String>,
    /// The uid of the ClusterManagementAddOn that owns it.
    pub owner: Option<Box<str>>,
    /// The annotations with the prefix that is copied from a cluster to its add-ons.
    pub annotations: StringMap,
    /// The value of [`COPIED_ANNOTATION`].
    copied_annotation_keys: String,
    /// The trace of the RPC that wrote this generation, if one did.
    pub trace: Option<TraceParent>,
    pub configs: Vec<AddOnConfig>,
    pub summary: InstanceSummary,
    /// Kept as JSON text, which takes half the memory. It is parsed only for work on this one instance.
    status: Option<Box<RawValue>>,
}

/// The parts of an instance's status that the rollout, the labels and other instances need.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct InstanceSummary {
    /// The hash of the configs that the instance has been given.
    pub revision: Box<str>,
    pub is_configured: bool,
    pub started: Timestamp,
    pub progress: Progress,
    /// Why the instance has not succeeded.
    pub cause: Box<str>,
    pub available: ConditionStatus,
}

/// The fields that are parsed from a ManagedClusterAddOn to build an [`AddonInstance`].
#[derive(Deserialize)]
struct RawInstance {
    metadata: ObjectMeta,
    spec: ManagedClusterAddOnSpec,
    status: Option<Box<RawValue>>,
}

impl TryFrom<RawInstance> for AddonInstance {
    type Error = serde_json::Error;

    fn try_from(RawInstance { metadata: meta, spec, status }: RawInstance) -> Result<Self, Self::Error> {
        let parsed = serde_json::from_str(status.as_deref().map_or("{}", RawValue::get))?;
        let generation = meta.generation.unwrap_or_default();
        let annotations = meta.annotations.unwrap_or_default();
        let owner =
            meta.owner_references.into_iter().flatten().find(|owner| owner.kind == "ClusterManagementAddOn");
        Ok(Self {
            uid: meta.uid.unwrap_or_default().into(),
            resource_version: meta.resource_version.unwrap_or_default().into(),
            generation,
            terminating: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers.unwrap_or_default(),
            owner: owner.map(|owner| owner.uid.into()),
            trace: annotations
                .get(TRACE_ANNOTATION)
                .and_then(|stamp| TraceParent::from_stamp(stamp, generation)),
            copied_annotation_keys: annotations.get(COPIED_ANNOTATION).cloned().unwrap_or_default(),
            annotations: with_prefix(ANNOTATION_PREFIX, &annotations),
            configs: spec.configs,
            summary: InstanceSummary::of(
                &parsed,
                meta.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            ),
            status,
        })
    }
}

impl AddonInstance {
    /// The merge patch that updates the annotations copied from the cluster. The instance's own annotations stay.
    pub(crate) fn annotations_from(
        &self,
        cluster: &CachedCluster,
    ) -> serde_json::Map<String, serde_json::Value> {
        let mut copies = self.annotations.clone();
        copies.retain(|key, _| {
            cluster.annotations.contains_key(key)
                || self.copied_annotation_keys.split(',').any(|copied| copied == key)
        });
        copies.extend(
            (!self.copied_annotation_keys.is_empty())
                .then(|| (COPIED_ANNOTATION.to_owned(), self.copied_annotation_keys.clone())),
        );
        map_patch(&copies, &cluster.addon_annotations())
    }

    pub(crate) fn preconditions(&self) -> Preconditions<'_> {
        Preconditions { uid: &self.uid, resource_version: &self.resource_version }
    }

    pub(crate) fn status(&self) -> ManagedClusterAddOnStatus {
        self.status.as_ref().and_then(|status| serde_json::from_str(status.get()).ok()).unwrap_or_default()
    }

    /// The other cluster that runs some of the instance's works. Only an add-on's own manager can arrange that.
    pub(crate) fn hosting_cluster(&self, addon: &CachedAddon) -> Option<&str> {
        let host = self.annotations.get(HOSTING_CLUSTER_ANNOTATION)?;
        (!addon.is_template() && !host.is_empty()).then_some(host)
    }

    pub(crate) fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }

    /// Whether the instance was restored from a backup. The finalizer is written together with the owner reference, and
    /// a restore brings back only the finalizer.
    pub(crate) fn is_restored(&self, addon_uid: &str) -> bool {
        self.has_finalizer(KEEP_WORKS_FINALIZER) && self.owner.as_deref() != Some(addon_uid)
    }

    pub(crate) fn as_owner(&self, name: &str) -> Value {
        json!({"apiVersion": ALPHA, "kind": "ManagedClusterAddOn", "name": name, "uid": self.uid,
               "controller": true, "blockOwnerDeletion": true})
    }
}

impl InstanceSummary {
    fn of(status: &ManagedClusterAddOnStatus, created: Timestamp) -> Self {
        let conditions = &status.state.conditions;
        let started = status.state.rollout_start.as_ref().map_or(created, |start| start.since.0);
        let progressing = conditions.get(PROGRESSING);
        let since = progressing.map_or(started, |condition| condition.last_transition_time.max(started));
        let is_applied = status
            .config_references
            .iter()
            .all(|named| named.reference.last_applied_config == named.reference.desired_config);
        let progress = match progressing.map(|condition| condition.reason.as_str()) {
            Some(COMPLETED) if is_applied => Progress::Succeeded { since },
            Some(FAILED) => Progress::Failed,
            _ => Progress::Running { since },
        };
        let cause = conditions.get(CONFIGURED).filter(|condition| condition.is_false());
        let cause = cause.or(progressing.filter(|condition| condition.reason != COMPLETED));
        Self {
            revision: configs::revision(&configs::from_status(status)).into(),
            is_configured: conditions.is_true(CONFIGURED),
            started,
            progress,
            cause: cause.map(|condition| condition.message.as_str().into()).unwrap_or_default(),
            available: conditions
                .get(AVAILABLE)
                .map_or(ConditionStatus::Unknown, |condition| condition.status),
        }
    }
}
