//! Who gets a bundle's objects, and in which form.

use anyhow::ensure;
use serde_json::{Value, json};

use super::{App, secret};
use crate::support::{Cli, Fleet, Rest, condition, config_map, eventually, sandbox};

const WORK_API: &str = "/apis/work.open-cluster-management.io";

/// The clusters of a [`Fleet`] have joined, and report no key.
#[tokio::test]
async fn an_agent_that_knows_no_bundles_gets_inline_manifests_or_keeps_what_it_runs() {
    let sandbox = sandbox().await;
    let fleet = Fleet::new(sandbox.hub(), "no-bundles", 1).await;
    let deploy = async |object: Value| {
        let files = format!("{}\n{object}", secret("old", "hunter2"));
        Cli(sandbox).run("deploy old -f - -n no-bundles --no-wait", &files).await.unwrap();
    };
    let works = format!("{WORK_API}/v1/namespaces/{}/manifestworks", fleet.cluster(1));
    let spec = async || {
        let work = fleet.hub.list(&works).await?.pop();
        anyhow::Ok(work.ok_or_else(|| anyhow::anyhow!("there is no work"))?["spec"].take())
    };

    deploy(config_map("old", "1")).await;
    let inline = eventually(spec).await;
    let kinds: Vec<_> = inline["workload"]["manifests"]
        .as_array()
        .unwrap()
        .iter()
        .map(|manifest| &manifest["kind"])
        .collect();
    assert_eq!((kinds.len(), &inline["bundle"]), (2, &Value::Null), "{kinds:?}");

    let mut hook = config_map("old", "2");
    hook["metadata"]["annotations"] = json!({"helm.sh/hook": "pre-upgrade"});
    for (object, expected) in [(config_map("old", &"x".repeat(600_000)), "is too large"), (hook, "has hooks")]
    {
        deploy(object).await;
        eventually(async || {
            let described = Cli(sandbox).ok("describe app old -n no-bundles").await;
            ensure!(described.contains(expected), "{described}");
            Ok(())
        })
        .await;
        assert_eq!(spec().await.unwrap(), inline);
    }
}

#[tokio::test]
async fn a_bundle_serves_only_its_own_hub_namespace_and_the_agents_that_have_its_key() {
    let sandbox = sandbox().await;
    let hub = Rest::of(sandbox.hub());
    let app = App { sandbox, name: "private" };
    app.deploy("-l env=staging", &app.with_secret("1")).await.unwrap();

    let fleet = Fleet::new(sandbox.hub(), "borrower", 1).await;
    let replica_sets = format!("{WORK_API}/v1alpha1/namespaces/borrower/manifestworkreplicasets");
    let mut copy = app.replica_set().await;
    copy["metadata"] = json!({"name": "copy"});
    copy["spec"]["placementRefs"] = json!([{"name": "all"}]);
    hub.create(&replica_sets, copy).await;
    eventually(async || {
        let copy = hub.get(&format!("{replica_sets}/copy")).await?;
        ensure!(condition(&copy, "PlacementRolledOut").contains("is missing"), "{}", copy["status"]);
        Ok(())
    })
    .await;
    let works = |cluster: &str| format!("{WORK_API}/v1/namespaces/{cluster}/manifestworks");
    assert_eq!(hub.list(&works(&fleet.cluster(1))).await.unwrap(), [] as [Value; 0]);

    // cluster3's work, with its sealed key, on cluster1.
    let selector = format!("?labelSelector=windrose.dev/bundle%3D{}", app.bundle().await);
    let mut work = hub.list(&(works("cluster3") + &selector)).await.unwrap().remove(0);
    work["metadata"] = json!({"name": "borrowed"});
    hub.create(&works("cluster1"), work).await;
    eventually(async || {
        let log = sandbox.agents()[0].log();
        ensure!(log.lines().any(|line| line.contains("borrowed") && line.contains("cannot load")));
        Ok(())
    })
    .await;
    app.config(&sandbox.clusters()[0]).await.unwrap_err();
    hub.delete(&format!("{}/borrowed", works("cluster1"))).await;
    app.run("delete app APP").await;
}
