use serde_json::{Value, json};

use crate::{Error, MAX_BYTES, Problem, Result, decode, locate, parse, to_yaml};

mod fuzz;

const VALUES: &str = include_str!("../testdata/values.txt");
const HEAD: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";
const JSON_HEAD: &str = r#"{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}"#;

fn values() -> impl Iterator<Item = (&'static str, &'static str)> {
    VALUES.lines().filter_map(|line| line.rsplit_once(" => "))
}

fn value(yaml: &str) -> Result<Value> {
    Ok(parse(&format!("{HEAD}value: {yaml}\n"))?[0].value["value"].clone())
}

fn read(bytes: &[u8]) -> Vec<Value> {
    parse(&decode(bytes).unwrap()).unwrap().into_iter().map(|document| document.value).collect()
}

fn lines(text: &str) -> Vec<usize> {
    parse(text).unwrap().iter().map(|document| document.line).collect()
}

fn problem(text: &str) -> Problem {
    parse(text).unwrap_err().problem
}

fn config_map(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"text": "é😀\nb\n"}})
}

fn config_map_yaml(name: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n  text: |\n    é😀\n    b\n")
}

#[test]
fn values_mean_what_they_mean_to_kubectl() {
    let wrong: Vec<_> =
        values().filter(|(yaml, json)| value(yaml).ok() != serde_json::from_str(json).ok()).collect();
    assert_eq!(wrong, []);
}

#[test]
fn numbers_in_json_are_those_of_yaml() {
    let numbers = "[1.0, 1e3, -0, 0.5, 9007199254740993, 9223372036854775808, 1e21]";
    let json = parse(&format!(r#"{JSON_HEAD}, "value": {numbers}}}"#)).unwrap();
    assert_eq!(json[0].value["value"], value(numbers).unwrap());
}

#[test]
fn every_way_to_save_a_file_reads_like_the_clean_one() {
    let a = config_map_yaml("a");
    let b = config_map_yaml("b");
    let a_json = config_map("a");
    let b_json = config_map("b");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [a_json, b_json]});
    let untyped = |name| json!({"metadata": {"name": name}, "data": a_json["data"]});
    let texts = [
        format!("{a}---\n{b}"),
        format!("{a}---\n{}", b.trim_end()),
        format!("# heading\n---\n---\n# nothing\n--- # a\n{a}...\n---\nnull\n---\n{b}---\n"),
        format!("\u{feff}{a}\u{feff}---\n{b}"),
        format!("{a}---\n\u{feff}{b}"),
        format!("%YAML 1.1\n---\n{a}---\n{b_json}"),
        format!("{a_json}{b_json}"),
        format!("\n {a_json:#}\n{b_json:#}\n").replace("  ", "\t"),
        format!("{a_json}\n{b_json}").replace('😀', r"\ud83d\ude00"),
        format!("{a_json}\n---\n{b}"),
        format!("{list:#}"),
        to_yaml(&list).unwrap(),
        json!({"apiVersion": "v1", "kind": "List", "items": [list]}).to_string(),
        json!({"apiVersion": "v1", "kind": "ConfigMapList", "items": [untyped("a"), untyped("b")]})
            .to_string(),
        format!("apiVersion: v1\nkind: List\nitems:\n- &a {a_json}\n- <<: *a\n  metadata: {{name: b}}\n"),
    ];
    for text in texts.iter().flat_map(|text| [text.clone(), text.replace('\n', "\r\n")]) {
        for text in [format!("\u{feff}{text}"), text] {
            let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
            for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                assert_eq!(read(&bytes), [a_json.clone(), b_json.clone()], "{text:?}");
            }
        }
    }
}

#[test]
fn a_file_may_hold_nothing() {
    for text in [
        "",
        "\n",
        "# a\n",
        "---\n---\n",
        "apiVersion: v1\nkind: List\nitems: []",
        "apiVersion: v1\nkind: List\nitems:",
    ] {
        assert_eq!(parse(text), Ok(Vec::new()), "{text}");
    }
}

#[test]
fn each_resource_knows_its_line() {
    assert_eq!(lines(&format!("# a\n\n{HEAD}---\n# b\n{HEAD}")), [3, 8]);
    assert_eq!(lines(&format!("{HEAD}---\n{HEAD}").replace('\n', "\r\n")), [1, 5]);
    assert_eq!(lines(&format!("\n{JSON_HEAD}\n}}\n\n{JSON_HEAD}}}")), [2, 5]);
    assert_eq!(
        lines(&format!("apiVersion: v1\nkind: List\nitems:\n- {JSON_HEAD}}}\n\n- {JSON_HEAD}}}")),
        [4, 6]
    );
    let list = format!(
        "{{\"apiVersion\": \"v1\", \"kind\": \"List\", \"items\": [\n{JSON_HEAD}}},\n{JSON_HEAD}}}]}}"
    );
    assert_eq!(lines(&list), [2, 3]);
}

#[test]
fn a_field_is_found_by_its_path() {
    let fields = "spec:\n  a.b/c:\n    - x\n    - name: web\n      port:\n        1\n  a: 1\n";
    let text = format!("{HEAD}---\n{HEAD}{fields}");
    let paths =
        ["spec", ".spec.a", "spec.a.b/c[1].port", r#"spec[a.b/c][name="web"].port"#, "spec.a.b/c[7]", "no"];
    assert_eq!(paths.map(|path| locate(&text, 1, path).unwrap()), [8, 14, 12, 12, 9, 5]);
}

#[test]
fn an_export_loses_its_server_fields_but_only_at_the_top() {
    let inner = json!({"metadata": {"uid": "1"}, "status": {}});
    let mut export = json!({
        "apiVersion": "v1", "kind": "Pod", "spec": inner, "status": {"phase": "Running"},
        "metadata": {
            "name": "a", "namespace": "b", "uid": "1", "resourceVersion": "2", "generation": 3,
            "creationTimestamp": null, "managedFields": [], "selfLink": "/", "deletionTimestamp": "2024",
            "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}"},
        },
    });
    let mut clean = json!({"apiVersion": "v1", "kind": "Pod", "spec": inner, "metadata": {"name": "a", "namespace": "b"}});
    assert_eq!(read(export.to_string().as_bytes()), [clean.clone()]);

    export["metadata"]["annotations"]["mine"] = json!("kept");
    clean["metadata"]["annotations"] = json!({"mine": "kept"});
    assert_eq!(read(export.to_string().as_bytes()), [clean]);
}

#[test]
fn a_named_resource_is_no_list_whatever_its_kind() {
    let resource =
        json!({"apiVersion": "a/v1", "kind": "AllowList", "metadata": {"name": "a"}, "items": [1]});
    assert_eq!(read(resource.to_string().as_bytes()), [resource]);
}

#[test]
fn errors_name_the_line_and_the_cause() {
    for (text, message) in [
        (format!("{HEAD}data:\n  a: 1\n  'a': 2"), r#"line 6: duplicate key "a""#),
        (format!("{HEAD}data:\n  yes: 1\n  'true': 2"), r#"line 6: duplicate key "true""#),
        (format!("{HEAD}{HEAD}"), r#"line 4: duplicate key "apiVersion""#),
        (format!("{JSON_HEAD},\n\"kind\": 1}}"), r#"line 2: duplicate key "kind""#),
        (format!("{HEAD}---\n- a"), "line 5: expected a Kubernetes object, found a list"),
        (format!("{JSON_HEAD}}}\n\"a\""), "line 2: expected a Kubernetes object, found a string"),
        (format!("{HEAD}---\nkind: A"), "line 5: apiVersion is missing"),
        ("apiVersion: v1\nkind: ''".into(), "line 1: kind is missing"),
        ("apiVersion: v1\nkind: A\nmetadata: {generateName: a}".into(), "line 1: metadata.name is missing"),
        (
            "apiVersion: v1\nkind: A\nmetadata:\n  name: no".into(),
            "line 4: metadata.name must be a string, not a boolean",
        ),
        ("apiVersion: v1\nkind: List\nitem: []".into(), "line 1: items is missing"),
        ("apiVersion: v1\nkind: List\nitems: {}".into(), "line 3: items must be a list, not a map"),
        ("apiVersion: v1\nkind: List\nitems:\n- kind: A".into(), "line 4: apiVersion is missing"),
        (
            format!("{HEAD}a: {{{{ b }}}}"),
            "line 4: a key is a list or a map; is this a template that was not rendered?",
        ),
        (format!("{JSON_HEAD}}}\n{JSON_HEAD}}}\n{{\"a\" 1}}"), "line 3: expected `:`"),
    ] {
        assert_eq!(parse(&text).unwrap_err().to_string(), message);
    }
    for text in ["a:\n\tb: 1", "a: 1\n b: 2", "a: 1\nb: *c", "a: 1\nb: \"\\q\"", "a: 1\nb: c\0d\ne: f"] {
        let error = parse(text).unwrap_err();
        assert!(matches!(error, Error { line: Some(2), problem: Problem::Syntax(_) }), "{text}: {error}");
    }
}

#[test]
fn errors_point_at_what_pasting_left_behind() {
    for (text, cause) in [
        (format!("```yaml\n{HEAD}```"), "line 1 has a Markdown code fence"),
        (format!("// a\n{:#}", config_map("a")), "line 1 has a // comment"),
        (format!("// a\n{}", config_map("a")), "line 1 has a // comment"),
        (format!("{JSON_HEAD},\n  // a\n  \"b\": 1}}"), "line 2 has a // comment"),
        (format!("{JSON_HEAD}, // a\n  \"b\": 1}}"), "line 1 has a // comment"),
        (HEAD.replace(": ", ":\u{a0}"), "line 1 has a no-break space"),
        (format!("{HEAD}a:\u{a0}1\nb: 2"), "line 4 has a no-break space"),
        (format!("{HEAD}data:\n\u{a0}\u{a0}a: b"), "line 5 has a no-break space"),
        (format!("{JSON_HEAD},}}\n{JSON_HEAD}}}"), "line 1: trailing comma"),
    ] {
        let message = parse(&text).unwrap_err().to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
    assert_eq!(value("|\n  ```\n  // a\n  \u{a0}b:\u{a0}c"), Ok(json!("```\n// a\n\u{a0}b:\u{a0}c\n")));
    assert_eq!(value("\n  //a b:\n    c: //d"), Ok(json!({"//a b": {"c": "//d"}})));
    assert_eq!(value("{'\u{a0}a': b\u{a0}c}"), Ok(json!({"\u{a0}a": "b\u{a0}c"})));
}

#[test]
fn a_long_key_makes_no_long_message() {
    let key = "é".repeat(10_000);
    for text in [format!("? {key}\n? {key}"), format!(r#"{{"{key}": 1, "{key}": 2}}"#)] {
        assert_eq!(problem(&text), Problem::DuplicateKey("é".repeat(320)));
    }
}

#[test]
fn broken_encodings_are_refused_with_their_line() {
    assert_eq!(decode(b"a\n\xe9").unwrap_err(), Problem::Encoding("UTF-8").at(2));
    assert_eq!(decode(b"\xff\xfe\n\0a").unwrap_err(), Problem::Encoding("UTF-16").at(2));
    assert_eq!(decode(b"\xff\xfe\0\xd8a\0").unwrap_err(), Problem::Encoding("UTF-16").at(1));
    assert!(decode(b"\xff\xfe\0\0a\0\0\0").is_err());
}

#[test]
fn size_is_limited() {
    assert!(decode(&vec![b' '; MAX_BYTES]).is_ok());
    assert_eq!(decode(&vec![b' '; MAX_BYTES + 1]).unwrap_err().problem, Problem::TooLarge);
    assert_eq!(problem(&" ".repeat(MAX_BYTES + 1)), Problem::TooLarge);
    assert_eq!(problem(&"- 0\n".repeat(500_000)), Problem::TooManyValues);
    assert_eq!(problem(&"{}".repeat(100_001)), Problem::TooManyDocuments);
}

#[test]
fn depth_is_limited() {
    let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    let json = |depth| format!(r#"{JSON_HEAD}, "value": {}}}"#, nested(depth));
    assert!(value(&nested(100)).is_ok() && parse(&json(100)).is_ok());
    let deepest = read(json(100).as_bytes());
    assert_eq!(read(to_yaml(&deepest[0]).unwrap().as_bytes()), deepest);
    for depth in [101, 1_000_000] {
        assert_eq!(value(&nested(depth)).unwrap_err().problem, Problem::TooDeep);
        assert_eq!(problem(&json(depth)), Problem::TooDeep);
        assert_eq!(problem(&format!("{}a", "- ".repeat(depth))), Problem::TooDeep);
    }
    let chain: String = (0..200).map(|n| format!("a{}: &a{} [*a{n}]\n", n + 1, n + 1)).collect();
    assert_eq!(problem(&format!("a0: &a0 1\n{chain}")), Problem::TooDeep);
}

#[test]
fn alias_expansion_is_limited_over_the_whole_file() {
    let laughs = |levels| {
        let level = |n| format!("a{}: &a{} [{}]\n", n + 1, n + 1, format!("*a{n},").repeat(10));
        format!("---\n{HEAD}a0: &a0 1\n{}", (0..levels).map(level).collect::<String>())
    };
    assert!(parse(&laughs(4)).is_ok());
    assert_eq!(problem(&laughs(30)), Problem::TooManyAliases);
    assert_eq!(problem(&laughs(4).repeat(30)), Problem::TooManyAliases);
    assert_eq!(
        problem(&format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(200))),
        Problem::TooManyAliases
    );
}

#[test]
fn nested_merge_keys_count_as_expansion() {
    let keys: String = (0..2000).map(|n| format!("k{n}: 0,")).collect();
    assert_eq!(
        problem(&format!("a: {}{{{keys}}}{}", "{<<: ".repeat(90), "}".repeat(90))),
        Problem::TooManyAliases
    );
}

#[test]
fn written_yaml_is_plain_to_read() {
    let value = json!({"b": [{"a": "yes", "c": "0644"}, "1e3", "0", "None", 1, null], "a": "one\ntwo\n", "c": {}, "d": "x y ".repeat(30) + "z"});
    let expected = "a: |\n  one\n  two\nb:\n- a: \"yes\"\n  c: \"0644\"\n- \"1e3\"\n- \"0\"\n- None\n- 1\n- null\nc: {}\n";
    assert_eq!(to_yaml(&value).unwrap(), format!("{expected}d: {}z\n", "x y ".repeat(30)));
}

#[test]
fn text_that_kubectl_cannot_read_as_a_block_is_quoted() {
    assert_eq!(to_yaml(&json!(["\ta\nb", "\n\ta"])).unwrap(), "- \"\\ta\\nb\"\n- \"\\n\\ta\"\n");
}

/// Strings that YAML gives some meaning, as keys and as values at several depths.
fn awkward_object() -> Value {
    let pieces = [
        "a", " ", "\n", "\r", "\t", "#", ":", "- ", "---", "...", "'", "\"", "\\", "&", "*", "!", "|", ">",
        "%", "@", "`", "{", "]", ",", "?", "\0", "\u{1b}", "\u{7f}", "\u{85}", "\u{a0}", "\u{2028}",
        "\u{feff}", "\u{ffff}", "😀", "0", "_",
    ];
    let mut random = fastrand::Rng::with_seed(7);
    let mixed =
        (0..3000).map(|_| {
            (0..random.usize(..6))
                .map(|_| {
                    if random.bool() {
                        pieces[random.usize(..3)]
                    } else {
                        pieces[random.usize(..pieces.len())]
                    }
                })
                .collect()
        });
    let texts = values().map(|(yaml, _)| yaml.to_owned()).chain(["k ".repeat(1000)]).chain(mixed);
    let items: Vec<_> = texts.map(|text: String| json!([text, {&text: text, "z": [{"z": text}]}])).collect();
    let numbers = json!([0.5, -1e-7, 1e21, 1.5e300, i64::MAX, i64::MIN]);
    json!({"apiVersion": "a.io/v1", "kind": "A", "metadata": {"name": "a"}, "texts": items, "numbers": numbers, "empty": [[], {}, [[]]]})
}

#[test]
fn written_yaml_reads_back_the_same() {
    let written = awkward_object();
    let [read] = &read(to_yaml(&written).unwrap().as_bytes())[..] else { panic!("not one document") };
    for (read, written) in read["texts"].as_array().unwrap().iter().zip(written["texts"].as_array().unwrap())
    {
        assert_eq!(read, written);
    }
    assert!(*read == written);
}
