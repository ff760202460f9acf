use serde_json::{Value, json};

use super::*;

fn spec(spec: &Value) -> WorkSpec {
    WorkSpec::parse(&spec.to_string()).unwrap()
}

fn of_manifests(manifests: &[Value]) -> WorkSpec {
    spec(&json!({"workload": {"manifests": manifests}}))
}

fn id(namespace: &str, name: &str) -> ResourceIdentifier {
    serde_json::from_value(json!({"resource": "configmaps", "namespace": namespace, "name": name})).unwrap()
}

#[test]
fn kinds_are_applied_after_what_they_need_and_otherwise_in_order() {
    let ranks = [
        "Namespace CustomResourceDefinition PriorityClass StorageClass PersistentVolume PodSecurityPolicy",
        "Role RoleBinding ClusterRole ClusterRoleBinding",
        "ServiceAccount NetworkPolicy ResourceQuota LimitRange PodDisruptionBudget",
        "Secret ConfigMap PersistentVolumeClaim",
        "Service",
        "Pod ReplicationController ReplicaSet Deployment StatefulSet DaemonSet Job CronJob \
         HorizontalPodAutoscaler",
        "IngressClass Ingress",
        "APIService MutatingWebhookConfiguration ValidatingWebhookConfiguration ValidatingAdmissionPolicy \
         ValidatingAdmissionPolicyBinding",
        "Widget Gadget",
    ];
    let mut ranks = ranks.map(|kinds| kinds.split(' ').collect::<Vec<_>>());
    for _ in 0..2 {
        let given: Vec<_> = ranks.iter().rev().flatten().map(|kind| json!({"kind": kind})).collect();
        let applied: Vec<_> =
            of_manifests(&given).apply_order().iter().map(|&at| &given[at]["kind"]).collect();
        assert_eq!(json!(applied), json!(ranks.concat()));
        for kinds in &mut ranks {
            kinds.reverse();
        }
    }
}

#[test]
fn a_star_matches_any_text() {
    for (pattern, text, matches) in [
        ("*", "", true),
        ("a*", "abc", true),
        ("*b*d", "abcd", true),
        ("a*a", "a", false),
        ("a*c*b*d", "abcd", false),
        ("a.c", "abc", false),
    ] {
        assert_eq!(config::glob(pattern, text), matches, "{pattern} on {text}");
    }
}

#[test]
fn each_setting_comes_from_the_first_config_that_has_it() {
    let rule = |name| json!([{"type": "CEL", "condition": name}]);
    let spec = spec(&json!({"manifestConfigs": [
        {"resourceIdentifier": {"resource": "*", "name": "*"}, "updateStrategy": {"type": "ServerSideApply"}},
        {"resourceIdentifier": id("sh*", "*"), "conditionRules": rule("First")},
        {"resourceIdentifier": id("shop", "a"), "conditionRules": rule("Second"),
         "updateStrategy": {"type": "ReadOnly"}},
        {"resourceIdentifier": id("*", "*"), "updateStrategy": {"type": "CreateOnly"}},
    ]}));
    let settings = spec.settings(&id("shop", "a"));
    assert_eq!(settings.strategy(), UpdateStrategyType::ReadOnly);
    assert!(settings.rules.unwrap().mentions("First") && settings.feedback.is_none());
    assert_eq!(spec.settings(&id("shop", "b")).strategy(), UpdateStrategyType::CreateOnly);
}

#[test]
fn a_config_needs_the_exact_group_and_feedback_comes_from_the_first_that_has_it() {
    let well_known = json!([{"type": "WellKnownStatus"}]);
    let paths = json!([{"type": "JSONPaths"}]);
    let elsewhere =
        |name| json!({"group": "a.io", "resource": "configmaps", "namespace": "shop", "name": name});
    let spec = spec(&json!({"manifestConfigs": [
        {"resourceIdentifier": elsewhere("*"), "feedbackRules": paths},
        {"resourceIdentifier": elsewhere("a"), "feedbackRules": paths},
        {"resourceIdentifier": id("shop", "a"), "feedbackScrapeType": "Watch"},
        {"resourceIdentifier": id("shop", "*"), "feedbackRules": well_known},
        {"resourceIdentifier": id("shop", "a"), "feedbackRules": paths},
    ]}));
    assert!(!spec.settings(&id("shop", "a")).feedback.unwrap().has_expressions());
}

#[test]
fn a_rule_of_an_unknown_type_makes_the_spec_unreadable() {
    let config = json!({"resourceIdentifier": id("shop", "a"),
                        "conditionRules": [{"type": "Lua", "condition": "Up"}]});
    let error = WorkSpec::parse(&json!({"manifestConfigs": [config]}).to_string()).err().unwrap();
    assert!(error.starts_with("the spec cannot be read: unknown variant `Lua`"), "{error}");
}

#[test]
fn orphaning_rules_match_exactly_and_only_under_their_policy() {
    let rules = json!({"orphaningRules": [id("shop", "a"), id("shop", "*")]});
    for (policy, expected) in
        [("Foreground", [false; 2]), ("Orphan", [true; 2]), ("SelectivelyOrphan", [true, false])]
    {
        let spec = spec(&json!({"deleteOption": {"propagationPolicy": policy, "selectivelyOrphans": rules}}));
        assert_eq!(["a", "b"].map(|name| spec.orphans(&id("shop", name))), expected, "{policy}");
    }
}

#[test]
fn a_manifest_that_names_no_object_says_so() {
    let named = |name: Value| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}});
    let spec =
        of_manifests(&[json!(7), named(json!(7)), named(json!("")), named(json!("../a")), named(json!("a"))]);
    let defective: Vec<_> =
        spec.manifests.iter().map(|manifest| manifest.validation_error().is_some()).collect();
    assert_eq!(defective, [true, true, true, true, false]);
}

#[test]
fn a_misspelt_manifest_still_stands_for_its_object() {
    for (version, kind, name, expected) in [
        ("v9", "ConfigMap", "a", true),
        ("v1", "Configmap", "a", true),
        ("typo/v1", "ConfigMap", "a", true),
        ("v1", "ConfigMap", "", true),
        ("v9", "ConfigMap", "b", false),
        ("example.com/v1", "Widget", "a", false),
    ] {
        let manifest = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}});
        assert_eq!(
            of_manifests(&[manifest]).may_refer_to(&id("shop", "a"), "ConfigMap"),
            expected,
            "{version} {kind}"
        );
    }
}
