use serde_json::{Value, json};

use super::*;

fn spec(mode: &str, registration: &Value) -> KlusterletSpec {
    let work = json!({"kubeAPIQPS": 70, "kubeAPIBurst": 80});
    let spec = json!({"deployOption": {"mode": mode}, "registrationConfiguration": registration,
                      "workConfiguration": work});
    serde_json::from_value(spec).unwrap()
}

#[test]
fn the_mode_and_the_settings_decide_the_pods() {
    let hubs = json!({
        "featureGates": [{"feature": "MultipleHubs", "mode": "Enable"}],
        "bootstrapKubeConfigs": {"type": "LocalSecrets",
                                 "localSecretsConfig": {"kubeConfigSecrets": [{"name": "a"}, {"name": "b"}]}},
    });
    let grpc = json!({"registrationDriver": {"authType": "grpc"}});
    for (mode, registration, names, has, lacks) in [
        ("", json!({}), "n-registration-agent n-work-agent", "\"replicas\":0", "--spoke-kubeconfig"),
        ("Singleton", json!({}), "n-agent", r#"--kube-api-qps=70","--kube-api-burst=100"#, "\"replicas\""),
        (
            "Singleton",
            hubs,
            "n-agent",
            "--bootstrap-kubeconfigs=/spoke/bootstrap-1/kubeconfig",
            BOOTSTRAP_SECRET,
        ),
        ("Singleton", grpc.clone(), "n-agent", "--registration-auth=grpc", "--terminate-on-files"),
        (
            "",
            grpc,
            "n-registration-agent n-work-agent",
            "files=/spoke/hub-kubeconfig/config.yaml",
            "klusterlet-",
        ),
        ("Hosted", json!({}), "n-registration-agent n-work-agent", "kubeconfig-registration", NAMESPACE),
        ("", json!({}), "n-registration-agent n-work-agent", "n-registration-sa", "--status-sync-interval"),
        ("Singleton", json!({}), "n-agent", "n-work-sa", "--feature-gates"),
        ("SingletonHosted", json!({}), "n-agent", "external-managed-kubeconfig-agent", NAMESPACE),
    ] {
        let spec = spec(mode, &registration);
        let agent = AgentInstallation::new("n", &spec);
        let mut pods = agent.runtime(&AgentFacts::default());
        pods.retain(|object| object.resource.kind == "Deployment");
        assert_eq!(
            (
                agent.validation_error(),
                pods.iter().map(|deployment| deployment.name()).collect::<Vec<_>>().join(" ")
            ),
            (None, names.into())
        );
        let text: String = pods.iter().map(|deployment| deployment.body.to_string()).collect();
        assert_eq!((text.contains(has), text.contains(lacks)), (true, false), "{mode} {registration}");
    }
}

#[test]
fn only_what_applies_works_is_given_the_agents_id() {
    let mut pods = AgentInstallation::new("n", &KlusterletSpec::default()).runtime(&AgentFacts::default());
    pods.retain(|object| object.body.to_string().contains("--agent-id"));
    assert_eq!(pods.iter().map(|object| object.name()).collect::<Vec<_>>(), ["n-work-agent"]);
}

#[test]
fn what_cannot_work_is_refused() {
    for (mode, registration, message) in [
        ("Detached", json!({}), "mode must be"),
        ("", json!({"registrationDriver": {"authType": "awsirsa"}}), "only csr"),
        ("", json!({"featureGates": [{"feature": "MultipleHubs", "mode": "Enable"}]}), "LocalSecrets"),
    ] {
        assert!(
            AgentInstallation::new("n", &spec(mode, &registration))
                .validation_error()
                .unwrap()
                .contains(message)
        );
    }
    let among_addons =
        KlusterletSpec { namespace: Some(ADDON_NAMESPACE.into()), ..KlusterletSpec::default() };
    assert!(
        AgentInstallation::new("n", &among_addons).validation_error().unwrap().contains("add-ons' namespace")
    );
}

#[test]
fn each_setting_reaches_the_pod() {
    let on = |feature| json!([{"feature": feature, "mode": "Enable"}]);
    let spec = json!({
        "deployOption": {"mode": "Singleton"},
        "priorityClassName": "urgent",
        "nodePlacement": {"nodeSelector": {"a": "b"}},
        "resourceRequirement": {"type": "BestEffort"},
        "hubApiServerHostAlias": {"ip": "192.0.2.1", "hostname": "hub"},
        "externalServerURLs": [{"url": "https://edge"}],
        "registrationConfiguration": {
            "featureGates": on("ClusterProperty"),
            "clientCertExpirationSeconds": 3600,
            "clusterAnnotations": {"agent.open-cluster-management.io/a": "b"},
        },
        "workConfiguration": {"featureGates": on("RawFeedbackJsonString")},
    });
    let spec = serde_json::from_value(spec).unwrap();
    let agent = AgentInstallation::new("n", &spec);
    let environment = OperatorEnvironment { replicas: 1, ..OperatorEnvironment::default() };
    let pod = agent.runtime(&AgentFacts { environment, ..AgentFacts::default() })[0].body.to_string();
    for expected in [
        r#""priorityClassName":"urgent""#,
        r#""hostnames":["hub"]"#,
        r#""nodeSelector":{"a":"b"}"#,
        r#""resources":{}"#,
        r#""serviceAccountName":"n-work-sa""#,
        "--spoke-external-server-urls=https://edge",
        "--client-cert-expiration-seconds=3600",
        "--cluster-annotations=agent.open-cluster-management.io/a=b",
        "--status-sync-interval=60s",
        "--feature-gates=ClusterProperty=true",
        "--feature-gates=RawFeedbackJsonString=true",
    ] {
        assert!(pod.contains(expected), "{expected}: {pod}");
    }
    let plain = KlusterletSpec::default();
    assert_eq!([agent.crds().len(), AgentInstallation::new("n", &plain).crds().len()], [3, 2]);
}

#[test]
fn the_gates_have_their_defaults_and_the_operators_own_reaches_no_pod() {
    let plain = KlusterletSpec::default();
    let plain = AgentInstallation::new("n", &plain);
    let all = REGISTRATION_GATES.iter().chain(&WORK_GATES).map(|(name, _)| *name);
    assert_eq!(
        all.filter(|name| plain.feature_gates.is_enabled(name)).collect::<Vec<_>>(),
        ["ClusterClaim", "AddonManagement"]
    );

    let with_policies =
        spec("Singleton", &json!({"featureGates": [{"feature": "NetworkPolicies", "mode": "Enable"}]}));
    for (agent, has_policy) in [(plain, false), (AgentInstallation::new("n", &with_policies), true)] {
        let objects = agent.runtime(&AgentFacts::default());
        assert_eq!(objects.iter().any(|object| object.resource.kind == "NetworkPolicy"), has_policy);
        assert!(objects.iter().all(|object| !object.body.to_string().contains("--feature-gates")));
    }
}

#[test]
fn a_given_interval_holds_with_one_replica_too() {
    let spec = serde_json::from_value(json!({"workConfiguration": {"statusSyncInterval": "5s"}})).unwrap();
    let environment = OperatorEnvironment { replicas: 1, ..OperatorEnvironment::default() };
    let objects =
        AgentInstallation::new("n", &spec).runtime(&AgentFacts { environment, ..AgentFacts::default() });
    assert!(objects.iter().any(|object| object.body.to_string().contains("--status-sync-interval=5s")));
}
