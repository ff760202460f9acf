//! A push is a rollout.

use std::sync::atomic::Ordering;

use anyhow::ensure;
use ring::hmac;
use serde_json::json;
use tokio::process::Command;

use super::git_server::run;
use super::{GitApp, REPLICA_SETS, assert_fails, config_map};
use crate::support::{Cli, Rest, eventually};

#[tokio::test]
async fn each_commit_that_changes_the_manifests_is_a_revision_and_an_undo_holds() {
    let app = GitApp::new("git-life").await;
    let push =
        async |value| app.server.commit(value, &[("prod/app.yaml", &config_map(app.name, value))]).await;
    let first = push("first").await;
    let said = app.deploy("--path ./prod/ --interval 5s").await.unwrap();
    assert!(said.contains(&format!("fetched main@{}", &first[..10])), "{said}");
    assert_eq!(app.value_of(app.name).await.unwrap(), "first");

    let second = push("second").await;
    app.until_value("second").await;
    let history = app.run("rollout history APP").await.unwrap();
    assert!(history.contains(&format!("main@{second}")) && history.contains("second"), "{history}");

    let generation = app.replica_set().await["metadata"]["generation"].clone();
    let commented = format!("# A comment.\r\n{}", config_map(app.name, "second").replace('\n', "\r\n"));
    app.server
        .commit("no change", &[("prod/app.yaml", &commented), ("prod/README.md", "a"), ("b.yaml", "[")])
        .await;
    app.refresh().await.unwrap();
    assert!(app.deploy("").await.unwrap().contains("unchanged"));
    assert_eq!(app.replica_set().await["metadata"]["generation"], generation);

    app.run("rollout undo APP").await.unwrap();
    assert_fails(app.refresh().await, "has been undone");
    app.until_value("first").await;
    // Nor does the app's own file end the undo, or lose its manifests.
    let printed = app.deploy("--print").await.unwrap();
    app.sandbox.hub().kubectl_with_input(["replace", "-f", "-"], &printed).await.unwrap();
    Cli(app.sandbox).run("apply -f -", &printed).await.unwrap();
    assert_fails(app.refresh().await, "has been undone");
    let moved = Cli(app.sandbox).run("diff -f -", &printed.replace("./prod/", "staging")).await.unwrap();
    assert!(moved.contains("/rollout/source/git/path") && moved.contains("is not fetched"), "{moved}");
    let row = app.run("get app APP").await.unwrap();
    assert!(row.contains(&format!("main@{}", &first[..10])), "{row}");
    push("third").await;
    app.until_value("third").await;

    let files = config_map(app.name, "by hand");
    assert_fails(Cli(app.sandbox).run("deploy git-life -f -", &files).await, "--unset source");
    Cli(app.sandbox).run("deploy git-life -f - --unset source --timeout 3m", &files).await.unwrap();
    app.deploy("--path prod").await.unwrap();
    app.until_value("third").await;
    app.run("rollout undo APP").await.unwrap();
    assert_fails(app.refresh().await, "has been undone");
    app.until_value("by hand").await;
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn a_kustomization_is_built_at_the_highest_tag_over_ssh() {
    let app = GitApp::new("git-ssh").await;
    let (_sshd, url, credentials) = app.server.start_sshd(app.sandbox).await;
    app.create_secret("git-ssh-key", credentials.clone()).await;
    for version in ["1.9.0", "1.10.0", "2.0.0"] {
        let files = [
            ("base/kustomization.yaml", "resources: [app.yaml]"),
            ("base/app.yaml", &config_map("ssh", version)),
            ("prod/kustomization.yaml", "namePrefix: git-\nresources: [../base]"),
        ];
        app.server.commit(version, &files).await;
        app.server.git(&["tag", "--annotate", "--message", version, &format!("v{version}")]).await;
    }
    let deploy = async |secret: &str| {
        app.run(&format!("deploy APP -l env=staging --timeout 3m --git {url} --source-secret {secret} --version ^1 --path prod")).await
    };
    assert!(deploy("git-ssh-key").await.unwrap().contains("fetched v1.10.0@"));
    assert_eq!(app.value_of(app.name).await.unwrap(), "1.10.0");

    let other_host = credentials["known_hosts"].as_str().unwrap().replace("127.0.0.1", "other.example.com");
    app.create_secret(
        "git-ssh-other",
        json!({"identity": credentials["identity"], "known_hosts": other_host}),
    )
    .await;
    assert_fails(deploy("git-ssh-other").await, "Host key verification failed");
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn rollouts_from_kubectl_share_a_fetch_and_a_repository_that_hangs_delays_no_other() {
    let app = GitApp::new("git-shared").await;
    let slow = GitApp::new("git-slow").await;
    let hub = Rest::of(app.sandbox.hub());
    let create = async |app: &GitApp<'_>, number: usize| {
        let git = json!({"url": app.server.url(), "secretName": app.name, "path": format!("{number}.yaml")});
        let spec =
            json!({"source": {"git": git, "intervalSeconds": 3600}, "placementRefs": [{"name": "git-none"}]});
        let metadata = json!({"name": format!("{}-{number}", app.name), "labels": {"source-test": app.name}});
        let replica_set = json!({"apiVersion": "work.open-cluster-management.io/v1alpha1", "kind": "ManifestWorkReplicaSet",
                                 "metadata": metadata, "spec": spec});
        hub.create(REPLICA_SETS, replica_set).await;
    };
    let of = |app: &GitApp<'_>| format!("{REPLICA_SETS}?labelSelector=source-test%3D{}", app.name);
    slow.server.traffic.hangs.store(true, Ordering::SeqCst);
    // More than the service has workers.
    for number in 0..70 {
        create(&slow, number).await;
    }
    let files: Vec<_> =
        (0..5).map(|number| (format!("{number}.yaml"), config_map("shared", &number.to_string()))).collect();
    let files: Vec<_> = files.iter().map(|(name, text)| (name.as_str(), text.as_str())).collect();
    app.server.commit("first", &files).await;
    let until_all_have = async |commit: &str| {
        eventually(async || {
            for replica_set in hub.list(&of(&app)).await? {
                let status = &replica_set["status"]["source"];
                ensure!(
                    status["latest"] == format!("main@{commit}") && status["phase"] == "Ready",
                    "{status}"
                );
                ensure!(replica_set["spec"]["manifestWorkTemplate"]["bundle"].is_object());
            }
            Ok(())
        })
        .await;
    };
    for number in 0..5 {
        create(&app, number).await;
    }
    until_all_have(&app.server.git(&["rev-parse", "HEAD"]).await).await;
    hub.delete(&of(&slow)).await;

    // One rollout's refresh lists the refs and fetches, and the others' next reconcile finds both done.
    let before = app.server.traffic.sessions.load(Ordering::SeqCst);
    let second = app.server.commit("second", &[]).await;
    app.run("source refresh APP-0 --timeout 3m").await.unwrap();
    for number in 1..5 {
        hub.merge(&format!("{REPLICA_SETS}/git-shared-{number}"), json!({"spec": {"paused": true}})).await;
    }
    until_all_have(&second).await;
    assert_eq!(app.server.traffic.sessions.load(Ordering::SeqCst) - before, 2);

    // A poll renders only the app whose file has changed, and misses none.
    let bundles = async || {
        let all = hub.list(&of(&app)).await.unwrap();
        all.iter().map(|one| one["spec"]["manifestWorkTemplate"]["bundle"].clone()).collect::<Vec<_>>()
    };
    for number in 0..5 {
        hub.merge(
            &format!("{REPLICA_SETS}/git-shared-{number}"),
            json!({"spec": {"source": {"intervalSeconds": 5}}}),
        )
        .await;
        app.run(&format!("source refresh APP-{number} --timeout 3m")).await.unwrap();
    }
    let before = bundles().await;
    until_all_have(&app.server.commit("third", &[("3.yaml", &config_map("shared", "third"))]).await).await;
    let changed: Vec<_> = bundles().await.iter().zip(&before).map(|(new, old)| new != old).collect();
    assert_eq!(changed, [false, false, false, true, false]);
    hub.delete(&of(&app)).await;
}

#[tokio::test]
async fn a_webhook_with_its_token_or_its_signature_fetches_at_once() {
    const TOKEN: &str = "a-token-that-is-long-enough";
    let app = GitApp::new("git-hook").await;
    app.create_secret("git-hook-token", json!({"token": format!("{TOKEN}\n")})).await;
    let push = async |value| app.server.commit(value, &[("app.yaml", &config_map(app.name, value))]).await;
    push("first").await;
    app.deploy("--interval 24h --webhook-secret git-hook-token").await.unwrap();
    let post = async |path: &str, header: &str, body: &str| {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--http1.1",
            "--noproxy",
            "*",
            "--output",
            "/dev/null",
            "--write-out",
            "%{http_code}",
        ]);
        curl.arg("--cacert").arg(app.sandbox.ca_file()).args(["--header", header, "--data", body]);
        run(curl.arg(format!("https://{}/webhooks/{path}", app.sandbox.gateway_address()))).await
    };
    let key = hmac::Key::new(hmac::HMAC_SHA256, TOKEN.as_bytes());
    let signed = format!("X-Hub-Signature-256: sha256={}", hex::encode(hmac::sign(&key, b"{}")));
    let path = "default/git-hook-token";
    push("second").await;
    let listings = app.server.traffic.sessions.load(Ordering::SeqCst);
    for (path, header, body, expected) in [
        (path, "X-Gitlab-Token: a-token-that-is-wrong", "{}", "401"),
        (path, "X-Other: none", "{}", "401"),
        (path, &signed, "{\"other\": 1}", "401"),
        ("default/git-hook", &signed, "{}", "401"),
        ("default", &signed, "{}", "404"),
    ] {
        assert_eq!(post(path, header, body).await, expected, "{path} {header}");
    }
    assert_eq!(app.server.traffic.sessions.load(Ordering::SeqCst), listings);
    assert_eq!(post(path, &signed, "{}").await, "202");
    app.until_value("second").await;
    push("third").await;
    assert_eq!(post(path, &format!("X-Gitlab-Token: {TOKEN}"), "{}").await, "202");
    app.until_value("third").await;
    app.run("delete app APP").await.unwrap();
}
