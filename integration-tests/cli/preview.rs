//! Reviewing a deploy before it is made, keeping an app in files, and reading its history afterwards.

use anyhow::ensure;
use serde_json::{Value, json};

use super::{assert_has, streams};
use crate::support::{Cli, Rest, config_map, eventually, sandbox};

fn files(name: &str, value: &str, password: &str) -> String {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
                        "stringData": {"password": password}});
    format!("{}\n{secret}", config_map(name, value))
}

#[tokio::test]
async fn a_diff_shows_clusters_and_waves_and_no_secret_and_the_history_has_the_author() {
    let cli = Cli(sandbox().await);
    let deploy = "deploy cli-diff -f -";
    let strategy = "--strategy per-group --canary env=staging --canary-soak 0s";
    let first = files("cli-diff", "1", "first-password");
    let second = files("cli-diff", "2", "second-password");

    let said = cli.run(&format!("{deploy} {strategy} --diff"), &first).await.unwrap();
    assert_has(&said, &["3 clusters would gain it", "wave 1 of cli-diff: cluster3"]);
    cli.run("get placement cli-diff", "").await.unwrap_err();
    cli.run(&format!("{deploy} {strategy} --timeout 3m -m begin --source abc123"), &first).await.unwrap();
    assert_has(
        &cli.run(&format!("{deploy} --diff --exit-code"), &first).await.unwrap(),
        &["3 clusters unchanged"],
    );

    let unsafe_settings = streams(&format!("{deploy} --diff --exit-code --failover-after 1m"), &first).await;
    assert_eq!(unsafe_settings.code, Some(3));
    assert_has(&unsafe_settings.stdout, &["/placement/tolerations/0/tolerationSeconds: (none) -> 60"]);

    let changed = streams(&format!("{deploy} --diff --exit-code -o markdown"), &second).await;
    assert_eq!(changed.code, Some(3), "{}", changed.stderr);
    assert_has(&changed.stdout, &["```diff", "~ ConfigMap default/cli-diff", "~ Secret", "/data/value"]);
    let json = cli.run(&format!("{deploy} --diff -o json"), &second).await.unwrap();
    let report: Value = json.parse().unwrap();
    assert_eq!(report["diffs"][0]["clusters"], json!(["cluster1", "cluster2", "cluster3"]));

    cli.run(&format!("{deploy} --timeout 3m"), &second).await.unwrap();
    let between = cli.ok("rollout diff cli-diff").await;
    assert_has(&between, &["from revision 1 to 2: 2 changes"]);
    for text in [changed.stdout, json, between] {
        assert!(!text.contains("-password"), "{text}");
    }
    let history = cli.ok("rollout history cli-diff").await;
    assert_has(&history, &["AUTHOR", "system:serviceaccount:", "abc123 begin", "windrose deploy"]);
    cli.ok("delete app cli-diff").await;
}

#[tokio::test]
async fn an_author_cannot_be_claimed() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    cli.run("deploy cli-author -f - -l env=staging --timeout 3m", &config_map("cli-author", "1").to_string())
        .await
        .unwrap();
    let claim = json!({"author": "someone-else"}).to_string();
    let template = json!({"workload": {"manifests": [config_map("cli-author", "2")]}});
    let patch = json!({"metadata": {"annotations": {"windrose.dev/change": claim}},
                       "spec": {"manifestWorkTemplate": template}});
    sandbox
        .hub()
        .kubectl(["patch", "mwrs", "cli-author", "--type=merge", "-p", &patch.to_string()])
        .await
        .unwrap();
    let history = eventually(async || {
        let history = cli.ok("rollout history cli-author").await;
        ensure!(history.lines().count() == 3, "{history}");
        Ok(history)
    })
    .await;
    assert!(!history.contains("someone-else") && history.contains("admin"), "{history}");
    cli.ok("delete app cli-author").await;
}

#[tokio::test]
async fn the_first_deploy_has_its_gates_and_overrides_and_can_be_printed() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let folder = tempfile::tempdir().unwrap();
    let settings = folder.path().join("settings.yaml");
    let write = |spec: Value| {
        let file = json!({"apiVersion": "work.open-cluster-management.io/v1alpha1",
                          "kind": "ManifestWorkReplicaSet", "metadata": {"name": "cli-file"}, "spec": spec});
        std::fs::write(&settings, file.to_string()).unwrap();
    };
    let app = files("cli-file", "{{values.cluster}}", "a-password");
    let deploy = format!(
        "deploy cli-file -f - --strategy per-group --canary env=staging --canary-soak 0s --approve-after canary \
         --settings {}",
        settings.display()
    );

    let strategy =
        |strategy: Value| json!({"placementRefs": [{"name": "cli-file", "rolloutStrategy": strategy}]});
    let password = json!({"target": {"kind": "Secret"}, "mergePatch": {"stringData": {"password": "b"}}});
    for (mistake, expected) in [
        (json!({"revisionHistoryLimt": 3}), "revisionHistoryLimt"),
        (
            strategy(json!({"type": "progressive"})),
            "settings.yaml:1: spec.placementRefs[0].rolloutStrategy.type",
        ),
        (strategy(json!({"progressive": {"maxConcurrency": 1}})), "needs type: Progressive"),
        (json!({"overrides": [password]}), "would not be encrypted"),
    ] {
        write(mistake);
        assert_has(&cli.run(&format!("{deploy} --dry-run"), &app).await.unwrap_err(), &[expected]);
    }
    write(json!({"revisionHistoryLimit": 3}));
    assert_has(&streams(&format!("{deploy} --dry-run"), &app).await.stderr, &["--value cluster="]);

    let printed = cli.run(&format!("{deploy} --value cluster=name --print"), &app).await.unwrap();
    assert!(printed.contains("revisionHistoryLimit: 3") && !printed.contains("a-password"), "{printed}");
    cli.run("get app cli-file", "").await.unwrap_err();
    sandbox.hub().kubectl_with_input(["apply", "-f", "-"], &printed).await.unwrap();
    let value_on = async |cluster: usize| {
        let path = "/api/v1/namespaces/default/configmaps/cli-file";
        anyhow::Ok(Rest::of(&sandbox.clusters()[cluster]).get(path).await?["data"]["value"].take())
    };
    assert_eq!(eventually(async || value_on(2).await).await, "cluster3");
    value_on(0).await.unwrap_err();
    eventually(async || cli.run("rollout approve cli-file", "").await.map_err(anyhow::Error::msg)).await;
    assert_eq!(eventually(async || value_on(0).await).await, "cluster1");
    cli.ok("delete app cli-file").await;
}

#[tokio::test]
async fn what_holds_for_one_version_ends_with_it_whoever_writes_the_next() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let path =
        "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets/cli-both";
    let deploy = "deploy cli-both -f - -l env=staging --no-wait";
    let bundled = files("cli-both", "1", "a-password");
    let inline = config_map("cli-both", "2").to_string();
    let write = async |writer: &str, flags: &str, files: &str| {
        let line = format!("{deploy}{flags}{}", if writer == "deploy" { "" } else { " --print" });
        let printed = cli.run(&line, files).await.unwrap();
        if writer != "deploy" {
            sandbox.hub().kubectl_with_input(writer.split(' ').chain(["-f", "-"]), &printed).await.unwrap();
        }
    };
    let server_side = "apply --server-side --force-conflicts";
    for writers in
        [["apply", "deploy"], ["deploy", "apply"], [server_side, "deploy"], ["deploy", server_side]]
    {
        write(writers[0], " --force-prune --take-ownership -m once", &bundled).await;
        write(writers[1], "", &inline).await;
        let stored = Rest::of(sandbox.hub()).get(path).await.unwrap();
        let template = &stored["spec"]["manifestWorkTemplate"];
        let left = [
            &template["bundle"],
            &template["lifecycle"]["forcePrune"],
            &template["lifecycle"]["takeOwnership"],
        ];
        assert_eq!(left, [&Value::Null; 3], "{writers:?}");
        assert!(
            !stored["metadata"]["annotations"]["windrose.dev/change"].to_string().contains("once"),
            "{writers:?}"
        );
        cli.ok("delete app cli-both --wait").await;
    }
}

#[tokio::test]
async fn a_dry_run_refuses_what_every_cluster_would() {
    let cli = Cli(sandbox().await);
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}, "data": {"word": "no!"}});
    for (app, object, expected) in [
        ("cli-names", config_map("Not_Valid", "1"), "Not_Valid"),
        ("Cli_Names", config_map("valid", "1"), "Cli_Names"),
        ("cli-names", secret, "data.word: is not base64"),
    ] {
        let said = cli.run(&format!("deploy {app} -f - --dry-run"), &object.to_string()).await;
        assert_has(&said.unwrap_err(), &[expected]);
    }
}
