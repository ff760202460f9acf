//! CEL that compiles, and fails when it runs.

use super::*;

const GOLD: &str = "managedCluster.metadata.labels.tier == 'gold'";
const TYPO: &str = "managedCluster.metadata.lables.env == 'prod'";

fn either(first: &Value, second: &Value) -> Value {
    json!({"predicates": [{"requiredClusterSelector": first}, {"requiredClusterSelector": second}]})
}

#[test]
fn a_misspelt_field_keeps_the_decisions() {
    let after_a_test = format!("managedCluster.metadata.labels.env == 'prod' && {TYPO}");
    for (spec, field) in [
        (requiring(&cel(TYPO)), "predicates[0].requiredClusterSelector.celSelector.celExpressions[0]"),
        (requiring(&cel("managedCluster.metadata.name")), "celExpressions[0]"),
        (requiring(&cel("size(managedCluster.scores('absent')) > 0")), "celExpressions[0]"),
        (requiring(&json!({"celSelector": {"celExpressions": ["true", TYPO]}})), "celExpressions[1]"),
        // It is false for c, and so does not fail everywhere.
        (requiring(&cel(&after_a_test)), "celExpressions[0]: is true for no cluster, and on a:"),
        // It is tried on c alone.
        (requiring(&with(cel(TYPO), "labelSelector.matchLabels.env", "dev".into())), "and on c:"),
        (either(&labelled("env", "dev"), &cel(TYPO)), "predicates[1]"),
    ] {
        let mut model = hub(["a env=prod", "b env=prod", "c env=dev"].map(cluster));
        model.place("app", requiring(&labelled("env", "prod")));
        assert_eq!(model.place("app", spec.clone()), "a b", "{spec}");
        assert_eq!(model.reschedule("app"), "a b", "{spec}");
        let message = model.misconfiguration("app").unwrap();
        assert!(message.contains(field), "{message}");
    }
}

#[test]
fn the_last_cluster_to_lose_a_label_stays_while_the_expression_fails() {
    let guarded = || requiring(&cel("managedCluster.metadata.labels.?tier.orValue('') == 'gold'"));
    type Edit<'a> = &'a dyn Fn(&mut InMemoryScheduler) -> String;
    let endings: [(Edit<'_>, &str); 4] = [
        (&|model| model.put(cluster("a tier=gold")), "a"),
        (&|model| model.put(cluster("b tier=none")), ""),
        (&|model| model.remove("b"), ""),
        (&|model| model.put_placement("app", guarded()).map(|()| "app".to_owned()).unwrap(), ""),
    ];
    for (index, (end, expected)) in endings.into_iter().enumerate() {
        let mut model = hub(["a tier=gold", "b tier=gold", "c"].map(cluster));
        assert_eq!(model.place("app", requiring(&cel(GOLD))), "a b");
        model.put(cluster("a"));
        assert_eq!((model.reschedule("app").as_str(), model.misconfiguration("app")), ("b", None));
        model.put(cluster("b"));
        assert_eq!(model.reschedule("app"), "b");
        assert!(model.misconfiguration("app").unwrap().contains("on b: evaluation failed"));
        assert_eq!(end(&mut model), "app", "case {index}");
        assert_eq!(
            (model.reschedule("app").as_str(), model.misconfiguration("app")),
            (expected, None),
            "{index}"
        );
    }
}

#[test]
fn an_expression_that_drops_nobody_or_holds_somewhere_is_no_misconfiguration() {
    let mut model = hub(["a env=prod", "b env=prod"].map(cluster));
    model.place("app", either(&labelled("env", "prod"), &cel(GOLD)));
    assert_eq!((model.reschedule("app").as_str(), model.misconfiguration("app")), ("a b", None));
    // It counts as true for a, although the first alternative admits a.
    model.put(cluster("a env=prod tier=gold"));
    model.put(cluster("b"));
    assert_eq!((model.reschedule("app").as_str(), model.misconfiguration("app")), ("a", None));
}

#[test]
fn too_many_regular_expressions_misconfigure_a_placement_and_change_nothing() {
    let mut model = hub([cluster("a")]);
    assert_eq!(model.place("app", json!({})), "a");
    let predicate = json!({"requiredClusterSelector": cel("managedCluster.metadata.name.matches('^b')")});
    assert_eq!(model.place("app", json!({"predicates": vec![predicate; 1000]})), "a");
    assert!(model.misconfiguration("app").unwrap().contains("together are too large"));
}
