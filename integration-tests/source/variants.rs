//! A chart whose values differ between clusters.

use anyhow::ensure;
use serde::Deserialize;
use serde_json::{Value, json};
use windrose_api::work::{BundleRef, DELIVERY_ANNOTATION, Source, credentials_bundle};
use windrose_sandbox::Sandbox;

use super::{GitApp, assert_fails};
use crate::support::{Rest, eventually, sandbox};

const ZONE: &str = "example.com/helm-zone";
const SECRET: &str = "apiVersion: v1\nkind: Secret\nmetadata: {name: {{ .Release.Name }}}\n\
                      stringData: {password: {{ .Values.password | default (randAlphaNum 9) | quote }}}";

#[tokio::test]
async fn each_distinct_input_is_rendered_once() {
    each_cluster_gets_its_own_variant(sandbox().await).await;
}

/// For a sandbox that has two clusters and the source service.
pub(crate) async fn each_cluster_gets_its_own_variant(sandbox: &Sandbox) {
    let app = GitApp::on(sandbox, "helm-variants").await;
    let clusters = &sandbox.clusters()[..2];
    let label = async |at: usize, zone: Value| {
        let path =
            format!("/apis/cluster.open-cluster-management.io/v1/managedclusters/{}", clusters[at].name());
        Rest::of(sandbox.hub()).merge(&path, json!({"metadata": {"labels": {ZONE: zone}}})).await;
    };
    let until_values = async |expected: [&str; 2]| {
        for (cluster, expected) in clusters.iter().zip(expected) {
            eventually(async || {
                let value = Rest::of(cluster)
                    .get("/api/v1/namespaces/default/configmaps/helm-variants")
                    .await?["data"]["value"]
                    .take();
                ensure!(value == expected, "{} has {value}", cluster.name());
                Ok(())
            })
            .await;
        }
    };
    let variants = async || {
        app.replica_set().await["spec"]["manifestWorkTemplate"]["bundle"]["variants"]["bundles"].take()
    };
    let template = |word| {
        format!(
            "{word} {{{{ .Values.zone | upper }}}} {{{{ .Values.size }}}} {{{{ semverCompare `>=1.33` .Capabilities.KubeVersion.Version }}}}"
        )
    };
    app.commit_chart("shop", "1.0.0", &template("first")).await;
    app.server.commit("values", &[("b.yaml", "size: large"), ("shop/templates/secret.yaml", SECRET)]).await;
    label(0, "a".into()).await;
    label(1, "a".into()).await;
    let flags = format!(
        "deploy APP -l {ZONE} --timeout 3m --git URL --source-secret APP --path shop --set size=small \
         --set zone={{{{values.zone}}}} --values-for {ZONE}=b:{}",
        app.path("b.yaml")
    );
    assert_fails(app.run(&flags).await, "zone is not declared");
    app.run(&format!("{flags} --value zone=label:{ZONE}")).await.unwrap();
    until_values(["first A small true"; 2]).await;
    let version = variants().await[0]["input"]["kubernetesVersion"].take();
    assert!(version.as_str().unwrap().starts_with("v1.3"), "{version}");

    let password = async |at: usize| {
        Rest::of(&clusters[at]).get("/api/v1/namespaces/default/secrets/helm-variants").await.unwrap()["data"]
            .take()
    };
    let generated = password(0).await;
    label(1, "b".into()).await;
    until_values(["first A small true", "first B large true"]).await;
    let both = variants().await;
    assert!(both.as_array().unwrap().len() == 2 && both[0]["name"] != both[1]["name"]);
    assert_eq!(password(1).await, generated);
    label(0, "b".into()).await;
    label(1, "a".into()).await;
    until_values(["first B large true", "first A small true"]).await;
    assert_eq!(variants().await, both);

    app.commit_chart("shop", "2.0.0", &template("second")).await;
    app.refresh().await.unwrap();
    until_values(["second B large true", "second A small true"]).await;
    let diff = app.run("rollout diff APP").await.unwrap();
    assert!(diff.contains("second A") && diff.contains("second B"), "{diff}");
    app.run("rollout undo APP").await.unwrap();
    until_values(["first B large true", "first A small true"]).await;
    // A new input does not end the undo, and its cluster keeps what it has.
    label(1, "c".into()).await;
    eventually(async || {
        let described = app.run("describe app APP").await.unwrap();
        ensure!(described.contains("the chart has not been rendered for its values"), "{described}");
        Ok(())
    })
    .await;
    assert_fails(app.refresh().await, "has been undone");
    until_values(["first B large true", "first A small true"]).await;

    app.commit_chart("shop", "3.0.0", "{{ if eq .Values.zone `c` }}{{ fail `no such zone` }}{{ end }}").await;
    assert_fails(app.refresh().await, &format!("for {}: helm: execution error", clusters[1].name()));
    app.run("delete app APP").await.unwrap();
    label(0, Value::Null).await;
    label(1, Value::Null).await;
}

/// For a sandbox of its own, with one cluster. Deploys an upload with encrypted values, a generated password and two
/// variants, and returns every bundle that it needs. Two of them are then only in the history.
pub(crate) async fn deploy_with_every_kind_of_bundle(sandbox: &Sandbox) -> Vec<String> {
    let app = GitApp::on(sandbox, "helm-bundles").await;
    app.commit_chart("shop", "1.0.0", "{{ .Values.zone }} {{ .Values.size }}").await;
    app.server.commit("secret", &[("shop/templates/secret.yaml", SECRET)]).await;
    let cluster = json!({
        "apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster", "spec": {"hubAcceptsClient": true},
        "metadata": {"name": "unjoined", "labels": {"cluster.open-cluster-management.io/clusterset": "sandbox"}},
    });
    sandbox.hub().apply([cluster]).await.unwrap();
    let deploy = format!(
        "deploy APP -f {} --no-wait --value zone=name --set zone={{{{values.zone}}}},token=hunter2",
        app.path("shop")
    );
    let mut names = Vec::new();
    for size in 1..=2 {
        app.run(&format!("{deploy},size={size}")).await.unwrap();
        let replica_set = eventually(async || {
            let replica_set = app.replica_set().await;
            let is_archived =
                replica_set["status"]["history"].as_array().is_some_and(|history| history.len() >= size);
            ensure!(is_archived, "{}", replica_set["status"]);
            Ok(replica_set)
        })
        .await;
        let spec = &replica_set["spec"];
        names.extend(
            BundleRef::of(&spec["manifestWorkTemplate"]).unwrap().names().into_iter().map(str::to_owned),
        );
        names.extend(Source::deserialize(&spec["source"]).unwrap().bundle_names().map(str::to_owned));
        names.extend(credentials_bundle(
            replica_set["metadata"]["annotations"][DELIVERY_ANNOTATION].as_str().unwrap(),
        ));
    }
    names.sort();
    names.dedup();
    assert_eq!(names.len(), 7, "{names:?}");
    names
}
