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
