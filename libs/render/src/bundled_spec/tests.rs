use std::sync::Arc;

use windrose_bundle::{AgentKey, BundleKey};

use super::*;
use crate::{ClustersWithFacts, OpenBundle, RenderedRevision, RevisionSources};

fn object(kind: &str, name: &str, body: &Value) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": body})
}

/// One cluster for each status, named by its position, and with that name as its region.
fn clusters(statuses: &[Value]) -> ClustersWithFacts {
    let cluster = |(number, status): (usize, &Value)| {
        let cluster = json!({"metadata": {"labels": {"region": number.to_string()}}, "status": status});
        (number.to_string().into(), Arc::new(serde_json::from_value(cluster).unwrap()))
    };
    statuses.iter().enumerate().map(cluster).collect()
}

fn with_key() -> Value {
    let key = AgentKey::from_bytes(&AgentKey::generate()).unwrap().public_key();
    json!({"agentFeatures": ["Bundles"], "agentPublicKey": key})
}

fn without_key() -> Value {
    json!({"conditions": [{"type": "ManagedClusterJoined", "status": "True", "reason": "A", "message": "",
                           "lastTransitionTime": "2027-01-01T00:00:00Z"}]})
}

/// The revision with its manifests inline, and the same in a bundle, with that bundle's contents.
fn both_forms(mut spec: Value, clusters: &ClustersWithFacts) -> ([RenderedRevision; 2], BundleContents) {
    let render = |spec: &Value, bundle| {
        let revision: Revision = serde_json::from_str(&spec.to_string()).unwrap();
        RenderedRevision::new(
            &"app",
            (revision.id().into(), revision.into()),
            RevisionSources { bundles: Vec::from_iter(bundle), secrets: None },
            clusters,
            None,
        )
        .unwrap()
    };
    let inline = render(&spec, None);
    let template = &mut spec["manifestWorkTemplate"];
    let hooks =
        template.get_mut("lifecycle").and_then(|lifecycle| lifecycle.as_object_mut()?.remove("hooks"));
    let contents =
        json!({"manifests": template["workload"]["manifests"], "hooks": hooks.unwrap_or(json!([]))});
    let contents: BundleContents = serde_json::from_str(&contents.to_string()).unwrap();
    template["workload"]["manifests"] = BundleRef::placeholders([]).into();
    template["bundle"] = json!({"name": "b"});
    let key = BundleKey::from_bytes(&[1; 32]).unwrap();
    let bundle =
        OpenBundle { name: "b".into(), storage_namespace: "hub".into(), key, contents: contents.clone() };
    ([inline, render(&spec, Some(bundle))], contents)
}

fn spec_on(revision: &RenderedRevision, cluster: &str) -> Value {
    revision.spec(cluster).unwrap().get().parse().unwrap()
}

#[test]
fn a_bundle_expands_to_what_inline_manifests_render_to() {
    let mut hook = object("Job", "backup", &json!({"in": "{{values.region}}"}));
    hook["metadata"]["annotations"] = json!({"helm.sh/hook": "pre-delete"});
    let manifests = [
        object("ConfigMap", "same", &json!({})),
        object("Secret", "url", &json!({"url": "hunter2@{{ values.region }}"})),
        object("ConfigMap", "untouched", &json!({"text": "{{ .Other }}"})),
        object("Deployment", "web", &json!({"replicas": 1})),
        object("Service", "web", &json!({})),
    ];
    let spec = json!({
        "manifestWorkTemplate": {"workload": {"manifests": manifests},
                                 "lifecycle": {"hooks": [hook], "createNamespace": "{{values.region}}"}},
        "overrides": [{"clusterSelector": {"names": ["1"]}, "target": {"kind": "Service"}, "mergePatch": {"spec": {"a": 1}}}],
        "clusterValues": [{"name": "region", "from": "Label", "key": "region"}],
        "replicaSplit": {"total": 5, "target": {"kind": "Deployment"}},
    });
    let ([inline, bundled], contents) = both_forms(spec, &clusters(&[with_key(), with_key()]));
    for cluster in ["0", "1"] {
        let work = spec_on(&bundled, cluster);
        assert!(!work.to_string().contains("hunter2"), "{work}");
        let expanded: Value = expand(&work, Some(contents.clone()), None).unwrap().parse().unwrap();
        assert_eq!(expanded, spec_on(&inline, cluster));
    }
    assert_ne!(bundled.content_hash("0"), bundled.content_hash("1"));
}

#[test]
fn an_agent_that_knows_no_bundles_gets_manifests_that_fit_and_need_no_hooks() {
    let mut hook = object("Job", "migrate", &json!({}));
    hook["metadata"]["annotations"] = json!({"helm.sh/hook": "pre-upgrade"});
    let clusters = clusters(&[with_key(), without_key(), json!({})]);
    for (manifest, refusal) in [
        (object("Secret", "a", &json!({})), None),
        (object("ConfigMap", "a", &json!("x".repeat(512_000))), Some("too large")),
        (hook, Some("has hooks")),
    ] {
        let spec = json!({"manifestWorkTemplate": {"workload": {"manifests": [manifest]}}});
        let ([inline, bundled], _) = both_forms(spec, &clusters);
        assert!(spec_on(&bundled, "0")["bundle"]["sealedKey"].is_object());
        assert!(bundled.content_hash("2").unwrap_err().contains("has not reported"));
        match refusal {
            None => assert_eq!(spec_on(&bundled, "1"), spec_on(&inline, "1")),
            Some(why) => assert!(bundled.content_hash("1").unwrap_err().contains(why)),
        }
    }
}

#[test]
fn a_cluster_that_can_get_no_work_gets_no_replicas() {
    let spec = json!({
        "manifestWorkTemplate": {"workload": {"manifests": [object("Deployment", "web", &json!({}))]}},
        "replicaSplit": {"total": 4, "target": {}},
    });
    let ([_, bundled], _) = both_forms(spec, &clusters(&[with_key(), json!({})]));
    assert_eq!(spec_on(&bundled, "0")["bundle"]["customization"]["replicaSplit"]["total"], 4);
}

#[test]
fn each_cluster_gets_only_its_own_variant_and_all_share_the_replicas() {
    let variant =
        |name| json!({"name": name, "input": {"values": {"region": name}}, "hasDeleteHooks": name == "1"});
    let values = json!([{"name": "region", "from": "Label", "key": "region"}]);
    let variants =
        json!({"dependsOn": {"values": values}, "bundles": [variant("0"), variant("1"), variant("2")]});
    let spec = json!({
        "manifestWorkTemplate": {"workload": {"manifests": BundleRef::placeholders([])}, "bundle": {"name": "0", "variants": variants}},
        "replicaSplit": {"total": 6, "target": {"kind": "Deployment"}},
    });
    let bundle = |number: u8| OpenBundle {
        name: number.to_string(),
        storage_namespace: "hub".into(),
        key: BundleKey::from_bytes(&[number; 32]).unwrap(),
        contents: BundleContents::new(
            vec![to_raw_value(&object("Deployment", "web", &json!({"of": number}))).unwrap()],
            Vec::new(),
        ),
    };
    let agent = AgentKey::from_bytes(&AgentKey::generate()).unwrap();
    let own_key = json!({"agentFeatures": ["Bundles"], "agentPublicKey": agent.public_key()});
    let revision: Revision = serde_json::from_str(&spec.to_string()).unwrap();
    let sources = RevisionSources { bundles: (0..3).map(bundle).collect(), secrets: None };
    let clusters = clusters(&[with_key(), own_key, without_key(), with_key()]);
    let rendered =
        RenderedRevision::new(&"app", (revision.id().into(), revision.into()), sources, &clusters, None)
            .unwrap();

    let sealed = BundleRef::of(&spec_on(&rendered, "1")).unwrap();
    assert_eq!((&*sealed.name, sealed.has_delete_hooks, sealed.variants), ("1", true, None));
    assert_eq!(agent.unseal(&sealed.sealed_key.unwrap()).unwrap().as_bytes(), [1; 32]);
    assert_eq!(spec_on(&rendered, "2")["workload"]["manifests"][0]["spec"], json!({"of": 2, "replicas": 2}));
    assert_eq!(rendered.content_hash("3"), Err(crate::VariantChooser::NOT_RENDERED));
}
