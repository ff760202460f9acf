//! The shipped add-on, from the command line to the clusters and back to nothing.

use std::pin::pin;

use anyhow::ensure;
use futures::StreamExt;
use serde_json::{Value, json};
use windrose_api::work::ManifestWork;
use windrose_controller::{Watch, WatchEvent};
use windrose_sandbox::Sandbox;

use super::credentials::list_on_hub;
use super::{Addon, describe};
use crate::support::{Cli, Fleet, Rest, config_map, eventually, sandbox};

const EXAMPLE: &str = include_str!("../../examples/addon.yaml");
const ROLE: &str = include_str!("../../examples/addon-role.yaml");
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/greeter/deployments/greeter";

#[tokio::test]
async fn the_example_is_enabled_upgraded_halted_and_removed() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let addon = Addon::new(sandbox.hub(), "greeter");
    sandbox.hub().kubectl_with_input(["apply", "-f", "-"], ROLE).await.unwrap();
    cli.ok("apply -f examples/addon.yaml").await;
    let preview = eventually(async || {
        cli.run("addon render greeter --cluster cluster2", "").await.map_err(anyhow::Error::msg)
    })
    .await;
    reaches_an_agent(sandbox, &cli.ok("addon enable greeter --placement everywhere").await).await;
    addon.until_rollout_condition(0, "False Completed: 3 of 3").await;
    assert_eq!(images(sandbox).await, ["1.36"; 3]);
    let previewed = &windrose_document::parse(&preview).unwrap()[0].value;
    assert_eq!(addon.hub.get(&addon.work("cluster2", "deploy-0")).await.unwrap()["spec"], previewed["spec"]);
    assert!(
        cli.run("addon disable greeter --clusters cluster1", "")
            .await
            .unwrap_err()
            .contains("placements of greeter decide")
    );

    let secret = "/api/v1/namespaces/greeter/secrets/greeter-hub-kubeconfig";
    for cluster in sandbox.clusters() {
        assert_eq!(eventually(async || list_on_hub(cluster, secret, cluster.name()).await).await, 200);
    }
    assert_eq!(list_on_hub(&sandbox.clusters()[0], secret, "cluster2").await.unwrap(), 403);

    let with_tag = |tag: &str| EXAMPLE.replace("value: \"1.36\"", &format!("value: \"{tag}\""));
    cli.run("apply -f -", &with_tag("1.37")).await.unwrap();
    addon.until_field(&addon.work("cluster3", "deploy-0"), "/metadata/generation", 2).await;
    addon.until_rollout_condition(0, "False Completed: 3 of 3").await;
    assert_eq!(images(sandbox).await, ["1.37"; 3]);
    each_began_after_the_last_had_completed(&addon).await;

    cli.run("apply -f -", &with_tag("broken").replace("progressDeadline: 2m", "progressDeadline: 5s"))
        .await
        .unwrap();
    addon.until_rollout_condition(0, "more clusters have failed than maxFailures allows: cluster1").await;
    eventually(async || {
        let images = images(sandbox).await;
        let status = cli.ok("addon status greeter").await;
        ensure!(images == ["broken", "1.37", "1.37"], "{images:?}");
        ensure!(
            status.contains("Deployment greeter/greeter")
                && status.matches("waiting for the rollout").count() == 2,
            "{status}"
        );
        Ok(())
    })
    .await;
    assert!(
        cli.ok("addon list")
            .await
            .lines()
            .any(|line| line.split_whitespace().take(3).eq(["greeter", "3", "3"]))
    );

    is_removed_through_its_hook(sandbox, &addon).await;
    cli.ok("delete -f examples/addon.yaml").await;
}

async fn images(sandbox: &Sandbox) -> Vec<String> {
    let mut tags = Vec::new();
    for cluster in sandbox.clusters() {
        let spec = Rest::of(cluster).get(DEPLOYMENT).await.unwrap()["spec"].take();
        let container = &spec["template"]["spec"]["containers"][0];
        assert_eq!(
            (&spec["replicas"], &container["env"][0]["value"]),
            (&json!(1), &json!(format!("Say \"hello\" from {}", cluster.name())))
        );
        tags.push(container["image"].as_str().unwrap().replace("busybox:", ""));
    }
    tags
}

async fn each_began_after_the_last_had_completed(addon: &Addon) {
    let mut times = Vec::new();
    for cluster in ["cluster1", "cluster2", "cluster3"] {
        let status = addon.hub.get(&addon.on(cluster)).await.unwrap()["status"].take();
        assert!(describe(&status, "Progressing").starts_with("False Completed"), "{status}");
        let progressing = status["conditions"]
            .as_array()
            .unwrap()
            .iter()
            .find(|condition| condition["type"] == "Progressing")
            .unwrap();
        times.extend(
            [&status["turn"]["since"], &progressing["lastTransitionTime"]]
                .map(|field| field.as_str().unwrap().to_owned()),
        );
    }
    assert!(times.is_sorted() && times[1] < times[2] && times[3] < times[4], "{times:?}");
}

/// `said` ends with the id of a trace.
pub(super) async fn reaches_an_agent(sandbox: &Sandbox, said: &str) {
    eventually(async || {
        let trace = sandbox.jaeger().trace(said.split_whitespace().last().unwrap()).await?.to_string();
        ensure!(
            ["windrose-gateway", "deliver add-on", "windrose-agent"]
                .iter()
                .all(|expected| trace.contains(expected)),
            "{trace}"
        );
        Ok(())
    })
    .await;
}

async fn is_removed_through_its_hook(sandbox: &Sandbox, addon: &Addon) {
    let works = Watch::of::<ManifestWork>(&sandbox.hub().client().unwrap())
        .labels("open-cluster-management.io/addon-name=greeter");
    let mut changes = pin!(works.into_stream::<Value>());
    while !matches!(changes.next().await, Some(WatchEvent::Synced)) {}
    Cli(sandbox).ok("addon disable greeter --placement everywhere").await;
    let mut have_run = Vec::new();
    let mut gone = 0;
    while gone < 6 {
        match tokio::time::timeout(crate::support::WAIT_TIMEOUT, changes.next()).await.unwrap().unwrap() {
            WatchEvent::Seen(key, work) if work["status"].to_string().contains("JobComplete") => {
                have_run.push(key.namespace);
            }
            WatchEvent::Seen(key, work) if work["metadata"].get("deletionTimestamp").is_some() => {
                assert!(have_run.contains(&key.namespace), "{key} goes before the hook has run");
            }
            WatchEvent::Gone(_) => gone += 1,
            _ => {}
        }
    }
    for cluster in sandbox.clusters() {
        addon.is_gone(&addon.on(cluster.name())).await;
        eventually(async || Rest::of(cluster).ensure_absent(DEPLOYMENT).await).await;
    }
}

#[tokio::test]
async fn mistakes_are_named_before_they_reach_a_cluster() {
    let cli = Cli(sandbox().await);
    assert!(
        cli.ok("addon lint -f examples/addon.yaml -f examples/addon-role.yaml").await.contains("no problem")
    );
    for (from, to, expected) in [
        ("name: TAG", "name: TAB", "no config defines {{TAG}}"),
        ("value: \"1\"", "value: one", "the value of the variable REPLICAS is not a valid integer"),
        ("minSuccessTime: 2s", "minSuccessTime: soon", "progressive.minSuccessTime"),
        ("  defaultConfigs:", "  dependsOn: [greeter]\n  defaultConfigs:", "cycle: greeter -> greeter"),
    ] {
        let complaint = cli.run("addon lint -f -", &EXAMPLE.replace(from, to)).await.unwrap_err();
        assert!(complaint.contains("standard input:") && complaint.contains(expected), "{complaint}");
    }
    let depending = |name: &str, other: &str| {
        json!({"apiVersion": "addon.open-cluster-management.io/v1alpha1", "kind": "ClusterManagementAddOn",
               "metadata": {"name": name}, "spec": {"dependsOn": [other]}})
        .to_string()
    };
    cli.run("apply -f -", &depending("hen", "egg")).await.unwrap();
    eventually(async || cli.run("addon status hen", "").await.map_err(anyhow::Error::msg)).await;
    assert!(
        cli.run("apply -f -", &depending("egg", "hen"))
            .await
            .unwrap_err()
            .contains("cycle: egg -> hen -> egg")
    );
}

#[tokio::test]
async fn an_add_on_is_paused_and_approved_from_the_command_line() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let addon = Addon::new(sandbox.hub(), "approved");
    let fleet = Fleet::new(sandbox.hub(), "approved", 2).await;
    fleet
        .place("grouped", json!({"decisionStrategy": {"groupStrategy": {"clustersPerDecisionGroup": 1}}}))
        .await;
    let gates = json!([{"name": "sign-off", "after": {"groupIndex": 0}, "approval": true}]);
    let placement = json!({"namespace": "approved", "name": "grouped",
        "rolloutStrategy": {"type": "ProgressivePerGroup", "gates": gates}});
    let template = addon.template("1", &[config_map("app", "1")], Value::Null).await;
    let document = |description: &str| {
        json!({"apiVersion": "addon.open-cluster-management.io/v1beta1", "kind": "ClusterManagementAddOn",
               "metadata": {"name": "approved"},
               "spec": {"addOnMeta": {"description": description}, "defaultConfigs": [template],
                        "installStrategy": {"placements": [placement]}}})
        .to_string()
    };
    cli.run("apply -f -", &document("first")).await.unwrap();
    let refusal = cli.run("addon enable approved --clusters approved-1", "").await.unwrap_err();
    assert!(refusal.contains("the add-on has gates"), "{refusal}");
    cli.ok("addon pause approved").await;
    cli.ok("addon enable approved --placement approved/grouped").await;
    cli.run("apply -f -", &document("second")).await.unwrap();
    addon.until_rollout_condition(0, "True Paused").await;

    // A team's approver may regroup the clusters of the team's own rollouts, but not those of an add-on.
    let binding = "create rolebinding lead -n approved --clusterrole=windrose-approver --user=lead";
    sandbox.hub().kubectl(binding.split(' ')).await.unwrap();
    let regroup =
        r#"patch placement grouped -n approved --as=lead --type=merge -p {"spec":{"decisionStrategy":null}}"#;
    eventually(async || {
        let refusal = sandbox.hub().kubectl(regroup.split(' ')).await.unwrap_err().to_string();
        ensure!(refusal.contains("needs approve on clustermanagementaddons"), "{refusal}");
        Ok(())
    })
    .await;

    cli.ok("addon resume approved").await;
    addon.report(&addon.work("approved-1", "deploy-0"), true, Value::Null).await;
    let until_described = async |expected: &str| {
        eventually(async || {
            let described = cli.ok("describe addon approved").await;
            ensure!(described.contains(expected), "{described}");
            Ok(())
        })
        .await;
    };
    until_described("AwaitsApproval").await;
    let listed = cli.ok("addon list").await;
    assert!(listed.lines().any(|line| line.starts_with("approved") && line.contains("Waiting")), "{listed}");
    let refusal = cli.run("addon enable approved --placement approved/all", "").await.unwrap_err();
    assert!(refusal.contains("would skip the gate sign-off"), "{refusal}");
    let refusal = cli.run("addon approve approved --revision stale", "").await.unwrap_err();
    assert!(refusal.contains("is at revision stale"), "{refusal}");
    assert!(cli.ok("addon approve approved").await.contains("has gate sign-off approved by"));
    cli.run("apply -f -", &document("third")).await.unwrap();
    addon.until_field(&addon.path(), "/spec/approvals/0/gate", "sign-off").await;
    addon.report(&addon.work("approved-2", "deploy-0"), true, Value::Null).await;
    until_described("2 of 2 clusters have completed").await;

    let config = json!({"apiVersion": "addon.open-cluster-management.io/v1alpha1", "kind": "AddOnDeploymentConfig",
        "metadata": {"name": "approved", "namespace": "approved"}, "spec": {}});
    let applied = cli.run("apply -f -", &format!("{config}\n{}", document("fourth"))).await.unwrap();
    assert!(applied.trim_end().lines().last().unwrap().contains("approved/approved"), "{applied}");

    for line in [
        "pause approved",
        "disable approved --placement approved/grouped",
        "enable approved --placement approved/grouped",
    ] {
        cli.ok(&format!("addon {line}")).await;
    }
    addon.until_field(&addon.path(), "/spec/installStrategy/confirmRemoval", Value::Null).await;
    cli.run("delete -f -", &document("third")).await.unwrap();
}
