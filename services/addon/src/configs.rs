//! Which configs a cluster gets, and their content.

use std::collections::{HashMap, HashSet};
use std::fmt;

use anyhow::Context;
use kube::Client;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use windrose_api::addon::{
    AddOnConfig, AddOnDeploymentConfig, AddOnDeploymentConfigSpec, AddOnTemplate, AddOnTemplateSpec,
    ConfigKind, ConfigVersion, ManagedClusterAddOnStatus, spec_hash,
};
use windrose_api::hash;
use windrose_controller::{Key, Objects};
use windrose_grpc_server::trace_of;
use windrose_telemetry::TraceParent;

use crate::view::{CachedAddon, StringMap};

/// A reference to a config, pinned to the hash of its spec.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PinnedConfig {
    pub kind: ConfigKind,
    pub version: ConfigVersion,
}

impl PinnedConfig {
    pub(crate) fn of(kind: &ConfigKind, version: Option<&ConfigVersion>) -> Option<Self> {
        Some(Self { kind: kind.clone(), version: version?.clone() })
    }

    /// The config's key in the cache. A template has no namespace, whatever a reference to it says.
    pub(crate) fn key(&self) -> Key {
        let name = &self.version.name;
        Key::new(if self.kind.is_template() { "" } else { &name.namespace }, name.name.as_str())
    }

    /// Whether both refer to the same object, whatever their hashes.
    pub(crate) fn is_same_object(&self, other: &Self) -> bool {
        self.kind == other.kind && self.version.name == other.version.name
    }

    /// Whether the config is an AddOnTemplate or an AddOnDeploymentConfig, the kinds that a template add-on
    /// understands.
    pub(crate) fn is_built_in(&self) -> bool {
        self.kind.is_template() || self.kind.is_deployment_config()
    }
}

impl fmt::Display for PinnedConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match &self.kind {
            kind if kind.is_template() => "AddOnTemplate",
            kind if kind.is_deployment_config() => "AddOnDeploymentConfig",
            kind => &kind.resource,
        };
        write!(f, "{kind} {}", self.version.name)
    }
}

/// The configs that an instance has been given, from `desiredConfig` in its status.
pub(crate) fn from_status(status: &ManagedClusterAddOnStatus) -> Vec<PinnedConfig> {
    let references = status.config_references.iter().map(|named| &named.reference);
    references
        .filter_map(|reference| PinnedConfig::of(&reference.kind, reference.desired_config.as_ref()))
        .collect()
}

/// A hash of the configs' names, order and content.
pub(crate) fn revision(configs: &[PinnedConfig]) -> String {
    hash::of_json(configs.iter().map(|config| json!([config.kind, config.version])).collect())
}

/// The configs' hashes, as a work's `config-spec-hash` annotation lists them.
pub(crate) fn hashes(configs: &[PinnedConfig]) -> StringMap {
    let entry = |PinnedConfig { kind: ConfigKind { group, resource }, version }: &PinnedConfig| {
        let dot = if group.is_empty() { "" } else { "." };
        (
            format!("{resource}{dot}{group}/{}/{}", version.name.namespace, version.name.name),
            version.spec_hash.clone(),
        )
    };
    configs.iter().map(entry).collect()
}

/// What [`AddonWork::hashes`](crate::view::AddonWork::hashes) is for a work that was rendered from these configs.
pub(crate) fn hash_of_hashes(configs: &[PinnedConfig]) -> String {
    hash::of_json(json!(hashes(configs)))
}

/// The current version of an AddOnTemplate or an AddOnDeploymentConfig.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Box<RawValue>", bound = "S: DeserializeOwned")]
pub(crate) struct CachedConfig<S> {
    pub hash: String,
    pub generation: i64,
    pub trace: TraceParent,
    pub spec: S,
}

impl<S: DeserializeOwned> TryFrom<Box<RawValue>> for CachedConfig<S> {
    type Error = serde_json::Error;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        let object: Value = serde_json::from_str(json.get())?;
        let meta = Deserialize::deserialize(&object["metadata"])?;
        Ok(Self {
            hash: spec_hash(&json)?,
            trace: trace_of(&meta),
            generation: meta.generation.unwrap_or_default(),
            spec: S::deserialize(&object["spec"])?,
        })
    }
}

/// Every template and deployment config of the hub.
#[derive(Debug, Default)]
pub(crate) struct ConfigCache {
    pub templates: HashMap<Key, CachedConfig<AddOnTemplateSpec>>,
    pub deployment_configs: HashMap<Key, CachedConfig<AddOnDeploymentConfigSpec>>,
}

impl ConfigCache {
    /// The hash, the generation and the trace that the config has now.
    pub(crate) fn current(&self, config: &PinnedConfig) -> Option<(&str, i64, TraceParent)> {
        match &config.kind {
            kind if kind.is_template() => self
                .templates
                .get(&config.key())
                .map(|cached| (&*cached.hash, cached.generation, cached.trace)),
            kind if kind.is_deployment_config() => self
                .deployment_configs
                .get(&config.key())
                .map(|cached| (&*cached.hash, cached.generation, cached.trace)),
            _ => None,
        }
    }

    /// Overlays one level of configs (defaults, placement, cluster) on the level below. Each kind that `upper` names
    /// replaces that kind in `lower`.
    ///
    /// This service hashes the configs of a template add-on. For any other add-on, its own manager hashes them, and
    /// `recorded` has those hashes.
    pub(crate) fn overlay(
        &self,
        addon: &CachedAddon,
        lower: &[PinnedConfig],
        upper: &[AddOnConfig],
        recorded: &[PinnedConfig],
    ) -> Vec<PinnedConfig> {
        let mut seen = HashSet::new();
        let pin = |AddOnConfig { kind, name }: &AddOnConfig| {
            let version = ConfigVersion { name: name.clone(), spec_hash: String::new() };
            let mut config = PinnedConfig { kind: kind.clone(), version };
            let hash = match addon.is_template() && config.is_built_in() {
                true => self.current(&config).map(|(hash, ..)| hash),
                false => recorded
                    .iter()
                    .find(|other| other.is_same_object(&config))
                    .map(|other| &*other.version.spec_hash),
            };
            config.version.spec_hash = hash.unwrap_or_default().to_owned();
            config
        };
        let mut configs: Vec<_> = upper.iter().filter(|config| seen.insert(*config)).map(pin).collect();
        let inheriting = configs.iter().find(|config| config.kind.is_deployment_config()).cloned();
        let inheriting = inheriting.filter(|config| {
            addon.is_template()
                && self.deployment_configs.get(&config.key()).is_some_and(|cached| cached.spec.inherit)
        });
        if let Some(inheriting) = &inheriting {
            configs.retain(|config| config.kind != inheriting.kind || config == inheriting);
        }
        let survives = |config: &&PinnedConfig| match &inheriting {
            Some(inheriting) if inheriting.kind == config.kind => !inheriting.is_same_object(config),
            _ => upper.iter().all(|other| other.kind != config.kind),
        };
        configs.extend(lower.iter().filter(survives).cloned());
        configs.sort_by(|a, b| a.kind.cmp(&b.kind));
        configs
    }

    /// Why a template add-on cannot be rendered from these configs, as they are pinned.
    pub(crate) fn why_not_renderable(&self, configs: &[PinnedConfig]) -> Option<String> {
        let problem = configs.iter().filter(|config| config.is_built_in()).find_map(|config| {
            match self.current(config) {
                None => Some(format!("{config} does not exist, or cannot be read")),
                Some((hash, ..)) if hash != config.version.spec_hash => Some(format!("{config} has changed")),
                Some(_) => None,
            }
        });
        let has_template = configs.iter().any(|config| config.kind.is_template());
        problem.or_else(|| (!has_template).then(|| "none of its configs is an AddOnTemplate".to_owned()))
    }

    /// The first AddOnTemplate among the configs. Any others are ignored.
    pub(crate) fn template(&self, configs: &[PinnedConfig]) -> Option<&AddOnTemplateSpec> {
        Some(&self.templates.get(&configs.iter().find(|config| config.kind.is_template())?.key())?.spec)
    }

    /// The first AddOnDeploymentConfig among the configs, merged with those that it inherits from.
    pub(crate) fn deployment_config(&self, configs: &[PinnedConfig]) -> Option<AddOnDeploymentConfigSpec> {
        let all = configs.iter().filter(|config| config.kind.is_deployment_config());
        let all = all.filter_map(|config| Some(self.deployment_configs.get(&config.key())?.spec.clone()));
        all.reduce(|upper, lower| if upper.inherit { crate::render::inherit(upper, lower) } else { upper })
    }
}

/// Whether the API server confirms each hash that differs between `old` and `new`. Without this check, a replica whose
/// watch is behind would roll back what another has rolled out.
pub(crate) async fn match_live_objects(
    client: &Client,
    new: &[PinnedConfig],
    old: &[PinnedConfig],
) -> anyhow::Result<bool> {
    let is_changed = |new: &&PinnedConfig| old.iter().any(|old| old.is_same_object(new) && old != *new);
    for config in new.iter().filter(|config| config.is_built_in()).filter(is_changed) {
        let objects = match config.kind.is_template() {
            true => Objects::of::<AddOnTemplate>(client),
            false => Objects::of::<AddOnDeploymentConfig>(client),
        };
        let live: Option<Box<RawValue>> =
            objects.get(&config.key()).await.with_context(|| format!("reading {config}"))?;
        if live.as_deref().map(spec_hash).transpose()?.unwrap_or_default() != config.version.spec_hash {
            return Ok(false);
        }
    }
    Ok(true)
}
