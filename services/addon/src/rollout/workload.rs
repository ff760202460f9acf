//! Describes an add-on's instances to the rollout driver.

use windrose_controller::Key;
use windrose_rollout::{Progress, ProgressReport};
use windrose_rollout_driver::{ObservedCluster, RolloutWorkload};

use super::placements::PlacementConfigs;
use crate::cache::Cache;
use crate::configs;
use crate::view::{AddonInstance, CachedAddon};

/// An add-on's instances, as the rollout of one of its placements sees them.
pub(super) struct PlacementInstances<'a> {
    pub cache: &'a Cache,
    pub addon: &'a CachedAddon,
    pub configs: &'a PlacementConfigs<'a>,
    /// The placement's position in `configs`.
    pub position: usize,
}

impl PlacementInstances<'_> {
    fn observe<'a>(&'a self, name: &'a str, follows: Option<usize>) -> ObservedCluster<'a> {
        let cluster = self.cache.clusters.get(name);
        let instance = self.cache.instances.find(&self.addon.name, name);
        ObservedCluster {
            name,
            follows,
            has_left: false,
            connectivity: cluster.map(|known| known.cluster.connectivity).unwrap_or_default(),
            report: instance.and_then(|instance| self.report(instance, follows.unwrap_or(self.position))),
        }
    }

    /// `None` unless the instance has been given the configs of the placement at `position`.
    fn report<'a>(&self, instance: &'a AddonInstance, position: usize) -> Option<ProgressReport<'a>> {
        let summary = &instance.summary;
        let placement = self.configs.placements.get(position)?;
        let is_current = if instance.configs.is_empty() {
            *summary.revision == *placement.revision
        } else {
            let given = configs::from_status(&instance.status());
            given == self.cache.configs.overlay(self.addon, &placement.configs, &instance.configs, &given)
        };
        let has_nothing_to_roll_out =
            placement.configs.is_empty() && instance.configs.is_empty() && !self.addon.is_template();
        is_current.then_some(ProgressReport {
            progress: if has_nothing_to_roll_out {
                Progress::Succeeded { since: summary.started }
            } else {
                summary.progress
            },
            started: summary.started,
            version: &instance.resource_version,
            cause: &summary.cause,
        })
    }
}

impl RolloutWorkload for PlacementInstances<'_> {
    fn clusters(&self) -> impl Iterator<Item = ObservedCluster<'_>> {
        self.configs.placements[self.position].selection.members.keys().map(|name| {
            let follows = self.configs.position_of(name).ok().flatten().unwrap_or(self.position);
            self.observe(name, Some(follows))
        })
    }

    fn departed<'a>(&'a self, cluster: &'a str) -> ObservedCluster<'a> {
        self.observe(cluster, None)
    }

    /// Works that were rendered from earlier configs say nothing about this revision, and are left out.
    fn feedback(&self, cluster: &str) -> impl Iterator<Item = &str> {
        let key = Key::new(cluster, self.addon.name.as_str());
        let mut lists = Vec::new();
        if let Some(instance) = self.cache.instances.get(&key) {
            let hashes = configs::hash_of_hashes(&configs::from_status(&instance.status()));
            for (name, work) in self.cache.works.of(&key) {
                if work.is_deployed_for(name, self.addon, instance) && *work.hashes == hashes {
                    lists.extend(work.feedback.as_deref());
                }
            }
        }
        lists.into_iter()
    }
}
