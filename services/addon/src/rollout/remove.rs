//! Which of the clusters that no placement selects lose the add-on now. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::addon::ClusterManagementAddOnStatus;
use windrose_api::condition::ConditionStatus;
use windrose_api::work;
use windrose_controller::Key;
use windrose_rollout::{
    CopyHealth, FailoverPolicy, Progress, RemovalInput, Removals, WorkloadCluster, WorkloadCopy,
};
use windrose_rollout_driver::RolloutDriver;

use crate::cache::{Cache, Name};
use crate::view::{AddonInstance, CachedAddon};

/// The instances to delete now, each with its cluster.
#[derive(Default)]
pub(super) struct InstanceRemovals {
    pub instances: Vec<(Name, Arc<AddonInstance>)>,
    pub recheck: Option<Timestamp>,
}

/// Plans the removals, and records them in `status`. `selected` are the clusters that the add-on's placements select.
pub(super) fn decide(
    cache: &Cache,
    addon: &CachedAddon,
    selected: &BTreeSet<&Name>,
    driver: RolloutDriver<'_>,
    status: &mut ClusterManagementAddOnStatus,
) -> InstanceRemovals {
    if !addon.follows_placements() {
        status.removal = None;
        Removals::default().set_condition(&mut status.conditions, addon.generation, driver.now);
        return InstanceRemovals::default();
    }
    if !driver.targets.is_consistent() {
        return InstanceRemovals::default();
    }
    let instances = cache.instances.of_addon(&addon.name);
    let unselected: Vec<_> =
        instances.filter(|(name, instance)| !instance.terminating && !selected.contains(name)).collect();
    let quiet_period_end = driver.quiet_period_end().filter(|_| !unselected.is_empty());
    let copy_on = |cluster: &Name| {
        let key = Key::new(cluster.clone(), addon.name.as_str());
        copy_of(cache, addon, &key, cache.instances.get(&key).filter(|instance| !instance.terminating)?)
    };
    // Neither a limit nor a pause applies where nothing runs, or the cluster is being deleted with its workloads.
    let mut unlimited = BTreeSet::new();
    let mut clusters = Vec::new();
    for &(name, _) in &unselected {
        match (copy_on(name), cache.clusters.get(name).map(|known| &known.cluster)) {
            (copy @ Some(_), Some(cluster)) if !cluster.terminating => {
                clusters.push(WorkloadCluster { name, is_selected: false, copy });
            }
            (_, Some(cluster)) if cluster.terminating && !cluster.removes_workloads => {}
            // The ManagedCluster may still be restored from a backup.
            (Some(_), None) => {}
            _ => unlimited.extend(quiet_period_end.is_none().then_some(name)),
        }
    }
    let mut limited = Removals::default();
    if !clusters.is_empty() || addon.status.removal.is_some() {
        clusters.extend(selected.iter().map(|&name| WorkloadCluster {
            name,
            is_selected: true,
            copy: copy_on(name),
        }));
        limited =
            plan_limited(addon, clusters, driver.suspends_removals() && !unselected.is_empty(), driver.now);
    }
    let removed = unselected
        .into_iter()
        .filter(|&(name, _)| unlimited.contains(name) || limited.remove_now.contains(&**name));
    let instances = removed.map(|(name, instance)| (name.clone(), instance.clone())).collect();
    limited.set_condition(&mut status.conditions, addon.generation, driver.now);
    status.removal = limited.status;
    InstanceRemovals { instances, recheck: quiet_period_end.into_iter().chain(limited.recheck).min() }
}

fn plan_limited<'a>(
    addon: &CachedAddon,
    mut clusters: Vec<WorkloadCluster<'a>>,
    is_suspended: bool,
    now: Timestamp,
) -> Removals<'a> {
    clusters.sort_by_key(|cluster| cluster.name);
    let strategy = &addon.spec.install.install_strategy;
    let failover =
        work::Failover { max_removals: strategy.max_removals.clone(), ..work::Failover::default() };
    let input = RemovalInput {
        clusters,
        recorded: addon.status.removal.as_ref(),
        replaced: &[],
        confirmation: strategy.confirm_removal.as_ref(),
        is_approved: None,
        awaits_shares: false,
        is_suspended,
    };
    // The only invalid value that the CRD accepts is a negative count, and the default limit is the safe fallback.
    FailoverPolicy::parse(&failover).unwrap_or_default().plan(&input, now)
}

/// `None` for an instance that has never been given anything to run.
fn copy_of(cache: &Cache, addon: &CachedAddon, key: &Key, instance: &AddonInstance) -> Option<WorkloadCopy> {
    let summary = &instance.summary;
    let has_works = !cache.works.of(key).is_empty();
    let is_restored = instance.is_restored(&addon.uid);
    let is_online =
        cache.clusters.get(&key.namespace).is_some_and(|known| !known.cluster.connectivity.is_offline());
    let is_working =
        summary.available == ConditionStatus::True || matches!(summary.progress, Progress::Succeeded { .. });
    let health = match (is_working && is_online, has_works) {
        (true, _) => CopyHealth::Healthy,
        (false, true) => CopyHealth::Unhealthy,
        (false, false) => CopyHealth::NeverRan,
    };
    (has_works || is_restored || is_working || summary.is_configured).then_some(WorkloadCopy {
        health,
        started: summary.started,
        is_restored,
    })
}
