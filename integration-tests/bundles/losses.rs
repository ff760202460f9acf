//! Bundles and keys that are damaged, lost or no longer needed.

use anyhow::ensure;
use serde_json::json;
use windrose_sandbox::{Options, SYSTEM_NAMESPACE, Sandbox};

use super::{App, STORAGE, secret};
use crate::support::{BINARY, Cli, Rest, allow_reading, consistently, eventually};

#[tokio::test]
async fn under_the_driver_kube() {
    let sandbox =
        Sandbox::start(&Options { clusters: 1, source: true, ..Options::new(BINARY) }, |_| {}).await.unwrap();
    a_damaged_bundle_prunes_nothing_and_a_deploy_repairs_it(&sandbox).await;
    an_agent_with_a_new_key_opens_a_paused_app(&sandbox).await;
    only_a_bundle_that_nothing_names_is_collected(&sandbox).await;
}

pub(crate) async fn a_damaged_bundle_prunes_nothing_and_a_deploy_repairs_it(sandbox: &Sandbox) {
    let app = App { sandbox, name: "damaged" };
    let hub = Rest::of(sandbox.hub());
    let cluster = &sandbox.clusters()[0];
    app.deploy("", &app.with_secret("1")).await.unwrap();
    let before = app.config(cluster).await.unwrap();
    let chunk = format!("{STORAGE}/configmaps/windrose-bundle-{}-0", app.bundle().await);
    let mut bytes = hub.get(&chunk).await.unwrap()["binaryData"]["chunk"].as_str().unwrap().to_owned();
    bytes.replace_range(100..108, "AAAAAAAA");

    hub.merge(&chunk, json!({"binaryData": {"chunk": bytes}})).await;
    // The agent and the broker keep what they have read, so only new processes meet the damage.
    if let Some(broker) = sandbox.process("broker") {
        broker.restart().await.unwrap();
    }
    sandbox.agents()[0].restart().await.unwrap();
    app.until_described("is damaged").await;
    hub.delete(&chunk).await;
    app.until_described("is missing").await;
    assert_eq!(app.config(cluster).await.unwrap(), before);

    app.deploy("--no-wait", &app.with_secret("1")).await.unwrap();
    eventually(async || {
        Cli(sandbox).run("rollout status damaged --timeout 3m", "").await.map_err(anyhow::Error::msg)
    })
    .await;
    assert_eq!(app.config(cluster).await.unwrap(), before);
    app.run("delete app APP --wait").await;
}

pub(crate) async fn an_agent_with_a_new_key_opens_a_paused_app(sandbox: &Sandbox) {
    let app = App { sandbox, name: "resealed" };
    let cluster = &sandbox.clusters()[0];
    let api = Rest::of(cluster);
    let hub = Rest::of(sandbox.hub());
    allow_reading(sandbox, "default", "secrets").await;
    hub.create("/api/v1/namespaces/default/secrets", secret("resealed", "first")).await;
    app.deploy("--secret resealed", &app.with_secret("1")).await.unwrap();
    app.run("rollout pause APP").await;
    // The hub then has the works' Secret nowhere but in the works.
    hub.delete("/api/v1/namespaces/default/secrets/resealed").await;

    let agent = &sandbox.agents()[0];
    agent.stop().await.unwrap();
    let secret = format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/secrets/hub-kubeconfig-secret");
    let lost = api.get(&secret).await.unwrap()["data"]["bundle.key"].take();
    api.merge(&secret, json!({"data": {"bundle.key": null}})).await;
    api.delete("/api/v1/namespaces/default/configmaps/resealed").await;
    agent.restart().await.unwrap();

    eventually(async || {
        let key = api.get(&secret).await?["data"]["bundle.key"].take();
        ensure!(key.is_string() && key != lost, "the agent has no new key");
        Ok(())
    })
    .await;
    app.until_value(cluster, "1").await;
    // Only the resealed key is left for this process.
    agent.stop().await.unwrap();
    api.delete("/api/v1/namespaces/default/configmaps/resealed").await;
    agent.restart().await.unwrap();
    app.until_value(cluster, "1").await;
    app.run("delete app APP --wait").await;
}

async fn only_a_bundle_that_nothing_names_is_collected(sandbox: &Sandbox) {
    let hub = Rest::of(sandbox.hub());
    let stored = async |bundle: &str| {
        let selector = format!("?labelSelector=windrose.dev/bundle-owner,windrose.dev/bundle%3D{bundle}");
        let mut count = 0;
        for resource in ["secrets", "configmaps"] {
            count += hub.list(&format!("{STORAGE}/{resource}{selector}")).await?.len();
        }
        anyhow::Ok(count)
    };
    let [kept, gone] = ["kept", "gone"].map(|name| App { sandbox, name });
    let mut bundles = Vec::new();
    for (app, version) in [(kept, "1"), (kept, "2"), (gone, "1")] {
        app.deploy("", &app.with_secret(version)).await.unwrap();
        bundles.push(app.bundle().await);
    }
    gone.run("delete app APP --wait").await;
    assert_eq!(stored(&bundles[2]).await.unwrap(), 2);
    let mut needed = crate::source::variants::deploy_with_every_kind_of_bundle(sandbox).await;
    needed.extend_from_slice(&bundles[..2]);

    let fanout = sandbox.process("fanout").unwrap();
    fanout.set_flag("--bundle-grace-period", "1s");
    fanout.stop().await.unwrap();
    fanout.restart().await.unwrap();
    eventually(async || {
        ensure!(stored(&bundles[2]).await? == 0, "the unused bundle is still stored");
        Ok(())
    })
    .await;
    consistently(async || {
        for bundle in &needed {
            ensure!(stored(bundle).await? == 2, "the needed bundle {bundle} is gone");
        }
        Ok(())
    })
    .await;
    eventually(async || Cli(sandbox).run("rollout undo kept", "").await.map_err(anyhow::Error::msg)).await;
    kept.until_value(&sandbox.clusters()[0], "1").await;
}
