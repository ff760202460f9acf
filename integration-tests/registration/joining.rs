//! From a join token to a certificate, and what that certificate permits.

use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, ensure};
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use windrose_certs::{Certificate, JoinToken, PrivateKey, Subject};

use super::{CSRS, Member, condition_summary, taints, work};
use crate::support::{BINARY, Cli, eventually, sandbox};

/// A CSR, labelled for the cluster `label`, for the identity of an agent of `cluster`.
pub(super) fn signing_request(name: &str, label: &str, cluster: &str) -> Value {
    let group = format!("system:open-cluster-management:{cluster}");
    let subject = Subject { user: format!("{group}:rival"), groups: vec![group], units: Vec::new() };
    let pem = PrivateKey::generate().unwrap().request(&subject, &[]).unwrap();
    json!({
        "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest",
        "metadata": {"name": name, "labels": {"open-cluster-management.io/cluster-name": label}},
        "spec": {"request": ByteString(pem.into()), "signerName": "kubernetes.io/kube-apiserver-client",
            "usages": ["client auth"]},
    })
}

/// Makes the requests of `clusteradm get token`, `join` and `accept`.
#[tokio::test]
async fn a_cluster_joins_with_clusteradms_account_and_is_accepted_its_way() {
    let member = Member { sandbox: sandbox().await, name: "clusteradm" };
    let hub = member.sandbox.hub();
    let user = "system:serviceaccount:open-cluster-management:agent-registration-bootstrap";
    for (request, is_allowed) in [
        ("get configmaps/cluster-info -n kube-public", true),
        ("get configmaps/kube-root-ca.crt -n kube-public", true),
        ("watch managedclusters.cluster.open-cluster-management.io", true),
        ("list certificatesigningrequests", true),
        ("get configmaps/other -n kube-public", false),
    ] {
        let answer = hub.kubectl(["auth", "can-i", "--as", user].into_iter().chain(request.split(' '))).await;
        assert_eq!(answer.is_ok(), is_allowed, "{request}");
    }
    let labelled = json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster",
        "metadata": {"name": "labelled", "labels": {"env": "prod"}}, "spec": {"hubAcceptsClient": false}});
    let file = member.sandbox.process_group().scratch().join("labelled-cluster.json");
    std::fs::write(&file, labelled.to_string()).unwrap();
    let refusal = hub.kubectl(["create", "--as", user, "-f", file.to_str().unwrap()]).await.unwrap_err();
    assert!(format!("{refusal:#}").contains("invited-clusters"), "{refusal:#}");

    let account =
        hub.service_account("open-cluster-management", "agent-registration-bootstrap").await.unwrap();
    let cluster = member.sandbox.clusters().last().unwrap();
    cluster.kubectl(["create", "namespace", member.name]).await.unwrap();
    let _agent = (member.sandbox.process_group().program("clusteradm-agent", BINARY))
        .args(["agent", "--cluster-name", member.name, "--namespace", member.name])
        .env("KUBECONFIG", cluster.kubeconfig())
        .flag("--bootstrap-kubeconfig", account.kubeconfig())
        .flag("--hub-kubeconfig-dir", "clusteradm-credentials")
        .spawn()
        .unwrap();
    member.wait_for_state("Pending", "awaiting acceptance").await;
    let requests = format!("{CSRS}?labelSelector=open-cluster-management.io/cluster-name={}", member.name);
    let request = eventually(async || member.hub().list(&requests).await?.pop().context("no request")).await;
    assert_eq!(request["spec"]["username"], user);
    hub.kubectl(["certificate", "approve", request["metadata"]["name"].as_str().unwrap()]).await.unwrap();
    let accepted = r#"{"spec":{"hubAcceptsClient":true}}"#;
    hub.kubectl(["patch", "managedcluster", member.name, "--type=merge", "-p", accepted]).await.unwrap();
    member.wait_for_state("Available", "").await;
    member.command("remove --yes").await.unwrap();
}

#[tokio::test]
async fn the_printed_join_token_joins_and_accepting_shows_who_asked() {
    let member = Member { sandbox: sandbox().await, name: "printed" };
    let command = member.command("token --ttl 10m").await.unwrap();
    let cluster = &member.sandbox.clusters()[2];
    assert_eq!(command.lines().count(), 1);
    cluster.kubectl(["create", "namespace", "printed"]).await.unwrap();
    let words: Vec<_> = command.split_whitespace().collect();
    let ["windrose", "join", "--cluster-name", name, join_token] = words[..] else { panic!("{command}") };
    let agent = member.sandbox.process_group().program("printed-agent", BINARY);
    let agent = agent.args(["agent", "--cluster-name", name, "--join", join_token]);
    let agent = agent
        .env("KUBECONFIG", cluster.kubeconfig())
        .flag("--hub-kubeconfig-dir", "hub-credentials")
        .flag("--namespace", "printed")
        .flag("--agent-id", "x")
        .spawn()
        .unwrap();

    let printed = member.accept().await;
    assert!(
        printed.contains("by system:serviceaccount:windrose-system:windrose-bootstrap for the agent x"),
        "{printed}"
    );
    assert!(
        agent.log().contains(printed.lines().next().unwrap().rsplit(' ').next().unwrap()),
        "the keys differ"
    );
    assert!(!agent.log().contains(command.split_whitespace().last().unwrap()));
    let joined = member
        .wait_for_cluster(|live| {
            taints(live).is_empty() && !condition_summary(live, "ClusterCertificateRotated").is_empty()
        })
        .await;
    assert_eq!(condition_summary(&joined, "HubAcceptedManagedCluster"), "True HubClusterAdminAccepted");
    assert_eq!(condition_summary(&joined, "ClusterCertificateRotated"), "True ClientCertificateUpdated");
    assert_eq!(condition_summary(&joined, "ManagedClusterJoined"), "True ManagedClusterJoined");
    assert_eq!(joined["metadata"]["labels"]["cluster.open-cluster-management.io/clusterset"], "default");

    let secret =
        member.cluster().get("/api/v1/namespaces/printed/secrets/hub-kubeconfig-secret").await.unwrap();
    let keys = ["agent-name", "bundle.key", "cluster-name", "kubeconfig", "tls.crt", "tls.key"];
    assert!(secret["data"].as_object().unwrap().keys().eq(keys));
    let files = member.sandbox.process_group().scratch().join("hub-credentials");
    assert_eq!(keys.map(|key| files.join(key).metadata().unwrap().permissions().mode() & 0o777), [0o600; 6]);
    let mut subject = Certificate::parse(&std::fs::read(files.join("tls.crt")).unwrap()).unwrap().subject;
    subject.groups.sort();
    assert_eq!(subject.user.rsplit_once('.').unwrap().0, "system:open-cluster-management:printed:x");
    assert_eq!(
        subject.groups,
        ["managed-clusters", "printed"].map(|group| format!("system:open-cluster-management:{group}"))
    );
    let request = member.csrs().await.remove(0);
    assert!(request["metadata"]["name"].as_str().unwrap().starts_with("printed-"));
    assert_eq!(request["spec"]["signerName"], "kubernetes.io/kube-apiserver-client");
    assert_eq!(request["spec"]["usages"], json!(["digital signature", "key encipherment", "client auth"]));
    member.deploy().await;

    member.cluster().delete("/api/v1/namespaces/printed/secrets/hub-kubeconfig-secret").await;
    assert!(agent.exited().await.success());
}

#[tokio::test]
async fn an_agent_trusts_only_the_ca_in_its_join_token() {
    let member = Member { sandbox: sandbox().await, name: "misled" };
    let mut join_token: JoinToken =
        member.command("token").await.unwrap().split_whitespace().last().unwrap().parse().unwrap();
    join_token.ca = std::fs::read_to_string(member.sandbox.ca_file()).unwrap();
    let agent = member.process_spec().await.env("WINDROSE_JOIN", join_token.encode()).spawn().unwrap();
    eventually(async || {
        ensure!(agent.log().contains("invalid peer certificate"), "{}", agent.log());
        Ok(())
    })
    .await;
    member.hub().ensure_absent(&member.path()).await.unwrap();
}

#[tokio::test]
async fn an_agent_that_is_killed_at_each_step_asks_once() {
    let member = Member { sandbox: sandbox().await, name: "killed" };
    let secret = "/api/v1/namespaces/killed/secrets/hub-kubeconfig-secret";
    let run_until = async |step: &dyn Fn(&Value, &[Value]) -> bool| {
        let _agent = member.process_spec().await.spawn().unwrap();
        eventually(async || {
            ensure!(
                step(&member.cluster().get(secret).await?["data"], &member.csrs().await),
                "the step is not reached"
            );
            Ok(())
        })
        .await;
    };
    run_until(&|stored, _| stored["cluster-name"].is_string()).await;
    run_until(&|stored, _| stored["pending.key"].is_string()).await;
    run_until(&|_, requests| !requests.is_empty()).await;
    // Approved while the agent is dead, and not accepted yet.
    let name = member.csrs().await[0]["metadata"]["name"].as_str().unwrap().to_owned();
    member.sandbox.hub().kubectl(["certificate", "approve", &name]).await.unwrap();
    run_until(&|stored, _| stored["tls.crt"].is_string()).await;
    std::fs::remove_dir_all(member.credentials_dir()).unwrap();

    let agent = member.process_spec().await.spawn().unwrap();
    eventually(async || {
        ensure!(agent.log().contains("waiting for the hub to accept the cluster"), "{}", agent.log());
        Ok(())
    })
    .await;
    member.command("accept").await.unwrap();
    member.wait_for_state("Available", "").await;
    agent.restart().await.unwrap();
    assert_eq!(member.csrs().await.len(), 1);
}

#[tokio::test]
async fn a_denied_request_is_given_up_and_a_later_one_can_be_accepted() {
    let member = Member { sandbox: sandbox().await, name: "refused" };
    let agent = member.process_spec().await.spawn().unwrap();
    member.wait_for_state("Pending", "awaiting acceptance").await;
    assert!(agent.admin_get("/readyz").await.unwrap_err().to_string().contains("hub-kube-config"));
    assert!(member.command("deny").await.unwrap().starts_with("denied refused-"));
    eventually(async || {
        ensure!(member.csrs().await.len() == 2, "it has not asked again");
        Ok(())
    })
    .await;
    member.wait_for_state("Denied", "").await;
    assert_eq!(condition_summary(&member.wait_for_cluster(|_| true).await, "HubAcceptedManagedCluster"), "");
    member.command("accept").await.unwrap();
    member.wait_for_state("Available", "").await;
}

#[tokio::test]
async fn a_rival_for_a_name_is_approved_only_by_name() {
    let member = Member { sandbox: sandbox().await, name: "contested" };
    let _agent = member.process_spec().await.spawn().unwrap();
    member.wait_for_state("Pending", "awaiting acceptance").await;
    let own = member.csrs().await[0]["metadata"]["name"].as_str().unwrap().to_owned();
    member.hub().create(CSRS, signing_request("rival", "contested", "contested")).await;
    assert!(member.command("accept").await.unwrap_err().contains("several agents ask for this name"));

    member.command(&format!("accept --request {own}")).await.unwrap();
    member.wait_for_state("Available", "another agent asks for this name").await;
    assert!(member.command("accept").await.unwrap_err().contains("given this name before"));
    assert_eq!(member.hub().get(&format!("{CSRS}/rival")).await.unwrap()["status"], json!({}));
}

#[tokio::test]
async fn an_agent_can_touch_only_its_own_cluster() {
    let agent = Member { sandbox: sandbox().await, name: "cluster1" };
    agent.kubectl("get manifestworks -n cluster1", "").await.unwrap();
    for line in [
        "get manifestworks -n cluster2",
        "get managedcluster cluster2",
        "get managedclusters",
        "get lease managed-cluster-lease -n cluster2",
        "get certificatesigningrequests",
    ] {
        agent.wait_until_forbidden(line).await;
    }
    let stolen =
        agent.kubectl("create -f -", &signing_request("stolen", "cluster2", "cluster2").to_string()).await;
    assert!(stolen.unwrap_err().contains("may ask for its own cluster only"));
    agent
        .kubectl("create -f -", &signing_request("disguised", "cluster1", "cluster2").to_string())
        .await
        .unwrap();
    for cluster in ["cluster1", "cluster2"] {
        let accepted = Cli(agent.sandbox).ok(&format!("cluster accept {cluster} --dry-run")).await;
        assert!(!accepted.contains("approved"), "{accepted}");
    }

    agent.hub().create(&agent.works(), work("guarded", "guarded")).await;
    let cluster = agent.path();
    let work = format!("{}/guarded", agent.works());
    let taint = json!([{"key": "own", "effect": "NoSelect"}]);
    for (path, patch, expected) in [
        (
            &cluster,
            json!({"metadata": {"labels": {"cluster.open-cluster-management.io/clusterset": "default"}}}),
            Some("metadata.labels"),
        ),
        (&cluster, json!({"metadata": {"labels": {"tier": "secrets"}}}), Some("metadata.labels")),
        (
            &cluster,
            json!({"metadata": {"annotations": {"windrose.dev/agent": null}}}),
            Some("metadata.annotations"),
        ),
        (&cluster, json!({"spec": {"taints": taint}}), Some("spec.taints")),
        (&cluster, json!({"metadata": {"annotations": {"agent.open-cluster-management.io/a": "b"}}}), None),
        (
            &work,
            json!({"metadata": {"labels": {"work.open-cluster-management.io/manifestworkreplicaset": "a.b"}}}),
            Some("metadata.labels"),
        ),
    ] {
        let outcome = eventually(async || {
            let mut object = agent.hub().get(path).await?;
            json_patch::merge(&mut object, &patch);
            let outcome =
                agent.kubectl("replace --dry-run=server --validate=false -f -", &object.to_string()).await;
            ensure!(!outcome.as_ref().is_err_and(|error| error.contains("Conflict")), "{outcome:?}");
            Ok(outcome)
        })
        .await;
        match expected {
            Some(field) => {
                assert!(outcome.unwrap_err().contains(&format!("denied request: {field}")), "{patch}");
            }
            None => drop(outcome.unwrap()),
        }
    }
}
