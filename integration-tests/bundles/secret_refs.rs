//! Apps that refer to Secrets in their hub namespace.

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Sandbox};

use super::{App, secret};
use crate::support::{Cli, Fleet, Rest, allow_reading, config_map, consistently, eventually, sandbox};

const SECRETS: &str = "/api/v1/namespaces/default/secrets";

#[tokio::test]
async fn under_the_driver_kube() {
    a_secret_rolls_out_by_the_strategy_and_outlives_an_undo(sandbox().await, "env=staging", 2).await;
}

async fn password_in(cluster: &ControlPlane, name: &str) -> Result<String> {
    let live = Rest::of(cluster).get(&format!("{SECRETS}/{name}")).await?;
    Ok(String::from_utf8(BASE64_STANDARD.decode(live["data"]["password"].as_str().unwrap_or_default())?)?)
}

async fn has_password(cluster: &ControlPlane, name: &str, expected: &str) -> Result<()> {
    let password = password_in(cluster, name).await?;
    ensure!(password == expected, "{name} on {} has {password:?}, not {expected:?}", cluster.name());
    Ok(())
}

/// The app's manifests are inline. `selector` selects the cluster at the index `canary`, and no other.
pub(super) async fn a_secret_rolls_out_by_the_strategy_and_outlives_an_undo(
    sandbox: &Sandbox,
    selector: &str,
    canary: usize,
) {
    allow_reading(sandbox, "default", "secrets").await;
    let app = App { sandbox, name: "rotated" };
    let hub = Rest::of(sandbox.hub());
    let production = &sandbox.clusters()[usize::from(canary == 0)];
    let canary = &sandbox.clusters()[canary];
    let source = format!("{SECRETS}/rotated-source");
    hub.create(SECRETS, secret("rotated-source", "first-password")).await;
    let flags =
        format!("--strategy per-group --canary {selector} --canary-soak 0s --secret rotated-source=rotated");
    app.deploy(&flags, &[config_map(app.name, "1")]).await.unwrap();
    app.deploy("", &[config_map(app.name, "2")]).await.unwrap();
    has_password(production, app.name, "first-password").await.unwrap();
    let stored =
        sandbox.hub().kubectl(["get", "manifestworks,mwrs,configmaps", "-A", "-o", "json"]).await.unwrap();
    let rendered = app.run("render APP --cluster cluster1").await;
    assert!(rendered.contains("password: (secret)"), "{rendered}");
    for text in [stored, rendered] {
        assert!(
            !text.contains("first-password") && !text.contains(&BASE64_STANDARD.encode("first-password"))
        );
    }

    // This revision has passed its gate, which now takes longer.
    app.deploy("--canary-soak 1s", &[config_map(app.name, "3")]).await.unwrap();
    app.deploy("--canary-soak 1h", &[config_map(app.name, "3")]).await.unwrap();
    hub.merge(&source, json!({"stringData": {"password": "second-password"}})).await;
    eventually(async || has_password(canary, app.name, "second-password").await).await;
    app.until_described("waits until").await;
    // Nor does the abort of a later revision take the change past the gate.
    app.deploy("--no-wait", &[config_map(app.name, "aborted")]).await.unwrap();
    app.until_value(canary, "aborted").await;
    app.run("rollout abort APP").await;
    app.until_described("every cluster is back").await;
    app.until_described("a change to its Secrets has not reached every cluster").await;
    consistently(async || has_password(production, app.name, "first-password").await).await;
    app.deploy("--canary-soak 0s", &[config_map(app.name, "3")]).await.unwrap();
    has_password(production, app.name, "second-password").await.unwrap();

    app.run("rollout undo APP --to-revision 2").await;
    app.run("rollout status APP --timeout 3m").await;
    app.until_value(production, "2").await;
    has_password(production, app.name, "second-password").await.unwrap();

    hub.merge(&source, json!({"stringData": {"password": "awaited-password"}})).await;
    app.run("rollout status APP --timeout 3m").await;
    has_password(production, app.name, "awaited-password").await.unwrap();

    hub.delete(&source).await;
    app.until_described("the Secret rotated-source is missing").await;
    consistently(async || has_password(canary, app.name, "awaited-password").await).await;
    hub.create(SECRETS, secret("rotated-source", "third-password")).await;
    eventually(async || has_password(production, app.name, "third-password").await).await;

    let diff = app.deploy("--unset secrets --diff", &[config_map(app.name, "2")]).await.unwrap();
    assert!(diff.contains("- Secret default/rotated"), "{diff}");
    app.deploy("--secret rotated-source-", &[config_map(app.name, "2")]).await.unwrap();
    eventually(async || Rest::of(production).ensure_absent(&format!("{SECRETS}/rotated")).await).await;
    app.run("delete app APP --wait").await;
}

#[tokio::test]
async fn each_cluster_gets_its_own_value_in_a_charts_secret_or_fails_alone() {
    let sandbox = sandbox().await;
    allow_reading(sandbox, "default", "secrets").await;
    let app = App { sandbox, name: "own-password" };
    let hub = Rest::of(sandbox.hub());
    let store = async |cluster: &str| hub.create(SECRETS, secret(&format!("own-{cluster}"), cluster)).await;
    let mut chart = secret(app.name, "");
    chart["stringData"].take();
    chart["data"] = json!({"password": BASE64_STANDARD.encode("pw-{{values.password}}")});
    let flags = "--value cluster=name --value password=secret:own-{{values.cluster}}:password";
    store("cluster1").await;
    store("cluster2").await;

    let said = app.deploy(flags, &[chart.clone()]).await.unwrap_err();
    assert!(said.contains("the Secret own-cluster3 is missing"), "{said}");
    store("cluster3").await;
    for cluster in sandbox.clusters() {
        eventually(async || has_password(cluster, app.name, &format!("pw-{}", cluster.name())).await).await;
    }

    app.run("rollout pause APP").await;
    hub.merge(&format!("{SECRETS}/own-cluster2"), json!({"stringData": {"password": "changed"}})).await;
    let diff = eventually(async || {
        let diff = app.deploy("--diff", &[chart.clone()]).await.map_err(anyhow::Error::msg)?;
        ensure!(diff.contains("1 cluster would change: cluster2"), "{diff}");
        Ok(diff)
    })
    .await;
    assert!(diff.contains(r#"/data/password: "(secret)" -> "(secret)""#), "{diff}");

    let shown = config_map(app.name, "{{values.password}}");
    let said = app.deploy("", &[chart, shown]).await.unwrap_err();
    assert!(said.contains("can be used only in the data of a Secret"), "{said}");
    app.run("delete app APP").await;
}

#[tokio::test]
async fn a_password_from_the_hub_is_not_replaced_by_mistake() {
    let sandbox = sandbox().await;
    allow_reading(sandbox, "default", "secrets").await;
    let app = App { sandbox, name: "pinned" };
    Rest::of(sandbox.hub()).create(SECRETS, secret("pinned", "from-the-hub")).await;
    let chart = [secret(app.name, "generated"), config_map(app.name, "{{values.cluster}}")];
    app.deploy("-l env=staging --value cluster=name", &chart).await.unwrap();
    app.deploy("--secret pinned", &chart).await.unwrap();
    for (flags, expected) in [
        ("--secret pined", "there is no Secret pined"),
        ("--value password=secret:pinned:pasword", "has no key pasword"),
        ("--unset secrets", "would get that of the files"),
        ("--secret pinned-", "would get that of the files"),
        ("--unset values", "values cannot be unset"),
    ] {
        let said = app.deploy(flags, &chart).await.unwrap_err();
        assert!(said.contains(expected), "{said}");
    }
    let said = Cli(sandbox).run("rollout undo pinned --to-revision 1", "").await.unwrap_err();
    assert!(said.contains("does not take the Secret default/pinned from the hub"), "{said}");
    has_password(&sandbox.clusters()[2], app.name, "from-the-hub").await.unwrap();
    app.run("delete app APP").await;
}

/// The clusters of a [`Fleet`] have joined, and report no key.
#[tokio::test]
async fn an_agent_that_cannot_decrypt_a_secret_gets_no_work() {
    let sandbox = sandbox().await;
    let fleet = Fleet::new(sandbox.hub(), "no-secrets", 1).await;
    allow_reading(sandbox, "no-secrets", "secrets").await;
    let mut source = secret("source", "hunter2");
    source["metadata"]["namespace"] = json!("no-secrets");
    fleet.hub.create("/api/v1/namespaces/no-secrets/secrets", source).await;
    let files = config_map("old", "1").to_string();
    let said = Cli(sandbox)
        .run("deploy old -f - -n no-secrets --secret source --timeout 3m", &files)
        .await
        .unwrap_err();
    assert!(said.contains("which its agent cannot decrypt"), "{said}");
    let works =
        format!("/apis/work.open-cluster-management.io/v1/namespaces/{}/manifestworks", fleet.cluster(1));
    assert_eq!(fleet.hub.list(&works).await.unwrap(), [] as [Value; 0]);
}
