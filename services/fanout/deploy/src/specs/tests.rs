use serde::de::DeserializeOwned;
use serde_json::json;
use windrose_api::crds;

use super::*;

/// A value that has every field of the `schema`.
fn example(schema: &Value) -> Value {
    match schema["type"].as_str() {
        Some("object") => {
            let fields = schema["properties"].as_object().into_iter().flatten();
            let entry = schema.get("additionalProperties").map(|value| ("key".to_owned(), example(value)));
            fields.map(|(name, field)| (name.clone(), example(field))).chain(entry).collect()
        }
        Some("array") => json!([example(&schema["items"])]),
        Some("boolean") => json!(true),
        Some("integer") => json!(1),
        _ => json!("text"),
    }
}

/// Reads a spec that has every field of its CRD, and checks that it is written back the same.
fn full_spec<Spec: Serialize + DeserializeOwned>(kind: &str) -> Spec {
    let crd = crds::hub().into_iter().find(|crd| crd.spec.names.kind == kind).unwrap();
    let stored = example(&json!(crd.spec.versions[0].schema)["openAPIV3Schema"]["properties"]["spec"]);
    let spec = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(json!(spec), stored);
    spec
}

#[test]
fn every_field_of_a_rollout_is_kept_and_those_of_its_strategy_are_named() {
    let spec: ReplicaSetSpec = full_spec("ManifestWorkReplicaSet");
    let strategy = spec.placement_refs[0].rollout_strategy.clone().unwrap();
    let sections = [strategy.all, strategy.progressive, strategy.progressive_per_group];
    for unnamed in sections.map(|section| section.unwrap().other).into_iter().chain([strategy.other]) {
        assert_eq!(unnamed, OtherFields::new(), "add these to their type in specs.rs");
    }
}

#[test]
fn every_field_of_a_placement_is_kept() {
    let spec: PlacementSpec = full_spec("Placement");
    let predicate = &spec.predicates()[0];
    assert!(predicate.label_selector().is_some() && predicate.other.is_empty());
    assert!(spec.decision_strategy.unwrap().group_strategy.unwrap().decision_groups.is_some());
}

#[test]
fn unknown_fields_and_empty_values_are_kept_and_no_default_is_added() {
    let strategy = json!({
        "type": "Later", "later": {"x": 1}, "all": {"mandatoryDecisionGroups": [], "y": null},
        "gates": [{"name": "a", "approval": false, "after": {"groupIndex": 0}}],
    });
    let stored = json!({
        "placementRefs": [{"name": "shop", "rolloutStrategy": strategy, "weight": 2}, {"name": "edge"}],
        "manifestWorkTemplate": {"manifestConfigs": [], "deleteOption": {}},
        "overrides": [], "paused": false, "later": {"git": "x"},
    });
    assert_eq!(json!(ReplicaSetSpec::deserialize(&stored).unwrap()), stored);
}
