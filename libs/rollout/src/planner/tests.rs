//! A fleet is written like `canary:a+ | b~ c | d!`. Bars separate decision groups, and a group may
//! have a name. Each cluster is a letter, and a mark for what it reports:
//!
//! | Mark | The cluster |
//! |---|---|
//! | None | Does not have the revision |
//! | `~`, `?` | Has been under way for 10 s, for 100 s |
//! | `*`, `+` | Succeeded 10 s ago, 100 s ago |
//! | `!` | Has failed |
//!
//! A capital letter is a cluster that is offline.

mod constraints;
mod offline;

use jiff::SignedDuration;
use serde_json::{Value, json};
use windrose_api::cluster::Connectivity;

use super::*;
use crate::{DecisionGroupId, Progress, ProgressReport};

const NOW: Timestamp = Timestamp::constant(1000, 0);

fn after(seconds: i64) -> Timestamp {
    NOW + SignedDuration::from_secs(seconds)
}

fn strategy(r#type: &str, section: &str, settings: Value) -> Strategy {
    let mut spec = json!({"type": r#type});
    spec[section] = settings;
    Strategy::parse(&serde_json::from_value(spec).unwrap()).unwrap()
}

fn all(settings: Value) -> Strategy {
    strategy("All", "all", settings)
}

fn progressive(settings: Value) -> Strategy {
    strategy("Progressive", "progressive", settings)
}

fn per_group(settings: Value) -> Strategy {
    strategy("ProgressivePerGroup", "progressivePerGroup", settings)
}

fn report(mark: &str, version: &'static str) -> Option<ProgressReport<'static>> {
    let (progress, cause) = match mark {
        "" => return None,
        "~" => (Progress::Running { since: after(-10) }, ""),
        "?" => (Progress::Running { since: after(-100) }, ""),
        "*" => (Progress::Succeeded { since: after(-10) }, ""),
        "+" => (Progress::Succeeded { since: after(-100) }, ""),
        "!" => (Progress::Failed, "it broke"),
        _ => panic!("{mark} is no mark"),
    };
    Some(ProgressReport { progress, started: NOW, version, cause })
}

struct PlanResult {
    /// Like `b c: Progressing`: the clusters that get the revision, and the rollout's state.
    brief: String,
    state: PlacementRolloutState,
    step: RolloutStep,
    recheck: Option<Timestamp>,
    gates: Vec<GateStatus>,
    wait_reason: String,
    excess_failures: Option<String>,
    is_finished: bool,
}

/// The clusters of a group named `left` are no longer selected. `version` is that of every report.
fn resume(strategy: &Strategy, fleet: &str, step: &RolloutStep, version: &'static str) -> PlanResult {
    constrained(Constraints::NONE, strategy, fleet, step, version)
}

fn constrained(
    constraints: Constraints<'_>,
    strategy: &Strategy,
    fleet: &str,
    step: &RolloutStep,
    version: &'static str,
) -> PlanResult {
    let groups: Vec<_> = (fleet.split('|').zip(0..))
        .map(|(text, index)| {
            let (name, members) = text.split_once(':').unwrap_or(("", text));
            (DecisionGroupId { index, name: name.trim().into() }, members)
        })
        .collect();
    let clusters = groups.iter().flat_map(|(group, members)| {
        members.split_whitespace().map(move |text| {
            let (name, mark) = text.split_at(text.find(|c: char| !c.is_alphanumeric()).unwrap_or(text.len()));
            let role = if &*group.name == "left" {
                ClusterRolloutRole::Deselected
            } else {
                ClusterRolloutRole::Own(group)
            };
            let is_offline = name.starts_with(char::is_uppercase);
            let connectivity = if is_offline { Connectivity::Offline } else { Connectivity::default() };
            ClusterInput { name, role, connectivity, report: report(mark, version) }
        })
    });
    let RolloutPlan {
        clusters_to_deliver: deliver,
        in_flight,
        failed,
        state,
        recheck,
        gates,
        wait_reason,
        excess_failures,
        is_finished,
        later_gates: _,
    } = plan(constraints, "all", strategy, clusters, step, NOW);
    let names: Vec<_> = deliver.iter().map(|(name, _)| *name).collect();
    let brief = format!("{}: {}", names.join(" "), format!("{state:?}").split('(').next().unwrap());
    let step = RolloutStep { revision: String::new(), in_flight, failed };
    let wait_reason = format!("{wait_reason:?}");
    PlanResult { brief, state, step, recheck, gates, wait_reason, excess_failures, is_finished }
}

fn begin(strategy: &Strategy, fleet: &str) -> PlanResult {
    resume(strategy, fleet, &RolloutStep::default(), "9")
}

fn check<const N: usize>(strategy: fn(Value) -> Strategy, rows: [(&str, Value, &str, &str); N]) {
    for (behaviour, settings, fleet, expected) in rows {
        assert_eq!(begin(&strategy(settings), fleet).brief, expected, "{behaviour}");
    }
}

#[test]
#[rustfmt::skip]
fn all_goes_everywhere_at_once() {
    check(all, [
        ("groups do not matter", json!({}), "a | b c", "a b c: Progressing"),
        ("a failure stops nothing", json!({}), "a! b", "b: Progressing"),
        ("a failure is not complete", json!({"maxFailures": 1}), "a! b+", ": Failed"),
        ("a timeout is a failure", json!({"progressDeadline": "1m"}), "a? b+", ": Failed"),
        ("a failure that has left does not count", json!({}), "a+ | left: b!", ": Complete"),
    ]);
}

#[test]
#[rustfmt::skip]
fn progressive_fills_its_concurrency_slots() {
    let slots = |amount: Value| json!({"maxConcurrency": amount});
    check(progressive, [
        ("by name, whatever the group", slots(json!(2)), "c d | b | a", "a b: Progressing"),
        ("a started cluster comes first", slots(json!(2)), "a b c~", "a: Progressing"),
        ("no slot is free", slots(json!(2)), "a~ b~ c", ": Progressing"),
        ("a success frees its slot", slots(json!(1)), "a* b c", "b: Progressing"),
        ("a percentage rounds up", slots(json!("25%")), "a b c d e", "a b: Progressing"),
        ("unset means all", json!({}), "a b c", "a b c: Progressing"),
        ("0 means all", slots(json!(0)), "a b c", "a b c: Progressing"),
        ("too many means all", slots(json!(9)), "a b c", "a b c: Progressing"),
        ("all have succeeded", slots(json!(1)), "a+ b*", ": Complete"),
    ]);
}

#[test]
#[rustfmt::skip]
fn time_ends_soaks_and_deadlines() {
    let soak = || json!({"maxConcurrency": 1, "minSuccessTime": "1m"});
    let deadline = |most: u8| json!({"maxConcurrency": 1, "progressDeadline": "1m", "maxFailures": most});
    check(progressive, [
        ("a soak keeps the slot", soak(), "a* b", ": Progressing"),
        ("its end frees the slot", soak(), "a+ b", "b: Progressing"),
        ("there is no deadline by default", json!({"maxConcurrency": 1}), "a? b", ": Progressing"),
        ("before the deadline", deadline(0), "a~ b", ": Progressing"),
        ("past the deadline", deadline(0), "a? b", ": Failed"),
        ("a tolerated timeout frees its slot", deadline(1), "a? b c", "b: Progressing"),
    ]);
    let both = progressive(json!({"minSuccessTime": "30s", "progressDeadline": "45s"}));
    let rechecks = ["a* b~", "a+ b~", "a+ b+"].map(|fleet| begin(&both, fleet).recheck);
    assert_eq!(rechecks, [Some(after(20)), Some(after(35)), None]);
}

#[test]
#[rustfmt::skip]
fn failures_beyond_the_limit_stop_new_starts() {
    let limit = |amount: Value| json!({"maxConcurrency": 1, "maxFailures": amount});
    check(progressive, [
        ("none is tolerated by default", json!({}), "a! b", ": Failed"),
        ("a tolerated one frees its slot", limit(json!(1)), "a! b c", "b: Progressing"),
        ("one limit holds across groups", limit(json!(1)), "a! | b! c", ": Failed"),
        ("a percentage rounds up", limit(json!("25%")), "a! b! c d e", "c: Progressing"),
        ("past a percentage", limit(json!("25%")), "a! b! c! d e", ": Failed"),
        ("a count above the total acts as 0", limit(json!(3)), "a! b", ": Failed"),
        ("a tolerated one is not complete", limit(json!(1)), "a! b+", ": Failed"),
        ("one that has left counts", json!({}), "b | left: a!", ": Failed"),
    ]);
}

#[test]
#[rustfmt::skip]
fn groups_go_one_at_a_time() {
    let tolerant = || json!({"maxFailures": 1, "progressDeadline": "1m"});
    check(per_group, [
        ("a whole group, by index", json!({}), "c d | a b", "c d: Progressing"),
        ("the next waits for every cluster", json!({}), "a+ b~ | c", ": Progressing"),
        ("and for every soak", json!({"minSuccessTime": "1m"}), "a+ b* | c", ": Progressing"),
        ("then it starts", json!({}), "a+ b+ | c d | e", "c d: Progressing"),
        ("a failure stops it", json!({}), "a+ b! | c", ": Failed"),
        ("a tolerated timeout hides no busy cluster", tolerant(), "a? b~ | c", ": Progressing"),
        ("the limit holds in each group", tolerant(), "a! b+ | c? d+ | e", "e: Progressing"),
        ("past the limit in one group", tolerant(), "a! b? c+ | d", ": Failed"),
        ("a percentage is of the group", json!({"maxFailures": "50%"}), "a! b! | c d e f", ": Failed"),
    ]);
}

#[test]
#[rustfmt::skip]
fn mandatory_groups_go_first() {
    let first = |groups: Value| json!({"mandatoryDecisionGroups": groups,
                                       "maxConcurrency": "50%", "maxFailures": 1});
    let canary = || first(json!([{"groupName": "canary"}]));
    check(progressive, [
        ("whole, whatever maxConcurrency", canary(), "a b | canary: y z", "y z: Progressing"),
        ("by index", first(json!([{"groupIndex": 1}])), "a | z", "z: Progressing"),
        ("in the order given", first(json!([{"groupIndex": 1}, {"groupIndex": 0}])),
         "a | z | b", "z: Progressing"),
        ("a name covers every piece, in order", canary(),
         "canary: x+ | canary: y | canary: z | a", "y: Progressing"),
        ("the rest wait", canary(), "canary: y+ z~ | a b", ": Progressing"),
        ("a percentage is of the rest", canary(), "canary: y+ z+ | a b", "a: Progressing"),
        ("no failure is tolerated", canary(), "canary: y+ z! | a b", ": Failed"),
        ("a failure among the rest is", canary(), "canary: z+ | a! b", "b: Progressing"),
        ("an unknown group blocks", canary(), "canray: z | a", ": Blocked"),
        ("also in a placement with no cluster", canary(), "", ": Blocked"),
        ("a failed canary that was the only cluster", canary(), "left: z!", ": Failed"),
    ]);
    let second = json!({"mandatoryDecisionGroups": [{"groupIndex": 1}]});
    check(per_group, [("before lower indexes", second, "a | z", "z: Progressing")]);
}

#[test]
fn a_recorded_start_is_kept_and_delivered_before_any_report() {
    let strategy = progressive(json!({"maxConcurrency": 1}));
    let step = begin(&strategy, "b c").step;
    let again = resume(&strategy, "a b c", &step, "9");
    assert_eq!((again.brief.as_str(), again.step), ("b: Progressing", step));
}

#[test]
fn a_failure_stands_until_a_later_report_of_success() {
    let strategy = progressive(json!({"maxConcurrency": 1}));
    let step = begin(&strategy, "a! b").step;
    for (fleet, version, expected) in [
        ("a~ b", "10", ": Failed"),
        ("b | left: a", "10", ": Failed"),
        ("a+ b", "8", ": Failed"),
        ("a+ b", "10", "b: Progressing"),
    ] {
        assert_eq!(resume(&strategy, fleet, &step, version).brief, expected, "{fleet} at {version}");
    }
}

#[test]
fn a_slow_cluster_is_named_after_a_minute() {
    let states = ["a~", "a~ b?"].map(|fleet| begin(&all(json!({})), fleet).state);
    let named = Some("waiting for b: it has not reported".to_owned());
    assert_eq!(states, [PlacementRolloutState::Progressing(None), PlacementRolloutState::Progressing(named)]);
}

#[test]
fn ten_thousand_failures_fit_in_one_object() {
    let strategy = progressive(json!({}));
    let cause = "x".repeat(1024);
    let names: Vec<_> = (0..10_000).map(|number| format!("production-{number:05}")).collect();
    let group = DecisionGroupId { index: 0, name: "".into() };
    let none = RolloutStep::default();
    let report = Some(ProgressReport { cause: &cause, ..report("!", "123456789").unwrap() });
    let clusters = || {
        names.iter().map(|name| ClusterInput {
            name,
            role: ClusterRolloutRole::Own(&group),
            connectivity: Connectivity::default(),
            report,
        })
    };
    let step = RolloutStep {
        failed: plan(Constraints::NONE, "all", &strategy, clusters(), &none, NOW).failed,
        ..none.clone()
    };
    assert_eq!(step.failed.len(), names.len());
    assert!(json!(step).to_string().len() < 1 << 20);
    assert_eq!(plan(Constraints::NONE, "all", &strategy, clusters(), &step, NOW).failed, step.failed);
}

#[test]
fn progressive_is_blocked_by_a_canary_that_it_would_ignore() {
    let brief = |settings, fleet| resume(&progressive(settings), fleet, &RolloutStep::default(), "1").brief;
    assert_eq!(brief(json!({"maxConcurrency": 1}), "canary:c | a b"), ": Blocked");
    let settings = json!({"maxConcurrency": 1, "mandatoryDecisionGroups": [{"groupName": "canary"}]});
    assert_eq!(brief(settings, "canary:c | a b"), "c: Progressing");
}
