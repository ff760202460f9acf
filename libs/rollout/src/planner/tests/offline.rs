//! Clusters that are unreachable or unavailable.

use super::*;

fn outcome(strategy: &Strategy, fleet: &str) -> PlanResult {
    resume(strategy, fleet, &RolloutStep::default(), "1")
}

#[test]
fn outside_the_canary_an_offline_cluster_takes_no_slot_fails_nothing_and_blocks_nothing() {
    let one_by_one =
        progressive(json!({"maxConcurrency": 1, "progressDeadline": "1m", "minSuccessTime": "1m"}));
    let canary =
        progressive(json!({"progressDeadline": "1m", "mandatoryDecisionGroups": [{"groupIndex": 0}]}));
    for (strategy, fleet, brief, is_finished) in [
        (&one_by_one, "A b c", "b: Progressing", false),
        (&one_by_one, "A? b c", "b: Progressing", false),
        (&one_by_one, "A* b c", "b: Progressing", false),
        (&one_by_one, "A B? c+", ": Complete", true),
        (&one_by_one, "a b+ c+", "a: Progressing", false),
        (&one_by_one, "A! b c", ": Failed", false),
        (&per_group(json!({})), "A b+ | c", "c: Progressing", false),
        (&all(json!({"progressDeadline": "1m"})), "A B? c+", "A: Complete", true),
        (&canary, "A | b", "A: Progressing", false),
        (&canary, "A? | b", ": Failed", false),
    ] {
        let outcome = outcome(strategy, fleet);
        assert_eq!((&*outcome.brief, outcome.is_finished), (brief, is_finished), "{fleet}");
    }
}

#[test]
fn a_missed_deadline_is_forgotten_once_the_cluster_turns_out_to_be_offline_but_a_failure_is_not() {
    let strategy = progressive(json!({"maxConcurrency": 1, "progressDeadline": "1m"}));
    for (before, brief) in [("a? b", "b: Progressing"), ("a! b", ": Failed")] {
        let mut step = outcome(&strategy, before).step;
        step.failed[0].cluster.make_ascii_uppercase();
        assert_eq!(resume(&strategy, "A? b", &step, "1").brief, brief, "{before}");
    }
}

#[test]
fn the_deadline_of_a_cluster_that_returns_counts_from_then() {
    let group = DecisionGroupId { index: 0, name: "".into() };
    let connectivity = Connectivity::Online { since: after(-5) };
    let cluster = ClusterInput {
        name: "a",
        role: ClusterRolloutRole::Own(&group),
        connectivity,
        report: report("?", "1"),
    };
    let step = RolloutStep::default();
    let plan =
        plan(Constraints::NONE, "all", &all(json!({"progressDeadline": "30s"})), [cluster], &step, NOW);
    assert_eq!((plan.state, plan.recheck), (PlacementRolloutState::Progressing(None), Some(after(25))));
}
