//! Commands say what they will remove, and refuse a loss that nobody has asked for.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_api::work::REPLICA_SET_LABEL;

use super::{assert_has, streams};
use crate::deploy::label;
use crate::support::{Cli, Fleet, Rest, config_map, deployment, eventually, sandbox};

const CORE: &str = "/api/v1/namespaces/default";
const ROLLOUTS: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets";

fn claim(name: &str) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

/// Standard error of a command that succeeds.
async fn stderr_of(args: &str, objects: &[Value]) -> String {
    let input: String = objects.iter().map(|object| format!("{object}\n")).collect();
    let said = streams(args, &input).await;
    assert!(said.succeeded, "windrose {args}: {}", said.stderr);
    said.stderr
}

#[tokio::test]
async fn a_slip_in_a_selector_or_a_label_removes_nothing_until_it_is_confirmed() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let app = [config_map("cli-slip", "1")];
    let config = format!("{CORE}/configmaps/cli-slip");
    label(sandbox, "cluster3", "cli-slip=yes").await;
    stderr_of("deploy cli-slip -f - --timeout 3m", &app).await;

    let stored = cli.ok("get placement cli-slip -o json").await;
    for (selector, expected) in [
        ("env=prdo", "off 3 of its 3 clusters (cluster1, cluster2, cluster3), and leave it on none"),
        ("cli-slip", "off 2 of its 3 clusters (cluster1, cluster2), and leave it on cluster3"),
    ] {
        let refusal = cli.run(&format!("deploy cli-slip -f - -l {selector}"), &app[0].to_string()).await;
        assert_has(
            &refusal.unwrap_err(),
            &[expected, "it deletes ConfigMap default/cli-slip", "--confirm-removal"],
        );
    }
    let narrow = "deploy cli-slip -f - -l cli-slip --confirm-removal --timeout 3m";
    let listing = [
        "app default/cli-slip leaves 2 clusters: cluster1, cluster2",
        "deleted: ConfigMap default/cli-slip",
        "remains on 1 cluster: cluster3",
    ];
    assert_has(&stderr_of(&format!("{narrow} --dry-run"), &app).await, &listing);
    let spec = |placement: String| placement.parse::<Value>().unwrap()["spec"].take();
    assert_eq!(spec(cli.ok("get placement cli-slip -o json").await), spec(stored));
    assert_has(&stderr_of(narrow, &app).await, &listing);
    eventually(async || Rest::of(&sandbox.clusters()[0]).ensure_absent(&config).await).await;

    let listing = ["rollout default/cli-slip leaves 1 cluster: cluster3", "the hub blocks this on 1 cluster"];
    assert_has(&stderr_of("cluster taint cluster3 cli-slip:NoSelect --dry-run", &[]).await, &listing[..1]);
    assert_has(&stderr_of("cluster label cluster3 cli-slip-", &[]).await, &listing);
    eventually(async || {
        let row = cli.ok("get app cli-slip").await;
        ensure!(row.contains("RemovalBlocked"), "{row}");
        Ok(())
    })
    .await;
    assert_has(&cli.ok("describe app cli-slip").await, &["cluster3 Kept"]);
    let last = Rest::of(&sandbox.clusters()[2]);
    assert_has(&stderr_of("rollout confirm cli-slip --dry-run", &[]).await, &listing[..1]);
    last.get(&config).await.unwrap();
    cli.ok("rollout confirm cli-slip").await;
    eventually(async || last.ensure_absent(&config).await).await;

    Rest::of(sandbox.hub())
        .delete("/apis/cluster.open-cluster-management.io/v1beta1/namespaces/default/placements/cli-slip")
        .await;
    let refusal = cli.run("deploy cli-slip -f -", &app[0].to_string()).await.unwrap_err();
    assert_has(&refusal, &["the placement cli-slip has been deleted", "--selector"]);

    let namesake = crate::deploy::application("cli-slip", &app);
    assert_has(&cli.run("apply -f -", &namesake).await.unwrap_err(), &["belongs to the app cli-slip"]);
    cli.ok("delete app cli-slip").await;
}

#[tokio::test]
async fn data_stays_unless_a_flag_says_otherwise() {
    let sandbox = sandbox().await;
    let cluster = Rest::of(&sandbox.clusters()[2]);
    let is_there = async |path: &str| {
        let object = cluster.get(&format!("{CORE}/{path}")).await;
        object.is_ok_and(|object| object["metadata"]["deletionTimestamp"].is_null())
    };
    for (app, flag, listing, expected) in [
        ("cli-plain", "", "kept (holds data): PersistentVolumeClaim default/cli-plain", [false, true]),
        ("cli-keep", " --keep-workloads", "kept (orphaned): ConfigMap default/cli-keep, Pers", [true, true]),
        ("cli-lose", " --allow-data-loss", "deleted (with all data): PersistentVolumeClaim", [false, false]),
    ] {
        let deploy = format!("deploy {app} -f - -l env=staging --timeout 3m");
        let dropped = format!("{app}-dropped");
        let objects = [config_map(app, "1"), claim(app), claim(&dropped)];
        stderr_of(&deploy, &objects).await;
        let loses_data = flag.contains("data-loss");
        let said = stderr_of(&format!("{deploy}{}", if loses_data { flag } else { "" }), &objects[..2]).await;
        let fate = if loses_data { "deleted (with all data)" } else { "kept (holds data)" };
        assert_has(&said, &[&format!("{fate}: PersistentVolumeClaim default/{dropped}")]);

        assert_has(&stderr_of(&format!("delete app {app} --dry-run{flag}"), &[]).await, &[listing]);
        let rollout = Rest::of(sandbox.hub()).get(&format!("{ROLLOUTS}/{app}")).await.unwrap();
        assert!(rollout["metadata"]["annotations"]["windrose.dev/on-delete"].is_null());
        assert_has(&stderr_of(&format!("delete app {app} --wait{flag}"), &[]).await, &[listing]);
        // The agent has finished, so one look is enough.
        let claims = "persistentvolumeclaims";
        let found =
            [is_there(&format!("configmaps/{app}")).await, is_there(&format!("{claims}/{app}")).await];
        assert_eq!(found, expected, "{app}");
        assert_eq!(is_there(&format!("{claims}/{dropped}")).await, !loses_data, "{app}");
    }
}

#[tokio::test]
async fn a_deploy_lists_what_clusters_still_have_of_the_last_good_version() {
    let deploy = "deploy cli-behind -f - -l env=staging";
    stderr_of(&format!("{deploy} --timeout 3m"), &[config_map("cli-behind-1", "1")]).await;
    stderr_of("rollout pause cli-behind", &[]).await;
    stderr_of(&format!("{deploy} --no-wait"), &[config_map("cli-behind-2", "1")]).await;
    let said = stderr_of(&format!("{deploy} --dry-run"), &[config_map("cli-behind-3", "1")]).await;
    assert_has(&said, &["deleted: ConfigMap default/cli-behind-2, ConfigMap default/cli-behind-1"]);
    stderr_of("delete app cli-behind", &[]).await;
}

#[tokio::test]
async fn a_deploy_or_an_abort_says_what_it_has_done() {
    let cli = Cli(sandbox().await);
    let deploy = "deploy cli-said -f - --timeout 3m";
    let app = [config_map("cli-said", "1")];
    let misspelt = format!("{deploy} -l env=staging --strategy progressive --canary env=stagign");
    let said = cli.run(&misspelt, &app[0].to_string()).await.unwrap_err();
    assert_has(&said, &["it is stored, but blocked", "has no cluster"]);
    stderr_of(&format!("{deploy} --canary env=staging --canary-soak 0s"), &app).await;

    cli.run(deploy, &format!("{}\n{}", app[0], deployment("cli-said", "web:broken"))).await.unwrap_err();
    let listing = ["on 1 cluster: cluster3", "deleted: Deployment default/cli-said"];
    assert_has(&stderr_of("rollout abort cli-said --dry-run", &[]).await, &listing);

    let said = cli.run(&format!("{deploy} -l env=none --confirm-removal"), &app[0].to_string()).await;
    assert_has(&said.unwrap(), &["is being removed from all its clusters"]);
    cli.ok("delete app cli-said").await;
}

#[tokio::test]
async fn works_that_have_lost_their_rollout_are_shown_and_not_said_to_be_deleted() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let fleet = Fleet::new(sandbox.hub(), "cli-lost", 1).await;
    let config = config_map("a", "1");
    let work = json!({
        "apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork",
        "metadata": {"name": "shop-restored", "labels": {REPLICA_SET_LABEL: "cli-lost.shop"}},
        "spec": {"workload": {"manifests": [config]}},
    });
    fleet
        .hub
        .create("/apis/work.open-cluster-management.io/v1/namespaces/cli-lost-1/manifestworks", work)
        .await;
    let is_shown = async |expected: bool| {
        let status = cli.ok("status -n cli-lost").await;
        ensure!(status.contains("its rollout is not on the hub") == expected, "{status}");
        Ok(())
    };
    eventually(async || is_shown(true).await).await;
    let refusal = cli.run("delete app shop -n cli-lost", "").await.unwrap_err();
    assert_has(&refusal, &["still runs on clusters such as cli-lost-1"]);
    stderr_of("deploy shop -f - -n cli-lost --no-wait", &[config]).await;
    eventually(async || is_shown(false).await).await;
    cli.ok("delete app shop -n cli-lost").await;
}

#[tokio::test]
async fn data_is_not_left_to_an_agent_that_does_not_say_that_it_keeps_it() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let fleet = Fleet::new(sandbox.hub(), "cli-old", 1).await;
    let deploy = "deploy old -f - -n cli-old --no-wait";
    let objects = [config_map("a", "1"), claim("data")];
    stderr_of(deploy, &objects).await;
    let expected =
        "would delete PersistentVolumeClaim cli-old/data, with all the data inside, from cli-old-1";
    eventually(async || {
        let said = cli.run("delete app old -n cli-old --dry-run", "").await;
        ensure!(said.as_ref().is_err_and(|refusal| refusal.contains(expected)), "{said:?}");
        Ok(())
    })
    .await;
    assert_has(&cli.run("delete app old -n cli-old", "").await.unwrap_err(), &[expected, "--keep-workloads"]);
    assert_has(
        &cli.run(deploy, &objects[0].to_string()).await.unwrap_err(),
        &[expected, "--allow-data-loss"],
    );
    let taint = format!("cluster taint {} a:NoSelect --dry-run", fleet.cluster(1));
    assert_has(&stderr_of(&taint, &[]).await, &["an agent that does not keep data deletes all of these"]);

    stderr_of(&format!("{deploy} --allow-data-loss"), &objects[..1]).await;
    cli.ok("delete app old -n cli-old").await;
}
