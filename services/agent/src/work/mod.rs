//! A ManifestWork as the agent caches it, whichever driver delivered it.

mod config;
mod manifest;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

pub(crate) use config::ObjectSettings;
pub(crate) use manifest::{Manifest, ManifestIdentity};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use windrose_api::cluster::ADDON_NAME_LABEL;
use windrose_api::hash;
use windrose_api::work::{
    APP_LABEL, BundleRef, COMPLETE, DeleteOption, EARLIER_PART_LABEL, Executor, ManifestConfig,
    ObjectReference, PropagationPolicy, REPLICA_SET_LABEL, ROLLBACK_LABEL, ResourceIdentifier, SealedSecrets,
    UpdateStrategy, UpdateStrategyType, WorkVersion, is_plain_namespace,
};
use windrose_hub_cache::ownership::{
    REPLICA_SET_ANNOTATION, REPLICA_SET_GENERATION_ANNOTATION, REPLICA_SET_UID_ANNOTATION,
};

/// A ManifestWork, with its spec parsed and without its status.
#[derive(Clone)]
pub(crate) struct Work {
    pub(crate) name: Arc<str>,
    pub(crate) uid: String,
    pub(crate) generation: i64,
    /// The version of the work's replica set, if it has one. A work's own generation rises even when a restore from a
    /// backup reverts its spec.
    pub(crate) version: WorkVersion,
    pub(crate) labels: BTreeMap<String, String>,
    /// The namespace of the work's replica set, if it has one.
    pub(crate) hub_namespace: Option<String>,
    /// The trace context of the last change.
    pub(crate) trace: Option<String>,
    pub(crate) deleting: bool,
    /// The hub keeps the work until the agent releases it. Nothing is applied before this is true.
    pub(crate) has_finalizer: bool,
    /// The source that sent the work, if it came as a CloudEvent.
    pub(crate) source: Option<Arc<str>>,
    /// The error says why the spec cannot be read.
    pub(crate) spec: Result<Arc<WorkSpec>, String>,
}

pub(crate) fn version_of(uid: &str, generation: i64, annotations: &BTreeMap<String, String>) -> WorkVersion {
    let set_generation =
        annotations.get(REPLICA_SET_GENERATION_ANNOTATION).and_then(|text| text.parse().ok());
    match annotations.get(REPLICA_SET_UID_ANNOTATION).zip(set_generation) {
        Some((uid, generation)) => WorkVersion { uid: uid.clone(), generation },
        None => WorkVersion { uid: uid.to_owned(), generation },
    }
}

pub(crate) fn hub_namespace_of(annotations: &BTreeMap<String, String>) -> Option<String> {
    Some(annotations.get(REPLICA_SET_ANNOTATION)?.split_once('/')?.0.to_owned())
}

impl Work {
    /// The name of the app that the work belongs to.
    pub(crate) fn app(&self) -> Option<&str> {
        self.labels.get(APP_LABEL).map(String::as_str)
    }

    /// Whether this is an [earlier part](windrose_api::work::is_part) of an app.
    pub(crate) fn is_earlier_part(&self) -> bool {
        self.labels.contains_key(EARLIER_PART_LABEL)
    }

    /// Two teams may each have an app of one name.
    pub(crate) fn is_of_same_app(&self, other: &Self) -> bool {
        self.app().is_some() && self.app() == other.app() && self.hub_namespace == other.hub_namespace
    }

    pub(crate) fn is_of_a_team(&self) -> bool {
        self.spec
            .as_ref()
            .is_ok_and(|spec| spec.executor.as_ref().is_some_and(|executor| executor.grant.is_some()))
    }

    /// Whether an object may move from `other` to this work, because both come from one rollout, add-on or split app.
    /// A team sets its rollouts' labels freely, and version 0.1.0 had no teams.
    pub(crate) fn may_take_objects_of(&self, other: &Self) -> bool {
        let same =
            |label: &str| self.labels.get(label).is_some_and(|ours| other.labels.get(label) == Some(ours));
        same(REPLICA_SET_LABEL)
            || (same(ADDON_NAME_LABEL) && !self.is_of_a_team())
            || (self.is_of_same_app(other)
                && (other.is_earlier_part() || (self.is_earlier_part() && !self.is_of_a_team())))
    }

    /// The name by which its author knows the work, such as "the app web".
    pub(crate) fn display_name(&self) -> String {
        let by_label = |(noun, label): (&str, &str)| Some(format!("the {noun} {}", self.labels.get(label)?));
        let origins = [("app", APP_LABEL), ("add-on", ADDON_NAME_LABEL), ("rollout", REPLICA_SET_LABEL)];
        origins.into_iter().find_map(by_label).unwrap_or_else(|| format!("the work {}", self.name))
    }

    pub(crate) fn is_rollback(&self) -> bool {
        self.labels.contains_key(ROLLBACK_LABEL)
    }

    /// Whether hook and sync wave annotations take effect. In any other work, such a manifest is an ordinary object.
    pub(crate) fn runs_hooks(&self, spec: &WorkSpec) -> bool {
        (self.app().is_some() && !self.is_earlier_part()) || spec.has_lifecycle_hooks
    }
}

/// A work's spec, parsed and indexed.
pub(crate) struct WorkSpec {
    /// The manifests of `spec.workload`, followed by those that come from `spec.lifecycle`.
    pub(crate) manifests: Vec<Manifest>,
    pub(crate) workload_len: usize,
    pub(crate) executor: Option<Executor>,
    pub(crate) force_prune: bool,
    pub(crate) retry: i64,
    pub(crate) take_ownership: bool,
    /// Set if it names a bundle or has sealed Secrets. `manifests` then has placeholders for those objects, until
    /// [`BundleCache`](crate::bundles::BundleCache) replaces the whole spec.
    pub(crate) sealed: Option<SealedSpec>,
    allow_data_loss: Vec<ObjectReference>,
    /// The namespace of `lifecycle.createNamespace`, unless a manifest declares it.
    created_namespace: Option<ResourceIdentifier>,
    has_lifecycle_hooks: bool,
    version: OnceLock<String>,
    configs: config::ConfigIndex,
    delete_option: Option<DeleteOption>,
}

/// What it takes to decrypt a work's objects.
#[derive(Clone, PartialEq)]
pub(crate) struct SealedSpec {
    pub(crate) bundle: Option<BundleRef>,
    pub(crate) secrets: Option<SealedSecrets>,
    /// The whole spec.
    pub(crate) json: Value,
}

impl WorkSpec {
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
            lifecycle: Option<Lifecycle>,
            bundle: Option<BundleRef>,
            sealed_secrets: Option<SealedSecrets>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Lifecycle {
            hooks: Vec<Box<RawValue>>,
            create_namespace: Option<String>,
            force_prune: bool,
            retry: i64,
            take_ownership: bool,
            allow_data_loss: Vec<ObjectReference>,
        }
        #[derive(Default, Deserialize)]
        struct Workload {
            #[serde(default)]
            manifests: Vec<Box<RawValue>>,
        }

        let mut view: View =
            serde_json::from_str(json).map_err(|error| format!("the spec cannot be read: {error}"))?;
        let lifecycle = view.lifecycle.unwrap_or_default();
        let mut manifests: Vec<_> = view.workload.manifests.into_iter().map(Manifest::new).collect();
        let workload_len = manifests.len();
        for hook in lifecycle.hooks.into_iter().map(Manifest::new) {
            if hook.hook().is_none() {
                return Err(format!(
                    "{} is in lifecycle.hooks, and has no hook annotation",
                    hook.identity.name
                ));
            }
            manifests.push(hook);
        }
        let has_lifecycle_hooks = manifests.len() > workload_len;
        let is_declared = |name: &str| {
            let identity = ManifestIdentity {
                kind: "Namespace".to_owned(),
                name: name.to_owned(),
                ..ManifestIdentity::default()
            };
            manifests.iter().any(|manifest| manifest.identity == identity)
        };
        let mut created_namespace = None;
        if let Some(name) = lifecycle.create_namespace.filter(|name| !is_declared(name)) {
            manifests.push(namespace_manifest(&name).map_err(|error| error.to_string())?);
            let config = namespace_config(name, UpdateStrategyType::CreateOnly);
            created_namespace = Some(config.resource_identifier.clone());
            view.manifest_configs.insert(0, config);
        }
        if let Some(executor) = view.executor.as_mut().filter(|executor| executor.grant.is_some()) {
            view.manifest_configs.append(&mut executor.status_rules);
            let namespaces = manifests.iter().filter(|manifest| manifest.identity.kind == "Namespace");
            let plain =
                namespaces.filter(|manifest| manifest.parse().is_ok_and(|json| is_plain_namespace(&json)));
            let configs = plain.map(|manifest| {
                namespace_config(manifest.identity.name.clone(), UpdateStrategyType::ReadOnly)
            });
            view.manifest_configs.splice(..0, configs);
        }
        Ok(Self {
            manifests,
            workload_len,
            executor: view.executor,
            force_prune: lifecycle.force_prune,
            retry: lifecycle.retry,
            take_ownership: lifecycle.take_ownership,
            sealed: (view.bundle.is_some() || view.sealed_secrets.is_some()).then(|| SealedSpec {
                bundle: view.bundle,
                secrets: view.sealed_secrets,
                json: json.parse().unwrap_or_default(),
            }),
            allow_data_loss: lifecycle.allow_data_loss,
            created_namespace,
            has_lifecycle_hooks,
            version: OnceLock::new(),
            configs: config::ConfigIndex::new(view.manifest_configs),
            delete_option: view.delete_option,
        })
    }

    /// A hash that changes with the workload's manifests, and with nothing else.
    pub(crate) fn version(&self) -> &str {
        self.version.get_or_init(|| {
            let mut hashes: Vec<_> =
                self.manifests[..self.workload_len].iter().map(Manifest::content_hash).collect();
            hashes.sort_unstable();
            hash::of_bytes(hashes.concat()).chars().take(12).collect()
        })
    }

    /// Whether some manifest is a hook, or is in a sync wave of its own.
    pub(crate) fn has_stages(&self) -> bool {
        let mut workload = self.manifests[..self.workload_len].iter();
        self.has_lifecycle_hooks
            || workload.any(|manifest| manifest.hook().is_some() || manifest.directives.wave != 0)
    }

    /// Whether the work may bring a webhook, which cannot answer before the work's pods run.
    pub(crate) fn has_webhooks(&self) -> bool {
        let mut kinds = self.manifests.iter().map(|manifest| manifest.identity.kind.as_str());
        kinds.any(|kind| kind.ends_with("WebhookConfiguration") || kind == "CustomResourceDefinition")
    }

    /// Whether deleting the work leaves all its objects running.
    pub(crate) fn orphans_all(&self) -> bool {
        self.delete_option
            .as_ref()
            .is_some_and(|option| option.propagation_policy == PropagationPolicy::Orphan)
    }

    pub(crate) fn deletes_data(&self) -> bool {
        self.delete_option.as_ref().is_some_and(DeleteOption::deletes_data)
    }

    /// Whether the author has agreed to this object being pruned, whatever it holds.
    pub(crate) fn allows_loss_of(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        self.allow_data_loss.iter().any(|allowed| {
            (&allowed.group, allowed.kind.as_str(), &allowed.name) == (&id.group, kind, &id.name)
                && (id.namespace.is_empty() || allowed.namespace == id.namespace)
        })
    }

    pub(crate) fn settings(&self, id: &ResourceIdentifier) -> ObjectSettings<'_> {
        self.configs.settings(id)
    }

    /// Fails with the reason if the object is outside the grant of the team that the work runs as.
    pub(crate) fn check_grant(&self, id: &ResourceIdentifier, kind: &str) -> Result<(), String> {
        let Some(executor @ Executor { grant: Some(grant), .. }) = &self.executor else { return Ok(()) };
        let ResourceIdentifier { group, namespace, name, .. } = id.clone();
        let object = ObjectReference { group, kind: kind.to_owned(), namespace, name };
        let team = executor.account().map_or("", |account| &account.name);
        grant.check(&object, self.only_reads(id)).map_err(|ungranted| ungranted.describe(team, 0))
    }

    /// Whether the object is to outlive the work.
    pub(crate) fn orphans(&self, id: &ResourceIdentifier) -> bool {
        let is_orphaned = |option: &DeleteOption| match option.propagation_policy {
            PropagationPolicy::Foreground => false,
            PropagationPolicy::Orphan => true,
            PropagationPolicy::SelectivelyOrphan => option
                .selectively_orphans
                .as_ref()
                .is_some_and(|selection| selection.orphaning_rules.contains(id)),
        };
        self.created_namespace.as_ref() == Some(id) || self.delete_option.as_ref().is_some_and(is_orphaned)
    }

    /// The manifest that names the object.
    pub(crate) fn manifest_of(&self, id: &ResourceIdentifier, kind: &str) -> Option<&Manifest> {
        self.manifests.iter().find(|manifest| manifest.identity.names(id, kind))
    }

    /// Whether applying the work would write the object.
    pub(crate) fn writes(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        self.manifest_of(id, kind).is_some() && !self.only_reads(id) && self.check_grant(id, kind).is_ok()
    }

    /// Whether any manifest names the object, or may be a misspelling of it.
    pub(crate) fn may_refer_to(&self, id: &ResourceIdentifier, kind: &str) -> bool {
        self.manifests.iter().any(|manifest| manifest.identity.may_refer_to(id, kind))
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
        order.sort_by_key(|&index| apply_rank(&self.manifests[index].identity.kind));
        order
    }
}

/// The manifest of `lifecycle.createNamespace`. The namespace comes first, and is neither changed nor deleted.
fn namespace_manifest(name: &str) -> serde_json::Result<Manifest> {
    let json = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
    let mut manifest = Manifest::new(to_raw_value(&json)?);
    manifest.directives.wave = i32::MIN;
    Ok(manifest)
}

fn namespace_config(name: String, strategy: UpdateStrategyType) -> ManifestConfig {
    ManifestConfig {
        resource_identifier: ResourceIdentifier {
            resource: "namespaces".to_owned(),
            name,
            ..Default::default()
        },
        update_strategy: Some(UpdateStrategy { r#type: strategy, server_side_apply: None }),
        ..ManifestConfig::default()
    }
}

/// Lower ranks are applied earlier and deleted later.
pub(crate) fn apply_rank(kind: &str) -> u8 {
    match kind {
        "Namespace" | "CustomResourceDefinition" | "PriorityClass" | "StorageClass" | "PersistentVolume" => 0,
        "PodSecurityPolicy" => 0,
        "ClusterRole" | "ClusterRoleBinding" | "Role" | "RoleBinding" => 1,
        "ServiceAccount" | "NetworkPolicy" | "ResourceQuota" | "LimitRange" | "PodDisruptionBudget" => 2,
        "Secret" | "ConfigMap" | "PersistentVolumeClaim" => 3,
        "Service" => 4,
        "Pod" | "ReplicationController" | "ReplicaSet" | "Deployment" | "StatefulSet" | "DaemonSet" => 5,
        "Job" | "CronJob" | "HorizontalPodAutoscaler" => 5,
        // As with Helm, an ingress controller's chart creates these before its webhook can refuse them.
        "IngressClass" | "Ingress" => 6,
        "APIService" | "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => 7,
        "ValidatingAdmissionPolicy" | "ValidatingAdmissionPolicyBinding" => 7,
        _ => 8,
    }
}

#[cfg(test)]
mod tests;
