//! An agent's operator by itself: its flags, what lies in its namespace, and what it says of credentials.

use super::*;

const AGENT: &str = "open-cluster-management-agent";
const HOME: &str = "windrose-agent-operator";
const KLUSTERLET: &str = "/apis/operator.open-cluster-management.io/v1/klusterlets/k";
const PULL_SECRET: &str = "open-cluster-management-image-pull-credentials";

pub(super) async fn an_agents_operator_follows_its_environment(
    process_group: &ProcessGroup,
    plane: &ControlPlane,
    rest: &Rest,
) {
    let flags = ["--deployment-replicas=2", "--disable-default-addon-namespace", "--disable-leader-election"];
    let _operator = start_operator(process_group, plane, "agent", &flags).await;
    the_operator_waits_for_its_predecessors(plane, rest).await;

    let klusterlet = wait_for_condition(rest, KLUSTERLET, "Applied", "True KlusterletApplied").await;
    for (r#type, text) in [
        ("Available", "False NoAvailablePods"),
        ("RegistrationDesiredDegraded", "True UnavailablePods"),
        ("WorkDesiredDegraded", "True UnavailablePods"),
    ] {
        assert!(condition(&klusterlet, r#type).starts_with(text), "{}", klusterlet["status"]);
    }
    let agent = rest.get(&deployment(AGENT, "k-agent")).await.unwrap()["spec"].take();
    let id = format!("--agent-id={}", klusterlet["metadata"]["uid"].as_str().unwrap());
    assert!(agent["replicas"] == 2 && agent.to_string().contains(&id), "{agent}");
    rest.ensure_absent("/api/v1/namespaces/open-cluster-management-agent-addon").await.unwrap();
    assert_eq!(plane.kubectl(["-n", HOME, "get", "leases", "-o", "name"]).await.unwrap(), "");
    let long = format!("open-cluster-management-{}", "x".repeat(34));
    for (namespace, complaint) in [("other", "^open-cluster-management-"), (&long, "57")] {
        let elsewhere = installation("Klusterlet", "x", &json!({"namespace": namespace}));
        let refused = rest.send(http::Method::POST, KLUSTERLETS, Some(elsewhere)).await;
        assert!(refused.unwrap_err().to_string().contains(complaint), "{namespace}");
    }

    the_pull_secret_and_tls_profile_are_copied(plane, rest).await;
    a_labelled_role_adds_to_what_works_may_do(plane).await;
    each_fault_of_the_credentials_is_named(plane, rest).await;
    a_second_agent_fails_at_each_stage_and_tries_each_hub(plane, rest).await;
}

async fn a_second_agent_fails_at_each_stage_and_tries_each_hub(plane: &ControlPlane, rest: &Rest) {
    let path = format!("{KLUSTERLETS}/second");
    let namespace = "open-cluster-management-second";
    let gates =
        ["ClusterProperty", "MultipleHubs"].map(|feature| json!({"feature": feature, "mode": "Enable"}));
    let secrets = json!({"kubeConfigSecrets": [{"name": "a"}, {"name": "b"}]});
    let hubs = json!({"type": "LocalSecrets", "localSecretsConfig": secrets});
    let registration = json!({"featureGates": gates, "bootstrapKubeConfigs": hubs});
    let spec = json!({"namespace": namespace, "registrationConfiguration": registration});
    let stages = [
        ("namespaces", "KlusterletApplyFailed: The stage prepare"),
        ("customresourcedefinitions", "CRDApplyFailed"),
        ("clusterroles", "ManagedClusterResourceApplyFailed"),
        ("roles", "ManagementClusterResourceApplyFailed"),
        ("deployments", "KlusterletApplyFailed: The stage runtime"),
    ];
    let second = installation("Klusterlet", "second", &spec);
    let failed = failures::each_stage_has_its_reason(rest, second, &stages).await;
    for (r#type, text) in [
        ("Available", "False GetDeploymentFailed"),
        ("RegistrationDesiredDegraded", "True GetDeploymentFailed"),
        ("WorkDesiredDegraded", "True GetDeploymentFailed"),
        ("HubConnectionDegraded", "True BootstrapSecretMissing,"),
    ] {
        assert!(condition(&failed, r#type).starts_with(text), "{}", failed["status"]);
    }
    wait_for_condition(rest, &path, "Applied", "True").await;
    let labels =
        rest.get(&format!("/api/v1/namespaces/{namespace}")).await.unwrap()["metadata"]["labels"].take();
    for label in
        ["operator.open-cluster-management.io/klusterlet", "open-cluster-management.io/created-by-klusterlet"]
    {
        assert_eq!(labels[label], "second");
    }
    put_secret(plane, namespace, "b", "kubeconfig", &kubeconfig_of(plane)).await;
    wait_for_condition(rest, &path, "HubConnectionDegraded", "True BootstrapSecretFunctional,").await;
    failures::an_agent_goes_in_order(rest, "second", namespace).await;
}

/// Deployments with the names of Open Cluster Management's stand in for its operator and agent.
async fn the_operator_waits_for_its_predecessors(plane: &ControlPlane, rest: &Rest) {
    let run = async |line: &str| plane.kubectl(line.split(' ')).await.unwrap();
    run(&format!("create namespace {AGENT}")).await;
    run(&format!("-n {AGENT} create deployment k-agent --image=x")).await;
    run(&format!("-n {AGENT} run ending --image=x --labels=app=klusterlet-agent")).await;
    run("-n open-cluster-management create deployment klusterlet --image=x").await;
    let spec =
        json!({"deployOption": {"mode": "Singleton"}, "workConfiguration": {"permissions": "Restricted"}});
    rest.create(KLUSTERLETS, installation("Klusterlet", "k", &spec)).await;
    wait_for_condition(rest, KLUSTERLET, "Applied", "Open Cluster Management's operator runs").await;

    let (succeeded, printed) = windrose(plane, "migrate agent --yes --timeout 0s").await;
    assert!(!succeeded && printed.contains("Done: Stop OCM's operator"), "{printed}");
    wait_for_condition(rest, KLUSTERLET, "Applied", "False AwaitingTakeover: Waiting for the Deployment")
        .await;
    rest.delete(&deployment(AGENT, "k-agent")).await;
    wait_for_condition(rest, KLUSTERLET, "Applied", "False AwaitingTakeover: Waiting for the pod").await;
    rest.ensure_absent(&deployment(AGENT, "k-agent")).await.unwrap();
    rest.delete(&format!("/api/v1/namespaces/{AGENT}/pods/ending")).await;
}

async fn the_pull_secret_and_tls_profile_are_copied(plane: &ControlPlane, rest: &Rest) {
    let labels = json!({"addon.open-cluster-management.io/namespace": "true"});
    rest.create("/api/v1/namespaces", json!({"metadata": {"name": "addon", "labels": labels}})).await;
    put_tls_profile(rest, HOME).await;
    put_secret(plane, HOME, PULL_SECRET, "key", "value").await;
    let copies = [secret(AGENT, PULL_SECRET), secret("addon", PULL_SECRET)];
    for path in
        copies.iter().map(String::as_str).chain(["/api/v1/namespaces/addon/configmaps/ocm-tls-profile"])
    {
        wait_for_object(rest, path, |_| true).await;
    }
    rest.delete(&secret(HOME, PULL_SECRET)).await;
    for path in &copies {
        wait_until_gone(rest, path).await;
    }
}

async fn a_labelled_role_adds_to_what_works_may_do(plane: &ControlPlane) {
    let may = async |verb_and_kind: &str| {
        let line = format!("auth can-i {verb_and_kind} --as=system:serviceaccount:{AGENT}:k-work-sa");
        plane.kubectl(line.split(' ')).await
    };
    may("create podtemplates").await.unwrap_err();
    // Only the role `admin` has this.
    may("create replicationcontrollers").await.unwrap();
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": "more", "labels": {"open-cluster-management.io/aggregate-to-work": "true"}},
        "rules": [{"apiGroups": [""], "resources": ["podtemplates"], "verbs": ["create"]}],
    });
    plane.apply([role]).await.unwrap();
    eventually(async || may("create podtemplates").await).await;
}

/// This cluster doubles as the hub.
async fn each_fault_of_the_credentials_is_named(plane: &ControlPlane, rest: &Rest) {
    let powerless = plane.service_account("default", "powerless").await.unwrap();
    let powerless = std::fs::read_to_string(powerless.kubeconfig()).unwrap();
    let bootstrap = "bootstrap-hub-kubeconfig";
    let own = "hub-kubeconfig-secret";
    for (name, key, value, reason) in [
        (bootstrap, "kubeconfig", "unreadable", "BootstrapSecretError,HubKubeConfigSecretMissing"),
        (bootstrap, "kubeconfig", &powerless, "BootstrapSecretUnauthorized,"),
        (own, "agent-name", "a", ",HubKubeConfigMissing"),
        (own, "kubeconfig", &powerless, ",ClusterNameMissing"),
    ] {
        put_secret(plane, AGENT, name, key, value).await;
        wait_for_condition(rest, KLUSTERLET, "HubConnectionDegraded", reason).await;
    }
    rest.merge(&secret(AGENT, own), json!({"stringData": {"cluster-name": "c"}})).await;
    wait_for_condition(rest, KLUSTERLET, "HubConnectionDegraded", ",HubKubeConfigUnauthorized").await;
}
