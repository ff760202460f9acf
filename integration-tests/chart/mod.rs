//! A chart goes through Helm on one cluster and through `windrose deploy` on another, and both end up alike.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::process::Command;
use windrose_sandbox::{ControlPlane, Tool};

use crate::agent::objects::{job_runs, with};
use crate::support::{Cli, Rest, eventually, sandbox};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../integration-tests/chart/shop");
const NAMESPACE: &str = "chart";
const NAMESPACED_KINDS: &str =
    "deployments,statefulsets,daemonsets,jobs,services,serviceaccounts,secrets,configmaps,pvc";
const GLOBAL_OBJECTS: [&str; 3] =
    ["crd/orders.shop.example.com", "priorityclass/shop", "validatingwebhookconfiguration/shop"];

async fn helm(cluster: &ControlPlane, args: &str) -> String {
    let mut command = Command::new(Tool::Helm.find().await.unwrap());
    command.args(args.split(' ').map(|word| if word == "CHART" { CHART } else { word }));
    command.args(["--namespace", NAMESPACE]).env("KUBECONFIG", cluster.kubeconfig());
    let output = command.kill_on_drop(true).output().await.unwrap();
    assert!(output.status.success(), "helm {args}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The chart's objects by kind and name, and their uids, less what each cluster and each tool adds.
async fn objects(cluster: &ControlPlane) -> Result<(BTreeMap<String, Value>, Vec<Value>)> {
    let mut listed = Vec::new();
    for names in [&[NAMESPACED_KINDS][..], &GLOBAL_OBJECTS] {
        let flags = ["get", "--namespace", NAMESPACE, "--ignore-not-found", "--output", "json"];
        let list = cluster.kubectl(flags.iter().chain(names)).await?;
        let mut list: Value = serde_json::from_str(&list).unwrap_or_default();
        // One object is printed without a list around it.
        match list["items"].take() {
            Value::Array(items) => listed.extend(items),
            _ => listed.extend(list["kind"].is_string().then_some(list)),
        }
    }
    listed.retain(|object| {
        object["type"] != "helm.sh/release.v1" && object["metadata"]["name"] != "kube-root-ca.crt"
    });
    let uids = listed.iter().map(|object| object["metadata"]["uid"].clone()).collect();
    Ok((listed.iter().map(comparable).collect(), uids))
}

fn comparable(object: &Value) -> (String, Value) {
    let is_the_charts = |key: &str| {
        !["windrose.dev/", "meta.helm.sh/", "kubernetes.io/"].iter().any(|tool| key.contains(tool))
    };
    let of_chart = |place: &str| {
        let entries = object["metadata"][place].as_object().into_iter().flatten();
        entries
            .filter(|(key, _)| is_the_charts(key))
            .map(|(key, value)| (key, value.clone()))
            .collect::<Value>()
    };
    let assigned = json!({"clusterIP": null, "clusterIPs": null, "volumeName": null});
    let mut content =
        with(object, json!({"metadata": null, "status": null, "items": null, "spec": assigned}));
    for port in content["spec"]["ports"].as_array_mut().into_iter().flatten() {
        port["nodePort"] = Value::Null;
    }
    content["metadata"] = json!({"labels": of_chart("labels"), "annotations": of_chart("annotations")});
    (format!("{} {}", object["kind"], object["metadata"]["name"]), content)
}

/// Waits until both clusters have run these hooks in all, and have the same objects.
async fn assert_alike(by_helm: &ControlPlane, by_windrose: &ControlPlane, hooks: &str) {
    eventually(async || {
        for cluster in [by_helm, by_windrose] {
            let runs = job_runs(&Rest::of(cluster), NAMESPACE).await?;
            ensure!(runs == hooks, "{} has run {runs:?}, not {hooks:?}", cluster.name());
        }
        let (expected, _) = objects(by_helm).await?;
        let (found, _) = objects(by_windrose).await?;
        ensure!(found.keys().eq(expected.keys()), "{:?} are not {:?}", found.keys(), expected.keys());
        for (name, object) in &expected {
            ensure!(found[name] == *object, "{} is not {object}", found[name]);
        }
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_chart_is_installed_upgraded_rolled_back_and_deleted_as_by_helm() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let [_, by_helm, by_windrose] = sandbox.clusters() else { panic!("the sandbox has three clusters") };
    let deploy = async |version: u8, flags: &str| {
        let manifests = helm(by_helm, &format!("template shop CHART --set version={version}")).await;
        cli.run(format!("deploy chart -f - --timeout 3m {flags}").trim(), &manifests).await.unwrap()
    };

    helm(by_helm, "install shop CHART --create-namespace").await;
    deploy(1, &format!("-l env=staging --target-namespace {NAMESPACE} --create-namespace")).await;
    let mut hooks = "migrate certificate seed".to_owned();
    assert_alike(by_helm, by_windrose, &hooks).await;
    assert!(deploy(1, "").await.contains("unchanged"));

    for cluster in [by_helm, by_windrose] {
        let generated = json!({"stringData": {"password": "generated"}});
        Rest::of(cluster)
            .merge(&format!("/api/v1/namespaces/{NAMESPACE}/secrets/credentials"), generated)
            .await;
    }
    helm(by_helm, "upgrade shop CHART --set version=2").await;
    deploy(2, "").await;
    hooks += " snapshot migrate certificate announce";
    assert_alike(by_helm, by_windrose, &hooks).await;

    helm(by_helm, "rollback shop").await;
    cli.ok("rollout undo chart").await;
    cli.ok("rollout status chart --timeout 3m").await;
    // Helm drops a Secret's whole `data` when the chart's is empty, and the generated key with it.
    let secret = format!("/api/v1/namespaces/{NAMESPACE}/secrets/credentials");
    Rest::of(by_helm).merge(&secret, json!({"stringData": {"password": "generated"}})).await;
    hooks += " snapshot restore";
    assert_alike(by_helm, by_windrose, &hooks).await;
    assert!(deploy(1, "").await.contains("unchanged"));

    helm(by_helm, "uninstall shop").await;
    cli.ok("delete app chart").await;
    hooks += " drain deregister";
    assert_alike(by_helm, by_windrose, &hooks).await;

    // The cluster with a live release is upgraded in place, and the other one is installed.
    helm(by_helm, "install shop CHART").await;
    let (_, before) = objects(by_helm).await.unwrap();
    crate::deploy::label(sandbox, by_helm.name(), "chart=yes").await;
    crate::deploy::label(sandbox, by_windrose.name(), "chart=yes").await;
    deploy(1, &format!("-l chart=yes --take-ownership --target-namespace {NAMESPACE}")).await;
    hooks += " migrate certificate seed";
    let adopted = format!("{hooks} snapshot migrate certificate announce");
    for (cluster, expected) in [(by_helm, &adopted), (by_windrose, &hooks)] {
        eventually(async || {
            let runs = job_runs(&Rest::of(cluster), NAMESPACE).await?;
            ensure!(runs == *expected, "{} has run {runs:?}", cluster.name());
            Ok(())
        })
        .await;
    }
    assert_eq!(objects(by_helm).await.unwrap().1, before);
    let revisions =
        by_helm.kubectl(["get", "replicasets,controllerrevisions", "-n", NAMESPACE, "-o", "name"]).await;
    assert_eq!(revisions.unwrap().lines().count(), 3, "adopting has restarted a pod");
    cli.ok("delete app chart").await;
}
