use serde_json::{Value, json};

use super::Deletion;
use crate::pointer::Pointer;
use crate::testing::{cases, mutations, object, on_small_stack};
use crate::{Error, Limit, Result};

const TABLE: &str = include_str!("../../testdata/jq.txt");

/// Also checks that a failure leaves the object as it was.
fn without(source: &str) -> Result<Value> {
    let deletion = Deletion::compile(source)?;
    let mut changed = object();
    let outcome = deletion.remove(&mut changed);
    assert!(outcome.is_ok() || changed == object(), "{source}");
    outcome.map(|()| changed)
}

#[test]
fn deletes_what_jq_deletes() {
    for (source, removed) in cases(TABLE) {
        let mut expected = object();
        for pointer in removed.rsplit(' ').filter(|word| word.starts_with('/')) {
            Pointer::compile(pointer).unwrap().remove(&mut expected);
        }
        match without(source) {
            Ok(actual) => assert!(removed != "error" && actual == expected, "{source} left {actual}"),
            Err(error) => assert_eq!(removed, "error", "{source}: {error}"),
        }
    }
}

#[test]
fn deletes_from_collections_of_any_size() {
    let mut object: Value = (0..500).map(|n| (format!("k{n}"), json!([n, n + 1, n + 2]))).collect();
    Deletion::compile(".[] | select(.[0] % 2 == 0), .[1]").unwrap().remove(&mut object).unwrap();
    assert_eq!(object, (1..500).step_by(2).map(|n| (format!("k{n}"), json!([n, n + 2]))).collect::<Value>());
}

#[test]
fn a_definitions_variables_shadow_none_of_the_users() {
    let changed = without(r#"{Widget: 1} as $x | .kind | select(in($x))"#).unwrap();
    assert_eq!(changed.get("kind"), None);
    assert!(without("select(. as $x | last(1, 2) == 2) | .kind").unwrap().get("kind").is_none());
}

#[test]
fn errors_say_what_and_where() {
    for (source, message) in [
        (".spec | ", "invalid expression: expected term at column 9"),
        (".spec[0", "invalid expression: expected closing bracket at column 8"),
        (".spec | selct(.a)", r#"invalid expression: unknown or unsupported function "selct/1""#),
        (".spec.missing[]", "evaluation failed: cannot iterate over null"),
        (".kind.below", r#"evaluation failed: cannot index string with "below""#),
        (".spec.replicas + 1", "the result is of type number, not path"),
        (".", "the result is of type null, not object"),
    ] {
        assert_eq!(without(source).unwrap_err().to_string(), message);
    }
}

#[test]
fn nothing_reaches_outside_the_object_or_loops_on_its_own() {
    let outside =
        ["env", "$ENV", "input", "inputs", "halt", "halt_error", "now", "debug", "stderr", "$__loc__"];
    let loops = ["def f: f; f", "repeat(.)", "until(false; .)", "while(true; .)", "reduce .[] as $x (.; .)"];
    let other = [r#"import "a" as a; ."#, ".a = 1", ".a |= 1", "label $l | .", ". as [$a] | .", "@sh", "f"];
    for source in outside.iter().chain(&loops).chain(&other) {
        assert!(matches!(Deletion::compile(source), Err(Error::Compile(_))), "{source}");
    }
}

#[test]
fn runaways_reach_a_limit_that_cannot_be_caught() {
    on_small_stack(|| {
        for source in [
            "recurse(.)".into(),
            "recurse(., .)".into(),
            ".[range(1e18)]".into(),
            "range(1000) as $a | range(1000) as $b | range(1000) | empty".into(),
            r#""a" * 1e15"#.into(),
            r#""a" | recurse(. + .)"#.into(),
            "[1] | recurse(. + .)".into(),
            "1 | recurse([.])".into(),
            "1 | recurse({a: .})".into(),
            "1 | recurse([., .] | tojson)".into(),
            r#""a" * 100000 | . as $a | split("") | join($a)"#.into(),
            r#""a" * 1000000 | test("(a|b){1000}c")"#.into(),
            r#""a" | test("(a{1000}){1000}" + "")"#.into(),
            "[range(9000)] | . - .".into(),
            "[range(9000)] | contains(.)".into(),
            format!(".{}", " | [., .]".repeat(60)),
            format!(".{}", " | (., .)".repeat(60)),
            format!("{{{}}}", "a: (1, 2), ".repeat(100)),
        ] {
            let outcome = without(&format!("try ({source}) catch empty"));
            assert!(matches!(outcome, Err(Error::Limit(_))), "{source}: {outcome:?}");
        }
        assert_eq!(without("1 | recurse([.])"), Err(Limit::Depth.into()));
    });
}

#[test]
fn nesting_works_up_to_a_limit_and_is_refused_past_it() {
    on_small_stack(|| {
        for (open, close) in [
            ("[", "]"),
            ("{a:", "}"),
            (".[", "]"),
            ("-", ""),
            ("", ".a"),
            ("", "+1"),
            (".|", ""),
            ("try ", ""),
            (". as $a|", ""),
            ("true and(", ")"),
            ("select(", ")"),
            ("any(", ")"),
            ("IN(", ")"),
            ("first(", ")"),
            ("if ", " then 1 end"),
            ("\"\\(", ")\""),
        ] {
            let nested = |depth| format!("{}(.a){}", open.repeat(depth), close.repeat(depth));
            let refused = (1..=101).find(|&depth| matches!(without(&nested(depth)), Err(Error::Compile(_))));
            assert!(refused.is_some_and(|depth| depth > 8), "{open}{close}: {refused:?}");
            assert!(Deletion::compile(&nested(4090 / (open.len() + close.len()))).is_err());
            assert!(open.is_empty() || Deletion::compile(&open.repeat(4096 / open.len())).is_err());
        }
        assert!(Deletion::compile(&"(".repeat(4096)).is_err());
        assert!(without(&format!("{}.a{}", "(".repeat(2047), ")".repeat(2047))).is_ok());
        assert!(without(&format!(".a{}", ",.a".repeat(1300))).is_ok());
        assert!(Deletion::compile(&format!(".a{}", ",.a".repeat(1400))).is_err());
    });
}

#[test]
fn the_deepest_expression_has_stack_for_the_deepest_value_and_pattern() {
    on_small_stack(|| {
        let value = r#"("[" * 127 + "]" * 127 | fromjson | [., .] | sort | contains(.), tojson)"#;
        let pattern = r#"("a" | test("(" * 15 + "a" + ")*" * 15))"#;
        for core in [value, pattern] {
            for (open, close) in [("true and(", ")"), (".[", "]?"), ("[", "]"), ("-", ""), ("\"\\(", ")\"")] {
                let nested = |depth| format!("{}{core}{}", open.repeat(depth), close.repeat(depth));
                let deepest = (1..=100).rev().map(nested).find(|source| Deletion::compile(source).is_ok());
                let outcome = without(&deepest.unwrap());
                assert!(!matches!(outcome, Err(Error::Compile(_))), "{open}{close}");
            }
        }
    });
}

#[test]
fn damaged_expressions_never_panic() {
    let usable = mutations(TABLE, 10_000).filter(|source| without(source).is_ok()).count();
    assert!(usable > 500, "only {usable} reached the evaluator");
}
