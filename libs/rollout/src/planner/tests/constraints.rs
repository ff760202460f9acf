use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::*;
use crate::waves;

fn parse(spec: Value) -> Result<Strategy, String> {
    Strategy::of_replica_set(&serde_json::from_value(spec).unwrap(), &mut crate::GateCompiler::default())
        .map_err(|error| error.to_string())
}

fn gated(gates: &Value) -> Strategy {
    parse(json!({"type": "ProgressivePerGroup", "gates": gates})).unwrap()
}

/// The gate `approved` has been approved, and the canary reports 3 errors.
fn at_gates(gates: &Value, fleet: &str, recorded: &[GateStatus]) -> PlanResult {
    let inputs = GateInputs {
        recorded,
        approver: &|gate| ["approved", "each.0"].contains(&gate).then(|| "approver".to_owned()),
        clusters: &|| json!([{"name": "a", "feedback": {"errors": 3}}]),
    };
    let constraints = Constraints { gate_inputs: Some(inputs), ..Constraints::NONE };
    constrained(constraints, &gated(gates), fleet, &RolloutStep::default(), "1")
}

fn reached(seconds: i64) -> [GateStatus; 1] {
    let name = "g".to_owned();
    let reached_time = Time(after(seconds));
    [GateStatus { name, reached_time, passed_time: None, awaits_approval: false, approved_by: None }]
}

#[test]
fn a_gate_blocks_what_comes_after_its_group() {
    let gate = |name, group| json!([{"name": name, "after": {"groupName": group}, "approval": true}]);
    let each = json!([{"name": "each", "approval": true}]);
    for (gates, fleet, brief, wait_reason) in [
        (gate("g", "canary"), "canary:a | b", "a: Progressing", "None"),
        (gate("g", "canary"), "canary:a+ | canary:b | c", "b: Progressing", "None"),
        (gate("g", "canary"), "canary:a+ | b", ": Progressing", "gate g is shut: it needs approval"),
        (gate("g", "canary"), "canary:a+ | b+ | c", ": Progressing", "gate g is shut"),
        (gate("g", "canary"), "canary:a+ | b+", ": Complete", "None"),
        (gate("g", "canray"), "canary:a | b", ": Blocked", "None"),
        (gate("approved", "canary"), "canary:a+ | b", "b: Progressing", "None"),
        (each.clone(), "a+ | b | c", "b: Progressing", "None"),
        (each, "a+ | b+ | c", ": Progressing", "gate each.1 is shut"),
    ] {
        let outcome = at_gates(&gates, fleet, &[]);
        assert!(
            outcome.brief == brief && outcome.wait_reason.contains(wait_reason),
            "{fleet}: {} {}",
            outcome.brief,
            outcome.wait_reason
        );
    }
    let passed = at_gates(&gate("approved", "canary"), "canary:a+ | b", &[]).gates.remove(0);
    assert_eq!((passed.passed_time, passed.approved_by.as_deref()), (Some(Time(NOW)), Some("approver")));
}

#[test]
fn a_wait_counts_from_the_recorded_time_and_an_open_gate_stays_open() {
    let gates = json!([{"name": "g", "after": {"groupIndex": 0}, "wait": "1m"}]);
    assert_eq!(at_gates(&gates, "a+ | b", &[]).recheck, Some(after(60)));
    assert_eq!(at_gates(&gates, "a+ | b", &reached(-59)).recheck, Some(after(1)));
    let open = at_gates(&gates, "a+ | b", &reached(-60));
    assert_eq!(open.brief, "b: Progressing");
    let stricter = json!([{"name": "g", "after": {"groupIndex": 0}, "check": "false"}]);
    assert_eq!(at_gates(&stricter, "a+ | b", &open.gates).brief, "b: Progressing");
}

#[test]
fn a_check_blocks_until_it_is_true_and_fails_at_its_timeout() {
    for (check, since, brief, wait_reason) in [
        ("clusters.all(it, it.feedback.errors < 5)", 0, "b: Progressing", "None"),
        ("clusters.map(it, it.feedback.errors).sum() < 3", 0, ": Progressing", "its check is false"),
        ("clusters[0].feedback.typo < 5", 0, ": Progressing", "cannot be evaluated"),
        ("false", -30, ": Failed", "gate g has timed out"),
    ] {
        let gates = json!([{"name": "g", "after": {"groupIndex": 0}, "check": check, "timeout": "30s"}]);
        let outcome = at_gates(&gates, "a+ | b", &reached(since));
        assert!(
            outcome.brief == brief && outcome.wait_reason.contains(wait_reason),
            "{check}: {}",
            outcome.wait_reason
        );
        assert_eq!(outcome.excess_failures.is_some(), since < 0);
    }
}

#[test]
fn a_gate_that_could_block_nothing_is_refused() {
    for (r#type, gate, expected) in [
        ("All", json!({"name": "g", "wait": "1m"}), "gates: need the type"),
        ("Progressive", json!({"name": "g", "wait": "1m"}), "gates: need the type"),
        ("ProgressivePerGroup", json!({"name": "g"}), "gates[0]: needs a wait"),
        ("ProgressivePerGroup", json!({"name": "g", "check": "cluster.x"}), "gates[0].check"),
    ] {
        let error = parse(json!({"type": r#type, "gates": [gate]})).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_pause_starts_nothing_and_an_unready_cluster_takes_no_slot() {
    let one = progressive(json!({"maxConcurrency": 1}));
    let step = RolloutStep::default();
    let paused = Constraints { paused: true, ..Constraints::NONE };
    let a_is_unready = Constraints { is_ready: &|name| name != "a", ..Constraints::NONE };
    for (constraints, strategy, fleet, brief, wait_reason) in [
        (paused, &all(json!({})), "a b", ": Progressing", "Some(Paused)"),
        (paused, &one, "a+ b+", ": Complete", "None"),
        (a_is_unready, &one, "a b c", "b: Progressing", "None"),
        (a_is_unready, &one, "a b+", ": Progressing", r#"Some(Unready("a"))"#),
        (a_is_unready, &per_group(json!({})), "a b+ | c", ": Progressing", r#"Some(Unready("a"))"#),
    ] {
        let outcome = constrained(constraints, strategy, fleet, &step, "1");
        assert_eq!((&*outcome.brief, &*outcome.wait_reason), (brief, wait_reason), "{fleet}");
    }
}

#[test]
fn a_rollout_finishes_after_its_soak_and_within_its_limits() {
    let lenient = json!({"maxFailures": 1, "minSuccessTime": "1m"});
    for (strategy, fleet, is_finished, exceeds_limit) in [
        (progressive(lenient.clone()), "a+ b!", true, false),
        (progressive(lenient.clone()), "a+ b*", false, false),
        (progressive(lenient.clone()), "a!", false, false),
        (progressive(lenient.clone()), "a+ b! c!", false, true),
        (all(json!({"maxFailures": 1})), "a+ b!", true, false),
        (all(json!({})), "a~ b!", false, true),
    ] {
        let outcome = resume(&strategy, fleet, &RolloutStep::default(), "1");
        assert_eq!(
            (outcome.is_finished, outcome.excess_failures.is_some()),
            (is_finished, exceeds_limit),
            "{fleet}"
        );
    }
}

#[test]
fn the_previewed_waves_are_those_that_the_planner_starts() {
    let names: Vec<_> = ('a'..='l').map(String::from).collect();
    let groups: Vec<_> = (0..4).map(|index| DecisionGroupId { index, name: "".into() }).collect();
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let selected: Vec<_> = names.iter().map(|name| (&**name, &groups[random.usize(0..4)])).collect();
        let first = json!([{"groupIndex": selected[0].1.index}]);
        let limits = json!({"maxConcurrency": random.usize(0..4), "mandatoryDecisionGroups": first});
        let (r#type, section) = if random.bool() {
            ("Progressive", "progressive")
        } else {
            ("ProgressivePerGroup", "progressivePerGroup")
        };
        let strategy = parse(json!({
            "type": r#type, section: limits,
            "gates": [{"name": "each", "check": "true"}, {"name": "once", "after": first[0], "check": "true"}],
        }))
        .unwrap();
        let mut done: Vec<_> =
            selected.iter().map(|&(name, _)| name).filter(|_| random.u8(0..4) == 0).collect();
        let step = RolloutStep::default();
        let mut recorded = Vec::new();
        for wave in waves(&strategy, &selected, |name| !done.contains(&name)).unwrap() {
            let clusters = selected.iter().map(|&(name, group)| ClusterInput {
                name,
                role: ClusterRolloutRole::Own(group),
                connectivity: Connectivity::default(),
                report: report("+", "1").filter(|_| done.contains(&name)),
            });
            let inputs = GateInputs { recorded: &recorded, approver: &|_| None, clusters: &|| json!([]) };
            let constraints = Constraints { gate_inputs: Some(inputs), ..Constraints::NONE };
            let plan = plan(constraints, "all", &strategy, clusters, &step, NOW);
            assert!(plan.clusters_to_deliver.iter().map(|(name, _)| name).eq(&wave.clusters), "seed {seed}");
            assert!(plan.gates.iter().map(|gate| &gate.name).eq(&wave.gates), "seed {seed}");
            recorded.extend(plan.gates);
            done.extend(wave.clusters);
        }
        assert_eq!(done.len(), names.len(), "seed {seed}");
    }
}
