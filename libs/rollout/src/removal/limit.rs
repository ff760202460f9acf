//! Whether a removal is too large to go ahead by itself.

use windrose_api::amount::CountOrPercent;
use windrose_api::hash;
use windrose_api::work::removal_reason::{LAST_COPY, MAX_REMOVALS, RESTORED, TOO_MANY_CLUSTERS};

use super::RemovalInput;
use super::state::RemovalState;

/// A removal that is blocked until its clusters are selected again, or a person confirms or approves it.
#[derive(Clone, Debug, PartialEq)]
pub struct RemovalBlock {
    /// One of [`removal_reason`](windrose_api::work::removal_reason).
    pub reason: &'static str,
    /// Sorted by name.
    pub clusters: Vec<String>,
    pub message: String,
    /// The gate to approve, if a confirmation cannot unblock the removal.
    pub gate: Option<String>,
}

/// The size of a removal, in clusters.
#[derive(Clone, Copy, Debug)]
pub struct RemovalSize {
    /// The clusters that had a copy.
    pub total: usize,
    /// The clusters that lose their copy and have no replacement.
    pub lost: usize,
    /// The clusters that are selected afterwards.
    pub remaining: usize,
}

/// The reason for which a removal is blocked when `maxRemovals` is not set, if it is blocked.
pub fn default_block_reason(RemovalSize { total, lost, remaining }: RemovalSize) -> Option<&'static str> {
    if lost > 0 && remaining == 0 {
        Some(LAST_COPY)
    } else {
        (lost > 1 && CountOrPercent::Percent(25).is_exceeded_by(lost, total)).then_some(TOO_MANY_CLUSTERS)
    }
}

/// Checks `clusters`, which are sorted by name, against the limit. The removals that `state` has allowed count too.
pub(super) fn check(
    max_removals: Option<CountOrPercent>,
    input: &RemovalInput<'_, '_>,
    state: &RemovalState,
    clusters: &[&str],
) -> Result<(), RemovalBlock> {
    let new: Vec<_> = clusters.iter().copied().filter(|name| !state.allowed.contains(*name)).collect();
    let clusters = if max_removals.is_some() { &new } else { clusters };
    let Some(first) = clusters.first() else { return Ok(()) };
    let lost = state.allowed.len() + new.len();
    let total = state.cluster_count.max(lost);
    let removal = format!("removing the workload from {lost} of {total} clusters, such as {first},");
    let reason = match max_removals {
        Some(limit) => limit.is_exceeded_by(lost, total).then_some(MAX_REMOVALS),
        None => default_block_reason(RemovalSize { total, lost, remaining: input.selected().count() }),
    };
    let Some(reason) = reason else { return Ok(()) };
    let clusters = clusters.iter().map(|&name| name.to_owned()).collect();
    if let (MAX_REMOVALS, Some(is_approved)) = (reason, input.is_approved) {
        let gate = format!("removal-{}", &hash::of_bytes(format!("{} {}", state.since, new.join(" ")))[..10]);
        let message = format!("gate {gate} is shut: {removal} needs approval");
        return if is_approved(&gate) {
            Ok(())
        } else {
            Err(RemovalBlock { reason, clusters, message, gate: Some(gate) })
        };
    }
    let why = match reason {
        LAST_COPY => "it would leave no cluster",
        MAX_REMOVALS => "that is more than maxRemovals allows",
        _ => "that is more than a quarter of them",
    };
    let message = format!("{removal} is blocked, since {why}; select them again or confirm the removal");
    Err(RemovalBlock { reason, clusters, message, gate: None })
}

impl RemovalBlock {
    pub(super) fn of_restored(clusters: &[&str]) -> Option<Self> {
        let message = format!(
            "removing the workload from clusters that have not been selected since it was restored, such as {}, \
             is blocked; select them again or confirm the removal",
            clusters.first()?
        );
        Some(Self { reason: RESTORED, clusters: Vec::new(), message, gate: None }.with_clusters(clusters))
    }

    pub(super) fn contains(&self, cluster: &str) -> bool {
        self.clusters.binary_search_by_key(&cluster, String::as_str).is_ok()
    }

    pub(super) fn with_clusters(mut self, clusters: &[&str]) -> Self {
        self.clusters.extend(clusters.iter().map(|&name| name.to_owned()));
        self.clusters.sort_unstable();
        self
    }
}
