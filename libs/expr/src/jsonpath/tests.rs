use serde_json::{Value, json};

use super::{Path, RemovalPath};
use crate::testing::{check_table, mutations, object, on_small_stack};
use crate::{Error, Limit, Result};

const TABLE: &str = include_str!("../../testdata/jsonpath.txt");

fn find(path: &str, object: &Value) -> Result<Value> {
    Ok(Path::compile(path)?.find(object)?.into_iter().cloned().collect())
}

fn without(path: &str) -> Value {
    let mut object = object();
    RemovalPath::compile(path).unwrap().remove(&mut object).unwrap();
    object
}

#[test]
fn finds_what_kubectl_finds_with_or_without_braces() {
    let outcome = |path: &str| find(path, &object()).map_or("error".into(), |found| found.to_string());
    check_table(TABLE, outcome);
    check_table(TABLE, |path| outcome(&format!("{{{path}}}")));
}

#[test]
fn finds_what_was_meant_where_kubectl_fails() {
    let object =
        json!({"a.b": 1, "a": {"b": 2}, "lists": [[], [1]], "items": [{"n": 1}, {"n": null}], "null": null});
    for (path, expected) in [
        ("['a.b']", json!([1])),
        (r#"["a"].b"#, json!([2])),
        (".lists[*][*]", json!([1])),
        (".items[?(@.n>0.5)].n", json!([1])),
        (".null[?(@.n)]", json!([])),
    ] {
        assert_eq!(find(path, &object), Ok(expected), "{path}");
    }
}

#[test]
fn errors_say_what_and_where() {
    for (path, message) in [
        ("status.phase", "invalid expression: a path starts with a dot, as in .status.phase, at column 1"),
        (".spec.ports[0", r#"invalid expression: expected "]" at column 14"#),
        ("{.kind}{.kind}", r#"invalid expression: unexpected "}" at column 6"#),
        (".spec.ports[4]", "evaluation failed: index out of range in an array of 4"),
    ] {
        assert_eq!(find(path, &object()).unwrap_err().to_string(), message);
    }
}

#[test]
fn removes_the_last_key_from_every_match() {
    assert_eq!(without(".spec.replicas")["spec"].get("replicas"), None);
    assert_eq!(find("..image", &without(".spec.containers[*].image")), Ok(json!([])));
    assert_eq!(
        find("..image", &without(r#"{.spec.containers[?(@.name=="app")].image}"#)),
        Ok(json!(["proxy:2"]))
    );
    assert_eq!(find("..name", &without("..name")), Ok(json!([])));
    for path in [r".metadata.labels.app\.kubernetes\.io/name", ".metadata.labels['app.kubernetes.io/name']"] {
        assert_eq!(without(path)["metadata"]["labels"], json!({"cost-center": "7", "env": "prod"}));
    }
}

#[test]
fn the_last_segment_of_a_removal_is_a_literal_key() {
    for path in [".spec.missing.x", ".spec.ports[0]", ".spec.*", ".spec.containers[*]"] {
        assert_eq!(without(path), object(), "{path}");
    }
    let mut object = json!({"data": {"a@b c": 1, "*": 2, "d": 3}});
    for path in [".data.a@b c", ".data.*"] {
        RemovalPath::compile(path).unwrap().remove(&mut object).unwrap();
    }
    assert_eq!(object, json!({"data": {"d": 3}}));
}

#[test]
fn a_failed_removal_changes_nothing() {
    let mut changed = object();
    let outcome = RemovalPath::compile(".spec.containers[0,5].name").unwrap().remove(&mut changed);
    assert!(matches!(outcome, Err(Error::Runtime(_))));
    assert_eq!(changed, object());
    for path in ["", "spec.replicas", ".spec[.x"] {
        assert!(matches!(RemovalPath::compile(path), Err(Error::Compile(_))), "{path}");
    }
}

#[test]
fn runaways_end_in_an_error() {
    on_small_stack(|| {
        let deep = (0..120).fold(json!(1), |inner, _| json!([inner]));
        for path in ["[0,0,0,0]".repeat(100), "..[0]".repeat(100)] {
            assert_eq!(find(&path, &deep), Err(Limit::Cost.into()));
        }
        for path in [".a".repeat(3000), "[?(@".repeat(1000)] {
            assert!(matches!(Path::compile(&path), Err(Error::Compile(_))));
        }
    });
}

#[test]
fn matches_cannot_add_up_to_more_than_the_cost_limit() {
    let text = "a".repeat(1 << 20);
    for large in [json!(text), json!({text: 1}), json!(vec![0; 100_000])] {
        let object = json!([[[large]]]);
        assert_eq!(find("[0][0][0]", &object), Ok(json!([large])));
        assert_eq!(find(&"[0,0,0,0]".repeat(3), &object), Err(Limit::Cost.into()));
    }
}

#[test]
fn damaged_paths_never_panic() {
    let original = object();
    let mut usable = 0;
    for path in mutations(TABLE, 20_000) {
        usable += usize::from(find(&path, &original).is_ok());
        let mut changed = original.clone();
        if RemovalPath::compile(&path).and_then(|removal| removal.remove(&mut changed)).is_err() {
            assert_eq!(changed, original, "{path}");
        }
    }
    assert!(usable > 1000, "only {usable} reached the evaluator");
}
