//! The main job: from one command to running pods, and back to nothing.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_sandbox::{Options, ProcessGroup, Sandbox};

use crate::support::{BINARY, Cli, Rest, config_map, deployment, eventually, sandbox};

/// A placement of the clusters that have the label `name`, and a rollout of `manifests` over it.
pub(crate) fn application(name: &str, manifests: &[Value]) -> String {
    let selector = json!({"labelSelector": {"matchLabels": {name: "yes"}}});
    let placement = json!({
        "apiVersion": "cluster.open-cluster-management.io/v1beta1", "kind": "Placement", "metadata": {"name": name},
        "spec": {"predicates": [{"requiredClusterSelector": selector}]},
    });
    let replica_set = json!({
        "apiVersion": "work.open-cluster-management.io/v1alpha1", "kind": "ManifestWorkReplicaSet",
        "metadata": {"name": name},
        "spec": {"placementRefs": [{"name": name}], "manifestWorkTemplate": {"workload": {"manifests": manifests}}},
    });
    json!({"apiVersion": "v1", "kind": "List", "items": [placement, replica_set]}).to_string()
}

pub(crate) async fn label(sandbox: &Sandbox, cluster: &str, label: &str) {
    sandbox.hub().kubectl(["label", "managedcluster", cluster, label]).await.unwrap();
}

/// Waits until each cluster has these of the application's objects, as `deployments=<image>` or `configmaps=<value>`,
/// with an AppliedManifestWork only where it has any.
async fn clusters_hold(sandbox: &Sandbox, name: &str, expected: [&str; 3]) {
    for (cluster, expected) in sandbox.clusters().iter().map(Rest::of).zip(expected) {
        eventually(async || {
            let mut found = Vec::new();
            for (api, plural, field) in [
                ("/apis/apps/v1", "deployments", "/spec/template/spec/containers/0/image"),
                ("/api/v1", "configmaps", "/data/value"),
            ] {
                let path = format!("{api}/namespaces/default/{plural}?fieldSelector=metadata.name%3D{name}");
                let objects = cluster.list(&path).await?;
                found.extend(
                    objects
                        .iter()
                        .filter_map(|object| Some(format!("{plural}={}", object.pointer(field)?.as_str()?))),
                );
            }
            ensure!(found.join(" ") == expected, "{name}: found {found:?}, not {expected:?}");
            let applied_works =
                cluster.list("/apis/work.open-cluster-management.io/v1/appliedmanifestworks").await?;
            let is_ours = |applied_work: &&Value| {
                applied_work["spec"]["manifestWorkName"].as_str().unwrap().starts_with(name)
            };
            ensure!(
                applied_works.iter().filter(is_ours).count() == usize::from(!expected.is_empty()),
                "{applied_works:?}"
            );
            Ok(())
        })
        .await;
    }
}

/// `tool` runs `apply` or `delete` on a file's text.
async fn lives_and_leaves_nothing(name: &str, tool: impl AsyncFn(&str, &str)) {
    let sandbox = sandbox().await;
    let status = format!("rollout status {name} --timeout 3m");
    label(sandbox, "cluster1", &format!("{name}=yes")).await;
    label(sandbox, "cluster2", &format!("{name}=yes")).await;

    tool("apply", &application(name, &[deployment(name, "app:1"), config_map(name, "1")])).await;
    assert!(Cli(sandbox).ok(&status).await.contains("2 of 2 clusters healthy"));
    let first = "deployments=app:1 configmaps=1";
    clusters_hold(sandbox, name, [first, first, ""]).await;

    let file = application(name, &[deployment(name, "app:2")]);
    let second = "deployments=app:2";
    tool("apply", &file).await;
    Cli(sandbox).ok(&status).await;
    let path = format!("/apis/apps/v1/namespaces/default/deployments/{name}");
    let live = Rest::of(&sandbox.clusters()[0]).get(&path).await.unwrap();
    assert_eq!(
        (&live["status"]["observedGeneration"], &live["status"]["updatedReplicas"]),
        (&json!(2), &json!(1))
    );
    clusters_hold(sandbox, name, [second, second, ""]).await;

    label(sandbox, "cluster1", &format!("{name}-")).await;
    label(sandbox, "cluster3", &format!("{name}=yes")).await;
    clusters_hold(sandbox, name, ["", second, second]).await;

    tool("delete", &file).await;
    clusters_hold(sandbox, name, ["", "", ""]).await;
    eventually(async || {
        let kinds = "placements,placementdecisions,manifestworkreplicasets,manifestworks";
        let left = sandbox.hub().kubectl(["get", kinds, "--all-namespaces", "-o", "name"]).await?;
        ensure!(!left.contains(&format!("/{name}")), "{left}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn an_application_applied_through_the_gateway_converges() {
    lives_and_leaves_nothing("by-grpc", async |verb, file| {
        Cli(sandbox().await).run(&format!("{verb} -f -"), file).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn an_application_applied_with_kubectl_converges() {
    lives_and_leaves_nothing("by-kubectl", async |verb, file| {
        sandbox().await.hub().kubectl_with_input([verb, "-f", "-"], file).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_broken_version_stops_at_the_canary_and_says_why() {
    let sandbox = sandbox().await;
    let good = include_str!("../examples/canary.yaml");
    let cli = Cli(sandbox);
    let status = "rollout status shop --timeout 3m";
    // The example's deadline is meant for a machine that does nothing else.
    cli.run("apply -f -", &good.replace("30s", "3m")).await.unwrap();
    assert!(cli.ok(status).await.contains("3 of 3 clusters healthy"));

    cli.run("apply -f -", &good.replace("nginx:1.29", "nginx:broken")).await.unwrap();
    let complaint = cli.run(status, "").await.unwrap_err();
    assert!(
        complaint.contains("mandatory decision group has failed: cluster3: Deployment default/shop"),
        "{complaint}"
    );
    let old = "deployments=nginx:1.29";
    clusters_hold(sandbox, "shop", [old, old, "deployments=nginx:broken"]).await;

    cli.run("apply -f -", &good.replace("30s", "3m")).await.unwrap();
    cli.ok(status).await;
}

#[tokio::test]
async fn a_plain_work_is_applied_read_and_deleted() {
    let sandbox = sandbox().await;
    let cli = Cli(sandbox);
    let path = "/api/v1/namespaces/default/configmaps/settings";
    let cluster = Rest::of(&sandbox.clusters()[2]);
    assert!(cli.ok("apply -f examples/work.yaml").await.starts_with("work cluster3/settings created"));
    eventually(async || {
        let table = cli.ok("get work settings -n cluster3").await;
        ensure!(table.split_whitespace().skip(6).take(3).eq(["settings", "True", "True"]), "{table}");
        cluster.get(path).await
    })
    .await;
    let exported = cli.ok("get work settings -n cluster3 -o yaml").await;
    assert!(cli.run("apply -f -", &exported).await.unwrap().contains("unchanged"));
    cli.ok("delete work settings -n cluster3").await;
    eventually(async || cluster.ensure_absent(path).await).await;
}

/// How many applies of replica sets the hub has accepted: dry runs, and writes.
async fn applies(sandbox: &Sandbox) -> [usize; 2] {
    let metrics = sandbox.hub().kubectl(["get", "--raw", "/metrics"]).await.unwrap();
    ["All", ""].map(|dry_run| {
        let labels = [
            "apiserver_request_total{code=\"20",
            r#"resource="manifestworkreplicasets""#,
            r#"subresource="""#,
            r#"verb="APPLY""#,
            &format!("dry_run=\"{dry_run}\""),
        ];
        let series = metrics.lines().filter(|line| labels.iter().all(|label| line.contains(label)));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    })
}

#[tokio::test]
async fn a_deploy_sends_its_manifests_once_as_a_dry_run_and_once_to_be_stored() {
    // Other tests' requests would be counted on a shared hub.
    let sandbox = &Sandbox::start(&Options { clusters: 0, ..Options::new(BINARY) }, |_| {}).await.unwrap();
    // As in many charts. The API server drops it.
    let mut sparse = config_map("counted", "3");
    sparse["metadata"]["annotations"] = Value::Null;
    for (flags, manifest, says, total) in [
        ("--dry-run", config_map("counted", "1"), "created", [1, 0]),
        ("--no-wait", config_map("counted", "1"), "created", [2, 1]),
        ("--no-wait", config_map("counted", "2"), "updated", [3, 2]),
        ("--no-wait", config_map("counted", "2"), "unchanged", [4, 3]),
        ("--no-wait", sparse, "updated", [5, 4]),
    ] {
        let said =
            Cli(sandbox).run(&format!("deploy counted -f - {flags}"), &manifest.to_string()).await.unwrap();
        assert!(said.contains(says), "{said}");
        assert_eq!(applies(sandbox).await, total, "{said}");
    }
}

#[tokio::test]
async fn the_demo_deploys_and_exits() {
    let process_group = ProcessGroup::new().unwrap();
    let mut demo = tokio::process::Command::new(BINARY);
    let output = demo
        .args(["demo", "--exit"])
        .current_dir(process_group.scratch())
        .kill_on_drop(true)
        .output()
        .await
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    for expected in [
        "cluster1 is healthy",
        "cluster2 is healthy",
        "The trace: http://127.0.0.1:",
        "aborted because",
        "The failure and the way back, in one trace: http://127.0.0.1:",
        "get works",
    ] {
        assert!(printed.contains(expected), "{printed}");
    }
}
