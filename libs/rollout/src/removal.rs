//! Which of the clusters that are no longer selected may lose their copy of a workload now.

mod keep_until_replaced;
mod limit;
mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use windrose_api::amount::CountOrPercent;
use windrose_api::condition::{Condition, Conditions};
use windrose_api::work::{self, REMOVAL_BLOCKED, RemovalConfirmation, RemovalStatus, ReplacedCluster};

pub use self::limit::{RemovalBlock, RemovalSize, default_block_reason};
use self::state::RemovalState;

/// Removals this close together count as one change, since an outage takes clusters one by one.
const REMOVAL_WINDOW: SignedDuration = SignedDuration::from_mins(10);

/// A validated `spec.failover`.
#[derive(Clone, Copy, Debug, Default)]
pub struct FailoverPolicy {
    keep_until_replaced: Option<bool>,
    max_removals: Option<CountOrPercent>,
}

/// A cluster that is selected, or has a copy of the workload, or both.
#[derive(Clone, Copy, Debug)]
pub struct WorkloadCluster<'a> {
    pub name: &'a str,
    pub is_selected: bool,
    pub copy: Option<WorkloadCopy>,
}

/// The workload on one cluster: a replica set's work, or an add-on.
#[derive(Clone, Copy, Debug)]
pub struct WorkloadCopy {
    pub health: CopyHealth,
    /// When it was last written.
    pub started: Timestamp,
    /// The copy was restored from a backup, and its cluster has not been selected since. The cluster's cluster set,
    /// binding or claims may not be restored yet.
    pub is_restored: bool,
}

/// The health of a [`WorkloadCopy`]. The copy that is least worth keeping sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CopyHealth {
    /// Nothing shows that it has ever run. It waits for no replacement.
    NeverRan,
    Unhealthy,
    Healthy,
}

/// The input of [`FailoverPolicy::plan`].
pub struct RemovalInput<'a, 'i> {
    /// Sorted by name.
    pub clusters: Vec<WorkloadCluster<'a>>,
    /// The [`Removals::status`] that an earlier reconcile has recorded.
    pub recorded: Option<&'i RemovalStatus>,
    /// The replaced clusters as last recorded. Their works may be gone, whatever a cache shows.
    pub replaced: &'i [ReplacedCluster],
    pub confirmation: Option<&'i RemovalConfirmation>,
    /// Whether the gate with this name is approved. With `None`, a confirmation overrides `maxRemovals` too.
    pub is_approved: Option<&'i dyn Fn(&str) -> bool>,
    /// Replicas are split, and some cluster does not run its new share yet.
    pub awaits_shares: bool,
    /// No removal may begin now, as in a pause.
    pub is_suspended: bool,
}

/// Which deselected clusters lose their copy now, which keep it, and what to record.
#[derive(Debug, Default)]
pub struct Removals<'a> {
    /// The clusters that lose their copy now.
    pub remove_now: BTreeSet<&'a str>,
    /// The clusters that would be in `remove_now` if removals were not suspended.
    pub suspended: BTreeSet<&'a str>,
    /// The clusters that keep their copy until a replacement is healthy and no other removal is blocked.
    pub awaiting: Vec<&'a str>,
    pub block: Option<RemovalBlock>,
    /// What the next reconcile must know of these removals. To be recorded by compare-and-swap before any removal, as
    /// is `replaced`.
    pub status: Option<RemovalStatus>,
    pub replaced: Vec<ReplacedCluster>,
    /// When time alone may change these removals.
    pub recheck: Option<Timestamp>,
}

/// A cluster that has a copy and is not selected.
#[derive(Clone, Copy)]
struct DeselectedCluster<'a> {
    name: &'a str,
    copy: WorkloadCopy,
}

impl<'a> RemovalInput<'a, '_> {
    fn cluster(&self, name: &str) -> Option<&WorkloadCluster<'a>> {
        self.clusters.get(self.clusters.binary_search_by_key(&name, |cluster| cluster.name).ok()?)
    }

    fn selected(&self) -> impl Iterator<Item = &WorkloadCluster<'a>> {
        self.clusters.iter().filter(|cluster| cluster.is_selected)
    }

    fn deselected(&self) -> impl Iterator<Item = DeselectedCluster<'a>> {
        let unselected = self.clusters.iter().filter(|cluster| !cluster.is_selected);
        unselected.filter_map(|cluster| Some(DeselectedCluster { name: cluster.name, copy: cluster.copy? }))
    }

    fn is_selected(&self, name: &str) -> bool {
        self.cluster(name).is_some_and(|cluster| cluster.is_selected)
    }

    fn is_deselected(&self, name: &str) -> bool {
        self.cluster(name).is_some_and(|cluster| !cluster.is_selected && cluster.copy.is_some())
    }
}

impl FailoverPolicy {
    /// Validates `spec.failover`. The error says what is wrong with `maxRemovals`, the only field that can be invalid.
    pub fn parse(spec: &work::Failover) -> Result<Self, String> {
        let max_removals = spec.max_removals.as_ref().map(CountOrPercent::parse).transpose()?;
        Ok(Self { keep_until_replaced: spec.keep_until_replaced, max_removals })
    }

    /// Decides which deselected clusters lose their copy now, which await a replacement, and which are blocked.
    pub fn plan<'a>(self, input: &RemovalInput<'a, '_>, now: Timestamp) -> Removals<'a> {
        let mut state = RemovalState::load(input, self.max_removals.is_none(), now);
        let confirmed = state.unused_confirmation(input, now);
        let undecided = input.deselected().filter(|cluster| !state.removed.contains(cluster.name));
        let mut undecided: Vec<_> = undecided.collect();
        undecided.sort_by_key(|cluster| (cluster.copy.health, !state.is_replacement(cluster.name)));
        state.track_replacements(input, !undecided.is_empty());

        let state_before = input.is_suspended.then(|| state.clone());
        let mut removals = self.decide(input, undecided, &confirmed, &mut state, now);
        state.use_confirmation(input, &confirmed);
        removals.remove_now = input.deselected().map(|cluster| cluster.name).collect();
        removals.remove_now.retain(|name| state.removed.contains(*name));
        if let Some(unchanged) = state_before {
            state = unchanged;
            removals.suspended = std::mem::take(&mut removals.remove_now);
        }
        removals.recheck = state.next_change(now);
        removals.status = state.into_status(removals.block.as_ref());
        if self.keep_until_replaced == Some(true) {
            keep_until_replaced::apply(&mut removals, input, now);
        }
        removals
    }

    /// Adds the clusters that may lose their copy to `state`. `undecided` has the least healthy first.
    fn decide<'a>(
        self,
        input: &RemovalInput<'a, '_>,
        mut undecided: Vec<DeselectedCluster<'a>>,
        confirmed: &BTreeSet<&str>,
        state: &mut RemovalState,
        now: Timestamp,
    ) -> Removals<'a> {
        let is_confirmed = |cluster: &DeselectedCluster<'_>| confirmed.contains(cluster.name);
        if self.max_removals.is_none() || input.is_approved.is_none() {
            state.remove_confirmed(
                input,
                &sorted_names(undecided.extract_if(.., |cluster| is_confirmed(cluster))),
                now,
            );
        }
        let restored = sorted_names(
            undecided.extract_if(.., |cluster| cluster.copy.is_restored && !is_confirmed(cluster)),
        );

        let counted = self.counted_against_limit(input, undecided.clone(), state);
        if let Err(block) = limit::check(self.max_removals, input, state, &counted) {
            let others = sorted_names(undecided).into_iter().filter(|name| !block.contains(name));
            return Removals {
                awaiting: others.collect(),
                block: Some(block.with_clusters(&restored)),
                ..Removals::default()
            };
        }
        state.allow(&counted, now);
        let awaiting = self.remove_or_await(input, undecided, state, now);
        Removals { awaiting, block: RemovalBlock::of_restored(&restored), ..Removals::default() }
    }

    /// The names of those `clusters` that count against the limit on removals. With `maxRemovals` all do, and under the
    /// default limit only those that no other cluster replaces.
    fn counted_against_limit<'a>(
        self,
        input: &RemovalInput<'a, '_>,
        mut clusters: Vec<DeselectedCluster<'a>>,
        state: &RemovalState,
    ) -> Vec<&'a str> {
        if self.max_removals.is_none() {
            // A cluster that came only to replace another is no loss when it leaves again.
            let is_any_selected = input.selected().next().is_some();
            clusters.retain(|cluster| !(is_any_selected && state.is_replacement(cluster.name)));
            // Copies that already count against the limit sort first, so that they are not swapped for others in
            // a later reconcile. One loss would then count twice.
            clusters.sort_by_key(|cluster| !state.allowed.contains(cluster.name));
            let (healthy, pending) = state.count_replacements(input);
            let waits_for_pending = self.keep_until_replaced != Some(false);
            let replaced = healthy + if waits_for_pending { pending } else { 0 };
            clusters.truncate(clusters.len().saturating_sub(replaced));
        }
        sorted_names(clusters)
    }

    /// Keeps one copy for each replacement that is not healthy yet, and all copies while no selected cluster is
    /// healthy. The last healthy copy is never removed while any cluster is selected. Returns the clusters that keep
    /// theirs.
    fn remove_or_await<'a>(
        self,
        input: &RemovalInput<'a, '_>,
        mut clusters: Vec<DeselectedCluster<'a>>,
        state: &mut RemovalState,
        now: Timestamp,
    ) -> Vec<&'a str> {
        let (_, pending) = state.count_replacements(input);
        let is_none_healthy =
            input.selected().next().is_some() && !input.selected().any(|cluster| state.is_healthy(cluster));
        let has_healthy = clusters.last().is_some_and(|cluster| cluster.copy.health == CopyHealth::Healthy);
        let wanted = match self.keep_until_replaced {
            Some(false) => 0,
            // The new selection may be a mistake, and any old copy may be the one that still serves.
            _ if is_none_healthy && pending > 0 => usize::MAX,
            _ if is_none_healthy && has_healthy => 1,
            _ => pending,
        };
        let kept =
            wanted.min(clusters.iter().filter(|cluster| cluster.copy.health != CopyHealth::NeverRan).count());
        let awaiting = sorted_names(clusters.split_off(clusters.len() - kept));
        let removed = sorted_names(clusters);
        state.remove(&removed, now);
        state.use_replacements(input, &removed, !awaiting.is_empty());
        awaiting
    }
}

impl Removals<'_> {
    /// Sets or removes the condition `RemovalBlocked`.
    pub fn set_condition(&self, conditions: &mut Conditions, generation: i64, now: Timestamp) {
        match &self.block {
            Some(RemovalBlock { reason, message, .. }) => {
                conditions
                    .set(Condition::new(REMOVAL_BLOCKED, true, *reason, message).observed(generation), now);
            }
            None => conditions.retain(|condition| condition.r#type != REMOVAL_BLOCKED),
        }
    }
}

fn sorted_names<'a>(clusters: impl IntoIterator<Item = DeselectedCluster<'a>>) -> Vec<&'a str> {
    let mut names: Vec<_> = clusters.into_iter().map(|cluster| cluster.name).collect();
    names.sort_unstable();
    names
}
