//! `windrose deploy`.

use anyhow::ensure;
use serde_json::{Value, json};

use super::{assert_has, streams};
use crate::support::{Cli, Fleet, Rest, config_map, deployment, eventually, sandbox};

fn stream(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("{object}\n")).collect()
}

#[tokio::test]
async fn an_app_is_followed_by_group_and_a_broken_version_stops_at_the_canary() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let production = Rest::of(&sandbox.clusters()[0]);
    let path = "/apis/apps/v1/namespaces/default/deployments/cli-web";
    let version = |image| stream(&[deployment("cli-web", image)]);
    let deploy = "deploy cli-web -f - --timeout 3m";
    let progressive =
        format!("{deploy} --strategy per-group --canary env=staging --canary-soak 1s --group live:env=prod");

    let said = cli.run(&format!("{progressive} --dry-run"), &version("web:1")).await.unwrap();
    assert_eq!(said, "app default/cli-web created: 1 object (dry run)\n");
    assert_has(&cli.run("get placement cli-web", "").await.unwrap_err(), &["NotFound", "hint: "]);

    let said = cli.run(&progressive, &version("web:1")).await.unwrap();
    assert_has(&said, &["canary: 1/1 healthy", "live: 2/2 healthy", "is complete on 3 clusters"]);
    assert!(!said.contains('\u{1b}'));
    assert_has(&cli.run(deploy, &version("web:1")).await.unwrap(), &["app default/cli-web unchanged"]);

    // The canary is kept without being given again, also beside other flags of the strategy.
    let mut broken = deployment("cli-web", "web:broken");
    broken["spec"]["progressDeadlineSeconds"] = json!(1);
    let said = cli
        .run(&format!("{deploy} --strategy per-group --max-failures 1"), &broken.to_string())
        .await
        .unwrap_err();
    assert_has(&said, &["it has failed", "cluster3", "windrose describe app cli-web"]);
    assert_eq!(
        production.get(path).await.unwrap()["spec"]["template"]["spec"]["containers"][0]["image"],
        "web:1"
    );
    assert_has(&cli.ok("describe app cli-web").await, &["cluster3 Failed Deployment default/cli-web"]);

    // Helm leaves keys with no value. An undo must bring back the very same revision.
    let mut sparse = deployment("cli-web", "web:2");
    sparse["metadata"]["annotations"] = Value::Null;
    let template = async || {
        let app: Value = cli.ok("get app cli-web -o json").await.parse().unwrap();
        app["spec"]["manifestWorkTemplate"].clone()
    };
    cli.run(&format!("{deploy} --strategy all"), &sparse.to_string()).await.unwrap();
    let before = template().await;
    cli.run(deploy, &version("web:1")).await.unwrap();
    cli.ok("rollout undo app/cli-web").await;
    assert_eq!(template().await, before);

    assert_eq!(cli.ok("delete app cli-web").await, "app default/cli-web deleted\n");
    eventually(async || production.ensure_absent(path).await).await;
    cli.run("get placement cli-web", "").await.unwrap_err();
}

#[tokio::test]
async fn a_cluster_that_goes_silent_keeps_its_app_unless_a_failover_is_asked_for() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let fleet = Fleet::new(sandbox.hub(), "cli-silent", 2).await;
    let app = config_map("a", "1").to_string();
    for args in
        ["stays --failover-after 1s", "stays --unset failover-after", "moves --failover-after 1s", "moves"]
    {
        cli.run(&format!("deploy {args} -f - -n cli-silent --no-wait"), &app).await.unwrap();
    }
    let has_works = async |cluster: usize, expected: &[&str]| {
        let works = cli.ok(&format!("get works -n {} -o name", fleet.cluster(cluster))).await;
        ensure!(
            works.lines().map(|line| &line["work/".len()..][..5]).eq(expected.iter().copied()),
            "{works}"
        );
        anyhow::Ok(())
    };
    for cluster in [1, 2] {
        eventually(async || has_works(cluster, &["moves", "stays"]).await).await;
    }
    for (cluster, status) in [(1, "Unknown"), (2, "False")] {
        let path =
            format!("/apis/cluster.open-cluster-management.io/v1/managedclusters/{}", fleet.cluster(cluster));
        let condition = json!({"type": "ManagedClusterConditionAvailable", "status": status, "reason": "Test",
                               "message": "", "lastTransitionTime": jiff::Timestamp::UNIX_EPOCH});
        let mut joined = condition.clone();
        joined["type"] = "ManagedClusterJoined".into();
        joined["status"] = "True".into();
        fleet
            .hub
            .merge(&format!("{path}/status"), json!({"status": {"conditions": [joined, condition]}}))
            .await;
        if cluster == 2 {
            // The last copy goes only once that is confirmed.
            eventually(async || {
                cli.run("rollout confirm moves -n cli-silent", "").await.map_err(anyhow::Error::msg)
            })
            .await;
        }
        eventually(async || has_works(cluster, &["stays"]).await).await;
    }
    assert_has(&cli.ok("explain placement stays -n cli-silent").await, &["Selected: 2"]);

    for (args, expected) in [
        ("all", "the placement all exists, and is no part of an app"),
        ("nowhere -l number=3", "no cluster is selected; `windrose explain placement nowhere"),
        ("typo -l number:3", "selector: "),
    ] {
        let said =
            cli.run(&format!("deploy {args} -f - -n cli-silent --timeout 3m"), &app).await.unwrap_err();
        assert_has(&said, &[expected]);
    }
    cli.ok("delete app stays moves nowhere -n cli-silent").await;
}

#[tokio::test]
async fn deploy_says_what_it_waits_for_and_a_stuck_deletion_shows() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let cluster = Rest::of(&sandbox.clusters()[2]);
    let mut web = deployment("cli-stuck", "web:1");
    web["metadata"]["finalizers"] = json!(["example.com/hold"]);
    web["spec"]["paused"] = json!(true);
    let names = async |cause: &str| {
        eventually(async || {
            let said = cli.run("deploy cli-stuck -f - -l env=staging --timeout 2s", &web.to_string()).await;
            ensure!(said.as_ref().is_err_and(|said| said.contains(cause)), "{said:?}");
            Ok(())
        })
        .await;
    };
    names("goes on: cluster3 is under way: Deployment default/cli-stuck: it is paused").await;
    cli.ok("delete app cli-stuck").await;
    names("cluster3 is removing its work: Deployment default/cli-stuck waits for its finalizers").await;

    cli.ok("delete app cli-stuck").await;
    let path = "/apis/apps/v1/namespaces/default/deployments/cli-stuck";
    cluster.merge(path, json!({"metadata": {"finalizers": null}})).await;
}

#[tokio::test]
async fn the_outcome_tells_complete_waiting_overtaken_and_failed_apart() {
    let sandbox = sandbox().await;
    let hub = Rest::of(sandbox.hub());
    let rollout =
        "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets/cli-ends";
    let outcome = async |flags: &str, object: &Value| {
        let said = streams(&format!("deploy cli-ends -f - -o json {flags}"), &object.to_string()).await;
        let report: Value = said.stdout.parse().unwrap();
        assert_eq!(
            said.succeeded,
            ["complete", "stored"].contains(&report["outcome"].as_str().unwrap()),
            "{report}"
        );
        report
    };
    let long_timeout = "--timeout 3m";
    let config = |value| config_map("cli-ends", value);
    let progressive = format!("{long_timeout} --strategy progressive --canary env=staging --canary-soak 0s");
    assert_eq!(outcome(&progressive, &config("1")).await["outcome"], "complete");
    assert_eq!(outcome("-l env:prod", &config("1")).await["outcome"], "error");

    let mut references = hub.get(rollout).await.unwrap()["spec"]["placementRefs"].take();
    assert_eq!(references[0]["rolloutStrategy"]["progressive"]["progressDeadline"], "600s");
    references[0]["rolloutStrategy"]["gates"] =
        json!([{"name": "ok", "after": {"groupName": "canary"}, "approval": true}]);
    hub.merge(rollout, json!({"spec": {"placementRefs": references}})).await;
    let overtake = async {
        eventually(async || {
            ensure!(hub.get(rollout).await?["status"]["gates"][0]["awaitsApproval"] == true);
            Ok(())
        })
        .await;
        eventually(async || {
            let report = outcome("--timeout 1s", &config("3")).await;
            ensure!(report["outcome"] == "waiting", "{report}");
            Ok(())
        })
        .await;
    };
    let second = config("2");
    assert_eq!(tokio::join!(outcome(long_timeout, &second), overtake).0["outcome"], "overtaken");
    references[0]["rolloutStrategy"]["gates"] = json!([]);
    hub.merge(rollout, json!({"spec": {"placementRefs": references}})).await;

    // Only cluster1 lacks the namespace.
    for cluster in &sandbox.clusters()[1..] {
        Rest::of(cluster).create("/api/v1/namespaces", json!({"metadata": {"name": "cli-ends"}})).await;
    }
    let mut partial = config("4");
    partial["metadata"]["namespace"] = "cli-ends".into();
    assert_eq!(outcome(long_timeout, &partial).await["outcome"], "failed");
    let report = outcome(&format!("{long_timeout} --max-failures 1"), &partial).await;
    assert_eq!(
        (&report["outcome"], &report["clusters"]["failed"]),
        (&json!("complete"), &json!(1)),
        "{report}"
    );
    Cli(sandbox).ok("delete app cli-ends").await;
}
