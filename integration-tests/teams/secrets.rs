//! Where the values of an app's Secrets can be read, and where not.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use windrose_sandbox::Sandbox;

use super::{Team, assert_refused, cluster};
use crate::agent::objects::{id, with};
use crate::support::{eventually, sandbox};

const FIRST: &str = "first-password";
const SECOND: &str = "second-password";

#[tokio::test]
async fn under_the_driver_kube() {
    a_value_is_stored_and_shown_only_as_a_secret(sandbox().await).await;
}

#[track_caller]
fn assert_no_value_in(text: &str) {
    for value in [FIRST, SECOND] {
        assert!(
            !text.contains(value) && !text.contains(&BASE64_STANDARD.encode(value)),
            "{value} is in: {text}"
        );
    }
}

pub(crate) async fn a_value_is_stored_and_shown_only_as_a_secret(sandbox: &Sandbox) {
    let team = Team::create(sandbox, "discreet").await;
    let secret = |value: &str| team.object("v1", "Secret", "key", json!({"stringData": {"word": value}}));
    team.deploy("app", &[secret(FIRST)]).await.unwrap();
    let rule = json!({"type": "JSONPaths", "jsonPaths": [{"name": "word", "path": ".data.word"}]});
    let configs = json!([{"resourceIdentifier": id(&secret("")), "feedbackRules": [rule]}]);
    let patch = json!({"spec": {"manifestWorkTemplate": {"manifestConfigs": configs}}});
    team.kubectl(&format!("patch mwrs app --type=merge -p {patch}"), &Value::Null).await.unwrap();
    team.deploy("app", &[secret(SECOND)]).await.unwrap();

    // Unlike an app, this rollout has its Secret in its template.
    let inline = with(&secret(SECOND), json!({"metadata": {"name": "inline"}}));
    let inline = team.rollout("inline", "app", &json!({"workload": {"manifests": [inline]}}));
    team.kubectl("apply -f -", &inline).await.unwrap();
    team.until_described("rollout inline", "Complete").await;
    assert!(team.windrose("get rollout inline -o json --show-secrets", &[]).await.unwrap().contains(SECOND));

    let viewed =
        sandbox.hub().kubectl(["get", "configmaps,controllerrevisions,events", "-A", "-o", "json"]).await;
    assert_no_value_in(&viewed.unwrap());
    for line in
        ["get app app -o yaml", "get rollouts -o json", "describe app app", "render app --cluster cluster1"]
    {
        assert_no_value_in(&team.windrose(line, &[]).await.unwrap());
    }

    let masked = team.windrose("render app --cluster cluster1", &[]).await.unwrap();
    assert!(sandbox.clusters()[0].kubectl_with_input(["apply", "-f", "-"], &masked).await.is_err());
    assert_refused(
        team.deploy("app", &[secret("(secret)")]).await,
        "has the mask (secret) in place of a value",
    );
    let exported: Value = team.windrose("get rollout inline -o json", &[]).await.unwrap().parse().unwrap();
    let exported = with(&exported, json!({"metadata": {"resourceVersion": null}}));
    assert_refused(team.kubectl("apply -f -", &exported).await, "has the mask");

    eventually(async || {
        team.windrose("rollout undo app --to-revision 1", &[]).await.map_err(anyhow::Error::msg)
    })
    .await;
    cluster(sandbox).until(&secret(""), |live| live["data"]["word"] == BASE64_STANDARD.encode(FIRST)).await;
    team.windrose("delete rollout inline --wait", &[]).await.unwrap();
    team.windrose("delete app app --wait", &[]).await.unwrap();
}

#[tokio::test]
async fn an_author_can_refer_only_to_secrets_that_they_may_read() {
    let sandbox = sandbox().await;
    let team = Team::create(sandbox, "referrer").await;
    let administer =
        async |line: &str| sandbox.hub().kubectl(line.split(' ').chain(["-n", team.name])).await.unwrap();
    let deploy = async |flags: &str, version: &str| {
        team.windrose(
            &format!("deploy app -f - -l env=staging --no-wait {flags}"),
            &[team.config_map("app", version)],
        )
        .await
    };
    administer("create secret generic mine --from-literal=password=mine").await;
    administer("create role reader --verb=get --resource=secrets --resource-name=mine").await;
    administer("create rolebinding reader --role=reader --serviceaccount=referrer:deployer").await;
    eventually(async || deploy("--secret mine", "1").await.map_err(anyhow::Error::msg)).await;
    // The most references that are checked one by one.
    let many: Vec<_> = (1..20).map(|number| format!("--secret mine=copy-{number}")).collect();
    deploy(&format!("{} --dry-run", many.join(" ")), "1").await.unwrap();
    for (flags, expected) in [
        ("--secret theirs", "the Secret theirs needs get"),
        ("--value password=secret:theirs:password", "the Secret theirs needs get"),
        ("--value cluster=name --secret mine-{{values.cluster}}", "need get on every Secret"),
        ("--secret mine=bank/mine", "is not granted"),
    ] {
        let said = deploy(flags, "1").await.unwrap_err();
        assert!(said.contains(expected), "{said}");
    }
    let sealed = json!({"name": "a", "data": "a", "sealedKey": {"recipient": "a", "ciphertext": "a"}});
    let template =
        json!({"workload": {"manifests": [team.config_map("replay", "1")]}, "sealedSecrets": sealed});
    let said = team.kubectl("create -f -", &team.rollout("replay", "app", &template)).await.unwrap_err();
    assert!(said.contains("only the hub sets this"), "{said}");

    // Other manifests could show the Secret to their author. A pause could not.
    administer("delete rolebinding reader").await;
    eventually(async || {
        let said = deploy("--dry-run", "2").await.err().unwrap_or_default();
        anyhow::ensure!(said.contains("the Secret mine needs get"), "{said}");
        Ok(())
    })
    .await;
    team.windrose("rollout pause app", &[]).await.unwrap();
}

#[tokio::test]
async fn a_teams_source_runs_as_the_team_and_with_credentials_that_it_may_read() {
    let team = Team::create(sandbox().await, "fetcher").await;
    let deploy = "deploy app --git https://127.0.0.2/app.git --no-wait";
    let said = team.windrose(&format!("{deploy} --source-secret theirs"), &[]).await.unwrap_err();
    assert!(said.contains("the Secret theirs needs get"), "{said}");
    team.windrose(deploy, &[]).await.unwrap();
    team.until_described("app app", "the team fetcher").await;

    // An administrator's rollout must not go on as the administrator's from a repository that the team has chosen.
    let mut rollout = team.rollout("admin", "app", &json!({}));
    rollout["spec"]["source"] = json!({"git": {"url": "https://127.0.0.2/theirs.git"}});
    team.sandbox.hub().apply([rollout]).await.unwrap();
    let patch = r#"patch mwrs admin --type=merge -p {"spec":{"source":{"git":{"url":"https://127.0.0.2/ours.git"}}}}"#;
    team.kubectl(patch, &Value::Null).await.unwrap();
    team.until_described("rollout admin", "the team fetcher").await;
    for name in ["app", "admin"] {
        team.kubectl(&format!("delete mwrs {name}"), &Value::Null).await.unwrap();
    }
}
