//! Describes a replica set's works to the rollout driver.

use std::collections::BTreeSet;

use windrose_hub_cache::{Cause, ParsedPlacementRef, Selection};
use windrose_rollout::{DecisionGroupId, ProgressReport};
use windrose_rollout_driver::{ObservedCluster, RolloutWorkload};

use super::Planner;
use super::snapshot::{TargetCluster, position_of};

/// A replica set's works, as the rollout of one of its placements sees them.
pub(super) struct PlacementWorks<'a> {
    planner: &'a Planner<'a>,
    placement: &'a ParsedPlacementRef,
    selection: &'a Selection,
    /// The decision groups that are a stage, and in which no cluster's work can be rendered.
    unrenderable_stages: BTreeSet<&'a DecisionGroupId>,
}

impl<'a> PlacementWorks<'a> {
    pub(super) fn new(planner: &'a Planner<'a>, position: usize) -> Self {
        let selection = &*planner.snapshot.targets.0[position];
        let is_unrenderable =
            |target: &TargetCluster<'_>| target.selected_by.is_some() && target.desired_hash.is_err();
        let mut unrenderable_stages = BTreeSet::new();
        if planner.target_clusters.iter().any(is_unrenderable) {
            let groups = selection.members.values();
            unrenderable_stages.extend(groups.filter(|group| planner.strategies[position].is_stage(group)));
            for (cluster, group) in &selection.members {
                if planner.desired.content_hash(cluster).is_ok() {
                    unrenderable_stages.remove(group);
                }
            }
        }
        let placement = &planner.snapshot.replica_set.placements[position];
        Self { planner, placement, selection, unrenderable_stages }
    }

    /// A cluster whose work cannot be rendered blocks no other, unless that is so for its whole stage. Otherwise a
    /// canary would be skipped, along with its rollout gates.
    fn is_awaited(&self, target: &TargetCluster<'_>) -> bool {
        target.desired_hash.is_ok()
            || self
                .selection
                .members
                .get(target.name)
                .is_some_and(|group| self.unrenderable_stages.contains(group))
    }
}

impl RolloutWorkload for PlacementWorks<'_> {
    fn clusters(&self) -> impl Iterator<Item = ObservedCluster<'_>> {
        self.planner.target_clusters.iter().map(|target| {
            let follows =
                target.selected_by.filter(|_| self.is_awaited(target)).map(|(position, _)| position);
            ObservedCluster {
                name: target.name,
                follows,
                has_left: follows.is_none()
                    && target.current_work.is_some_and(|(_, work)| work.placement == self.placement.label),
                connectivity: target.availability.connectivity,
                report: target.up_to_date.map(|work| ProgressReport {
                    progress: work.progress,
                    started: work.started,
                    version: &work.resource_version,
                    cause: work.cause.as_deref().map_or("", Cause::text),
                }),
            }
        })
    }

    /// A cluster that is no target has no work, and so no report.
    fn departed<'a>(&'a self, name: &'a str) -> ObservedCluster<'a> {
        ObservedCluster { name, ..ObservedCluster::default() }
    }

    fn feedback(&self, cluster: &str) -> impl Iterator<Item = &str> {
        let targets = &self.planner.target_clusters;
        position_of(targets, cluster)
            .and_then(|index| targets[index].up_to_date?.feedback.as_deref())
            .into_iter()
    }

    fn is_ready(&self, cluster: &str) -> bool {
        self.planner.desired.content_hash(cluster).is_ok()
            && self.planner.snapshot.unmet_dependency_on(cluster).is_none()
    }
}
