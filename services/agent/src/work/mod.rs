//! A work as the agent holds it, whatever it arrived by.

mod config;
mod manifest;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;
use windrose_api::work::{
    COMPLETE, DeleteOption, Executor, ManifestConfig, PropagationPolicy, ResourceIdentifier,
    UpdateStrategyType,
};

pub(crate) use config::Settings;
pub(crate) use manifest::{Identity, Manifest};

#[derive(Clone)]
pub(crate) struct Work {
    pub(crate) name: Arc<str>,
    pub(crate) uid: String,
    pub(crate) generation: i64,
    pub(crate) labels: BTreeMap<String, String>,
    /// Where in a trace the last change was made.
    pub(crate) trace: Option<String>,
    pub(crate) deleting: bool,
    /// The hub will not drop the work until the agent lets go. Nothing is applied before.
    pub(crate) held: bool,
    /// The source that sent it, if it came as an event.
    pub(crate) source: Option<Arc<str>>,
    /// Or why it cannot be read.
    pub(crate) spec: Result<Arc<Spec>, String>,
}

pub(crate) struct Spec {
    pub(crate) manifests: Vec<Manifest>,
    pub(crate) executor: Option<Executor>,
    configs: config::Configs,
    delete_option: DeleteOption,
}

impl Spec {
    pub(crate) fn parse(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct View {
            #[serde(default)]
            workload: Workload,
            #[serde(default)]
            manifest_configs: Vec<ManifestConfig>,
            delete_option: Option<DeleteOption>,
            executor: Option<Executor>,
        }
        #[derive(Default, Deserialize)]
        struct Workload {
            #[serde(default)]
            manifests: Vec<Box<RawValue>>,
        }

        let view: View =
            serde_json::from_str(json).map_err(|error| format!("the spec cannot be read: {error}"))?;
        Ok(Self {
            manifests: view.workload.manifests.into_iter().map(Manifest::new).collect(),
            executor: view.executor,
            configs: config::Configs::new(view.manifest_configs),
            delete_option: view.delete_option.unwrap_or_default(),
        })
    }

    pub(crate) fn settings(&self, id: &ResourceIdentifier) -> Settings<'_> {
        self.configs.settings(id)
    }

    /// Whether the object is to outlive the work.
    pub(crate) fn orphans(&self, id: &ResourceIdentifier) -> bool {
        let DeleteOption { propagation_policy, selectively_orphans, .. } = &self.delete_option;
        match propagation_policy {
            PropagationPolicy::Foreground => false,
            PropagationPolicy::Orphan => true,
            PropagationPolicy::SelectivelyOrphan => {
                selectively_orphans.as_ref().is_some_and(|some| some.orphaning_rules.contains(id))
            }
        }
    }

    /// Whether applying the work would write this object, which is of this kind.
    pub(crate) fn writes(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        self.manifests.iter().any(|manifest| manifest.identity.names(id, kind)) && !self.only_reads(id)
    }

    /// Whether any manifest names the object, or may be a misspelling of it.
    pub(crate) fn may_mean(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        self.manifests.iter().any(|manifest| manifest.identity.may_mean(id, kind))
    }

    pub(crate) fn only_reads(&self, id: &ResourceIdentifier) -> bool {
        self.settings(id).strategy() == UpdateStrategyType::ReadOnly
    }

    pub(crate) fn can_complete(&self) -> bool {
        self.configs.has_rule_for(COMPLETE)
    }

    /// The manifests' positions, with what others depend on first.
    pub(crate) fn apply_order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.manifests.len()).collect();
        order.sort_by_key(|&index| rank(&self.manifests[index].identity.kind));
        order
    }
}

/// Lower ranks are applied earlier and deleted later.
pub(crate) fn rank(kind: &str) -> u8 {
    match kind {
        "Namespace" | "CustomResourceDefinition" | "PriorityClass" | "StorageClass" | "PersistentVolume" => 0,
        "PodSecurityPolicy" => 0,
        "ClusterRole" | "ClusterRoleBinding" | "Role" | "RoleBinding" => 1,
        "ServiceAccount" | "NetworkPolicy" | "ResourceQuota" | "LimitRange" | "PodDisruptionBudget" => 2,
        "Secret" | "ConfigMap" | "PersistentVolumeClaim" => 3,
        "Service" => 4,
        "Pod" | "ReplicationController" | "ReplicaSet" | "Deployment" | "StatefulSet" | "DaemonSet" => 5,
        "Job" | "CronJob" | "HorizontalPodAutoscaler" => 5,
        "APIService" | "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => 6,
        "ValidatingAdmissionPolicy" | "ValidatingAdmissionPolicyBinding" => 6,
        _ => 7,
    }
}

#[cfg(test)]
mod tests;
