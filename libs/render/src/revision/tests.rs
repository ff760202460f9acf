//! The ids here are those that version 0.1.0 computes. Never update one: its clusters would roll out again.

use serde_json::{Value, json};
use windrose_api::crds;
use windrose_api::work::ManifestWorkReplicaSetSpec;

use super::Revision;

fn id(mut spec: Value) -> String {
    let manifest = json!({"kind": "ConfigMap", "metadata": {"name": "a", "creationTimestamp": null}});
    spec["manifestWorkTemplate"] = json!({"workload": {"manifests": [manifest]}});
    serde_json::from_str::<Revision>(&spec.to_string()).unwrap().id()
}

#[test]
fn released_ids_stay() {
    let requirements =
        json!([{"key": "a", "operator": "In", "values": ["b"]}, {"key": "c", "operator": "Exists"}]);
    let clusters = json!({
        "labelSelector": {"matchLabels": {"env": "prod"}, "matchExpressions": requirements},
        "claimSelector": {"matchExpressions": requirements},
        "names": ["edge"],
    });
    let target = json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": "shop", "name": "a"});
    let every_field = json!({
        "overrides": [{
            "clusterSelector": clusters,
            "target": target,
            "mergePatch": {"data": {"gone": null, "ratio": 0.5}},
            "jsonPatch": [{"op": "copy", "path": "/a", "from": "/b"}, {"op": "add", "path": "/c", "value": []}],
        }],
        "clusterValues": [{"name": "size", "from": "Label", "key": "size", "type": "Integer", "default": "2"}],
        "replicaSplit": {"total": 3, "target": target, "path": "/spec/size", "byAllocatable": "cpu",
                         "weights": [{"clusterSelector": clusters, "weight": 2}]},
    });
    let fewest_fields = json!({
        "overrides": [{}],
        "clusterValues": [{"name": "cluster", "from": "Name"}],
        "replicaSplit": {"total": 0, "target": {}, "weights": [{"weight": 0}]},
    });
    let empty_fields = json!({
        "overrides": [
            {"clusterSelector": {"labelSelector": {"matchLabels": {}, "matchExpressions": []},
                                 "claimSelector": {"matchExpressions": []}, "names": []},
             "target": {"name": ""}, "mergePatch": {}, "jsonPatch": []},
            {"jsonPatch": [{"op": "add", "path": "", "value": null}]},
        ],
        "clusterValues": [{"name": "cluster", "from": "Claim", "key": "", "default": ""}],
    });
    assert_eq!(
        [json!({}), every_field, fewest_fields, empty_fields].map(id),
        [
            "9f2512792a99a9ac5aad76fe4f9ebb13",
            "fb00991ccc864ecf75e97ed88574c2ad",
            "8fa6adba1cf0fb7965e8b933c1848639",
            "b2adc83855b70e850895f71f6add31f4"
        ]
    );
}

#[test]
fn a_revision_holds_the_revision_fields_of_a_spec() {
    let spec = json!({
        "manifestWorkTemplate": {}, "overrides": [{}], "clusterValues": [{"name": "cluster", "from": "Claim"}],
        "secretRefs": [{"name": "a", "target": {"namespace": "a"}}], "replicaSplit": {"total": 1, "target": {}},
    });
    let stored = json!(serde_json::from_str::<Revision>(&spec.to_string()).unwrap());
    let mut expected = ManifestWorkReplicaSetSpec::REVISION_FIELDS;
    expected.sort_unstable();
    assert_eq!(stored.as_object().unwrap().keys().collect::<Vec<_>>(), expected);
}

/// The API server adds a schema's defaults to every stored template that it serves, which changes its hash.
#[test]
fn no_field_of_a_revision_gains_a_default_in_the_crd() {
    let crd = crds::hub().into_iter().find(|crd| crd.spec.names.kind == "ManifestWorkReplicaSet").unwrap();
    let spec = &json!(crd.spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"]["properties"];
    let mut found: Vec<_> = ManifestWorkReplicaSetSpec::REVISION_FIELDS
        .iter()
        .flat_map(|field| defaults(&spec[field], field))
        .collect();
    found.sort();
    assert_eq!(
        found,
        [
            "clusterValues.type=String",
            "manifestWorkTemplate.bundle.variants.dependsOn.values.type=String",
            "manifestWorkTemplate.deleteOption.propagationPolicy=Foreground",
            "manifestWorkTemplate.manifestConfigs.feedbackScrapeType=Poll",
            "manifestWorkTemplate.manifestConfigs.updateStrategy.serverSideApply.fieldManager=work-agent",
            "manifestWorkTemplate.manifestConfigs.updateStrategy.serverSideApply.ignoreFields.condition=OnSpokePresent",
            "manifestWorkTemplate.manifestConfigs.updateStrategy.type=Update"
        ]
    );
}

fn defaults(schema: &Value, path: &str) -> Vec<String> {
    let mut found =
        Vec::from_iter(schema.get("default").map(|default| format!("{path}={default}").replace('"', "")));
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        found.extend(defaults(field, &format!("{path}.{name}")));
    }
    for element in ["items", "additionalProperties"].iter().filter_map(|key| schema.get(key)) {
        found.extend(defaults(element, path));
    }
    found
}
