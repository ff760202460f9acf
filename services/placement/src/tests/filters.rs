//! Candidates, predicates, taints, and specs that make no sense.

use windrose_api::cluster::{CLUSTER_SET_LABEL, SCHEDULING_DISABLED_ANNOTATION};

use super::*;

fn in_set(name: &str, cluster_set: &str) -> Value {
    cluster(&format!("{name} {CLUSTER_SET_LABEL}={cluster_set}"))
}

#[test]
fn candidates_are_the_live_members_of_the_bound_cluster_sets() {
    let mut model = InMemoryScheduler::default();
    let leaving = with(in_set("d", "east"), "metadata.deletionTimestamp", json!(at(1)));
    for cluster in [in_set("a", "east"), in_set("b", "unbound"), cluster("c edge=yes"), leaving] {
        model.put(cluster);
    }
    model.bind("east", &json!({})).unwrap();
    model.bind("edge", &set_by(&json!({"matchLabels": {"edge": "yes"}}))).unwrap();
    model.bind("nobody", &set_by(&Value::Null)).unwrap();
    for (cluster_sets, expected) in
        [(json!([]), "a c"), (json!(["edge", "unbound"]), "c"), (json!(["nobody"]), "")]
    {
        assert_eq!(model.place("app", json!({"clusterSets": cluster_sets})), expected, "{cluster_sets}");
    }
}

#[test]
fn the_first_shortfall_is_the_reason() {
    let mut model = InMemoryScheduler::default();
    let reason = |model: &mut InMemoryScheduler, spec| {
        model.place("app", spec);
        model.satisfaction("app")
    };
    let dangling =
        json!({"metadata": {"name": "gone", "namespace": NAMESPACE}, "spec": {"clusterSet": "gone"}});
    model.cache.get_mut().update_binding(seen(dangling).unwrap());
    assert_eq!(reason(&mut model, json!({})), "NoManagedClusterSetBindings");
    model.bind("east", &json!({})).unwrap();
    assert_eq!(reason(&mut model, json!({"clusterSets": ["west"]})), "NoIntersection");
    assert_eq!(reason(&mut model, json!({})), "AllManagedClusterSetsEmpty");
    model.put(in_set("a", "east"));
    assert_eq!(reason(&mut model, requiring(&cel("("))), "NotAllDecisionsScheduled");
    assert_eq!(reason(&mut model, requiring(&labelled("env", "prod"))), "NoManagedClusterMatched");
    assert_eq!(reason(&mut model, json!({"numberOfClusters": 0})), "NoManagedClusterMatched");
    assert_eq!(reason(&mut model, json!({"numberOfClusters": 2})), "NotAllDecisionsScheduled");
    assert_eq!(reason(&mut model, json!({"numberOfClusters": 1})), "AllDecisionsScheduled");
}

#[test]
fn predicates_are_alternatives_whose_parts_must_all_hold() {
    let claiming = |text, name: &str, value: &str| {
        with(cluster(text), "status.clusterClaims", json!([{"name": name, "value": value}]))
    };
    let mut model = hub([
        claiming("a env=prod", "region", "us east"),
        claiming("b env=prod", "limits", r#"{"gpus": 2}"#),
        claiming("c env=dev", "region", "us east"),
        cluster("d"),
    ]);
    model.score("b", "usage", 80, Some(-1));
    model.score("c", "usage", 10, None);
    let region = json!({"matchExpressions": [{"key": "region", "operator": "In", "values": ["us east"]}]});
    let either = [labelled("env", "dev"), cel("managedCluster.metadata.name == 'd'")];
    let gpus = "managedCluster.status.clusterClaims.exists(c, c.name == 'limits' && \
                c.value.parseJSON().gpus == 2.0)";
    for (spec, expected) in [
        (json!({"predicates": []}), "a b c d"),
        (json!({"predicates": [{}]}), "a b c d"),
        (requiring(&labelled("env", "prod")), "a b"),
        (requiring(&json!({"claimSelector": region})), "a c"),
        (requiring(&with(labelled("env", "prod"), "claimSelector", region.clone())), "a"),
        (requiring(&with(cel("managedCluster.metadata.name > 'a'"), "claimSelector", region.clone())), "c"),
        (json!({"predicates": either.map(|selector| json!({"requiredClusterSelector": selector}))}), "c d"),
        (requiring(&json!({"celSelector": {"celExpressions": ["true", "false"]}})), ""),
        // An error for one cluster, or a result that is no boolean, leaves out that cluster alone.
        (requiring(&cel("managedCluster.metadata.labels.env != 'dev'")), "a b"),
        (requiring(&cel("managedCluster.metadata.name")), ""),
        (requiring(&cel(gpus)), "b"),
        (requiring(&cel("managedCluster.scores('usage').all(s, s.name == 'free' && s.value > 50)")), "b"),
    ] {
        model.place("app", json!({"numberOfClusters": 0}));
        assert_eq!(model.place("app", spec.clone()), expected, "{spec}");
        assert_eq!(model.misconfiguration("app"), None);
    }
}

#[test]
fn a_remembered_cel_result_gives_way_to_a_new_label_or_score() {
    let mut model = hub([cluster("a env=prod"), cluster("b env=prod")]);
    model.score("a", "usage", 1, None);
    let expression =
        "managedCluster.metadata.labels.env == 'prod' && size(managedCluster.scores('usage')) == 1";
    assert_eq!(model.place("app", requiring(&cel(expression))), "a");
    model.score("b", "usage", 1, None);
    assert_eq!(model.reschedule("app"), "a b");
    model.put(cluster("a env=dev"));
    assert_eq!(model.reschedule("app"), "b");
}

#[test]
fn cel_that_costs_too_much_over_the_fleet_keeps_the_last_decisions() {
    let large = |number| with(numbered(number), "metadata.annotations.text", "x".repeat(40_000).into());
    let mut model = hub((0..120).map(large));
    model.place("app", json!({"numberOfClusters": 1}));
    let twenty = format!("{:?}", [0; 20]);
    let costly =
        format!("{twenty}.all(a, {twenty}.all(b, managedCluster.metadata.annotations.text + 'y' != ''))");
    assert_eq!(model.place("app", requiring(&cel(&costly))), "c000");
    assert!(model.misconfiguration("app").unwrap().contains("over all clusters"));
    assert_eq!(model.reschedule("app"), "c000", "cached results cost as much");
}

#[test]
fn each_predicate_has_a_budget_for_each_cluster() {
    let text = |name, size| with(cluster(name), "metadata.annotations.text", "x".repeat(size).into());
    let costly = "managedCluster.metadata.annotations.text + 'y' != ''";
    let selector = |count| json!({"celSelector": {"celExpressions": vec![costly; count]}});
    let predicate = |&count: &usize| json!({"requiredClusterSelector": selector(count)});
    for (counts, expected) in [(&[50][..], "b"), (&[50, 10], "a b")] {
        let spec = json!({"predicates": counts.iter().map(predicate).collect::<Value>()});
        assert_eq!(hub([text("a", 4_000_000), text("b", 1)]).place("app", spec), expected);
    }
}

#[test]
fn health_counts_only_through_taints() {
    let down = json!([{"type": "ManagedClusterConditionAvailable", "status": "False"}]);
    assert_eq!(hub([with(cluster("a"), "status.conditions", down)]).place("app", json!({})), "a");
}

fn tainted(name: &str, effect: &str) -> Value {
    let taint = json!({"key": "gpu", "value": "busy", "effect": effect, "timeAdded": at(0)});
    with(cluster(name), "spec.taints", json!([taint]))
}

#[test]
fn a_toleration_must_match_key_effect_and_value() {
    for (toleration, tolerates) in [
        (json!({"key": "gpu", "value": "busy"}), true),
        (json!({"key": "gpu", "value": "busy", "operator": ""}), true),
        (json!({"key": "gpu", "value": "idle"}), false),
        (json!({"key": "gpu"}), false),
        (json!({"key": "gpu", "operator": "Exists"}), true),
        (json!({"key": "disk", "operator": "Exists"}), false),
        (json!({"operator": "Exists"}), true),
        (json!({"operator": "Exists", "effect": "NoSelect"}), true),
        (json!({"operator": "Exists", "effect": "NoSelectIfNew"}), false),
        (json!({"operator": "Exists", "tolerationSeconds": 0}), false),
        (json!({"operator": "Exists", "tolerationSeconds": i64::MIN}), false),
        (json!({"operator": "Exists", "tolerationSeconds": i64::MAX}), true),
    ] {
        let selected = hub([tainted("a", "NoSelect")]).place("app", json!({"tolerations": [toleration]}));
        assert_eq!(selected == "a", tolerates, "{toleration}");
    }
}

#[test]
fn every_taint_must_be_tolerated() {
    let taints = ["gpu", "disk"].map(|key| json!({"key": key, "effect": "NoSelect"}));
    let mut model = hub([with(cluster("a"), "spec.taints", json!(taints))]);
    assert_eq!(model.place("app", json!({"tolerations": [{"key": "gpu"}]})), "");
    assert_eq!(model.place("app", json!({"tolerations": [{"key": "gpu"}, {"key": "disk"}]})), "a");
}

#[test]
fn the_effect_decides_who_is_kept_out() {
    let mut model = hub(["a", "b", "c"].map(cluster));
    model.place("old", json!({}));
    for (name, effect) in [("a", "NoSelect"), ("b", "NoSelectIfNew"), ("c", "PreferNoSelect")] {
        model.put(tainted(name, effect));
    }
    assert_eq!(model.reschedule("old"), "b c");
    assert_eq!(model.place("new", json!({})), "c");
}

#[test]
fn the_longest_toleration_runs_out_on_time() {
    let mut model = hub([tainted("a", "NoSelect"), with(tainted("b", "NoSelect"), "spec.taints", json!([]))]);
    let tolerations = [10, 300].map(|seconds| json!({"operator": "Exists", "tolerationSeconds": seconds}));
    assert_eq!(model.place("app", json!({"tolerations": tolerations})), "a b");
    assert_eq!(model.decide("app").unwrap().recheck, at(300));
    model.now = at(299);
    assert_eq!(model.reschedule("app"), "a b");
    model.now = at(300);
    assert_eq!(model.reschedule("app"), "b");
    assert_eq!(model.decide("app").unwrap().recheck, Timestamp::MAX);
}

#[test]
fn a_misconfigured_placement_names_the_field_and_keeps_its_decisions() {
    let senseless = json!({"matchExpressions": [{"key": "env", "operator": "in", "values": ["prod"]}]});
    let tolerating = |toleration| json!({"tolerations": [toleration]});
    let ranking = |configuration| json!({"prioritizerPolicy": {"configurations": [configuration]}});
    let grouping = |strategy| json!({"decisionStrategy": {"groupStrategy": strategy}});
    let group = json!({"groupName": "canary", "groupClusterSelector": {"labelSelector": senseless}});
    for (spec, expected) in [
        (
            requiring(&json!({"labelSelector": senseless})),
            "Predicate:spec.predicates[0].requiredClusterSelector.label",
        ),
        (requiring(&json!({"claimSelector": senseless})), "claimSelector: env: \"in\" is not In"),
        (requiring(&cel("cluster.x")), "celExpressions[0]: invalid expression"),
        (requiring(&cel("hasConditions(managedCluster.status)")), "invalid expression"),
        (tolerating(json!({"value": "x"})), "TaintToleration:spec.tolerations[0].operator: must be Exists"),
        (tolerating(json!({"operator": "Exists", "value": "x"})), "tolerations[0].value: must be empty"),
        (tolerating(json!({"key": "a", "operator": "exists"})), "operator: must be Equal or Exists"),
        (json!({"prioritizerPolicy": {"mode": "exact"}}), "Prioritizer:spec.prioritizerPolicy.mode"),
        (ranking(built_in("Fastest", 1)), "builtIn: \"Fastest\" is not one of Balance, Steady"),
        (ranking(built_in("Spread", 1)), "Spread needs a spreadPolicy"),
        (ranking(json!({"scoreCoordinate": {"type": "AddOn"}})), "scoreCoordinate.addOn: is required"),
        (ranking(json!({"weight": 1})), "missing field `scoreCoordinate`"),
        (
            grouping(json!({"decisionGroups": [group]})),
            "decisionGroups[0].groupClusterSelector.labelSelector",
        ),
        (grouping(json!({"clustersPerDecisionGroup": "half"})), "must be a count or a percentage"),
        (grouping(json!({"clustersPerDecisionGroup": "0"})), "must be a count or a percentage"),
        (json!({"predicates": vec![json!({}); 1001]}), "spec.predicates: must have at most 1000 items"),
        (json!({"tolerations": vec![json!({"key": "a"}); 1001]}), "spec.tolerations: must have at most"),
        (
            json!({"prioritizerPolicy": {"configurations": vec![built_in("Steady", 1); 1001]}}),
            "configurations: must have at most",
        ),
        (grouping(json!({"decisionGroups": vec![&group; 1001]})), "decisionGroups: must have at most"),
        (json!({"numberOfClusters": -1}), "spec.numberOfClusters: must not be negative"),
        (json!({"scoreRateLimit": "99999999999999999999h"}), "spec.scoreRateLimit"),
    ] {
        let mut model = hub(["a", "b"].map(cluster));
        model.place("app", json!({}));
        let before = model.status("app");
        assert_eq!(model.place("app", spec), "a b");
        let message = model.misconfiguration("app").unwrap();
        let conditions = before.conditions.clone();
        assert!(message.contains(expected), "{message}");
        assert_eq!(PlacementStatus { conditions, ..model.status("app") }, before);
    }
}

#[test]
fn a_broken_cluster_set_blocks_only_the_placements_that_use_it() {
    let mut model = InMemoryScheduler::default();
    model.put(in_set("a", "east"));
    model.put(cluster("b edge=yes"));
    model.bind("east", &json!({})).unwrap();
    model.bind("edge", &set_by(&json!({"matchLabels": {"edge": "yes"}}))).unwrap();
    model.place("both", json!({}));
    model.bind("edge", &set_by(&json!({"matchExpressions": [{"key": "edge", "operator": "Is"}]}))).unwrap();
    assert_eq!(model.reschedule("both"), "a b");
    assert!(model.misconfiguration("both").unwrap().starts_with("ClusterSet:ManagedClusterSet edge:"));
    assert_eq!(model.place("east", json!({"clusterSets": ["east"]})), "a");
}

#[test]
fn a_cluster_that_cannot_be_read_is_neither_dropped_nor_added() {
    let mut model = hub([cluster("a env=prod")]);
    let garble = |model: &mut InMemoryScheduler| {
        model.cache.get_mut().update_cluster(WatchEvent::Unreadable(Key::new("", "a"), String::new()));
    };
    let spec = requiring(&labelled("env", "prod"));
    model.place("old", spec.clone());
    garble(&mut model);
    assert_eq!(model.reschedule("old"), "a");
    // After a restart, nothing is known of it.
    model.remove("a");
    garble(&mut model);
    assert_eq!((model.reschedule("old"), model.place("new", spec)), ("a".to_owned(), String::new()));
    assert_eq!(model.remove("a"), "new old");
    assert_eq!(model.reschedule("old"), "");
}

#[test]
fn a_placement_that_is_deleted_or_handed_over_is_left_alone() {
    for (field, value, is_left) in [
        ("deletionTimestamp", json!(at(1)), true),
        ("annotations", json!({SCHEDULING_DISABLED_ANNOTATION: "true"}), true),
        ("annotations", json!({SCHEDULING_DISABLED_ANNOTATION: "false"}), false),
    ] {
        let mut model = hub([]);
        model.put_placement("app", json!({})).unwrap();
        model.edit_placement("app", |placement| placement["metadata"][field] = value).unwrap();
        assert_eq!(model.cache.lock().next_start(&Key::new(NAMESPACE, "app"), at(0)).is_none(), is_left);
    }
}
