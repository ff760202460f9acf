//! How a replica set's placements affect the decision.

use windrose_api::work::{PLACEMENT_ROLLED_OUT, PLACEMENT_VERIFIED};
use windrose_rollout_driver::QUIET_PERIOD;

use super::*;

fn one_by_one(name: &str) -> Value {
    json!({"name": name, "rolloutStrategy": {"type": "Progressive", "progressive": {"maxConcurrency": 1}}})
}

fn allow_any_removal(snapshot: &mut Snapshot) {
    let failover = parse(&json!({"maxRemovals": "100%", "keepUntilReplaced": false}));
    Arc::make_mut(&mut snapshot.replica_set).failover = FailoverPolicy::parse(&failover);
}

#[test]
fn each_placement_has_its_own_strategy_and_a_shared_cluster_follows_the_first() {
    let placements = [(one_by_one("slow"), "a b"), (json!({"name": "fast"}), "b c d")];
    assert_eq!(
        writes(&snapshot(&placements, &[])),
        "create a for slow, create c for fast, create d for fast"
    );
}

#[test]
fn removals_ignore_the_strategy_and_take_outdated_works_too() {
    let works = ["a/web new", "b/web", "c/web new applied"];
    let mut snapshot = snapshot(&[(one_by_one("all"), "a")], &works);
    assert_eq!(writes(&snapshot), "");
    allow_any_removal(&mut snapshot);
    assert_eq!(writes(&snapshot), "delete b/web, delete c/web");
}

#[test]
fn a_work_of_a_placement_that_is_no_longer_listed_stays_only_if_its_cluster_is_selected() {
    let snapshot = snapshot(&[(json!({"name": "other"}), "a")], &["a/web new applied", "b/web new applied"]);
    assert_eq!(writes(&snapshot), "relabel a/web for other, delete b/web");
}

#[test]
fn decisions_with_no_hash_remove_nothing_until_the_quiet_period_ends() {
    let mut snapshot = selecting("", &["a/web new applied"]);
    snapshot.targets.0[0] = selection("", DecisionConsistency::Unverified);
    allow_any_removal(&mut snapshot);
    let early = decision(&snapshot);
    assert_eq!((early.writes.len(), early.recheck), (0, Some(NOW + QUIET_PERIOD)));
    assert_eq!(decide(&snapshot, &Expectations::default(), |_| true, NOW + QUIET_PERIOD).writes.len(), 1);
}

#[test]
fn the_conditions_say_what_is_wrong_with_a_placement() {
    let verified_decisions = || DecisionConsistency::Verified(String::new());
    let broken = DecisionConsistency::Misconfigured(String::new());
    for (clusters, consistency, verified, rolled_out) in [
        ("a", verified_decisions(), "True AsExpected", "True Complete"),
        ("a b", verified_decisions(), "True AsExpected", "False Progressing"),
        ("", verified_decisions(), "False PlacementDecisionEmpty", "False Blocked"),
        ("", DecisionConsistency::Missing, "False PlacementDecisionNotFound", "False Blocked"),
        ("", broken, "False PlacementMisconfigured", "False Blocked"),
        ("", DecisionConsistency::Pending, "Unknown PlacementDecisionPending", "False Progressing"),
    ] {
        let mut snapshot = selecting("", &["a/web new applied"]);
        snapshot.targets.0[0] = selection(clusters, consistency);
        let ReconcileDecision { status, writes, .. } =
            decide(&snapshot, &Expectations::default(), |_| true, NOW + QUIET_PERIOD);
        let describe = |name| {
            status
                .conditions
                .get(name)
                .map(|condition| format!("{:?} {}", condition.status, condition.reason))
                .unwrap()
        };
        assert_eq!([PLACEMENT_VERIFIED, PLACEMENT_ROLLED_OUT].map(describe), [verified, rolled_out]);
        assert!(snapshot.targets.0[0].is_consistent() || writes.is_empty(), "{writes:?}");
    }
}

#[test]
fn an_invalid_strategy_blocks_the_rollout_and_says_nothing_against_the_placement() {
    let mut placement = one_by_one("all");
    placement["rolloutStrategy"]["progressive"]["maxConcurrency"] = (-1).into();
    let ReconcileDecision { status, writes, .. } = decision(&snapshot(&[(placement, "a")], &["b/web"]));
    assert_eq!(status.conditions.get(PLACEMENT_ROLLED_OUT).unwrap().reason, "Blocked");
    assert!(status.conditions.get(PLACEMENT_VERIFIED).is_none() && writes.is_empty());
}

#[test]
fn a_deleted_cluster_loses_its_work_only_if_that_was_asked_for_and_then_even_as_the_last() {
    let asked = json!({windrose_api::cluster::REMOVE_WORKLOADS_ANNOTATION: "true"});
    for (annotations, expected) in [(None, ""), (Some(json!({})), ""), (Some(asked), "delete a/web")] {
        let mut snapshot = selecting("", &["a/web new applied"]);
        let cluster = annotations
            .map(|all| parse(&json!({"metadata": {"deletionTimestamp": NOW, "annotations": all}})));
        snapshot.availability.update(&"a".into(), cluster.as_deref());
        assert_eq!(writes(&snapshot), expected);
        assert_eq!(decision(&snapshot).status.removal, None);
    }
}
