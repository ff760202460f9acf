//! What a team gets by default, and what an administrator adds and takes away.

use serde_json::{Value, json};
use windrose_sandbox::Sandbox;

use super::{Team, administer, assert_refused, cluster};
use crate::agent::objects::{cluster_scoped, with};
use crate::support::{BINARY, Cli, Fleet, Rest, config_map, eventually, sandbox};

#[tokio::test]
async fn under_the_driver_kube() {
    a_grant_is_widened_and_withdrawn(sandbox().await).await;
}

pub(crate) async fn a_grant_is_widened_and_withdrawn(sandbox: &Sandbox) {
    let team = Team::create(sandbox, "granted").await;
    let cluster = cluster(sandbox);
    let namespace = cluster_scoped("v1", "Namespace", "granted", json!({}));
    let own = team.config_map("own", "1");
    team.deploy("app", &[namespace.clone(), own.clone()]).await.unwrap();
    assert_eq!(
        cluster.get(&namespace).await["metadata"]["labels"]["pod-security.kubernetes.io/enforce"],
        "baseline"
    );
    team.until_described("app app", "the team granted").await;

    let abroad = with(&own, json!({"metadata": {"namespace": "granted-jobs"}}));
    let class = cluster_scoped("scheduling.k8s.io/v1", "PriorityClass", "granted", json!({"value": 1}));
    let wider = [own.clone(), abroad.clone(), class.clone()];
    let flags = "granted --target-namespace granted-jobs --kind PriorityClass.scheduling.k8s.io";
    assert_refused(team.deploy("app", &wider).await, &format!("`windrose team grant {flags}`"));
    administer(sandbox, &format!("grant {flags}")).await.unwrap();
    eventually(async || team.deploy("app", &wider).await.map_err(anyhow::Error::msg)).await;

    // A pause does not delay a withdrawal, and what is withdrawn is no longer the team's to delete.
    team.windrose("rollout pause app", &[]).await.unwrap();
    administer(sandbox, &format!("revoke {flags}")).await.unwrap();
    team.until_described("app app", "is not granted to the team granted").await;
    team.windrose("delete app app --wait", &[]).await.unwrap();
    assert_eq!(cluster.get(&own).await, Value::Null);
    for kept in [&namespace, &abroad, &class] {
        let metadata = cluster.get(kept).await["metadata"].take();
        assert!(metadata["uid"].is_string() && metadata["ownerReferences"][0].is_null(), "{metadata}");
    }
}

#[tokio::test]
async fn an_administrators_rollout_runs_as_the_team_once_the_team_changes_it() {
    let sandbox = sandbox().await;
    let team = Team::create(sandbox, "heir").await;
    let abroad = with(&team.config_map("heirloom", "1"), json!({"metadata": {"namespace": "default"}}));
    Cli(sandbox).run("deploy app -n heir -f - --timeout 3m", &abroad.to_string()).await.unwrap();
    team.until_described("app app", "Runs as:       administrator").await;
    team.windrose("rollout pause app", &[]).await.unwrap();
    team.windrose("rollout resume app", &[]).await.unwrap();
    let mut doctor = tokio::process::Command::new(BINARY);
    let printed = doctor.args(["doctor", "-n", "heir"]).envs(sandbox.env()).output().await.unwrap().stdout;
    assert!(
        String::from_utf8(printed)
            .unwrap()
            .contains("as administrator on the clusters, and not as a team: heir/app")
    );

    team.deploy("app", &[team.config_map("own", "1")]).await.unwrap();
    team.until_described("app app", "the team heir").await;
    cluster(sandbox)
        .until(&abroad, |live| {
            live["data"]["value"] == "1" && live["metadata"]["ownerReferences"][0].is_null()
        })
        .await;
}

#[tokio::test]
async fn a_cluster_whose_agent_knows_no_teams_gets_no_work_of_one() {
    let sandbox = sandbox().await;
    let fleet = Fleet::new(sandbox.hub(), "unconfined", 1).await;
    let template = json!({"workload": {"manifests": [config_map("app", "1")]},
        "executor": windrose_api::work::Executor::of_team("unconfined")});
    let team = Team {
        sandbox,
        name: "unconfined",
        account: sandbox.hub().service_account("unconfined", "a").await.unwrap(),
    };
    sandbox.hub().apply([team.rollout("app", "all", &template)]).await.unwrap();
    eventually(async || {
        let described = Cli(sandbox).ok("describe rollout app -n unconfined").await;
        anyhow::ensure!(
            described.contains("its agent cannot keep a team within its namespaces"),
            "{described}"
        );
        Ok(())
    })
    .await;
    let works =
        format!("/apis/work.open-cluster-management.io/v1/namespaces/{}/manifestworks", fleet.cluster(1));
    assert_eq!(Rest::of(sandbox.hub()).list(&works).await.unwrap(), [Value::Null; 0]);
}
