use std::sync::Arc;

use serde_json::{Value, json};

use crate::{ClusterFacts, RenderedWorks, Renderer, Revision, content_hash};

/// `more` is merged into a spec whose template has a ConfigMap with `data`, and a Deployment.
fn revision(data: &Value, more: &Value) -> Revision {
    let manifests = json!([
        {"kind": "ConfigMap", "metadata": {"name": "app"}, "data": data},
        {"kind": "Deployment", "metadata": {"name": "app"}, "spec": {}},
    ]);
    let mut spec = json!({"manifestWorkTemplate": {"workload": {"manifests": manifests}}});
    json_patch::merge(&mut spec, more);
    serde_json::from_str(&spec.to_string()).unwrap()
}

fn facts(labels: &Value, motto: &str, cpu: &Value) -> Arc<ClusterFacts> {
    let status = json!({"clusterClaims": [{"name": "motto", "value": motto}], "allocatable": {"cpu": cpu}});
    Arc::new(serde_json::from_value(json!({"metadata": {"labels": labels}, "status": status})).unwrap())
}

fn values() -> Value {
    json!({"clusterValues": [
        {"name": "cluster", "from": "Name"},
        {"name": "size", "from": "Label", "key": "size", "type": "Integer"},
        {"name": "debug", "from": "Label", "key": "debug", "type": "Boolean", "default": "false"},
        {"name": "motto", "from": "Claim", "key": "motto"},
    ]})
}

fn render(data: &Value, more: &Value, labels: &Value, motto: &str) -> Result<Value, String> {
    let renderer = Renderer::new(&revision(data, more))
        .map_err(|field_error| format!("{}: {}", field_error.field, field_error.problem))?;
    renderer.render(&renderer.inputs("edge", &facts(labels, motto, &json!(1)))?)
}

fn data_of(spec: Result<Value, String>) -> Value {
    spec.unwrap()["workload"]["manifests"][0]["data"].take()
}

#[test]
fn a_whole_string_takes_the_type_of_its_value_and_other_text_stays() {
    let data = json!({"a": "{{values.size}}", "b": "{{ values.debug }}",
                      "c": "{{{values.cluster}}}-{{values.size}}",
                      "d": "{{ .Values.x }} {{values.}} {{values.size",
                      "{{values.cluster}}": ["{{values.motto}}"]});
    let expected = json!({"a": 3, "b": false, "c": "{edge}-3",
                          "d": "{{ .Values.x }} {{values.}} {{values.size", "{{values.cluster}}": ["7"]});
    assert_eq!(data_of(render(&data, &values(), &json!({"size": "3"}), "7")), expected);
}

#[test]
fn nothing_is_substituted_unless_values_are_declared() {
    let data = json!({"a": "{{values.size}}"});
    let more = json!({"overrides": [{"mergePatch": {"more": 1}}]});
    assert_eq!(data_of(render(&data, &more, &json!({"size": "3"}), "x")), data);
}

#[test]
fn no_value_changes_the_structure_around_it() {
    let pieces = ["\"", "\\", "\n", "}", "{{values.cluster}}", "\", \"x\": \"", "é", "null", ": ", "{{"];
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let motto: String = (0..random.usize(1..6)).map(|_| random.choice(pieces).unwrap()).collect();
        let data = json!({"a": "{{values.motto}}", "b": "<{{values.motto}}>"});
        let rendered = data_of(render(&data, &values(), &json!({}), &motto));
        assert_eq!(rendered, json!({"a": motto, "b": format!("<{motto}>")}), "seed {seed}");
    }
}

#[test]
fn the_executor_is_out_of_reach() {
    let executor = json!({"subject": {"serviceAccount": {"name": "{{values.motto}}"}}});
    let mut more = values();
    more["manifestWorkTemplate"] = json!({"executor": executor});
    more["overrides"] = json!([{"mergePatch": {"executor": "admin"}}]);
    assert_eq!(render(&json!({}), &more, &json!({}), "admin").unwrap()["executor"], executor);
}

#[test]
fn overrides_apply_in_order_to_their_clusters_and_may_use_values() {
    let mut more = values();
    let on = |selector: Value, patch: Value| {
        json!({"clusterSelector": selector, "target": {"kind": "ConfigMap"},
               "mergePatch": {"data": patch}})
    };
    let claim = json!({"matchExpressions": [{"key": "motto", "operator": "In", "values": ["hi"]}]});
    more["overrides"] = json!([
        on(json!({"labelSelector": {"matchLabels": {"env": "prod"}}}), json!({"a": "prod", "gone": null})),
        on(json!({"names": ["other"]}), json!({"a": "{{values.size}}"})),
        on(json!({"claimSelector": claim}), json!({"b": "{{values.cluster}}"})),
        {"target": {"kind": "ConfigMap"}, "jsonPatch": [{"op": "copy", "from": "/data/a", "path": "/data/c"}]},
    ]);
    let rendered = data_of(render(&json!({"a": "", "gone": ""}), &more, &json!({"env": "prod"}), "hi"));
    assert_eq!(rendered, json!({"a": "prod", "b": "edge", "c": "prod"}));
}

#[test]
fn each_mistake_is_named() {
    let patch = |steps: Value| json!({"overrides": [{"target": {"kind": "ConfigMap"}, "jsonPatch": steps}]});
    let doubling =
        (0..40).map(|index| json!({"op": "copy", "from": "/data", "path": format!("/data/{index}")}));
    let split =
        |target: Value, path: &str| json!({"replicaSplit": {"total": 1, "target": target, "path": path}});
    for (text, more, expected) in [
        ("{{values.size}}", values(), "the value size needs the label size"),
        ("{{values.debug}}", values(), r#"the value debug: "maybe" is not true or false"#),
        ("{{values.szie}}", values(), "clusterValues: {{values.szie}} is used, and szie is not declared"),
        (
            "",
            json!({"clusterValues": [{"name": "a", "from": "Label"}]}),
            "clusterValues[0].key: must be given",
        ),
        ("", json!({"overrides": [{}]}), "overrides[0]: needs a mergePatch or a jsonPatch"),
        (
            "",
            json!({"overrides": [{"target": {"name": "ap"}, "mergePatch": {}}]}),
            "target: names no manifest",
        ),
        ("", patch(json!([{"op": "add", "path": "/a"}])), "overrides[0].jsonPatch[0]: missing field `value`"),
        (
            "",
            patch(json!([{"op": "remove", "path": "/x"}])),
            "overrides[0]: ConfigMap app: /x: path is invalid",
        ),
        ("", patch(json!([{"op": "remove", "path": "/metadata"}])), "[0].metadata.name: must not be empty"),
        ("", patch(doubling.collect()), "overrides[0]: overrides and values add more than 1 MiB to the work"),
        ("", split(json!({"name": "app"}), "/a"), "replicaSplit.target: names several manifests"),
        (
            "",
            split(json!({"kind": "Deployment"}), "/a/b"),
            "Deployment app has no object to hold the field /a/b",
        ),
    ] {
        let error = render(&json!({"a": text}), &more, &json!({"debug": "maybe"}), "x").unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn replicas_go_by_capacity_to_the_clusters_that_can_run_them() {
    let mut more = values();
    more["replicaSplit"] = json!({"total": 10, "target": {"kind": "Deployment"}, "byAllocatable": "cpu"});
    let renderer = Renderer::new(&revision(&json!({"a": "{{values.size}}"}), &more)).unwrap();
    let sized = json!({"size": "1"});
    let clusters = [
        ("a".into(), facts(&sized, "x", &json!("2000m"))),
        ("b".into(), facts(&sized, "x", &json!(3))),
        ("c".into(), facts(&sized, "x", &json!("5"))),
        ("unsized".into(), facts(&json!({}), "x", &json!(50))),
        ("unmeasured".into(), facts(&sized, "x", &json!("lots"))),
    ];
    let works = renderer.render_all("set", &clusters, &RenderedWorks::default());
    let spec_of = |name| renderer.render(&works.of(name).unwrap().inputs).unwrap();
    assert_eq!(
        ["a", "b", "c"]
            .map(|cluster| spec_of(cluster)["workload"]["manifests"][1]["spec"]["replicas"].take()),
        [2, 3, 5]
    );
    assert_eq!(*works.of("a").unwrap().content, content_hash(spec_of("a")));
    assert_eq!(works.of("unsized"), Err("the value size needs the label size"));
    assert_eq!(works.of("unmeasured"), Err("replicaSplit: the cluster reports no allocatable cpu"));

    let again = renderer.render_all("set", &clusters, &works);
    assert!(Arc::ptr_eq(again.of("a").unwrap(), works.of("a").unwrap()), "it was rendered again");
}

#[test]
fn weights_that_choose_nobody_scale_nothing_down() {
    let weights = json!([{"clusterSelector": {"names": ["typo"]}, "weight": 1}]);
    let more = json!({"replicaSplit": {"total": 4, "target": {"kind": "Deployment"}, "weights": weights}});
    let renderer = Renderer::new(&revision(&json!({}), &more)).unwrap();
    let works = renderer.render_all("set", &[("a".into(), Arc::default())], &RenderedWorks::default());
    assert_eq!(works.of("a"), Err("replicaSplit: no selected cluster has a weight above 0"));
}

#[test]
fn stored_revisions_keep_their_form_and_their_id() {
    let stored =
        r#"{"manifestWorkTemplate":{"a":1},"clusterValues":[{"name":"n","from":"Name","type":"String"}]}"#;
    let revision: Revision = serde_json::from_str(stored).unwrap();
    assert_eq!(serde_json::to_string(&revision).unwrap(), stored);
    let template = windrose_api::hash::of_bytes(r#"{"a":1}"#);
    let hashed = format!(r#"["{template}",[],[{{"from":"Name","name":"n","type":"String"}}],null]"#);
    assert_eq!(revision.id(), windrose_api::hash::of_bytes(hashed));
    assert_eq!(Revision { values: Vec::new(), ..revision }.id(), template);
}

#[test]
fn overrides_together_have_a_limited_number_of_targets() {
    let manifests = vec![json!({"kind": "ConfigMap", "metadata": {"name": "a"}}); 1000];
    for (count, is_valid) in [(100, true), (101, false)] {
        let spec = json!({"manifestWorkTemplate": {"workload": {"manifests": manifests}},
                          "overrides": vec![json!({"mergePatch": {"data": {}}}); count]});
        assert_eq!(Renderer::new(&revision(&Value::Null, &spec)).is_ok(), is_valid, "{count}");
    }
}

#[test]
fn growth_that_no_cluster_could_take_is_found_without_a_cluster() {
    let refused_field = |data: Value, more: Value| {
        Renderer::new(&revision(&data, &more)).unwrap().check_growth().err().map(|error| error.field)
    };
    let adding = |selector: Value| json!({"clusterSelector": selector, "mergePatch": {"data": {"a": "x".repeat(300_000)}}});
    let [for_a, for_b] = ["a", "b"].map(|name| adding(json!({"names": [name]})));
    assert_eq!(refused_field(json!({}), json!({"overrides": [for_a, for_b]})), None);
    let with_all = json!({"overrides": [adding(Value::Null), for_b]});
    assert_eq!(refused_field(json!({}), with_all).unwrap(), "overrides[1]");

    let copies = (0..30).map(|n| json!({"op": "copy", "from": "/data", "path": format!("/data/{n}")}));
    let doubling = json!({"clusterSelector": {"names": ["c"]}, "target": {"kind": "ConfigMap"},
        "jsonPatch": copies.collect::<Vec<_>>()});
    let failing = json!({"jsonPatch": [{"op": "remove", "path": "/absent"}]});
    let overrides = json!({"overrides": [failing, doubling]});
    assert_eq!(refused_field(json!({"a": "b"}), overrides).unwrap(), "overrides[1]");

    let long =
        json!({"clusterValues": [{"name": "v", "from": "Label", "key": "v", "default": "x".repeat(1000)}]});
    let uses = |count| json!({"a": "{{values.v}}".repeat(count)});
    assert_eq!(refused_field(uses(1000), long.clone()), None);
    assert_eq!(refused_field(uses(1100), long).unwrap(), "clusterValues");
}
