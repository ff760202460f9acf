//! The decision for one add-on: its status, an assignment for each cluster, and where to remove it. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::addon::{
    ClusterManagementAddOnStatus, DefaultConfigReference, InstallProgression, ROLLOUT_SUSPENDED,
};
use windrose_api::condition::Condition;
use windrose_api::work::RolloutType;
use windrose_controller::Key;
use windrose_hub_cache::Targets;
use windrose_rollout::{InvalidStrategy, Strategy};
use windrose_rollout_driver::{PlacementInput, RolloutDriver, rewrite_deadline};

use super::placements::{PlacementConfigs, ResolvedPlacement, dependency_cycle};
use super::progression::{PlacementPhase, progression};
use super::workload::PlacementInstances;
use super::{parse_strategies, remove};
use crate::cache::{Assignment, Assignments, Cache, ConfigAction, Name, StartTime};
use crate::configs::PinnedConfig;
use crate::view::{AddonInstance, CachedAddon};

/// How many clusters get spans in the trace of one change.
const TRACED_CLUSTERS: usize = 100;

/// What one reconcile of an add-on should do.
pub(super) struct AddonDecision {
    pub status: ClusterManagementAddOnStatus,
    pub assignments: Assignments,
    pub removals: Vec<(Name, Arc<AddonInstance>)>,
    /// The add-on's placements, and the selection of each that the removals are based on.
    pub placements: Vec<Key>,
    pub targets: Targets,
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
    let targets = Targets(configs.placements.iter().map(|placement| placement.selection.clone()).collect());
    if let Some(deadline) = targets.0.iter().filter_map(|selection| rewrite_deadline(selection, now)).max() {
        return Err(deadline);
    }
    let approvals = &addon.spec.install.approvals;
    let driver = RolloutDriver { targets: &targets, paused: addon.is_paused(), approvals, now };
    let dependencies =
        |name: &str| cache.addons.get(name).map_or(&[][..], |other| &other.spec.install.depends_on);
    let cycle = dependency_cycle(&addon.name, dependencies);
    let planner = AddonPlanner { cache, addon, configs: &configs, driver, cycle };

    let rollouts = planner.plan_placements();
    let consistent = targets.0.iter().filter(|selection| selection.is_consistent());
    let selected: BTreeSet<_> = consistent.flat_map(|selection| selection.members.keys()).collect();
    let assignments = Assignments { addon: addon.clone(), by_cluster: planner.assign(&selected, &rollouts) };

    let mut status = addon.status.clone();
    let removals = remove::decide(cache, addon, &selected, driver, &mut status);
    let recheck = rollouts.iter().filter_map(|rollout| rollout.recheck).chain(removals.recheck).min();
    let default = |config: &PinnedConfig| DefaultConfigReference {
        kind: config.kind.clone(),
        desired_config: Some(config.version.clone()),
    };
    status.default_config_references = configs.defaults.iter().map(default).collect();
    status.install_progressions = rollouts.into_iter().map(|rollout| rollout.progression).collect();
    match addon.suspension() {
        Some((phase, why)) => {
            let condition = Condition::new(ROLLOUT_SUSPENDED, true, phase.reason(), why);
            status.conditions.set(condition.observed(addon.generation), now);
        }
        None => status.conditions.retain(|condition| condition.r#type != ROLLOUT_SUSPENDED),
    }
    let placements = configs.placements.iter().map(|placement| placement.key.clone()).collect();
    Ok(AddonDecision { status, assignments, removals: removals.instances, placements, targets, recheck })
}

/// Plans the rollout of each of one add-on's placements, and turns the plans into assignments.
struct AddonPlanner<'a> {
    cache: &'a Cache,
    addon: &'a CachedAddon,
    configs: &'a PlacementConfigs<'a>,
    driver: RolloutDriver<'a>,
    /// The dependency cycle that the add-on is in, as a message.
    cycle: Option<String>,
}

/// The planned rollout of one placement.
struct AddonPlacementPlan {
    progression: InstallProgression,
    /// The start time of each cluster that has started. The others have `default_start`.
    start_times: BTreeMap<String, Timestamp>,
    default_start: StartTime,
    recheck: Option<Timestamp>,
}

impl AddonPlanner<'_> {
    fn plan_placements(&self) -> Vec<AddonPlacementPlan> {
        let strategies = parse_strategies(self.addon, |placement| {
            let key = Key::new(placement.namespace.as_str(), placement.name.as_str());
            self.cache.placements.group_sizes.get(&key).cloned()
        });
        let placements = self.configs.placements.iter().zip(strategies).enumerate();
        placements.map(|(position, (placement, strategy))| self.plan(position, placement, strategy)).collect()
    }

    fn plan(
        &self,
        position: usize,
        placement: &ResolvedPlacement<'_>,
        strategy: Result<Strategy, InvalidStrategy>,
    ) -> AddonPlacementPlan {
        let Self { cache, addon, configs, driver, .. } = *self;
        let recorded = placement.record();
        let strategy = match self.why_blocked(placement) {
            Some(why) => Err(why),
            None => strategy.map_err(|invalid| format!("rolloutStrategy.{invalid}")),
        };
        let strategy = match strategy {
            Ok(strategy) => strategy,
            Err(why) => {
                let phase = PlacementPhase::blocked(why);
                return AddonPlacementPlan {
                    progression: progression(placement, recorded, phase, addon.generation, driver.now),
                    start_times: BTreeMap::new(),
                    default_start: StartTime::Later,
                    recheck: None,
                };
            }
        };
        let name = &placement.key.to_string();
        let input =
            PlacementInput { position, name, strategy: &strategy, recorded: &recorded, is_rollback: false };
        let instances = PlacementInstances { cache, addon, configs, position };
        let mut planned = driver.plan(input, &instances);
        let mut record = recorded.next();
        record.add_plan(&mut planned.plan);

        let mut start_times = BTreeMap::new();
        let mut default_start = self.start_without_rollout();
        if placement.spec.rollout_strategy.base.r#type != RolloutType::All {
            let starting =
                planned.plan.clusters_to_deliver.iter().map(|&(name, since)| (name.to_owned(), since));
            let started =
                record.step.in_flight.iter().map(|started| (started.cluster.clone(), started.since.0));
            start_times = starting.chain(started).collect();
            default_start = StartTime::Later;
        }
        let recheck = planned.plan.recheck;
        let phase = PlacementPhase::of(planned);
        let progression = progression(placement, record, phase, addon.generation, driver.now);
        AddonPlacementPlan { progression, start_times, default_start, recheck }
    }

    /// Why none of the placement's clusters may start, whatever its strategy.
    fn why_blocked(&self, placement: &ResolvedPlacement<'_>) -> Option<String> {
        let has_gates = !placement.spec.rollout_strategy.gates.is_empty();
        // A placement may leave the template to each cluster's own configs.
        let unhashed = || {
            placement.configs.iter().filter(|config| config.version.spec_hash.is_empty()).find_map(|config| {
                if self.addon.is_template() && config.is_built_in() {
                    return Some(format!("{config} does not exist"));
                }
                // The revision would not change with the config's content, and nor would what was approved.
                has_gates.then(|| format!("the gates need the hash of {config} from the add-on's manager"))
            })
        };
        self.cycle.clone().or_else(|| placement.inconsistency()).or_else(unhashed)
    }

    /// The start time of a cluster that no progressive strategy applies to.
    fn start_without_rollout(&self) -> StartTime {
        if self.addon.suspension().is_some() { StartTime::Later } else { StartTime::Now }
    }

    /// An assignment for each cluster that is `selected` or has an instance.
    fn assign(
        &self,
        selected: &BTreeSet<&Name>,
        rollouts: &[AddonPlacementPlan],
    ) -> BTreeMap<Name, Assignment> {
        let Self { cache, addon, .. } = *self;
        // An add-on's own manager may deploy it as soon as an instance exists, which would skip a pause or a gate.
        let installs_on_start = !addon.is_template() && (addon.is_paused() || addon.gates().next().is_some());
        let installed = cache.instances.of_addon(&addon.name).map(|(cluster, _)| cluster);
        let clusters: BTreeSet<_> = installed.chain(selected.iter().copied()).collect();
        let assignments = clusters.into_iter().enumerate().map(|(index, cluster)| {
            let action = self.config_action(cluster, rollouts);
            let is_deferred = installs_on_start
                && !action.may_start()
                && cache.instances.find(&addon.name, cluster).is_none();
            let install = selected.contains(cluster) && !is_deferred;
            (cluster.clone(), Assignment { install, traced: index < TRACED_CLUSTERS, action })
        });
        assignments.collect()
    }

    fn config_action(&self, cluster: &str, rollouts: &[AddonPlacementPlan]) -> ConfigAction {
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
        let start = match position.and_then(|position| rollouts.get(position)) {
            Some(rollout) => {
                rollout.start_times.get(cluster).copied().map_or(rollout.default_start, StartTime::At)
            }
            None => self.start_without_rollout(),
        };
        ConfigAction::Apply { configs: self.configs.configs_at(position).clone(), start }
    }
}
