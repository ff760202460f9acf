//! History, undo, pause and abort.

use anyhow::ensure;
use serde_json::{Value, json};

use super::{fleet, progressive};
use crate::support::{Cli, FAILED, HEALTHY, Rest, config_map, eventually, sandbox};

/// Like `1 current, 2 aborted`.
async fn history(name: &str, namespace: &str) -> String {
    let table = Cli(sandbox().await).ok(&format!("rollout history {name} -n {namespace}")).await;
    let rows = table.lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace().take(2)).join(" "));
    Vec::from_iter(rows).join(", ")
}

#[tokio::test]
async fn a_broken_image_reaches_the_canary_only_and_is_rolled_back_in_one_trace() {
    let sandbox = sandbox().await;
    let good = include_str!("../../examples/rollback.yaml");
    let cli = Cli(sandbox);
    let status = "rollout status checkout --timeout 3m";
    // The example's deadline is meant for a machine that does nothing else.
    cli.run("apply -f -", &good.replace("Seconds: 60", "Seconds: 600")).await.unwrap();
    cli.ok(status).await;
    eventually(async || {
        ensure!(history("checkout", "default").await == "1 current", "it has not settled");
        Ok(())
    })
    .await;

    let broken = good.replace("nginx:1.29", "nginx:broken").replace("Seconds: 60", "Seconds: 2");
    let applied = cli.run("apply -f -", &broken).await.unwrap();
    let trace = applied.trim().rsplit(' ').next().unwrap();
    let complaint = cli.run(status, "").await.unwrap_err();
    let cause =
        "aborted because a mandatory decision group has failed: cluster3: Deployment default/checkout";
    assert!(complaint.contains(cause), "{complaint}");

    // The generations show that production was never written to, and staging twice.
    for (plane, (replicas, generation)) in sandbox.clusters().iter().zip([(2, 1), (2, 1), (1, 3)]) {
        let live =
            Rest::of(plane).get("/apis/apps/v1/namespaces/default/deployments/checkout").await.unwrap();
        let container = &live["spec"]["template"]["spec"]["containers"][0];
        assert_eq!(
            json!([
                container["image"],
                container["env"][0]["value"],
                live["spec"]["replicas"],
                live["metadata"]["generation"]
            ]),
            json!(["nginx:1.29", plane.name(), replicas, generation])
        );
    }
    assert!(cli.ok("get rollout checkout -o json").await.contains("nginx:broken"), "the spec has changed");
    assert_eq!(history("checkout", "default").await, "1 current, 2 aborted");
    assert!(cli.ok("rollout history checkout").await.lines().last().unwrap().contains(trace));
    eventually(async || {
        let spans = sandbox.jaeger().trace(trace).await?.to_string();
        for (name, times) in [
            ("ApplyRollout", 1),
            ("cluster3: update ManifestWork", 2),
            ("cluster3 has failed", 1),
            ("roll back ManifestWorkReplicaSet", 1),
            ("cluster3 is healthy", 1),
        ] {
            ensure!(spans.matches(name).count() >= times, "the trace lacks {name}");
        }
        Ok(())
    })
    .await;
    cli.run("delete -f -", good).await.unwrap();
}

#[tokio::test]
async fn an_abort_holds_for_newcomers_until_the_rollout_is_resumed() {
    let fleet = fleet("abort", 2).await;
    let cli = Cli(sandbox().await);
    let mut refs = progressive("all", json!({}));
    refs[0]["rolloutStrategy"]["failureStrategy"] = "AbortAll".into();
    let rollout = fleet.roll_out("app", refs).await;
    rollout.reaches("1:v1").await;
    assert!(cli.run("rollout abort app -n abort", "").await.unwrap_err().contains("none to go back to"));
    cli.ok("rollout pause app -n abort").await;
    rollout.report(1, HEALTHY).await;
    rollout.until_rolled_out_contains("False Paused").await;
    rollout.stays_at("1:v1").await;
    cli.ok("rollout resume app -n abort").await;
    rollout.reaches("1:v1 2:v1").await;
    rollout.report(2, HEALTHY).await;
    rollout.until_rolled_out_contains("True Complete").await;

    rollout.change(2).await;
    rollout.reaches("1:v2 2:v1").await;
    rollout.report(1, HEALTHY).await;
    rollout.reaches("1:v2 2:v2").await;
    rollout.report(2, FAILED).await;
    rollout.until_rolled_out_contains("False Aborted: aborted because more clusters have failed").await;
    rollout.reaches("1:v1 2:v1").await;
    fleet.join(3).await;
    rollout.reaches("1:v1 2:v1 3:v1").await;
    for number in 1..=3 {
        rollout.report(number, HEALTHY).await;
    }
    rollout.until_rolled_out_contains("every cluster is back at revision 1").await;

    assert!(cli.ok("rollout resume app -n abort").await.contains("is tried again"));
    rollout.reaches("1:v2 2:v1 3:v1").await;
    cli.ok("rollout abort app -n abort").await;
    rollout.until_rolled_out_contains("aborted because spec.abortRevision asks for it").await;
    rollout.reaches("1:v1 2:v1 3:v1").await;
}

#[tokio::test]
async fn an_undo_skips_what_never_finished_and_the_archive_follows_the_history() {
    let fleet = fleet("undo", 1).await;
    let cli = Cli(sandbox().await);
    let apply = async |version: &str, overrides: Value| {
        let mut spec = json!({"placementRefs": [{"name": "all"}], "revisionHistoryLimit": 2,
                              "manifestWorkTemplate":
                                  {"workload": {"manifests": [config_map("app", version)]}}});
        json_patch::merge(&mut spec, &json!({"overrides": overrides}));
        let replica_set = json!({"apiVersion": "work.open-cluster-management.io/v1alpha1",
                         "kind": "ManifestWorkReplicaSet",
                         "metadata": {"name": "app", "labels": {"fleet": "undo"}}, "spec": spec});
        cli.run("apply -n undo -f -", &replica_set.to_string()).await.unwrap();
    };
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    rollout.reaches("1:v1").await;
    let patched = json!([{"mergePatch": {"data": {"value": "2x"}}}]);
    for (version, overrides, finishes) in
        [("2x", patched, true), ("3", Value::Null, false), ("4", Value::Null, true)]
    {
        apply(&version[..1], overrides).await;
        rollout.reaches(&format!("1:v{version}")).await;
        rollout.report(1, if finishes { HEALTHY } else { FAILED }).await;
        rollout.until_rolled_out_contains(if finishes { "True Complete" } else { "False Failed" }).await;
    }
    assert_eq!(history("app", "undo").await, "2 superseded, 3 unfinished, 4 current");
    assert!(cli.ok("rollout undo app -n undo").await.contains("goes back to revision 2"));
    rollout.reaches("1:v2x").await;
    // The file names no override, so the one that the undo brought back must go.
    apply("4", Value::Null).await;
    rollout.reaches("1:v4").await;
    cli.ok("rollout undo app -n undo --to-revision 3").await;
    rollout.reaches("1:v3").await;
    assert!(
        cli.run("rollout undo app -n undo --to-revision 1", "")
            .await
            .unwrap_err()
            .contains("not in the history")
    );

    let uid = fleet.hub.get(&rollout.path).await.unwrap()["metadata"]["uid"].as_str().unwrap().to_owned();
    let archive_holds = async |expected: &[&str]| {
        let path = format!("/api/v1/secrets?labelSelector=windrose.dev/replica-set-uid%3D{uid}");
        let stored = fleet.hub.list(&path).await?;
        let numbers =
            stored.iter().map(|secret| &secret["metadata"]["labels"]["windrose.dev/revision-number"]);
        ensure!(numbers.eq(expected), "{stored:?}");
        ensure!(
            stored.iter().all(|object| object["metadata"]["namespace"] != "undo"),
            "the author could change them"
        );
        Ok(())
    };
    eventually(async || archive_holds(&["5", "6", "7"]).await).await;
    fleet.hub.delete(&rollout.path).await;
    eventually(async || archive_holds(&[]).await).await;
}
