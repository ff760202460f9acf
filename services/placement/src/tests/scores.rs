//! Prioritizers, and the scores that the decisions record.

use super::*;

fn exactly(configurations: &[Value]) -> Value {
    json!({"prioritizerPolicy": {"mode": "Exact", "configurations": configurations}})
}

fn by_score(spec: Value) -> Value {
    with(spec, "sortBy", "Score".into())
}

fn taking(count: usize, spec: Value) -> Value {
    with(spec, "numberOfClusters", count.into())
}

#[test]
fn names_break_ties_and_steady_keeps_what_was_chosen() {
    let mut model = hub(["c", "b", "d"].map(cluster));
    assert_eq!(model.place("app", taking(2, json!({}))), "b c");
    model.put(cluster("a"));
    assert_eq!(model.reschedule("app"), "b c");
    let unsteady =
        json!({"prioritizerPolicy": {"configurations": [built_in("Steady", 0), built_in("Balance", 0)]}});
    assert_eq!(model.place("app", taking(2, unsteady)), "a b");
    assert_eq!(model.place("app", taking(2, exactly(&[built_in("Steady", -1)]))), "c d");
}

#[test]
fn balance_counts_the_decisions_of_other_placements() {
    let mut model = hub(["a", "b", "c", "d"].map(cluster));
    for count in 1..=3 {
        model.place(&format!("other-{count}"), taking(count, exactly(&[])));
    }
    model.place("app", by_score(exactly(&[built_in("Balance", 1)])));
    assert_eq!(model.recorded("app"), "d:100 c:32 b:-32 a:-100");
    assert_eq!(model.plan("app").unwrap(), 0, "its own decisions do not count");
}

#[test]
fn balance_counts_decisions_that_are_not_written_yet_and_forgets_deleted_ones() {
    let mut model = hub(["a", "b", "c"].map(cluster));
    for name in ["first", "second"] {
        model.put_placement(name, taking(1, json!({}))).unwrap();
        model.plan(name).unwrap();
    }
    assert_eq!(model.place("third", taking(1, json!({}))), "c");
    model.cache.get_mut().update_placement(WatchEvent::Gone(Key::new(NAMESPACE, "second")), model.now);
    assert_eq!(model.place("fourth", taking(1, json!({}))), "b");
}

#[test]
fn balance_counts_the_decisions_of_another_scheduler_in_any_namespace() {
    let mut model = hub(["a", "b"].map(cluster));
    let status = json!({"decisions": [{"clusterName": "a", "reason": ""}]});
    let decision = json!({"metadata": {"name": "x-decision-1", "namespace": "elsewhere"}, "status": status});
    model.cache.get_mut().update_decision(seen(decision).unwrap(), model.now);
    assert_eq!(model.place("app", taking(1, json!({}))), "b");
}

#[test]
fn resources_are_scaled_over_the_clusters_that_passed() {
    let no_capacity = with(cluster("d"), "status.allocatable.cpu", "500".into());
    let sized = [("a", "1"), ("b", "2000m"), ("c", "4"), ("e skip=yes", "900")];
    let mut model =
        hub(sized.map(|(name, cpu)| with_cpu(cluster(name), cpu)).into_iter().chain([no_capacity]));
    let unskipped =
        json!({"labelSelector": {"matchExpressions": [{"key": "skip", "operator": "DoesNotExist"}]}});
    let spec = |weight| {
        let predicates = requiring(&unskipped)["predicates"].take();
        by_score(with(exactly(&[built_in("ResourceAllocatableCPU", weight)]), "predicates", predicates))
    };
    model.place("app", spec(1));
    assert_eq!(model.recorded("app"), "c:100 d:0 b:-33 a:-100");
    model.place("app", spec(-2));
    assert_eq!(model.recorded("app"), "a:200 b:66 d:0 c:-200");
}

#[test]
fn equal_resources_all_score_100() {
    let sized = |(name, memory)| {
        with(
            cluster(name),
            "status",
            json!({"allocatable": {"memory": memory}, "capacity": {"memory": "9Gi"}}),
        )
    };
    let mut model = hub([("a", "1Gi"), ("b", "1024Mi")].map(sized));
    model.place("app", by_score(exactly(&[built_in("ResourceAllocatableMemory", 1)])));
    assert_eq!(model.recorded("app"), "a:100 b:100");
}

#[test]
fn the_total_adds_the_defaults_unless_the_mode_is_exact() {
    let mut model = hub([with_cpu(cluster("a"), "1")]);
    let cpu = |weight| built_in("ResourceAllocatableCPU", weight);
    for (mode, configurations, expected) in [
        ("Additive", json!([]), "a:200"),
        ("", json!([cpu(3)]), "a:500"),
        ("Additive", json!([built_in("Balance", 4), built_in("Unknown", 0)]), "a:500"),
        ("Exact", json!([cpu(3), cpu(2)]), "a:200"),
        ("Exact", json!([{"scoreCoordinate": {"builtIn": "Balance"}}]), "a:100"),
        ("Exact", json!([]), "a:null"),
    ] {
        model.place(
            "app",
            by_score(json!({"prioritizerPolicy": {"mode": mode, "configurations": configurations}})),
        );
        assert_eq!(model.recorded("app"), expected, "{mode} {configurations}");
    }
}

#[test]
fn an_add_on_score_counts_until_it_expires() {
    let mut model = hub(["a", "b", "c"].map(cluster));
    model.score("a", "usage", -5, None);
    model.score("b", "other", 100, None);
    model.score("c", "usage", 90, Some(60));
    assert_eq!(model.place("app", taking(1, by_score(by_usage()))), "c");
    assert_eq!(model.decide("app").unwrap().recheck, at(60));
    model.now = at(60);
    model.reschedule("app");
    assert_eq!(
        (model.recorded("app").as_str(), model.satisfaction("app").as_str()),
        ("b:0", "AllDecisionsScheduled")
    );
    assert_eq!(model.decide("app").unwrap().recheck, Timestamp::MAX);
}

#[test]
fn scores_alone_are_rewritten_no_faster_than_the_limit() {
    let mut model = hub(["a", "b"].map(cluster));
    model.score("b", "usage", 10, None);
    model
        .put_placement(
            "app",
            with(with(by_usage(), "sortBy", "Score".into()), "scoreRateLimit", "30s".into()),
        )
        .unwrap();
    assert_eq!(model.decide("app").unwrap().score_update_note.as_deref(), Some("b:10 a:0"));
    let mut reconcile = |second, change: &dyn Fn(&mut InMemoryScheduler) -> String| {
        change(&mut model);
        model.now = at(second);
        model.reschedule("app");
        let updated = model.status("app").last_score_update_time.unwrap().0.as_second();
        (model.recorded("app"), updated, model.decide("app").unwrap().recheck)
    };
    let wait = |_: &mut InMemoryScheduler| String::new();
    assert_eq!(reconcile(0, &wait), ("b:10 a:0".to_owned(), 0, Timestamp::MAX));
    assert_eq!(
        reconcile(5, &|model| model.score("a", "usage", 20, None)),
        ("b:10 a:0".to_owned(), 0, at(30))
    );
    assert_eq!(reconcile(30, &wait), ("a:20 b:10".to_owned(), 30, Timestamp::MAX));
    assert_eq!(
        reconcile(31, &|model| model.score("a", "usage", 0, None)),
        ("a:20 b:10".to_owned(), 30, at(60))
    );
    assert_eq!(
        reconcile(32, &|model| model.put(cluster("c"))),
        ("b:10 a:0 c:0".to_owned(), 32, Timestamp::MAX)
    );
    assert_eq!(reconcile(900, &wait), ("b:10 a:0 c:0".to_owned(), 32, Timestamp::MAX));
}

#[test]
fn the_note_of_scores_is_cut_between_clusters() {
    let mut model = hub((0..300).map(numbered));
    model.put_placement("app", json!({})).unwrap();
    let note = model.decide("app").unwrap().score_update_note.unwrap();
    assert!(note.starts_with("c000:200 c001:200") && note.ends_with("c110:200"), "{note}");
}

#[test]
fn scores_are_recorded_only_to_sort_by_and_those_of_an_earlier_version_go_at_once() {
    let mut model = hub([cluster("a")]);
    model.place("app", by_usage());
    assert_eq!(
        (model.recorded("app").as_str(), model.status("app").last_score_update_time),
        ("a:null", None)
    );
    model.score("a", "usage", 5, None);
    assert_eq!(model.schedule("app").unwrap(), 0);

    model.place("app", by_score(by_usage()));
    assert_eq!(model.recorded("app"), "a:5");
    model.place("app", by_usage());
    assert_eq!(model.recorded("app"), "a:null");
}
