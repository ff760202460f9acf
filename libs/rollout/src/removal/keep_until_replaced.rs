//! `keepUntilReplaced: true`, which waits for every selected cluster and not only for new ones.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::ReplacedCluster;

use super::{CopyHealth, REMOVAL_WINDOW, RemovalInput, Removals, WorkloadCluster};
use crate::whole_seconds;

/// Keeps one healthy old copy for each selected cluster that lacks a healthy copy, and all old copies if there are not
/// enough.
///
/// Which copies are healthy depends on how fresh a cache is. So the removed copies are recorded, or two reconciles
/// could each count on the copy that the other removes.
pub(super) fn apply<'a>(removals: &mut Removals<'a>, input: &RemovalInput<'a, '_>, now: Timestamp) {
    let lacks_healthy_copy =
        |member: &&WorkloadCluster<'_>| member.copy.is_none_or(|copy| copy.health != CopyHealth::Healthy);
    let lacking = if input.awaits_shares || input.selected().next().is_none() {
        usize::MAX
    } else {
        input.selected().filter(lacks_healthy_copy).count()
    };
    let given_up: BTreeSet<_> = input.replaced.iter().map(|entry| entry.cluster.as_str()).collect();
    let healthy = input.deselected().filter(|cluster| cluster.copy.health == CopyHealth::Healthy);
    let mut healthy: Vec<_> =
        healthy.map(|cluster| cluster.name).filter(|name| !given_up.contains(name)).collect();
    // The copies that are kept anyway come first.
    healthy.sort_by_key(|name| removals.remove_now.contains(name));
    let needed: BTreeSet<_> = healthy.into_iter().take(lacking).collect();
    let kept = removals.remove_now.extract_if(.., |name| needed.len() < lacking || needed.contains(name));
    removals.awaiting.extend(kept);

    let end_of =
        |entry: &ReplacedCluster| entry.since.0.checked_add(REMOVAL_WINDOW).unwrap_or(Timestamp::MAX);
    let earlier =
        input.replaced.iter().filter(|entry| now < end_of(entry) || input.is_deselected(&entry.cluster));
    let new = removals.remove_now.iter().filter(|name| !given_up.contains(*name));
    let new = new.map(|&name| ReplacedCluster { cluster: name.to_owned(), since: Time(whole_seconds(now)) });
    removals.replaced = earlier.cloned().chain(new).collect();
    let ends = removals.replaced.iter().map(end_of).filter(|&time| time > now);
    removals.recheck = ends.chain(removals.recheck).min();
}
