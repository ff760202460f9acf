//! Per-cluster values, replica splitting and the preview.

use anyhow::ensure;
use serde_json::{Value, json};

use super::{fleet, progressive};
use crate::support::{Cli, Fleet, HEALTHY, Rollout, config_map, deployment, eventually, sandbox};

async fn label(fleet: &Fleet, number: usize, tier: &str) {
    let path =
        format!("/apis/cluster.open-cluster-management.io/v1/managedclusters/{}", fleet.cluster(number));
    fleet.hub.merge(&path, json!({"metadata": {"labels": {"tier": tier}}})).await;
}

fn replica_set(fleet: &Fleet, manifests: &[Value], mut spec: Value) -> Value {
    spec["manifestWorkTemplate"] = json!({"workload": {"manifests": manifests}});
    json!({"apiVersion": "work.open-cluster-management.io/v1alpha1", "kind": "ManifestWorkReplicaSet",
           "metadata": {"name": "app", "namespace": fleet.name, "labels": {"fleet": fleet.name}}, "spec": spec})
}

#[tokio::test]
async fn a_missing_value_fails_its_cluster_alone_and_a_changed_one_follows_the_strategy() {
    let fleet = fleet("values", 3).await;
    let cli = Cli(sandbox().await);
    let rollout = fleet.roll_out("app", json!([{"name": "none"}])).await;
    label(&fleet, 2, "a").await;
    label(&fleet, 3, "a").await;
    let spec = json!({
        "placementRefs": progressive("all", json!({})),
        "clusterValues": [{"name": "tier", "from": "Label", "key": "tier"}],
        "overrides": [{"clusterSelector": {"names": ["values-3"]},
                       "jsonPatch": [{"op": "replace", "path": "/data/value", "value": "{{values.tier}}3"}]}],
    });
    let file = replica_set(&fleet, &[config_map("app", "{{values.tier}}")], spec).to_string();
    let typo = cli.run("apply -f -", &file.replace("tier}}3", "teir}}3")).await.unwrap_err();
    assert!(typo.contains("spec.clusterValues: {{values.teir}} is used"), "{typo}");
    cli.run("apply -f -", &file).await.unwrap();
    for (number, spread) in [(2, "2:va"), (3, "2:va 3:va3")] {
        rollout.reaches(spread).await;
        rollout.report(number, HEALTHY).await;
    }
    let cause = "the value tier needs the label tier";
    rollout.until_rolled_out_contains(&format!("False Failed: values-1 can get no work: {cause}")).await;
    assert!(cli.run("render app -n values --cluster values-1", "").await.unwrap_err().contains(cause));
    assert!(cli.ok("render app -n values --cluster values-3").await.contains("value: a3"));
    assert!(cli.run("render app -n values --cluster cluster1", "").await.unwrap_err().contains("no cluster"));

    label(&fleet, 1, "b").await;
    rollout.reaches("1:vb 2:va 3:va3").await;
    label(&fleet, 2, "b").await;
    label(&fleet, 3, "b").await;
    for (number, spread) in [(1, "1:vb 2:va 3:va3"), (2, "1:vb 2:vb 3:va3"), (3, "1:vb 2:vb 3:vb3")] {
        rollout.reaches(spread).await;
        rollout.report(number, HEALTHY).await;
    }
    rollout.until_rolled_out_contains("True Complete").await;
}

async fn runs(rollout: &Rollout, expected: &[i64]) {
    eventually(async || {
        let works = rollout.works().await?;
        let found = Vec::from_iter(
            works.iter().map(|work| &work["spec"]["workload"]["manifests"][0]["spec"]["replicas"]),
        );
        ensure!(found.iter().copied().eq(expected), "{found:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn replicas_are_split_by_capacity_and_keep_their_sum() {
    let fleet = fleet("split", 3).await;
    for (number, cpu) in [(1, "2"), (2, "3000m"), (3, "5")] {
        let path =
            format!("/apis/cluster.open-cluster-management.io/v1/managedclusters/split-{number}/status");
        fleet.hub.merge(&path, json!({"status": {"allocatable": {"cpu": cpu}}})).await;
    }
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    let split =
        json!({"replicaSplit": {"total": 10, "target": {"kind": "Deployment"}, "byAllocatable": "cpu"}});
    fleet.hub.merge(&rollout.path, replica_set(&fleet, &[deployment("app", "app:1")], split)).await;
    runs(&rollout, &[2, 3, 5]).await;
    fleet.leave(3).await;
    runs(&rollout, &[4, 6]).await;
}

#[tokio::test]
async fn a_diff_groups_the_clusters_masks_secrets_and_writes_nothing() {
    let fleet = fleet("diff", 4).await;
    let cli = Cli(sandbox().await);
    let file = |without: &str, version: &str| {
        let test = json!({"matchExpressions": [{"key": "number", "operator": "NotIn", "values": [without]}]});
        let placement = json!({"apiVersion": "cluster.open-cluster-management.io/v1beta1", "kind": "Placement",
            "metadata": {"name": "most"},
            "spec": {"predicates": [{"requiredClusterSelector": {"labelSelector": test}}]}});
        let secret = json!({"apiVersion": "v1", "kind": "Secret",
            "metadata": {"name": "key", "namespace": "default"},
                            "stringData": {"word": format!("hunter{version}")}});
        let strategy = json!({"type": "Progressive",
                              "progressive": {"maxConcurrency": if version == "1" { 3 } else { 2 }}});
        let spec = json!({"placementRefs": [{"name": "most", "rolloutStrategy": strategy}]});
        format!("{placement}\n---\n{}", replica_set(&fleet, &[config_map("app", version), secret], spec))
    };
    let fresh = cli.run("diff -n diff -f -", &file("4", "1")).await.unwrap();
    assert!(fresh.contains("3 clusters would gain it: diff-1, diff-2, diff-3"), "{fresh}");
    fleet.hub.ensure_absent(&fleet.placement("most")).await.unwrap();
    let rollout = fleet.roll_out("app", json!([{"name": "most"}])).await;
    cli.run("apply -n diff -f -", &file("4", "1")).await.unwrap();
    eventually(async || {
        let same = cli.run("diff -n diff -f -", &file("4", "1")).await.unwrap();
        ensure!(same.ends_with(": 3 clusters unchanged\n"), "{same}");
        Ok(())
    })
    .await;

    let generation = async || fleet.hub.get(&rollout.path).await.unwrap()["metadata"]["generation"].take();
    let before = generation().await;
    let diff = cli.run("diff -n diff -f -", &file("1", "2")).await.unwrap();
    let expected = r#"
the app's settings would change:
      /rollout/placementRefs/0/rolloutStrategy/progressive/maxConcurrency: 3 -> 2

2 clusters would change: diff-2, diff-3
  ~ ConfigMap default/app
      /data/value: "1" -> "2"
  ~ Secret default/key
      /stringData/word: "(secret)" -> "(secret)"

1 cluster would lose it: diff-1
  - ConfigMap default/app
  - Secret default/key

1 cluster would gain it: diff-4
  + ConfigMap default/app
  + Secret default/key

wave 1 of most: diff-2, diff-3
wave 2 of most: diff-4
"#;
    assert_eq!(diff.split_once('\n').unwrap().1, expected);
    assert!(!cli.ok("render app -n diff --cluster diff-2").await.contains("hunter"));
    rollout.stays_at("1:v1 2:v1 3:v1").await;
    assert_eq!(generation().await, before);
}
