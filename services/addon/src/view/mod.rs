//! What is kept of each watched object.

mod instance;
mod work;

use std::collections::BTreeMap;

pub(crate) use instance::AddonInstance;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};
use windrose_api::addon::{
    ALPHA, AddOnConfig, ClusterManagementAddOn, ClusterManagementAddOnSpec, ClusterManagementAddOnStatus,
    ConfigKind, InstallPlacement, InstallType, LIFECYCLE_ANNOTATION, MANAGED_LIFECYCLE, NO_DEFAULT_CONFIG,
};
use windrose_api::cluster::{
    AgentIdentity, CLUSTER_AVAILABLE, Connectivity, ManagedCluster, Placement, REMOVE_WORKLOADS_ANNOTATION,
};
use windrose_api::condition::ConditionStatus;
use windrose_api::work::{RolloutGateSpec, RolloutPhase};
use windrose_controller::Preconditions;
use windrose_grpc_server::trace_of;
use windrose_hub_cache::PlacementState;
use windrose_telemetry::TraceParent;
pub(crate) use work::{AddonWork, ProbeResult, RenderingStamp};

/// Annotations with this prefix are copied from a cluster to its add-ons.
const ANNOTATION_PREFIX: &str = "addon.open-cluster-management.io/";
/// On a ManagedClusterAddOn: the comma-separated keys of the annotations that were copied from its cluster.
const COPIED_ANNOTATION: &str = "windrose.dev/copied-annotations";
pub(crate) const REGISTRIES_ANNOTATION: &str = "open-cluster-management.io/image-registries";
/// The prefix of a ManagedCluster's label that shows an add-on's health. The add-on's name follows.
pub(crate) const FEATURE_LABEL_PREFIX: &str = "feature.open-cluster-management.io/addon-";

pub(crate) const PAUSED_MESSAGE: &str = "the add-on is paused";

pub(crate) type StringMap = BTreeMap<String, String>;

/// What is kept of a ClusterManagementAddOn.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "ClusterManagementAddOn")]
pub(crate) struct CachedAddon {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    /// The add-on is neither being deleted nor left to a manager of its own.
    pub is_managed: bool,
    pub trace: TraceParent,
    pub spec: ClusterManagementAddOnSpec,
    pub status: ClusterManagementAddOnStatus,
}

impl From<ClusterManagementAddOn> for CachedAddon {
    fn from(addon: ClusterManagementAddOn) -> Self {
        let lifecycle = addon.annotations().get(LIFECYCLE_ANNOTATION);
        Self {
            name: addon.name_any(),
            uid: addon.uid().unwrap_or_default(),
            resource_version: addon.resource_version().unwrap_or_default(),
            generation: addon.metadata.generation.unwrap_or_default(),
            is_managed: addon.metadata.deletion_timestamp.is_none()
                && lifecycle.is_none_or(|lifecycle| lifecycle == MANAGED_LIFECYCLE),
            trace: trace_of(&addon.metadata),
            spec: addon.spec,
            status: addon.status.unwrap_or_default(),
        }
    }
}

impl CachedAddon {
    pub(crate) fn preconditions(&self) -> Preconditions<'_> {
        Preconditions { uid: &self.uid, resource_version: &self.resource_version }
    }

    /// Whether both are the same generation of the same object.
    pub(crate) fn has_same_spec(&self, other: &Self) -> bool {
        self.uid == other.uid && self.generation == other.generation
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.spec.install.paused == Some(true)
    }

    /// The rollout gates of every listed placement, whether or not the add-on follows its placements.
    pub(crate) fn gates(&self) -> impl Iterator<Item = &RolloutGateSpec> {
        let placements = self.spec.install.install_strategy.placements.iter();
        placements.flat_map(|placement| &placement.rollout_strategy.gates)
    }

    /// Why no further cluster may start, whatever its placement, if none may.
    pub(crate) fn suspension(&self) -> Option<(RolloutPhase, &'static str)> {
        // Clusters that were enabled by hand all change at once, and would skip the gates.
        if !self.follows_placements() && self.gates().next().is_some() {
            let why =
                "the add-on has gates, which need installStrategy.type Placements; enable it for a placement";
            return Some((RolloutPhase::Blocked, why));
        }
        self.is_paused().then_some((RolloutPhase::Paused, PAUSED_MESSAGE))
    }

    /// Whether this service renders the add-on from an AddOnTemplate, in place of a manager of its own.
    pub(crate) fn is_template(&self) -> bool {
        let supported = self.spec.supported_configs.iter().map(|config| &config.kind);
        let placed =
            self.placements().iter().flat_map(|placement| &placement.configs).map(|config| &config.kind);
        supported.chain(placed).any(ConfigKind::is_template)
    }

    pub(crate) fn follows_placements(&self) -> bool {
        self.spec.install.install_strategy.r#type == InstallType::Placements
    }

    pub(crate) fn placements(&self) -> &[InstallPlacement] {
        if self.follows_placements() { &self.spec.install.install_strategy.placements } else { &[] }
    }

    pub(crate) fn defaults(&self) -> Vec<AddOnConfig> {
        let named = self.spec.supported_configs.iter().filter_map(|supported| {
            let name =
                supported.default_config.clone().filter(|default| default.name != NO_DEFAULT_CONFIG)?;
            Some(AddOnConfig { kind: supported.kind.clone(), name })
        });
        named.collect()
    }

    pub(crate) fn as_owner(&self) -> Value {
        json!({"apiVersion": ALPHA, "kind": "ClusterManagementAddOn", "name": self.name, "uid": self.uid,
               "controller": true, "blockOwnerDeletion": true})
    }
}

/// What is kept of a ManagedCluster. A change to any field enqueues each of the cluster's instances.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CachedCluster {
    pub terminating: bool,
    /// Deleting the cluster deletes its workloads.
    pub removes_workloads: bool,
    pub accepted: bool,
    pub agent: Option<AgentIdentity>,
    pub connectivity: Connectivity,
    pub annotations: StringMap,
    pub registries: Option<String>,
    /// The reason and the message of the cluster's availability condition, while that is Unknown.
    pub unknown_availability: Option<(String, String)>,
}

/// A cluster with its add-on health labels. They are kept apart, so that a change to them enqueues no instance.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "ManagedCluster")]
pub(crate) struct LabelledCluster {
    pub cluster: CachedCluster,
    /// The labels that show the health of its add-ons.
    pub features: StringMap,
}

impl From<ManagedCluster> for LabelledCluster {
    fn from(object: ManagedCluster) -> Self {
        let conditions = object.status.as_ref().map(|status| status.conditions.clone()).unwrap_or_default();
        let available = conditions.get(CLUSTER_AVAILABLE);
        let unknown_availability = available.filter(|condition| condition.status == ConditionStatus::Unknown);
        let cluster = CachedCluster {
            terminating: object.metadata.deletion_timestamp.is_some(),
            removes_workloads: object
                .annotations()
                .get(REMOVE_WORKLOADS_ANNOTATION)
                .is_some_and(|value| value == "true"),
            connectivity: Connectivity::of(&object.spec.taints, &conditions),
            accepted: object.spec.hub_accepts_client,
            agent: AgentIdentity::of(&object.metadata),
            annotations: with_prefix(ANNOTATION_PREFIX, object.annotations()),
            registries: object
                .annotations()
                .get(REGISTRIES_ANNOTATION)
                .filter(|registries| !registries.is_empty())
                .cloned(),
            unknown_availability: unknown_availability
                .map(|condition| (condition.reason.clone(), condition.message.clone())),
        };
        Self { cluster, features: with_prefix(FEATURE_LABEL_PREFIX, object.labels()) }
    }
}

fn with_prefix(prefix: &str, all: &StringMap) -> StringMap {
    all.iter()
        .filter(|(key, _)| key.starts_with(prefix))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

impl CachedCluster {
    /// The annotations that the cluster's ManagedClusterAddOns get.
    pub(crate) fn addon_annotations(&self) -> StringMap {
        let keys = self.annotations.keys().cloned().reduce(|all, next| format!("{all},{next}"));
        self.annotations
            .clone()
            .into_iter()
            .chain(keys.map(|keys| (COPIED_ANNOTATION.to_owned(), keys)))
            .collect()
    }
}

/// The merge patch that turns one map into the other. Empty if they are equal.
pub(crate) fn map_patch(old: &StringMap, new: &StringMap) -> serde_json::Map<String, Value> {
    let changed = old.keys().chain(new.keys()).filter(|&key| old.get(key) != new.get(key));
    changed.map(|key| (key.clone(), json!(new.get(key)))).collect()
}

/// What is kept of a Placement.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Placement")]
pub(crate) struct CachedPlacement {
    pub state: PlacementState,
    /// The default of a progressive rollout's maxConcurrency.
    pub group_size: Option<IntOrString>,
}

impl From<Placement> for CachedPlacement {
    fn from(placement: Placement) -> Self {
        let groups =
            placement.spec.decision_strategy.as_ref().and_then(|strategy| strategy.group_strategy.as_ref());
        Self {
            group_size: groups.map(|strategy| strategy.clusters_per_decision_group.clone()),
            state: placement.into(),
        }
    }
}
