//! The configs of an add-on's placements, and which of them each cluster follows.

use std::sync::Arc;

use windrose_api::addon::{InstallPlacement, InstallProgression};
use windrose_controller::Key;
use windrose_hub_cache::{DecisionConsistency, Selection};
use windrose_rollout::CycleSearch;
use windrose_rollout_driver::RolloutRecord;

use crate::cache::Cache;
use crate::configs::{self, PinnedConfig};
use crate::view::CachedAddon;

/// An add-on's default configs, and the clusters and configs of each of its placements.
pub(crate) struct PlacementConfigs<'a> {
    pub defaults: Arc<[PinnedConfig]>,
    pub placements: Vec<ResolvedPlacement<'a>>,
}

/// One entry of `installStrategy.placements`, with the clusters that it selects and the configs that they get.
pub(crate) struct ResolvedPlacement<'a> {
    pub spec: &'a InstallPlacement,
    pub key: Key,
    pub selection: Arc<Selection>,
    pub configs: Arc<[PinnedConfig]>,
    /// The hash of `configs`.
    pub revision: String,
    /// Its entry in the add-on's status.
    pub recorded: Option<&'a InstallProgression>,
}

impl<'a> PlacementConfigs<'a> {
    pub(crate) fn of(cache: &Cache, addon: &'a CachedAddon) -> Self {
        let config_cache = &cache.configs;
        let mut hashes = configs_in_status(addon);
        // A config may be listed several times, and its manager need not have hashed each.
        hashes.retain(|config| !config.version.spec_hash.is_empty());
        let defaults: Arc<[_]> = config_cache.overlay(addon, &[], &addon.defaults(), &hashes).into();
        let resolve = |spec: &'a InstallPlacement| {
            let key = Key::new(spec.namespace.as_str(), spec.name.as_str());
            let configs = config_cache.overlay(addon, &defaults, &spec.configs, &hashes);
            ResolvedPlacement {
                selection: cache.placements.selections.of(&key),
                revision: configs::revision(&configs),
                configs: configs.into(),
                recorded: addon
                    .status
                    .install_progressions
                    .iter()
                    .find(|progression| progression.is_of(spec)),
                spec,
                key,
            }
        };
        Self { placements: addon.placements().iter().map(resolve).collect(), defaults }
    }

    /// The position of the last placement that selects the cluster. It is an error if a placement whose selection is
    /// inconsistent might give the cluster other configs.
    pub(crate) fn position_of(&self, cluster: &str) -> Result<Option<usize>, String> {
        let selects = |placement: &ResolvedPlacement<'_>| {
            placement.selection.is_consistent() && placement.selection.members.contains_key(cluster)
        };
        let position = self.placements.iter().rposition(selects);
        let configs =
            position.and_then(|position| self.placements.get(position)).map(|placement| &placement.configs);
        let later = self.placements.iter().skip(position.map_or(0, |position| position + 1));
        later
            .filter(|placement| Some(&placement.configs) != configs)
            .find_map(ResolvedPlacement::inconsistency)
            .map_or(Ok(position), Err)
    }

    pub(crate) fn configs_at(&self, position: Option<usize>) -> &Arc<[PinnedConfig]> {
        position
            .and_then(|position| self.placements.get(position))
            .map_or(&self.defaults, |placement| &placement.configs)
    }
}

impl ResolvedPlacement<'_> {
    /// What the add-on's status records about the rollout of these configs.
    pub(super) fn record(&self) -> RolloutRecord {
        let recorded = self.recorded.filter(|progression| progression.revision() == Some(&self.revision));
        let gates = recorded.map(|progression| progression.gates.clone()).unwrap_or_default();
        RolloutRecord::load(
            &self.revision,
            recorded.and_then(|progression| progression.rollout.clone()),
            gates,
        )
    }

    /// Why the placement's selection cannot be relied on, if it cannot.
    pub(crate) fn inconsistency(&self) -> Option<String> {
        let placement = &self.key;
        match &self.selection.consistency {
            DecisionConsistency::Verified(_) | DecisionConsistency::Unverified => None,
            DecisionConsistency::Missing => Some(format!("the placement {placement} does not exist")),
            DecisionConsistency::Pending => Some(format!("the placement {placement} has not been scheduled")),
            DecisionConsistency::Misconfigured(why) => {
                Some(format!("the placement {placement} is misconfigured: {why}"))
            }
        }
    }
}

/// Every config in the add-on's status.
pub(super) fn configs_in_status(addon: &CachedAddon) -> Vec<PinnedConfig> {
    let placed =
        addon.status.install_progressions.iter().flat_map(|progression| &progression.config_references);
    let defaults = addon
        .status
        .default_config_references
        .iter()
        .map(|reference| (&reference.kind, &reference.desired_config));
    let all = placed.map(|reference| (&reference.kind, &reference.desired_config)).chain(defaults);
    all.filter_map(|(kind, version)| PinnedConfig::of(kind, version.as_ref())).collect()
}

/// A message that shows how the add-on depends on itself, if it does.
pub(crate) fn dependency_cycle<'a>(
    addon: &str,
    dependencies: impl Fn(&str) -> &'a [String],
) -> Option<String> {
    CycleSearch::run(addon, dependencies).map(|path| format!("dependsOn forms a cycle: {path}"))
}
