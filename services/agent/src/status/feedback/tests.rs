use serde_json::json;

use super::*;

/// The values as "name=JSON", and the errors.
fn read(kind: &str, rules: Value, status: &Value, raw_limit: Option<usize>) -> (Vec<String>, Vec<String>) {
    let feedback = FeedbackRules::new(serde_json::from_value(rules).unwrap());
    let (values, errors) = feedback.read(&Kind::named(kind), &json!({"status": status}), raw_limit);
    let show = |FeedbackValue { name, field_value: value }| match value.r#type {
        FieldValueType::Integer => format!("{name}={}", value.integer.unwrap()),
        FieldValueType::Boolean => format!("{name}={}", value.boolean.unwrap()),
        FieldValueType::String => format!("{name}={:?}", value.string.unwrap()),
        FieldValueType::JsonRaw => format!("{name}=raw {}", value.json_raw.unwrap()),
    };
    (values.into_iter().map(show).collect(), errors)
}

#[test]
fn four_kinds_have_a_well_known_status() {
    let status = json!({
        "replicas": 3, "readyReplicas": 2, "availableReplicas": 1,
        "numberReady": 4, "desiredNumberScheduled": 5, "numberAvailable": 0,
        "succeeded": 6, "phase": "Running",
        "conditions": [{"type": "Complete", "status": "True"}, {"type": "Ready", "status": "False"}],
    });
    for (kind, expected) in [
        ("apps/v1 Deployment", "ReadyReplicas=2 Replicas=3 AvailableReplicas=1"),
        ("apps/v1 DaemonSet", "NumberReady=4 DesiredNumberScheduled=5 NumberAvailable=0"),
        ("batch/v1 Job", r#"JobComplete="True" JobSucceeded=6"#),
        ("v1 Pod", r#"PodReady="False" PodPhase="Running""#),
        ("v1 Service", "a Service has no well-known status"),
    ] {
        let (values, errors) = read(kind, json!([{"type": "WellKnownStatus"}]), &status, None);
        assert_eq!([values, errors].concat().join(" "), expected);
    }
}

#[test]
fn a_value_keeps_its_type_or_needs_the_raw_gate() {
    let status =
        json!({"on": true, "half": 0.5, "list": [1, 2], "nothing": null, "map": {"long": "0123456789"}});
    for (path, plain, raw) in [
        (".status.on", "v=true", "v=true"),
        (".status.missing", "", ""),
        (".status.nothing", "", ""),
        (".status.half", "error", "v=raw 0.5"),
        (".status.list", "error", "v=raw [1,2]"),
        (".status.list[*]", "v=1", "v=raw [1,2]"),
        (".status.map", "error", "error"),
        (".status[", "error", "error"),
    ] {
        for (limit, expected) in [(None, plain), (Some(5), raw)] {
            let rules = json!([{"type": "JSONPaths", "jsonPaths": [{"name": "v", "path": path}]}]);
            let (values, errors) = read("v1 Pod", rules, &status, limit);
            assert_eq!(values.concat() + &"error".repeat(errors.len()), expected, "{path} {limit:?}");
        }
    }
}

#[test]
fn a_bad_path_leaves_the_good_ones() {
    let path = |name, version| json!({"name": name, "path": ".status.phase", "version": version});
    let paths = [path("a", "v2"), path("b", "v1"), path("PodPhase", "")];
    let rules = json!([{"type": "JSONPaths", "jsonPaths": paths}, {"type": "WellKnownStatus"}]);
    let (values, errors) = read("v1 Pod", rules, &json!({"phase": "Up"}), None);
    assert_eq!(values, [r#"b="Up""#, r#"PodPhase="Up""#]);
    assert_eq!(
        errors,
        ["a: the path is for version v2, and the object is v1", "PodPhase: the name is used twice"]
    );
}
