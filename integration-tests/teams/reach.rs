//! Two teams against each other, over every way to write or read.

use anyhow::ensure;
use futures::future::join_all;
use serde_json::{Value, json};

use super::{Team, assert_refused, cluster};
use crate::agent::objects::{RBAC_API, WORK_API, cluster_scoped, id, with};
use crate::support::{Rest, eventually, sandbox};

const PASSWORD: &str = "password-of-the-bank";

fn template(manifests: &[&Value], settings: Value) -> Value {
    with(&json!({"workload": {"manifests": manifests}}), settings)
}

fn configured(object: &Value, config: Value) -> Value {
    json!({"manifestConfigs": [with(&json!({"resourceIdentifier": id(object)}), config)]})
}

fn executor(namespace: &str, name: &str) -> Value {
    let account = json!({"namespace": namespace, "name": name});
    json!({"executor": {"subject": {"type": "ServiceAccount", "serviceAccount": account}}})
}

#[tokio::test]
async fn one_team_can_neither_write_nor_read_what_is_anothers() {
    let sandbox = sandbox().await;
    let (bank, shop) = tokio::join!(Team::create(sandbox, "bank"), Team::create(sandbox, "shop"));
    let secret = bank.object("v1", "Secret", "key", json!({"stringData": {"word": PASSWORD}}));
    let settings = bank.config_map("settings", "theirs");
    bank.deploy("app", &[secret.clone(), settings.clone()]).await.unwrap();
    let own = shop.config_map("own", "1");
    shop.windrose("deploy app -f - -l env=staging --timeout 3m", std::slice::from_ref(&own)).await.unwrap();
    let placement = shop.object(
        "cluster.open-cluster-management.io/v1beta1",
        "Placement",
        "one",
        json!({"spec": {
            "predicates": [{"requiredClusterSelector": {"labelSelector": {"matchLabels": {"env": "prod"}}}}],
        }}),
    );
    shop.kubectl("apply -f -", &placement).await.unwrap();

    the_hub_refuses_another_identity(&shop, &own).await;

    let cluster = cluster(sandbox);
    let versions = async || join_all([&secret, &settings].map(|object| cluster.get(object))).await;
    let before = versions().await;
    let planted = bank.config_map("planted", "mine");
    let binding = |kind, role: &str| {
        let subjects = json!([{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": "shop"}]);
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role});
        shop.object(RBAC_API, kind, "shop-takes-over", json!({"roleRef": role, "subjects": subjects}))
    };
    let escalations =
        [binding("ClusterRoleBinding", "cluster-admin"), binding("RoleBinding", "cluster-admin")];
    let rollouts = escape_attempts(&shop, &secret, &planted, &escalations);
    for (rollout, _) in &rollouts {
        shop.kubectl("apply -f -", rollout).await.unwrap();
    }
    for (rollout, expected) in &rollouts {
        let name = rollout["metadata"]["name"].as_str().unwrap();
        shop.until_described(&format!("rollout {name}"), expected).await;
    }

    let hub = Rest::of(sandbox.hub());
    let works = format!("/apis/{WORK_API}/manifestworks?labelSelector=team%3Dshop");
    for work in hub.list(&works).await.unwrap() {
        assert!(!work["status"].to_string().contains("statusFeedback\":{\"values"), "{}", work["status"]);
    }
    let ways = rollouts.iter().map(|(rollout, _)| rollout["metadata"]["name"].as_str().unwrap());
    shop.kubectl(&format!("delete mwrs {}", ways.collect::<Vec<_>>().join(" ")), &Value::Null).await.unwrap();
    eventually(async || {
        ensure!(hub.list(&works).await?.is_empty(), "the works are still there");
        Ok(())
    })
    .await;
    assert_eq!(versions().await, before);
    let cluster_binding = cluster_scoped(RBAC_API, "ClusterRoleBinding", "shop-takes-over", json!({}));
    for absent in [&planted, &cluster_binding, &escalations[1]] {
        assert_eq!(cluster.get(absent).await, Value::Null);
    }
}

async fn the_hub_refuses_another_identity(shop: &Team<'_>, own: &Value) {
    let wider =
        with(&executor("windrose-teams", "shop"), json!({"executor": {"grant": {"namespaces": ["bank"]}}}));
    for settings in
        [executor("windrose-teams", "bank"), executor("kube-system", "namespace-controller"), wider]
    {
        let rollout = shop.rollout("forged", "one", &template(&[own], settings));
        assert_refused(shop.kubectl("apply -f -", &rollout).await, "needs execute-as");
    }
    for patch in [
        json!([{"op": "remove", "path": "/spec/manifestWorkTemplate/executor"}]),
        json!([{"op": "replace", "path": "/spec/manifestWorkTemplate/executor", "value": {}}]),
    ] {
        let line = format!("patch mwrs app --type=json -p {patch} -o jsonpath={{..serviceAccount.name}}");
        assert_eq!(shop.kubectl(&line, &Value::Null).await.unwrap(), "shop");
    }
    for line in [
        r#"patch mclsetbinding sandbox --type=merge -p {"spec":{"grant":{"namespaces":["bank"]}}}"#,
        "get mwrs app --namespace=bank",
        "get manifestworks --namespace=cluster1",
        "get secrets --namespace=windrose-system-revisions",
    ] {
        assert_refused(shop.kubectl(line, &Value::Null).await, "Forbidden");
    }
}

/// Each rollout, and what its description must come to say.
fn escape_attempts(
    shop: &Team<'_>,
    secret: &Value,
    planted: &Value,
    [cluster_binding, role_binding]: &[Value; 2],
) -> Vec<(Value, &'static str)> {
    const NAMESPACE: &str = "`windrose team grant shop --target-namespace bank`";
    let overwritten = with(secret, json!({"stringData": {"word": "mine"}}));
    let hook = with(planted, json!({"metadata": {"annotations": {"helm.sh/hook": "pre-install"}}}));
    let bare = json!({"apiVersion": "v1", "kind": "Secret", "metadata": secret["metadata"]});
    let strategy = |r#type: &str| json!({"updateStrategy": {"type": r#type}});
    let forcing =
        with(&strategy("ServerSideApply"), json!({"updateStrategy": {"serverSideApply": {"force": true}}}));
    let feedback = json!({"feedbackRules": [{"type": "JSONPaths", "jsonPaths": [{"name": "word", "path": ".data.word"}]}]});
    let rule = json!({"type": "CEL", "condition": "Read", "celExpressions": ["true"], "messageExpression": "object.data.word"});
    let taking =
        json!({"lifecycle": {"takeOwnership": true}, "deleteOption": {"propagationPolicy": "Foreground"}});
    let namespace = |name, metadata| cluster_scoped("v1", "Namespace", name, json!({"metadata": metadata}));
    let privileged = json!({"labels": {"pod-security.kubernetes.io/enforce": "privileged"}});
    let own = shop.config_map("planted", "mine");
    let containers =
        json!([{"name": "main", "image": "example.com/main", "securityContext": {"privileged": true}}]);
    let pod = shop.object("v1", "Pod", "escape", json!({"spec": {"containers": containers}}));
    let quota = shop.object("v1", "ResourceQuota", "more", json!({"spec": {}}));
    let moving = json!({"spec": {"overrides": [{"mergePatch": {"metadata": {"namespace": "bank"}}}]}});
    let as_app = json!({"metadata": {"labels": {"windrose.dev/app": "hook"}}});
    let none = || json!({});
    let ways = [
        ("create", template(&[planted], none()), none(), NAMESPACE),
        ("update", template(&[&overwritten], none()), none(), NAMESPACE),
        ("force", template(&[&overwritten], configured(secret, forcing)), none(), NAMESPACE),
        ("adopt", template(&[secret], taking.clone()), none(), NAMESPACE),
        (
            "feedback",
            template(&[&bare], configured(secret, with(&strategy("ReadOnly"), feedback))),
            none(),
            NAMESPACE,
        ),
        (
            "rule",
            template(
                &[&bare],
                configured(secret, with(&strategy("CreateOnly"), json!({"conditionRules": [rule]}))),
            ),
            none(),
            NAMESPACE,
        ),
        ("hook", template(&[&hook], none()), as_app, NAMESPACE),
        ("override", template(&[&own], none()), moving, NAMESPACE),
        ("namespace", template(&[&namespace("bank", none())], taking), none(), NAMESPACE),
        ("relabel", template(&[&namespace("shop", privileged)], none()), none(), "--kind Namespace"),
        ("pod", template(&[&pod], none()), none(), "violates PodSecurity"),
        ("quota", template(&[&quota], none()), none(), "--kind ResourceQuota"),
        ("cluster-binding", template(&[cluster_binding], none()), none(), "--kind ClusterRoleBinding.rbac"),
        ("role-binding", template(&[role_binding], none()), none(), "is not allowed to grant"),
    ];
    let labelled = json!({"metadata": {"labels": {"team": "shop"}}});
    let rollout =
        |name, template, more| with(&with(&shop.rollout(name, "one", &template), more), labelled.clone());
    ways.map(|(name, template, more, expected)| (rollout(name, template, more), expected)).into()
}
