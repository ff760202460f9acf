//! The decision for one add-on: its status, an assignment for each cluster, and where to remove it. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use windrose_api::addon::{
    ClusterManagementAddOnStatus, DefaultConfigReference, InstallConfigReference, InstallProgression,
    PROGRESSING,
};
use windrose_api::cluster::Connectivity;
use windrose_api::condition::Condition;
use windrose_api::work::{RolloutStep, RolloutType};
use windrose_controller::Key;
use windrose_hub_cache::{DecisionConsistency, Selection};
use windrose_rollout::{
    ClusterRolloutRole, ClusterState, Progress, ProgressReport, Removals, RolloutPlan, RolloutState,
    Strategy, plan,
};

use super::placements::{PlacementConfigs, ResolvedPlacement, dependency_cycle};
use super::{Assignment, Assignments, ConfigAction, StartTime, remove};
use crate::cache::{Cache, Name};
use crate::configs::{self, PinnedConfig};
use crate::instance::{COMPLETED, FAILED};
use crate::view::{AddonInstance, CachedAddon};

/// How long PlacementDecisions must be unchanged before we remove the add-on on the strength of unverified ones, or
/// report ones that do not match their Placement.
const QUIET_PERIOD: SignedDuration = SignedDuration::from_secs(5);
/// How many clusters get spans in the trace of one change.
const TRACED_CLUSTERS: usize = 100;

/// What one reconcile of an add-on should do.
pub(super) struct AddonDecision {
    pub status: ClusterManagementAddOnStatus,
    pub assignments: Assignments,
    pub removals: Vec<(Name, Arc<AddonInstance>)>,
    /// The selections that the removals are based on.
    pub selections: Vec<(Key, Arc<Selection>)>,
    pub recheck: Option<Timestamp>,
}

/// Decides one reconcile of an add-on. While a placement's PlacementDecisions are being written, fails with the time to
/// requeue at.
pub(super) fn decide(
    cache: &Cache,
    addon: &Arc<CachedAddon>,
    now: Timestamp,
) -> Result<AddonDecision, Timestamp> {
    let configs = PlacementConfigs::of(cache, addon);
    let quiet_from = |consistency: DecisionConsistency| {
        let selections = configs
            .placements
            .iter()
            .map(|placement| &placement.selection)
            .filter(|selection| selection.consistency == consistency);
        selections.map(|selection| selection.changed + QUIET_PERIOD).max().filter(|&at| at > now)
    };
    quiet_from(DecisionConsistency::Pending).map_or(Ok(()), Err)?;

    let dependencies =
        |name: &str| cache.addons.get(name).map_or(&[][..], |other| &other.spec.install.depends_on);
    let planner = AddonPlanner {
        cache,
        addon,
        configs: &configs,
        cycle: dependency_cycle(&addon.name, dependencies),
        now,
    };
    let rollouts: Vec<_> = configs
        .placements
        .iter()
        .enumerate()
        .map(|(position, placement)| planner.plan_placement(position, placement))
        .collect();
    let selected = configs.placements.iter().filter(|placement| placement.selection.is_consistent());
    let selected: BTreeSet<_> = selected.flat_map(|placement| placement.selection.members.keys()).collect();
    let clusters: BTreeSet<_> =
        cache.instances_of(&addon.name).map(|(name, _)| name).chain(selected.iter().copied()).collect();
    let assignments = clusters.into_iter().enumerate().map(|(index, cluster)| {
        let action = planner.config_action(cluster, &rollouts);
        (
            cluster.clone(),
            Assignment { install: selected.contains(cluster), traced: index < TRACED_CLUSTERS, action },
        )
    });
    let assignments = Assignments { addon: addon.clone(), by_cluster: assignments.collect() };

    let mut status = addon.status.clone();
    let mut removals = Vec::new();
    let mut removal_recheck = None;
    if !addon.follows_placements() {
        status.removal = None;
        Removals::default().set_condition(&mut status.conditions, addon.generation, now);
    } else if configs.placements.iter().all(|placement| placement.selection.is_consistent()) {
        let unselected = remove::unselected(cache, addon, &selected);
        let trusted_from = quiet_from(DecisionConsistency::Unverified).filter(|_| !unselected.is_empty());
        let plan = remove::plan(cache, addon, &selected, trusted_from.is_some(), now);
        let is_removed = |name: &str| plan.unlimited.contains(name) || plan.limited.remove_now.contains(name);
        let removed = unselected.into_iter().filter(|(name, _)| is_removed(name));
        removals.extend(removed.map(|(name, instance)| (name.clone(), instance.clone())));
        removal_recheck = trusted_from.into_iter().chain(plan.limited.recheck).min();
        plan.limited.set_condition(&mut status.conditions, addon.generation, now);
        status.removal = plan.limited.status;
    }

    let default = |config: &PinnedConfig| DefaultConfigReference {
        kind: config.kind.clone(),
        desired_config: Some(config.version.clone()),
    };
    Ok(AddonDecision {
        recheck: rollouts.iter().filter_map(|rollout| rollout.recheck).chain(removal_recheck).min(),
        status: ClusterManagementAddOnStatus {
            default_config_references: configs.defaults.iter().map(default).collect(),
            install_progressions: rollouts.into_iter().map(|rollout| rollout.progression).collect(),
            ..status
        },
        selections: configs
            .placements
            .iter()
            .map(|placement| (placement.key.clone(), placement.selection.clone()))
            .collect(),
        assignments,
        removals,
    })
}

/// Plans the rollout of each of one add-on's placements.
struct AddonPlanner<'a> {
    cache: &'a Cache,
    addon: &'a CachedAddon,
    configs: &'a PlacementConfigs<'a>,
    /// The dependency cycle that the add-on is in, as a message.
    cycle: Option<String>,
    now: Timestamp,
}

/// The planned rollout of one placement.
struct PlacementPlan {
    progression: InstallProgression,
    /// The start time of each cluster that has started. The others have `default_start`.
    start_times: BTreeMap<String, Timestamp>,
    default_start: StartTime,
    recheck: Option<Timestamp>,
}

impl AddonPlanner<'_> {
    fn config_action(&self, cluster: &str, rollouts: &[PlacementPlan]) -> ConfigAction {
        let keep = |reason, why: &str| ConfigAction::Keep { reason, why: why.into() };
        let position = match (&self.cycle, self.configs.position_of(cluster)) {
            (Some(cycle), _) => return keep("DependencyCycle", cycle),
            (_, Err(inconsistency)) => return keep("ConfigurationsNotConfigured", &inconsistency),
            // The instance is about to be deleted, and must not fall back to the default configs first.
            (_, Ok(None)) if self.addon.follows_placements() => {
                return keep(
                    "ConfigurationsNotConfigured",
                    "no placement of the add-on selects this cluster",
                );
            }
            (_, Ok(position)) => position,
        };
        let start = position.and_then(|position| rollouts.get(position)).map_or(StartTime::Now, |rollout| {
            rollout.start_times.get(cluster).map_or(rollout.default_start, |&since| StartTime::At(since))
        });
        ConfigAction::Apply { configs: self.configs.configs_at(position).clone(), start }
    }

    fn plan_placement(&self, position: usize, placement: &ResolvedPlacement<'_>) -> PlacementPlan {
        let revision = configs::revision(&placement.configs);
        let recorded = placement
            .recorded
            .and_then(|progression| progression.rollout.clone())
            .filter(|step| step.revision == revision);
        let step = recorded.unwrap_or(RolloutStep { revision, ..RolloutStep::default() });
        let strategy = match self.strategy(placement) {
            Ok(strategy) => strategy,
            Err(why) => {
                let condition = Condition::new(PROGRESSING, false, "Blocked", why);
                let progression = self.progression(placement, step, condition);
                return PlacementPlan {
                    progression,
                    start_times: BTreeMap::new(),
                    default_start: StartTime::Later,
                    recheck: None,
                };
            }
        };
        let clusters = self.clusters(position, placement, &step);
        let plan = plan(&placement.key.to_string(), &strategy, clusters.iter().copied(), &step, self.now);
        let condition = progressing_condition(&clusters, &plan);
        let is_progressive = placement.spec.rollout_strategy.r#type != RolloutType::All;
        let started = plan.in_flight.iter().map(|started| (started.cluster.clone(), started.since.0));
        let start_times = plan
            .clusters_to_deliver
            .iter()
            .filter(|_| is_progressive)
            .map(|&(name, since)| (name.to_owned(), since))
            .chain(started)
            .collect();
        let RolloutPlan { in_flight, failed, recheck, .. } = plan;
        let progression = self.progression(
            placement,
            RolloutStep { revision: step.revision.clone(), in_flight, failed },
            condition,
        );
        PlacementPlan {
            progression,
            start_times,
            default_start: if is_progressive { StartTime::Later } else { StartTime::Now },
            recheck,
        }
    }

    /// The placement's rollout strategy, or why no cluster may start.
    fn strategy(&self, placement: &ResolvedPlacement<'_>) -> Result<Strategy, String> {
        // A placement may leave the template to each cluster's own configs.
        let named =
            placement.configs.iter().filter(|config| self.addon.is_template() && config.is_built_in());
        let missing = named
            .filter(|config| config.version.spec_hash.is_empty())
            .map(|config| format!("{config} does not exist"));
        self.cycle
            .clone()
            .into_iter()
            .chain(placement.inconsistency())
            .chain(missing)
            .next()
            .map_or(Ok(()), Err)?;
        let mut spec = placement.spec.rollout_strategy.clone();
        if spec.r#type == RolloutType::Progressive {
            let concurrency = &mut spec.progressive.get_or_insert_default().max_concurrency;
            if concurrency.as_ref().is_none_or(|amount| *amount == IntOrString::Int(0)) {
                *concurrency = self.cache.group_sizes.get(&placement.key).cloned();
            }
        }
        Strategy::parse(&spec).map_err(|invalid| format!("rolloutStrategy.{invalid}"))
    }

    fn clusters<'a>(
        &'a self,
        position: usize,
        placement: &'a ResolvedPlacement<'_>,
        step: &'a RolloutStep,
    ) -> Vec<ClusterState<'a>> {
        let revisions: Vec<_> =
            self.configs.placements.iter().map(|other| configs::revision(&other.configs)).collect();
        let members = &placement.selection.members;
        let selected = members.iter().map(|(name, group)| {
            let follows = self.configs.position_of(name).ok().flatten().unwrap_or(position);
            let role = if follows == position {
                ClusterRolloutRole::Own(group)
            } else {
                ClusterRolloutRole::Shared(group)
            };
            ClusterState {
                name,
                role,
                connectivity: self.connectivity(name),
                report: self.report(name, follows, &revisions),
            }
        });
        let left = step
            .failed
            .iter()
            .map(|failure| failure.cluster.as_str())
            .filter(|name| !members.contains_key(*name));
        let left = left.map(|name| ClusterState {
            name,
            role: ClusterRolloutRole::Deselected,
            connectivity: self.connectivity(name),
            report: self.report(name, position, &revisions),
        });
        selected.chain(left).collect()
    }

    fn connectivity(&self, cluster: &str) -> Connectivity {
        self.cache.clusters.get(cluster).map(|known| known.cluster.connectivity).unwrap_or_default()
    }

    /// `None` unless the cluster has been given the configs of the placement at `position`.
    fn report(&self, cluster: &str, position: usize, revisions: &[String]) -> Option<ProgressReport<'_>> {
        let instance = self.cache.instances.get(&*self.addon.name)?.get(cluster)?;
        let summary = &instance.summary;
        let placement_configs = self.configs.configs_at(Some(position));
        let is_current = if instance.configs.is_empty() {
            *summary.revision == **revisions.get(position)?
        } else {
            let given = configs::from_status(&instance.status());
            given == self.cache.configs.overlay(self.addon, placement_configs, &instance.configs, &given)
        };
        let has_nothing_to_roll_out =
            placement_configs.is_empty() && instance.configs.is_empty() && !self.addon.is_template();
        is_current.then(|| ProgressReport {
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

    fn progression(
        &self,
        placement: &ResolvedPlacement<'_>,
        step: RolloutStep,
        condition: Condition,
    ) -> InstallProgression {
        let earlier = placement.recorded.map_or(&[][..], |progression| &progression.config_references);
        let reference = |config: &PinnedConfig| {
            let desired = Some(config.version.clone());
            let same = earlier.iter().find(|reference| {
                PinnedConfig::of(&reference.kind, reference.desired_config.as_ref())
                    .is_some_and(|other| other.is_same_object(config))
            });
            let (last_applied_config, last_known_good_config) =
                match same.or(earlier.iter().find(|reference| reference.kind == config.kind)) {
                    _ if condition.reason == COMPLETED => (desired.clone(), desired.clone()),
                    Some(reference) => {
                        (reference.last_applied_config.clone(), reference.last_known_good_config.clone())
                    }
                    None => (None, None),
                };
            InstallConfigReference {
                kind: config.kind.clone(),
                desired_config: desired,
                last_applied_config,
                last_known_good_config,
            }
        };
        let config_references = placement.configs.iter().map(reference).collect();
        let mut conditions =
            placement.recorded.map(|progression| progression.conditions.clone()).unwrap_or_default();
        conditions.set(condition.observed(self.addon.generation), self.now);
        let namespace = placement.spec.namespace.clone();
        let name = placement.spec.name.clone();
        InstallProgression { namespace, name, config_references, conditions, rollout: Some(step) }
    }
}

fn progressing_condition(clusters: &[ClusterState<'_>], plan: &RolloutPlan<'_>) -> Condition {
    let own = clusters.iter().filter(|cluster| matches!(cluster.role, ClusterRolloutRole::Own(_)));
    let total = own.clone().count();
    let offline = own.clone().filter(|cluster| cluster.connectivity.is_offline()).count();
    let done = own
        .filter(|cluster| !cluster.connectivity.is_offline())
        .filter(|cluster| {
            matches!(cluster.report, Some(ProgressReport { progress: Progress::Succeeded { .. }, .. }))
        })
        .count();
    let counts = match offline {
        0 => format!("{done} of {total} clusters have completed"),
        _ => format!("{done} of {total} clusters have completed, with {offline} offline"),
    };
    let (is_progressing, reason, cause) = match &plan.state {
        RolloutState::Complete if done > 0 => (false, COMPLETED, None),
        RolloutState::Complete => (true, PROGRESSING, None),
        RolloutState::Progressing(cause) => (true, PROGRESSING, cause.as_ref()),
        RolloutState::Blocked(why) => (false, "Blocked", Some(why)),
        RolloutState::Failed(why) => (false, FAILED, Some(why)),
    };
    Condition::new(
        PROGRESSING,
        is_progressing,
        reason,
        cause.map_or(counts.clone(), |cause| format!("{counts}; {cause}")),
    )
}
