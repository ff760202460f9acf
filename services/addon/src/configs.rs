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
use windrose_api::digest;
use windrose_controller::{Key, Objects};
use windrose_grpc_server::trace_of;
use windrose_telemetry::TraceParent;

use crate::view::{Addon, Texts};

/// A config at one content.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Pinned {
    pub kind: ConfigKind,
    pub version: ConfigVersion,
}

impl Pinned {
    pub(crate) fn of(kind: &ConfigKind, version: Option<&ConfigVersion>) -> Option<Self> {
        Some(Self { kind: kind.clone(), version: version?.clone() })
    }

    /// A template has no namespace, whatever a reference to it says.
    pub(crate) fn key(&self) -> Key {
        let name = &self.version.name;
        Key::new(if self.kind.is_template() { "" } else { &name.namespace }, name.name.as_str())
    }

    /// The same object, at any content.
    pub(crate) fn names_same(&self, other: &Self) -> bool {
        self.kind == other.kind && self.version.name == other.version.name
    }

    /// Whether it is of a kind that a template add-on understands.
    pub(crate) fn is_built_in(&self) -> bool {
        self.kind.is_template() || self.kind.is_deployment_config()
    }
}

impl fmt::Display for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match &self.kind {
            kind if kind.is_template() => "AddOnTemplate",
            kind if kind.is_deployment_config() => "AddOnDeploymentConfig",
            kind => &kind.resource,
        };
        write!(f, "{kind} {}", self.version.name)
    }
}

/// The configs that a cluster has been given.
pub(crate) fn given(status: &ManagedClusterAddOnStatus) -> Vec<Pinned> {
    let references = status.config_references.iter().map(|it| &it.reference);
    references.filter_map(|it| Pinned::of(&it.kind, it.desired_config.as_ref())).collect()
}

/// Changes with the configs' names, order and content.
pub(crate) fn revision(configs: &[Pinned]) -> String {
    digest::of_json(configs.iter().map(|it| json!([it.kind, it.version])).collect())
}

/// As a work's annotation lists them.
pub(crate) fn hashes(configs: &[Pinned]) -> Texts {
    let entry = |Pinned { kind: ConfigKind { group, resource }, version }: &Pinned| {
        let dot = if group.is_empty() { "" } else { "." };
        (
            format!("{resource}{dot}{group}/{}/{}", version.name.namespace, version.name.name),
            version.spec_hash.clone(),
        )
    };
    configs.iter().map(entry).collect()
}

/// A template or a deployment config, as it is now.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Box<RawValue>", bound = "S: DeserializeOwned")]
pub(crate) struct Content<S> {
    pub hash: String,
    pub generation: i64,
    pub trace: TraceParent,
    pub spec: S,
}

impl<S: DeserializeOwned> TryFrom<Box<RawValue>> for Content<S> {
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
pub(crate) struct Library {
    pub templates: HashMap<Key, Content<AddOnTemplateSpec>>,
    pub settings: HashMap<Key, Content<AddOnDeploymentConfigSpec>>,
}

impl Library {
    /// The hash, the generation and the trace that the config has now.
    pub(crate) fn current(&self, config: &Pinned) -> Option<(&str, i64, TraceParent)> {
        match &config.kind {
            kind if kind.is_template() => {
                self.templates.get(&config.key()).map(|it| (&*it.hash, it.generation, it.trace))
            }
            kind if kind.is_deployment_config() => {
                self.settings.get(&config.key()).map(|it| (&*it.hash, it.generation, it.trace))
            }
            _ => None,
        }
    }

    /// Lays one level of configs over another: each kind that it names replaces the lower level's.
    ///
    /// We hash the configs of a template add-on. Another's manager has `recorded` their hashes.
    pub(crate) fn overlay(
        &self,
        addon: &Addon,
        lower: &[Pinned],
        upper: &[AddOnConfig],
        recorded: &[Pinned],
    ) -> Vec<Pinned> {
        let mut seen = HashSet::new();
        let pin = |AddOnConfig { kind, name }: &AddOnConfig| {
            let version = ConfigVersion { name: name.clone(), spec_hash: String::new() };
            let mut config = Pinned { kind: kind.clone(), version };
            let hash = match addon.is_template() && config.is_built_in() {
                true => self.current(&config).map(|(hash, ..)| hash),
                false => recorded.iter().find(|it| it.names_same(&config)).map(|it| &*it.version.spec_hash),
            };
            config.version.spec_hash = hash.unwrap_or_default().to_owned();
            config
        };
        let mut configs: Vec<_> = upper.iter().filter(|it| seen.insert(*it)).map(pin).collect();
        let heir = configs.iter().find(|it| it.kind.is_deployment_config()).cloned();
        let heir = heir.filter(|it| {
            addon.is_template() && self.settings.get(&it.key()).is_some_and(|it| it.spec.inherit)
        });
        if let Some(heir) = &heir {
            configs.retain(|it| it.kind != heir.kind || it == heir);
        }
        let survives = |config: &&Pinned| match &heir {
            Some(heir) if heir.kind == config.kind => !heir.names_same(config),
            _ => upper.iter().all(|it| it.kind != config.kind),
        };
        configs.extend(lower.iter().filter(survives).cloned());
        configs.sort_by(|a, b| a.kind.cmp(&b.kind));
        configs
    }

    /// Why a template add-on cannot be rendered from these configs, as they are pinned.
    pub(crate) fn gap(&self, configs: &[Pinned]) -> Option<String> {
        let gap =
            configs.iter().filter(|it| it.is_built_in()).find_map(|config| match self.current(config) {
                None => Some(format!("{config} does not exist, or cannot be read")),
                Some((hash, ..)) if hash != config.version.spec_hash => Some(format!("{config} has changed")),
                Some(_) => None,
            });
        let has_template = configs.iter().any(|it| it.kind.is_template());
        gap.or_else(|| (!has_template).then(|| "none of its configs is an AddOnTemplate".to_owned()))
    }

    /// Only the first counts.
    pub(crate) fn template(&self, configs: &[Pinned]) -> Option<&AddOnTemplateSpec> {
        Some(&self.templates.get(&configs.iter().find(|it| it.kind.is_template())?.key())?.spec)
    }

    /// The first deployment config, over those that it inherits from.
    pub(crate) fn settings(&self, configs: &[Pinned]) -> Option<AddOnDeploymentConfigSpec> {
        let all = configs.iter().filter(|it| it.kind.is_deployment_config());
        let all = all.filter_map(|it| Some(self.settings.get(&it.key())?.spec.clone()));
        all.reduce(|upper, lower| if upper.inherit { crate::render::inherit(upper, lower) } else { upper })
    }
}

/// Whether each config whose hash we are about to change really has its new content. Otherwise a
/// replica whose watch is behind would roll back what another has rolled out.
pub(crate) async fn are_live(client: &Client, new: &[Pinned], old: &[Pinned]) -> anyhow::Result<bool> {
    let is_changed = |new: &&Pinned| old.iter().any(|old| old.names_same(new) && old != *new);
    for config in new.iter().filter(|it| it.is_built_in()).filter(is_changed) {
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
