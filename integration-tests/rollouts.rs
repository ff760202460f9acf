//! Fan-out against a real hub, with the test reporting for the clusters.

mod cluster_values;
mod history;
mod outages;
mod refusals;
mod removals;
mod restore;
mod safeguards;
mod snapshot;

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{ControlPlane, Controllers, ProcessGroup};

use crate::support::{
    BINARY, Cli, FAILED, Fleet, HEALTHY, Rest, condition, config_map, consistently, eventually, sandbox,
};

async fn fleet(name: &'static str, size: usize) -> Fleet {
    Fleet::new(sandbox().await.hub(), name, size).await
}

fn progressive(placement: &str, mut settings: Value) -> Value {
    settings["maxConcurrency"] = 1.into();
    json!([{"name": placement, "rolloutStrategy": {"type": "Progressive", "progressive": settings}}])
}

/// The placement `grouped`, whose group `canary` is the cluster with this number.
async fn place_canary(fleet: &Fleet, number: usize, group_size: usize) {
    let selector = json!({"labelSelector": {"matchLabels": {"number": number.to_string()}}});
    let groups = json!({"decisionGroups": [{"groupName": "canary", "groupClusterSelector": selector}],
                        "clustersPerDecisionGroup": group_size});
    fleet.place("grouped", json!({"decisionStrategy": {"groupStrategy": groups}})).await;
}

#[tokio::test]
async fn a_progressive_rollout_advances_with_no_rule_and_is_counted() {
    let fleet = fleet("advance", 3).await;
    let rollout = fleet.roll_out("app", progressive("all", json!({}))).await;
    for (number, spread) in [(1, "1:v1"), (2, "1:v1 2:v1"), (3, "1:v1 2:v1 3:v1")] {
        rollout.reaches(spread).await;
        rollout.report(number, HEALTHY).await;
    }
    rollout.until_rolled_out_contains("True Complete").await;
    let counts = json!({"desiredTotal": 3, "total": 3, "updated": 3, "applied": 3, "available": 3,
                        "progressing": 0, "degraded": 0});
    eventually(async || {
        let replica_set = fleet.hub.get(&rollout.path).await?;
        ensure!(
            replica_set["status"]["summary"] == counts
                && replica_set["status"]["placementSummary"][0]["summary"] == counts,
            "{replica_set}"
        );
        ensure!(
            condition(&replica_set, "ManifestworkApplied").starts_with("True AsExpected"),
            "{replica_set}"
        );
        Ok(())
    })
    .await;

    // A cluster that leaves loses its work, also while it waits for an update.
    rollout.change(2).await;
    rollout.reaches("1:v2 2:v1 3:v1").await;
    fleet.leave(3).await;
    rollout.reaches("1:v2 2:v1").await;
}

#[tokio::test]
async fn a_stuck_rollout_names_the_cluster_the_object_and_the_cause_until_it_recovers() {
    let fleet = fleet("stuck", 3).await;
    let rollout = fleet.roll_out("app", progressive("all", json!({"maxFailures": 1}))).await;
    for (number, spread) in [(1, "1:v1"), (2, "1:v1 2:v1")] {
        rollout.reaches(spread).await;
        rollout.report(number, FAILED).await;
    }
    let cause = "than maxFailures allows: stuck-1: ConfigMap default/app: quota exceeded";
    rollout.until_rolled_out_contains(cause).await;
    let complaint = Cli(sandbox().await).run("rollout status app -n stuck", "").await.unwrap_err();
    assert!(complaint.contains(cause), "{complaint}");
    eventually(async || {
        let events =
            fleet.hub.list("/api/v1/namespaces/stuck/events?fieldSelector=reason%3DRolloutFailed").await?;
        ensure!(events.iter().any(|event| event["message"].as_str().unwrap().contains(cause)), "{events:?}");
        Ok(())
    })
    .await;
    rollout.stays_at("1:v1 2:v1").await;

    rollout.report(1, HEALTHY).await;
    rollout.reaches("1:v1 2:v1 3:v1").await;
}

#[tokio::test]
async fn a_silent_cluster_fails_at_its_deadline() {
    let fleet = fleet("silent", 3).await;
    let rollout =
        fleet.roll_out("app", progressive("all", json!({"maxFailures": 1, "progressDeadline": "2s"}))).await;
    rollout
        .until_rolled_out_contains("than maxFailures allows: silent-1: no report within progressDeadline")
        .await;
    rollout.reaches("1:v1 2:v1").await;
    rollout.stays_at("1:v1 2:v1").await;
}

#[tokio::test]
async fn a_failed_canary_that_goes_offline_releases_nothing() {
    let fleet = fleet("offline", 4).await;
    place_canary(&fleet, 4, 10).await;
    let settings = json!({"mandatoryDecisionGroups": [{"groupName": "canary"}], "maxFailures": 2});
    let rollout = fleet.roll_out("app", progressive("grouped", settings)).await;
    rollout.reaches("4:v1").await;
    rollout.report(4, FAILED).await;
    rollout.until_rolled_out_contains("False Failed").await;
    fleet.leave(4).await;
    rollout
        .until_rolled_out_contains("offline-4 (no longer selected): ConfigMap default/app: quota exceeded")
        .await;
    rollout.reaches("").await;
    rollout.stays_at("").await;
}

#[tokio::test]
async fn clearing_the_recorded_failures_resumes_a_rollout_whose_failed_cluster_has_left() {
    let fleet = fleet("resume", 3).await;
    let rollout = fleet.roll_out("app", progressive("all", json!({}))).await;
    rollout.reaches("1:v1").await;
    rollout.report(1, FAILED).await;
    rollout.until_rolled_out_contains("False Failed").await;
    fleet.leave(1).await;
    rollout.until_rolled_out_contains("resume-1 (no longer selected)").await;
    rollout.reaches("").await;

    let command = "patch manifestworkreplicaset app -n resume --subresource=status --type=json -p";
    let patch = r#"[{"op": "remove", "path": "/status/rollout/failed"}]"#;
    sandbox().await.hub().kubectl(command.split(' ').chain([patch])).await.unwrap();
    for (number, spread) in [(2, "2:v1"), (3, "2:v1 3:v1")] {
        rollout.reaches(spread).await;
        rollout.report(number, HEALTHY).await;
    }
    rollout.until_rolled_out_contains("True Complete").await;
}

#[tokio::test]
async fn groups_go_one_after_another_and_a_misspelt_one_blocks() {
    let fleet = fleet("groups", 4).await;
    place_canary(&fleet, 4, 2).await;
    let refs = |group| {
        let settings = json!({"mandatoryDecisionGroups": [{"groupName": group}]});
        json!([{"name": "grouped", "rolloutStrategy": {"type": "ProgressivePerGroup",
                                                       "progressivePerGroup": settings}}])
    };
    let rollout = fleet.roll_out("app", refs("canray")).await;
    rollout
        .until_rolled_out_contains(r#"False Blocked: the mandatory decision group "canray" has no cluster"#)
        .await;
    rollout.stays_at("").await;

    fleet.hub.merge(&rollout.path, json!({"spec": {"placementRefs": refs("canary")}})).await;
    rollout.reaches("4:v1").await;
    rollout.report(4, HEALTHY).await;
    rollout.reaches("1:v1 2:v1 4:v1").await;
    rollout.report(1, HEALTHY).await;
    rollout.report(2, HEALTHY).await;
    rollout.reaches("1:v1 2:v1 3:v1 4:v1").await;
}

#[tokio::test]
async fn no_cluster_is_not_a_complete_rollout() {
    let rollout = fleet("empty", 0).await.roll_out("app", json!([{"name": "all"}])).await;
    rollout.until_rolled_out_contains("False Blocked: no placement selects a cluster").await;
}

#[tokio::test]
async fn a_typo_in_the_placement_or_its_deletion_removes_nothing() {
    let fleet = fleet("typo", 2).await;
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    rollout.reaches("1:v1 2:v1").await;
    let typo = json!([{"requiredClusterSelector": {"celSelector": {"celExpressions": ["size("]}}}]);
    fleet.hub.merge(&fleet.placement("all"), json!({"spec": {"predicates": typo}})).await;
    rollout.until_rolled_out_contains("placement all is misconfigured").await;
    rollout.stays_at("1:v1 2:v1").await;
    fleet.hub.delete(&fleet.placement("all")).await;
    rollout.until_rolled_out_contains("placement all does not exist").await;
    rollout.stays_at("1:v1 2:v1").await;
}

#[tokio::test]
async fn overlapping_and_swapped_placements_keep_the_same_works_under_any_name() {
    let fleet = fleet("overlap", 2).await;
    let long = format!("{}.v2", "n".repeat(240));
    fleet.place(&long, json!({})).await;
    let rollout = fleet.roll_out(&long, json!([{"name": "all"}, {"name": long}])).await;
    rollout.reaches("1:v1 2:v1").await;
    let before = rollout.uids().await;

    fleet.hub.merge(&rollout.path, json!({"spec": {"placementRefs": [{"name": long}]}})).await;
    rollout.change(2).await;
    rollout.reaches("1:v2 2:v2").await;
    rollout.stays_at("1:v2 2:v2").await;
    assert_eq!(rollout.uids().await, before);
    fleet.hub.delete(&rollout.path).await;
    rollout.reaches("").await;
}

#[tokio::test]
async fn a_cluster_that_joins_a_paged_fleet_displaces_nobody() {
    let fleet = fleet("paged", 120).await;
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    let count_is = async |count| {
        let works = rollout.uids().await;
        ensure!(works.len() == count, "{} works", works.len());
        Ok(works)
    };
    let before = eventually(async || count_is(120).await).await;
    fleet.join(0).await;
    eventually(async || count_is(121).await).await;
    consistently(async || {
        ensure!(count_is(121).await?[1..] == before, "a work was created again");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_work_from_another_controller_is_adopted_its_duplicate_goes_and_an_edit_is_undone() {
    let fleet = fleet("adopt", 1).await;
    let labels = json!({"fleet": "adopt", "work.open-cluster-management.io/manifestworkreplicaset": "adopt.app",
                        "work.open-cluster-management.io/placementname": "all"});
    let spec = |value| json!({"workload": {"manifests": [config_map("app", value)]}});
    let work = json!({"apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork",
                      "metadata": {"name": "appx7k2p", "labels": labels}, "spec": spec("0")});
    let works = "/apis/work.open-cluster-management.io/v1/namespaces/adopt-1/manifestworks";
    let mut duplicate = work.clone();
    duplicate["metadata"]["name"] = "appz9w4q".into();
    let work = fleet.hub.create(works, work).await;
    fleet.hub.create(works, duplicate).await;
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    rollout.reaches("1:v1 1:v0").await;
    rollout.report(1, HEALTHY).await;
    rollout.reaches("1:v1 1:v1").await;
    let applied = fleet.hub.get(&rollout.work_path(1).await).await.unwrap()["status"].take();
    fleet.hub.merge(&format!("{works}/appz9w4q/status"), json!({"status": applied})).await;
    rollout.reaches("1:v1").await;

    fleet.hub.merge(&rollout.work_path(1).await, json!({"spec": spec("9")})).await;
    rollout.reaches("1:v1").await;
    assert_eq!(rollout.uids().await, [work["metadata"]["uid"].clone()]);
}

#[tokio::test]
async fn a_work_that_claims_a_later_generation_stalls_nothing() {
    let fleet = fleet("claim", 2).await;
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    rollout.reaches("1:v1 2:v1").await;
    let claim = json!({"metadata": {"annotations": {"windrose.dev/replica-set-generation": "99"}}});
    fleet.hub.merge(&rollout.work_path(1).await, claim).await;
    rollout.change(2).await;
    rollout.reaches("1:v2 2:v2").await;
}

#[tokio::test]
async fn only_foreground_deletion_waits_for_the_works() {
    let fleet = fleet("cascade", 1).await;
    for policy in [None, Some("Foreground")] {
        let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
        rollout.reaches("1:v1").await;
        let replica_set =
            fleet.hub.merge(&rollout.path, json!({"spec": {"cascadeDeletionPolicy": policy}})).await;
        assert_eq!(
            replica_set["metadata"]["finalizers"][0],
            "work.open-cluster-management.io/manifest-work-cleanup"
        );
        let work = rollout.work_path(1).await;
        fleet.hub.merge(&work, json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
        fleet.hub.delete(&rollout.path).await;
        eventually(async || {
            let is_going = fleet.hub.get(&work).await?["metadata"]["deletionTimestamp"].is_string();
            ensure!(
                is_going && fleet.hub.ensure_absent(&rollout.path).await.is_ok() == policy.is_none(),
                "{policy:?}"
            );
            Ok(())
        })
        .await;
        fleet.hub.merge(&work, json!({"metadata": {"finalizers": null}})).await;
        eventually(async || fleet.hub.ensure_absent(&rollout.path).await).await;
    }
}

#[tokio::test]
async fn a_forged_decision_reaches_no_cluster_outside_the_bound_cluster_sets() {
    let (fleet, outside) = (fleet("forged", 0).await, fleet("outside", 1).await);
    let api = "/apis/cluster.open-cluster-management.io/v1beta1/namespaces/forged";
    let version = "cluster.open-cluster-management.io/v1beta1";
    let object = |kind, metadata| json!({"apiVersion": version, "kind": kind, "metadata": metadata});
    let disabled = json!({"cluster.open-cluster-management.io/experimental-scheduling-disable": "true"});
    let mut placement = object("Placement", json!({"name": "mine", "annotations": disabled}));
    placement["spec"] = json!({});
    fleet.hub.create(&format!("{api}/placements"), placement).await;
    let placement_decision =
        json!({"name": "mine-1", "labels": {"cluster.open-cluster-management.io/placement": "mine"}});
    fleet
        .hub
        .create(&format!("{api}/placementdecisions"), object("PlacementDecision", placement_decision))
        .await;
    let status = json!({"status": {"decisions": [{"clusterName": outside.cluster(1), "reason": ""}]}});
    fleet.hub.merge(&format!("{api}/placementdecisions/mine-1/status"), status).await;

    let rollout = fleet.roll_out("app", json!([{"name": "mine"}])).await;
    rollout.until_rolled_out_contains("outside-1 is in no cluster set bound to this namespace").await;
    rollout.stays_at("").await;
}

/// Runs on a hub of its own, since the feature gate is off in the sandbox.
#[tokio::test]
async fn a_complete_work_is_deleted_when_its_time_is_up_unless_a_replica_set_owns_it() {
    let process_group = ProcessGroup::new().unwrap();
    let plane = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await.unwrap();
    let credentials =
        plane.install_identity(&ServiceIdentity::of_service(HubService::Fanout, "default")).await.unwrap();
    let args = ["serve", "fanout", "--feature-gates", "CleanUpCompletedManifestWork=true"];
    let process_spec = process_group
        .windrose("fanout", BINARY, args)
        .unwrap()
        .flag("--kubeconfig", credentials.kubeconfig());
    let _fanout = process_spec
        .flag("--listen", process_group.reserve_address().unwrap().to_string())
        .start()
        .await
        .unwrap();

    let hub = Rest::of(&plane);
    let works = "/apis/work.open-cluster-management.io/v1/namespaces/default/manifestworks";
    let owned = json!({"work.open-cluster-management.io/manifestworkreplicaset": "default.app"});
    for (name, labels, ttl, complete) in [
        ("early", json!({}), 3600, "True"),
        ("owned", owned, 0, "True"),
        ("running", json!({}), 0, "False"),
        ("due", json!({}), 2, "True"),
    ] {
        let spec = json!({"workload": {"manifests": [config_map("app", "1")]},
                          "deleteOption": {"ttlSecondsAfterFinished": ttl}});
        let work = json!({"apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork",
                          "metadata": {"name": name, "labels": labels}, "spec": spec});
        hub.create(works, work).await;
        let condition = json!({"type": "Complete", "status": complete, "reason": "Test", "message": "",
                               "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now())});
        hub.merge(&format!("{works}/{name}/status"), json!({"status": {"conditions": [condition]}})).await;
    }
    eventually(async || hub.ensure_absent(&format!("{works}/due")).await).await;
    consistently(async || {
        let left = hub.list(works).await?;
        ensure!(
            left.iter().map(|work| &work["metadata"]["name"]).eq(["early", "owned", "running"]),
            "{left:?}"
        );
        Ok(())
    })
    .await;
}
