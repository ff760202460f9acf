//! A password that a chart generates never changes unasked.

use serde_json::{Value, json};

use super::{GitApp, assert_fails};
use crate::support::Rest;

/// A Secret with a password from this template, and a URL that has it inside.
fn secret(password: &str) -> String {
    format!(
        "{{{{ $password := {password} }}}}
apiVersion: v1
kind: Secret
metadata: {{name: {{{{ .Release.Name }}}}}}
stringData:
  password: {{{{ $password | quote }}}}
  url: postgres://app:{{{{ $password }}}}@{{{{ .Values.host | default `db` }}}}"
    )
}

async fn secret_data(app: &GitApp<'_>) -> Value {
    let path = format!("/api/v1/namespaces/default/secrets/{}", app.name);
    Rest::of(&app.sandbox.clusters()[2]).get(&path).await.unwrap()["data"].take()
}

#[tokio::test]
async fn a_generated_password_is_kept_through_upgrades_until_it_is_pinned() {
    let app = GitApp::new("helm-kept").await;
    let deploy = async |flags: &str| {
        app.run(&format!("deploy APP -l env=staging --timeout 3m -f {} {flags}", app.path("shop"))).await
    };
    app.commit_chart("shop", "1.0.0", "first").await;
    let template =
        secret("coalesce (lookup `v1` `Secret` `` `a`).data .Values.auth.password (randAlphaNum 16)")
            .replace('`', "\"");
    let files = [
        ("shop/charts/db/Chart.yaml", "apiVersion: v2\nname: db\nversion: 1.0.0"),
        ("shop/charts/db/values.yaml", "auth: {password: '', token: ''}"),
        // A marker in every likely value at once would take the Secret out.
        (
            "shop/charts/db/templates/secret.yaml",
            &format!("{{{{ if not .Values.auth.token }}}}{template}{{{{ end }}}}"),
        ),
    ];
    app.server.commit("secret", &files).await;
    deploy("").await.unwrap();
    let first = secret_data(&app).await;
    let message = app.replica_set().await["status"]["source"]["message"].to_string();
    assert!(message.contains("generates db.auth.password") && message.contains("calls lookup"), "{message}");

    assert!(deploy("").await.unwrap().contains("unchanged"));
    app.server.commit("text", &[("shop/README.md", "text")]).await;
    deploy("").await.unwrap();
    assert_eq!(app.revisions().await, 1);
    app.commit_chart("shop", "2.0.0", "second").await;
    deploy("--set db.host=other").await.unwrap();
    assert_eq!(app.value_of(app.name).await.unwrap(), "second");
    let second = secret_data(&app).await;
    assert!(second["password"] == first["password"] && second["url"] != first["url"]);

    deploy("--set db.auth.token=takes-the-secret-out").await.unwrap();
    deploy("--set db.auth.token=").await.unwrap();
    assert_eq!(secret_data(&app).await, second);
    assert!(app.run("rollout history APP").await.unwrap().contains("other values: db.auth.token"));

    assert_fails(
        deploy("--set db.auth.password=other").await,
        "pin db.auth.password to what the clusters have",
    );
    assert_eq!(secret_data(&app).await, second);
    let pinned = json!({"metadata": {"name": "helm-kept-pin"}, "data": first});
    Rest::of(app.sandbox.hub()).create("/api/v1/namespaces/default/secrets", pinned).await;
    deploy("--set-secret db.auth.password=APP-pin:password").await.unwrap();
    assert_eq!(secret_data(&app).await, second);
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn a_password_that_no_value_sets_is_carried_over_or_else_stops_an_upgrade() {
    let app = GitApp::new("helm-random").await;
    app.commit_chart("shop", "1.0.0", "first").await;
    app.server.commit("secret", &[("shop/templates/secret.yaml", &secret("randAlphaNum 16"))]).await;
    app.deploy("--path shop").await.unwrap();
    let first = secret_data(&app).await;
    // A refresh makes the service forget what it remembers, as a restart does.
    app.server.commit("elsewhere", &[("README.md", "text")]).await;
    app.refresh().await.unwrap();
    assert_eq!(app.revisions().await, 1);

    app.commit_chart("shop", "2.0.0", "second").await;
    app.deploy("").await.unwrap();
    assert_eq!((app.value_of(app.name).await.unwrap(), &secret_data(&app).await), ("second".into(), &first));

    // A text that is partly the chart's own might have to change with it.
    let partly_random = secret("print `password-` (randAlphaNum 16)");
    app.server.commit("prefix", &[("shop/templates/secret.yaml", &partly_random)]).await;
    let refusal =
        assert_fails(app.refresh().await, "change the generated password in Secret default/helm-random");
    assert_eq!(secret_data(&app).await, first);
    app.confirm(&refusal).await;
    app.run("rollout status APP --timeout 3m").await.unwrap();
    assert_ne!(secret_data(&app).await, first);
    app.run("rollout undo APP").await.unwrap();
    assert_fails(app.refresh().await, "has been undone");
    app.run("rollout status APP --timeout 3m").await.unwrap();
    assert_eq!(secret_data(&app).await, first);
    app.run("delete app APP").await.unwrap();
}

#[tokio::test]
async fn a_password_stays_with_its_volume_and_a_new_install_does_not_overwrite_it() {
    let app = GitApp::new("helm-again").await;
    app.commit_chart("shop", "1.0.0", "first").await;
    let claim = "apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {name: helm-again}\n\
                 spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}";
    let template = secret(".Values.password | default (randAlphaNum 16)");
    app.server
        .commit("data", &[("shop/templates/secret.yaml", &template), ("shop/templates/claim.yaml", claim)])
        .await;
    app.deploy("--path shop").await.unwrap();
    let first = secret_data(&app).await;
    app.run("delete app APP --wait").await.unwrap();

    let refusal = "it was here before the app, with another password";
    assert_fails(app.deploy("--path shop").await, &format!("{refusal} (the value password)"));
    let pin = async |name: &str, data: Value| {
        let secret = json!({"metadata": {"name": name}, "data": data});
        Rest::of(app.sandbox.hub()).create("/api/v1/namespaces/default/secrets", secret).await;
        app.deploy(&format!("--set-secret password={name}:password")).await
    };
    // Other clusters might have got the generated password, so replacing it needs confirmation.
    let wrong = pin("helm-again-wrong", json!({"password": "d3Jvbmc="})).await;
    app.confirm(&assert_fails(wrong, "source confirm")).await;
    // Neither that nor an undo covers a Secret that is older than the app.
    assert_fails(app.deploy("").await, refusal);
    pin("helm-again-pin", first.clone()).await.unwrap();
    app.run("rollout undo APP --to-revision 1").await.unwrap();
    assert_fails(app.run("rollout status APP --timeout 3m").await, refusal);
    assert_eq!(secret_data(&app).await, first);
    app.run("delete app APP").await.unwrap();
}
