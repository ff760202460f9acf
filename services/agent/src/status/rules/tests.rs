use serde_json::json;

use super::*;

fn rules(rule: Value) -> ConditionRules {
    ConditionRules::of(Value::Array(vec![rule]))
}

fn evaluate(kind: &str, rule: Value, status: &Value) -> Option<Condition> {
    rules(rule).evaluate(&Kind::named(kind), &json!({"status": status})).pop()
}

#[test]
fn expressions_must_all_hold() {
    let runaway = "object.status.list.all(a, object.status.list.all(b, object.status.list.all(c, true)))";
    let status = json!({"n": 1, "list": vec![0; 1000], "conditions": [{}]});
    for (expressions, holds, reason) in [
        (vec!["object.status.n == 1", "hasConditions(object.status)"], true, "Evaluated"),
        (
            vec!["quantity('1Gi').isGreaterThan(quantity('1Mi')) && object.?spec.orValue(true)"],
            true,
            "Evaluated",
        ),
        (vec!["true", "false", "not even CEL"], false, "Evaluated"),
        (vec!["'a'.matches('^b[a-z]+$')"; 3000], false, "ExpressionError"),
        (vec!["not even CEL"], false, "ExpressionError"),
        (vec!["object.spec.missing"], false, "ExpressionError"),
        (vec!["object.status.n"], false, "ExpressionError"),
        (vec![runaway], false, "ExpressionError"),
    ] {
        let rule = json!({"type": "CEL", "condition": "Up", "celExpressions": expressions});
        let found = evaluate("v1 Pod", rule, &status).unwrap();
        assert_eq!(
            (found.is_true(), found.reason),
            (holds, format!("ConditionRule{reason}")),
            "{expressions:?}"
        );
    }
}

#[test]
fn the_rules_of_a_manifest_share_one_budget() {
    let costly = json!({"type": "CEL", "condition": "Up", "celExpressions": ["object.text + 'y' != ''"]});
    let rules = ConditionRules::of(json!(vec![costly; 50]));
    let found = rules.evaluate(&Kind::named("v1 Pod"), &json!({"text": "x".repeat(4_000_000)}));
    assert_eq!(
        [&found[9].reason, &found[49].reason],
        ["ConditionRuleEvaluated", "ConditionRuleExpressionError"]
    );
}

#[test]
fn the_message_is_the_first_that_is_not_empty() {
    for (test, expression, message, expected) in [
        ("true", "result ? object.status.word : ''", "fixed", "computed"),
        ("false", "result ? object.status.word : ''", "fixed", "fixed"),
        ("true", "", "", "Manifest is Up"),
        ("false", "", "", "Manifest is not Up"),
        ("true", "1", "", "messageExpression: the result is of type int, not string"),
    ] {
        let rule = json!({"type": "CEL", "condition": "Up", "celExpressions": [test],
                          "messageExpression": expression, "message": message});
        assert_eq!(evaluate("v1 Pod", rule, &json!({"word": "computed"})).unwrap().message, expected);
    }
}

#[test]
fn only_the_completion_of_jobs_and_pods_is_well_known() {
    let says = |name| json!({"conditions": [{"type": name, "status": "True"}]});
    for (kind, condition, status, expected) in [
        ("batch/v1 Job", "Complete", json!({}), Some(false)),
        ("batch/v1 Job", "Complete", says("Complete"), Some(true)),
        ("batch/v1 Job", "Complete", says("Failed"), Some(true)),
        ("v1 Pod", "Complete", json!({"phase": "Running"}), Some(false)),
        ("v1 Pod", "Complete", json!({"phase": "Succeeded"}), Some(true)),
        ("v1 Pod", "Complete", json!({"phase": "Failed"}), Some(true)),
        ("v1 Pod", "Ready", says("Ready"), None),
        ("apps/v1 Deployment", "Complete", says("Complete"), None),
    ] {
        let found = evaluate(kind, json!({"type": "WellKnownConditions", "condition": condition}), &status);
        assert_eq!(found.map(|condition| condition.is_true()), expected, "{kind} {status}");
    }
}

#[test]
fn a_type_that_the_hub_would_refuse_is_a_defect() {
    for (name, usable) in
        [("Up", true), ("a.io/Up", true), ("Not Up", false), ("Up-", false), ("Applied", false)]
    {
        assert_eq!(
            rules(json!({"type": "CEL", "condition": name})).validation_error().is_none(),
            usable,
            "{name}"
        );
    }
}
