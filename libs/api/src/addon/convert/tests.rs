use fastrand::Rng;

use super::*;
use crate::crds;

/// Any value that the schema admits, from few enough words that the special ones meet.
fn arbitrary(schema: &Value, rng: &mut Rng) -> Value {
    if let Some(choices) = schema["enum"].as_array() {
        return rng.choice(choices).unwrap().clone();
    }
    match schema["type"].as_str() {
        Some("object") => {
            let mut fields = Fields::new();
            for (name, field) in schema["properties"].as_object().into_iter().flatten() {
                if schema["required"].as_array().is_some_and(|required| required.contains(&json!(name)))
                    || rng.u8(..4) > 0
                {
                    fields.insert(name.clone(), arbitrary(field, rng));
                }
            }
            fields.into()
        }
        Some("array") => (0..rng.u8(..4)).map(|_| arbitrary(&schema["items"], rng)).collect(),
        Some("string") => rng.choice(["a", "b", CLIENT_SIGNER, NO_DEFAULT_CONFIG]).into(),
        Some("boolean") => rng.bool().into(),
        _ => rng.u8(..3).into(),
    }
}

/// Whether the API server would keep all of it.
fn fits(value: &Value, schema: &Value) -> bool {
    match value {
        Value::Object(fields) => fields
            .iter()
            .all(|(name, field)| schema["properties"].get(name).is_some_and(|schema| fits(field, schema))),
        Value::Array(items) => items.iter().all(|item| fits(item, &schema["items"])),
        _ => true,
    }
}

#[test]
fn whatever_either_version_admits_comes_back_whole() {
    for crd in crds::with_conversion_webhook(&Default::default()) {
        let schema = |index: usize| json!(crd.spec.versions[index])["schema"]["openAPIV3Schema"].take();
        let versions = [(ALPHA, schema(0)), (BETA, schema(1))];
        for seed in 0..2000 {
            let rng = &mut Rng::with_seed(seed);
            let from = rng.usize(..2);
            let (version, schema) = &versions[from];
            let (other, other_schema) = &versions[1 - from];
            let mut original = arbitrary(schema, rng);
            (original["apiVersion"], original["kind"]) = (json!(version), json!(crd.spec.names.kind));
            original["metadata"] = match rng.choice(["", "note", INSTALL_NAMESPACE_ANNOTATION]).unwrap() {
                "" => json!({"name": "a"}),
                annotation => json!({"name": "a", "annotations": {annotation: "x"}}),
            };
            let converted = convert(original.clone(), other).unwrap();
            for part in ["spec", "status"] {
                assert!(
                    fits(&converted[part], &other_schema["properties"][part]),
                    "seed {seed}: {converted}"
                );
            }
            assert_eq!(convert(converted, version).unwrap(), original, "seed {seed}");
        }
    }
}

#[test]
fn ordinary_objects_read_as_in_open_cluster_management() {
    let pairs = [
        (
            json!({"kind": "ClusterManagementAddOn", "metadata": {},
                "spec": {"supportedConfigs": [{"resource": "a"}, {"resource": "b", "defaultConfig": {"name": "c"}}]},
                "status": {"defaultconfigReferences": []}}),
            json!({"kind": "ClusterManagementAddOn", "metadata": {},
                "spec": {"defaultConfigs": [{"resource": "a", "name": NO_DEFAULT_CONFIG}, {"resource": "b", "name": "c"}]},
                "status": {"defaultConfigReferences": []}}),
        ),
        (
            json!({"kind": "ManagedClusterAddOn", "metadata": {}, "spec": {"installNamespace": "n"}, "status": {
                "kubeClientDriver": "token",
                "configReferences": [{"resource": "a", "name": "c", "desiredConfig": {"name": "c"}}],
                "registrations": [
                    {"signerName": CLIENT_SIGNER, "subject": {"user": "u"}},
                    {"signerName": "a.io/b", "subject": {"organizationUnit": ["o"]}}]}}),
            json!({"kind": "ManagedClusterAddOn", "metadata": {"annotations": {INSTALL_NAMESPACE_ANNOTATION: "n"}}, "spec": {}, "status": {
                "configReferences": [{"resource": "a", "desiredConfig": {"name": "c"}}],
                "registrations": [
                    {"type": "kubeClient", "kubeClient": {"driver": "token", "subject": {"user": "u"}}},
                    {"type": "customSigner", "customSigner": {"signerName": "a.io/b", "subject": {"organizationUnits": ["o"]}}}]}}),
        ),
    ];
    for (mut alpha, mut beta) in pairs {
        (alpha["apiVersion"], beta["apiVersion"]) = (ALPHA.into(), BETA.into());
        assert_eq!(convert(alpha.clone(), BETA).unwrap(), beta);
        assert_eq!(convert(beta, ALPHA).unwrap(), alpha);
    }
}

#[test]
fn an_edit_wins_over_the_remainder() {
    let registration =
        json!({"signerName": CLIENT_SIGNER, "subject": {"user": "old", "organizationUnit": ["o"]}});
    let alpha = json!({"apiVersion": ALPHA, "kind": "ManagedClusterAddOn", "metadata": {}, "spec": {},
        "status": {"registrations": [registration], "addOnConfiguration": {"crName": "kept"}}});
    let mut beta = convert(alpha, BETA).unwrap();
    beta["status"]["registrations"][0]["kubeClient"]["subject"]["user"] = "new".into();
    let status = convert(beta, ALPHA).unwrap()["status"].take();
    assert_eq!(status["registrations"][0]["subject"], json!({"user": "new"}));
    assert_eq!(status["addOnConfiguration"]["crName"], "kept");
}
