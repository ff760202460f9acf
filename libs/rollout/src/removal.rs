//! Which of the clusters that are no longer selected may lose their copy of a workload now.

mod limit;
mod record;
mod stand_ins;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use windrose_api::amount::Amount;
use windrose_api::condition::{Condition, Conditions};
use windrose_api::work::{self, REMOVAL_BLOCKED, RemovalConfirmation, RemovalStatus, ReplacedCluster};

pub use self::limit::{Block, Loss, default_block};
use self::record::Record;

/// Removals this close together count as one change, since an outage takes clusters one by one.
const WINDOW: SignedDuration = SignedDuration::from_mins(10);

/// `spec.failover`, checked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Failover {
    keep_until_replaced: Option<bool>,
    max_removals: Option<Amount>,
}

/// A cluster that is selected, or has a copy, or both.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    pub name: &'a str,
    pub is_selected: bool,
    pub copy: Option<WorkloadCopy>,
}

#[derive(Clone, Copy, Debug)]
pub struct WorkloadCopy {
    pub health: Health,
    /// When it was last written.
    pub started: Timestamp,
    /// It is from a backup, and its cluster has not been selected since. The cluster's set, binding or claims
    /// may still be on their way.
    pub is_restored: bool,
}

/// The copy that is least worth keeping comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// Nothing shows that it has ever run. It waits for no replacement.
    NeverRan,
    Unhealthy,
    Healthy,
}

/// All that the decision rests on.
pub struct RemovalInput<'a, 'i> {
    /// By name.
    pub members: Vec<Member<'a>>,
    pub recorded: Option<&'i RemovalStatus>,
    /// As last recorded. Their works may be gone, whatever a cache shows.
    pub replaced: &'i [ReplacedCluster],
    pub confirmation: Option<&'i RemovalConfirmation>,
    /// Whether a gate is approved. With `None`, a confirmation lifts `maxRemovals` too.
    pub is_approved: Option<&'i dyn Fn(&str) -> bool>,
    /// Replicas are split, and some cluster does not run its new share yet.
    pub awaits_shares: bool,
    /// No removal may begin now, as in a pause.
    pub is_suspended: bool,
}

#[derive(Debug, Default)]
pub struct Removals<'a> {
    pub now: BTreeSet<&'a str>,
    /// Those that would be in `now` if removals were not suspended.
    pub suspended: BTreeSet<&'a str>,
    /// They keep their copy until a replacement is healthy, and no other removal is blocked.
    pub awaiting: Vec<&'a str>,
    pub block: Option<Block>,
    /// To be recorded by compare-and-swap before any removal, as is `replaced`.
    pub record: Option<RemovalStatus>,
    pub replaced: Vec<ReplacedCluster>,
    pub recheck: Option<Timestamp>,
}

/// A cluster that has a copy and is not selected.
#[derive(Clone, Copy)]
struct Leaving<'a> {
    name: &'a str,
    copy: WorkloadCopy,
}

impl<'a> RemovalInput<'a, '_> {
    fn member(&self, name: &str) -> Option<&Member<'a>> {
        self.members.get(self.members.binary_search_by_key(&name, |member| member.name).ok()?)
    }

    fn selected(&self) -> impl Iterator<Item = &Member<'a>> {
        self.members.iter().filter(|member| member.is_selected)
    }

    fn leaving(&self) -> impl Iterator<Item = Leaving<'a>> {
        let unselected = self.members.iter().filter(|member| !member.is_selected);
        unselected.filter_map(|member| Some(Leaving { name: member.name, copy: member.copy? }))
    }

    fn is_selected(&self, name: &str) -> bool {
        self.member(name).is_some_and(|member| member.is_selected)
    }

    fn is_leaving(&self, name: &str) -> bool {
        self.member(name).is_some_and(|member| !member.is_selected && member.copy.is_some())
    }
}

impl Failover {
    /// An error is about `maxRemovals`.
    pub fn parse(spec: &work::Failover) -> Result<Self, String> {
        let max_removals = spec.max_removals.as_ref().map(Amount::parse).transpose()?;
        Ok(Self { keep_until_replaced: spec.keep_until_replaced, max_removals })
    }

    pub fn plan<'a>(self, input: &RemovalInput<'a, '_>, now: Timestamp) -> Removals<'a> {
        let mut record = Record::resume(input, self.max_removals.is_none(), now);
        let confirmed = record.unused_confirmation(input, now);
        let undecided = input.leaving().filter(|cluster| !record.removed.contains(cluster.name));
        let mut undecided: Vec<_> = undecided.collect();
        undecided.sort_by_key(|cluster| (cluster.copy.health, !record.is_replacement(cluster.name)));
        record.track_replacements(input, !undecided.is_empty());

        let suspended_record = input.is_suspended.then(|| record.clone());
        let mut removals = self.decide(input, undecided, &confirmed, &mut record, now);
        record.use_confirmation(input, &confirmed);
        removals.now = input.leaving().map(|cluster| cluster.name).collect();
        removals.now.retain(|name| record.removed.contains(*name));
        if let Some(unchanged) = suspended_record {
            record = unchanged;
            removals.suspended = std::mem::take(&mut removals.now);
        }
        removals.recheck = record.next_change(now);
        removals.record = record.into_status(removals.block.as_ref());
        if self.keep_until_replaced == Some(true) {
            stand_ins::keep(&mut removals, input, now);
        }
        removals
    }

    /// Adds the clusters that may go to the record. `undecided` has the least healthy first.
    fn decide<'a>(
        self,
        input: &RemovalInput<'a, '_>,
        mut undecided: Vec<Leaving<'a>>,
        confirmed: &BTreeSet<&str>,
        record: &mut Record,
        now: Timestamp,
    ) -> Removals<'a> {
        let is_confirmed = |cluster: &Leaving<'_>| confirmed.contains(cluster.name);
        if self.max_removals.is_none() || input.is_approved.is_none() {
            record.remove_confirmed(
                input,
                &names(undecided.extract_if(.., |cluster| is_confirmed(cluster))),
                now,
            );
        }
        let restored =
            names(undecided.extract_if(.., |cluster| cluster.copy.is_restored && !is_confirmed(cluster)));

        let (healthy, pending) = record.count_replacements(input);
        let waits = self.keep_until_replaced != Some(false);
        let replaced = healthy + if waits { pending } else { 0 };
        let mut counted = undecided.clone();
        if self.max_removals.is_none() {
            // A cluster that came only to replace another is no loss when it leaves again.
            let is_any_selected = input.selected().next().is_some();
            counted.retain(|cluster| !(is_any_selected && record.is_replacement(cluster.name)));
            // Which copies are taken for the replaced ones must not change, or one loss would count twice.
            counted.sort_by_key(|cluster| !record.allowed.contains(cluster.name));
            counted.truncate(counted.len().saturating_sub(replaced));
        }
        let counted = names(counted);
        if let Err(block) = limit::check(self.max_removals, input, record, &counted) {
            let others = names(undecided).into_iter().filter(|name| !block.has(name));
            return Removals {
                awaiting: others.collect(),
                block: Some(block.and(&restored)),
                ..Removals::default()
            };
        }
        record.allow(&counted, now);
        let awaiting = self.remove_or_await(input, undecided, record, now);
        Removals { awaiting, block: Block::of_restored(&restored), ..Removals::default() }
    }

    /// Keeps one copy for each replacement that is not healthy yet, and all of them while no selected cluster is.
    /// It never gives up the last healthy one while a cluster is selected. Returns those that stay.
    fn remove_or_await<'a>(
        self,
        input: &RemovalInput<'a, '_>,
        mut clusters: Vec<Leaving<'a>>,
        record: &mut Record,
        now: Timestamp,
    ) -> Vec<&'a str> {
        let (_, pending) = record.count_replacements(input);
        let is_none_healthy =
            input.selected().next().is_some() && !input.selected().any(|member| record.is_healthy(member));
        let has_healthy = clusters.last().is_some_and(|cluster| cluster.copy.health == Health::Healthy);
        let wanted = match self.keep_until_replaced {
            Some(false) => 0,
            // The new selection may be a mistake, and any of them may be the one that still serves.
            _ if is_none_healthy && pending > 0 => usize::MAX,
            _ if is_none_healthy && has_healthy => 1,
            _ => pending,
        };
        let kept =
            wanted.min(clusters.iter().filter(|cluster| cluster.copy.health != Health::NeverRan).count());
        let awaiting = names(clusters.split_off(clusters.len() - kept));
        let removed = names(clusters);
        record.remove(&removed, now);
        record.use_replacements(input, &removed, !awaiting.is_empty());
        awaiting
    }
}

impl Removals<'_> {
    /// Sets or removes the condition `RemovalBlocked`.
    pub fn record_condition(&self, conditions: &mut Conditions, generation: i64, now: Timestamp) {
        match &self.block {
            Some(Block { reason, message, .. }) => {
                conditions
                    .set(Condition::new(REMOVAL_BLOCKED, true, *reason, message).observed(generation), now);
            }
            None => conditions.retain(|condition| condition.r#type != REMOVAL_BLOCKED),
        }
    }
}

/// Sorted.
fn names<'a>(clusters: impl IntoIterator<Item = Leaving<'a>>) -> Vec<&'a str> {
    let mut names: Vec<_> = clusters.into_iter().map(|cluster| cluster.name).collect();
    names.sort_unstable();
    names
}
