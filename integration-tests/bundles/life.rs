//! A large app goes through everything that a small one does, as one rollout.

use anyhow::ensure;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use windrose_sandbox::Sandbox;

use super::{App, incompressible, secret};
use crate::support::{Cli, Rest, config_map, consistently, deployment, eventually, sandbox};

const PASSWORD: &str = "the-large-apps-password";

#[tokio::test]
async fn under_the_driver_kube() {
    a_large_app_stops_at_its_canary_and_goes_back(sandbox().await, "env=staging", 2).await;
}

/// `selector` selects the cluster at the index `canary`, and no other.
pub(super) async fn a_large_app_stops_at_its_canary_and_goes_back(
    sandbox: &Sandbox,
    selector: &str,
    canary: usize,
) {
    let app = App { sandbox, name: "large" };
    let version = |version: &str, image: &str| {
        let mut web = deployment("large", image);
        web["spec"]["progressDeadlineSeconds"] = json!(if image == "web:broken" { 1 } else { 600 });
        // More than one chunk.
        let bulk = ["large-a", "large-b"].map(|name| config_map(name, &incompressible(420)));
        let config = config_map("large", &format!("{version} on {{{{values.cluster}}}}"));
        bulk.into_iter().chain([config, secret("large", PASSWORD), web]).collect::<Vec<_>>()
    };
    let until_everywhere = async |version: &str| {
        for cluster in sandbox.clusters() {
            app.until_value(cluster, &format!("{version} on {}", cluster.name())).await;
        }
    };
    let production = &sandbox.clusters()[usize::from(canary == 0)];
    let bulk = async || {
        let live = Rest::of(production).get("/api/v1/namespaces/default/configmaps/large-a").await.unwrap();
        live["metadata"]["resourceVersion"].clone()
    };

    let flags = format!("--strategy per-group --canary {selector} --canary-soak 0s --value cluster=name");
    app.deploy(&flags, &version("1", "web:1")).await.unwrap();
    until_everywhere("1").await;
    let first_bundle = app.bundle().await;
    let untouched = bulk().await;
    let live = Rest::of(production).get("/api/v1/namespaces/default/secrets/large").await.unwrap();
    assert_eq!(live["data"]["password"], BASE64_STANDARD.encode(PASSWORD));
    let stored =
        sandbox.hub().kubectl(["get", "manifestworks,mwrs,configmaps", "-A", "-o", "json"]).await.unwrap();
    assert!(!stored.contains(PASSWORD) && !stored.contains(&BASE64_STANDARD.encode(PASSWORD)));
    assert!(!stored.contains(&incompressible(1)[..100]), "a work or a shard has a copy of the objects");
    assert!(app.run("render APP --cluster cluster2").await.contains("1 on cluster2"));
    assert!(app.deploy("", &version("1", "web:1")).await.unwrap().contains("unchanged"));

    let before = app.config(production).await.unwrap();
    app.deploy("--auto-rollback", &version("2", "web:broken")).await.unwrap_err();
    until_everywhere("1").await;
    assert_eq!(app.config(production).await.unwrap(), before);

    app.deploy("", &version("3", "web:3")).await.unwrap();
    until_everywhere("3").await;
    app.run("rollout undo APP").await;
    until_everywhere("1").await;
    assert_eq!(app.bundle().await, first_bundle);
    assert_eq!(bulk().await, untouched);

    app.run("delete app APP --wait").await;
    app.config(production).await.unwrap_err();
}

#[tokio::test]
async fn a_failed_pre_hook_on_the_canary_changes_nothing_anywhere() {
    let sandbox = sandbox().await;
    let app = App { sandbox, name: "hooked-large" };
    let deploy = async |version: &str, image: &str| {
        let pod = json!({"restartPolicy": "Never", "containers": [{"name": "app", "image": image}]});
        let metadata = json!({"name": app.name, "annotations": {"helm.sh/hook": "pre-upgrade"}});
        let hook = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata,
                          "spec": {"backoffLimit": 0, "template": {"spec": pod}}});
        let objects = [config_map(app.name, version), config_map("hooked-bulk", &"x".repeat(600_000)), hook];
        app.deploy("--strategy progressive --canary env=staging --canary-soak 0s", &objects).await
    };
    let runs = async |version: &str| {
        for cluster in sandbox.clusters() {
            ensure!(app.config(cluster).await?["data"]["value"] == version, "{} differs", cluster.name());
        }
        Ok(())
    };
    deploy("1", "job:1").await.unwrap();
    assert!(deploy("2", "job:broken").await.unwrap_err().contains("the pre-upgrade hook failed"));
    consistently(async || runs("1").await).await;
    deploy("2", "job:2").await.unwrap();
    runs("2").await.unwrap();
    app.run("delete app APP").await;
}

#[tokio::test]
async fn going_back_leaves_a_crd_that_is_in_use() {
    let sandbox = sandbox().await;
    let app = App { sandbox, name: "gizmos" };
    let cluster = &sandbox.clusters()[2];
    let version = |version: &str, fields: Value| {
        let schema = json!({"type": "object", "description": "x".repeat(600_000), "properties": fields});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": "gizmos.bundles.example.com"},
            "spec": {
                "group": "bundles.example.com", "scope": "Namespaced", "names": {"kind": "Gizmo", "plural": "gizmos"},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
            },
        });
        [crd, config_map(app.name, version)]
    };
    app.deploy("-l env=staging", &version("1", json!({"size": {"type": "string"}}))).await.unwrap();
    app.deploy("", &version("2", json!({"colour": {"type": "string"}}))).await.unwrap();
    let gizmos = "/apis/bundles.example.com/v1/namespaces/default/gizmos";
    let gizmo = json!({"apiVersion": "bundles.example.com/v1", "kind": "Gizmo",
                       "metadata": {"name": "mine"}, "colour": "red"});
    let api = Rest::of(cluster);
    eventually(async || {
        let created =
            api.send(http::Method::POST, &format!("{gizmos}?dryRun=All"), Some(gizmo.clone())).await?;
        ensure!(created["colour"] == "red", "the API server has the earlier schema");
        Ok(())
    })
    .await;
    api.create(gizmos, gizmo).await;

    app.run("rollout undo APP").await;
    app.run("rollout status APP --timeout 3m").await;
    app.until_value(cluster, "1").await;
    consistently(async || {
        ensure!(api.get(&format!("{gizmos}/mine")).await?["colour"] == "red", "the field is pruned");
        Ok(())
    })
    .await;
    app.run("delete app APP").await;
}

#[tokio::test]
async fn an_app_past_the_limits_is_refused() {
    let app = App { sandbox: sandbox().await, name: "too-large" };
    let many: Vec<_> = (0..10_001).map(|number| config_map(&format!("many-{number}"), "")).collect();
    let huge = vec![config_map("huge", &"x".repeat(1_600_000))];
    for (objects, expected) in [(many, "10000"), (huge, "ConfigMap huge is")] {
        let said = app.deploy("", &objects).await.unwrap_err();
        assert!(said.contains(expected), "{said}");
    }
    Cli(app.sandbox).run("get app too-large", "").await.unwrap_err();
}
