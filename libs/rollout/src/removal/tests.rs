//! Each cluster is a letter, so a string is a set of clusters.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::*;

const ALL: &str = "abcdefghijklmnop";

/// The clusters of one workload. Each reconcile starts from the stored status alone, as another replica's would.
struct FakeFleet {
    failover: FailoverPolicy,
    copies: BTreeMap<&'static str, WorkloadCopy>,
    status: Option<RemovalStatus>,
    block: Option<RemovalBlock>,
    confirmation: Option<RemovalConfirmation>,
    approved: Option<String>,
    is_suspended: bool,
    now: Timestamp,
}

fn clusters(letters: &str) -> impl Iterator<Item = &'static str> {
    (0..ALL.len()).map(|index| &ALL[index..=index]).filter(move |name| letters.contains(name))
}

impl FakeFleet {
    fn new(spec: Value, running: &str) -> Self {
        let copy =
            WorkloadCopy { health: CopyHealth::Healthy, started: Timestamp::UNIX_EPOCH, is_restored: false };
        Self {
            failover: FailoverPolicy::parse(&serde_json::from_value(spec).unwrap()).unwrap(),
            copies: clusters(running).map(|name| (name, copy)).collect(),
            status: None,
            block: None,
            confirmation: None,
            approved: None,
            is_suspended: false,
            now: Timestamp::UNIX_EPOCH,
        }
    }

    /// Returns the clusters that lose their copy. A cluster that has none gets one that is not healthy yet.
    fn select(&mut self, selected: &str) -> String {
        let removed = self.decide(selected);
        self.copies.retain(|name, _| !removed.contains(name));
        let new = WorkloadCopy { health: CopyHealth::Unhealthy, started: self.now, is_restored: false };
        clusters(selected).for_each(|name| _ = self.copies.entry(name).or_insert(new));
        removed
    }

    fn decide(&mut self, selected: &str) -> String {
        self.now += SignedDuration::from_secs(1);
        let member = |name| WorkloadCluster {
            name,
            is_selected: selected.contains(name),
            copy: self.copies.get(name).copied(),
        };
        let input = RemovalInput {
            clusters: clusters(ALL)
                .map(member)
                .filter(|member| member.is_selected || member.copy.is_some())
                .collect(),
            recorded: self.status.as_ref(),
            replaced: &[],
            confirmation: self.confirmation.as_ref(),
            is_approved: Some(&|gate| self.approved.as_deref() == Some(gate)),
            awaits_shares: false,
            is_suspended: self.is_suspended,
        };
        let removals = self.failover.plan(&input, self.now);
        self.status = removals.status;
        self.block = removals.block;
        removals.remove_now.into_iter().collect()
    }

    fn report(&mut self, letters: &str, health: CopyHealth) {
        clusters(letters).for_each(|name| self.copies.get_mut(name).unwrap().health = health);
    }

    fn wait(&mut self, minutes: i64) {
        self.now += SignedDuration::from_mins(minutes);
    }

    fn confirm(&mut self, letters: &str) {
        let confirmation =
            json!({"clusters": Vec::from_iter(clusters(letters)), "expires": self.now + REMOVAL_WINDOW});
        self.confirmation = serde_json::from_value(confirmation).unwrap();
    }

    fn approve(&mut self) {
        self.approved = Some(self.status.clone().unwrap().gate.unwrap());
    }

    /// Like `LastCopy ab`.
    fn blocked(&self) -> String {
        self.block.iter().map(|block| format!("{} {}", block.reason, block.clusters.concat())).collect()
    }
}

#[test]
fn the_last_copy_and_more_than_a_quarter_are_blocked_by_default() {
    for (running, selected, removed, blocked) in [
        ("a", "", "", "LastCopy a"),
        ("abc", "", "", "LastCopy abc"),
        ("ab", "a", "b", ""),
        ("abc", "a", "", "TooManyClusters bc"),
        ("abcdefg", "abcde", "", "TooManyClusters fg"),
        ("abcdefgh", "abcdef", "gh", ""),
        ("abcdefgh", "abcde", "", "TooManyClusters fgh"),
        ("abc", "d", "", "TooManyClusters ab"),
        ("abc", "def", "", ""),
    ] {
        let mut fleet = FakeFleet::new(json!({}), running);
        assert_eq!([fleet.select(selected), fleet.blocked()], [removed, blocked], "{running} to {selected}");
    }
}

#[test]
fn removals_count_together_until_ten_minutes_pass_with_none() {
    let mut fleet = FakeFleet::new(json!({}), "abcd");
    assert_eq!(fleet.select("abc"), "d");
    fleet.wait(10);
    assert_eq!(fleet.select("ab"), "c");
    fleet.wait(9);
    assert_eq!([fleet.select("a"), fleet.blocked()], ["", "TooManyClusters b"]);
    fleet.wait(60);
    assert_eq!(fleet.select("a"), "", "waiting has lifted the block");
}

#[test]
fn a_block_ends_when_the_clusters_return() {
    for spec in [json!({}), json!({"maxRemovals": 1})] {
        let mut fleet = FakeFleet::new(spec, "abcd");
        assert_eq!([fleet.select(""), fleet.select("abcd"), fleet.blocked()], ["", "", ""]);
        assert_eq!(fleet.status, None);
        assert_eq!([fleet.select(""), fleet.select("abc")], ["", "d"]);
    }
}

#[test]
fn a_confirmation_covers_its_clusters_once_and_until_it_expires() {
    let mut fleet = FakeFleet::new(json!({}), "abcdef");
    fleet.confirm("abc");
    assert_eq!([fleet.select("f"), fleet.blocked()], ["abc", "TooManyClusters de"]);
    fleet.select("abcdef");
    fleet.report("abc", CopyHealth::Healthy);
    assert_eq!([fleet.select("def"), fleet.blocked()], ["", "TooManyClusters abc"]);
    fleet.confirm("abcdef");
    assert_eq!(fleet.select("def"), "abc");
    fleet.wait(10);
    assert_eq!([fleet.select(""), fleet.blocked()], ["", "LastCopy def"]);
    fleet.confirm("def");
    assert_eq!([fleet.select(""), fleet.blocked()], ["def", ""]);
}

#[test]
fn each_old_copy_stays_until_a_replacement_is_healthy_and_then_does_not_count() {
    for spec in [json!({}), json!({"maxRemovals": "100%"})] {
        let mut fleet = FakeFleet::new(spec, "abc");
        fleet.report("b", CopyHealth::Unhealthy);
        assert_eq!([fleet.select("def"), fleet.select("def")], ["", ""]);
        fleet.report("e", CopyHealth::Healthy);
        assert_eq!([fleet.select("def"), fleet.select("def")], ["b", ""]);
        fleet.report("df", CopyHealth::Healthy);
        assert_eq!([fleet.select("def"), fleet.select("de")], ["ac", "f"]);
    }
}

#[test]
fn a_replacement_that_leaves_again_has_replaced_nothing() {
    let mut fleet = FakeFleet::new(json!({}), "ab");
    assert_eq!([fleet.select("cd"), fleet.select("")], ["", ""]);
    assert_eq!(fleet.blocked(), "LastCopy abcd");
}

#[test]
fn correcting_a_selector_takes_the_copies_that_the_mistake_made() {
    let mut fleet = FakeFleet::new(json!({}), "abcd");
    assert_eq!([fleet.select("ef"), fleet.blocked()], ["", "TooManyClusters ab"]);
    fleet.report("ef", CopyHealth::Healthy);
    assert_eq!([fleet.select("ef"), fleet.select("abcd"), fleet.blocked()], ["", "ef", ""]);
}

#[test]
fn the_last_healthy_copy_stays_also_if_the_other_cluster_joined_first() {
    let mut fleet = FakeFleet::new(json!({}), "a");
    assert_eq!([fleet.select("ab"), fleet.select("b")], ["", ""]);
    fleet.report("b", CopyHealth::Healthy);
    assert_eq!(fleet.select("b"), "a");
}

#[test]
fn only_keep_until_replaced_true_waits_for_a_cluster_that_is_not_new() {
    for (keep, removed) in [(json!(null), ["d", ""]), (json!(true), ["", ""]), (json!(false), ["d", "a"])] {
        let mut fleet = FakeFleet::new(json!({"keepUntilReplaced": keep, "maxRemovals": "100%"}), "abcd");
        fleet.report("b", CopyHealth::Unhealthy);
        assert_eq!([fleet.select("abc"), fleet.select("bce")], removed, "{keep}");
    }
}

#[test]
fn a_copy_that_never_ran_waits_for_no_replacement() {
    let mut fleet = FakeFleet::new(json!({}), "a");
    fleet.report("a", CopyHealth::NeverRan);
    assert_eq!(fleet.select("bc"), "a");
}

#[test]
fn a_copy_whose_deletion_may_be_under_way_is_not_relied_on() {
    let mut fleet = FakeFleet::new(json!({}), "abcdefgh");
    fleet.confirm("abcdefg");
    assert_eq!([fleet.decide("h"), fleet.decide("a")], ["abcdefg", "bcdefg"]);
}

#[test]
fn a_restored_copy_goes_only_when_that_is_confirmed() {
    for spec in [json!({}), json!({"maxRemovals": "100%"})] {
        let mut fleet = FakeFleet::new(spec, ALL);
        fleet.copies.get_mut("a").unwrap().is_restored = true;
        assert_eq!([fleet.select(&ALL[2..]), fleet.blocked()], ["b", "Restored a"]);
        fleet.confirm("a");
        assert_eq!(fleet.select(&ALL[2..]), "a");
    }
}

#[test]
fn a_suspended_removal_uses_up_nothing() {
    let mut fleet = FakeFleet::new(json!({}), "abcd");
    fleet.confirm("ab");
    fleet.is_suspended = true;
    assert_eq!([fleet.select("d"), fleet.select("abcd")], ["", ""]);
    fleet.is_suspended = false;
    assert_eq!(fleet.select("d"), "abc");
}

#[test]
fn max_removals_needs_the_approval_of_just_those_clusters_and_no_confirmation_lifts_it() {
    let mut fleet = FakeFleet::new(json!({"maxRemovals": "50%"}), "abcd");
    fleet.confirm("abcd");
    assert_eq!([fleet.select("d"), fleet.blocked()], ["", "MaxRemovals abc"]);
    fleet.wait(60);
    assert_eq!(fleet.select("d"), "");
    fleet.approve();
    assert_eq!(fleet.select(""), "");
    fleet.approve();
    assert_eq!(fleet.select(""), "abcd");
    fleet.wait(10);
    assert_eq!((fleet.select(""), &fleet.status), (String::new(), &None));
}

#[test]
fn no_series_of_small_changes_removes_more_than_the_share() {
    for (spec, least) in [(json!({"maxRemovals": "35%"}), 11), (json!({}), 12)] {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut fleet = FakeFleet::new(spec.clone(), ALL);
            let mut selected: BTreeSet<_> = clusters(ALL).collect();
            for _ in 0..9 {
                for name in random.choose_multiple(clusters(ALL), 2) {
                    _ = selected.remove(name) || selected.insert(name);
                }
                fleet.select(&selected.iter().copied().collect::<String>());
                if random.bool() {
                    fleet.copies.values_mut().for_each(|copy| copy.health = CopyHealth::Healthy);
                }
                fleet.wait(1);
                assert!(fleet.copies.len() >= least, "seed {seed}: {:?}", fleet.copies.keys());
            }
        }
    }
}

#[test]
fn a_reselected_cluster_replaces_another_even_if_its_new_copy_is_seen_late() {
    let mut fleet = FakeFleet::new(json!({"maxRemovals": "100%"}), "abc");
    assert_eq!([fleet.select("bc"), fleet.decide("abc")], ["a", ""]);
    let new = WorkloadCopy { health: CopyHealth::Healthy, started: fleet.now, is_restored: false };
    assert_eq!(fleet.decide("ac"), "");
    fleet.copies.insert("a", new);
    assert_eq!(fleet.decide("ac"), "b");
}

#[test]
fn every_old_copy_stays_until_some_selected_cluster_is_healthy() {
    let mut fleet = FakeFleet::new(json!({}), "ab");
    assert_eq!(fleet.select("c"), "");
    fleet.report("c", CopyHealth::Healthy);
    assert_eq!(fleet.select("c"), "ab");
}
