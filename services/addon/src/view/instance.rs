//! A ManagedClusterAddOn.

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use windrose_api::TRACE_ANNOTATION;
use windrose_api::addon::{
    ALPHA, AVAILABLE, AddOnConfig, CONFIGURED, KEEP_WORKS_FINALIZER, ManagedClusterAddOnSpec,
    ManagedClusterAddOnStatus, PROGRESSING,
};
use windrose_api::condition::ConditionStatus;
use windrose_controller::Guard;
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use super::{ANNOTATION_PREFIX, COPIED_ANNOTATION, Cluster, Texts, difference, under};
use crate::configs;
use crate::instance::{COMPLETED, FAILED};

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Wire")]
pub(crate) struct Instance {
    pub uid: Box<str>,
    pub resource_version: Box<str>,
    pub generation: i64,
    pub terminating: bool,
    pub finalizers: Vec<String>,
    /// The uid of the ClusterManagementAddOn that owns it.
    pub owner: Option<Box<str>>,
    /// Those that pass from a cluster to its add-ons.
    pub annotations: Texts,
    /// The value of [`COPIED_ANNOTATION`].
    copied: String,
    /// The call that wrote this generation, if one did.
    pub trace: Option<TraceParent>,
    pub configs: Vec<AddOnConfig>,
    pub standing: Standing,
    /// As text, which takes half the memory. Only work on this one instance parses it.
    status: Option<Box<RawValue>>,
}

/// What the rest of the fleet needs to know of an instance.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Standing {
    /// Of the configs that it has been given.
    pub revision: Box<str>,
    pub is_configured: bool,
    pub started: Timestamp,
    pub progress: Progress,
    /// Why it has not succeeded.
    pub cause: Box<str>,
    pub available: ConditionStatus,
}

#[derive(Deserialize)]
struct Wire {
    metadata: ObjectMeta,
    spec: ManagedClusterAddOnSpec,
    status: Option<Box<RawValue>>,
}

impl TryFrom<Wire> for Instance {
    type Error = serde_json::Error;

    fn try_from(Wire { metadata: meta, spec, status }: Wire) -> Result<Self, Self::Error> {
        let parsed = serde_json::from_str(status.as_deref().map_or("{}", RawValue::get))?;
        let generation = meta.generation.unwrap_or_default();
        let annotations = meta.annotations.unwrap_or_default();
        let owner =
            meta.owner_references.into_iter().flatten().find(|it| it.kind == "ClusterManagementAddOn");
        Ok(Self {
            uid: meta.uid.unwrap_or_default().into(),
            resource_version: meta.resource_version.unwrap_or_default().into(),
            generation,
            terminating: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers.unwrap_or_default(),
            owner: owner.map(|it| it.uid.into()),
            trace: annotations.get(TRACE_ANNOTATION).and_then(|it| TraceParent::from_stamp(it, generation)),
            copied: annotations.get(COPIED_ANNOTATION).cloned().unwrap_or_default(),
            annotations: under(ANNOTATION_PREFIX, &annotations),
            configs: spec.configs,
            standing: Standing::of(&parsed, meta.creation_timestamp.map(|it| it.0).unwrap_or_default()),
            status,
        })
    }
}

impl Instance {
    /// The merge patch that brings the copies of the cluster's annotations up to date. Its own stay.
    pub(crate) fn annotations_from(&self, cluster: &Cluster) -> serde_json::Map<String, serde_json::Value> {
        let mut copies = self.annotations.clone();
        copies.retain(|key, _| {
            cluster.annotations.contains_key(key) || self.copied.split(',').any(|it| it == key)
        });
        copies.extend((!self.copied.is_empty()).then(|| (COPIED_ANNOTATION.to_owned(), self.copied.clone())));
        difference(&copies, &cluster.copies())
    }

    pub(crate) fn guard(&self) -> Guard<'_> {
        Guard { uid: &self.uid, resource_version: &self.resource_version }
    }

    pub(crate) fn status(&self) -> ManagedClusterAddOnStatus {
        self.status.as_ref().and_then(|it| serde_json::from_str(it.get()).ok()).unwrap_or_default()
    }

    pub(crate) fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|it| it == name)
    }

    /// The finalizer is written with the owner, and a restore from a backup brings back only the finalizer.
    pub(crate) fn is_restored(&self, addon_uid: &str) -> bool {
        self.has_finalizer(KEEP_WORKS_FINALIZER) && self.owner.as_deref() != Some(addon_uid)
    }

    pub(crate) fn as_owner(&self, name: &str) -> Value {
        json!({"apiVersion": ALPHA, "kind": "ManagedClusterAddOn", "name": name, "uid": self.uid,
               "controller": true, "blockOwnerDeletion": true})
    }
}

impl Standing {
    fn of(status: &ManagedClusterAddOnStatus, created: Timestamp) -> Self {
        let conditions = &status.state.conditions;
        let started = status.state.turn.as_ref().map_or(created, |turn| turn.since.0);
        let progressing = conditions.get(PROGRESSING);
        let since = progressing.map_or(started, |it| it.last_transition_time.max(started));
        let is_applied = status
            .config_references
            .iter()
            .all(|it| it.reference.last_applied_config == it.reference.desired_config);
        let progress = match progressing.map(|it| it.reason.as_str()) {
            Some(COMPLETED) if is_applied => Progress::Succeeded { since },
            Some(FAILED) => Progress::Failed,
            _ => Progress::Running { since },
        };
        let cause = conditions.get(CONFIGURED).filter(|it| it.is_false());
        let cause = cause.or(progressing.filter(|it| it.reason != COMPLETED));
        Self {
            revision: configs::revision(&configs::given(status)).into(),
            is_configured: conditions.is_true(CONFIGURED),
            started,
            progress,
            cause: cause.map(|it| it.message.as_str().into()).unwrap_or_default(),
            available: conditions.get(AVAILABLE).map_or(ConditionStatus::Unknown, |it| it.status),
        }
    }
}
