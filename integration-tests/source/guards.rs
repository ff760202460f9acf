//! A source that is broken, rewritten or reaches too far changes nothing on the clusters.

use std::os::unix::fs::symlink;
use std::sync::atomic::Ordering;

use serde_json::json;

use super::git_server::PASSWORD;
use super::{GitApp, assert_fails, config_map};

#[tokio::test]
async fn a_bad_commit_keeps_the_last_good_revision_and_a_loss_needs_confirmation() {
    let app = GitApp::new("git-bad").await;
    let [own, second, third] = [app.name, "git-bad-2", "git-bad-3"].map(|name| config_map(name, "good"));
    let good = app
        .server
        .commit("good", &[("app/1.yaml", &own), ("app/2.yml", &second), ("app/in/3.yaml", &third)])
        .await;
    app.deploy("--path app --value cluster=name").await.unwrap();
    let template = async || app.replica_set().await["spec"]["manifestWorkTemplate"].take();
    let delivered = template().await;

    let misspelt = own.replace("data:\n  value", "dta:\n  value");
    let undeclared = own.replace("good", "{{values.nope}}");
    for (files, expected) in [
        (&[("app/1.yaml", undeclared.as_str())][..], "nope is not declared"),
        (&[("app/1.yaml", misspelt.as_str())], "app/1.yaml:5: dta: unknown field"),
        (&[("app/1.yaml", ""), ("app/2.yml", ""), ("app/in/3.yaml", "")], "it has no app"),
        (&[("app/1.yaml", "# none"), ("app/2.yml", ""), ("app/in/3.yaml", "")], "hold no object"),
        (&[("app/in/Chart.yaml", "name: a")], "app/in is a Helm chart"),
        (&[("app/2.yml", ""), ("app/in/3.yaml", "")], "it drops 2 of the app's 3 objects"),
    ] {
        app.server.commit("bad", files).await;
        assert_fails(app.refresh().await, expected);
        assert!(app.run("describe app APP").await.unwrap().contains(expected));
        assert_fails(app.run("rollout status APP --timeout 3m").await, "is behind its source");
        assert_eq!(template().await, delivered);
        app.server.git(&["reset", "--hard", &good]).await;
    }

    app.server.git(&["checkout", "--orphan", "other"]).await;
    app.server.commit("rewritten", &[("app/1.yaml", &config_map(app.name, "rewritten"))]).await;
    app.server.git(&["branch", "-M", "main"]).await;
    let refusal = assert_fails(app.refresh().await, "the history has been rewritten");
    assert_fails(app.run(&format!("source confirm APP {good}")).await, "has the confirmation");
    assert_eq!(template().await, delivered);
    app.confirm(&refusal).await;
    app.until_value("rewritten").await;
    // The confirmation was for those objects, and not for any others of that commit.
    assert_fails(app.deploy("--path app/in").await, "it drops 2 of");
    app.deploy("--path app").await.unwrap();

    app.run("rollout pause APP").await.unwrap();
    app.server.commit("one fewer", &[("app/2.yml", "")]).await;
    app.refresh().await.unwrap();
    app.server.commit("another fewer", &[("app/in/3.yaml", "")]).await;
    assert_fails(app.refresh().await, "it drops 2 of the app's 3 objects");
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn a_fetch_goes_only_to_the_allowed_address_that_its_url_names() {
    let app = GitApp::new("git-reach").await;
    app.server.commit("first", &[("app.yaml", &config_map(app.name, "first"))]).await;
    let mut wrong = app.server.credentials();
    wrong["password"] = json!("wrong");
    app.create_secret("git-reach-wrong", wrong).await;
    let url = app.server.url();
    for (flags, expected) in [
        (
            format!("{} --source-secret APP", url.replace("127.0.0.1", "127.0.0.2")),
            "127.0.0.2, which is not public",
        ),
        (
            format!("{} --source-secret APP", url.replace("repository", "moved")),
            "redirects, which is not followed",
        ),
        (format!("file://{}", app.server.work_tree().display()), "the URL must be like"),
        (url.replace("://", &format!("://reader:{PASSWORD}@")), "must hold no credentials"),
        (url.clone(), "certificate"),
        (format!("{url} --source-secret git-reach-wrong"), "refuses the Secret's credentials"),
        (format!("{url} --source-secret git-reach-none"), "the Secret git-reach-none is missing"),
    ] {
        assert_fails(
            app.run(&format!("deploy APP -l env=staging --timeout 3m --git {flags}")).await,
            expected,
        );
    }
    assert_eq!(app.server.traffic.sessions.load(Ordering::SeqCst), 0);
    assert_fails(app.deploy("--ref mian").await, "no branch or tag mian");
    let commit = app.server.git(&["rev-parse", "HEAD"]).await;
    app.deploy(&format!("--ref {commit}")).await.unwrap();
    assert!(!app.sandbox.process("source").unwrap().log().contains(PASSWORD));
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn an_error_of_kustomize_quotes_no_secret() {
    let app = GitApp::new("git-quoted").await;
    let secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: db}\nstringData: {password: hunter2}";
    let replacement = "{source: {kind: Secret, fieldPath: stringData.password, options: {delimiter: x, index: 4}}, \
                       targets: [{select: {kind: Secret}, fieldPaths: [type]}]}";
    for (fields, resource, expected) in [
        ("secretGenerator: [{name: a, literals: [password=hunter2, user]}]", secret, "loading KV pairs"),
        ("patches: [{patch: 'stringData: {password: hunter2'}]", secret, "PatchTransformer"),
        (&format!("replacements: [{replacement}]"), secret, "out of bounds"),
        ("", &secret.replace("hunter2", "*hunter2"), "secret.yaml"),
        ("", &secret.replace("name: db", "annotations: {copy: hunter2}"), "missing metadata.name"),
    ] {
        let kustomization = format!("resources: [secret.yaml]\n{fields}");
        app.server.commit("bad", &[("kustomization.yaml", &kustomization), ("secret.yaml", resource)]).await;
        let said = app.deploy("").await.unwrap_err();
        assert!(said.contains(expected) && !said.contains("hunter2"), "{said}");
    }
    assert!(!app.sandbox.process("source").unwrap().log().contains("hunter2"));
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn rendering_reads_only_the_checkout_and_has_no_network() {
    let app = GitApp::new("git-confined").await;
    let outside = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&outside, config_map(app.name, "outside")).unwrap();
    let outside = outside.path().to_str().unwrap();
    app.server.commit("first", &[("common.yaml", &config_map(app.name, "inside")), ("app/a.txt", "a")]).await;
    symlink(outside, app.server.work_tree().join("app/outside.yaml")).unwrap();
    symlink("../common.yaml", app.server.work_tree().join("app/inside.yaml")).unwrap();
    app.server.commit("links", &[]).await;
    assert_fails(app.deploy("--path app").await, "app/inside.yaml is a link");
    assert_fails(app.deploy("--path app/../..").await, "must not have `..`");

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let remote = format!("http://{}/app.yaml", listener.local_addr().unwrap());
    let use_resource = async |resource: &str| {
        app.server
            .commit(resource, &[("app/kustomization.yaml", &format!("resources: [{resource:?}]"))])
            .await;
        app.deploy("--path app").await
    };
    for resource in ["outside.yaml", outside, &format!("../../../../../../..{outside}"), &remote] {
        assert_fails(use_resource(resource).await, "it can read only this repository, and has no network");
    }
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    app.server
        .commit("typo", &[("app/typo.yaml", &config_map("typo", "a").replace("\ndata", "\ndta"))])
        .await;
    assert_fails(use_resource("typo.yaml").await, "kustomize's ConfigMap typo:2: dta: unknown field");
    use_resource("inside.yaml").await.unwrap();
    assert_eq!(app.value_of(app.name).await.unwrap(), "inside");
    app.run("delete app APP").await.unwrap();
}
