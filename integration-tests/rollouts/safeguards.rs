//! Rollout gates, dependencies and safe failover.

use anyhow::ensure;
use serde_json::{Value, json};

use super::{fleet, place_canary};
use crate::support::{Cli, Fleet, HEALTHY, config_map, eventually, sandbox};

/// The token of an account that may use these verbs on the fleet's replica sets.
async fn account(fleet: &Fleet, name: &str, verbs: &[&str]) -> String {
    let hub = sandbox().await.hub();
    let rbac = "rbac.authorization.k8s.io";
    let credentials = hub.service_account(fleet.name, name).await.unwrap();
    let version = format!("{rbac}/v1");
    let metadata = json!({"name": name, "namespace": fleet.name});
    let rule = json!({"apiGroups": ["work.open-cluster-management.io"],
                      "resources": ["manifestworkreplicasets"], "verbs": verbs});
    let role = json!({"apiVersion": version, "kind": "Role", "metadata": metadata, "rules": [rule]});
    let binding = json!({"apiVersion": version, "kind": "RoleBinding", "metadata": metadata,
                         "roleRef": {"apiGroup": rbac, "kind": "Role", "name": name},
                         "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": fleet.name}]});
    hub.apply([role, binding]).await.unwrap();
    credentials.token().to_owned()
}

#[tokio::test]
async fn gates_hold_until_the_check_is_true_and_an_approver_has_approved_this_revision() {
    let fleet = fleet("gates", 2).await;
    let sandbox = sandbox().await;
    let editor = account(&fleet, "editor", &["get", "patch"]).await;
    let approver = account(&fleet, "approver", &["get", "patch", "approve"]).await;
    place_canary(&fleet, 2, 10).await;
    let refs = |least: u32| {
        let check =
            format!("clusters.all(it, it.feedback.Number >= {least} && it.objects[0].kind == 'ConfigMap')");
        let gates = json!([{"name": "load", "wait": "1s", "check": check},
                           {"name": "sign-off", "after": {"groupName": "canary"}, "approval": true}]);
        json!([{"name": "grouped", "rolloutStrategy": {"type": "ProgressivePerGroup", "gates": gates}}])
    };
    let rollout = fleet.roll_out("app", refs(3)).await;
    rollout.reaches("2:v1").await;
    rollout.report(2, HEALTHY).await;
    rollout.until_rolled_out_contains("False Waiting: gate load.0 is shut: its check is false").await;

    let patch_as = async |user: &str, spec: Value| {
        let who = format!("--as=system:serviceaccount:gates:{user}");
        let patch = json!({"spec": spec}).to_string();
        let command = ["patch", "mwrs", "app", "-n", "gates", "--type=merge", &who, "-p", &patch];
        sandbox.hub().kubectl(command).await.map_err(|error| format!("{error:#}"))
    };
    patch_as("editor", json!({"placementRefs": refs(2)})).await.unwrap();
    rollout.until_rolled_out_contains("gate sign-off is shut: it needs approval").await;
    let revision = async || fleet.hub.get(&rollout.path).await.unwrap()["status"]["updateRevision"].take();
    let first = revision().await;
    let approval = |revision: &Value, by: &str| {
        let by = format!("system:serviceaccount:gates:{by}");
        json!({"approvals": [{"revision": revision, "gate": "sign-off", "approvedBy": by}]})
    };
    let mut reordered = refs(2);
    reordered[0]["rolloutStrategy"]["progressivePerGroup"] =
        json!({"mandatoryDecisionGroups": [{"groupIndex": 1}]});
    for (user, spec, refusal) in [
        ("editor", approval(&first, "editor"), "spec.approvals: needs approve"),
        ("editor", json!({"placementRefs": [{"name": "grouped"}]}), "changing a gate that asks for approval"),
        ("editor", json!({"placementRefs": [{"name": "grouped"}, refs(2)[0]]}), "or the way to it"),
        ("editor", json!({"placementRefs": reordered}), "or the way to it"),
        ("approver", approval(&first, "editor"), "approvedBy must be your own name"),
    ] {
        let error = patch_as(user, spec).await.unwrap_err();
        assert!(error.contains(refusal), "{error}");
    }
    let approve = async |token: &str, flags: &str| {
        Cli(sandbox).run(&format!("rollout approve app -n gates --token {token}{flags}"), "").await
    };
    assert!(approve(&editor, "").await.unwrap_err().contains("you may not approve"));
    rollout.stays_at("2:v1").await;
    approve(&approver, "").await.unwrap();
    rollout.reaches("1:v1 2:v1").await;
    let gates = fleet.hub.get(&rollout.path).await.unwrap()["status"]["gates"].take();
    assert_eq!(gates[1]["approvedBy"], "system:serviceaccount:gates:approver", "{gates}");

    rollout.change(2).await;
    rollout.reaches("1:v1 2:v2").await;
    rollout.report(2, HEALTHY).await;
    rollout.until_rolled_out_contains("gate sign-off is shut").await;
    let outdated = approve(&approver, &format!(" --revision {}", first.as_str().unwrap())).await.unwrap_err();
    assert!(outdated.contains("the rollout is at revision"), "{outdated}");
    patch_as("approver", approval(&revision().await, "approver")).await.unwrap();
    rollout.reaches("1:v2 2:v2").await;
}

#[tokio::test]
async fn a_replica_set_follows_its_dependency_cluster_by_cluster_and_a_cycle_is_refused() {
    let fleet = fleet("depends", 2).await;
    let cli = Cli(sandbox().await);
    let base = fleet.roll_out("base", json!([{"name": "all"}])).await;
    let apply = async |name: &str, dependency: &str| {
        let spec = json!({"placementRefs": [{"name": "all"}], "dependsOn": [{"name": dependency}],
                          "manifestWorkTemplate": {"workload": {"manifests": [config_map(name, "1")]}}});
        let replica_set = json!({"apiVersion": "work.open-cluster-management.io/v1alpha1",
                         "kind": "ManifestWorkReplicaSet",
                         "metadata": {"name": name}, "spec": spec});
        cli.run("apply -n depends -f -", &replica_set.to_string()).await
    };
    apply("top", "base").await.unwrap();
    let top_is = async |said: &str, clusters: &[&str]| {
        let replica_set = fleet.hub.get(&base.path.replace("/base", "/top")).await?;
        ensure!(
            crate::support::condition(&replica_set, "PlacementRolledOut").contains(said),
            "{}",
            replica_set["status"]
        );
        let group = "work.open-cluster-management.io";
        let path = format!(
            "/apis/{group}/v1/manifestworks?labelSelector={group}/manifestworkreplicaset%3Ddepends.top"
        );
        let works = fleet.hub.list(&path).await?;
        ensure!(
            works.iter().map(|work| &work["metadata"]["namespace"]).eq(clusters),
            "{} works",
            works.len()
        );
        Ok(())
    };
    eventually(async || top_is("Waiting: depends-1 waits until it runs base successfully", &[]).await).await;
    base.reaches("1:v1 2:v1").await;
    base.report(2, HEALTHY).await;
    eventually(async || top_is("Progressing", &["depends-2"]).await).await;

    let refusal = apply("base", "top").await.unwrap_err();
    assert!(refusal.contains("spec.dependsOn: has a cycle: base -> top -> base"), "{refusal}");
    fleet.hub.merge(&base.path, json!({"spec": {"dependsOn": [{"name": "top"}]}})).await;
    base.until_rolled_out_contains("Blocked: dependsOn has a cycle: base -> top -> base").await;
    fleet.hub.merge(&base.path, json!({"spec": {"dependsOn": null}})).await;
    base.report(1, HEALTHY).await;
    eventually(async || top_is("Progressing", &["depends-1", "depends-2"]).await).await;
}

#[tokio::test]
async fn an_old_copy_outlives_its_replacements_start_and_a_large_removal_needs_approval() {
    let fleet = fleet("failover", 4).await;
    let cli = Cli(sandbox().await);
    let on = |numbers: &[&str]| {
        let test = json!({"matchExpressions": [{"key": "number", "operator": "In", "values": numbers}]});
        json!({"predicates": [{"requiredClusterSelector": {"labelSelector": test}}]})
    };
    fleet.place("some", on(&["1", "2", "3"])).await;
    let select =
        async |numbers| fleet.hub.merge(&fleet.placement("some"), json!({"spec": on(numbers)})).await;
    let rollout = fleet.roll_out("app", json!([{"name": "some"}])).await;
    let failover = json!({"keepUntilReplaced": true, "maxRemovals": "50%"});
    fleet.hub.merge(&rollout.path, json!({"spec": {"failover": failover}})).await;
    rollout.reaches("1:v1 2:v1 3:v1").await;
    for number in 1..=3 {
        rollout.report(number, HEALTHY).await;
    }
    rollout.until_rolled_out_contains("True Complete").await;

    select(&["2", "3", "4"]).await;
    rollout.reaches("1:v1 2:v1 3:v1 4:v1").await;
    rollout.report(4, crate::support::FAILED).await;
    rollout.until_rolled_out_contains("False Failed").await;
    rollout.stays_at("1:v1 2:v1 3:v1 4:v1").await;
    rollout.report(4, HEALTHY).await;
    rollout.reaches("2:v1 3:v1 4:v1").await;

    select(&["3", "4"]).await;
    rollout
        .until_rolled_out_contains(
            "removing the workload from 2 of 3 clusters, such as failover-2, needs approval",
        )
        .await;
    rollout.stays_at("2:v1 3:v1 4:v1").await;
    cli.ok("rollout approve app -n failover").await;
    rollout.reaches("3:v1 4:v1").await;
}
