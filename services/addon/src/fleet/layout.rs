//! The configs of an add-on's placements, and which of them each cluster follows.

use std::sync::Arc;

use windrose_api::addon::{InstallPlacement, InstallProgression};
use windrose_controller::Key;
use windrose_hub_cache::{Selection, Soundness};
use windrose_rollout::CycleSearch;

use crate::cache::Cache;
use crate::configs::Pinned;
use crate::view::Addon;

pub(crate) struct Layout<'a> {
    pub defaults: Arc<[Pinned]>,
    pub placements: Vec<Placed<'a>>,
}

pub(crate) struct Placed<'a> {
    pub spec: &'a InstallPlacement,
    pub key: Key,
    pub selection: Arc<Selection>,
    pub configs: Arc<[Pinned]>,
    /// Its entry in the add-on's status.
    pub recorded: Option<&'a InstallProgression>,
}

impl<'a> Layout<'a> {
    pub(crate) fn of(cache: &Cache, addon: &'a Addon) -> Self {
        let library = &cache.library;
        let mut hashes = recorded(addon);
        // A config may be listed several times, and its manager need not have hashed each.
        hashes.retain(|it| !it.version.spec_hash.is_empty());
        let defaults: Arc<[_]> = library.overlay(addon, &[], &addon.defaults(), &hashes).into();
        let placed = |spec: &'a InstallPlacement| {
            let key = Key::new(spec.namespace.as_str(), spec.name.as_str());
            let mut entries = addon.status.install_progressions.iter();
            Placed {
                selection: cache.selections.of(&key),
                configs: library.overlay(addon, &defaults, &spec.configs, &hashes).into(),
                recorded: entries.find(|it| (&it.namespace, &it.name) == (&spec.namespace, &spec.name)),
                spec,
                key,
            }
        };
        Self { placements: addon.placements().iter().map(placed).collect(), defaults }
    }

    /// The position of the last placement that selects the cluster. It is an error if one that cannot
    /// be relied on might give the cluster other configs.
    pub(crate) fn position_of(&self, cluster: &str) -> Result<Option<usize>, String> {
        let selects = |it: &Placed<'_>| it.selection.is_sound() && it.selection.members.contains_key(cluster);
        let position = self.placements.iter().rposition(selects);
        let configs = position.and_then(|it| self.placements.get(it)).map(|it| &it.configs);
        let later = self.placements.iter().skip(position.map_or(0, |it| it + 1));
        later.filter(|it| Some(&it.configs) != configs).find_map(Placed::doubt).map_or(Ok(position), Err)
    }

    pub(crate) fn configs_at(&self, position: Option<usize>) -> &Arc<[Pinned]> {
        position.and_then(|it| self.placements.get(it)).map_or(&self.defaults, |it| &it.configs)
    }
}

impl Placed<'_> {
    /// Why its selection cannot be relied on.
    pub(crate) fn doubt(&self) -> Option<String> {
        let placement = &self.key;
        match &self.selection.soundness {
            Soundness::Verified(_) | Soundness::Plausible => None,
            Soundness::Missing => Some(format!("the placement {placement} does not exist")),
            Soundness::Unsettled => Some(format!("the placement {placement} has not been scheduled")),
            Soundness::Misconfigured(why) => {
                Some(format!("the placement {placement} is misconfigured: {why}"))
            }
        }
    }
}

/// Every config in the add-on's status.
pub(super) fn recorded(addon: &Addon) -> Vec<Pinned> {
    let placed = addon.status.install_progressions.iter().flat_map(|it| &it.config_references);
    let defaults = addon.status.default_config_references.iter().map(|it| (&it.kind, &it.desired_config));
    let all = placed.map(|it| (&it.kind, &it.desired_config)).chain(defaults);
    all.filter_map(|(kind, version)| Pinned::of(kind, version.as_ref())).collect()
}

/// Says how the add-on depends on itself, if it does.
pub(crate) fn cycle<'a>(addon: &str, dependencies: impl Fn(&str) -> &'a [String]) -> Option<String> {
    CycleSearch::run(addon, dependencies).map(|path| format!("dependsOn forms a cycle: {path}"))
}
