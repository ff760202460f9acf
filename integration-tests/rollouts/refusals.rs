//! Edits that the hub refuses before a scheduler, a rollout or an agent has to make sense of them.

use super::*;

const EXECUTOR: &str = "/spec/executor/subject/serviceAccount";

/// A merge patch that sets one field.
fn setting(pointer: &str, value: Value) -> Value {
    pointer.rsplit('/').take_while(|name| !name.is_empty()).fold(value, |inner, name| json!({name: inner}))
}

/// The refusal of a dry run, or an empty text. `target` is the object, and any flags.
async fn refusal(target: &str, patch: &Value) -> String {
    let command = format!("patch {target} -n refusals --dry-run=server --type=merge -p");
    let patch = patch.to_string();
    let outcome = sandbox().await.hub().kubectl(command.split(' ').chain([&*patch])).await;
    outcome.err().map(|error| error.to_string()).unwrap_or_default()
}

#[tokio::test]
async fn an_edit_is_checked_like_a_new_object() {
    let fleet = fleet("refusals", 0).await;
    fleet.roll_out("app", json!([{"name": "all"}])).await;
    let create = async |version: &str, kind: &str, mut object: Value| {
        json_patch::merge(
            &mut object,
            &json!({"apiVersion": version, "kind": kind, "metadata": {"name": "app"}}),
        );
        fleet
            .hub
            .create(&format!("/apis/{version}/namespaces/refusals/{}s", kind.to_lowercase()), object)
            .await;
    };
    let mut work = setting(EXECUTOR, json!({"namespace": "apps", "name": "first"}));
    work["spec"]["executor"]["subject"]["type"] = "ServiceAccount".into();
    work["spec"]["workload"] = json!({"manifests": [config_map("a", "1")]});
    create("work.open-cluster-management.io/v1", "ManifestWork", work).await;
    create("cluster.open-cluster-management.io/v1alpha1", "AddOnPlacementScore", json!({})).await;

    let config = |pointer, value| {
        let mut config = setting(pointer, value);
        config["resourceIdentifier"] = json!({"resource": "configmaps", "name": "a"});
        setting("/spec/manifestConfigs", json!([config]))
    };
    let manager = json!({"type": "ServerSideApply", "serverSideApply": {"fieldManager": "mine"}});
    let long = json!({"name": "v", "fieldValue": {"type": "JsonRaw", "jsonRaw": "1".repeat(1025)}});
    let report =
        json!([{"resourceMeta": {"ordinal": 0}, "conditions": [], "statusFeedback": {"values": [long]}}]);
    let heavy = json!([{"scoreCoordinate": {"type": "BuiltIn", "builtIn": "Steady"}, "weight": 11}]);
    let work = "manifestwork app";
    for (target, patch, expected) in [
        (work, setting("/spec/workload/manifests", json!([])), "must hold at least one"),
        (work, config("/updateStrategy", manager), "should match '^work-agent'"),
        (work, config("/conditionRules", json!([{"type": "Lua", "condition": "Up"}])), "Unsupported value"),
        (
            "manifestwork app --subresource=status",
            setting("/status/resourceStatus/manifests", report),
            "1024",
        ),
        ("manifestworkreplicaset app", setting("/spec/placementRefs", json!([])), "at least 1 items"),
        ("placement all", setting("/spec/prioritizerPolicy/configurations", heavy), "or equal to 10"),
        (
            "addonplacementscore app --subresource=status",
            setting("/status/scores", json!([{"name": "free", "value": -101}])),
            "or equal to -100",
        ),
    ] {
        let refusal = refusal(target, &patch).await;
        assert!(refusal.contains(expected), "{expected}: {refusal}");
    }

    for line in [
        "create role editor -n refusals --verb=get,patch --resource=manifestworks",
        "create rolebinding editor -n refusals --role=editor --user=editor",
    ] {
        sandbox().await.hub().kubectl(line.split(' ')).await.unwrap();
    }
    let as_editor = "manifestwork app --as=editor";
    eventually(async || {
        let refusal = refusal(as_editor, &setting("/metadata/labels/tier", json!("web"))).await;
        ensure!(refusal.is_empty(), "{refusal}");
        Ok(())
    })
    .await;
    for (patch, user) in [
        (setting("/spec/workload/manifests", json!([config_map("a", "2")])), "apps:first"),
        (setting(EXECUTOR, json!({"name": "second"})), "apps:second"),
        (setting("/spec/executor", Value::Null), ":klusterlet-work-sa"),
    ] {
        let refusal = refusal(as_editor, &patch).await;
        assert!(refusal.contains(&format!("system:serviceaccount:{user} needs execute-as")), "{refusal}");
    }
}
