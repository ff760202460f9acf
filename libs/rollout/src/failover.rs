//! Which of the clusters that are no longer selected may lose their work now.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::amount::Amount;
use windrose_api::digest;
use windrose_api::work::{self, RemovalStatus, ReplacedCluster};

use crate::whole_seconds;

/// Removals this close together count as one change, since an outage takes clusters one by one.
const WINDOW: SignedDuration = SignedDuration::from_mins(10);

#[derive(Clone, Copy, Debug, Default)]
pub struct Failover {
    keeps_until_replaced: bool,
    max_removals: Option<Amount>,
}

/// The fleet, as far as removals go.
pub struct Departures<'a, 'f> {
    /// The clusters that have a work and are not selected, by name, each with whether it is healthy.
    pub leaving: Vec<(&'a str, bool)>,
    /// How many clusters have a work, those among them.
    pub holders: usize,
    /// How many healthy copies the selected clusters lack.
    pub lacking: usize,
    /// As last recorded. Their works may be gone, whatever a cache shows.
    pub replaced: &'f [ReplacedCluster],
    pub is_selected: &'f dyn Fn(&str) -> bool,
    pub is_approved: &'f dyn Fn(&str) -> bool,
}

#[derive(Debug, Default)]
pub struct Removals<'a> {
    pub now: BTreeSet<&'a str>,
    /// To be recorded by compare-and-swap before any of them, as is `replaced`.
    pub record: Option<RemovalStatus>,
    pub replaced: Vec<ReplacedCluster>,
    /// What needs approval.
    pub held: Option<String>,
    pub recheck: Option<Timestamp>,
}

impl Failover {
    /// An error is about `maxRemovals`.
    pub fn parse(spec: &work::Failover) -> Result<Self, String> {
        let max_removals = spec.max_removals.as_ref().map(Amount::parse).transpose()?;
        Ok(Self { keeps_until_replaced: spec.keep_until_replaced == Some(true), max_removals })
    }

    pub fn plan<'a>(
        self,
        fleet: &Departures<'a, '_>,
        recorded: Option<&RemovalStatus>,
        now: Timestamp,
    ) -> Removals<'a> {
        let mut removals = match self.max_removals {
            Some(limit) => within(limit, fleet, recorded, now),
            None => Removals { now: fleet.leaving.iter().map(|it| it.0).collect(), ..Removals::default() },
        };
        if self.keeps_until_replaced {
            keep_stand_ins(&mut removals, fleet, now);
        }
        removals
    }
}

/// One healthy old copy stays for each that is lacking, and all stay if there are not enough.
///
/// Which are healthy depends on how fresh a cache is. So the copies that go are recorded, or two
/// passes could each count on the one that the other removes.
fn keep_stand_ins(removals: &mut Removals<'_>, fleet: &Departures<'_, '_>, now: Timestamp) {
    let given_up: BTreeSet<_> = fleet.replaced.iter().map(|it| it.cluster.as_str()).collect();
    let healthy = fleet.leaving.iter().filter(|(name, is_healthy)| *is_healthy && !given_up.contains(name));
    let stand_ins: BTreeSet<_> = healthy.map(|(name, _)| *name).take(fleet.lacking).collect();
    removals.now.retain(|name| stand_ins.len() == fleet.lacking && !stand_ins.contains(name));

    let ends = |it: &ReplacedCluster| it.since.0.checked_add(WINDOW).unwrap_or(Timestamp::MAX);
    let has_work = |name: &str| fleet.leaving.binary_search_by_key(&name, |it| it.0).is_ok();
    let earlier = fleet.replaced.iter().filter(|it| now < ends(it) || has_work(&it.cluster)).cloned();
    let new = removals.now.iter().filter(|name| !given_up.contains(*name));
    let new = new.map(|&name| ReplacedCluster { cluster: name.to_owned(), since: Time(whole_seconds(now)) });
    removals.replaced = earlier.chain(new).collect();
    let lapses = removals.replaced.iter().map(ends).filter(|&at| at > now);
    removals.recheck = lapses.chain(removals.recheck).min();
}

fn within<'a>(
    limit: Amount,
    fleet: &Departures<'a, '_>,
    recorded: Option<&RemovalStatus>,
    now: Timestamp,
) -> Removals<'a> {
    let leaving: BTreeSet<_> = fleet.leaving.iter().map(|it| it.0).collect();
    let ends = |record: &RemovalStatus| record.since.0.checked_add(WINDOW).unwrap_or(Timestamp::MAX);
    let recorded = recorded.cloned().map(|mut record| {
        // Waiting does not lift a hold.
        let has_lapsed = record.gate.is_none() && ends(&record) <= now;
        record.allowed.retain(|it| leaving.contains(it.as_str()) || !(has_lapsed || (fleet.is_selected)(it)));
        record
    });
    // The count of clusters is kept too, or replacements would water the share down.
    let mut record =
        recorded.filter(|it| it.gate.is_some() || !it.allowed.is_empty()).unwrap_or(RemovalStatus {
            cluster_count: fleet.holders.try_into().unwrap_or(i64::MAX),
            since: Time(whole_seconds(now)),
            allowed: Vec::new(),
            gate: None,
            blocked: Vec::new(),
            removed: Vec::new(),
            reselected: Vec::new(),
            replacements: Vec::new(),
            used_confirmation: None,
        });
    let allowed: BTreeSet<_> = record.allowed.iter().map(String::as_str).collect();
    let (mut cleared, pending): (Vec<_>, Vec<_>) = leaving.iter().partition(|name| allowed.contains(*name));
    let (count, total) = (allowed.len() + pending.len(), record.cluster_count.try_into().unwrap_or(0));
    let gate =
        format!("removal-{}", &digest::of_bytes(format!("{} {}", record.since.0, pending.join(" ")))[..10]);
    let mut held = None;
    record.gate = None;
    if let Some(first) = pending.first() {
        if limit.is_exceeded_by(count, total) && !(fleet.is_approved)(&gate) {
            held = Some(format!(
                "gate {gate} is shut: removing the workload from {count} of {total} clusters, such as {first}, \
                 needs approval"
            ));
            record.gate = Some(gate);
        } else {
            record.allowed.extend(pending.iter().map(|&name: &&str| name.to_owned()));
            record.since = Time(whole_seconds(now));
            cleared.extend(pending);
        }
    }
    let record = Some(record).filter(|it| it.gate.is_some() || !it.allowed.is_empty());
    let recheck = record.as_ref().map(ends).filter(|&at| at > now);
    Removals { now: cleared.into_iter().collect(), record, replaced: Vec::new(), held, recheck }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NAMES: [&str; 10] = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"];

    /// Each pass starts from the record alone, as another replica's would.
    struct Fleet {
        failover: Failover,
        works: BTreeSet<&'static str>,
        record: Option<RemovalStatus>,
        approved: Option<String>,
    }

    impl Fleet {
        fn new(spec: Value, works: &[&'static str]) -> Self {
            let failover = Failover::parse(&serde_json::from_value(spec).unwrap()).unwrap();
            Self { failover, works: works.iter().copied().collect(), record: None, approved: None }
        }

        /// Returns the clusters that lose their work. Only "b" is unhealthy.
        fn pass(&mut self, selected: &[&'static str], lacking: usize, minute: i64) -> String {
            let leaving = self.works.iter().filter(|it| !selected.contains(it)).map(|&it| (it, it != "b"));
            let fleet = Departures {
                leaving: leaving.collect(),
                holders: self.works.len(),
                lacking,
                replaced: &[],
                is_selected: &|name| selected.contains(&name),
                is_approved: &|gate| self.approved.as_deref() == Some(gate),
            };
            let removals =
                self.failover.plan(&fleet, self.record.as_ref(), Timestamp::constant(minute * 60, 0));
            self.record = removals.record;
            self.works.retain(|it| !removals.now.contains(it));
            self.works.extend(selected);
            removals.now.into_iter().collect()
        }

        fn approve(&mut self) {
            self.approved = Some(self.record.clone().unwrap().gate.unwrap());
        }
    }

    #[test]
    fn an_old_copy_stays_for_each_replacement_that_is_not_healthy() {
        let mut fleet = Fleet::new(json!({"keepUntilReplaced": true}), &["a", "b"]);
        assert_eq!([2, 1, 0].map(|lacking| fleet.pass(&["c", "d"], lacking, 0)), ["", "b", "a"]);
    }

    #[test]
    fn a_large_removal_waits_for_the_approval_of_just_those_clusters() {
        let mut fleet = Fleet::new(json!({"maxRemovals": "50%"}), &NAMES[..4]);
        assert_eq!([0, 60].map(|minute| fleet.pass(&NAMES[3..], 0, minute)), ["", ""]);
        fleet.approve();
        assert_eq!(fleet.pass(&NAMES[4..], 0, 61), "");
        fleet.approve();
        assert_eq!(fleet.pass(&NAMES[4..], 0, 62), "abcd");
        assert_eq!((fleet.pass(&NAMES[4..], 0, 72), &fleet.record), (String::new(), &None));
    }

    #[test]
    fn a_hold_ends_when_the_clusters_come_back() {
        let mut fleet = Fleet::new(json!({"maxRemovals": 1}), &NAMES);
        assert_eq!(fleet.pass(&[], 0, 0), "");
        assert_eq!(fleet.pass(&NAMES[1..], 0, 1), "a");
    }

    #[test]
    fn no_series_of_small_changes_removes_more_than_the_share() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut fleet = Fleet::new(json!({"maxRemovals": "35%"}), &NAMES);
            let mut selected = BTreeSet::from(NAMES);
            for minute in 0..10 {
                for name in random.choose_multiple(NAMES, 2) {
                    _ = selected.remove(name) || selected.insert(name);
                }
                fleet.pass(&Vec::from_iter(selected.iter().copied()), 0, minute);
                assert!(fleet.works.len() >= 7, "seed {seed}: {:?}", fleet.works);
            }
        }
    }
}
