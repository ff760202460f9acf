//! The decision for one add-on: its status, an order for each cluster, and where to remove it.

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
use windrose_hub_cache::{Selection, Soundness};
use windrose_rollout::{Cluster, Plan, Progress, Removals, Report, Role, Strategy, Verdict, plan};

use super::layout::{Layout, Placed, cycle};
use super::{Directive, Order, Orders, Turn, remove};
use crate::cache::{Cache, Name};
use crate::configs::{self, Pinned};
use crate::instance::{COMPLETED, FAILED};
use crate::view::{Addon, Instance};

/// How long decisions must have stood still before we remove by ones that have no digest, or
/// complain of ones that do not match it.
const QUIET_PERIOD: SignedDuration = SignedDuration::from_secs(5);
/// How many clusters get spans in the trace of one change.
const TRACED_CLUSTERS: usize = 100;

pub(super) struct Decision {
    pub status: ClusterManagementAddOnStatus,
    pub orders: Orders,
    pub removals: Vec<(Name, Arc<Instance>)>,
    /// What the removals rest on.
    pub selections: Vec<(Key, Arc<Selection>)>,
    pub recheck: Option<Timestamp>,
}

/// An error asks for another look at that time, because a placement's pages are being written.
pub(super) fn decide(cache: &Cache, addon: &Arc<Addon>, now: Timestamp) -> Result<Decision, Timestamp> {
    let layout = Layout::of(cache, addon);
    let quiet_from = |soundness: Soundness| {
        let selections =
            layout.placements.iter().map(|it| &it.selection).filter(|it| it.soundness == soundness);
        selections.map(|it| it.changed + QUIET_PERIOD).max().filter(|&at| at > now)
    };
    quiet_from(Soundness::Unsettled).map_or(Ok(()), Err)?;

    let dependencies = |name: &str| cache.addons.get(name).map_or(&[][..], |it| &it.spec.install.depends_on);
    let fleet = Fleet { cache, addon, layout: &layout, cycle: cycle(&addon.name, dependencies), now };
    let rollouts: Vec<_> =
        layout.placements.iter().enumerate().map(|(position, it)| fleet.roll_out(position, it)).collect();
    let selected = layout.placements.iter().filter(|it| it.selection.is_sound());
    let selected: BTreeSet<_> = selected.flat_map(|it| it.selection.members.keys()).collect();
    let clusters: BTreeSet<_> =
        cache.instances_of(&addon.name).map(|(name, _)| name).chain(selected.iter().copied()).collect();
    let orders = clusters.into_iter().enumerate().map(|(index, cluster)| {
        let directive = fleet.directive(cluster, &rollouts);
        (
            cluster.clone(),
            Order { install: selected.contains(cluster), traced: index < TRACED_CLUSTERS, directive },
        )
    });
    let orders = Orders { addon: addon.clone(), by_cluster: orders.collect() };

    let mut status = addon.status.clone();
    let mut removals = Vec::new();
    let mut removal_recheck = None;
    if !addon.follows_placements() {
        status.removal = None;
        Removals::default().record_condition(&mut status.conditions, addon.generation, now);
    } else if layout.placements.iter().all(|placed| placed.selection.is_sound()) {
        let unselected = remove::unselected(cache, addon, &selected);
        let trusted_from = quiet_from(Soundness::Plausible).filter(|_| !unselected.is_empty());
        let plan = remove::plan(cache, addon, &selected, trusted_from.is_some(), now);
        let goes = |name: &str| plan.now.contains(name) || plan.limited.now.contains(name);
        let going = unselected.into_iter().filter(|(name, _)| goes(name));
        removals.extend(going.map(|(name, instance)| (name.clone(), instance.clone())));
        removal_recheck = trusted_from.into_iter().chain(plan.limited.recheck).min();
        plan.limited.record_condition(&mut status.conditions, addon.generation, now);
        status.removal = plan.limited.record;
    }

    let default = |it: &Pinned| DefaultConfigReference {
        kind: it.kind.clone(),
        desired_config: Some(it.version.clone()),
    };
    Ok(Decision {
        recheck: rollouts.iter().filter_map(|it| it.recheck).chain(removal_recheck).min(),
        status: ClusterManagementAddOnStatus {
            default_config_references: layout.defaults.iter().map(default).collect(),
            install_progressions: rollouts.into_iter().map(|it| it.progression).collect(),
            ..status
        },
        selections: layout.placements.iter().map(|it| (it.key.clone(), it.selection.clone())).collect(),
        orders,
        removals,
    })
}

struct Fleet<'a> {
    cache: &'a Cache,
    addon: &'a Addon,
    layout: &'a Layout<'a>,
    cycle: Option<String>,
    now: Timestamp,
}

/// The rollout of one placement.
struct Rollout {
    progression: InstallProgression,
    /// The turn of each cluster in `turns`, and that of the others.
    turns: BTreeMap<String, Timestamp>,
    otherwise: Turn,
    recheck: Option<Timestamp>,
}

impl Fleet<'_> {
    fn directive(&self, cluster: &str, rollouts: &[Rollout]) -> Directive {
        let hold = |reason, why: &str| Directive::Hold { reason, why: why.into() };
        let position = match (&self.cycle, self.layout.position_of(cluster)) {
            (Some(cycle), _) => return hold("DependencyCycle", cycle),
            (_, Err(doubt)) => return hold("ConfigurationsNotConfigured", &doubt),
            // It is about to be removed, and must not fall back to the defaults first.
            (_, Ok(None)) if self.addon.follows_placements() => {
                return hold(
                    "ConfigurationsNotConfigured",
                    "no placement of the add-on selects this cluster",
                );
            }
            (_, Ok(position)) => position,
        };
        let turn = position.and_then(|it| rollouts.get(it)).map_or(Turn::Now, |rollout| {
            rollout.turns.get(cluster).map_or(rollout.otherwise, |&since| Turn::Since(since))
        });
        Directive::Follow { configs: self.layout.configs_at(position).clone(), turn }
    }

    fn roll_out(&self, position: usize, placed: &Placed<'_>) -> Rollout {
        let revision = configs::revision(&placed.configs);
        let recorded = placed.recorded.and_then(|it| it.rollout.clone()).filter(|it| it.revision == revision);
        let step = recorded.unwrap_or(RolloutStep { revision, ..RolloutStep::default() });
        let strategy = match self.strategy(placed) {
            Ok(strategy) => strategy,
            Err(why) => {
                let condition = Condition::new(PROGRESSING, false, "Blocked", why);
                let progression = self.progression(placed, step, condition);
                return Rollout {
                    progression,
                    turns: BTreeMap::new(),
                    otherwise: Turn::Later,
                    recheck: None,
                };
            }
        };
        let clusters = self.clusters(position, placed, &step);
        let plan = plan(&placed.key.to_string(), &strategy, clusters.iter().copied(), &step, self.now);
        let condition = summarize(&clusters, &plan);
        let is_paced = placed.spec.rollout_strategy.r#type != RolloutType::All;
        let started = plan.in_flight.iter().map(|it| (it.cluster.clone(), it.since.0));
        let turns = plan
            .deliver
            .iter()
            .filter(|_| is_paced)
            .map(|&(name, since)| (name.to_owned(), since))
            .chain(started)
            .collect();
        let Plan { in_flight, failed, recheck, .. } = plan;
        let progression = self.progression(
            placed,
            RolloutStep { revision: step.revision.clone(), in_flight, failed },
            condition,
        );
        Rollout { progression, turns, otherwise: if is_paced { Turn::Later } else { Turn::Now }, recheck }
    }

    /// An error says why no cluster may start.
    fn strategy(&self, placed: &Placed<'_>) -> Result<Strategy, String> {
        // A placement may leave the template to each cluster's own configs.
        let named = placed.configs.iter().filter(|it| self.addon.is_template() && it.is_built_in());
        let missing =
            named.filter(|it| it.version.spec_hash.is_empty()).map(|it| format!("{it} does not exist"));
        self.cycle.clone().into_iter().chain(placed.doubt()).chain(missing).next().map_or(Ok(()), Err)?;
        let mut spec = placed.spec.rollout_strategy.clone();
        if spec.r#type == RolloutType::Progressive {
            let concurrency = &mut spec.progressive.get_or_insert_default().max_concurrency;
            if concurrency.as_ref().is_none_or(|amount| *amount == IntOrString::Int(0)) {
                *concurrency = self.cache.group_sizes.get(&placed.key).cloned();
            }
        }
        Strategy::parse(&spec).map_err(|invalid| format!("rolloutStrategy.{invalid}"))
    }

    fn clusters<'a>(
        &'a self,
        position: usize,
        placed: &'a Placed<'_>,
        step: &'a RolloutStep,
    ) -> Vec<Cluster<'a>> {
        let revisions: Vec<_> =
            self.layout.placements.iter().map(|it| configs::revision(&it.configs)).collect();
        let members = &placed.selection.members;
        let selected = members.iter().map(|(name, group)| {
            let follows = self.layout.position_of(name).ok().flatten().unwrap_or(position);
            let role = if follows == position { Role::Own(group) } else { Role::Shared(group) };
            Cluster {
                name,
                role,
                connectivity: self.connectivity(name),
                report: self.report(name, follows, &revisions),
            }
        });
        let left =
            step.failed.iter().map(|it| it.cluster.as_str()).filter(|name| !members.contains_key(*name));
        let left = left.map(|name| Cluster {
            name,
            role: Role::Left,
            connectivity: self.connectivity(name),
            report: self.report(name, position, &revisions),
        });
        selected.chain(left).collect()
    }

    fn connectivity(&self, cluster: &str) -> Connectivity {
        self.cache.clusters.get(cluster).map(|known| known.cluster.connectivity).unwrap_or_default()
    }

    /// `None` unless the cluster has been given the configs of the placement at `position`.
    fn report(&self, cluster: &str, position: usize, revisions: &[String]) -> Option<Report<'_>> {
        let instance = self.cache.instances.get(&*self.addon.name)?.get(cluster)?;
        let standing = &instance.standing;
        let placed = self.layout.configs_at(Some(position));
        let is_current = if instance.configs.is_empty() {
            *standing.revision == **revisions.get(position)?
        } else {
            let given = configs::given(&instance.status());
            given == self.cache.library.overlay(self.addon, placed, &instance.configs, &given)
        };
        let has_nothing_to_roll_out =
            placed.is_empty() && instance.configs.is_empty() && !self.addon.is_template();
        is_current.then(|| Report {
            progress: if has_nothing_to_roll_out {
                Progress::Succeeded { since: standing.started }
            } else {
                standing.progress
            },
            started: standing.started,
            version: &instance.resource_version,
            cause: &standing.cause,
        })
    }

    fn progression(
        &self,
        placed: &Placed<'_>,
        step: RolloutStep,
        condition: Condition,
    ) -> InstallProgression {
        let earlier = placed.recorded.map_or(&[][..], |it| &it.config_references);
        let reference = |config: &Pinned| {
            let desired = Some(config.version.clone());
            let same = earlier.iter().find(|it| {
                Pinned::of(&it.kind, it.desired_config.as_ref()).is_some_and(|it| it.names_same(config))
            });
            let (last_applied_config, last_known_good_config) =
                match same.or(earlier.iter().find(|it| it.kind == config.kind)) {
                    _ if condition.reason == COMPLETED => (desired.clone(), desired.clone()),
                    Some(it) => (it.last_applied_config.clone(), it.last_known_good_config.clone()),
                    None => (None, None),
                };
            InstallConfigReference {
                kind: config.kind.clone(),
                desired_config: desired,
                last_applied_config,
                last_known_good_config,
            }
        };
        let config_references = placed.configs.iter().map(reference).collect();
        let mut conditions = placed.recorded.map(|it| it.conditions.clone()).unwrap_or_default();
        conditions.set(condition.observed(self.addon.generation), self.now);
        let namespace = placed.spec.namespace.clone();
        let name = placed.spec.name.clone();
        InstallProgression { namespace, name, config_references, conditions, rollout: Some(step) }
    }
}

fn summarize(clusters: &[Cluster<'_>], plan: &Plan<'_>) -> Condition {
    let own = clusters.iter().filter(|it| matches!(it.role, Role::Own(_)));
    let total = own.clone().count();
    let offline = own.clone().filter(|cluster| cluster.connectivity.is_offline()).count();
    let done = own
        .filter(|cluster| !cluster.connectivity.is_offline())
        .filter(|it| matches!(it.report, Some(Report { progress: Progress::Succeeded { .. }, .. })))
        .count();
    let counts = match offline {
        0 => format!("{done} of {total} clusters have completed"),
        _ => format!("{done} of {total} clusters have completed, with {offline} offline"),
    };
    let (is_progressing, reason, cause) = match &plan.verdict {
        Verdict::Complete if done > 0 => (false, COMPLETED, None),
        Verdict::Complete => (true, PROGRESSING, None),
        Verdict::Progressing(cause) => (true, PROGRESSING, cause.as_ref()),
        Verdict::Blocked(why) => (false, "Blocked", Some(why)),
        Verdict::Failed(why) => (false, FAILED, Some(why)),
    };
    Condition::new(
        PROGRESSING,
        is_progressing,
        reason,
        cause.map_or(counts.clone(), |it| format!("{counts}; {it}")),
    )
}
