//! Every way that a deployer might try to get round an approval.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_api::work::APP_LABEL;

use super::{Team, assert_refused, cluster};
use crate::agent::objects::id;
use crate::support::{Cli, consistently, sandbox};

#[tokio::test]
async fn only_an_approver_gets_a_version_past_a_gate() {
    let sandbox = sandbox().await;
    let team = Team::create(sandbox, "gated").await;
    let version = |value| [team.config_map("settings", value)];
    team.deploy("older", &version("1")).await.unwrap();
    let first = "deploy app -f - --strategy per-group --canary env=staging --canary-soak 1s --timeout 3m";
    team.windrose(first, &version("1")).await.unwrap();
    let patch = |kind: &str, operation: &str, path: &str, value: Value| {
        format!(
            "patch {kind} app --type=json -p {}",
            json!([{"op": operation, "path": path, "value": value}])
        )
    };
    let strategy = "/spec/placementRefs/0/rolloutStrategy";
    let gates = json!([{"name": "ok", "after": {"groupName": "canary"}, "approval": true}]);
    team.kubectl(&patch("mwrs", "add", &format!("{strategy}/gates"), gates), &Value::Null).await.unwrap();
    assert_refused(team.deploy("older", &version("2")).await, "the app app already has this object");
    team.windrose("delete app older --wait", &[]).await.unwrap();
    team.windrose("deploy app -f - --no-wait", &version("2")).await.unwrap();
    team.until_described("app app", "it needs approval").await;

    let duplicate = json!({"name": "ok", "wait": "1s"});
    team.kubectl(&patch("mwrs", "add", &format!("{strategy}/gates/1"), duplicate), &Value::Null)
        .await
        .unwrap();
    for line in ["rollout abort app", "rollout undo app"] {
        assert_refused(team.windrose(line, &[]).await, "is corrected: gates[1].name");
    }
    team.kubectl(&patch("mwrs", "remove", &format!("{strategy}/gates/1"), Value::Null), &Value::Null)
        .await
        .unwrap();

    for flags in ["--canary env", "-l env=staging --confirm-removal", "--unset canary", "--strategy all"] {
        assert!(
            team.windrose(&format!("deploy app -f - --no-wait {flags}"), &version("2")).await.is_err(),
            "{flags}"
        );
    }
    for line in ["delete app app --keep-workloads", "delete app app", "rollout approve app"] {
        assert_refused(team.windrose(line, &[]).await, "approve");
    }
    let groups = "/spec/decisionStrategy/groupStrategy/decisionGroups";
    let owner = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "gone"}]);
    for line in [
        patch("placement", "add", &format!("{groups}/0/groupClusterSelector"), json!({})),
        patch("placement", "add", "/spec/numberOfClusters", json!(1)),
        patch("mwrs", "add", &format!("{strategy}/gates"), json!([])),
        patch("mwrs", "add", &format!("{strategy}/gates/0/after"), json!({"groupIndex": 1})),
        patch("mwrs", "add", "/spec/placementRefs/0", json!({"name": "other"})),
        patch("mwrs", "add", "/metadata/ownerReferences", owner),
        "delete mwrs app --cascade=orphan".to_owned(),
        "delete placement app".to_owned(),
    ] {
        assert_refused(team.kubectl(&line, &Value::Null).await, "needs approve");
    }
    let placement = team.kubectl("get placement app -o jsonpath={.spec}", &Value::Null).await.unwrap();
    let spec = json!({"spec": placement.parse::<Value>().unwrap(), "metadata": {"labels": {"windrose.dev/app": "app"}}});
    let placement = team.object("cluster.open-cluster-management.io/v1beta1", "Placement", "app", spec);
    sandbox.hub().kubectl(["delete", "placement", "app", "-n", "gated"]).await.unwrap();
    assert_refused(team.kubectl("create -f -", &placement).await, "needs approve");
    sandbox.hub().apply([placement]).await.unwrap();

    let config = json!({"resourceIdentifier": id(&version("")[0]),
        "updateStrategy": {"type": "ServerSideApply", "serverSideApply": {"force": true}}});
    let forcing = json!({"workload": {"manifests": version("2")}, "manifestConfigs": [config]});
    let everywhere =
        team.object("cluster.open-cluster-management.io/v1beta1", "Placement", "all", json!({"spec": {}}));
    for object in [everywhere, team.rollout("forcing", "all", &forcing)] {
        team.kubectl("create -f -", &object).await.unwrap();
    }
    team.until_described("rollout forcing", "the app app").await;
    team.windrose("delete rollout forcing --wait", &[]).await.unwrap();

    let mut part = team.rollout("app.part-1", "all", &json!({"workload": {"manifests": version("2")}}));
    part["metadata"]["labels"] = json!({APP_LABEL: "app"});
    part["metadata"]["annotations"] = json!({"windrose.dev/part-of": "app"});
    team.kubectl("create -f -", &part).await.unwrap();
    team.until_described("rollout app.part-1", "the app app already has this object").await;
    team.kubectl("delete mwrs app.part-1", &Value::Null).await.unwrap();

    let production = cluster(sandbox);
    consistently(async || {
        ensure!(
            production.get(&version("")[0]).await["data"]["value"] == "1",
            "production has it unapproved"
        );
        Ok(())
    })
    .await;
    Cli(sandbox).ok("rollout approve app -n gated --gate ok").await;
    production.until(&version("")[0], |live| live["data"]["value"] == "2").await;
}
