//! A chart's dependencies and values, and what it may not do.

use std::os::unix::fs::symlink;
use std::sync::atomic::Ordering;

use serde_json::json;
use windrose_sandbox::Tool;

use super::git_server::run;
use super::registry::Registry;
use super::{GitApp, assert_fails, config_map};
use crate::support::{BINARY, Rest, allow_reading};

#[tokio::test]
async fn a_chart_in_git_gets_its_dependencies_at_their_locked_versions() {
    let app = GitApp::new("helm-deps").await;
    let registry = Registry::start(app.sandbox).await;
    let other = app.server.another().await;
    for (name, version) in [
        ("private", "1.0.0"),
        ("private", "1.1.0"),
        ("public", "1.0.0"),
        ("oci", "1.0.0"),
        ("local", "1.0.0"),
    ] {
        let files = [
            (format!("{name}/Chart.yaml"), format!("apiVersion: v2\nname: {name}\nversion: {version}")),
            (
                format!("{name}/templates/_name.tpl"),
                format!("{{{{ define {name:?} }}}}{name}-{version}{{{{ end }}}}"),
            ),
        ];
        app.server.commit(name, &files.each_ref().map(|(path, text)| (path.as_str(), text.as_str()))).await;
        let folder = if name == "public" { other.work_tree() } else { app.server.work_tree() };
        app.helm(&format!("package {name} --destination {}", folder.display())).await;
    }
    app.helm("repo index .").await;
    app.helm(&format!("repo index {}", other.work_tree().display())).await;
    app.helm(&format!("push oci-1.0.0.tgz oci://{}/charts --plain-http", registry.address)).await;
    let dependencies = json!([
        {"name": "private", "version": "1.x", "repository": app.server.files_url()},
        {"name": "public", "version": "1.0.0", "repository": other.files_url().replace("files", "public")},
        {"name": "oci", "version": "^1", "repository": format!("oci://{}/charts", registry.address)},
        {"name": "local", "version": "*", "repository": "file://../local"},
    ]);
    let metadata =
        json!({"apiVersion": "v2", "name": "shop", "version": "1.0.0", "dependencies": dependencies})
            .to_string();
    let names =
        ["private", "public", "oci", "local"].map(|name| format!("{{{{ include `{name}` . }}}}")).join(" ");
    let lock = |version| format!("dependencies: [{{name: private, version: {version}}}]");
    let files = [
        ("shop/Chart.yaml", metadata.as_str()),
        ("shop/Chart.lock", &lock("1.0.0")),
        ("shop/.helmignore", "*.tgz\n*.bak"),
        ("shop/templates/config.yaml", &config_map(app.name, &names)),
        ("shop/templates/config.yaml.bak", "{{ broken"),
    ];
    app.server.commit("shop", &files).await;
    app.deploy("--path shop").await.unwrap();
    assert_eq!(app.value_of(app.name).await.unwrap(), "private-1.0.0 public-1.0.0 oci-1.0.0 local-1.0.0");
    assert_eq!(other.traffic.with_credentials.load(Ordering::SeqCst), 0);
    let message = app.replica_set().await["status"]["source"]["message"].to_string();
    assert!(message.contains("no Chart.lock pins oci,"), "{message}");

    app.server.commit("stale", &[("shop/Chart.lock", &lock("0.9.0"))]).await;
    assert_fails(app.refresh().await, "the dependency private: Chart.lock has no version in 1.x");
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn values_take_precedence_in_order_and_secret_ones_are_shown_nowhere() {
    let app = GitApp::new("helm-values").await;
    let hub = Rest::of(app.sandbox.hub());
    let keys = ["a", "b", "c", "d", "e", "f"];
    app.commit_chart("shop", "1.0.0", &keys.map(|key| format!("{{{{ .Values.{key} }}}}")).join(" ")).await;
    let from = |first: usize, text: &str| {
        keys[first..].iter().map(|key| format!("{key}: {text}\r\n")).collect::<String>()
    };
    let local = format!("\u{feff}{}password: hunter2\r\n", from(4, "local"));
    let in_pod = config_map("helm-values-2", "{{ .Values.password }} {{ .Values.token }}");
    let files = [
        ("shop/values.yaml", from(0, "chart")),
        ("prod.yaml", from(1, "git")),
        ("local.yaml", local),
        ("shop/templates/second.yaml", in_pod),
    ];
    app.server.commit("values", &files.each_ref().map(|(path, text)| (*path, text.as_str()))).await;
    let config = json!({"metadata": {"name": app.name}, "data": {"values.yaml": from(2, "config")}});
    hub.create("/api/v1/namespaces/default/configmaps", config).await;
    app.create_secret("helm-values-2", json!({"prod": from(3, "hidden"), "token": "swordfish\n"})).await;
    let flags = format!(
        "--path shop --set f=set --values {} --values-secret APP-2:prod --set-secret token=APP-2:token \
         --values-configmap APP --values-path ../prod.yaml --interval 5s",
        app.path("local.yaml")
    );
    assert_fails(app.deploy(&flags).await, "referring to the ConfigMap helm-values needs get");
    allow_reading(app.sandbox, "default", "configmaps").await;
    app.deploy(&flags).await.unwrap();
    assert_eq!(app.value_of(app.name).await.unwrap(), "chart git config hidden local set");
    assert_eq!(app.value_of("helm-values-2").await.unwrap(), "hunter2 swordfish");

    app.run("deploy APP --set a=later --timeout 3m").await.unwrap();
    hub.merge(
        "/api/v1/namespaces/default/configmaps/helm-values",
        json!({"data": {"values.yaml": "c: edited"}}),
    )
    .await;
    app.until_value("later git edited hidden local set").await;
    app.server
        .commit(
            "bad",
            &[("shop/templates/second.yaml", "\n{{ fail (print .Values.token .Values.password) }}")],
        )
        .await;
    let failure = app.refresh().await.unwrap_err();
    assert!(failure.contains("shop/templates/second.yaml:2"), "{failure}");
    let rendered = app.run("render APP --cluster cluster3").await.unwrap();
    assert!(rendered.contains("later git edited (secret) local set"), "{rendered}");
    let diff = app.run("rollout diff APP").await.unwrap();
    let shown = [
        failure,
        rendered,
        diff,
        app.replica_set().await.to_string(),
        app.sandbox.process("source").unwrap().log(),
    ]
    .concat();
    assert!(["hunter2", "swordfish", "hidden"].iter().all(|secret| !shown.contains(secret)), "{shown}");
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn nulls_integers_and_lists_reach_the_chart_as_they_would_from_helm() {
    let app = GitApp::new("helm-types").await;
    app.commit_chart("shop", "1.0.0", "{{ .Values.size }} {{ .Values.limit }} {{ toYaml .Values | b64enc }}")
        .await;
    let files = [
        ("shop/values.yaml", "pod: {user: 1, group: 2}\nport: 80"),
        ("v.yaml", "pod: {user: null}\nlimit: 20000000\nhosts: [a]"),
    ];
    app.server.commit("values", &files).await;
    let flags = format!(
        "--values {} --set size=10000000,port=null --set hosts[1].name=b --set ids[0]=0,ids={{1,2}} --set-string tag=1",
        app.path("v.yaml")
    );
    app.deploy(&format!("--path shop {flags}")).await.unwrap();
    let value = app.value_of(app.name).await.unwrap();
    let by_helm = app.helm(&format!("template {} shop {flags}", app.name)).await;
    assert!(by_helm.contains(&format!("value: {value}")), "{value} is not in {by_helm}");
    // It needs neither files nor a source to change a setting.
    app.run("deploy APP --strategy progressive --timeout 3m").await.unwrap();
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn a_chart_reads_only_its_source_and_has_no_network() {
    let app = GitApp::new("helm-confined").await;
    app.commit_chart("shop", "1.0.0", "{{ .Files.Get `file` }}").await;
    let outside = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&outside, "a: outside").unwrap();
    let link = async |target: &str| {
        let _ = std::fs::remove_file(app.path("shop/file"));
        symlink(target, app.path("shop/file")).unwrap();
        app.server.commit("link", &[("inside", "inside")]).await;
        app.deploy("--path shop").await
    };
    let outside = outside.path().to_str().unwrap();
    assert_fails(link(outside).await, "shop/file is missing, or is outside the source");
    assert_fails(link(".").await, "a cycle of links");
    link("../inside").await.unwrap();
    assert_eq!(app.value_of(app.name).await.unwrap(), "inside");
    assert_fails(
        app.deploy(&format!("--values-path ../../../../../../..{outside}")).await,
        "is outside the source",
    );

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let schema =
        json!({"$ref": format!("http://{}/schema.json", listener.local_addr().unwrap())}).to_string();
    app.server.commit("schema", &[("shop/values.schema.json", &schema)]).await;
    assert_fails(app.deploy("--unset helm").await, "needs helm.skipSchemaValidation");
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    let bomb = "{{ $a := repeat 100000000 `aaaaaaaaaaaaaaaaaaaa` }}";
    app.server.commit("large", &[("shop/values.schema.json", ""), ("shop/templates/bomb.yaml", bomb)]).await;
    assert_fails(app.refresh().await, "needs more than 1 GiB of memory");
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn a_local_kustomization_is_built_and_sent_as_files() {
    let app = GitApp::new("local-kustomize").await;
    let files = [
        ("prod/kustomization.yaml", "namePrefix: local-\nresources: [in/a.yaml]"),
        ("prod/in/a.yaml", &config_map("kustomize", "built")),
    ];
    app.server.commit("files", &files).await;
    let kubectl = Tool::Kubectl.find().await.unwrap();
    let mut deploy = tokio::process::Command::new(BINARY);
    deploy.args(["deploy", app.name, "-l", "env=staging", "--timeout", "3m", "-f", &app.path("prod")]);
    run(deploy.envs(app.sandbox.env()).env("PATH", kubectl.parent().unwrap())).await;
    assert_eq!(app.value_of(app.name).await.unwrap(), "built");
    app.run("delete app APP").await.unwrap();
}
