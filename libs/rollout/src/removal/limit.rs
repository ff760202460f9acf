//! Whether a removal is too large to go ahead by itself.

use windrose_api::amount::Amount;
use windrose_api::digest;
use windrose_api::work::removal_reason::{LAST_COPY, MAX_REMOVALS, RESTORED, TOO_MANY_CLUSTERS};

use super::RemovalInput;
use super::record::Record;

/// A removal that waits for its clusters to return, or for a person.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    /// One of [`removal_reason`](windrose_api::work::removal_reason).
    pub reason: &'static str,
    /// By name.
    pub clusters: Vec<String>,
    pub message: String,
    /// The gate to approve, where a confirmation does not lift it.
    pub gate: Option<String>,
}

/// The size of a removal, in clusters.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// Those that had a copy.
    pub total: usize,
    /// Those that lose it, and have no replacement.
    pub lost: usize,
    /// Those that are selected afterwards.
    pub remaining: usize,
}

/// Why a removal is blocked where no `maxRemovals` is set, if it is.
pub fn default_block(Loss { total, lost, remaining }: Loss) -> Option<&'static str> {
    if lost > 0 && remaining == 0 {
        Some(LAST_COPY)
    } else {
        (lost > 1 && Amount::Percent(25).is_exceeded_by(lost, total)).then_some(TOO_MANY_CLUSTERS)
    }
}

/// Counts `clusters`, which go by name, together with the removals that the record has allowed.
pub(super) fn check(
    max_removals: Option<Amount>,
    input: &RemovalInput<'_, '_>,
    record: &Record,
    clusters: &[&str],
) -> Result<(), Block> {
    let new: Vec<_> = clusters.iter().copied().filter(|name| !record.allowed.contains(*name)).collect();
    let clusters = if max_removals.is_some() { &new } else { clusters };
    let Some(first) = clusters.first() else { return Ok(()) };
    let lost = record.allowed.len() + new.len();
    let total = record.cluster_count.max(lost);
    let removal = format!("removing the workload from {lost} of {total} clusters, such as {first},");
    let reason = match max_removals {
        Some(limit) => limit.is_exceeded_by(lost, total).then_some(MAX_REMOVALS),
        None => default_block(Loss { total, lost, remaining: input.selected().count() }),
    };
    let Some(reason) = reason else { return Ok(()) };
    let clusters = clusters.iter().map(|&name| name.to_owned()).collect();
    if let (MAX_REMOVALS, Some(is_approved)) = (reason, input.is_approved) {
        let gate =
            format!("removal-{}", &digest::of_bytes(format!("{} {}", record.since, new.join(" ")))[..10]);
        let message = format!("gate {gate} is shut: {removal} needs approval");
        return if is_approved(&gate) {
            Ok(())
        } else {
            Err(Block { reason, clusters, message, gate: Some(gate) })
        };
    }
    let why = match reason {
        LAST_COPY => "it would leave no cluster",
        MAX_REMOVALS => "that is more than maxRemovals allows",
        _ => "that is more than a quarter of them",
    };
    let message = format!("{removal} is blocked, since {why}; select them again or confirm the removal");
    Err(Block { reason, clusters, message, gate: None })
}

impl Block {
    pub(super) fn of_restored(clusters: &[&str]) -> Option<Self> {
        let message = format!(
            "removing the workload from clusters that have not been selected since it was restored, such as {}, \
             is blocked; select them again or confirm the removal",
            clusters.first()?
        );
        Some(Self { reason: RESTORED, clusters: Vec::new(), message, gate: None }.and(clusters))
    }

    pub(super) fn has(&self, cluster: &str) -> bool {
        self.clusters.binary_search_by_key(&cluster, String::as_str).is_ok()
    }

    pub(super) fn and(mut self, clusters: &[&str]) -> Self {
        self.clusters.extend(clusters.iter().map(|&name| name.to_owned()));
        self.clusters.sort_unstable();
        self
    }
}
