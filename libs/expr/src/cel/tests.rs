use serde_json::json;

use super::{Compiler, CostBudget, Dialect, InputObject, Program, Variables};
use crate::testing::{check_table, mutations, object, on_small_stack};
use crate::{Error, Limit, Result};

const TABLE: &str = include_str!("../../testdata/cel.txt");

fn holds(source: &str) -> Result<bool> {
    let program = Program::compile(Dialect::Manifest, source)?;
    program.eval_bool(&Variables::manifest(&InputObject::new(&object())), &mut CostBudget::default())
}

/// A predicate with `x` bound to `start` after `step` was applied to it `times` times.
fn repeated(start: &str, step: &str, times: usize, then: &str) -> String {
    format!("[{start}]{}.all(x, {then})", format!(".map(x, {step})").repeat(times))
}

#[test]
fn agrees_with_kubernetes() {
    check_table(TABLE, |source| match holds(source) {
        Ok(true) => String::new(),
        Err(Error::Compile(_)) => "compile".into(),
        Err(Error::Runtime(_)) => "runtime".into(),
        other => format!("{other:?}"),
    });
}

#[test]
fn has_what_newer_versions_of_cel_add() {
    for source in [
        "'héllo'.reverse() == 'olléh'",
        "object.metadata.labels.`cost-center` == '7'",
        "'%s %e %f'.format([{'b': ['x'], 'a': 1.5}, 1500, 1]) == '{a: 1.5, b: [x]} 1.500000e+03 1.000000'",
    ] {
        assert_eq!(holds(source), Ok(true), "{source}");
    }
}

#[test]
fn errors_say_what_and_where() {
    for (source, message) in [
        ("objct.kind", r#"invalid expression: undeclared variable "objct" at column 1"#),
        (
            "true &&\n  object.kind.sise()",
            r#"invalid expression: unknown function "sise" at line 2, column 15"#,
        ),
        ("size(1, 2)", "invalid expression: size() takes 1 argument, not 2 at column 1"),
        ("object.kind = 'a'", r#"invalid expression: expected an operator but found "=" at column 13"#),
        ("object.status.phase == 'a'", r#"evaluation failed: no such key: "phase""#),
        ("object.kind + 1 == 2", "evaluation failed: string + int is not defined"),
        ("object.spec.startsWith('a')", "evaluation failed: map.startsWith(string) is not defined"),
        ("object.kind", "the result is of type string, not bool"),
    ] {
        assert_eq!(holds(source).unwrap_err().to_string(), message);
    }
}

#[test]
fn errors_do_not_quote_the_objects_values() {
    for function in
        ["int", "double", "bool", "duration", "timestamp", "quantity", "url", "ip", "cidr", "semver"]
    {
        let message = holds(&format!("{function}(object.kind) == null")).unwrap_err().to_string();
        assert!(message.starts_with("evaluation failed") && !message.contains("Widget"), "{message}");
    }
}

#[test]
fn a_message_sees_the_object_and_the_result() {
    let program =
        Program::compile(Dialect::Manifest, "object.kind + (result ? ' is ready' : ' is not')").unwrap();
    let input = InputObject::new(&object());
    let variables = Variables::manifest(&input);
    let budget = &mut CostBudget::default();
    assert_eq!(program.eval_string(&variables.with_result(true), budget).unwrap(), "Widget is ready");
    assert_eq!(program.eval_string(&variables.with_result(false), budget).unwrap(), "Widget is not");
    assert!(matches!(program.eval_string(&variables, budget), Err(Error::Runtime(_))));

    let number = Program::compile(Dialect::Manifest, "1").unwrap().eval_string(&variables, budget);
    assert_eq!(number, Err(Error::WrongType { expected: "string", found: "int" }));
}

#[test]
fn has_conditions_needs_a_map_with_a_list_that_is_not_empty() {
    assert_eq!(holds("hasConditions(object.status)"), Ok(true));
    for status in ["object.spec", "{'conditions': []}", "{'conditions': 'a'}", "null", "1"] {
        assert_eq!(holds(&format!("hasConditions({status})")), Ok(false), "{status}");
    }
}

#[test]
fn each_dialect_has_only_its_own_names() {
    for (dialect, source) in [
        (Dialect::Manifest, "managedCluster"),
        (Dialect::Manifest, "object.scores('a')"),
        (Dialect::Manifest, "'1'.parseJSON()"),
        (Dialect::Cluster, "object"),
        (Dialect::Cluster, "result"),
        (Dialect::Cluster, "hasConditions(managedCluster)"),
    ] {
        assert!(matches!(Program::compile(dialect, source), Err(Error::Compile(_))), "{source}");
    }
}

#[test]
fn scores_come_from_the_caller() {
    let compile = |name| {
        let source = format!("managedCluster.scores('{name}').exists(s, s.name == 'cpu' && s.value > 50)");
        Program::compile(Dialect::Cluster, &source).unwrap()
    };
    let input = InputObject::new(&object());
    let budget = &mut CostBudget::default();
    let scores =
        |name: &str| (name == "usage").then(|| vec![("memory".to_owned(), 1), ("cpu".to_owned(), 80)]);
    let variables = Variables::cluster(&input).with_scores(&scores);

    assert_eq!(compile("usage").eval_bool(&variables, budget), Ok(true));
    assert!(matches!(compile("other").eval_bool(&variables, budget), Err(Error::Runtime(_))));
    assert!(matches!(
        compile("usage").eval_bool(&Variables::cluster(&input), budget),
        Err(Error::Runtime(_))
    ));
    assert!(compile("usage").uses_scores());
    assert!(
        !Program::compile(Dialect::Cluster, "managedCluster.scores == 'scores()'").unwrap().uses_scores()
    );
}

#[test]
fn parsed_json_has_only_doubles() {
    let source = "[managedCluster.claim.parseJSON()].all(c, c.gpus[0] == 2 && type(c.gpus[0]) == double)";
    let program = Program::compile(Dialect::Cluster, source).unwrap();
    let eval = |claim: &str| {
        program.eval_bool(
            &Variables::cluster(&InputObject::new(&json!({"claim": claim}))),
            &mut CostBudget::default(),
        )
    };
    assert_eq!(eval(r#"{"gpus": [2]}"#), Ok(true));
    assert!(matches!(eval("{"), Err(Error::Runtime(_))));
    assert!(matches!(eval(&"[".repeat(10_000)), Err(Error::Runtime(_))));
    assert_eq!(eval(&"[1],".repeat(300_000)), Err(Limit::Cost.into()));
}

#[test]
fn expressions_share_a_budget_and_pay_the_same_each_time() {
    let program = Program::compile(Dialect::Manifest, "object.spec.ports.all(p, p > 0)").unwrap();
    let input = InputObject::new(&object());
    let variables = Variables::manifest(&input);
    let mut budget = CostBudget::new(1000);
    program.eval_bool(&variables, &mut budget).unwrap();
    let cost = 1000 - budget.remaining();

    let mut budget = CostBudget::new(2 * cost + 1);
    let outcomes = [(); 3].map(|()| program.eval_bool(&variables, &mut budget));
    assert_eq!(outcomes, [Ok(true), Ok(true), Err(Limit::Budget.into())]);
    assert_eq!(budget.remaining(), 0);
}

#[test]
fn reading_a_field_costs_the_same_however_large_the_object() {
    let program =
        Program::compile(Dialect::Manifest, "size(object.items) > 0 && object.items[0] == 0").unwrap();
    let input = InputObject::new(&json!({"items": (0..100_000).collect::<Vec<_>>()}));
    assert_eq!(program.eval_bool(&Variables::manifest(&input), &mut CostBudget::new(30)), Ok(true));
}

#[test]
fn runaways_reach_a_limit_that_cannot_be_caught() {
    on_small_stack(|| {
        let long = |then| repeated("'ab'", "x + x", 17, then);
        let shared = |then| repeated("1", "[x, x]", 80, then);
        for source in [
            format!("{}true{}", "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9].all(i, ".repeat(12), ")".repeat(12)),
            format!("{}object.missing{}", "object.spec.ports.exists(i, ".repeat(30), ")".repeat(30)),
            repeated("'a'", "x + x", 60, "true"),
            repeated("b'a'", "x + x", 60, "true"),
            repeated("[1]", "x + x", 60, "true"),
            repeated("'aa'", "x.replace('a', x)", 10, "true"),
            repeated("'a'", "'%s%s'.format([x, x])", 60, "true"),
            repeated("'\\\\'", "strings.quote(x)", 60, "true"),
            long("x.split('').join(x) == ''"),
            long("x.replace('', x) == ''"),
            long("x.matches('(a|b){1000}c')"),
            long("x.findAll('.*c|a') == []"),
            long("''.matches(x)"),
            long("x.substring(0, 1000).split('').all(c, isIP(x) || true)"),
            repeated("'a{1000}'", "x", 1, "''.matches('(' + x + '){1000}')"),
            repeated(r"r'[\x{0}-\x{10FFFF}]'", "x + x", 7, "''.matches('(?i)' + x)"),
            repeated(r"r'[\x{0}-\x{10FFFF}]'", "x + x", 7, "''.matches('(?x)( ?i)' + x)"),
            repeated(r"r'[\x{0}-\x{10FFFF}]'", "x + x", 7, r"''.matches(r'(?\Q\Ei)' + x)"),
            shared("x == x"),
            shared("x in [x]"),
            shared("[x].indexOf(x) == 0"),
            shared("'%s'.format([x]) == ''"),
        ] {
            let outcome = holds(&format!("{source} || true"));
            assert!(matches!(outcome, Err(Error::Limit(_))), "{source}: {outcome:?}");
        }
        assert_eq!(holds(&repeated("1", "[[[[[x]]]]]", 40, "true")), Err(Limit::Depth.into()));
        assert_eq!(
            holds(&repeated("1", "optional.of(optional.of(x))", 90, "true")),
            Err(Limit::Depth.into())
        );
        assert!(matches!(holds("'%.999999999f'.format([1.0]) == ''"), Err(Error::Runtime(_))));
        assert_eq!(holds("isQuantity('1e30000') || isQuantity('1e999999999999')"), Ok(false));
    });
}

#[test]
fn oversized_expressions_and_patterns_do_not_compile() {
    on_small_stack(|| {
        for source in [
            format!("'{}' == ''", "a".repeat(100_000)),
            "1u".repeat(50_000),
            "''.matches('(a{1000}){1000}')".into(),
            format!("''.matches('{}a{}')", "(".repeat(500), ")".repeat(500)),
            format!("{}true", r"''.matches(r'\pL{20}') || ".repeat(1000)),
        ] {
            assert!(matches!(holds(&source), Err(Error::Compile(_))), "{source}");
        }
    });
}

#[test]
fn nesting_works_up_to_a_limit_and_is_refused_past_it() {
    on_small_stack(|| {
        let pattern = format!("'{}a{}'", "(".repeat(15), ")*".repeat(15));
        for core in [format!("dyn(''.matches({pattern}))"), format!("dyn(''.matches('' + {pattern}))")] {
            for (open, close) in [
                ("(", ")"),
                ("[", "]"),
                ("{1: ", "}"),
                ("!", ""),
                ("!!(", ")"),
                ("", ".a"),
                ("", " + 1"),
                ("dyn(", ")"),
                ("object[", "]"),
                ("false ? 1 : ", ""),
                ("[1].map(x, ", ")"),
                ("[1].all(x, ", ")"),
                ("dyn(false || true && 1 == 1 + 1 * ", ")"),
            ] {
                let nested = |depth| format!("{}{core}{}", open.repeat(depth), close.repeat(depth));
                let refused =
                    (1..=101).find(|&depth| matches!(holds(&nested(depth)), Err(Error::Compile(_))));
                assert!(refused.is_some_and(|depth| depth > 15), "{open}{close}: {refused:?}");
                assert!(matches!(holds(&nested(3000)), Err(Error::Compile(_))));
            }
        }
        assert_eq!(holds(&format!("{}true", "false || ".repeat(10_000))), Ok(true));
    });
}

#[test]
fn damaged_expressions_never_panic() {
    let usable = mutations(TABLE, 20_000).filter(|source| holds(source).is_ok()).count();
    assert!(usable > 500, "only {usable} reached the evaluator");
}

#[test]
fn compiled_forms_can_be_shared_between_threads() {
    let program = Program::compile(Dialect::Manifest, "object.kind.matches('^W')").unwrap();
    let deletion = crate::jq::Deletion::compile(".kind").unwrap();
    let path = crate::jsonpath::Path::compile(".kind").unwrap();
    let input = InputObject::new(&object());
    let variables = Variables::manifest(&input);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(program.eval_bool(&variables, &mut CostBudget::default()), Ok(true));
            let mut object = object();
            deletion.remove(&mut object).unwrap();
            assert_eq!(path.find(&object), Ok(Vec::new()));
        });
    });
}

#[test]
fn the_expressions_of_one_object_share_a_limit() {
    let long = vec!["true"; 10_000].join(" && ");
    for (source, fitting) in [
        ("object.kind.matches('^W')", 300..500),
        (r"object.kind.matches('\\pL{5}')", 10..300),
        (&long, 5..20),
    ] {
        let mut compiler = Compiler::new(Dialect::Manifest);
        let count = (0..).take_while(|_| compiler.compile(source).is_ok()).count();
        assert!(fitting.contains(&count), "{count} of {source:.40}");
        let error = compiler.compile("true").unwrap_err().to_string();
        assert!(error.contains("together are too large"), "{error}");
    }
}
