use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use windrose_api::work::RolloutStep;
use windrose_hub_cache::{DecisionConsistency, Selection, Targets};
use windrose_rollout::{ClusterRolloutRole, DecisionGroupId, Strategy};

use super::*;

const NOW: Timestamp = Timestamp::constant(1000, 0);

impl RolloutWorkload for Vec<ObservedCluster<'_>> {
    fn clusters(&self) -> impl Iterator<Item = ObservedCluster<'_>> {
        self.iter().copied()
    }

    fn departed<'a>(&'a self, name: &'a str) -> ObservedCluster<'a> {
        ObservedCluster { name, ..ObservedCluster::default() }
    }

    fn feedback(&self, _: &str) -> impl Iterator<Item = &str> {
        std::iter::empty()
    }
}

fn selecting(clusters: &[&str], consistency: DecisionConsistency) -> Targets {
    let member = |&name: &&str| (name.into(), DecisionGroupId { index: 0, name: "".into() });
    Targets(vec![Arc::new(Selection::of(clusters.iter().map(member).collect(), consistency, NOW))])
}

#[test]
fn a_cluster_has_a_role_if_it_is_selected_has_left_or_has_failed_here() {
    let targets = selecting(&["own", "shared"], DecisionConsistency::Unverified);
    let cluster = |name, follows, has_left| ObservedCluster { name, follows, has_left, ..Default::default() };
    let workload = vec![
        cluster("elsewhere", Some(1), false),
        cluster("left", None, true),
        cluster("own", Some(0), false),
        cluster("shared", Some(1), false),
        cluster("stranger", None, false),
    ];
    let failure = |cluster, placement| {
        json!({"cluster": cluster, "placement": placement, "groupIndex": 0, "mandatory": false,
               "workVersion": "1", "cause": ""})
    };
    let step = json!({"revision": "r", "failed": [failure("gone", "here"), failure("stranger", "there")]});
    let step: RolloutStep = serde_json::from_value(step).unwrap();
    let placement = PlacementInput {
        position: 0,
        name: "here",
        strategy: &Strategy::parse(&Default::default()).unwrap(),
        recorded: &RolloutRecord::load("r", Some(step), Vec::new()),
        is_rollback: false,
    };
    let driver = RolloutDriver { targets: &targets, paused: false, approvals: &[], now: NOW };
    let roles = driver.plan(placement, &workload).clusters.into_iter().map(|cluster| match cluster.role {
        ClusterRolloutRole::Own(_) => format!("{}: own", cluster.name),
        ClusterRolloutRole::Shared(_) => format!("{}: shared", cluster.name),
        ClusterRolloutRole::Deselected => format!("{}: deselected", cluster.name),
    });
    assert_eq!(Vec::from_iter(roles), ["left: deselected", "own: own", "shared: shared", "gone: deselected"]);
}

#[test]
fn decisions_that_no_hash_verifies_are_distrusted_for_the_quiet_period() {
    let just_before = QUIET_PERIOD - SignedDuration::from_secs(1);
    for (consistency, age, waits, suspends_removals) in [
        (DecisionConsistency::Verified(String::new()), SignedDuration::ZERO, false, false),
        (DecisionConsistency::Unverified, just_before, false, true),
        (DecisionConsistency::Unverified, QUIET_PERIOD, false, false),
        (DecisionConsistency::Pending, just_before, true, false),
        (DecisionConsistency::Pending, QUIET_PERIOD, false, false),
    ] {
        let targets = selecting(&[], consistency);
        let driver = RolloutDriver { targets: &targets, paused: false, approvals: &[], now: NOW + age };
        assert_eq!(rewrite_deadline(&targets.0[0], driver.now).is_some(), waits, "{targets:?}");
        assert_eq!(driver.suspends_removals(), suspends_removals, "{targets:?}");
        assert!(RolloutDriver { paused: true, ..driver }.suspends_removals());
    }
}
