//! Klusterlets on `home`, which join the hosted hub.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use windrose_certs::JoinToken;

use super::*;

pub(super) const WORKS: &str = "/apis/work.open-cluster-management.io/v1/namespaces/edge/manifestworks";
const PREFIX: &str = "operator.open-cluster-management.io";
const AGENT: &str = "open-cluster-management-agent";
const ADDONS: &str = "open-cluster-management-agent-addon";
const PULL_SECRET: &str = "open-cluster-management-image-pull-credentials";

pub(super) async fn join_token(hub: &ControlPlane) -> String {
    let config = kube::config::Kubeconfig::read_from(hub.kubeconfig()).unwrap();
    let cluster = config.clusters[0].cluster.clone().unwrap();
    let ca = String::from_utf8(BASE64_STANDARD.decode(cluster.certificate_authority_data.unwrap()).unwrap())
        .unwrap();
    let token = hub.kubectl(["-n", "hosted", "create", "token", "windrose-bootstrap"]).await.unwrap();
    JoinToken { server: cluster.server.unwrap(), ca, token: token.trim().to_owned(), broker: None }.encode()
}

/// Has the cluster's agent apply a ConfigMap.
pub(super) async fn deliver(on_hub: &Rest, cluster: &str, name: &str) {
    let manifest =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "default", "name": name}});
    let work = json!({
        "apiVersion": "work.open-cluster-management.io/v1",
        "kind": "ManifestWork",
        "metadata": {"name": name},
        "spec": {"workload": {"manifests": [manifest]}},
    });
    let works = format!("/apis/work.open-cluster-management.io/v1/namespaces/{cluster}/manifestworks");
    eventually(async || on_hub.get(&format!("/api/v1/namespaces/{cluster}")).await).await;
    on_hub.create(&works, work).await;
    wait_for_condition(on_hub, &format!("{works}/{name}"), "Applied", "True").await;
}

pub(super) async fn a_cluster_joins_and_keeps_its_workloads(
    process_group: &ProcessGroup,
    home: &ControlPlane,
    hub: &ControlPlane,
) {
    let at_home = Rest::of(home);
    let on_hub = Rest::of(hub);
    let klusterlet = format!("{KLUSTERLETS}/klusterlet");
    restricted_namespace(home, AGENT).await;
    home.kubectl(["apply", "-k", &format!("{K8S}/agent")]).await.unwrap();
    wait_for_condition(
        &at_home,
        &klusterlet,
        "HubConnectionDegraded",
        "True BootstrapSecretMissing,HubKubeConfigSecretMissing",
    )
    .await;
    let token = join_token(hub).await;
    let server = format!("https://{}", process_group.reserve_address().unwrap());
    let elsewhere = JoinToken { server, ..token.parse().unwrap() }.encode();
    joining::a_mistyped_address_fails_with_its_cause(home, &format!("join --cluster-name edge {elsewhere}"))
        .await;

    let agent_spec = async || {
        let credentials = home.service_account(AGENT, "klusterlet-work-sa").await.unwrap();
        let agent = as_process(process_group, &at_home, AGENT, "klusterlet-agent").await;
        let agent = agent.flag("--hub-kubeconfig-dir", process_group.scratch().join("credentials"));
        agent.flag("--kubeconfig", credentials.kubeconfig())
    };
    let start = async || agent_spec().await.start().await.unwrap();
    let join = format!("join {token}");
    let (agent, printed) = Box::pin(joining::join_and_start(home, &join, &start)).await;
    assert!(!printed.contains("windrose1."), "{printed}");
    for args in [format!("join --cluster-name other {token}"), format!("join {elsewhere}")] {
        let (succeeded, printed) = windrose(home, &args).await;
        assert!(!succeeded && printed.contains("windrose uninstall agent"), "{printed}");
    }
    wait_for_condition(&at_home, &klusterlet, "HubConnectionDegraded", "False HubConnectionFunctional").await;
    deliver(&on_hub, "edge", "greeting").await;
    agent.stop().await.unwrap();
    assert!(!agent.log().contains("forbidden"), "{}", agent.log());
    let ca = rcgen::generate_simple_self_signed(["other".to_owned()]).unwrap().cert.pem();
    let wrong_ca = JoinToken { ca, ..token.parse().unwrap() }.encode();
    joining::is_refused(home, AGENT, &format!("join {wrong_ca}"), "UnknownIssuer").await;
    Box::pin(joining::a_member_takes_only_a_proxy_that_works(home, AGENT, &join, hub.address(), &start))
        .await;
    let spawn = async || agent_spec().await.spawn().unwrap();
    Box::pin(joining::another_hub_at_the_same_address_is_joined_anew(
        home,
        AGENT,
        &join,
        hub.address(),
        spawn,
    ))
    .await;
    a_setting_restricts_the_agent(home, &klusterlet).await;

    for (spec, complaint) in [
        (json!({"namespace": "open-cluster-management-other"}), "namespace cannot change"),
        (json!({"deployOption": {"mode": "Hosted"}}), "cannot become hosted"),
    ] {
        assert!(refusal(home, "klusterlet/klusterlet", spec).await.contains(complaint));
    }
    put_secret(home, "windrose-agent-operator", PULL_SECRET, "key", "value").await;
    at_home
        .merge(&klusterlet, json!({"spec": {"deployOption": {"mode": "Default"}, "namespace": AGENT}}))
        .await;
    wait_for_condition(&at_home, &klusterlet, "Available", "True KlusterletAvailable").await;
    at_home.ensure_absent(&deployment(AGENT, "klusterlet-agent")).await.unwrap();
    assert_eq!(
        at_home.get(&deployment(AGENT, "klusterlet-work-agent")).await.unwrap()["spec"]["replicas"],
        1
    );
    at_home.get(&secret(ADDONS, PULL_SECRET)).await.unwrap();

    put_secret(home, ADDONS, "mine", "key", "value").await;
    at_home.delete(&klusterlet).await;
    wait_until_gone(&at_home, &klusterlet).await;
    let applied_works =
        at_home.list("/apis/work.open-cluster-management.io/v1/appliedmanifestworks").await.unwrap();
    assert_eq!(
        applied_works.iter().map(|applied_work| &applied_work["metadata"]["finalizers"]).collect::<Vec<_>>(),
        [&Value::Null]
    );
    at_home.get("/api/v1/namespaces/default/configmaps/greeting").await.unwrap();
    at_home
        .ensure_absent("/apis/rbac.authorization.k8s.io/v1/clusterroles/windrose:klusterlet:work")
        .await
        .unwrap();
    // The agent's namespace existed before, and the add-ons' namespace is in use.
    assert_namespace_released(&at_home, AGENT).await;
    assert_namespace_released(&at_home, ADDONS).await;
    assert_eq!(home.kubectl(["-n", AGENT, "get", "secrets,leases", "-o", "name"]).await.unwrap(), "");
}

async fn a_setting_restricts_the_agent(home: &ControlPlane, klusterlet: &str) {
    let account = format!("--as=system:serviceaccount:{AGENT}:klusterlet-work-sa");
    let may = async |line: &str| home.kubectl(line.split(' ').chain([account.as_str()])).await.is_ok();
    for (permissions, is_unrestricted) in [(json!("Restricted"), false), (Value::Null, true)] {
        let spec = json!({"workConfiguration": {"permissions": permissions}});
        Rest::of(home).merge(klusterlet, json!({"spec": spec})).await;
        eventually(async || {
            for line in [
                "create priorityclass urgent",
                "create clusterrolebinding more --clusterrole=cluster-admin --user=someone",
                "create clusterrole scraper --verb=get --non-resource-url=/metrics",
            ] {
                let is_allowed = may(&format!("{line} --dry-run=server")).await;
                anyhow::ensure!(is_allowed == is_unrestricted, "{permissions}: {line}: {is_allowed}");
            }
            Ok(())
        })
        .await;
        assert!(may("create configmap settings --dry-run=server").await);
        assert!(may("get pods,events,replicasets,storageclasses -A").await);
    }
}

/// The hub doubles as the managed cluster.
pub(super) async fn a_hosted_agent_gets_tokens_and_outwaits_a_lost_cluster(
    home: &ControlPlane,
    managed: &ControlPlane,
) {
    let at_home = Rest::of(home);
    let on_managed = Rest::of(managed);
    let klusterlet = format!("{KLUSTERLETS}/far");
    let spec = json!({"deployOption": {"mode": "Hosted"}, "namespace": "open-cluster-management-far"});
    at_home.create(KLUSTERLETS, installation("Klusterlet", "far", &spec)).await;
    wait_for_condition(&at_home, &klusterlet, "ReadyToApply", "False KlusterletPrepareFailed").await;
    restricted_namespace(home, "far").await;
    put_secret(home, "far", "external-managed-kubeconfig", "kubeconfig", &kubeconfig_of(managed)).await;
    let applied = wait_for_condition(&at_home, &klusterlet, "Applied", "True KlusterletApplied").await;
    assert!(condition(&applied, "ReadyToApply").starts_with("True KlusterletPrepared"));
    let finalizers = ["cleanup", "hosted-cleanup"].map(|suffix| format!("{PREFIX}/klusterlet-{suffix}"));
    assert_eq!(applied["metadata"]["finalizers"], json!(finalizers));
    let work_agent = deployment("far", "far-work-agent");
    assert_eq!(at_home.get(&work_agent).await.unwrap()["spec"]["replicas"], 0);
    let entries = secret_entries(&at_home, &secret("far", "external-managed-kubeconfig-work")).await;
    let entry = |name: &str| str::from_utf8(&entries.iter().find(|(key, _)| key == name).unwrap().1).unwrap();
    let left = entry("expiration").parse::<jiff::Timestamp>().unwrap().duration_since(jiff::Timestamp::now());
    assert_eq!((left.as_hours() + 12) / 24, 360);
    let account = format!(
        "/api/v1/namespaces/{}/serviceaccounts/{}",
        entry("serviceaccount_namespace"),
        entry("serviceaccount_name")
    );
    assert_eq!(on_managed.get(&account).await.unwrap()["metadata"]["uid"], entry("serviceaccount_uid"));
    let token = entry("token");
    let review = on_managed
        .create("/apis/authentication.k8s.io/v1/tokenreviews", json!({"spec": {"token": token}}))
        .await;
    assert_eq!(
        review["status"]["user"]["username"],
        "system:serviceaccount:open-cluster-management-far:far-work-sa"
    );

    let joined = json!({"kubeconfig": "unreadable", "cluster-name": "far"});
    at_home
        .create(
            "/api/v1/namespaces/far/secrets",
            json!({"metadata": {"name": "hub-kubeconfig-secret"}, "stringData": joined}),
        )
        .await;
    let started = wait_for_object(&at_home, &work_agent, |live| live["spec"]["replicas"] == 1).await;
    assert!(started["spec"].to_string().contains("--spoke-cluster-name=far"));
    wait_for_condition(
        &at_home,
        &klusterlet,
        "HubConnectionDegraded",
        "True BootstrapSecretMissing,HubKubeConfigError",
    )
    .await;

    let moved =
        json!({"deployOption": {"mode": "SingletonHosted"}, "namespace": "open-cluster-management-near"});
    at_home.merge(&klusterlet, json!({"spec": moved})).await;
    let available = wait_for_condition(&at_home, &klusterlet, "Available", "True").await;
    for r#type in ["RegistrationDesiredDegraded", "WorkDesiredDegraded"] {
        assert!(condition(&available, r#type).starts_with("False DeploymentsFunctional"));
    }
    at_home.ensure_absent(&secret("far", "external-managed-kubeconfig-work")).await.unwrap();
    at_home.get(&secret("far", "external-managed-kubeconfig-agent")).await.unwrap();
    wait_until_gone(&on_managed, "/api/v1/namespaces/open-cluster-management-far").await;

    assert!(refusal(home, "klusterlet/far", json!({"deployOption": null})).await.contains("stop being so"));

    at_home.delete(&secret("far", "external-managed-kubeconfig")).await;
    at_home.delete(&klusterlet).await;
    let waiting =
        wait_for_condition(&at_home, &klusterlet, "Applied", "waits for the managed cluster, for up to 5m")
            .await;
    let since = format!("{PREFIX}/managed-resources-eviction-timestamp");
    assert!(waiting["metadata"]["annotations"][&since].is_string());
    at_home.ensure_absent(&deployment("far", "far-agent")).await.unwrap();
    let long_ago = json!({since: "2020-01-01T00:00:00Z"});
    at_home.merge(&klusterlet, json!({"metadata": {"annotations": long_ago}})).await;
    wait_until_gone(&at_home, &klusterlet).await;
    let namespace = at_home.get("/api/v1/namespaces/far").await.unwrap();
    assert_eq!(namespace["metadata"]["deletionTimestamp"], Value::Null);
    on_managed
        .get("/api/v1/namespaces/open-cluster-management-near/serviceaccounts/far-work-sa")
        .await
        .unwrap();
}

pub(super) async fn uninstall_keeps_the_applied_works(home: &ControlPlane) {
    let (succeeded, printed) = windrose(home, "uninstall agent --yes").await;
    for expected in [
        "open-cluster-management-relay/hub-kubeconfig-secret",
        "appliedmanifestworks.work.open-cluster-management.io stays",
        "agent-addon stays: it holds the Secret mine",
    ] {
        assert!(succeeded && printed.contains(expected), "{expected}: {printed}");
    }
    let at_home = Rest::of(home);
    at_home.ensure_absent("/api/v1/namespaces/open-cluster-management-relay").await.unwrap();
    wait_until_gone(&at_home, &format!("{CRDS}/clusterclaims.cluster.open-cluster-management.io")).await;
    at_home.get("/api/v1/namespaces/default/configmaps/greeting").await.unwrap();
}
