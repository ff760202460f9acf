//! Works that are applied with the permissions of a service account.

use anyhow::ensure;
use serde_json::{Value, json};

use super::case::{Case, requests};
use super::drivers::{Driver, under_each_driver};
use super::objects::*;
use crate::support::eventually;

under_each_driver!(
    a_denial_fails_its_manifest_only_and_reveals_nothing,
    only_an_orphan_needs_no_right_to_delete_and_each_write_is_checked,
    the_cache_follows_changes_to_roles,
);

const WRITE: [&str; 4] = ["create", "update", "patch", "get"];

fn executor(case: &Case) -> Value {
    let account = json!({"namespace": case.name, "name": "executor"});
    json!({"executor": {"subject": {"type": "ServiceAccount", "serviceAccount": account}}})
}

/// Lets the executor use these verbs on ConfigMaps and Roles, and waits until the server knows.
async fn allow(case: &Case, verbs: &[&str]) {
    let rules = json!([{"apiGroups": ["", "rbac.authorization.k8s.io"], "resources": ["configmaps", "roles"],
                        "verbs": verbs}]);
    let group = format!("system:serviceaccounts:{}", case.name);
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "executor"},
        "subjects": [{"kind": "Group", "name": group}],
    });
    let role = case.object(RBAC_API, "Role", "executor", json!({"rules": rules}));
    case.world
        .cluster
        .apply([role, case.object(RBAC_API, "RoleBinding", "executor", binding)])
        .await
        .unwrap();
    eventually(async || {
        for verb in ["update", "delete"] {
            let asked = json!({"verb": verb, "resource": "configmaps", "namespace": case.name});
            let review = json!({"spec": {"groups": [group], "resourceAttributes": asked}});
            let answer =
                case.cluster.0.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review).await;
            ensure!(answer["status"]["allowed"] == verbs.contains(&verb));
        }
        Ok(())
    })
    .await;
}

async fn a_denial_fails_its_manifest_only_and_reveals_nothing(driver: Driver) {
    let (case, _agent) = Case::start(driver, "denied").await;
    allow(&case, &["create", "update", "patch", "get", "delete"]).await;
    let secret =
        case.cluster.create(&case.object("v1", "Secret", "s", json!({"data": {"key": "MQ=="}}))).await;
    let named = case.object("v1", "Secret", "s", json!({}));
    let role = |name, resource| {
        case.object(
            RBAC_API,
            "Role",
            name,
            json!({"rules": [{"apiGroups": [""], "resources": [resource], "verbs": ["get"]}]}),
        )
    };
    let modest = role("modest", "configmaps");
    let greedy = role("greedy", "secrets");
    let rules = json!([{"type": "JSONPaths", "jsonPaths": [{"name": "key", "path": ".data.key"}]}]);
    let spying =
        configured(&[&named], &json!({"updateStrategy": {"type": "ReadOnly"}, "feedbackRules": rules}));
    let work =
        case.work(&[&named, &greedy, &modest, &case.map("a", "1")], with(&executor(&case), spying)).await;
    let status = work.until("Applied", "False").await;
    for (position, says) in (0..).zip([
        &*format!("not allowed to create Secret {}/s", case.name),
        "not allowed to grant",
        "True",
        "True",
    ]) {
        let applied = manifest_condition(&status, position, "Applied");
        assert!(applied.contains(says), "{applied}");
    }
    assert!(feedback(&status, 0).is_null() && case.cluster.get(&greedy).await.is_null());
    work.remove().await;
    assert_eq!(case.cluster.get(&secret).await, secret);
}

async fn only_an_orphan_needs_no_right_to_delete_and_each_write_is_checked(driver: Driver) {
    let (case, _agent) = Case::start(driver, "no-delete").await;
    allow(&case, &WRITE).await;
    let map = case.map("a", "1");
    let work = case.work(&[&map], executor(&case)).await;
    let status = work.until("Applied", "False").await;
    assert!(manifest_condition(&status, 0, "Applied").contains("not allowed to delete"));
    work.set(json!({"deleteOption": {"propagationPolicy": "Orphan"}})).await;
    work.until("Applied", "True").await;

    allow(&case, &["get"]).await;
    case.cluster.merge(&map, json!({"data": {"value": "edited"}})).await;
    work.until("Applied", "False").await;
    assert_eq!(case.value("a").await, "edited");
}

async fn the_cache_follows_changes_to_roles(driver: Driver) {
    let case = Case::new(driver, "cached").await;
    let agent = case.agent(&["--feature-gates=ExecutorValidatingCaches=true"]).await;
    let spec = with(&executor(&case), json!({"deleteOption": {"propagationPolicy": "Orphan"}}));
    let work = case.work(&[&case.map("a", "0")], spec).await;
    work.until("Applied", "False").await;
    allow(&case, &WRITE).await;
    work.until("Applied", "True").await;

    // Other tests change roles too, which empties the cache, so this may take several tries.
    eventually(async || {
        let before = requests(&agent, &["POST"]).await;
        work.apply(&[&case.map("a", &fastrand::u64(..).to_string())]).await;
        ensure!(requests(&agent, &["POST"]).await == before, "the change was reviewed again");
        Ok(())
    })
    .await;
    allow(&case, &["get"]).await;
    work.until("Applied", "False").await;
}
