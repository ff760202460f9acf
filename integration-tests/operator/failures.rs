//! Makes each stage of an installation fail in turn, by withholding a right from its operator.

use super::*;

/// Creates `installation`. Each stage is the resource that it must write, and what `Applied` says while it
/// may not. Returns the installation as it was at the last of them.
pub(super) async fn each_stage_has_its_reason(
    rest: &Rest,
    installation: Value,
    stages: &[(&str, &str)],
) -> Value {
    let (side, all) =
        if installation["kind"] == "Klusterlet" { ("agent", KLUSTERLETS) } else { ("hub", MANAGERS) };
    let role = format!("/apis/rbac.authorization.k8s.io/v1/clusterroles/windrose-{side}-operator");
    let path = format!("{all}/{}", installation["metadata"]["name"].as_str().unwrap());
    let rules = rest.get(&role).await.unwrap()["rules"].take();

    rest.merge(&role, json!({"rules": without_writes(&rules, stages)})).await;
    let mut last = rest.create(all, installation).await;
    for (number, (_, said)) in stages.iter().enumerate() {
        last = says(rest, &path, "Applied", &format!("False {said}")).await;
        rest.merge(&role, json!({"rules": without_writes(&rules, &stages[number + 1..])})).await;
        // It spares us the wait for the next retry.
        rest.merge(&path, json!({"metadata": {"annotations": {"granted": number.to_string()}}})).await;
    }
    last
}

fn without_writes(rules: &Value, stages: &[(&str, &str)]) -> Vec<Value> {
    let mut rules = rules.as_array().unwrap().clone();
    for rule in &mut rules {
        rule["resources"]
            .as_array_mut()
            .unwrap()
            .retain(|it| stages.iter().all(|(resource, _)| it != resource));
    }
    rules.retain(|it| it["resources"] != json!([]));
    let verbs = ["get", "list", "watch"];
    let reads =
        stages.iter().map(|(name, _)| json!({"apiGroups": ["*"], "resources": [name], "verbs": verbs}));
    rules.into_iter().chain(reads).collect()
}
