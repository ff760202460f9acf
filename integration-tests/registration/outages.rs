//! Time passing and components failing. These cases run in order on a sandbox with short-lived certificates.

use anyhow::ensure;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windrose_api::HubService;
use windrose_certs::Certificate;
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{Options, SYSTEM_NAMESPACE, Sandbox};

use super::joining::signing_request;
use super::{CSRS, Member, condition_summary, taints, work};
use crate::support::{BINARY, Rest, eventually, sandbox};

const AVAILABLE: &str = "ManagedClusterConditionAvailable";

#[tokio::test]
async fn membership_outlasts_certificates_and_outages() {
    let options = Options { clusters: 1, certificate_seconds: 60, ..Options::new(BINARY) };
    let sandbox = Sandbox::start(&options, |_| {}).await.unwrap();
    let member = Member { sandbox: &sandbox, name: "cluster1" };
    let first = certificate(member);
    tokio::join!(
        a_renewal_that_cannot_be_copied_to_files_is_not_asked_for_again(member),
        a_trusted_user_joins_unasked_and_gets_profiles(&sandbox),
    );
    a_cluster_moves_to_another_hub_when_it_is_denied(&sandbox).await;
    works_flow_after_the_first_certificate_has_expired(member, &first).await;
    a_work_without_an_executor_can_be_made_to_need_a_permission(&sandbox).await;
    an_outage_of_ours_gives_a_full_grace_period(&sandbox).await;
    the_agent_reports_that_its_api_server_is_down(&sandbox).await;
}

fn certificate(member: Member<'_>) -> Certificate {
    Certificate::parse(&std::fs::read(member.credentials_dir().join("tls.crt")).unwrap()).unwrap()
}

async fn a_renewal_that_cannot_be_copied_to_files_is_not_asked_for_again(member: Member<'_>) {
    let agent = member.sandbox.process("cluster1-agent").unwrap();
    let obstacle = member.credentials_dir().join(".tls.key.new");
    let renewals_after = async |failures| {
        eventually(async || {
            ensure!(agent.log().matches("writing to --hub-kubeconfig-dir").count() >= failures, "too few");
            Ok(())
        })
        .await;
        member.csrs().await.iter().filter(|csr| csr["metadata"]["name"] != "usurper").count()
    };
    eventually(async || Ok(std::fs::create_dir(&obstacle)?)).await;
    let first = renewals_after(1).await;
    member
        .wait_for_cluster(|cluster| {
            condition_summary(cluster, "ClusterCertificateRotated") == "False ClientCertificateUpdateFailed"
        })
        .await;
    assert_eq!(renewals_after(3).await, first);
    std::fs::remove_dir(obstacle).unwrap();
}

async fn works_flow_after_the_first_certificate_has_expired(member: Member<'_>, first: &Certificate) {
    eventually(async || {
        ensure!(Timestamp::now() > first.not_after + SignedDuration::from_secs(1), "it is still valid");
        Ok(())
    })
    .await;
    assert_ne!(certificate(member).fingerprint, first.fingerprint);
    member.deploy().await;
    let is_renewal =
        |csr: &Value| csr["status"]["conditions"][0]["reason"] == "AutoApprovedByHubCSRApprovingController";
    assert!(member.csrs().await.iter().any(is_renewal));
}

async fn a_trusted_user_joins_unasked_and_gets_profiles(sandbox: &Sandbox) {
    let credentials = sandbox
        .hub()
        .install_identity(&ServiceIdentity::of_service(HubService::Registration, SYSTEM_NAMESPACE))
        .await
        .unwrap();
    // This replica's settings differ from those of the sandbox's own, so the two must not share the clusters.
    let args = ["serve", "registration", "--disable-leader-election"];
    let second = sandbox.process_group().windrose("second-registration", BINARY, args).unwrap();
    let second = second
        .flag("--kubeconfig", credentials.kubeconfig())
        .flag("--listen", sandbox.process_group().reserve_address().unwrap().to_string());
    let second = second
        .flag("--auto-approved-csr-users", "system:serviceaccount:windrose-system:windrose-bootstrap,admin");
    let _second = second
        .flag("--feature-gates", "ManagedClusterAutoApproval=true,ClusterProfile=true")
        .flag("--labels", "team=fleet")
        .start()
        .await
        .unwrap();

    let member = Member { sandbox, name: "trusted" };
    member.hub().create(CSRS, signing_request("usurper", "cluster1", "cluster1")).await;
    let _agent = member
        .process_spec()
        .await
        .flag("--cluster-annotations", "agent.open-cluster-management.io/a=b,other=c")
        .spawn()
        .unwrap();
    member.wait_for_state("Available", "").await;
    let annotations = member.wait_for_cluster(|_| true).await["metadata"]["annotations"].take();
    assert!(annotations["open-cluster-management.io/automatically-accepted-on"].is_string());
    assert_eq!(
        (&annotations["agent.open-cluster-management.io/a"], &annotations["other"]),
        (&json!("b"), &Value::Null)
    );
    assert_eq!(member.hub().get(&format!("{CSRS}/usurper")).await.unwrap()["status"], json!({}));
    member.hub().delete(&format!("{CSRS}/usurper")).await;

    let profile = "/apis/multicluster.x-k8s.io/v1alpha1/namespaces/default/clusterprofiles/trusted";
    member.command("label cluster.open-cluster-management.io/clusterset=sandbox").await.unwrap();
    eventually(async || {
        let profile = member.hub().get(profile).await?;
        ensure!(
            condition_summary(&profile, "ControlPlaneHealthy").starts_with("True")
                && condition_summary(&profile, "Joined").starts_with("True"),
            "{profile}"
        );
        let namespace = member.hub().get("/api/v1/namespaces/trusted").await?;
        ensure!(namespace["metadata"]["labels"]["team"] == "fleet", "{namespace}");
        ensure!(profile["status"]["version"]["kubernetes"].is_string(), "{profile}");
        ensure!(profile["metadata"]["labels"]["multicluster.x-k8s.io/clusterset"] == "sandbox", "{profile}");
        Ok(())
    })
    .await;
    member.command("label cluster.open-cluster-management.io/clusterset-").await.unwrap();
    eventually(async || member.hub().ensure_absent(profile).await).await;
}

async fn a_cluster_moves_to_another_hub_when_it_is_denied(own: &Sandbox) {
    let [first, second] = [own, sandbox().await].map(|sandbox| Member { sandbox, name: "mover" });
    let mut agent = own.process_group().program("mover-agent", BINARY).args([
        "agent",
        "registration",
        "--cluster-name=mover",
    ]);
    let mut files = Vec::new();
    for member in [first, second] {
        let bootstrap = member
            .sandbox
            .hub()
            .install_identity(&ServiceIdentity::of_bootstrap(SYSTEM_NAMESPACE))
            .await
            .unwrap();
        agent = agent.flag("--bootstrap-kubeconfigs", bootstrap.kubeconfig());
        files.push(bootstrap.kubeconfig().to_owned());
    }
    let agent = agent
        .flag("--kubeconfig", own.clusters()[0].kubeconfig())
        .flag("--hub-kubeconfig-dir", first.credentials_dir());
    let agent = first.join(agent.flag("--feature-gates", "MultipleHubs=true")).await;
    first.command("deny").await.unwrap();
    second.accept().await;

    // The agent stays with the hub that it has, even once the first would have it again.
    agent.stop().await.unwrap();
    first.hub().merge(&first.path(), json!({"spec": {"hubAcceptsClient": true}})).await;
    let lease = "/apis/coordination.k8s.io/v1/namespaces/mover/leases/managed-cluster-lease";
    let restarted = Timestamp::now();
    agent.restart().await.unwrap();
    eventually(async || {
        let renewed = second.hub().get(lease).await?["spec"]["renewTime"].take();
        ensure!(serde_json::from_value::<Timestamp>(renewed)? > restarted, "it has not come back");
        Ok(())
    })
    .await;

    std::fs::copy(&files[1], &files[0]).unwrap();
    assert!(agent.exited().await.success(), "a new bootstrap kubeconfig ends the agent");
}

async fn a_work_without_an_executor_can_be_made_to_need_a_permission(sandbox: &Sandbox) {
    let policies = windrose_admission::policies(true).into_iter().map(|(policy, _)| policy);
    sandbox.hub().apply(policies).await.unwrap();
    for line in [
        "create role writer --verb=create --resource=manifestworks",
        "create rolebinding writer --role=writer --user=writer",
    ] {
        sandbox.hub().kubectl(line.split(' ')).await.unwrap();
    }
    eventually(async || {
        let args = "create --as=writer --dry-run=server -f -".split(' ');
        let work = work("plain", "plain");
        let outcome = sandbox.hub().kubectl_with_input(args, &work.to_string()).await;
        let expected = "system:serviceaccount::klusterlet-work-sa needs execute-as";
        ensure!(outcome.as_ref().is_err_and(|error| error.to_string().contains(expected)), "{outcome:?}");
        Ok(())
    })
    .await;
}

/// The cluster has no agent, so it is certain to be marked. The question is when.
async fn an_outage_of_ours_gives_a_full_grace_period(sandbox: &Sandbox) {
    let member = Member { sandbox, name: "silent" };
    let hub = Rest::of(sandbox.hub());
    let registration = sandbox.process("registration").unwrap();
    let cluster = json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster",
        "metadata": {"name": "silent"},
                         "spec": {"hubAcceptsClient": true, "leaseDurationSeconds": 1}});
    hub.create(super::CLUSTERS, cluster).await;
    let lease = "/apis/coordination.k8s.io/v1/namespaces/silent/leases/managed-cluster-lease";
    eventually(async || hub.get(lease).await).await;
    let long_ago = json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}});
    hub.merge(lease, long_ago).await;
    member
        .wait_for_cluster(|live| {
            condition_summary(live, "ManagedClusterConditionClockSynced")
                == "False ManagedClusterClockOutOfSync"
        })
        .await;

    let revive = async || {
        let available = json!({"type": AVAILABLE, "status": "True", "reason": "Test", "message": "",
            "lastTransitionTime": Timestamp::UNIX_EPOCH});
        let accepted = json!({"type": "HubAcceptedManagedCluster", "status": "True", "reason": "Test",
            "message": "", "lastTransitionTime": Timestamp::UNIX_EPOCH});
        hub.merge(
            &format!("{}/status", member.path()),
            json!({"status": {"conditions": [available, accepted]}}),
        )
        .await;
    };
    let is_marked_a_grace_period_after = async |recovery: Timestamp| {
        let marked = member
            .wait_for_cluster(|live| {
                condition_summary(live, AVAILABLE) == "Unknown ManagedClusterLeaseUpdateStopped"
                    && taints(live) == ["unreachable"]
            })
            .await;
        let condition = marked["status"]["conditions"]
            .as_array()
            .unwrap()
            .iter()
            .find(|condition| condition["type"] == AVAILABLE)
            .unwrap();
        let at: Timestamp = condition["lastTransitionTime"].as_str().unwrap().parse().unwrap();
        assert!(at.as_second() >= recovery.as_second() + 5, "marked at {at}, and recovered at {recovery}");
    };

    registration.kill();
    revive().await;
    let restarted = Timestamp::now();
    registration.restart().await.unwrap();
    is_marked_a_grace_period_after(restarted).await;

    revive().await;
    sandbox.hub().api_server().kill();
    eventually(async || {
        let is_failure =
            |line: &&str| line.contains("cannot watch") && line.contains(r#""resource":"leases""#);
        ensure!(registration.log().lines().filter(is_failure).count() >= 6, "the outage is short");
        Ok(())
    })
    .await;
    let restarted = Timestamp::now();
    sandbox.hub().api_server().restart().await.unwrap();
    is_marked_a_grace_period_after(restarted).await;
}

/// The agent runs on the hub's API server, so that it keeps its Secret.
async fn the_agent_reports_that_its_api_server_is_down(sandbox: &Sandbox) {
    let member = Member { sandbox, name: "hosted" };
    sandbox.hub().kubectl(["create", "namespace", "hosted"]).await.unwrap();
    let process_spec = member.process_spec().await.flag("--kubeconfig", sandbox.hub().kubeconfig());
    let _agent = member.join(process_spec.flag("--cluster-healthcheck-period", "1s")).await;
    sandbox.clusters()[0].api_server().kill();
    member
        .wait_for_cluster(|cluster| {
            condition_summary(cluster, AVAILABLE) == "False ManagedClusterKubeAPIServerUnavailable"
                && taints(cluster) == ["unavailable"]
        })
        .await;
}
