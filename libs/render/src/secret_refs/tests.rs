use serde_json::json;
use windrose_api::work::SealedSecrets;
use windrose_bundle::{AgentKey, BundleContents, BundleDownload, BundleKey, NamingKey};

use super::*;
use crate::{
    ClustersWithFacts, OpenBundle, RenderedRevision, Renderer, Revision, RevisionSources, SecretSource,
    expand,
};

fn agent_key() -> AgentKey {
    AgentKey::from_bytes(&[7; 32]).unwrap()
}

/// The clusters `east` and `west`, which claim to be `{{values.password}}`.
fn clusters() -> ClustersWithFacts {
    let status = json!({"agentFeatures": ["Bundles"], "agentPublicKey": agent_key().public_key(),
                        "clusterClaims": [{"name": "zone", "value": "{{values.password}}"}]});
    let facts = Arc::new(serde_json::from_value(json!({"metadata": {}, "status": status})).unwrap());
    vec![("east".into(), Arc::clone(&facts)), ("west".into(), facts)]
}

fn source(secrets: &[(&str, &str, &[u8])]) -> SecretSource {
    let secret = |&(name, key, value): &(&str, &str, &[u8])| {
        let data =
            [(key.to_owned(), BASE64.encode(value))].into_iter().filter(|(key, _)| !key.is_empty()).collect();
        (name.into(), Arc::new(HubSecret { r#type: Some("example.com/hub".to_owned()), data }))
    };
    let naming_key = NamingKey::from_bytes(&[1; 32]).unwrap();
    SecretSource {
        namespace: "shop".into(),
        secrets: Arc::new(secrets.iter().map(secret).collect()),
        naming_key,
    }
}

fn secret(name: &str, field: &str, data: &Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": "app"}, field: data})
}

/// It has the values `cluster`, `zone` and `password`, the last from the Secret `db-CLUSTER`.
fn revision(manifests: &[Value], secret_refs: &Value) -> Revision {
    let values = json!([
        {"name": "cluster", "from": "Name"},
        {"name": "zone", "from": "Claim", "key": "zone"},
        {"name": "password", "from": "Secret", "secretName": "db-{{values.cluster}}", "key": "password"},
    ]);
    let spec = json!({"manifestWorkTemplate": {"workload": {"manifests": manifests}}, "clusterValues": values,
                      "secretRefs": secret_refs});
    serde_json::from_str(&spec.to_string()).unwrap()
}

fn render(revision: &Revision, bundle: Option<OpenBundle>, secrets: SecretSource) -> RenderedRevision {
    let sources = RevisionSources { bundles: Vec::from_iter(bundle), secrets: Some(secrets) };
    RenderedRevision::new(&"app", (revision.id().into(), revision.clone().into()), sources, &clusters(), None)
        .unwrap()
}

/// What the agent makes of its work: each Secret's type and its keys, by name.
fn secrets_on(rendered: &RenderedRevision, cluster: &str, bundle: Option<BundleContents>) -> Value {
    let spec: Value = rendered.spec(cluster).unwrap().get().parse().unwrap();
    assert!(spec["workload"]["manifests"].as_array().unwrap().contains(&BundleRef::placeholder("")));
    windrose_api::work::check_manifests(&spec).unwrap();
    let SealedSecrets { name, data, sealed_key } = SealedSecrets::of(&spec).unwrap();
    let secrets =
        BundleDownload::from_base64(&data).open(&name, &agent_key().unseal(&sealed_key).unwrap()).unwrap();
    let expanded: Value = expand(&spec, bundle, Some(secrets)).unwrap().parse().unwrap();
    let describe = |secret: &Value| {
        let texts = secret_texts(secret).map(|(key, text)| (key.to_owned(), text.into()));
        let texts: Value = texts
            .chain([("type".to_owned(), secret["type"].clone())])
            .collect::<serde_json::Map<_, _>>()
            .into();
        (secret["metadata"]["name"].as_str().unwrap().to_owned(), texts)
    };
    expanded["workload"]["manifests"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn each_cluster_gets_its_own_data_from_inline_manifests_and_from_a_bundle_alike() {
    let manifests = [
        secret("plain", "stringData", &json!({"of": "{{values.cluster}}"})),
        secret("url", "stringData", &json!({"url": "app:{{values.password}}@{{values.zone}}"})),
        secret(
            "chart",
            "data",
            &json!({"encoded": BASE64.encode("{{values.password}}"), "bare": "{{values.password}}"}),
        ),
        secret("merged", "stringData", &json!({"token": "generated", "user": "app"})),
    ];
    let references = json!([
        {"name": "shared", "target": {"namespace": "app", "name": "merged"}},
        {"name": "db-{{values.cluster}}", "target": {"namespace": "app"}},
    ]);
    let hub = || {
        source(&[("shared", "token", b"t0"), ("db-east", "password", b"e1"), ("db-west", "password", b"w1")])
    };
    let inline = revision(&manifests, &references);
    let mut bundled = inline.clone();
    let template = json!({"workload": {"manifests": BundleRef::placeholders([])}, "bundle": {"name": "b"}});
    bundled.template = serde_json::value::to_raw_value(&template).unwrap().into();
    let contents: BundleContents =
        serde_json::from_str(&json!({"manifests": manifests, "hooks": []}).to_string()).unwrap();
    let key = BundleKey::from_bytes(&[2; 32]).unwrap();
    let bundle =
        OpenBundle { name: "b".into(), storage_namespace: "hub".into(), key, contents: contents.clone() };

    for (cluster, password) in [("east", "e1"), ("west", "w1")] {
        let expected = json!({
            "plain": {"of": cluster, "type": null},
            "url": {"url": format!("app:{password}@{{{{values.password}}}}"), "type": null},
            "chart": {"encoded": password, "bare": password, "type": null},
            "merged": {"token": "t0", "user": "app", "type": "example.com/hub"},
            format!("db-{cluster}"): {"password": password, "type": "example.com/hub"},
        });
        assert_eq!(secrets_on(&render(&inline, None, hub()), cluster, None), expected);
        let rendered = render(&bundled, Some(bundle.clone()), hub());
        assert_eq!(secrets_on(&rendered, cluster, Some(contents.clone())), expected);
    }
}

#[test]
fn only_a_cluster_whose_secret_changes_or_is_unusable_is_affected() {
    let revision = revision(&[secret("db", "stringData", &json!({"a": "{{values.password}}"}))], &json!([]));
    let hashes = |east: &[(&str, &str, &[u8])]| {
        let rendered = render(&revision, None, source(&[east, &[("db-west", "password", b"w1")]].concat()));
        ["east", "west"].map(|cluster| rendered.content_hash(cluster).unwrap_or_else(|why| why).to_owned())
    };
    let before = hashes(&[("db-east", "password", b"e1")]);
    assert_eq!(hashes(&[("db-east", "password", b"e1"), ("other", "a", b"b")]), before);
    for (east, expected) in [
        (("db-east", "password", &b"e2"[..]), ""),
        (("db-north", "password", b"e1"), "the Secret db-east is missing"),
        (("db-east", "", b""), "has no data"),
        (("db-east", "password", b""), "is empty"),
        (("db-east", "pass", b"e1"), "has no key password"),
        (("db-east", "password", &[0xff]), "is not text"),
        (("db-east", "password", &vec![b'a'; 200 << 10]), "and the limit is 256"),
    ] {
        let after = hashes(&[east]);
        assert!(after[0] != before[0] && after[0].contains(expected) && after[1] == before[1], "{after:?}");
    }
}

#[test]
fn a_use_that_would_show_a_value_or_let_a_cluster_choose_one_is_refused() {
    let mut annotated = secret("a", "stringData", &json!({}));
    annotated["metadata"]["annotations"] = json!({"a": "{{values.password}}"});
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"a": "{{values.password}}"}});
    let plain = secret("a", "stringData", &json!({}));
    let named = |name: &str| json!({"name": name, "target": {"namespace": "app", "name": "a"}});
    for (manifest, references, expected) in [
        (config_map, json!([]), "only in the data of a Secret"),
        (annotated.clone(), json!([]), "only in the data of a Secret"),
        (annotated, json!([named("a")]), "only in the data of a Secret"),
        (
            secret("a", "data", &json!({"a": BASE64.encode("{{values.pasword}}")})),
            json!([]),
            "pasword is not declared",
        ),
        (plain.clone(), json!([named("{{values.zone}}")]), "cannot name a Secret"),
        (plain, json!([named("a"), named("b")]), "app/a is given twice"),
    ] {
        let checked =
            Renderer::new(&revision(&[manifest], &references)).and_then(|renderer| renderer.check_growth());
        let problem = checked.unwrap_err().problem;
        assert!(problem.contains(expected), "{problem}");
    }
}
