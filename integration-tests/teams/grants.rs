//! What a team gets by default, and what an administrator adds and takes away.

use serde_json::{Value, json};
use windrose_sandbox::Sandbox;

use super::{Team, administer, assert_refused, cluster};
use crate::agent::objects::{RBAC_API, cluster_scoped, configured, with};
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

    let read = team.config_map("read", "seen-by-a-rule");
    let rule = json!({"type": "CEL", "condition": "Degraded", "celExpressions": ["true"],
        "messageExpression": "object.data.value"});
    let configs = configured(&[&read], &json!({"conditionRules": [rule]}));
    let template = with(&configs, json!({"workload": {"manifests": [read]}}));
    team.windrose("apply -f -", &[team.rollout("reader", "app", &template)]).await.unwrap();
    team.until_described("rollout reader", "seen-by-a-rule").await;
    team.windrose("delete rollout reader --wait", &[]).await.unwrap();

    let abroad = with(&own, json!({"metadata": {"namespace": "granted-jobs"}}));
    let class = cluster_scoped("scheduling.k8s.io/v1", "PriorityClass", "granted", json!({"value": 1}));
    let rules =
        json!([{"apiGroups": ["scheduling.k8s.io"], "resources": ["priorityclasses"], "verbs": ["list"]}]);
    let role = cluster_scoped(RBAC_API, "ClusterRole", "granted", json!({"rules": rules}));
    let wider = [own.clone(), abroad.clone(), class.clone(), role];
    let flags = "granted --target-namespace granted-jobs --kind ClusterRole.rbac.authorization.k8s.io \
                 --kind PriorityClass.scheduling.k8s.io";
    assert_refused(team.deploy("app", &wider).await, &format!("`windrose team grant {flags}`"));
    let misspelt = administer(sandbox, "grant granted --kind PriorityClas.scheduling.k8s.io").await;
    assert_refused(misspelt, "has no kind PriorityClas; it has PriorityClass");
    administer(sandbox, &format!("grant {flags}")).await.unwrap();
    eventually(async || team.deploy("app", &wider).await.map_err(anyhow::Error::msg)).await;

    let role = |kind, group: &str, resource: &str| {
        let rules = json!([{"apiGroups": [group], "resources": [resource], "verbs": ["update"]}]);
        [team.object(RBAC_API, kind, "controller", json!({"rules": rules}))]
    };
    let controller = role("Role", "networking.k8s.io", "ingresses/status");
    let ingresses = "grant granted --kind Ingress.networking.k8s.io";
    assert_refused(team.deploy("roles", &controller).await, &format!("`windrose team {ingresses}`"));
    administer(sandbox, ingresses).await.unwrap();
    eventually(async || team.deploy("roles", &controller).await.map_err(anyhow::Error::msg)).await;
    assert_refused(
        team.deploy("roles", &role("ClusterRole", "apps", "deployments")).await,
        "only an administrator",
    );

    // A pause does not delay a withdrawal, and what is withdrawn is no longer the team's to delete.
    team.windrose("rollout pause app", &[]).await.unwrap();
    administer(sandbox, &format!("revoke {flags}")).await.unwrap();
    team.until_described("app app", "is not granted to the team granted").await;
    let delete = format!("delete app app --wait -n granted --token {}", team.account.token());
    let mut command = tokio::process::Command::new(BINARY);
    let deleted = command.args(delete.split(' ')).envs(sandbox.env()).output().await.unwrap();
    let preview = String::from_utf8_lossy(&deleted.stderr);
    let lists_kept = |line: &str| line.contains("kept (not granted") && line.contains("granted-jobs/own");
    assert!(deleted.status.success() && preview.lines().any(lists_kept), "{deleted:?}");
    assert_eq!(cluster.get(&own).await, Value::Null);
    for kept in [&namespace, &abroad, &class] {
        let metadata = cluster.get(kept).await["metadata"].take();
        assert!(metadata["uid"].is_string() && metadata["ownerReferences"][0].is_null(), "{metadata}");
    }
}

#[tokio::test]
async fn a_grant_goes_with_its_binding() {
    let sandbox = sandbox().await;
    let team = Team::create(sandbox, "unbound").await;
    let empty = cluster_scoped(
        "cluster.open-cluster-management.io/v1beta2",
        "ManagedClusterSet",
        "unbound",
        json!({}),
    );
    sandbox.hub().apply([empty]).await.unwrap();
    administer(sandbox, "create unbound --set unbound").await.unwrap();
    administer(sandbox, "grant unbound --target-namespace unbound-jobs").await.unwrap();
    let abroad = [with(&team.config_map("own", "1"), json!({"metadata": {"namespace": "unbound-jobs"}}))];
    eventually(async || team.deploy("app", &abroad).await.map_err(anyhow::Error::msg)).await;

    sandbox.hub().kubectl(["delete", "managedclustersetbindings", "--all", "-n", "unbound"]).await.unwrap();
    team.until_described("app app", "is not granted to the team unbound").await;
    let cluster = cluster(sandbox);
    let is_owned = |live: &Value| live["metadata"]["ownerReferences"][0].is_object();
    cluster.until(&abroad[0], |live| live["data"]["value"] == "1" && !is_owned(live)).await;

    // Granted again, the object is the team's to delete again.
    administer(sandbox, "create unbound --set sandbox --target-namespace unbound-jobs").await.unwrap();
    cluster.until(&abroad[0], is_owned).await;
    team.windrose("delete app app --wait", &[]).await.unwrap();
    assert_eq!(cluster.get(&abroad[0]).await, Value::Null);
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
async fn deleting_a_teams_namespace_leaves_its_workloads_for_the_next_deploy_to_adopt() {
    let sandbox = sandbox().await;
    let team = Team::create(sandbox, "pruned").await;
    let objects = [team.config_map("own", "1")];
    team.deploy("app", &objects).await.unwrap();
    let uid = async || cluster(sandbox).get(&objects[0]).await["metadata"]["uid"].take();
    let before = uid().await;
    sandbox.hub().kubectl(["delete", "namespace", "pruned", "--timeout=3m"]).await.unwrap();

    let team = Team::create(sandbox, "pruned").await;
    team.deploy("app", &objects).await.unwrap();
    assert_eq!(uid().await, before);
    team.windrose("delete app app --wait", &[]).await.unwrap();
    assert_eq!(uid().await, Value::Null);
}

#[tokio::test]
async fn a_team_takes_no_name_of_a_cluster_or_the_system_and_sees_its_own_status() {
    let sandbox = sandbox().await;
    for name in ["cluster1", "windrose-system"] {
        assert_refused(administer(sandbox, &format!("create {name} --set sandbox")).await, "another name");
    }
    let team = Team::create(sandbox, "watchful").await;
    assert_refused(team.kubectl("get manifestworks", &Value::Null).await, "Forbidden");
    team.deploy("app", &[team.config_map("own", "1")]).await.unwrap();

    let contexts = sandbox.process_group().scratch().join("watchful.json");
    let windrose = async |line: &str| {
        let mut command = tokio::process::Command::new(BINARY);
        command.args(line.split(' ')).env("WINDROSE_CONFIG", &contexts);
        command.envs(sandbox.env().into_iter().filter(|_| line.starts_with("login")));
        String::from_utf8(command.output().await.unwrap().stdout).unwrap()
    };
    windrose(&format!("login -n watchful --token {}", team.account.token())).await;
    let status = windrose("status").await;
    assert!(status.contains("1 Complete"), "{status}");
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
