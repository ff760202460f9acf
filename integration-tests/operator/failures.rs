//! Makes each stage of an installation or a removal fail in turn, by withholding a permission from its operator.

use super::*;

const APPLIED_WORKS: &str = "/apis/work.open-cluster-management.io/v1/appliedmanifestworks";

/// Creates `installation`. Each stage is the resource that it must write, and what `Applied` says while it
/// may not. Returns the installation as it was at the last of them.
pub(super) async fn each_stage_has_its_reason(
    rest: &Rest,
    installation: Value,
    stages: &[(&str, &str)],
) -> Value {
    let all = if installation["kind"] == "Klusterlet" { KLUSTERLETS } else { MANAGERS };
    let path = format!("{all}/{}", installation["metadata"]["name"].as_str().unwrap());
    let withheld = WithheldPermissions::from_operator_of(rest, &path).await;
    withheld.only(stages).await;
    let mut last = rest.create(all, installation).await;
    for (number, (_, said)) in stages.iter().enumerate() {
        last = wait_for_condition(rest, &path, "Applied", &format!("False {said}")).await;
        withheld.only(&stages[number + 1..]).await;
    }
    last
}

/// Deletes a Klusterlet, whose agent has one of two AppliedManifestWorks on the cluster.
pub(super) async fn an_agent_goes_in_order(rest: &Rest, name: &str, namespace: &str) {
    let path = format!("{KLUSTERLETS}/{name}");
    let uid = rest.get(&path).await.unwrap()["metadata"]["uid"].take();
    for (name, agent) in [("own", uid), ("foreign", json!("another"))] {
        let finalizers = ["cluster.open-cluster-management.io/applied-manifest-work-cleanup"];
        let applied_work = json!({"apiVersion": "work.open-cluster-management.io/v1", "kind": "AppliedManifestWork",
            "metadata": {"name": name, "finalizers": finalizers},
            "spec": {"agentID": agent, "hubHash": "hub", "manifestWorkName": name}});
        rest.create(APPLIED_WORKS, applied_work).await;
    }
    let what_is_left = async || {
        let has_finalizer = async |name: &str| {
            rest.get(&format!("{APPLIED_WORKS}/{name}")).await.unwrap()["metadata"]["finalizers"].is_array()
        };
        let role = format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/windrose:{name}:work");
        let agents = rest.list(&format!("/apis/apps/v1/namespaces/{namespace}/deployments")).await.unwrap();
        let parts = [
            ("agent", !agents.is_empty()),
            ("applied-work", has_finalizer("own").await),
            ("rbac", rest.ensure_absent(&role).await.is_err()),
            ("foreign", has_finalizer("foreign").await),
        ];
        Vec::from_iter(parts.into_iter().filter_map(|(part, is_left)| is_left.then_some(part))).join(" ")
    };
    let stages = [("deployments", "remove-runtime"), ("clusterroles", "remove-managed")];
    let withheld = WithheldPermissions::from_operator_of(rest, &path).await;
    withheld.only(&stages).await;
    rest.delete(&path).await;
    for (number, left) in ["agent applied-work rbac foreign", "rbac foreign"].into_iter().enumerate() {
        wait_for_condition(
            rest,
            &path,
            "Applied",
            &format!("False CleanupFailed: The stage {}", stages[number].1),
        )
        .await;
        assert_eq!(what_is_left().await, left);
        withheld.only(&stages[number + 1..]).await;
    }
    wait_until_gone(rest, &path).await;
    assert_eq!(what_is_left().await, "foreign");
}

/// Takes write permissions away from an installation's operator.
struct WithheldPermissions<'a> {
    rest: &'a Rest,
    installation: &'a str,
    role: String,
    rules: Value,
}

impl<'a> WithheldPermissions<'a> {
    async fn from_operator_of(rest: &'a Rest, installation: &'a str) -> Self {
        let side = if installation.starts_with(KLUSTERLETS) { "agent" } else { "hub" };
        let role = format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/windrose-{side}-operator");
        Self { rest, installation, rules: rest.get(&role).await.unwrap()["rules"].take(), role }
    }

    async fn only(&self, stages: &[(&str, &str)]) {
        self.rest.merge(&self.role, json!({"rules": without_writes(&self.rules, stages)})).await;
        // This annotation saves the wait for the next retry. The installation need not exist.
        let nudge = json!({"metadata": {"annotations": {"withheld": stages.len().to_string()}}});
        let _ = self.rest.send(http::Method::PATCH, self.installation, Some(nudge)).await;
    }
}

fn without_writes(rules: &Value, stages: &[(&str, &str)]) -> Vec<Value> {
    let mut rules = rules.as_array().unwrap().clone();
    for rule in &mut rules {
        rule["resources"]
            .as_array_mut()
            .unwrap()
            .retain(|granted| stages.iter().all(|(resource, _)| granted != resource));
    }
    rules.retain(|rule| rule["resources"] != json!([]));
    let verbs = ["get", "list", "watch"];
    let reads =
        stages.iter().map(|(name, _)| json!({"apiGroups": ["*"], "resources": [name], "verbs": verbs}));
    rules.into_iter().chain(reads).collect()
}
