//! A credential that is revoked grants no access.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::json;
use windrose_certs::JoinToken;

use super::{CLUSTERS, Member, condition_summary};
use crate::support::{Cli, consistently, eventually, sandbox};

/// Copies the agent's credentials, as a thief would.
fn steal(member: Member<'_>, name: &str) -> PathBuf {
    let copy = member.sandbox.process_group().scratch().join(format!("{}-{name}", member.name));
    std::fs::create_dir(&copy).unwrap();
    for file in ["kubeconfig", "tls.crt", "tls.key"] {
        std::fs::copy(member.credentials_dir().join(file), copy.join(file)).unwrap();
    }
    copy.join("kubeconfig")
}

async fn grants_no_access(member: Member<'_>, kubeconfig: &Path) -> anyhow::Result<()> {
    let kubeconfig = format!("--kubeconfig={}", kubeconfig.display());
    let name = member.name;
    for question in [
        format!("list manifestworks -n {name}"),
        format!("get managedcluster/{name}"),
        "create certificatesigningrequests".to_owned(),
    ] {
        let args = ["auth", "can-i", &kubeconfig].into_iter().chain(question.split(' '));
        ensure!(member.sandbox.hub().kubectl(args).await.is_err(), "it may {question}");
    }
    Ok(())
}

#[tokio::test]
async fn a_certificate_is_dead_once_its_agent_is_replaced_or_its_cluster_removed() {
    let member = Member { sandbox: sandbox().await, name: "reused" };
    let agent = member.join(member.process_spec().await).await;
    let first = steal(member, "first");
    assert!(grants_no_access(member, &first).await.is_err());

    // The same id asks again with a new key, and is approved with kubectl alone.
    drop(agent);
    member.cluster().delete("/api/v1/namespaces/reused/secrets/hub-kubeconfig-secret").await;
    let agent = member.process_spec().await.spawn().unwrap();
    let request = eventually(async || {
        let open = member.csrs().await.into_iter().find(|request| request["status"]["conditions"].is_null());
        Ok(open.context("it has not asked")?["metadata"]["name"].take())
    })
    .await;
    member.sandbox.hub().kubectl(["certificate", "approve", request.as_str().unwrap()]).await.unwrap();
    member.deploy().await;
    eventually(async || grants_no_access(member, &first).await).await;

    // The name is accepted again before any agent has asked for it, and with its namespace gone.
    let second = steal(member, "second");
    member.command("remove --yes").await.unwrap();
    drop(agent);
    member.sandbox.hub().kubectl(["delete", "namespace", "reused"]).await.unwrap();
    let cluster = json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster",
        "metadata": {"name": "reused"}, "spec": {"hubAcceptsClient": true}});
    member.hub().create(CLUSTERS, cluster).await;
    member
        .wait_for_cluster(|cluster| {
            condition_summary(cluster, "HubAcceptedManagedCluster").starts_with("True")
        })
        .await;
    consistently(async || grants_no_access(member, &second).await).await;

    let _agent = member.process_spec().await.spawn().unwrap();
    eventually(async || {
        let printed = member.command("accept").await.map_err(anyhow::Error::msg)?;
        ensure!(printed.contains("approved"), "{printed}");
        Ok(())
    })
    .await;
    member.wait_for_state("Available", "").await;
    for stolen in [first, second] {
        grants_no_access(member, &stolen).await.unwrap();
    }
}

#[tokio::test]
async fn a_join_token_works_for_its_own_name_until_it_is_revoked() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let join_token: JoinToken =
        cli.ok("cluster token named").await.split_whitespace().last().unwrap().parse().unwrap();
    let ask = async |object: &serde_json::Value| {
        let args =
            ["create", "--validate=false", "--dry-run=server", "-f", "-", "--token", &join_token.token];
        sandbox.hub().kubectl_with_input(args, &object.to_string()).await
    };
    let cluster = |name| json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster", "metadata": {"name": name}});
    let request = |name| super::joining::signing_request("by-token", name, name);
    for (own, other) in [(cluster("named"), cluster("unnamed")), (request("named"), request("unnamed"))] {
        ask(&own).await.unwrap();
        assert!(
            ask(&other).await.unwrap_err().to_string().contains("this join token is for the cluster named")
        );
    }

    let listed = cli.ok("cluster token --list").await;
    let id = listed.lines().find(|row| row.contains(" named ")).unwrap().split(' ').next().unwrap();
    cli.ok(&format!("cluster token --revoke {id}")).await;
    assert!(!cli.ok("cluster token --list").await.contains(id));
    assert!(
        cli.run(&format!("cluster token --revoke {id}"), "")
            .await
            .unwrap_err()
            .contains("there is no join token")
    );
    eventually(async || {
        ensure!(ask(&cluster("named")).await.is_err(), "the token still works");
        Ok(())
    })
    .await;

    let stranger = sandbox.hub().service_account("default", "stranger").await.unwrap();
    for flags in ["named", "--list", "--revoke x"] {
        let refusal =
            cli.run(&format!("cluster token {flags} --token {}", stranger.token()), "").await.unwrap_err();
        assert!(refusal.contains("you may not create serviceaccounts/token"), "{refusal}");
    }
}

#[tokio::test]
async fn an_agents_features_go_when_another_kind_of_agent_reports() {
    let member = Member { sandbox: sandbox().await, name: "swapped" };
    let agent = member.join(member.process_spec().await).await;
    member.wait_for_cluster(|cluster| cluster["status"]["agentFeatures"].is_array()).await;
    drop(agent);
    let available = json!({"type": "ManagedClusterConditionAvailable", "status": "True", "reason": "Other",
        "message": "from another agent", "lastTransitionTime": jiff::Timestamp::now()});
    member
        .hub()
        .merge(&format!("{CLUSTERS}/swapped/status"), json!({"status": {"conditions": [available]}}))
        .await;
    member.wait_for_cluster(|cluster| cluster["status"]["agentFeatures"].is_null()).await;
}
