//! Charts and artifacts in Helm repositories and OCI registries.

use std::sync::atomic::Ordering;

use serde_json::json;

use super::git_server::PASSWORD;
use super::registry::{Registry, archive_of};
use super::{GitApp, assert_fails, config_map};

const DEPLOY: &str = "deploy APP -l env=staging --timeout 3m";
/// The user `reader`, with the bcrypt hash of [`PASSWORD`].
const HTPASSWD: &str = "reader:$2a$10$CI4qH3v6ZkB.64YXlIKMjOROAMbULuq7N3dmh77SfrfTOmIMWFfV6";

#[tokio::test]
async fn an_oci_chart_follows_its_range_and_a_release_that_changes_needs_confirmation() {
    let app = GitApp::new("oci-chart").await;
    let mut registry = Registry::start(app.sandbox).await;
    let charts = format!("oci://{}/charts", registry.address);
    let publish = async |version: &str, value: &str| {
        app.commit_chart("shop", version, value).await;
        app.helm("package shop").await;
        app.helm(&format!("push shop-{version}.tgz {charts} --plain-http")).await;
    };
    publish("1.0.0", "first").await;
    let said = app.run(&format!("{DEPLOY} --chart {charts}/shop")).await.unwrap();
    assert!(said.contains("fetched 1.0.0@sha256:"), "{said}");
    publish("1.1.0+b", "second").await;
    publish("2.0.0", "third").await;
    // With no version, it stays at its first.
    assert!(app.refresh().await.unwrap().contains("has 1.0.0@"));
    app.run("deploy APP --version ^1 --timeout 3m").await.unwrap();
    assert_eq!(app.value_of(app.name).await.unwrap(), "second");
    assert!(app.run("get app APP").await.unwrap().contains("1.1.0_b@sha256:"));

    publish("1.1.0+b", "replaced").await;
    app.confirm(&assert_fails(app.refresh().await, "has been published again")).await;
    app.until_value("replaced").await;

    let tls = app.sandbox.process_group().issue_certificate("oci-chart").unwrap();
    app.server.commit("users", &[("htpasswd", HTPASSWD)]).await;
    let settings = json!({"http": {"tls": {"certificate": tls.cert_file, "key": tls.key_file}},
                          "auth": {"htpasswd": {"realm": "test", "path": app.path("htpasswd")}}});
    let private = Registry::start_with(app.sandbox, settings, Some(&registry)).await;
    let ca = std::fs::read_to_string(tls.ca_file).unwrap();
    let login = json!({"auths": {private.address.to_string(): {"username": "reader", "password": PASSWORD}}});
    app.create_secret("oci-chart-ca", json!({"ca.crt": ca})).await;
    app.create_secret("oci-chart-login", json!({"ca.crt": ca, ".dockerconfigjson": login.to_string()})).await;
    let deploy_private = async |flags| {
        app.run(&format!("{DEPLOY} --chart oci://{}/charts/shop:2.0.0 {flags}", private.address)).await
    };
    assert_fails(deploy_private("").await, "certificate");
    assert_fails(deploy_private("--source-secret oci-chart-ca").await, "401 Unauthorized");
    deploy_private("--source-secret oci-chart-login").await.unwrap();

    assert_fails(app.run(&format!("{DEPLOY} --chart {charts}/shpo")).await, "has no repository charts/shpo");
    assert_fails(
        app.run(&format!("{DEPLOY} --chart {charts}/shop --version ^3")).await,
        "has a version in ^3",
    );
    registry.stop().await;
    assert_fails(app.refresh().await, "cannot reach 127.0.0.1");
    assert_eq!(app.value_of(app.name).await.unwrap(), "third");
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn an_artifact_follows_its_tag() {
    let app = GitApp::new("oci-artifact").await;
    let registry = Registry::start(app.sandbox).await;
    let publish = async |files: &[(&str, &str)]| {
        app.server.commit("files", files).await;
        registry.push("shop", "latest", &archive_of(&app.path("app")).await).await
    };
    let first = publish(&[("app/prod/a.yaml", &config_map(app.name, "first"))]).await;
    let url = format!("oci://{}/shop", registry.address);
    app.run(&format!("{DEPLOY} --oci {url} --path prod")).await.unwrap();
    assert!(app.run("rollout history APP").await.unwrap().contains(&format!("latest@{first}")));
    let built = config_map(app.name, "built");
    publish(&[("app/prod/kustomization.yaml", "resources: [../base.yaml]"), ("app/base.yaml", &built)]).await;
    app.refresh().await.unwrap();
    app.until_value("built").await;

    std::os::unix::fs::symlink("/etc/passwd", app.path("app/prod/link.yaml")).unwrap();
    publish(&[]).await;
    assert_fails(app.refresh().await, "prod/link.yaml is a link");
    app.run(&format!("{DEPLOY} --oci {url}@{first}")).await.unwrap();
    assert_eq!(app.value_of(app.name).await.unwrap(), "first");
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn a_helm_repository_keeps_its_credentials_and_its_redirects_pass_the_guard() {
    let app = GitApp::new("helm-repo").await;
    let mirror = app.server.another().await;
    let publish = async |version: &str| {
        app.commit_chart("shop", version, version).await;
        app.helm("package shop").await;
        app.helm("repo index .").await;
    };
    publish("1.0.0").await;
    let deploy = async |chart: &str| {
        app.run(&format!(
            "{DEPLOY} --repo {} --source-secret APP --version 1.x --chart {chart}",
            app.server.files_url()
        ))
        .await
    };
    assert_fails(deploy("shpo").await, "the repository has no chart shpo");
    deploy("shop").await.unwrap();
    assert_eq!(app.value_of(app.name).await.unwrap(), "1.0.0");

    publish("1.1.0").await;
    let moved = format!("{}/shop.tgz", mirror.files_url().replace("files", "public"));
    let redirect = async |url: &str| app.server.commit("moved", &[("shop-1.1.0.tgz.redirect", url)]).await;
    redirect(&moved.replace("127.0.0.1", "127.0.0.2")).await;
    assert_fails(app.refresh().await, "127.0.0.2, which is not public");
    redirect(&moved).await;
    let copy = |name| std::fs::copy(app.path(name), mirror.work_tree().join("shop.tgz")).unwrap();
    copy("shop-1.0.0.tgz");
    assert_fails(app.refresh().await, "which is not that in the index");
    copy("shop-1.1.0.tgz");
    app.refresh().await.unwrap();
    app.until_value("1.1.0").await;
    assert_eq!(mirror.traffic.with_credentials.load(Ordering::SeqCst), 0);

    std::fs::remove_file(app.path("shop-1.1.0.tgz")).unwrap();
    app.helm("repo index .").await;
    assert_fails(app.refresh().await, "version 1.1.0 has been deleted");
    app.run("delete app APP").await.unwrap();
}
