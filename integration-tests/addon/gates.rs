//! A pause, and the gates behind a canary, with the test in the place of the agents.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_sandbox::ControlPlane;

use super::{ADDONS, Addon, by_placements};
use crate::support::{Fleet, config_map, eventually};

const MANIFESTS: &str = "/spec/workload/manifests";

pub(super) async fn a_pause_and_each_gate_stop_the_rollout_until_they_are_lifted(hub: &ControlPlane) {
    let fleet = Fleet::new(hub, "gated", 2).await;
    let groups = json!({"groupStrategy": {"clustersPerDecisionGroup": 1}});
    fleet.place("grouped", json!({"decisionStrategy": groups})).await;
    let addon = Addon::new(hub, "gated");
    let [canary, other] = [1, 2].map(|number| addon.work(&fleet.cluster(number), "deploy-0"));
    let gates = json!([
        {"name": "errors", "wait": "1s", "check": "clusters.all(c, c.feedback.errors < 5)"},
        {"name": "sign-off", "after": {"groupIndex": 0}, "approval": true}]);
    let strategy = json!({"type": "ProgressivePerGroup", "gates": gates});
    let mut spec =
        by_placements(&[json!({"namespace": "gated", "name": "grouped", "rolloutStrategy": strategy})]);
    spec["paused"] = true.into();
    addon.define(&[addon.template("1", &[config_map("app", "1")], Value::Null).await], spec).await;

    addon.until_rollout_condition(0, "True Paused").await;
    addon.until_condition("gated-1", "Configured", "the add-on is paused").await;
    addon.hub.ensure_absent(&canary).await.unwrap();
    addon.hub.merge(&addon.path(), json!({"spec": {"paused": null}})).await;

    addon.report(&canary, true, json!({"errors": 9})).await;
    addon.until_rollout_condition(0, "gate errors.0 is shut: its check is false").await;
    addon.report(&canary, true, json!({"errors": 0})).await;
    let first = addon.until_rollout_condition(0, "gate sign-off is shut: it needs approval").await;
    addon.hub.ensure_absent(&other).await.unwrap();

    only_an_approver_opens_or_removes_the_gate(hub, &first["rollout"]["revision"]).await;
    addon.report(&other, true, Value::Null).await;
    let complete = addon.until_rollout_condition(0, "False Completed: 2 of 2").await;
    assert_eq!(complete["gates"][1]["approvedBy"], "approver");

    let content = json!({"agentSpec": {"workload": {"manifests": [config_map("app", "2")]}}});
    addon.hub.merge(&format!("{ADDONS}/addontemplates/gated-1"), json!({"spec": content})).await;
    addon.until_field(&canary, MANIFESTS, json!([config_map("app", "2")])).await;
    addon.report(&canary, true, json!({"errors": 0})).await;
    let second = addon.until_rollout_condition(0, "gate sign-off is shut: it needs approval").await;
    assert_ne!(second["rollout"]["revision"], first["rollout"]["revision"]);
    addon.until_field(&other, MANIFESTS, json!([config_map("app", "1")])).await;
}

async fn only_an_approver_opens_or_removes_the_gate(hub: &ControlPlane, revision: &Value) {
    let policies = windrose_admission::policies(false).into_iter();
    let ours = policies.filter(|(policy, _)| json!(policy.metadata.name).to_string().contains("addon"));
    hub.apply(ours.flat_map(|(policy, binding)| [json!(policy), json!(binding)])).await.unwrap();
    for (user, verbs) in
        [("editor", &["get", "patch", "delete"][..]), ("approver", &["get", "patch", "approve"])]
    {
        let rbac = "rbac.authorization.k8s.io";
        let rule =
            json!({"apiGroups": [super::GROUP], "resources": ["clustermanagementaddons"], "verbs": verbs});
        let role = json!({"apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": {"name": user},
            "rules": [rule]});
        hub.apply([role]).await.unwrap();
        hub.kubectl(["create", "clusterrolebinding", user, "--clusterrole", user, "--user", user])
            .await
            .unwrap();
    }
    let patch = |patch: Value| format!("patch cma gated --type=merge -p {patch}");
    let approval = |by: &str| {
        patch(json!({"spec": {"approvals": [{"revision": revision, "gate": "sign-off", "approvedBy": by}]}}))
    };
    let ungated = by_placements(&[json!({"namespace": "gated", "name": "grouped"})]);
    let left_alone = json!({"annotations": {"addon.open-cluster-management.io/lifecycle": "self"}});
    for (user, line, refusal) in [
        ("editor", approval("editor"), "spec.approvals: needs approve"),
        ("approver", approval("editor"), "approvedBy must be your own name"),
        ("editor", patch(json!({"spec": ungated})), "changing a gate that asks for approval"),
        ("editor", patch(json!({"spec": {"installStrategy": {"type": "Manual"}}})), "or the way to it"),
        ("editor", patch(json!({"metadata": left_alone})), "left to its own manager"),
        ("editor", "delete cma gated".to_owned(), "deleting it needs approve"),
    ] {
        // A new policy or role takes a moment to come into force.
        eventually(async || {
            let outcome = hub.kubectl(line.split(' ').chain(["--dry-run=server", "--as", user])).await;
            ensure!(
                outcome.as_ref().is_err_and(|error| format!("{error:#}").contains(refusal)),
                "{outcome:?}"
            );
            Ok(())
        })
        .await;
    }
    hub.kubectl(approval("approver").split(' ').chain(["--as", "approver"])).await.unwrap();
}
