//! Which of the clusters that no placement selects lose the add-on now. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::condition::ConditionStatus;
use windrose_api::work;
use windrose_controller::Key;
use windrose_rollout::{
    CopyHealth, Failover, Progress, RemovalInput, Removals, WorkloadCluster, WorkloadCopy,
};

use crate::cache::{Cache, Name};
use crate::view::{AddonInstance, CachedAddon};

/// The instances to delete: those in `unlimited` and those in `limited.remove_now`.
pub(super) struct RemovalPlan<'a> {
    /// The clusters that no limit applies to: nothing runs there, or the cluster is being deleted with its workloads.
    pub unlimited: BTreeSet<&'a str>,
    pub limited: Removals<'a>,
}

/// `selected` must be all that the add-on's placements select.
pub(super) fn plan<'a>(
    cache: &'a Cache,
    addon: &CachedAddon,
    selected: &BTreeSet<&'a Name>,
    is_suspended: bool,
    now: Timestamp,
) -> RemovalPlan<'a> {
    let copy_on = |cluster: &Name| {
        let key = Key::new(cluster.clone(), addon.name.as_str());
        copy_of(cache, addon, &key, cache.instance(&key).filter(|instance| !instance.terminating)?)
    };
    let mut unlimited = BTreeSet::new();
    let mut members = Vec::new();
    for (name, _) in unselected(cache, addon, selected) {
        match (copy_on(name), cache.clusters.get(name).map(|known| &known.cluster)) {
            (copy @ Some(_), Some(cluster)) if !cluster.terminating => {
                members.push(WorkloadCluster { name, is_selected: false, copy });
            }
            (_, Some(cluster)) if cluster.terminating && !cluster.removes_workloads => {}
            // The ManagedCluster may still be restored from a backup.
            (Some(_), None) => {}
            _ => unlimited.extend((!is_suspended).then_some(&**name)),
        }
    }
    if members.is_empty() && addon.status.removal.is_none() {
        return RemovalPlan { unlimited, limited: Removals::default() };
    }
    members.extend(selected.iter().map(|&name| WorkloadCluster {
        name,
        is_selected: true,
        copy: copy_on(name),
    }));
    members.sort_by_key(|member| member.name);
    let strategy = &addon.spec.install.install_strategy;
    let failover =
        work::Failover { max_removals: strategy.max_removals.clone(), ..work::Failover::default() };
    let input = RemovalInput {
        clusters: members,
        recorded: addon.status.removal.as_ref(),
        replaced: &[],
        confirmation: strategy.confirm_removal.as_ref(),
        is_approved: None,
        awaits_shares: false,
        is_suspended,
    };
    // The only invalid value that the CRD accepts is a negative count, and the default limit is the safe fallback.
    RemovalPlan { unlimited, limited: Failover::parse(&failover).unwrap_or_default().plan(&input, now) }
}

pub(super) fn unselected<'a>(
    cache: &'a Cache,
    addon: &CachedAddon,
    selected: &BTreeSet<&'a Name>,
) -> Vec<(&'a Name, &'a Arc<AddonInstance>)> {
    cache
        .instances_of(&addon.name)
        .filter(|(name, instance)| !instance.terminating && !selected.contains(name))
        .collect()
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
